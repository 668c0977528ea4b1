"""Picking before computing: `take(f(x))` becomes `f(take(x))`, so a few elements never force a tensor into memory."""

from __future__ import annotations

from attrs import evolve

from sferic.executors.fusion.primitives import ELEMENTWISE, name_of, tensors_of
from sferic.ir.builder import Builder
from sferic.ir.graph import Graph, Node
from sferic.ir.operators import prims
from sferic.ir.types import typical
from sferic.ir.values import Value, map_values

FEW = 4  # a `take` is moved if its source is this many times larger than its result
FARTHEST = 16  # the most ops that it passes


def pick_early(graph: Graph, executor: str) -> Graph:
    if not any(_picks_few(node, executor) for node in graph.nodes):
        return graph
    elementwise: dict[Value, tuple[int, Node]] = {}
    with Builder.like(graph) as builder:
        for position, node in enumerate(graph.nodes):
            if node.is_barrier:
                elementwise.clear()
            if node.executor == executor and name_of(node) in ELEMENTWISE:
                elementwise[node.output] = position, node
            if not (_picks_few(node, executor) and node.args[0] in elementwise):
                builder.append(node)
                continue
            start, builder.source = len(builder.nodes), node.source
            _emit_picked(node, _passed(node, elementwise))
            builder.nodes[-1] = evolve(builder.nodes[-1], outputs=node.outputs)
            builder.nodes[start:] = [evolve(new, executor=executor) for new in builder.nodes[start:]]
    return builder.finish(graph.outputs)


def _picks_few(node: Node, executor: str) -> bool:
    if node.executor != executor or name_of(node) != "take" or node.args[0].shape[node.args[1]] == 1:
        return False
    return FEW * typical(node.output.tensor.numel) <= typical(node.args[0].tensor.numel)


def _varies(value: Value, take: Node) -> bool:
    """Whether an operand of the source's producers varies along the axis that is indexed."""
    dim: int = take.args[1] - take.args[0].ndim
    return value.ndim >= -dim and value.shape[dim] != 1


def _passed(take: Node, elementwise: dict[Value, tuple[int, Node]]) -> list[Node]:
    """The nearest producers of the source, in order."""
    values = [take.args[0]]
    for value in values:
        for operand in tensors_of(elementwise[value][1]):
            if operand in elementwise and operand not in values and _varies(operand, take) and len(values) < FARTHEST:
                values.append(operand)
    return [node for _, node in sorted(elementwise[value] for value in values)]


def _emit_picked(take: Node, producers: list[Node]) -> None:
    _, dim, index = take.args
    picked: dict[Value, Value] = {}

    def pick(value: Value) -> Value:
        if value.is_tensor and value not in picked and _varies(value, take):
            ranked = (
                value
                if value.ndim == index.ndim
                else prims.reshape(value, (1,) * (index.ndim - value.ndim) + value.shape)
            )
            picked[value] = prims.take(ranked, dim, index)
        return picked.get(value, value)

    for node in producers:
        picked[node.output] = getattr(prims, name_of(node))(*map_values(node.args, pick))
