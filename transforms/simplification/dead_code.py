"""Dropping the nodes that nothing needs."""

from __future__ import annotations

from collections.abc import Callable

from attrs import evolve

from sferic.ir.analysis import binders
from sferic.ir.graph import Graph, Node
from sferic.ir.sizes import symbols_of


def eliminate_dead_code(graph: Graph, keep: Callable[[Node], bool] | None = None) -> Graph:
    """Drop the nodes that feed neither an output, an effect, nor a size that one of those uses."""
    bound_at = binders(graph)
    wanted = {bound_at.get(name) for fact in graph.assumptions for name in symbols_of(fact.size)}
    live = set(graph.outputs)
    kept = []
    for position in reversed(range(len(graph.nodes))):
        node = graph.nodes[position]
        if not live.isdisjoint(node.outputs) or node.has_effect or position in wanted or (keep and keep(node)):
            live.update(node.inputs)
            kept.append(node)
            if bound_at:
                wanted.update(map(bound_at.get, node.symbols))
    return graph if len(kept) == len(graph.nodes) else evolve(graph, nodes=tuple(reversed(kept)))
