"""A notation for formulas in primitives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from sferic.ir.facts import known_equal
from sferic.ir.operators import prims
from sferic.ir.ops.layouts import along, padded, product
from sferic.ir.ops.promotion import is_constant, is_tensor, widened
from sferic.ir.sizes import Dim
from sferic.ir.types import dense_strides
from sferic.ir.values import Argument, Value

Operand: TypeAlias = Any  # a Term or a constant


def _operator(name: str, reflected: bool = False) -> Callable[[Term, Operand], Term]:
    op = getattr(prims, name)
    return lambda self, other: apply(op, other, self) if reflected else apply(op, self, other)


def _method(name: str) -> Callable[[Term], Term]:
    op = getattr(prims, name)
    return lambda self: Term(op(self.value))


class Term:
    """A tensor whose operators emit primitives, where those of a Value emit ATen ops. Nothing is promoted."""

    __slots__ = ("_value", "dtype")

    def __init__(self, value: Value, dtype: torch.dtype | None = None) -> None:
        self._value, self.dtype = value, dtype or value.dtype

    @property
    def value(self) -> Value:
        """The cast to `dtype` waits for the first use, so that an operand which a formula ignores costs nothing."""
        self._value = cast(self._value, self.dtype)
        return self._value

    def __mul__(self, other: Operand) -> Term:
        return self if other == 1 else apply(prims.mul, self, other)

    __rmul__ = __mul__
    __add__ = __radd__ = _operator("add")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("floor_div"), _operator("floor_div", reflected=True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", reflected=True)
    __and__, __or__, __xor__ = _operator("bit_and"), _operator("bit_or"), _operator("bit_xor")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    eq, ne, maximum, minimum = _operator("eq"), _operator("ne"), _operator("maximum"), _operator("minimum")
    __neg__, __abs__, __invert__ = _method("neg"), _method("abs"), _method("invert")
    exp, expm1, log, log1p = _method("exp"), _method("expm1"), _method("log"), _method("log1p")
    tanh, erf, sin, cos = _method("tanh"), _method("erf"), _method("sin"), _method("cos")
    sqrt, rsqrt, floor, round = _method("sqrt"), _method("rsqrt"), _method("floor"), _method("round")

    def to(self, dtype: torch.dtype) -> Term:
        return Term(self.value, dtype)

    def into(self, dtype: torch.dtype, shape: Sequence[Dim] | None = None) -> Value:
        """The formula's result."""
        value = cast(self.value, dtype)
        return value if shape is None else reshape(value, shape)

    def reshape(self, shape: Sequence[Dim]) -> Term:
        return Term(reshape(self.value, shape))

    def constant(self, number: Argument) -> Term:
        return Term(prims.full((), number, self.dtype, self._value.device))

    def sum(self, axes: tuple[int, ...]) -> Term:
        return self._reduce(prims.sum, axes)

    def amax(self, axes: tuple[int, ...]) -> Term:
        return self._reduce(prims.amax, axes)

    def amin(self, axes: tuple[int, ...]) -> Term:
        return self._reduce(prims.amin, axes)

    def mean(self, axes: tuple[int, ...]) -> Term:
        return apply(prims.div, self.sum(axes), count(self.value, axes))

    def _reduce(self, op: Any, axes: tuple[int, ...]) -> Term:
        return Term(op(self.value, axes)) if any(self.value.shape[axis] != 1 for axis in axes) else self


def apply(op: Any, *operands: Operand) -> Term:
    return Term(op(*[operand.value if type(operand) is Term else operand for operand in operands]))


def where(condition: Term, chosen: Operand, otherwise: Operand) -> Term:
    return apply(prims.where, condition, chosen, otherwise)


def term(x: Value, dtype: torch.dtype | None = None) -> Term:
    """A tensor in the dtype that arithmetic on it, or on `dtype`, is done in."""
    return Term(x, widened(dtype or x.dtype))


def operand(argument: Argument, dtype: torch.dtype, device: torch.device) -> Operand:
    """A tensor or a number of any sort, as a Term of exactly this dtype or as a constant of its category."""
    if is_tensor(argument):
        return Term(argument, dtype)
    if is_constant(argument):
        return float(argument) if dtype.is_floating_point else bool(argument) if dtype is torch.bool else int(argument)
    return Term(prims.full((), argument, dtype, device))


def count(x: Value, axes: Sequence[int]) -> Dim:
    return product(x.shape[axis] for axis in axes)


def cast(x: Value, dtype: torch.dtype) -> Value:
    return x if x.dtype is dtype else prims.cast(x, dtype)


def reshape(x: Value, shape: Sequence[Dim]) -> Value:
    return x if x.shape == tuple(shape) else prims.reshape(x, shape)


def contiguous(x: Value) -> Value:
    return x if x.tensor.is_contiguous else prims.copy(x, dense_strides(x.shape))


def broadcast(x: Value, shape: Sequence[Dim]) -> Value:
    return x if x.shape == tuple(shape) else prims.broadcast(x, shape)


def permute(x: Value, order: Sequence[int]) -> Value:
    return x if list(order) == sorted(order) else prims.permute(x, order)


def transposed(x: Value, first: int = -2, second: int = -1) -> Value:
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return permute(x, order)


def narrow(x: Value, axis: int, start: Dim, length: Dim, step: Dim = 1) -> Value:
    return x if (start, length, step) == (0, x.shape[axis], 1) else prims.slice(x, axis, start, length, step)


def filled(like: Value, number: Argument, shape: Sequence[Dim] | None = None) -> Value:
    result: Value = prims.full(like.shape if shape is None else shape, number, like.dtype, like.device)
    return result


def unsqueezed(x: Value, axis: int) -> Value:
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def positions(x: Value, axis: int, size: Dim | None = None) -> Term:
    """Each element's index along an axis of `x`, in a shape that broadcasts against it."""
    size = x.shape[axis] if size is None else size
    return Term(reshape(prims.iota(size, torch.int64, x.device), along(axis, size, x.ndim)))


def needs_gradient(argument: Argument) -> bool:
    return type(argument) is Value and argument.requires_grad


def sum_to(grad: Value | Term, like: Value) -> Value:
    """The gradient of `like`, given that of a broadcast or promoted form of it."""
    value = grad.value if isinstance(grad, Term) else grad
    if value.shape == like.shape:
        return cast(value, like.dtype)
    ndim = max(value.ndim, like.ndim)
    pairs = list(zip(padded(value.shape, ndim), padded(like.shape, ndim), strict=True))
    value = reshape(value, padded(value.shape, ndim))
    axes = tuple(axis for axis, (size, wanted) in enumerate(pairs) if size != wanted and known_equal(wanted, 1))
    return (term(value).sum(axes) if axes else Term(value)).into(like.dtype, like.shape)
