"""Who defines, uses and must precede what in a graph."""

from __future__ import annotations

from sferic.ir.graph import Effect, Graph, Node, bindings
from sferic.ir.operators import Op
from sferic.ir.values import Value

__all__ = ["binders", "dependencies", "producers", "tracks_gradients", "users"]


def producers(graph: Graph) -> dict[Value, Node]:
    return {output: node for node in graph.nodes for output in node.outputs}


def users(graph: Graph) -> dict[Value, list[int]]:
    """The positions of the nodes that read each value. A graph output is read at position `len(graph.nodes)`."""
    found: dict[Value, list[int]] = {value: [] for value in graph.inputs}
    for position, node in enumerate(graph.nodes):
        for value in dict.fromkeys(node.inputs):
            found[value].append(position)
        for value in node.outputs:
            found[value] = []
    for value in dict.fromkeys(graph.outputs):
        found[value].append(len(graph.nodes))
    return found


def binders(graph: Graph) -> dict[str, int]:
    """For each symbol that depends on data, the position of the node that binds it."""
    bound: set[str] = set()
    bindings(graph.inputs, bound)
    return {name: at for at, node in enumerate(graph.nodes) for name, *_ in bindings(node.outputs, bound)}


def dependencies(graph: Graph) -> list[set[int]]:
    """For each node, the positions of the nodes that must run before it.

    Besides values and symbols: effects keep their order, nothing moves above a check, and nothing crosses a barrier.
    """
    bound_at = binders(graph)
    defined_at: dict[Value, int] = {}
    result = []
    last_effect = last_check = last_barrier = -1
    for position, node in enumerate(graph.nodes):
        before = {defined_at.get(value, -1) for value in node.inputs} | {last_check, last_barrier}
        if bound_at:
            before.update(bound_at.get(name, -1) for name in node.symbols)
        if node.effect:
            before.add(last_effect)
            last_effect = position
        if node.effect >= Effect.CHECK:
            last_check = position
        if node.is_barrier:
            before.update(range(last_barrier + 1, position))
            last_barrier = position
        result.append(before - {-1, position})
        defined_at.update(dict.fromkeys(node.outputs, position))
    return result


def tracks_gradients(functional: Graph) -> bool:
    """Whether a gradient can flow into something that the caller sees afterwards."""
    inputs = set(functional.inputs)
    if any(output.requires_grad and output not in inputs for output in functional.outputs):
        return True
    writes = (node for node in functional.walk() if node.writes and isinstance(node.op, Op))
    return any(value.requires_grad for node in writes for value in node.inputs)
