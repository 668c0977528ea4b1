"""Which values share memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from sferic.ir.graph import Graph, Node
from sferic.ir.ops.memory import own
from sferic.ir.storage import storages
from sferic.ir.values import Value


def bases_of(nodes: Iterable[Node]) -> dict[Value, Value]:
    """For each view, the value whose memory it shares. Unlike `storages`, it leaves out what only might be one."""
    bases: dict[Value, Value] = {}
    for node in nodes:
        for output, at in zip(node.outputs, node.aliases, strict=False):
            if at is not None and type(base := node.args[at]) is Value:
                bases[output] = bases.get(base, base)
    return bases


def exposure(graph: Graph, inputs: Iterable[Value], returned: Iterable[Value]) -> Callable[[Value], bool]:
    """Tells whether a value may lie where users can reach it: in an input, or in memory that an output takes over."""
    roots, outputs = storages(graph), set(returned)
    taken = [node.args[0] for node in graph.nodes if node.op == own and node.output in outputs]
    exposed = {roots.get(value, value) for value in (*inputs, *outputs, *taken) if value.is_tensor}
    return lambda value: roots.get(value, value) in exposed
