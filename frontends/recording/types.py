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
from sferic.ir.definitions import type_rule, view_rule
from sferic.ir.facts import at_least, consulting, equal
from sferic.ir.inference import flatten_results, out_of_place
from sferic.ir.operators import Op
from sferic.ir.ops.promotion import INTEGERS
from sferic.ir.rewriting import substitute_arguments
from sferic.ir.sizes import Dim, Size, symbol
from sferic.ir.types import PLAIN_TENSORS, TensorType, Type, dense_strides
from sferic.ir.values import argument_key, map_values, symbols_in, values_in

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


def result_types(symbols: Symbols, info: OverloadInfo, args: Arguments, real: Sequence[Type]) -> Sequence[Type]:
    """An op whose rule is missing, or disagrees with the real result, specializes its symbols: slower, but right."""
    by_data = info.sized_by_data is not None and info.sized_by_data(args)
    symbolic = bool(symbols.hints) and bool(symbols_in(args := symbols.current_arguments(args)))
    varying = set() if info.is_aten else _varying_axes(info.op, substitute_arguments(args, symbols.hints), real)
    if not (symbolic or by_data or varying):
        return real
    # The layers of a model repeat, and the facts that a rule needed the first time still hold.
    key = info.op, argument_key(map_values(args, lambda value: value.type)), tuple(real)
    if key in symbols.rule_cache:
        return symbols.rule_cache[key]
    computed = len(symbols.computed)
    types = _by_rule(symbols, info, args, real)
    if types is not None:
        if len(symbols.computed) == computed:
            symbols.rule_cache[key] = types
        return types
    specialize_symbols(symbols, args)
    return [
        _with_data_sizes(symbols, kind, [axis for axis in range(kind.ndim) if by_data or (at, axis) in varying])
        if isinstance(kind, TensorType) and (by_data or kind.is_dense)
        else kind
        for at, kind in enumerate(real)
    ]


@functools.lru_cache(maxsize=1024)
def _sizes_seen(op: Op, arguments: Hashable) -> set[tuple[int, int, Dim]]:
    """Each (result, axis, size) that recordings have had from a custom op, on arguments of these types."""
    return set()


def _varying_axes(op: Op, args: Arguments, real: Sequence[Type]) -> set[tuple[int, int]]:
    """Each (result, axis) of a custom op that has differed between recordings, and so depends on the data."""
    shapes = {at: kind.shape for at, kind in enumerate(real) if isinstance(kind, TensorType)}
    sizes = {(at, axis, size) for at, shape in shapes.items() for axis, size in enumerate(shape)}
    seen = _sizes_seen(op, argument_key(map_values(args, lambda value: value.type)))
    counts = collections.Counter((at, axis) for at, axis, _ in seen | sizes)
    seen.update(size for size in sizes if counts[size[:2]] <= 2)
    return {place for place, count in counts.items() if count > 1}


def _by_rule(symbols: Symbols, info: OverloadInfo, args: Arguments, real: Sequence[Type]) -> list[Type] | None:
    """The results' types by the op's type rule, or None if it has none or gets them wrong."""
    try:
        with symbols.builder, consulting(symbols.decide):
            if rule := view_rule.find(info.op):
                rule(*args)
            _guard_int_ranges(symbols, info.op, args, real)
            predicted = _predict(info, symbols.current_arguments(args))
            if predicted is NotImplemented:
                log.debug("%s has no rule for these sizes", info.op)
                return None
            predicted = predicted if isinstance(predicted, tuple | list) else [predicted]
            return [_reconcile(symbols, *pair) for pair in zip(predicted, real, strict=True)]
    except Exception as error:
        log.debug("the type rule of %s fails: %r", info.op, error)
        return None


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
    return target.type if all(map(equal, result.shape, target.shape)) else NotImplemented


def _apply_rule(op: Op, args: Arguments) -> Any:
    rule = type_rule.find(op)
    return NotImplemented if rule is None else rule(*args)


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


def _with_data_sizes(symbols: Symbols, real: TensorType, axes: Collection[int]) -> TensorType:
    """The real type with a new symbol for the size of each of these axes."""
    if not axes:
        return real
    shape = tuple(
        symbols.for_result(symbols.builder.fresh_symbol("u"), symbols.hint(size)) if axis in axes else size
        for axis, size in enumerate(real.shape)
    )
    return evolve(real, shape=shape, strides=dense_strides(shape, None if real.is_contiguous else real.order))
