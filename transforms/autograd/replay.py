"""The graph that builds eager's own autograd nodes for a piece, from no more than the piece's backward is given."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from attrs import evolve

from sferic.ir.autograd import recall
from sferic.ir.autograd.replays import detour, divert, restore, saving
from sferic.ir.builder import Builder, as_computed
from sferic.ir.graph import Graph, Node
from sferic.ir.operators import Op, aten, prims
from sferic.ir.ops.memory import conform, graft, own
from sferic.ir.types import TensorType, Type
from sferic.ir.values import Argument, Value, map_values
from sferic.transforms.autograd.joint import Backward, Step
from sferic.transforms.autograd.views import bases_of


class Transcript(Builder):
    """A builder that copies nodes of the joint graph. Nothing in the copy requires a gradient."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.copies: dict[Value, Value] = {}

    def take(self, value: Value, kind: Type | None = None) -> None:
        self.copies[value] = self.input(kind or untracked(value.type), value.name)

    def copy(self, node: Node) -> None:
        args = map_values(node.args, self.copies.__getitem__)
        if node.op == recall:
            self.copies[node.output] = args[0]
            return
        outputs = tuple([self.value(untracked(output.type), output.name) for output in node.outputs])
        for output, copy in zip(node.outputs, outputs, strict=True):
            self.copies.setdefault(output, copy)  # a node may be redone for one output while another is saved
        self.append(Node(node.op, args, outputs, node.source, node.effect, node.writes, node.aliases, node.executor))


@functools.lru_cache(maxsize=4096)
def untracked(kind: Type) -> Type:
    return evolve(kind, requires_grad=False) if isinstance(kind, TensorType) and kind.requires_grad else kind


def build_replay(transcript: Transcript, shared: Sequence[Value], nodes: Sequence[Node], backward: Backward) -> Graph:
    """`transcript` has the inputs before the shared tensors, and `nodes` make from those what the steps' rules read."""
    replay = _Replay(transcript, backward, bases_of(nodes))
    for value in shared:
        replay.take_shared(value)
    histories = [transcript.input(as_computed(edge.type), edge.name) for edge in backward.edges]
    for node in nodes:
        transcript.copy(node)
    for edge, history in zip(backward.edges, histories, strict=True):
        replay.take_edge(edge, history)
    for step in backward.steps:
        replay.run(step)
    return transcript.finish(replay.tracked[value] for value in (*backward.results, *backward.edges))


class _Replay:
    def __init__(self, transcript: Transcript, backward: Backward, bases: dict[Value, Value]) -> None:
        self.transcript = transcript
        self.bases = bases
        self.numbers = transcript.copies  # for values of the joint graph. They have no history
        self.shared: dict[Value, Value] = {}  # as they are given
        self.tracked: dict[Value, Value] = {}  # for the edges and the steps' results, with their history
        # The numbers that each of those is given to hold: what its first reader needs.
        self.holds = {value: read for step in reversed(backward.steps) for value, read in step.reads.items()}

    def emit(self, op: Op, args: tuple[Argument, ...], like: Value, kind: Type | None = None) -> Value:
        output = self.transcript.value(as_computed(kind or like.type), like.name)
        return self.transcript.append(Node(op, args, (output,), self.transcript.source)).output

    def do(self, op: Op, *args: Argument) -> None:
        self.transcript.append(Node(op, args, (), self.transcript.source))

    def take_shared(self, value: Value) -> None:
        given = self.shared[value] = self.numbers[value] = self.transcript.input(value.type, value.name)
        if value.requires_grad:
            self.numbers[value] = self.emit(aten.detach.default, (given,), value, untracked(value.type))

    def take_edge(self, edge: Value, history: Value) -> None:
        numbers = self.numbers[self.holds[edge]] if edge in self.holds else self.anything(edge)
        self.tracked[edge] = self.emit(graft, (numbers, history), edge)

    def is_private(self, read: Value | None) -> bool:
        """Shared numbers are not restored but grafted, and so keep their version counter."""
        return read is not None and self.bases.get(read, read) not in self.shared

    def anything(self, like: Value) -> Value:
        scalar, kind = (TensorType(like.dtype, shape, (0,) * len(shape), like.device) for shape in ((), like.shape))
        zero = self.emit(prims.full, ((), 0, like.dtype, like.device), like, scalar)
        return self.emit(prims.broadcast, (zero, like.shape), like, kind)

    def argument(self, value: Value, step: Step) -> Value:
        read = step.reads.get(value)
        if value not in self.tracked:
            return self.anything(value) if read is None else self.numbers[read]
        if read is None or read == self.holds.get(value):
            return self.tracked[value]
        return self.emit(graft, (self.numbers[read], self.tracked[value]), value)

    def run(self, step: Step) -> None:
        node = step.node
        self.transcript.source = node.source
        arguments = {value: self.argument(value, step) for value in dict.fromkeys(node.inputs)}
        first = next((value for value in node.inputs if value in self.tracked), None)
        if step.returned and first:
            arguments[first] = self.emit(detour, (arguments[first], self.shared[step.returned[1]]), first)
        results = {output: self.transcript.value(output.type, output.name) for output in node.outputs}
        args = map_values(node.args, arguments.__getitem__)
        if node.op in (own, conform):  # its reader gets numbers that are already laid out
            node, args = evolve(node, op=aten.alias.default), args[:1]
        self.transcript.append(evolve(node, args=args, outputs=tuple(results.values()), executor=None))
        for output, result in results.items():
            if output in step.reads or (output.requires_grad and self.is_private(self.holds.get(output))):
                self.do(restore, result, self.numbers[self.holds[output]], output in step.reads and not node.aliases)
            else:
                self.holds.pop(output, None)
            if output.requires_grad:
                self.tracked[output] = result
        if step.returned and first:
            self.do(divert, results[step.returned[0]], arguments[first])
        if step.saves:
            tracked = tuple(result for result in results.values() if result.requires_grad)
            self.do(saving, tracked, tuple(self.shared[value] for value in step.checked), step.is_overwritten)
