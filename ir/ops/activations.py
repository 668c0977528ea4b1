"""Activation functions."""

import math
from typing import Any

from sferic.ir import traits
from sferic.ir.definitions import gradient
from sferic.ir.facts import known_at_least
from sferic.ir.operators import aten, prims
from sferic.ir.ops.defining import composite, derivative, floating, named, pointwise, pointwise_type
from sferic.ir.ops.elementwise import clamp
from sferic.ir.ops.layouts import agreed, along, axis_of
from sferic.ir.ops.terms import Operand, Term, narrow, needs_gradient, reshape, sum_to, term, where
from sferic.ir.values import Value

_VECTOR_STEP = 64  # bytes; eager goes through a smaller tensor one element at a time


def _or_nan(test: Term, x: Term) -> Term:
    """A test that NaN passes in eager's vector loops, and fails in its scalar loops and on a GPU."""
    value = x.value
    is_scalar = known_at_least(_VECTOR_STEP - 1, value.tensor.numel * x.dtype.itemsize)
    return test if is_scalar or value.device.type != "cpu" else test | x.ne(x)


# Piecewise linear.

pointwise(aten.relu)(lambda x: clamp(x, 0))
derivative(aten.relu)(lambda grad, out, x: where(out <= 0.0, 0.0, grad))

pointwise(aten.threshold, unrounded={"cuda": ()})(lambda x, threshold, value: where(x <= threshold, value, x))

pointwise(aten.leaky_relu)(lambda x, slope: where(x > 0.0, x, x * slope))
derivative(aten.leaky_relu)(lambda grad, out, x, slope: where(x > 0.0, grad, grad * slope))

pointwise(aten.hardtanh, aten.relu6)(lambda x, low=0, high=6: clamp(x, low, high))
derivative(aten.hardtanh, aten.relu6)(
    lambda grad, out, x, low=0, high=6: where(_or_nan((x <= low) | (x >= high), x), 0.0, grad)
)

_SIXTH = 0.1666666716337204  # eager rounds it to float32 for every dtype
pointwise(aten.hardsigmoid)(lambda x: clamp(x + 3.0, 0.0, 6.0) / 6.0)
derivative(aten.hardsigmoid)(lambda grad, out, x: where((x > -3.0) & (x < 3.0), grad * _SIXTH, 0.0))

pointwise(aten.hardswish)(lambda x: x * clamp(x + 3.0, 0.0, 6.0) / 6.0)
derivative(aten.hardswish)(
    lambda grad, out, x: where(x <= -3.0, 0.0, where(_or_nan(x < 3.0, x), grad * (x * (1 / 3) + 0.5), grad))
)

pointwise_type(aten.hardshrink, aten.softshrink)


def _slopes(x: Value, weight: Value) -> Value:
    count = weight.tensor.numel
    return reshape(weight, () if count == 1 else along(1, agreed(count, x.shape[1]), x.ndim))


@composite(aten.prelu)
def _(x: Value, weight: Value) -> Any:
    wide = term(x)
    return where(wide > 0.0, wide, wide * term(_slopes(x, weight))).into(x.dtype)


@gradient(aten.prelu)
def _(grad: Value, out: Value, x: Value, weight: Value) -> Any:
    upstream, wide, slopes = term(grad), term(x), _slopes(x, weight)
    by_input = where(wide > 0.0, upstream, upstream * term(slopes)).value
    if not needs_gradient(weight):
        return by_input
    return by_input, reshape(sum_to(where(wide > 0.0, 0.0, wide * upstream), slopes), weight.shape)


# Smooth.

_SIGMOID = named("sigmoid special_expit")


@pointwise(*_SIGMOID, promotion=floating)
def sigmoid(x: Term) -> Term:
    return 1.0 / ((-x).exp() + 1.0)


derivative(*_SIGMOID)(lambda grad, out, x: grad * (1.0 - out) * out)

pointwise(aten.silu)(lambda x: x / ((-x).exp() + 1.0))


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
def gelu_slope(grad: Term, out: Term, x: Term, approximate: str) -> Term:
    step, square = _gelu_step(x, approximate), x * x
    if approximate == "tanh":
        slope = (1.0 - step * step) * (square * (3 * _GELU_SCALE * _GELU_CUBIC) + _GELU_SCALE)
    else:
        slope = (square * -0.5).exp() * _GELU_SCALE
    return grad * 0.5 * (step + 1.0 + x * slope)


_SELU = (1.6732632423543772, 1.0507009873554805)


@pointwise(aten.elu)
def elu(x: Term, alpha: Operand, scale: Operand, input_scale: Operand = 1.0) -> Term:
    return where(x >= 0.0, x * scale, (x * input_scale).expm1() * (alpha * scale))


@derivative(aten.elu)
def elu_slope(grad: Term, out: Term, x: Term, alpha: Operand, scale: Operand, input_scale: Operand = 1.0) -> Term:
    below = grad * (x * input_scale).exp() * (alpha * scale * input_scale)
    return where(_or_nan(x <= 0.0, x), below, grad * scale)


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
def softplus_slope(grad: Term, out: Term, x: Term, beta: Operand, threshold: Operand) -> Term:
    scaled = x * beta
    odds = scaled.exp()
    return where(scaled > threshold, grad, grad * odds / (odds + 1.0))


pointwise(aten.mish)(lambda x: x * x.exp().log1p().tanh())


@derivative(aten.mish)
def _(grad: Term, out: Term, x: Term) -> Term:
    gate = x.exp().log1p().tanh()
    return grad * (gate + x * sigmoid(x) * (1.0 - gate * gate))


pointwise(aten.log_sigmoid)(lambda x: clamp(x, None, 0.0) - (-abs(x)).exp().log1p())
derivative(aten.log_sigmoid)(lambda grad, out, x: grad / (x.exp() + 1.0))


def _halves(x: Value, dim: int) -> tuple[Term, Term]:
    axis = axis_of(dim, x.ndim)
    half = x.shape[axis] // 2
    agreed(2 * half, x.shape[axis])
    return term(narrow(x, axis, 0, half)), term(narrow(x, axis, half, half))


@composite(aten.glu)
def _(x: Value, dim: int) -> Any:
    signal, control = _halves(x, dim)
    return (signal * sigmoid(control)).into(x.dtype)


@gradient(aten.glu)
def _(grad: Value, out: Value, x: Value, dim: int) -> Any:
    (signal, control), upstream = _halves(x, dim), term(grad)
    gate = sigmoid(control)
    parts = upstream * gate, (1.0 - gate) * gate * signal * upstream
    return prims.cat([part.value for part in parts], axis_of(dim, x.ndim))


traits.cheap(aten.gelu)
traits.has_backward_op(*named("leaky_relu hardtanh relu6 hardsigmoid hardswish prelu silu gelu elu selu celu softplus"))
traits.has_backward_op(*named("mish log_sigmoid glu"))
traits.transcendental(*named("sigmoid silu gelu mish softplus elu"))
