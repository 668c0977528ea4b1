"""Forgetting gradients in a graph that none flows out of."""

from __future__ import annotations

from attrs import evolve

from sferic.ir.graph import Graph
from sferic.ir.memory import tracks_gradients
from sferic.ir.rewriting import replace_inputs
from sferic.ir.values import Value


def without_gradients(graph: Graph) -> Graph:
    """Such a graph runs with grad mode off, so its parameters are plain tensors, which need no `detach`."""
    if tracks_gradients(graph):
        return graph
    plain = {
        value: Value(value.name, evolve(value.tensor, requires_grad=False))
        for value in (*graph.inputs, *(output for node in graph.nodes for output in node.outputs))
        if value.requires_grad
    }
    if not plain:
        return graph

    def retyped(values: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple([plain.get(value, value) for value in values])

    nodes = [replace_inputs(node, plain) for node in graph.nodes]
    nodes = [
        node if plain.keys().isdisjoint(node.outputs) else evolve(node, outputs=retyped(node.outputs)) for node in nodes
    ]
    return evolve(graph, inputs=retyped(graph.inputs), nodes=tuple(nodes), outputs=retyped(graph.outputs))
