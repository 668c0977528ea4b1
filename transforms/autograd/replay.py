"""Building a piece's replay graph, which makes eager's own autograd nodes from what the piece has saved.

The graph runs each of the piece's ops again, with grad mode on. An argument on which the op's gradient doesn't depend
was never saved, so zeros stand in for it. The result is then wrong, until `autograd.restore` gives it forward's values.
"""

import functools
from collections.abc import Sequence

from attrs import evolve

from sferic.ir.builder import Builder, as_computed
from sferic.ir.graph import Graph, Node
from sferic.ir.operators import Op, aten, prims
from sferic.ir.ops.autograd import detour, divert, note_saves, reread, restore, restore_statistics
from sferic.ir.ops.memory import conform, graft, own
from sferic.ir.types import TensorType, Type
from sferic.ir.values import Argument, Value, map_values
from sferic.transforms.autograd.exposure import bases_of
from sferic.transforms.autograd.joint import JointPiece, ReplayStep


class GraphCopier(Builder):
    """A builder that copies nodes of the joint graph. Nothing in the copy requires grad."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.copies: dict[Value, Value] = {}

    def take(self, value: Value, kind: Type | None = None) -> None:
        """Add an input that stands for this value."""
        self.copies[value] = self.input(kind or _untracked(value.type), value.name)

    def copy(self, node: Node) -> None:
        args = map_values(node.args, self.copies.__getitem__)
        if node.op == reread:
            self.copies[node.output] = args[0]
            return
        outputs = tuple([self.value(_untracked(output.type), output.name) for output in node.outputs])
        for output, copy in zip(node.outputs, outputs, strict=True):
            self.copies.setdefault(output, copy)  # a node may be recomputed for one output while another is saved
        self.append(Node(node.op, args, outputs, node.source, node.effect, node.writes, node.aliases, node.executor))


@functools.lru_cache(maxsize=4096)
def _untracked(kind: Type) -> Type:
    return evolve(kind, requires_grad=False) if isinstance(kind, TensorType) and kind.requires_grad else kind


def build_replay(copier: GraphCopier, exposed: Sequence[Value], nodes: Sequence[Node], piece: JointPiece) -> Graph:
    """`copier` has the inputs that come before the exposed tensors. `nodes` compute from them what the steps read."""
    emitter = _ReplayEmitter(copier, piece, bases_of(nodes))
    for value in exposed:
        emitter.take_exposed(value)
    histories = [copier.input(as_computed(edge.type), edge.name) for edge in piece.edges]
    for node in nodes:
        copier.copy(node)
    for edge, history in zip(piece.edges, histories, strict=True):
        emitter.take_edge(edge, history)
    for step in piece.steps:
        emitter.replay(step)
    return copier.finish(emitter.tracked[value] for value in (*piece.results, *piece.edges))


class _ReplayEmitter:
    """Each table is by a value of the joint graph."""

    def __init__(self, copier: GraphCopier, piece: JointPiece, bases: dict[Value, Value]) -> None:
        self.copier = copier
        self.bases = bases
        self.data = copier.copies  # the right values, with no history
        self.exposed: dict[Value, Value] = {}  # as the graph is given them
        self.tracked: dict[Value, Value] = {}  # the edges and the steps' results, with their history
        # Whose data each tracked tensor holds: what its first reader needs.
        self.holds = {value: read for step in reversed(piece.steps) for value, read in step.reads.items()}

    def take_exposed(self, value: Value) -> None:
        given = self.exposed[value] = self.data[value] = self.copier.input(value.type, value.name)
        if value.requires_grad:
            self.data[value] = self._emit(aten.detach.default, (given,), value, _untracked(value.type))

    def take_edge(self, edge: Value, history: Value) -> None:
        data = self.data[self.holds[edge]] if edge in self.holds else self._zeros(edge)
        self.tracked[edge] = self._emit(graft, (data, history), edge)

    def replay(self, step: ReplayStep) -> None:
        node = step.node
        self.copier.source = node.source
        arguments = {value: self._argument(value, step) for value in dict.fromkeys(node.inputs)}
        first = next((value for value in node.inputs if value in self.tracked), None)
        if step.returned and first:
            arguments[first] = self._emit(detour, (arguments[first], self.exposed[step.returned[1]]), first)
        results = {output: self.copier.value(output.type, output.name) for output in node.outputs}
        args = map_values(node.args, arguments.__getitem__)
        if node.op in (own, conform):  # its reader gets data that is already laid out
            node, args = evolve(node, op=aten.alias.default), args[:1]
        self.copier.append(evolve(node, args=args, outputs=tuple(results.values()), executor=None))
        if step.statistics:
            self._do(restore_statistics, results[node.outputs[0]], tuple(self.data[each] for each in step.statistics))
        for output, result in results.items():
            if output in step.reads or (output.requires_grad and self._is_private(self.holds.get(output))):
                self._do(restore, result, self.data[self.holds[output]], output in step.reads and not node.aliases)
            else:
                self.holds.pop(output, None)
            if output.requires_grad:
                self.tracked[output] = result
        if step.returned and first:
            self._do(divert, results[step.returned[0]], arguments[first])
        if step.saves:
            tracked = tuple(result for result in results.values() if result.requires_grad)
            self._do(note_saves, tracked, tuple(self.exposed[value] for value in step.checked), step.is_overwritten)

    def _argument(self, value: Value, step: ReplayStep) -> Value:
        read = step.reads.get(value)
        if value not in self.tracked:
            return self._zeros(value) if read is None else self.data[read]
        if read is None or read == self.holds.get(value):
            return self.tracked[value]
        return self._emit(graft, (self.data[read], self.tracked[value]), value)

    def _is_private(self, read: Value | None) -> bool:
        """Only private data is restored. Exposed data is grafted by its reader, and so keeps its version counter."""
        return read is not None and self.bases.get(read, read) not in self.exposed

    def _zeros(self, like: Value) -> Value:
        scalar, kind = (TensorType(like.dtype, shape, (0,) * len(shape), like.device) for shape in ((), like.shape))
        zero = self._emit(prims.full, ((), 0, like.dtype, like.device), like, scalar)
        return self._emit(prims.broadcast, (zero, like.shape), like, kind)

    def _emit(self, op: Op, args: tuple[Argument, ...], like: Value, kind: Type | None = None) -> Value:
        output = self.copier.value(as_computed(kind or like.type), like.name)
        return self.copier.append(Node(op, args, (output,), self.copier.source)).output

    def _do(self, op: Op, *args: Argument) -> None:
        self.copier.append(Node(op, args, (), self.copier.source))
