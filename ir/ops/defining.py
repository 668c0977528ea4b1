"""Decorators that define several of an op's rules from one function."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from sferic.ir.builder import Builder
from sferic.ir.definitions import R, Rule, axis_rule, decomposition, error_rule, gradient, type_rule
from sferic.ir.operators import Op, aten
from sferic.ir.ops import layouts
from sferic.ir.ops.layouts import broadcast_shapes
from sferic.ir.ops.promotion import (
    HALVES,
    fits,
    inexact,
    is_constant,
    is_ordinary,
    is_tensor,
    real_part,
    result_type,
    widened,
)
from sferic.ir.ops.terms import Operand, Term, broadcast, needs_gradient, operand
from sferic.ir.raising import on_numbers
from sferic.ir.types import TensorType
from sferic.ir.values import Argument, Value


def named(names: str) -> list[Any]:
    """The ATen ops in a list such as "add max.other". A name with no overload stands for all of them."""
    return [Op(f"aten.{name}") if "." in name else getattr(aten, name) for name in names.split()]


def in_primitives(*ops: Any) -> Callable[[R], R]:
    """Define a decomposition that declines the arguments that primitives can't take, such as complex tensors."""

    def register(rule: R) -> R:
        decomposition(*ops)(functools.wraps(rule)(lambda *args: rule(*args) if is_ordinary(args) else NotImplemented))
        return rule

    return register


def rearrangement(*ops: Any) -> Callable[[R], R]:
    """Define a decomposition that only moves elements, and the type rule that follows from it."""
    return lambda rule: typed_by(*ops)(decomposition(*ops)(rule))


def composite(*ops: Any) -> Callable[[R], R]:
    """Define a decomposition as `in_primitives` does, and the type rule that follows from it."""

    def register(rule: R) -> R:
        typed_by(*ops)(lambda *args: rule(*args) if is_ordinary(args) else NotImplemented)
        return in_primitives(*ops)(rule)

    return register


def typed_by(*ops: Any) -> Callable[[R], R]:
    """Take the ops' types from what `rule` emits into a graph that is then dropped."""

    def register(rule: R) -> R:
        @type_rule(*ops)
        def _(*args: Argument) -> Any:
            with Builder():
                result = rule(*args)
            if result is NotImplemented:
                return result
            return result.type if isinstance(result, Value) else tuple(value.type for value in result)

        return rule

    return register


# Elementwise ops are defined by a formula, and get eager's promotion, broadcasting and rounding from here.

# From the operands' promoted dtype, the dtype that they are converted to and that of the result.
Promotion = Callable[[torch.dtype], tuple[torch.dtype, torch.dtype]]
# By the type of device, the positions at which eager's kernel keeps a number, or a CPU tensor with no axes, in float32.
Unrounded = Mapping[str, tuple[int, ...]]


def same(dtype: torch.dtype) -> tuple[torch.dtype, torch.dtype]:
    return dtype, dtype


def floating(dtype: torch.dtype) -> tuple[torch.dtype, torch.dtype]:
    return inexact(dtype), inexact(dtype)


def boolean(dtype: torch.dtype) -> tuple[torch.dtype, torch.dtype]:
    return dtype, torch.bool


def magnitude(dtype: torch.dtype) -> tuple[torch.dtype, torch.dtype]:
    return dtype, real_part(dtype)


def elementwise_type(dtype: torch.dtype, operands: Sequence[Argument]) -> Any:
    tensors = [x for x in operands if is_tensor(x)]
    if not tensors:
        return NotImplemented
    shape = broadcast_shapes(*[x.shape for x in tensors])
    return TensorType(dtype, shape, layouts.elementwise_strides(shape, tensors), layouts.device_of(tensors))


def aligned(axis: int, out: Value, *args: Argument) -> dict[int, int]:
    """The axis rule of an op that broadcasts all these arguments to its result."""
    axes = {at: axis - out.ndim + x.ndim for at, x in enumerate(args) if is_tensor(x)}
    axes = {at: own for at, own in axes.items() if own >= 0 and args[at].shape[own] != 1}
    return axes if all(args[at].shape[own] == out.shape[axis] for at, own in axes.items()) else {}


def pointwise_type(*ops: Any, arity: int = 1, promotion: Promotion = same) -> None:
    """Give ops the type rule of an elementwise function of their first `arity` arguments."""
    type_rule(*ops)(lambda *args: elementwise_type(promotion(result_type(*args[:arity]))[1], args[:arity]))
    error_rule(*ops)(on_numbers)
    axis_rule(*ops)(lambda axis, out, *args: {} if any(map(is_tensor, args[arity:])) else aligned(axis, out, *args))


def pointwise(
    *ops: Any,
    arity: int = 1,
    promotion: Promotion = same,
    widen: bool = True,
    unrounded: Unrounded | None = None,
    free: int = 0,
) -> Callable[[R], R]:
    """Define a type rule and a decomposition by a formula on Terms and constants.

    Unless `widen` is off, the formula sees 16-bit floats as float32, and bools as int32. As in eager, operands are
    rounded to 16 bits first, and the arguments past `arity` are not, unless `unrounded` lists the device.
    The formula must hold for every value of its first `free` arguments (default: `arity`). Eager may refuse some values
    of the others or treat them apart, so torch runs the op where one of those is known only at run time.
    """

    def register(formula: R) -> R:
        pointwise_type(*ops, arity=arity, promotion=promotion)

        @in_primitives(*ops)
        def _(*args: Argument) -> Any:
            tensors = [x for x in args[:arity] if is_tensor(x)]
            common, result = promotion(result_type(*args[:arity]))
            working = (torch.int32 if common is torch.bool else widened(common)) if widen else common
            if on_numbers(*args[free or arity :]):
                return NotImplemented
            device = layouts.device_of(tensors)
            listed = (unrounded or {}).get(device.type)
            kept = range(arity, len(args)) if listed is None else [at for at in listed if _is_scalar(args[at])]
            numbers = [(at, x) for at, x in enumerate(args) if _is_operand(x) and not is_tensor(x)]
            if not tensors or not all(fits(x, working if listed and at in kept else common) for at, x in numbers):
                return NotImplemented
            operands = [_lifted(x, working if at in kept else common, working, device) for at, x in enumerate(args)]
            value = formula(*operands)
            if value is NotImplemented:
                return value
            return broadcast(value.into(result), broadcast_shapes(*[x.shape for x in tensors]))

        return formula

    return register


def derivative(*ops: Any, compares: bool = False) -> Callable[..., Any]:
    """Define a gradient rule by one formula `(grad, out, *args)` for each argument that has a gradient.

    An op that `compares` with a number sees it rounded to the result's dtype.
    """

    def register(*partials: Rule | None) -> Any:
        @gradient(*ops)
        def _(grad: Value, out: Value, *args: Argument) -> Any:
            dtype = widened(out.dtype)
            lifted = [_lifted(x, out.dtype if compares else dtype, dtype, out.device) for x in (grad, out, *args)]
            grads: list[Value | None] = [None] * len(args)
            for position, (partial, x) in enumerate(zip(partials, args, strict=False)):
                if partial and needs_gradient(x):
                    result = partial(*lifted)
                    if result is NotImplemented:
                        return result
                    grads[position] = grad if result is lifted[0] else broadcast(result.value, out.shape)
            return tuple(grads)

        return partials[0]

    return register


def _is_operand(argument: Argument) -> bool:
    return argument is not None and type(argument) is not str


def _is_scalar(argument: Argument) -> bool:
    return not is_tensor(argument) or (argument.ndim == 0 and argument.device.type == "cpu")


def _lifted(argument: Argument, rounded: torch.dtype, working: torch.dtype, device: torch.device) -> Operand:
    if not _is_operand(argument):
        return argument
    if is_constant(argument):
        return operand(_rounded(argument, rounded) if rounded in HALVES else argument, working, device)
    lifted = operand(argument, rounded, device)
    return lifted if rounded is working else Term(lifted.value, working)


@functools.lru_cache(maxsize=256)
def _round_nonzero(number: float, dtype: torch.dtype) -> float:
    return torch.scalar_tensor(number, dtype=dtype, device="cpu").item()


def _rounded(number: float, dtype: torch.dtype) -> float:
    return number and _round_nonzero(number, dtype)
