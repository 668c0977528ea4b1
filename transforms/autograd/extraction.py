"""Taking the forward graph and the backward graphs out of a partitioned joint graph."""

from __future__ import annotations

from collections.abc import Sequence

from attrs import evolve, frozen

from sferic.ir.graph import Graph, Node, bindings
from sferic.ir.saves import ExposedTensor
from sferic.ir.sizes import symbol, symbols_of
from sferic.ir.types import ScalarType, TensorType
from sferic.ir.values import Value, symbols_in, values_in
from sferic.transforms.autograd.joint import JointGraph, JointPiece
from sferic.transforms.autograd.lowering import gradient_type
from sferic.transforms.autograd.partition import Partition, Side
from sferic.transforms.autograd.replay import GraphCopier, build_replay


@frozen
class ExtractedPiece:
    """A compiled piece's graphs. Both take the last four fields, then `backward` the seeds and `replay` the edges."""

    backward: Graph
    replay: Graph
    symbols: tuple[str, ...]
    non_tensors: tuple[Value, ...]
    private: tuple[Value, ...]
    exposed: tuple[ExposedTensor, ...]  # the saveable ones come first


class Extractor:
    def __init__(self, joint: JointGraph, partition: Partition) -> None:
        self.joint = joint
        self.partition = partition
        self.nodes = joint.graph.nodes
        self.defined_at = joint.defined_at
        self.bound_at = joint.bound_at

    def forward(self, saved: Sequence[Value]) -> GraphCopier:
        """The forward graph, still without outputs. It also computes the `saved` values."""
        sides = self.partition.sides
        # A node that only backward asked for goes right after its operands, where it can join their kernel.
        place = {at: at for at, side in enumerate(sides) if side is Side.FORWARD}
        early = {output for at in place for output in self.nodes[at].outputs}
        for at in self._schedule(saved, early):
            node = self.nodes[at]
            before = [self.defined_at[value] for value in node.inputs if value in self.defined_at]
            before += [self.bound_at[name] for name in node.symbols if name in self.bound_at]
            place[at] = max((place[other] for other in before), default=-1)
        copier = GraphCopier("forward")
        copier.assumptions = list(self.joint.graph.assumptions)
        for value in self.joint.forward_inputs:
            copier.take(value)
        for at in sorted(place, key=lambda at: (place[at], sides[at] is not Side.FORWARD, at)):
            copier.copy(self.nodes[at])
        return copier

    def piece(self, piece: JointPiece, suffix: str) -> ExtractedPiece:
        """The graphs are named `backward` and `replay`, with this suffix."""
        gradients, saved, all_exposed = values_in(piece.gradients), self.partition.saved, self.joint.exposed
        nodes = self._backward_nodes(gradients, piece.seeds)
        for_replay = [self.nodes[at] for at in self._schedule(piece.replay_reads, saved)]
        read = dict.fromkeys([*(value for node in nodes + for_replay for value in node.inputs), *piece.replay_reads])
        read.update((value, None) for step in piece.steps for value in step.checked)
        non_tensors = tuple(value for value in read if value in saved and not value.is_tensor)
        private = tuple(value for value in read if value in saved and value.is_tensor)
        exposed = sorted((v for v in read if v in all_exposed), key=lambda v: not all_exposed[v].is_saveable)
        all_nodes = [*nodes, *for_replay, *(step.node for step in piece.steps)]
        symbols = self._symbols_from_forward(all_nodes, (*piece.seeds, *piece.edges, *private, *exposed))

        def begin(name: str, known: set[str]) -> GraphCopier:
            copier = GraphCopier(name + suffix)
            for text in symbols:
                copier.input(ScalarType(int, symbol(text)), text)
            for value in non_tensors + private:
                copier.take(value, self.saved_type(value) if value.is_tensor else None)
            copier.assumptions = [fact for fact in self.joint.graph.assumptions if symbols_of(fact.size) <= known]
            return copier

        copier = begin("backward", {*symbols, *symbols_in(output for node in nodes for output in node.outputs)})
        for value in (*exposed, *piece.seeds):
            copier.take(value)
        for node in nodes:
            copier.copy(node)
        backward = copier.finish(map(copier.copies.__getitem__, gradients))
        replay = build_replay(begin("replay", set(symbols)), exposed, for_replay, piece)
        return ExtractedPiece(backward, replay, symbols, non_tensors, private, tuple(all_exposed[v] for v in exposed))

    def saved_type(self, value: Value) -> TensorType:
        return gradient_type(value) if value in self.partition.copied else evolve(value.tensor, requires_grad=False)

    def _backward_nodes(self, gradients: list[Value], seeds: Sequence[Value]) -> list[Node]:
        """Whatever is recomputed stands just before its first use, so that it lives as briefly as it can."""
        sides = self.partition.sides
        late = [at for at in self._schedule(gradients, self.partition.saved) if sides[at] is Side.BACKWARD]
        from_seeds = set(seeds)
        in_order: list[Value] = []
        for at in sorted(late):
            if not from_seeds.isdisjoint(self.nodes[at].inputs) or at in self.bound_at.values():
                from_seeds.update(self.nodes[at].outputs)
                in_order += self.nodes[at].outputs
        return [self.nodes[at] for at in self._schedule(in_order + gradients, self.partition.saved)]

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

    def _symbols_from_forward(self, nodes: Sequence[Node], inputs: Sequence[Value]) -> tuple[str, ...]:
        if not self.bound_at and not bindings(self.joint.forward_inputs, set()):
            return ()
        names = symbols_in(inputs).union(*(node.symbols for node in nodes))
        late = {name for name, at in self.bound_at.items() if self.partition.sides[at] is Side.BACKWARD}
        return tuple(sorted(names - late))
