"""How a graph's backward divides into pieces, each of which becomes one node of torch's autograd graph.

Nodes share a piece if the same outputs are the first that their gradient can come from. So a piece gets a gradient
whole or not at all, as each of its ops would in eager, and whatever passes through an output is there for hooks and
`autograd.grad` to see. Large pieces are cut further, so that parameters get their gradients as backward goes along.
"""

from __future__ import annotations

import graphlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, TypeAlias

from attrs import frozen

from sferic.ir.analysis import binders
from sferic.ir.autograd.functions import custom
from sferic.ir.autograd.markers import leaf, watch
from sferic.ir.autograd.tapes import tape
from sferic.ir.graph import Effect, Graph, Node
from sferic.ir.types import size_hint
from sferic.ir.values import Value

# A piece is cut after this many bytes of parameters (the size of DDP's buckets), but into about so many parts at most.
PART_BYTES = 25 * 2**20
MOST_PARTS = 32

Kind: TypeAlias = Literal["compiled", "custom", "tape", "view", "native"]


@frozen
class Piece:
    """Gradients come in at `results` and leave at `edges`. A custom piece or a tape has them aligned with its own."""

    kind: Kind
    positions: tuple[int, ...]
    edges: tuple[Value | None, ...]
    results: tuple[Value | None, ...]


def divide(graph: Graph) -> list[Piece]:
    """The graph's pieces, each after those that it passes gradients to."""
    groups = [part for group in _group_by_source(graph) for part in _split(graph, group)]
    group_of = {output: at for at, group in enumerate(groups) for p in group for output in graph.nodes[p].outputs}
    edges = [_edges(graph, group) for group in groups]
    crossing = {*graph.outputs, *(edge for group in edges for edge in group)}
    watched = watched_outputs(graph)
    needs = {
        at: {group_of[source] for edge in group if edge and (source := watched.get(edge, edge)) in group_of}
        for at, group in enumerate(edges)
    }
    # Users' backwards and torch's formulas run in eager's order, which matters if they hold collectives.
    for earlier, later in itertools.pairwise(
        at for at, group in enumerate(groups) if graph.nodes[group[0]].op in (custom, tape)
    ):
        needs[later].add(earlier)
    pieces = []
    for at in graphlib.TopologicalSorter(needs).static_order():
        nodes = [graph.nodes[position] for position in groups[at]]
        results: list[Value | None]
        if nodes[0].op == custom:
            outputs = iter(nodes[0].outputs)
            results = [None if result is None else next(outputs) for result in nodes[0].args[1]]
        elif nodes[0].op == tape:
            results = [out if out.requires_grad and out in crossing else None for out in nodes[0].outputs[:-1]]
        else:
            results = [
                output for node in nodes for output in node.outputs if output.requires_grad and output in crossing
            ]
        pieces.append(Piece(kind_of(nodes[0]), tuple(groups[at]), edges[at], tuple(results)))
    return pieces


def watched_outputs(graph: Graph) -> dict[Value, Value]:
    """For each `watch`, the output that takes its gradient."""
    return {node.output: graph.outputs[node.args[1]] for node in graph.nodes if node.op == watch}


def needed_nodes(graph: Graph, values: Iterable[Value]) -> set[int]:
    """The positions of the nodes that make these values, with those that bind their sizes or draw before them."""
    wanted, bound_at = set(values), binders(graph)
    needed: set[int] = set()
    for position in reversed(range(len(graph.nodes))):
        node = graph.nodes[position]
        if position in needed or not wanted.isdisjoint(node.outputs) or (needed and node.effect is Effect.RANDOM):
            needed.add(position)
            wanted.update(node.inputs)
            if bound_at:
                needed.update(bound_at[name] for name in node.symbols if name in bound_at)
    return needed


def kind_of(node: Node) -> Kind:
    """Torch itself differentiates the views that users hold, and new leaves."""
    if node.op == custom:
        return "custom"
    if node.op == tape:
        return "tape"
    return "view" if node.executor == "torch" else "native" if node.op == leaf else "compiled"


def _group_by_source(graph: Graph) -> list[list[int]]:
    """Group the nodes that a gradient reaches, by the set of places that it can come from."""
    sources: dict[Value, int] = defaultdict(int)  # sets, as bits
    for bit, output in enumerate(graph.outputs):
        if output.requires_grad:
            sources[output] |= 1 << bit
    bit = len(graph.outputs)
    groups: dict[int, list[int]] = defaultdict(list)
    for position in reversed(range(len(graph.nodes))):
        node = graph.nodes[position]
        reached = 0
        for output in node.outputs:
            reached |= sources.get(output, 0)
        if not reached or node.op == watch:
            continue
        kind = kind_of(node)
        groups[reached if kind == "compiled" else -1 - position].append(position)
        if kind == "compiled":
            for value in node.inputs:
                if value.requires_grad:
                    sources[value] |= reached
        elif kind != "view":
            for value in node.args[0] if kind == "custom" else node.inputs:
                if value and value.requires_grad:  # such a backward may give None for any one of them
                    sources[value] |= 1 << bit
                    bit += 1
    return [group[::-1] for group in reversed(groups.values())]


def _edges(graph: Graph, group: Sequence[int]) -> tuple[Value | None, ...]:
    nodes = [graph.nodes[position] for position in group]
    if nodes[0].op == custom:
        return tuple(value if value and value.requires_grad else None for value in nodes[0].args[0])
    if nodes[0].op == tape:
        return tuple(value for value in nodes[0].inputs if value.requires_grad)
    inside = {output for node in nodes for output in node.outputs}
    return tuple(dict.fromkeys(v for node in nodes for v in node.inputs if v.requires_grad and v not in inside))


def _split(graph: Graph, group: list[int]) -> Iterator[list[int]]:
    """Cut where few gradients cross, such as between residual blocks. The larger a part grows, the more may cross."""
    nodes = [graph.nodes[position] for position in group]
    last_read = {value: at for at, node in enumerate(nodes) for value in node.inputs if value.requires_grad}
    weights = {v: size_hint(v.tensor.numel) * v.dtype.itemsize for v in last_read if v.tensor.static}
    remaining = sum(weights.values())
    limit = max(PART_BYTES, remaining // MOST_PARTS)
    start = gathered = 0
    crossing: set[Value] = set()
    for at, node in enumerate(nodes):
        weight = sum(weights.pop(value, 0) for value in node.inputs)
        if weight and 0 < len(crossing) <= gathered // limit and 2 * remaining >= limit:
            yield group[start:at]
            start, gathered = at, 0
        gathered += weight
        remaining -= weight
        crossing.difference_update(value for value in node.inputs if last_read.get(value) == at)
        crossing.update(output for output in node.outputs if output in last_read)
    yield group[start:]
