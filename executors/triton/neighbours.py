"""Finding the primitives around a node that its kernel can compute for itself, and wrapping them with it."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from attrs import evolve

from sferic.executors.fusion.materialization import CHEAP
from sferic.executors.fusion.primitives import ELEMENTWISE, FUSIBLE, VIEWS, name_of, reduced_dims, tensors_of
from sferic.ir.graph import Effect, Graph, Node, binders, producer_positions, users
from sferic.ir.regions import FusionRegion
from sferic.ir.rewriting import wrap
from sferic.ir.values import Value

Nodes: TypeAlias = dict[int, Node]  # by their positions in the graph
MOST_NODES = 96


class Neighbours:
    """A claimed graph, before its primitives are fused.

    A region gets copies of the nodes that it inlines. The planner drops those that nothing else reads. No kernel
    reaches out of its *section*, the nodes between two writes, checks or new symbols.
    """

    def __init__(self, graph: Graph, executor: str) -> None:
        self.graph, self.executor = graph, executor
        self.readers = users(graph)
        self.defined_at = producer_positions(graph)
        self.stored: set[Value] = set()  # to be read from memory, and not computed again
        binding = set(binders(graph).values())
        ends = (node.is_barrier or node.effect >= Effect.CHECK or at in binding for at, node in enumerate(graph.nodes))
        self.sections = list(itertools.accumulate(ends))

    def is_fusible(self, position: int, beside: int) -> bool:
        """Whether a kernel may compute a node in part. Eager checks every index, so that rules out a lookup."""
        if position >= len(self.graph.nodes) or self.sections[position] != self.sections[beside]:
            return False
        node = self.graph.nodes[position]
        return node.executor == self.executor and name_of(node) in FUSIBLE and name_of(node) != "take"

    def tree(self, value: Value, beside: int, allows: Callable[[Node], bool] = lambda node: True) -> Nodes | None:
        """The primitives that `value` is computed by, as far back as `allows` lets it go. None if they are many."""
        found: Nodes = {}
        pending = [value]
        while pending:
            at = self.defined_at.get(value := pending.pop())
            if at is None or at in found or value in self.stored or not self.is_fusible(at, beside):
                continue
            if allows(node := self.graph.nodes[at]):
                found[at] = node
                pending += tensors_of(node)
            if len(found) > MOST_NODES:
                return None
        return found

    def views(self, value: Value, beside: int) -> Nodes:
        """With the copies among them, which only repeat or rearrange elements."""
        return self.tree(value, beside, lambda node: name_of(node) in (*VIEWS, "copy")) or {}

    def cheap_tree(self, value: Value, beside: int) -> Nodes:
        """All that `value` is computed by, if that is next to no work, and otherwise as little as will do."""
        whole = self.tree(value, beside)
        is_cheap = whole is not None and cost(whole.values()) <= CHEAP and not any(map(reduced_dims, whole.values()))
        if whole and is_cheap:
            return whole

        def is_needed(node: Node) -> bool:
            is_late = self.defined_at[node.output] > beside and ELEMENTWISE.get(name_of(node)) == 1
            return is_late or name_of(node) in VIEWS

        return self.tree(value, beside, is_needed) or {}

    def are_ready(self, values: Iterable[Value], position: int) -> bool:
        return all(self.defined_at.get(value, -1) < position for value in values)

    def region(self, nodes: Mapping[int, Node], outputs: Sequence[Value]) -> Node:
        """A fusion of those of the nodes that the outputs need. Its outputs are fresh, even if they are views."""
        wanted, kept = set(outputs), []
        for at in sorted(nodes, reverse=True):
            if nodes[at].output in wanted:
                wanted.update(nodes[at].inputs)
                kept.append(evolve(nodes[at], executor=self.executor))
        return evolve(wrap(FusionRegion, kept[::-1], outputs, self.graph.assumptions, self.executor), aliases=())


def cost(nodes: Iterable[Node]) -> int:
    return sum(ELEMENTWISE.get(name_of(node), 0) for node in nodes)


def leaves(nodes: Mapping[int, Node], *values: Value) -> list[Value]:
    """What these nodes read from outside, and the `values` that they don't make."""
    made = {node.output for node in nodes.values()}
    read = (*values, *(value for node in nodes.values() for value in node.inputs))
    return [value for value in dict.fromkeys(read) if value not in made]
