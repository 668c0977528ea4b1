"""Activation functions."""

from __future__ import annotations

import math
from typing import Any

from sferic.ir.operators import aten
from sferic.ir.ops.arithmetic import clamp
from sferic.ir.ops.defining import composite, named
from sferic.ir.ops.pointwise import derivative, floating, pointwise, pointwise_type
from sferic.ir.ops.shapes import agreed, along, axis_of
from sferic.ir.ops.terms import Operand, Term, narrow, reshape, term, where
from sferic.ir.values import Value

# Piecewise linear.

pointwise(aten.relu)(lambda x: clamp(x, 0))
derivative(aten.relu)(lambda grad, out, x: where(out <= 0.0, 0.0, grad))

pointwise(aten.threshold)(lambda x, threshold, value: where(x <= threshold, value, x))

pointwise(aten.leaky_relu)(lambda x, slope: where(x > 0.0, x, x * slope))
derivative(aten.leaky_relu)(lambda grad, out, x, slope: where(x > 0.0, grad, grad * slope))

pointwise(aten.hardtanh, aten.relu6)(lambda x, low=0, high=6: clamp(x, low, high))
derivative(aten.hardtanh, aten.relu6)(lambda grad, out, x, low=0, high=6: where((x <= low) | (x >= high), 0.0, grad))

pointwise(aten.hardsigmoid)(lambda x: clamp(x + 3.0, 0.0, 6.0) / 6.0)
derivative(aten.hardsigmoid)(lambda grad, out, x: where((x > -3.0) & (x < 3.0), grad * (1 / 6), 0.0))

pointwise(aten.hardswish)(lambda x: x * clamp(x + 3.0, 0.0, 6.0) / 6.0)
derivative(aten.hardswish)(lambda grad, out, x: where(x <= -3.0, 0.0, where(x < 3.0, grad * (x * (1 / 3) + 0.5), grad)))

pointwise_type(aten.hardshrink, aten.softshrink)


@composite(aten.prelu)
def _(x: Value, weight: Value) -> Any:
    slopes = weight.tensor.numel
    shape = () if slopes == 1 else along(1, agreed(slopes, x.shape[1]), x.ndim)
    wide = term(x)
    return where(wide > 0.0, wide, wide * term(reshape(weight, shape))).into(x.dtype)


# Smooth.

_SIGMOID = named("sigmoid special_expit")


@pointwise(*_SIGMOID, promotion=floating)
def sigmoid(x: Term) -> Term:
    return 1.0 / ((-x).exp() + 1.0)


derivative(*_SIGMOID)(lambda grad, out, x: grad * (1.0 - out) * out)

pointwise(aten.silu)(lambda x: x * sigmoid(x))


@derivative(aten.silu)
def _(grad: Term, out: Term, x: Term) -> Term:
    gate = sigmoid(x)
    return grad * gate * (x * (1.0 - gate) + 1.0)


_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _gelu_step(x: Term, approximate: str) -> Term:
    """The curve from -1 to 1 that gates the input."""
    if approximate == "tanh":
        return (x * (x * x * (_GELU_SCALE * _GELU_CUBIC) + _GELU_SCALE)).tanh()
    return (x * math.sqrt(0.5)).erf()


pointwise(aten.gelu)(lambda x, approximate: x * 0.5 * (_gelu_step(x, approximate) + 1.0))


@derivative(aten.gelu)
def _(grad: Term, out: Term, x: Term, approximate: str) -> Term:
    step, square = _gelu_step(x, approximate), x * x
    if approximate == "tanh":
        slope = (1.0 - step * step) * (square * (3 * _GELU_SCALE * _GELU_CUBIC) + _GELU_SCALE)
    else:
        slope = (square * -0.5).exp() * _GELU_SCALE
    return grad * 0.5 * (step + 1.0 + x * slope)


_SELU = (1.6732632423543772, 1.0507009873554805)


@pointwise(aten.elu)
def elu(x: Term, alpha: Operand, scale: Operand, input_scale: Operand = 1.0) -> Term:
    return where(x > 0.0, x * scale, (x * input_scale).expm1() * (alpha * scale))


@derivative(aten.elu)
def elu_slope(grad: Term, out: Term, x: Term, alpha: Operand, scale: Operand, input_scale: Operand = 1.0) -> Term:
    return where(x <= 0.0, grad * (x * input_scale).exp() * (alpha * scale * input_scale), grad * scale)


pointwise(aten.selu)(lambda x: elu(x, *_SELU))
derivative(aten.selu)(lambda grad, out, x: elu_slope(grad, out, x, *_SELU))
pointwise(aten.celu)(lambda x, alpha: elu(x, alpha, 1.0, 1.0 / alpha))
derivative(aten.celu)(lambda grad, out, x, alpha: elu_slope(grad, out, x, alpha, 1.0, 1.0 / alpha))


@pointwise(aten.softplus)
def _(x: Term, beta: Operand, threshold: Operand) -> Term:
    scaled = x * beta
    soft = scaled.exp().log1p()
    return where(scaled > threshold, x, soft if beta == 1 else soft / beta)


@derivative(aten.softplus)
def _(grad: Term, out: Term, x: Term, beta: Operand, threshold: Operand) -> Term:
    scaled = x * beta
    return where(scaled > threshold, grad, grad * sigmoid(scaled))


pointwise(aten.mish)(lambda x: x * x.exp().log1p().tanh())


@derivative(aten.mish)
def _(grad: Term, out: Term, x: Term) -> Term:
    gate = x.exp().log1p().tanh()
    return grad * (gate + x * sigmoid(x) * (1.0 - gate * gate))


pointwise(aten.log_sigmoid)(lambda x: clamp(x, None, 0.0) - (-abs(x)).exp().log1p())
derivative(aten.log_sigmoid)(lambda grad, out, x: grad / (x.exp() + 1.0))


@composite(aten.glu)
def _(x: Value, dim: int) -> Any:
    axis = axis_of(dim, x.ndim)
    half = x.shape[axis] // 2
    agreed(2 * half, x.shape[axis])
    gate = aten.sigmoid(term(narrow(x, axis, half, half)).value)
    return (term(narrow(x, axis, 0, half)) * Term(gate)).into(x.dtype)
