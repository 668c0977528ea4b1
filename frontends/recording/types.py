"""The symbolic types of a recording's real tensors."""

import logging
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import torch
from attrs import evolve

from sferic.frontends._torch.functorch import is_wrapper
from sferic.frontends._torch.tensors import is_zero_tensor
from sferic.frontends.recording import untyped
from sferic.frontends.recording.building import Unrecordable
from sferic.frontends.recording.calls import Arguments, OverloadInfo
from sferic.frontends.recording.symbols import Symbols
from sferic.ir import traits
from sferic.ir.builder import Builder
from sferic.ir.definitions import decomposition, type_rule, view_rule
from sferic.ir.errors import reraise_interruption
from sferic.ir.facts import at_least, consulting, equal
from sferic.ir.inference import flatten_results, has_typing_rule, out_of_place, without_out
from sferic.ir.operators import Op
from sferic.ir.ops.promotion import INTEGERS
from sferic.ir.rewriting import as_tuple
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
    if is_wrapper(tensor):
        raise Unrecordable("an input comes from inside a torch.func transform")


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
    by_data = info.is_sized_by_data(args)
    if not (symbolic or by_data or has_floats or not info.is_aten):
        return real
    varying = untyped.varying_axes(symbols, info, args, real) if has_floats or not info.is_aten else set()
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
    types = NotImplemented if evades_rule else _by_rule(symbols, info, args, real, returned)
    if types is NotImplemented:
        if not untyped.is_possible(symbols, info, args, returned):
            return None
        is_free = symbolic or (has_floats and info.sized_by_floats)
        return untyped.types_from_results(
            symbols, info, symbols.current_arguments(args), real, returned, is_free, varying
        )
    if types is not None and len(symbols.computed) == computed:
        symbols.rule_cache[key] = types
    return types  # type: ignore[no-any-return]


def specialized_types(symbols: Symbols, info: OverloadInfo, args: Arguments, real: Sequence[Type]) -> Sequence[Type]:
    """Serve only the present sizes of the arguments. Those of the results may still depend on data."""
    specialize_symbols(symbols, args)
    varying = set() if info.is_aten else untyped.varying_axes(symbols, info, args, real)
    return untyped.types_from_results(symbols, info, args, real, [None] * len(real), False, varying)


def _by_rule(
    symbols: Symbols, info: OverloadInfo, args: Arguments, real: Sequence[Type], returned: Sequence[Value | None]
) -> Any:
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
            if not (is_new_memory and untyped.is_possible(symbols, info, args, returned)):
                return types
            return [untyped.abbreviated(symbols, *pair) for pair in zip(types, real, strict=True)]
    except Exception as error:
        reraise_interruption(error)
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
        is_large |= not symbols.defined.isdisjoint(number.symbols)
        for dtype in INTEGERS:
            if is_large if dtype is torch.int64 else dtype in dtypes:
                limits = torch.iinfo(dtype)
                if not (at_least(number, limits.min) and at_least(limits.max, number)):
                    break


def _predict(info: OverloadInfo, args: Arguments) -> Any:
    op = info.op
    if op.schema.is_out and info.is_aten:
        return _predict_out(info, args)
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


def _predict_out(info: OverloadInfo, args: Arguments) -> Any:
    """An `out=` tensor keeps its type if it has the result's shape. Only an empty one may be resized."""
    pure = without_out(info.op)
    rule = type_rule.find(pure)
    if rule is None or pure in traits.sized_by_data or any(type(args[at]) is not Value for at in info.writes):
        return NotImplemented
    result = rule(*[argument for at, argument in enumerate(args) if at not in info.writes])
    if result is NotImplemented:
        return result
    types = []
    for kind, at in zip(result if isinstance(result, tuple | list) else [result], info.writes, strict=True):
        target = args[at].tensor
        if target.numel != 0 and not (kind.ndim == target.ndim and all(map(equal, kind.shape, target.shape))):
            return NotImplemented
        types.append(kind if target.numel == 0 else target)
    return types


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
