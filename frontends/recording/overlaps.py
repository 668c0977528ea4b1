"""Guards for a write whose operands are views of one tensor.

Eager raises if such views overlap in part, as in `x[1:n].add_(x[:n-1])`. With symbolic sizes that may happen on a
later call only, so the graph must assume that they lie as they do in this one.
"""

from collections.abc import Sequence

from attrs import evolve

from sferic.frontends.recording.calls import Arguments
from sferic.frontends.recording.symbols import Symbols
from sferic.frontends.recording.types import specialize_symbols
from sferic.ir.builder import Builder
from sferic.ir.facts import at_least, consulting, equal
from sferic.ir.graph import Node
from sferic.ir.operators import Op
from sferic.ir.ops.memory import follow, is_plain, paths_of
from sferic.ir.sizes import Dim
from sferic.ir.values import Value, symbols_in, values_in

ViewChain = list[tuple[Node, int]]  # each view node, and which of its outputs


def guard_overlaps(symbols: Symbols, args: Arguments, writes: Sequence[int]) -> None:
    dense = [value for value in dict.fromkeys(values_in(args)) if value.is_tensor and value.tensor.is_dense]
    by_root: dict[str, list[tuple[Value, ViewChain]]] = {}
    for value in dense:
        root, chain = _root_of(symbols, value)
        by_root.setdefault(root.name, []).append((value, chain))
    targets = set(values_in(args[at] for at in writes))
    with consulting(symbols.decide):
        for group in by_root.values():
            for at, first in enumerate(group):
                for second in group[:at]:
                    if first[0] in targets or second[0] in targets:
                        _guard_pair(symbols, *first, *second)


def _guard_pair(symbols: Symbols, first: Value, first_chain: ViewChain, second: Value, second_chain: ViewChain) -> None:
    arguments = tuple(node.args for node, _ in first_chain + second_chain)
    if not symbols_in(symbols.current_arguments(arguments)):
        return
    start, other = _offset(symbols, first_chain), _offset(symbols, second_chain)
    if start is None or other is None:
        specialize_symbols(symbols, arguments)
        return
    gap, lengths = other - start, (first.tensor.numel, second.tensor.numel)
    if not (at_least(gap, lengths[0]) or at_least(-gap, lengths[1]) or (equal(gap, 0) and equal(*lengths))):
        specialize_symbols(symbols, arguments)  # this op allows it, or one of the two is empty


def _root_of(symbols: Symbols, value: Value) -> tuple[Value, ViewChain]:
    """The tensor in whose memory a value lies, and the views that lead from there."""
    chain = []
    while value.name in symbols.builder.views:
        node, number = symbols.builder.views[value.name]
        value = node.args[node.aliases[number] or 0]
        if not node.writes:
            chain.append((node, number))
    return value, chain


def _offset(symbols: Symbols, chain: ViewChain) -> Dim | None:
    """How many elements from its root's start a view begins, if primitives can say."""
    offset: Dim = 0
    for node, number in chain:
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
