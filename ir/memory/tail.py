"""Parting a functional graph's pure core from its tail, which writes inputs back and rebuilds views."""

from __future__ import annotations

from attrs import evolve

from sferic.ir.builder import Builder
from sferic.ir.graph import Graph
from sferic.ir.rewriting import inline

# The tail's nodes are claimed from the start, which keeps every pass and every other executor away from them.
TAIL_EXECUTOR = "torch"


def split_tail(graph: Graph) -> tuple[Graph, Graph]:
    """The core, and a tail that takes the graph's inputs followed by the core's outputs. Use it before claiming."""
    cut = len(graph.nodes)
    while cut and graph.nodes[cut - 1].executor is not None:
        cut -= 1
    nodes = graph.nodes[cut:]
    known = {*graph.inputs, *(output for node in nodes for output in node.outputs)}
    needed = [*(value for node in nodes for value in node.inputs), *graph.outputs]
    passed = tuple(dict.fromkeys(value for value in needed if value not in known))
    core = evolve(graph, nodes=graph.nodes[:cut], outputs=passed)
    return core, Graph("tail", graph.inputs + passed, nodes, graph.outputs)


def join_tail(core: Graph, tail: Graph) -> Graph:
    """Undo `split_tail`, for a core whose inputs and outputs match the old one's."""
    with Builder.like(core) as builder:
        builder.nodes += core.nodes
        return builder.finish(inline(tail, core.inputs + core.outputs))


def tracks_gradients(functional: Graph) -> bool:
    """Whether a gradient can flow into something that the caller sees afterwards."""
    inputs = set(functional.inputs)
    if any(output.requires_grad and output not in inputs for output in functional.outputs):
        return True
    return any(value.requires_grad for node in functional.nodes if node.writes for value in node.inputs)
