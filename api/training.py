"""What the pipeline needs to know of autograd regions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sferic.ir.graph import Graph, Node, Region
from sferic.runtime.autograd.bridge import Bridge, Generate


def build_region(node: Node, generate: Generate) -> Callable[..., tuple[Any, ...]]:
    assert isinstance(node.op, Region)
    return Bridge(node.op, generate)


def stages(name: str, graph: Graph) -> dict[str, Graph]:
    """The forward and backward graphs of a stage, each under a name of its own."""
    regions = [node.op for node in graph.nodes if isinstance(node.op, Region) and node.op.kind == "autograd"]
    nested = [inner for region in regions for inner in region.graphs[region.first_compiled :]]
    return {f"{name}.{inner.name}": inner for inner in nested if inner.name != "native"}
