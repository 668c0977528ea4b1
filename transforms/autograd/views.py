"""Which values are views in eager."""

from __future__ import annotations

from collections.abc import Iterable

from sferic.ir.graph import Node
from sferic.ir.values import Value


def bases_of(nodes: Iterable[Node]) -> dict[Value, Value]:
    """For each view, the value whose memory it shares. Unlike `storages`, it leaves out what only might be one."""
    bases: dict[Value, Value] = {}
    for node in nodes:
        for output, at in zip(node.outputs, node.aliases, strict=False):
            if at is not None and type(base := node.args[at]) is Value:
                bases[output] = bases.get(base, base)
    return bases
