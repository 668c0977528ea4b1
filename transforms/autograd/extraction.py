"""Taking the forward graph and the backward graphs out of a partitioned joint graph."""

from __future__ import annotations

from collections.abc import Sequence

from attrs import evolve, frozen

from sferic.ir.autograd.saves import Shared
from sferic.ir.graph import Graph, Node, bindings
from sferic.ir.sizes import symbol, symbols_of
from sferic.ir.types import ScalarType, TensorType
from sferic.ir.values import Value, symbols_in, values_in
from sferic.transforms.autograd.joint import Backward, Joint
from sferic.transforms.autograd.partition import Partition, Side
from sferic.transforms.autograd.replay import Transcript, build_replay
from sferic.transforms.autograd.rules import gradient_type


@frozen
class BackwardGraphs:
    """Both graphs take the symbols, the other scalars and objects, the saved tensors and the shared ones.

    Then `graph` takes the seeds, and `replay` the edges.
    """

    graph: Graph
    replay: Graph
    symbols: tuple[str, ...]
    others: tuple[Value, ...]
    saved: tuple[Value, ...]
    shared: tuple[Shared, ...]  # those that saved-tensor hooks see come first


class Extractor:
    def __init__(self, joint: Joint, partition: Partition) -> None:
        self.joint = joint
        self.partition = partition
        self.nodes = joint.graph.nodes
        self.defined_at = joint.defined_at
        self.bound_at = joint.bound_at

    def backward(self, name: str, backward: Backward) -> BackwardGraphs:
        gradients, partition = values_in(backward.gradients), self.partition
        nodes = self._backward_nodes(gradients, backward.seeds)
        recomputed = [self.nodes[at] for at in self._schedule(backward.reads, partition.saved)]
        read = dict.fromkeys([*(value for node in nodes + recomputed for value in node.inputs), *backward.reads])
        read.update((value, None) for step in backward.steps for value in step.checked)
        others = tuple(value for value in read if value in partition.saved and not value.is_tensor)
        saved = tuple(value for value in read if value in partition.saved and value.is_tensor)
        shared = sorted((v for v in read if v in self.joint.shared), key=lambda v: not self.joint.shared[v].is_hooked)
        ops = [*nodes, *recomputed, *(step.node for step in backward.steps)]
        symbols = self._symbols_from_outside(ops, (*backward.seeds, *backward.edges, *saved, *shared))

        def begin(name: str) -> Transcript:
            transcript = Transcript(name)
            for text in symbols:
                transcript.input(ScalarType(int, symbol(text)), text)
            for value in others + saved:
                transcript.take(value, self.saved_type(value) if value.is_tensor else None)
            known = {*symbols, *symbols_in(output for node in nodes for output in node.outputs)}
            transcript.assumptions = [fact for fact in self.joint.graph.assumptions if symbols_of(fact.size) <= known]
            return transcript

        transcript = begin(name)
        for value in (*shared, *backward.seeds):
            transcript.take(value)
        for node in nodes:
            transcript.copy(node)
        graph = transcript.finish(map(transcript.copies.__getitem__, gradients))
        transcript = begin(name.replace("backward", "replay"))
        transcript.assumptions = [fact for fact in transcript.assumptions if symbols_of(fact.size) <= set(symbols)]
        replay = build_replay(transcript, shared, recomputed, backward)
        return BackwardGraphs(graph, replay, symbols, others, saved, tuple(self.joint.shared[v] for v in shared))

    def saved_type(self, value: Value) -> TensorType:
        return gradient_type(value) if value in self.partition.copied else evolve(value.tensor, requires_grad=False)

    def _backward_nodes(self, gradients: list[Value], seeds: Sequence[Value]) -> list[Node]:
        """Whatever is recomputed stands just before its first use, so that it lives as briefly as it can."""
        sides = self.partition.sides
        late = [at for at in self._schedule(gradients, self.partition.saved) if sides[at] is Side.BACKWARD]
        seeded = set(seeds)
        firsts: list[Value] = []
        for at in sorted(late):
            if not seeded.isdisjoint(self.nodes[at].inputs) or at in self.bound_at.values():
                seeded.update(self.nodes[at].outputs)
                firsts += self.nodes[at].outputs
        return [self.nodes[at] for at in self._schedule(firsts + gradients, self.partition.saved)]

    def forward(self, saved: Sequence[Value]) -> Transcript:
        """The unfinished forward graph, which also makes these values."""
        sides = self.partition.sides
        # A node that only backward asked for goes right after its operands, where it can join their kernel.
        place = {at: at for at, side in enumerate(sides) if side is Side.FORWARD}
        early = {output for at in place for output in self.nodes[at].outputs}
        for at in self._schedule(saved, early):
            node = self.nodes[at]
            before = [self.defined_at[value] for value in node.inputs if value in self.defined_at]
            before += [self.bound_at[name] for name in node.symbols if name in self.bound_at]
            place[at] = max((place[other] for other in before), default=-1)
        transcript = Transcript("forward")
        transcript.assumptions = list(self.joint.graph.assumptions)
        for value in self.joint.inputs:
            transcript.take(value)
        for at in sorted(place, key=lambda at: (place[at], sides[at] is not Side.FORWARD, at)):
            transcript.copy(self.nodes[at])
        return transcript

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

    def _symbols_from_outside(self, nodes: Sequence[Node], inputs: Sequence[Value]) -> tuple[str, ...]:
        if not self.bound_at and not bindings(self.joint.inputs, set()):
            return ()
        names = symbols_in(inputs).union(*(node.symbols for node in nodes))
        late = {name for name, at in self.bound_at.items() if self.partition.sides[at] is Side.BACKWARD}
        return tuple(sorted(names - late))
