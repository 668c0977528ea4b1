"""Taking the forward graph and the backward graphs out of a partitioned joint graph."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from attrs import evolve, frozen

from sferic.ir.autograd import begin_checkpoint, end_checkpoint
from sferic.ir.builder import Builder
from sferic.ir.graph import Graph, Node, bindings
from sferic.ir.sizes import symbol, symbols_of
from sferic.ir.types import ScalarType, TensorType, Type
from sferic.ir.values import Value, map_values, symbols_in, values_in
from sferic.transforms.autograd.joint import Backward, Joint
from sferic.transforms.autograd.partition import Partition, Side
from sferic.transforms.autograd.rules import gradient_type, private_copy


@frozen
class BackwardGraph:
    """The graph's inputs are the symbols, the other scalars and objects, the saved tensors, and then the seeds."""

    graph: Graph
    symbols: tuple[str, ...]
    others: tuple[Value, ...]
    saved: tuple[Value, ...]


class Transcript(Builder):
    """A builder that copies nodes of the joint graph. Nothing in the copy requires a gradient."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.copies: dict[Value, Value] = {}

    def take(self, value: Value, kind: Type | None = None) -> None:
        self.copies[value] = self.input(kind or _untracked(value.type), value.name)

    def copy(self, node: Node) -> None:
        args = map_values(node.args, self.copies.__getitem__)
        outputs = tuple([self.value(_untracked(output.type), output.name) for output in node.outputs])
        for output, copy in zip(node.outputs, outputs, strict=True):
            self.copies.setdefault(output, copy)  # a node may be redone for one output while another is saved
        self.append(Node(node.op, args, outputs, node.source, node.effect, node.writes, node.aliases, node.executor))


class Extractor:
    def __init__(self, joint: Joint, partition: Partition) -> None:
        self.joint = joint
        self.partition = partition
        self.nodes = joint.graph.nodes
        self.defined_at = joint.defined_at
        self.bound_at = joint.bound_at

    def backward(self, name: str, backward: Backward) -> BackwardGraph:
        """Whatever is recomputed stands just before its first use, so that it lives as briefly as it can."""
        gradients = values_in(backward.gradients)
        sides = self.partition.sides
        late = [at for at in self._schedule(gradients, self.partition.saved) if sides[at] is Side.BACKWARD]
        seeded = set(backward.seeds)
        firsts: list[Value] = []
        for at in sorted(late):
            if not seeded.isdisjoint(self.nodes[at].inputs) or at in self.bound_at.values():
                seeded.update(self.nodes[at].outputs)
                firsts += self.nodes[at].outputs
        nodes = [self.nodes[at] for at in self._schedule(firsts + gradients, self.partition.saved)]
        read = dict.fromkeys(value for node in nodes for value in node.inputs if value in self.partition.saved)
        others = tuple(value for value in read if not value.is_tensor)
        saved = tuple(value for value in read if value.is_tensor)
        symbols = self._symbols_from_outside(nodes, backward.seeds)

        transcript = Transcript(name)
        for text in symbols:
            transcript.input(ScalarType(int, symbol(text)), text)
        for value in others + saved + backward.seeds:
            transcript.take(value, gradient_type(value) if value in self.partition.copied else None)
        for node in nodes:
            transcript.copy(node)
        known = {*symbols, *symbols_in(output for node in nodes for output in node.outputs)}
        transcript.assumptions = [fact for fact in self.joint.graph.assumptions if symbols_of(fact.size) <= known]
        return BackwardGraph(transcript.finish(map(transcript.copies.__getitem__, gradients)), symbols, others, saved)

    def forward(self, saved: Iterable[Value]) -> tuple[Transcript, dict[Value, Value]]:
        """The unfinished forward graph, and what it holds for each of the saved values."""
        sides = self.partition.sides
        # A node that only backward asked for goes right after its operands, where it can join their kernel.
        place = {at: at for at, side in enumerate(sides) if side is Side.FORWARD}
        saved = list(saved)
        early = {output for at in place for output in self.nodes[at].outputs}
        for at in self._schedule(saved, early):
            node = self.nodes[at]
            before = [self.defined_at[value] for value in node.inputs if value in self.defined_at]
            before += [self.bound_at[name] for name in node.symbols if name in self.bound_at]
            place[at] = max((place[other] for other in before), default=-1)
        transcript = Transcript("forward")
        transcript.assumptions = list(self.joint.graph.assumptions)
        held: dict[Value, Value] = {}
        copied = self.partition.copied.intersection(saved)

        def hold(values: Sequence[Value]) -> None:
            for value in values:
                if value in copied:
                    transcript.stem = f"{value.name}.saved"
                    held[value] = private_copy(transcript.copies[value])

        with transcript:
            for value in self.joint.inputs:
                transcript.take(value)
            hold(self.joint.inputs)
            for at in sorted(place, key=lambda at: (place[at], sides[at] is not Side.FORWARD, at)):
                if self.nodes[at].op not in (begin_checkpoint, end_checkpoint):
                    transcript.copy(self.nodes[at])
                    hold(self.nodes[at].outputs)
        transcript.stem = None
        return transcript, {value: held.get(value) or transcript.copies[value] for value in saved}

    def _schedule(self, wanted: Sequence[Value], given: set[Value]) -> list[int]:
        """The nodes that make `wanted` from `given`, in that order, each after those that it reads from."""
        order: list[int] = []
        done: dict[int, bool] = {}
        pending = [self.defined_at[v] for v in reversed(wanted) if v in self.defined_at and v not in given]
        while pending:
            at = pending[-1]
            if at not in done:
                done[at] = False
                inputs = reversed(self.nodes[at].inputs)
                pending += [self.defined_at[v] for v in inputs if v in self.defined_at and v not in given]
            else:
                pending.pop()
                if not done[at]:
                    done[at] = True
                    order.append(at)
        return order

    def _symbols_from_outside(self, nodes: Sequence[Node], seeds: Sequence[Value]) -> tuple[str, ...]:
        if not self.bound_at and not bindings(self.joint.inputs, set()):
            return ()
        names = symbols_in(seeds).union(*(node.symbols for node in nodes))
        late = {name for name, at in self.bound_at.items() if self.partition.sides[at] is Side.BACKWARD}
        return tuple(sorted(names - late))


@functools.lru_cache(maxsize=4096)
def _untracked(kind: Type) -> Type:
    return evolve(kind, requires_grad=False) if isinstance(kind, TensorType) and kind.requires_grad else kind
