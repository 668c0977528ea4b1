"""The symbolic types of a recording's real tensors."""

import collections
import functools
import logging
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import torch
from attrs import evolve

from sferic.frontends._torch import is_zero_tensor
from sferic.frontends.recording.building import Unrecordable
from sferic.frontends.recording.calls import Arguments, OverloadInfo
from sferic.frontends.recording.symbols import Symbols
from sferic.ir import traits
from sferic.ir.builder import Builder
from sferic.ir.definitions import decomposition, gradient, type_rule, view_rule
from sferic.ir.errors import reraise_interruption
from sferic.ir.facts import at_least, consulting, equal
from sferic.ir.inference import flatten_results, has_typing_rule, out_of_place
from sferic.ir.operators import Op
from sferic.ir.ops.promotion import INTEGERS
from sferic.ir.rewriting import as_tuple, substitute_arguments
from sferic.ir.sizes import Dim, Size, is_unwieldy, symbol
from sferic.ir.types import PLAIN_TENSORS, ScalarType, TensorType, Type, dense_strides
from sferic.ir.values import Value, argument_key, map_values, symbols_in, values_in

log = logging.getLogger("sferic")


def require_plain(tensor: torch.Tensor) -> None:
    """Raise for a tensor that a TensorType can't describe."""
    if type(tensor) not in PLAIN_TENSORS:
        raise Unrecordable(f"a tensor of the subclass {type(tensor).__name__} is used")
    if tensor.is_nested or tensor.is_quantized or tensor.layout is not torch.strided:
        kind = "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else str(tensor.layout)
        raise Unrecordable(f"a {kind.removeprefix('torch.')} tensor is used")


def require_resolved(tensor: torch.Tensor) -> None:
    if tensor.is_conj() or tensor.is_neg() or is_zero_tensor(tensor):
        raise Unrecordable("an input is a lazy conjugate, negation or zero")


def input_type(
    symbols: Symbols, real: TensorType, sizes: Mapping[int, Hashable], strides: Collection[int]
) -> TensorType:
    """The type with symbols for the axes in `sizes`, and for those of `strides` that don't follow from sizes."""
    shape = tuple(
        symbols.for_input("s", size, sizes[axis]) if axis in sizes and size > 1 else size
        for axis, size in enumerate(map(symbols.hint, real.shape))
    )
    result = list(real.strides)
    extents: dict[int, Dim] = {}  # what the inner axes span, by its real value
    for axis in reversed(real.order):
        stride = symbols.hint(real.strides[axis])
        if stride in extents:
            result[axis] = extents[stride]
        elif stride > 1 and shape[axis] != 1 and axis in strides:
            result[axis] = symbols.for_input("s", stride)
        if shape[axis] not in (0, 1) and stride:
            extents[stride * symbols.hint(shape[axis])] = result[axis] * shape[axis]
    return evolve(real, shape=shape, strides=tuple(result))


def fit(symbols: Symbols, real: TensorType, shape: Sequence[Dim], strides: Sequence[Dim]) -> TensorType | None:
    """The real type, given this symbolic shape and these or dense strides. None if they don't match the real ones."""
    if tuple(map(symbols.hint, shape)) != real.shape:
        return None
    shape = tuple(map(symbols.current, shape))
    candidates = [tuple(map(symbols.current, strides)), dense_strides(shape, real.order)]
    hints = [tuple(map(symbols.hint, candidate)) for candidate in candidates]
    # A size that is 0 or 1 only in this call says nothing about the order of the axes.
    degenerate = any(isinstance(dim, Size) and size in (0, 1) for dim, size in zip(shape, real.shape, strict=True))
    fitting = [at for at, hint in enumerate(hints) if real.has_strides(hint)]
    if not fitting:
        return None
    best = next((at for at in fitting if degenerate or hints[at] == real.strides), fitting[0])
    return TensorType(real.dtype, shape, candidates[best], real.device, real.requires_grad)


def specialize_symbols(symbols: Symbols, args: Arguments) -> None:
    for name in sorted(symbols_in(args)):
        symbols.specialize(symbol(name))


def result_types(
    symbols: Symbols, info: OverloadInfo, args: Arguments, real: Sequence[Type], returned: Sequence[Value | None]
) -> Sequence[Type] | None:
    """The types that an op's results have at any size. None if its rule is wrong, or has to know the sizes and numbers.

    `returned` has the value of each result that is one of the op's arguments.
    """
    symbolic = bool(symbols.hints) and bool(symbols_in(args := symbols.current_arguments(args)))
    floats = [args[at] for at in info.float_positions] if info.is_aten and not info.sized_by_floats else args
    has_floats = symbols.has_numbers and any(type(value.type) is ScalarType for value in values_in(floats))
    by_data = _is_sized_by_data(info, args)
    if not (symbolic or by_data or has_floats or not info.is_aten):
        return real
    varying = _varying_axes(symbols, info, args, real) if has_floats or not info.is_aten else set()
    if not (symbolic or by_data or has_floats or varying):
        return real
    # The layers of a model repeat, and the facts that a rule needed the first time still hold.
    key = info.op, argument_key(map_values(args, lambda value: value.type)), tuple(real)
    if key in symbols.rule_cache:
        return symbols.rule_cache[key]
    computed = len(symbols.computed)
    # Rules are written for constants in the place of an `int`.
    evades_rule = info.is_aten and has_typing_rule(info.op) and symbols_in(args[at] for at in info.int_positions)
    if evades_rule and not any(isinstance(kind, TensorType) and kind.ndim for kind in real):
        return None  # only a new size would mark the node as untyped
    types = NotImplemented if evades_rule else _by_rule(symbols, info, args, real)
    if types is NotImplemented:
        if not _can_be_untyped(symbols, info, args, returned):
            return None
        is_free = symbolic or (has_floats and info.sized_by_floats)
        return _read_from_results(symbols, info, symbols.current_arguments(args), real, returned, is_free, varying)
    if types is not None and len(symbols.computed) == computed:
        symbols.rule_cache[key] = types
    return types  # type: ignore[no-any-return]


def specialized_types(symbols: Symbols, info: OverloadInfo, args: Arguments, real: Sequence[Type]) -> Sequence[Type]:
    """Serve only the present sizes of the arguments. Those of the results may still depend on data."""
    specialize_symbols(symbols, args)
    varying = set() if info.is_aten else _varying_axes(symbols, info, args, real)
    return _read_from_results(symbols, info, args, real, [None] * len(real), False, varying)


def _is_sized_by_data(info: OverloadInfo, args: Arguments) -> bool:
    return info.sized_by_data is not None and info.sized_by_data(args)


def _can_be_untyped(symbols: Symbols, info: OverloadInfo, args: Arguments, returned: Sequence[Value | None]) -> bool:
    """Whether a node may leave its results' types to the checks that the program makes as it runs."""
    op = info.op
    if symbols.builder.is_irreversible or op in traits.communicates:
        return False  # a failed check could not be undone
    if op.schema.is_out or op in traits.reshapes:
        return False  # passes rebuild these from their results' sizes
    if has_typing_rule(op):
        return op not in traits.sized_by_data and (bool(info.writes) or not any(returned))
    # A user's gradient rule counts on the relations between sizes that a type rule would give.
    return info.is_aten or not (gradient.find(op) and any(value.requires_grad for value in values_in(args)))


def _read_from_results(
    symbols: Symbols,
    info: OverloadInfo,
    args: Arguments,
    real: Sequence[Type],
    returned: Sequence[Value | None],
    is_free: bool,
    varying: Collection[tuple[int, int]],
) -> list[Type]:
    """The real types with a new symbol for each size that depends on data, or if `is_free`, on the arguments."""
    by_data = _is_sized_by_data(info, args)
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
            same = symbols.current_type(value.type)
            types[at] = evolve(same, requires_grad=kind.requires_grad, static=False)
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


def _varying_axes(symbols: Symbols, info: OverloadInfo, args: Arguments, real: Sequence[Type]) -> set[tuple[int, int]]:
    """Each (result, axis) that has differed between recordings, and so depends on the data or on a float."""
    shapes = {at: kind.shape for at, kind in enumerate(real) if isinstance(kind, TensorType)}
    sizes = {(at, axis, size) for at, shape in shapes.items() for axis, size in enumerate(shape)}
    args = substitute_arguments(args, symbols.hints)
    seen = _sizes_seen(info.op, argument_key(map_values(args, lambda value: value.type)))
    counts = collections.Counter((at, axis) for at, axis, _ in seen | sizes)
    seen.update(size for size in sizes if counts[size[:2]] <= 2)
    return {place for place, count in counts.items() if count > 1}


def _by_rule(symbols: Symbols, info: OverloadInfo, args: Arguments, real: Sequence[Type]) -> Any:
    """The results' types by the op's rule. NotImplemented if it has none for these arguments; None if it errs."""
    try:
        with symbols.builder, consulting(symbols.decide):
            if rule := view_rule.find(info.op):
                rule(*args)
            _guard_int_ranges(symbols, info.op, args, real)
            predicted = _predict(info, symbols.current_arguments(args))
            if predicted is NotImplemented:
                return NotImplemented
            predicted = predicted if isinstance(predicted, tuple | list) else [predicted]
            types = [_reconcile(symbols, *pair) for pair in zip(predicted, real, strict=True)]
            if not any(is_unwieldy(dim) for kind in types if isinstance(kind, TensorType) for dim in kind.shape):
                return types
            is_new_memory = info.is_aten and all(at is None for at in info.op.schema.aliases)
            if not (is_new_memory and _can_be_untyped(symbols, info, args, ())):
                return types
            return [_abbreviated(symbols, *pair) for pair in zip(types, real, strict=True)]
    except Exception as error:
        reraise_interruption(error)
        log.debug("the type rule of %s fails: %r", info.op, error)
        return None


def _abbreviated(symbols: Symbols, kind: Type, real: Type) -> Type:
    """The type with a new symbol in place of each unwieldy size, which makes its node an untyped one."""
    if not (isinstance(kind, TensorType) and isinstance(real, TensorType) and any(map(is_unwieldy, kind.shape))):
        return kind
    return _resized(symbols, real, tuple(_data_size(symbols, dim) if is_unwieldy(dim) else dim for dim in kind.shape))


def _guard_int_ranges(symbols: Symbols, op: Op, args: Arguments, real: Sequence[Type]) -> None:
    """Record whether the symbolic ints that an op computes with fit its dtypes. A kernel takes only those that do."""
    pairs = zip(op.schema.parameters, args, strict=True)
    given = [arg for parameter, arg in pairs if "int" not in parameter.type.lower()]
    numbers = [item for item in flatten_results(given) if type(item) is Size]
    if not numbers:
        return
    kinds = (*real, *(value.type for value in values_in(args)))
    dtypes = {kind.dtype for kind in kinds if isinstance(kind, TensorType)}
    for number in numbers:
        # An int that is an input fits 64 bits, but a product of two may not.
        is_large = not number.is_symbol and "n" in number.text and symbols.is_known(number)
        is_large |= not symbols.defined.isdisjoint(number.symbols)
        for dtype in INTEGERS:
            if is_large if dtype is torch.int64 else dtype in dtypes:
                limits = torch.iinfo(dtype)
                if not (at_least(number, limits.min) and at_least(limits.max, number)):
                    break


def _predict(info: OverloadInfo, args: Arguments) -> Any:
    op = info.op
    result = _apply_rule(op, args)
    if result is not NotImplemented or info.writes != (0,) or not info.is_aten or info.returns_nothing:
        return result
    # An in-place op keeps its first argument's type, under the conditions of its out-of-place form.
    target, *others = values_in(args)
    others = [value for value in others if value.is_tensor]
    if op.packet == "aten.copy_":
        return target.type if _broadcasts(others[0].shape, target.shape) else NotImplemented
    pure = out_of_place(op)
    result = NotImplemented if pure is None else _apply_rule(pure, args)
    if result is NotImplemented:
        return NotImplemented if others else target.type
    result = result[0] if isinstance(result, list) else result
    return target.type if all(map(equal, result.shape, target.shape)) else NotImplemented


def _apply_rule(op: Op, args: Arguments) -> Any:
    if rule := type_rule.find(op):
        return rule(*args)
    with Builder():
        result = rule(*args) if (rule := decomposition.find(op)) else NotImplemented
    return result if result is NotImplemented else [value.type for value in as_tuple(result)]


def _broadcasts(shape: Sequence[Dim], target: Sequence[Dim]) -> bool:
    return all(a == 1 or equal(a, b) or equal(a, 1) for a, b in zip(reversed(shape), reversed(target), strict=False))


def _reconcile(symbols: Symbols, predicted: Type, real: Type) -> Type:
    """The type that a rule predicted, checked against the real one."""
    if not isinstance(real, TensorType):
        return real
    if not isinstance(predicted, TensorType):
        raise TypeError(f"the rule gives {predicted}, but the op gave a tensor")
    for dim, size in zip(predicted.shape, real.shape, strict=True):
        if isinstance(dim, Size) and dim.is_symbol and dim.text not in symbols.hints:
            symbols.for_result(dim, symbols.hint(size))
    fitted = fit(symbols, real, predicted.shape, predicted.strides)
    if fitted is None:
        raise ValueError(f"the rule gives {predicted}, but the op gave {real}")
    for dim in fitted.shape:
        # A size that a node binds just now needs no check, and can't have one before that node.
        if isinstance(dim, Size) and not (dim.is_symbol and dim.text[0] == "u"):
            at_least(dim, 0)
    return fitted
