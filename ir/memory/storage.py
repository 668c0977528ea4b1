"""Which values of a graph may lie in the same memory."""

from __future__ import annotations

import functools

from sferic.ir.graph import Graph, Node
from sferic.ir.memory.mutation import overlay
from sferic.ir.operators import Op
from sferic.ir.values import Value, values_in


def shared_arguments(node: Node) -> tuple[Value | None, ...]:
    """For each output, the argument whose memory it may share in any layout. Empty if all are fresh.

    A `reshape` or `contiguous` that copied while it was recorded may not need to later.
    """
    if node.aliases:
        shared = (None if at is None else node.args[at] for at in node.aliases)
        return tuple([argument if type(argument) is Value else None for argument in shared])
    if type(node.op) is Op and _may_return_argument(node.op.name) and len(node.outputs) == 1:
        source, result = node.args[0], node.outputs[0]
        if (
            type(source) is Value
            and source.is_tensor
            and (source.dtype, source.device) == (result.dtype, result.device)
        ):
            return (source,)
    return ()


@functools.cache
def _may_return_argument(name: str) -> bool:
    op = Op(name)
    return not op.is_own and (op.schema.aliases == (0,) or op.packet in ("aten._unsafe_view", "aten.type_as"))


def storages(graph: Graph) -> dict[Value, Value]:
    """For each value that may be a view, the input or fresh value whose memory it lies in."""
    roots: dict[Value, Value] = {}
    for node in graph.nodes:
        for output, source in zip(node.outputs, shared_arguments(node), strict=False):
            if source is not None:
                roots[output] = roots.get(source, source)
    return roots


def written_inputs(graph: Graph) -> frozenset[Value]:
    """The inputs whose memory the graph writes to, through views or through other inputs too."""
    targets = [value for node in graph.nodes if node.writes for value in values_in(node.args[at] for at in node.writes)]
    if not targets:
        return frozenset()
    targets += [node.args[2] for node in graph.nodes if node.op.name == overlay.name]
    roots = storages(graph)
    return frozenset(roots.get(target, target) for target in targets).intersection(graph.inputs)
