"""Wrapping groups of nodes into regions."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import Any

from attrs import evolve

from sferic.ir.analysis import dependencies, users
from sferic.ir.builder import strongest_effect
from sferic.ir.errors import IRError
from sferic.ir.facts import Condition
from sferic.ir.graph import Graph, Node, bindings
from sferic.ir.regions import Region
from sferic.ir.sizes import symbol, symbols_of
from sferic.ir.types import ScalarType
from sferic.ir.values import Argument, Value, symbols_in, values_in

__all__ = ["extract", "outline", "wrap"]


def extract(
    name: str, nodes: Sequence[Node], outputs: Sequence[Value], assumptions: Sequence[Condition] = ()
) -> tuple[Graph, tuple[Argument, ...]]:
    """A closed graph that does what `nodes` do, and its arguments: the values that they read, then their symbols."""
    defined = {output for node in nodes for output in node.outputs}
    read = [value for node in nodes for value in node.inputs] + list(outputs)
    inputs = tuple(dict.fromkeys(value for value in read if value not in defined))
    outside = symbols_in(inputs)
    inside: set[str] = set()
    for node in nodes:
        outside |= symbols_in(node.args) - inside
        inside.update(name for name, *_ in bindings(node.outputs, outside | inside))
        outside |= symbols_in(node.outputs) - inside
    sizes = tuple(symbol(name) for name in sorted(outside))
    taken = {value.name for value in (*inputs, *defined)}
    scalars = tuple(Value(_unlike(size.text, taken), ScalarType(int, size)) for size in sizes)
    relevant = tuple(fact for fact in assumptions if symbols_of(fact.size) <= outside | inside)
    return Graph(name, inputs + scalars, tuple(nodes), tuple(outputs), relevant), inputs + sizes


def wrap(
    kind: type[Region],
    nodes: Sequence[Node],
    outputs: Sequence[Value],
    assumptions: Sequence[Condition] = (),
    executor: str | None = None,
    **fields: Any,
) -> Node:
    """A region node that does what `nodes` do. `fields` are the region's, besides its graph."""
    graph, args = extract(kind.kind, nodes, outputs, assumptions)
    writes, aliases = _memory_use(graph)
    source = next((node.source for node in reversed(nodes) if node.source), None)
    return Node(kind(graph, **fields), args, graph.outputs, source, strongest_effect(nodes), writes, aliases, executor)


def outline(graph: Graph, groups: Sequence[Sequence[int]], kind: type[Region]) -> Graph:
    """Replace each group of node positions by one region, which stands where its last member stood, if it can.

    A region's outputs are the values that are read outside it.
    """
    leader = list(range(len(graph.nodes)))
    replacement = dict(enumerate(graph.nodes))
    read_at = users(graph)
    for group in groups:
        members, last = set(group), max(group)
        nodes = [graph.nodes[position] for position in sorted(members)]
        outputs = [value for node in nodes for value in node.outputs if not members.issuperset(read_at[value])]
        for position in members:
            leader[position] = last
            del replacement[position]
        replacement[last] = wrap(kind, nodes, outputs, graph.assumptions)
    waits: dict[int, set[int]] = {position: set() for position in replacement}
    for position, before in enumerate(dependencies(graph)):
        waits[leader[position]].update(leader[other] for other in before if leader[other] != leader[position])
    return evolve(graph, nodes=tuple(replacement[position] for position in _schedule(waits)))


def _schedule(waits: dict[int, set[int]]) -> list[int]:
    """The topological order that stays nearest to the numbering."""
    followers: dict[int, list[int]] = {position: [] for position in waits}
    for position, before in waits.items():
        for other in before:
            followers[other].append(position)
    ready = sorted(position for position, before in waits.items() if not before)
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for follower in followers[order[-1]]:
            waits[follower].remove(order[-1])
            if not waits[follower]:
                heapq.heappush(ready, follower)
    if len(order) != len(waits):
        raise IRError("these groups can't become regions: they depend on each other in a cycle")
    return order


def _memory_use(graph: Graph) -> tuple[tuple[int, ...], tuple[int | None, ...]]:
    """The inputs that a graph writes to, and the input that each output may be a view of."""
    origin = {value: position for position, value in enumerate(graph.inputs)}
    writes: set[int] = set()
    for node in graph.nodes:
        if node.writes:
            writes.update(origin[v] for v in values_in(node.args[at] for at in node.writes) if v in origin)
        for output, at in zip(node.outputs, node.aliases, strict=False):
            if at is not None and isinstance(node.args[at], Value) and node.args[at] in origin:
                origin[output] = origin[node.args[at]]
    aliases = tuple(origin.get(output) for output in graph.outputs)
    return tuple(sorted(writes)), aliases if any(at is not None for at in aliases) else ()


def _unlike(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    return name
