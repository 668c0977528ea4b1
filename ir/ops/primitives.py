"""The primitives: all that a fusing executor needs to know.

Elementwise primitives broadcast but never promote. Any of their operands may be a number, which stands for a value of
the tensors' dtype. Their gradients stand beside those of the ATen ops that they match.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sferic.ir import traits
from sferic.ir.definitions import alias_rule, effect_rule, error_rule, gradient, implementation, type_rule
from sferic.ir.errors import CheckFailed, Undecided, require
from sferic.ir.facts import equal
from sferic.ir.graph import Effect
from sferic.ir.operators import aten, prims
from sferic.ir.ops import layouts
from sferic.ir.ops.layouts import Shape, agreed, broadcast_shapes, padded, product, reduced, replaced, require_unrefuted
from sferic.ir.ops.promotion import is_constant, is_tensor, result_type
from sferic.ir.ops.terms import Term, broadcast, filled, narrow, needs_gradient, positions, where
from sferic.ir.raising import on_indices
from sferic.ir.sizes import Dim, Size, total
from sferic.ir.types import TensorType, dense_strides
from sferic.ir.values import Argument, Literal, Value

traits.mergeable("prims.*", "aten.*")

# Elementwise.

UNARY = (
    "neg", "abs", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "sqrt", "rsqrt",
    "floor", "ceil", "trunc", "round", "invert",
)  # fmt: skip
BINARY = (
    "add", "sub", "mul", "div", "floor_div", "remainder", "pow", "maximum", "minimum", "bit_and", "bit_or", "bit_xor",
)  # fmt: skip
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_TORCH_NAMES = {
    "invert": "bitwise_not", "floor_div": "floor_divide",
    "bit_and": "bitwise_and", "bit_or": "bitwise_or", "bit_xor": "bitwise_xor",
}  # fmt: skip


def _plainly_broadcast(shapes: list[Shape]) -> Shape:
    """Loops broadcast only an axis whose size is the constant 1."""
    result = broadcast_shapes(*shapes)
    for shape in shapes:
        if shape != result:
            for size, full in zip(padded(shape, len(result)), result, strict=True):
                if isinstance(size, Size) and size != full and not equal(size, full):
                    raise Undecided(f"{size} is broadcast to {full}")
    return result


def _elementwise(dtype: torch.dtype, operands: tuple[Argument, ...]) -> TensorType:
    tensors = [x for x in operands if is_tensor(x)]
    require(bool(tensors), "an elementwise primitive needs a tensor")
    shape = _plainly_broadcast([x.shape for x in tensors])
    return TensorType(dtype, shape, layouts.elementwise_strides(shape, tensors), layouts.device_of(tensors))


def _shared_dtype(operands: tuple[Argument, ...]) -> torch.dtype:
    dtypes = {x.dtype for x in operands if is_tensor(x)}
    require(len(dtypes) < 2, "primitives don't promote: cast the operands to one dtype")
    return dtypes.pop() if dtypes else result_type(*operands)


@type_rule(*(getattr(prims, name) for name in UNARY + BINARY))
def _(*operands: Argument) -> TensorType:
    return _elementwise(_shared_dtype(operands), operands)


@type_rule(*(getattr(prims, name) for name in COMPARISONS))
def _(left: Argument, right: Argument) -> TensorType:
    _shared_dtype((left, right))
    return _elementwise(torch.bool, (left, right))


def _on_tensors(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(left: Any, right: Any) -> Tensor:
        if not isinstance(left, Tensor):
            left = right.new_full((), left)
        return function(left, right if isinstance(right, Tensor) else left.new_full((), right))

    return run


for _name in UNARY + BINARY + COMPARISONS:
    _function = getattr(torch, _TORCH_NAMES.get(_name, _name))
    _takes_numbers = _name in (*UNARY, "add", "sub", "mul", "div", "pow")
    implementation(getattr(prims, _name))(_function if _takes_numbers else _on_tensors(_function))


@error_rule(prims.floor_div, prims.remainder)
def _(x: Argument, divisor: Argument) -> bool:
    return not (_shared_dtype((x, divisor)).is_floating_point or (is_constant(divisor) and divisor))


@type_rule(prims.where)
def _(condition: Value, chosen: Argument, otherwise: Argument) -> TensorType:
    require(condition.dtype is torch.bool, "a condition must be a tensor of bools")
    return _elementwise(_shared_dtype((chosen, otherwise)), (condition, chosen, otherwise))


implementation(prims.where)(torch.where)
traits.cheap(*(getattr(prims, name) for name in UNARY + BINARY + COMPARISONS), prims.where, prims.cast)
traits.casts(prims.cast)


@type_rule(prims.cast)
def _(x: Value, dtype: torch.dtype) -> TensorType:
    return layouts.like(x, dtype)


@implementation(prims.cast)
def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, copy=True)


@gradient(prims.cast, prims.copy, prims.broadcast)
def _(grad: Value, out: Value, x: Value, *_: Argument) -> Value:
    return grad


# Sources.

traits.generates(prims.full, prims.iota, prims.constant)
traits.cheap(prims.full, prims.iota, prims.constant)


@type_rule(prims.full)
def _(shape: Shape, value: Argument, dtype: torch.dtype, device: torch.device) -> TensorType:
    return TensorType.dense(dtype, shape, device)


@implementation(prims.full)
def full(shape: tuple[int, ...], value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full(shape, value, dtype=dtype, device=device)


@type_rule(prims.iota)
def _(length: Dim, dtype: torch.dtype, device: torch.device) -> TensorType:
    return TensorType.dense(dtype, (length,), device)


@implementation(prims.iota)
def iota(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(length, dtype=dtype, device=device)


@type_rule(prims.constant)
def _(literal: Literal) -> TensorType:
    return literal.type


@implementation(prims.constant)
def constant(literal: Literal) -> Tensor:
    return literal.to_tensor()


# Views. A reshape copies where the layout allows no view.

traits.broadcasts(prims.broadcast)
traits.reshapes(prims.reshape)
traits.permutes(prims.permute)
traits.slices(prims.slice)


@alias_rule(prims.broadcast, prims.reshape, prims.permute, prims.slice)
def _(*_: Argument) -> int:
    return 0


@type_rule(prims.broadcast)
def _(x: Value, shape: Shape) -> TensorType:
    require(len(_plainly_broadcast([shape, x.shape])) == len(shape), "a broadcast can't drop axes")
    require_unrefuted(*(full - size for size, full in zip(x.shape[::-1], shape[::-1], strict=False) if size != 1))
    return layouts.viewed(x, shape, layouts.expanded_strides(x, shape))


implementation(prims.broadcast)(torch.broadcast_to)


@type_rule(prims.reshape)
def reshape_type(x: Value, shape: Shape) -> TensorType:
    require_unrefuted(x.tensor.numel - product(shape), product(shape) - x.tensor.numel, *shape)
    strides = layouts.reshaped_strides(x.shape, x.strides, shape)
    return layouts.viewed(x, shape, dense_strides(shape) if strides is None else strides)


implementation(prims.reshape)(torch.reshape)


@gradient(prims.reshape)
def _(grad: Value, out: Value, x: Value, shape: Shape) -> Any:
    return prims.reshape(grad, x.shape)


@type_rule(prims.permute)
def permute_type(x: Value, dims: tuple[int, ...]) -> TensorType:
    require(sorted(dims) == list(range(x.ndim)), "a permutation must name each axis once")
    return layouts.viewed(x, [x.shape[dim] for dim in dims], [x.strides[dim] for dim in dims])


implementation(prims.permute)(torch.permute)


@gradient(prims.permute)
def _(grad: Value, out: Value, x: Value, dims: tuple[int, ...]) -> Any:
    return prims.permute(grad, [dims.index(axis) for axis in range(x.ndim)])


@type_rule(prims.slice)
def slice_type(x: Value, dim: int, start: Dim, length: Dim, step: Dim) -> TensorType:
    room = 0 if length == 0 else x.shape[dim] - start - (length - 1) * step - 1
    require_unrefuted(dim, start, length, step - 1, room)
    return layouts.viewed(x, replaced(x.shape, dim, length), replaced(x.strides, dim, x.strides[dim] * step))


@implementation(prims.slice)
def slice_(x: Tensor, dim: int, start: int, length: int, step: int) -> Tensor:
    if step == 1:
        return x.narrow(dim, start, length)
    return x[(slice(None),) * dim + (slice(start, start + length * step, step),)]


@gradient(prims.slice)
def _(grad: Value, out: Value, x: Value, dim: int, start: Dim, length: Dim, step: Dim) -> Any:
    if step != 1:
        return aten.slice_scatter(filled(x, 0), grad, dim, start, start + length * step, step)
    before, after = (
        [] if size == 0 else [filled(x, 0, replaced(x.shape, dim, size))]
        for size in (start, x.shape[dim] - start - length)
    )
    return prims.cat([*before, grad, *after], dim) if before or after else grad


# Copies.

traits.keeps_elements(prims.copy)
traits.cheap(prims.copy, prims.cat)


@type_rule(prims.copy)
def _(x: Value, strides: Shape) -> TensorType:
    return layouts.viewed(x, x.shape, strides)


@implementation(prims.copy)
def copy(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    return x.new_empty_strided(x.shape, strides).copy_(x)


@type_rule(prims.cat)
def _(parts: tuple[Value, ...], dim: int) -> TensorType:
    return cat_type(parts, dim, _shared_dtype(parts))


def cat_type(parts: tuple[Value, ...], dim: int, dtype: torch.dtype) -> TensorType:
    shape = parts[0].shape
    for part in parts[1:]:
        require(part.ndim == len(shape), "tensors to be joined must have the same number of axes")
        pairs = enumerate(zip(shape, part.shape, strict=True))
        shape = tuple(a if axis == dim else agreed(a, b) for axis, (a, b) in pairs)
    shape = replaced(shape, dim, total(part.shape[dim] for part in parts))
    orders = {layouts.suggested_order(part) for part in parts}
    return TensorType.dense(dtype, shape, parts[0].device, orders.pop() if len(orders) == 1 else None)


implementation(prims.cat)(torch.cat)


@gradient(prims.cat)
def cat_gradient(grad: Value, out: Value, parts: tuple[Value, ...], dim: int) -> tuple[Argument, ...]:
    start: Dim = 0
    grads = []
    for part in parts:
        grads.append(narrow(grad, dim, start, part.shape[dim]) if needs_gradient(part) else None)
        start = start + part.shape[dim]
    return tuple(grads), None


@type_rule(prims.take)
def _(x: Value, dim: int, index: Value) -> TensorType:
    require(index.dtype is torch.int64 and index.ndim == x.ndim, "an index must be int64, with the tensor's rank")
    return layouts.fresh(x, _plainly_broadcast([replaced(x.shape, dim, 1), index.shape]))


error_rule(prims.take)(on_indices)


@implementation(prims.take)
def take(x: Tensor, dim: int, index: Tensor) -> Tensor:
    if index.numel() == index.shape[dim]:
        return x.index_select(dim, index.reshape(-1))
    shape = [b if a == 1 or axis == dim else a for axis, (a, b) in enumerate(zip(x.shape, index.shape, strict=True))]
    return x.expand(*shape[:dim], -1, *shape[dim + 1 :]).gather(dim, index.expand(shape))


@gradient(prims.take)
def _(grad: Value, out: Value, x: Value, dim: int, index: Value) -> Any:
    if index.shape[dim] == 1:  # with one pick in a row, a comparison does the scatter's work, and fuses
        return where(positions(x, dim).eq(Term(index)), grad, 0.0).value
    zeros = filled(grad, 0, replaced(grad.shape, dim, x.shape[dim]))
    return aten.scatter_add(zeros, dim, broadcast(index, grad.shape), grad)


# Reductions keep their axes, with size 1.

traits.reduces(prims.sum, prims.amax, prims.amin)
traits.leads_softmax(prims.amax)


@type_rule(prims.sum, prims.amax, prims.amin)
def _(x: Value, dims: tuple[int, ...]) -> TensorType:
    require(bool(dims) and all(0 <= dim < x.ndim for dim in dims), "a reduction needs axes, counted from the front")
    return layouts.fresh(x, reduced(x.shape, dims))


@implementation(prims.sum)
def sum_(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    return x.sum(dims, keepdim=True, dtype=x.dtype)


@gradient(prims.sum)
def _(grad: Value, out: Value, x: Value, dims: tuple[int, ...]) -> Value:
    return broadcast(grad, x.shape)


@implementation(prims.amax)
def amax(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    return x.amax(dims, keepdim=True)


@implementation(prims.amin)
def amin(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    return x.amin(dims, keepdim=True)


@gradient(prims.amax, prims.amin)
def _(grad: Value, out: Value, x: Value, dims: tuple[int, ...]) -> Value:
    ties = Term(x).eq(Term(out)).to(grad.dtype)
    return (Term(grad) / ties.sum(dims) * ties).value


# Checks.


@type_rule(prims.check, prims.commit)
def _(*_: Argument) -> tuple[()]:
    return ()


@effect_rule(prims.check, prims.commit)
def _(*_: Argument) -> Effect:
    return Effect.CHECK


@implementation(prims.check)
def check(condition: bool, message: str) -> None:
    if not condition:
        raise CheckFailed(message)


@implementation(prims.commit)
def commit() -> None:
    """Does nothing, but no write to an input may move before it."""


effect_rule(aten._assert_async, aten._assert_scalar, aten._assert_tensor_metadata, aten._linalg_check_errors)(
    lambda *_: Effect.CHECK
)
