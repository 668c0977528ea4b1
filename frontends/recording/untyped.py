"""The types of results that no rule predicts. Their sizes are new symbols, which the program reads from them."""

import collections
import functools
from collections.abc import Collection, Hashable, Sequence

from attrs import evolve

from sferic.frontends.recording.calls import Arguments, OverloadInfo
from sferic.frontends.recording.symbols import Symbols
from sferic.ir import traits
from sferic.ir.definitions import gradient
from sferic.ir.inference import has_typing_rule
from sferic.ir.operators import Op
from sferic.ir.rewriting import substitute_arguments
from sferic.ir.sizes import Dim, Size, is_unwieldy
from sferic.ir.types import TensorType, Type, dense_strides
from sferic.ir.values import Value, argument_key, map_values, symbols_in, values_in


def is_possible(symbols: Symbols, info: OverloadInfo, args: Arguments, returned: Sequence[Value | None]) -> bool:
    """Whether a node may leave its results' types to the checks that the program makes as it runs."""
    op = info.op
    if symbols.builder.is_irreversible or op in traits.communicates:
        return False  # a failed check could not be undone
    if op.schema.is_out or op in traits.reshapes:
        return False  # passes rebuild these from their results' sizes
    if has_typing_rule(op) and any(kind.startswith("List") for kind in op.schema.returns):
        return False  # its rule has declined because the number of results follows the size
    if has_typing_rule(op):
        return op not in traits.sized_by_data and (bool(info.writes) or not any(returned))
    # A user's gradient rule counts on the relations between sizes that a type rule would give.
    return info.is_aten or not (gradient.find(op) and any(value.requires_grad for value in values_in(args)))


def types_from_results(
    symbols: Symbols,
    info: OverloadInfo,
    args: Arguments,
    real: Sequence[Type],
    returned: Sequence[Value | None],
    is_free: bool,
    varying: Collection[tuple[int, int]],
) -> list[Type]:
    """The real types with a new symbol for each size that depends on data, or if `is_free`, on the arguments."""
    by_data = info.is_sized_by_data(args)
    # A rule or a pass would take constant sizes on trust. With neither, sizes 0 and 1 can get variants of their own.
    is_checked = not (has_typing_rule(info.op) or info.writes or info.op in traits.maps_over_lists)
    known = symbols_in(args)

    def new_size(at: int, axis: int, size: Dim) -> Dim:
        if by_data or (at, axis) in varying or (is_free and not is_checked):
            return _data_size(symbols, size)
        if not is_free or size in (0, 1):
            return size
        new = symbols.for_untyped_result(symbols.hint(size), frozenset(known))
        known.add(new.text)
        return new

    types = list(real)
    for at, (kind, value) in enumerate(zip(real, returned, strict=True)):
        if isinstance(kind, TensorType) and value is not None:
            types[at] = evolve(value.tensor, requires_grad=kind.requires_grad, static=False)
        elif isinstance(kind, TensorType):
            types[at] = _resized(symbols, kind, tuple(new_size(at, *axis) for axis in enumerate(kind.shape)))
    return types


def _data_size(symbols: Symbols, size: Dim) -> Size:
    return symbols.for_result(symbols.builder.fresh_symbol("u"), symbols.hint(size))


def _resized(symbols: Symbols, real: TensorType, shape: tuple[Dim, ...]) -> TensorType:
    """The real type with these symbolic sizes. Strides that don't follow from sizes are symbols too."""
    if shape == real.shape:
        return real
    if real.is_dense:
        return evolve(real, shape=shape, strides=dense_strides(shape, None if real.is_contiguous else real.order))
    strides = tuple(stride if stride in (0, 1) else _data_size(symbols, stride) for stride in real.strides)
    return evolve(real, shape=shape, strides=strides)


@functools.lru_cache(maxsize=1024)
def _sizes_seen(op: Op, arguments: Hashable) -> set[tuple[int, int, Dim]]:
    """Each (result, axis, size) that recordings have had from an op, on arguments of these types."""
    return set()


def varying_axes(symbols: Symbols, info: OverloadInfo, args: Arguments, real: Sequence[Type]) -> set[tuple[int, int]]:
    """Each (result, axis) that has differed between recordings, and so depends on the data or on a float."""
    shapes = {at: kind.shape for at, kind in enumerate(real) if isinstance(kind, TensorType)}
    sizes = {(at, axis, size) for at, shape in shapes.items() for axis, size in enumerate(shape)}
    args = substitute_arguments(args, symbols.hints)
    seen = _sizes_seen(info.op, argument_key(map_values(args, lambda value: value.type)))
    counts = collections.Counter((at, axis) for at, axis, _ in seen | sizes)
    seen.update(size for size in sizes if counts[size[:2]] <= 2)
    return {place for place, count in counts.items() if count > 1}


def abbreviated(symbols: Symbols, kind: Type, real: Type) -> Type:
    """The type with a new symbol in place of each unwieldy size, which makes its node an untyped one."""
    if not (isinstance(kind, TensorType) and isinstance(real, TensorType) and any(map(is_unwieldy, kind.shape))):
        return kind
    return _resized(symbols, real, tuple(_data_size(symbols, dim) if is_unwieldy(dim) else dim for dim in kind.shape))
