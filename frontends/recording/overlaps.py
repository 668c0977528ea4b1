"""Keeping a write's operands as far apart as they were: eager refuses dense views that overlap in part."""

from __future__ import annotations

from collections.abc import Sequence

from attrs import evolve

from sferic.frontends.recording.results import specialize_symbols
from sferic.frontends.recording.symbols import Symbols
from sferic.frontends.recording.traits import Arguments
from sferic.ir.builder import Builder
from sferic.ir.facts import at_least, consulting, equal
from sferic.ir.graph import Node
from sferic.ir.operators import Op
from sferic.ir.ops.memory import follow, is_plain, paths_of
from sferic.ir.sizes import Dim
from sferic.ir.values import Value, symbols_in, values_in

Cuts = list[tuple[Node, int]]


def guard_overlaps(symbols: Symbols, args: Arguments, writes: Sequence[int]) -> None:
    dense = [value for value in dict.fromkeys(values_in(args)) if value.is_tensor and value.tensor.is_dense]
    by_root: dict[str, list[tuple[Value, Cuts]]] = {}
    for value in dense:
        root, cuts = _origin(symbols, value)
        by_root.setdefault(root.name, []).append((value, cuts))
    targets = set(values_in(args[at] for at in writes))
    with consulting(symbols.decide):
        for group in by_root.values():
            for at, first in enumerate(group):
                for second in group[:at]:
                    if first[0] in targets or second[0] in targets:
                        _ask(symbols, *first, *second)


def _ask(symbols: Symbols, first: Value, first_cuts: Cuts, second: Value, second_cuts: Cuts) -> None:
    arguments = tuple(node.args for node, _ in first_cuts + second_cuts)
    if not symbols_in(symbols.current_arguments(arguments)):
        return
    start, other = _offset(symbols, first_cuts), _offset(symbols, second_cuts)
    if start is None or other is None:
        specialize_symbols(symbols, arguments)
        return
    gap, lengths = other - start, (first.tensor.numel, second.tensor.numel)
    if not (at_least(gap, lengths[0]) or at_least(-gap, lengths[1]) or (equal(gap, 0) and equal(*lengths))):
        specialize_symbols(symbols, arguments)  # this op allows it, or one of the two is empty


def _origin(symbols: Symbols, value: Value) -> tuple[Value, Cuts]:
    """The tensor in whose memory a value lies, and the views that lead from there."""
    cuts = []
    while value.name in symbols.builder.views:
        node, number = symbols.builder.views[value.name]
        value = node.args[node.aliases[number] or 0]
        if not node.writes:
            cuts.append((node, number))
    return value, cuts


def _offset(symbols: Symbols, cuts: Cuts) -> Dim | None:
    """How many elements from its root's start a view begins, if primitives can say."""
    offset: Dim = 0
    for node, number in cuts:
        node = evolve(node, args=symbols.current_arguments(node.args))
        path = () if isinstance(node.op, Op) and node.op.is_own else paths_of(node)[number]
        if not is_plain(path):
            return None
        with Builder() as scratch:
            follow(node.args[0], path)
        for part in scratch.nodes:
            if part.op.name == "prims.slice":
                source, axis, start, *_ = part.args
                offset += start * source.strides[axis]
    return offset
