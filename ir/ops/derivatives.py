"""ATen's backward ops. Torch's own gradient formulas call them, so a graph has them from `torch.func`."""

from typing import Any

import torch

from sferic.ir import traits
from sferic.ir.definitions import gradient, type_rule
from sferic.ir.facts import known_equal
from sferic.ir.operators import aten, prims, scalar
from sferic.ir.ops.activations import gelu_slope, softplus_slope
from sferic.ir.ops.defining import composite, in_primitives, pointwise
from sferic.ir.ops.layouts import Shape, axes_of, axis_of, fresh, replaced
from sferic.ir.ops.losses import MEAN
from sferic.ir.ops.promotion import HALVES
from sferic.ir.ops.terms import Term, filled, reshape, term, unsqueezed, where
from sferic.ir.ops.views import clamped
from sferic.ir.sizes import Dim
from sferic.ir.values import Value

# Activations.

pointwise(aten.tanh_backward.default, arity=2)(lambda grad, out: grad * (1.0 - out * out))
pointwise(aten.sigmoid_backward.default, arity=2)(lambda grad, out: grad * (1.0 - out) * out)
pointwise(aten.gelu_backward.default, arity=2)(lambda grad, x, approximate: gelu_slope(grad, x, x, approximate))
pointwise(aten.softplus_backward.default, arity=2)(lambda grad, x, *options: softplus_slope(grad, x, x, *options))
pointwise(aten.threshold_backward.default, arity=2)(lambda grad, x, threshold: where(x <= threshold, 0.0, grad))
pointwise(aten.leaky_relu_backward.default, arity=2)(lambda grad, x, slope, _: where(x > 0.0, grad, grad * slope))
traits.transcendental(aten.gelu_backward, aten.softplus_backward)

# The slope is constant between the kinks, but eager gives its input a gradient of zeros, and not None.
gradient(aten.threshold_backward.default)(
    lambda given, out, grad, x, threshold: (aten.threshold_backward.default(given, x, threshold), filled(x, 0))
)
gradient(aten.leaky_relu_backward.default)(
    lambda given, out, grad, x, slope, _: (aten.leaky_relu_backward.default(given, x, slope, False), filled(x, 0))
)


# Softmax, norms and losses.

type_rule(aten._softmax_backward_data.default, aten._log_softmax_backward_data.default)(
    lambda grad, out, dim, dtype: fresh(grad, grad.shape) if dtype is grad.dtype else NotImplemented
)


@in_primitives(aten._softmax_backward_data.default)
def _(grad: Value, out: Value, dim: int, dtype: torch.dtype) -> Any:
    upstream, shares = term(grad), term(out)
    result = shares * (upstream - (upstream * shares).sum(axes_of(dim, out.ndim)))
    return result.into(dtype) if dtype is grad.dtype else NotImplemented


@in_primitives(aten._log_softmax_backward_data.default)
def _(grad: Value, out: Value, dim: int, dtype: torch.dtype) -> Any:
    upstream = term(grad)
    result = upstream - term(out).exp() * upstream.sum(axes_of(dim, out.ndim))
    return result.into(dtype) if dtype is grad.dtype else NotImplemented


@composite(aten.native_layer_norm_backward.default)
def _(grad: Value, x: Value, shape: Shape, mean: Value, scale: Value, weight: Any, bias: Any, wanted: Any) -> Any:
    if x.dtype in HALVES or any(value.requires_grad for value in (grad, x, weight) if value):
        return NotImplemented  # the statistics have no history, so only torch's formula can differentiate this
    leading = tuple(range(x.ndim - len(shape)))
    axes, rows = tuple(range(len(leading), x.ndim)), (*x.shape[: len(leading)], *[1] * len(shape))
    upstream, spread = Term(grad), Term(reshape(scale, rows))
    normal = (Term(x) - Term(reshape(mean, rows))) * spread
    inner = upstream if weight is None else upstream * Term(weight)
    by_input = (inner - inner.mean(axes) - normal * (inner * normal).mean(axes)) * spread
    parts = (
        by_input.value,
        (upstream * normal).sum(leading).into(x.dtype, shape),
        upstream.sum(leading).into(x.dtype, shape),
    )
    return tuple(part if flag else scalar.none() for part, flag in zip(parts, wanted, strict=True))


@composite(aten.mse_loss_backward.default)
def _(grad: Value, x: Value, target: Value, reduction: int) -> Any:
    if x.shape != target.shape or not (x.dtype is target.dtype is grad.dtype):
        return NotImplemented
    result = (term(x) - term(target)) * term(grad) * 2.0
    return (result / x.tensor.numel if reduction == MEAN else result).into(x.dtype)


# Views.

type_rule(aten.slice_backward.default, aten.select_backward.default)(lambda grad, shape, *_: fresh(grad, shape))


def _padded(part: Value, size: Dim, axis: int, start: Dim) -> Value:
    gaps = start, size - start - part.shape[axis]
    before, after = ([] if known_equal(gap, 0) else [filled(part, 0, replaced(part.shape, axis, gap))] for gap in gaps)
    return prims.cat([*before, part, *after], axis) if before or after else part


@in_primitives(aten.slice_backward.default)
def _(grad: Value, shape: Shape, dim: int, start: Dim, end: Dim, step: Dim) -> Any:
    axis = axis_of(dim, len(shape))
    if step != 1 or replaced(grad.shape, axis) != replaced(shape, axis):
        return NotImplemented
    return _padded(grad, shape[axis], axis, clamped(start, shape[axis]))


@in_primitives(aten.select_backward.default)
def _(grad: Value, shape: Shape, dim: int, index: Dim) -> Any:
    axis = axis_of(dim, len(shape))
    if grad.shape != replaced(shape, axis):
        return NotImplemented
    return _padded(unsqueezed(grad, axis), shape[axis], axis, clamped(index, shape[axis]))
