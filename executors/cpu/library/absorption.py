"""Merging fused kernels into the library kernels beside them: as an epilogue behind, or as a reader in front."""

import itertools
from collections.abc import Callable, Sequence

from attrs import evolve

from sferic.executors.cpu.blocks import cost, suits_blocks
from sferic.executors.cpu.library.fused import Fused
from sferic.executors.cpu.native.runs import EXECUTOR, own_placement, view_placement
from sferic.executors.cpu.statements import InputSlot, OutputSlot
from sferic.executors.fusion import lower
from sferic.executors.fusion.primitives import name_of
from sferic.ir.builder import Builder
from sferic.ir.facts import assuming
from sferic.ir.graph import Graph, Node, producer_positions, users
from sferic.ir.regions import FusionRegion, LibraryRegion, Region
from sferic.ir.rewriting import replace_inputs, wrap
from sferic.ir.storage import storages, written_inputs
from sferic.ir.types import size_hint
from sferic.ir.values import Value

_DEAREST_READER = 24  # a reader may run several times for each element


def absorb(graph: Graph, takes_tail: Callable[[Node], bool], weight_of: Callable[[Node], Value | None]) -> Graph:
    """Give library regions the fusions that they can run on blocks, while those are in the cache.

    `takes_tail` says whether an op's kernel calls an epilogue, and `weight_of` gives the operand that it can take from
    a reader.
    """
    if not any(isinstance(node.op, LibraryRegion) for node in graph.nodes):
        return graph
    absorber = _Absorber(graph)
    with assuming(graph.assumptions):
        for at, node in enumerate(graph.nodes):
            if _is_own_fusion(node):
                absorber.take_as_front(at, weight_of)
        for at, node in enumerate(graph.nodes):
            if _is_own_fusion(node) and at in absorber.nodes:
                absorber.take_as_tail(at, takes_tail)
    return evolve(graph, nodes=tuple(absorber.nodes.values()))


class _Absorber:
    """Work only ever moves to a later position, and never across a barrier."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.nodes = graph, dict(enumerate(graph.nodes))
        self.read_at = users(graph)
        self.made_at = producer_positions(graph)
        self.barriers = [0, *itertools.accumulate(node.is_barrier for node in graph.nodes)]  # before each position
        self.roots, self.written = storages(graph), written_inputs(graph)
        self.names = Builder.like(graph)
        self.names.reserve(value for node in graph.walk() for value in node.outputs)
        # The op of each library region that is still alone.
        self.heads = {
            at: self._members(node)[0]
            for at, node in self.nodes.items()
            if isinstance(node.op, LibraryRegion) and len(node.op.graph.nodes) == 1
        }

    def take_as_front(self, at: int, weight_of: Callable[[Node], Value | None]) -> None:
        """A fusion that casts a weight goes into every kernel that reads it, if nothing else does."""
        fusion = self.nodes[at]
        if len(fusion.outputs) != 1:
            return
        fronts, views = {}, []
        pending: list[tuple[Value, list[Node]]] = [(fusion.output, [])]
        for value, front in pending:
            for reader in self.read_at[value]:
                node = self.nodes.get(reader)
                if node is None or self.barriers[reader + 1] != self.barriers[at]:
                    return
                if _keeps_memory_order(node):
                    views.append(reader)
                    pending.append((node.output, [*front, node]))
                elif reader in self.heads and weight_of(self.heads[reader]) == value and reader not in fronts:
                    fronts[reader] = front
                else:
                    return
        kernel, members = lower(fusion), self._members(fusion)
        is_cheap_cast = any(name_of(node) == "cast" for node in members) and cost(kernel) <= _DEAREST_READER
        steps = {max(value.strides, key=size_hint) for value, _ in pending if value.ndim == 2}
        if not (fronts and is_cheap_cast and all(suits_blocks(kernel, OutputSlot(0), step) for step in steps)):
            return
        for reader, front in fronts.items():
            head = self.heads[reader]
            self.nodes[reader] = library_region([*members, *front, head], head.outputs, self.graph)
            for value in fusion.inputs:
                self.read_at[value].append(reader)
        for position in (at, *views):
            del self.nodes[position]

    def take_as_tail(self, at: int, takes_tail: Callable[[Node], bool]) -> None:
        """A fusion goes behind the latest kernel whose result it reads element by element."""
        fusion = self.nodes[at]
        if any(self.roots.get(value, value) in self.written for value in fusion.inputs):
            return  # by itself, it may be able to write that input in place
        sources = {self.made_at[value] for value in fusion.inputs if self.made_at.get(value) in self.heads}
        for source in sorted(sources, reverse=True):
            head = self.heads[source]
            if self.barriers[source] != self.barriers[at] or len(head.outputs) != 1 or not takes_tail(head):
                continue
            result = head.output
            is_whole = all(value.tensor.numel == result.tensor.numel for value in fusion.outputs)
            if min(self.read_at[result]) != at or not is_whole or not result.tensor.is_dense:
                continue
            if not suits_blocks(lower(fusion), InputSlot(fusion.args.index(result))):
                continue
            outputs = (*fusion.outputs, result) if len(self.read_at[result]) > 1 else fusion.outputs
            tail = self._members(fusion)
            # Storing the result too may give the kernel other axes.
            if result not in outputs or Fused(head, outputs, (), tuple(tail), self.graph.assumptions).suits_epilogue():
                members = [*self._members(self.nodes.pop(source)), *tail]
                self.nodes[at] = library_region(members, outputs, self.graph)
                del self.heads[source]
                return

    def _members(self, region: Node) -> list[Node]:
        """A region's nodes. What a fusion has inlined may exist outside it too, so that gets a new name."""
        assert isinstance(region.op, Region)
        inner, members = region.op.graph, []
        renamed = dict(zip(inner.inputs + inner.outputs, region.args + region.outputs, strict=True))
        for node in inner.nodes:
            if isinstance(region.op, FusionRegion) and node.output not in renamed:
                renamed[node.output] = self.names.value(node.output.type, node.output.name)
            outputs = tuple(renamed.get(value, value) for value in node.outputs)
            members.append(evolve(replace_inputs(node, renamed), outputs=outputs))
        return members


def library_region(members: Sequence[Node], outputs: Sequence[Value], graph: Graph) -> Node:
    """One kernel of the library. Its outputs are always fresh."""
    return evolve(wrap(LibraryRegion, members, outputs, graph.assumptions, EXECUTOR), aliases=())


def _is_own_fusion(node: Node) -> bool:
    return isinstance(node.op, FusionRegion) and node.executor == EXECUTOR


def _keeps_memory_order(node: Node) -> bool:
    """Whether the node is a view of all of its operand, which a kernel would read through other strides alone."""
    if node.op.name not in ("prims.permute", "prims.reshape") or node.executor != "torch":
        return False
    placement = view_placement(node, own_placement(node.args[0]))
    return placement is not None and node.output.tensor.has_strides(placement.strides)
