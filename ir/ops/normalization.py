"""Softmax and the normalisation layers.

A gradient here computes its statistics with the same primitives as the decomposition, so that the two merge in a joint
graph, and the partitioner may save the statistics.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from sferic.ir import traits
from sferic.ir.definitions import axis_rule, gradient, type_rule
from sferic.ir.errors import require
from sferic.ir.facts import at_least, known_at_least
from sferic.ir.operators import aten, prims
from sferic.ir.ops import layouts
from sferic.ir.ops.defining import composite, in_primitives, named
from sferic.ir.ops.layouts import Shape, agreed, along, axes_of, reduced
from sferic.ir.ops.promotion import HALVES, widened
from sferic.ir.ops.reductions import moments
from sferic.ir.ops.terms import Term, broadcast, cast, count, needs_gradient, operand, reshape, term, where
from sferic.ir.sizes import Dim
from sferic.ir.types import TensorType, dense_strides
from sferic.ir.values import Argument, Value

Axes = tuple[int, ...]

# Softmax.

_SOFTMAX = named("softmax.int _softmax special_softmax")
_LOG_SOFTMAX = named("log_softmax.int _log_softmax special_log_softmax")
traits.leads_softmax(aten.log_softmax, aten._log_softmax)


def _softmax_dtype(x: Value, option: torch.dtype | bool | None) -> torch.dtype:
    """The last argument is a dtype, or says whether to give float32 for float16."""
    return torch.float32 if option is True else option or x.dtype


type_rule(*_SOFTMAX, *_LOG_SOFTMAX, aten._safe_softmax)(
    lambda x, dim, option: layouts.fresh(x, x.shape, _softmax_dtype(x, option))
)
axis_rule(*_SOFTMAX, *_LOG_SOFTMAX)(lambda axis, out, x, dim, _: {} if axis in axes_of(dim, x.ndim) else {0: axis})


def below_peak(x: Term, axes: Axes) -> tuple[Term, Term]:
    """The distance below each row's largest element, which is safe to exponentiate, and that element."""
    peak = x.amax(axes)
    return x - peak, peak


def _softmax(formula: Callable[[Term, Term, Axes], Term]) -> Callable[..., Any]:
    def rule(x: Value, dim: int, option: Any) -> Any:
        axes, dtype = axes_of(dim, x.ndim), _softmax_dtype(x, option)
        if not known_at_least(count(x, axes), 1):
            return NotImplemented
        return formula(*below_peak(term(cast(x, dtype)), axes), axes).into(dtype)

    return rule


def _shares(shifted: Term, peak: Term, axes: Axes) -> Term:
    weights = shifted.exp()
    return weights * (1.0 / weights.sum(axes))


in_primitives(*_SOFTMAX)(_softmax(_shares))
in_primitives(aten._safe_softmax)(
    _softmax(lambda x, peak, axes: where(peak.eq(-math.inf), 0.0, _shares(x, peak, axes)))
)
in_primitives(*_LOG_SOFTMAX)(_softmax(lambda shifted, peak, axes: shifted - shifted.exp().sum(axes).log()))


@gradient(*_SOFTMAX, aten._safe_softmax)
def _(grad: Value, out: Value, x: Value, dim: int, option: Any) -> Value:
    upstream, shares = term(grad), term(out)
    return (shares * (upstream - (upstream * shares).sum(axes_of(dim, x.ndim)))).value


@gradient(*_LOG_SOFTMAX)
def _(grad: Value, out: Value, x: Value, dim: int, option: Any) -> Value:
    upstream = term(grad)
    return (upstream - term(out).exp() * upstream.sum(axes_of(dim, x.ndim))).value


# What all the layers share.

traits.has_backward_op("aten.*_norm*.*")
traits.ignores_autocast("aten.*_norm*.*")
traits.updates_statistics("aten.*_norm*.*")
traits.updates_statistics("aten.*backward*.*", "aten.*no_*.*", "aten.*functional*.*", when=False)
traits.waits_for_device("aten._fused_moving_avg*")

Mean = Callable[[Term], Term]


class Standardized(NamedTuple):
    centred: Term
    mean: Term
    scale: Term  # the reciprocal of the deviation


def _standardize(x: Term, axes: Axes, epsilon: Argument) -> Standardized:
    mean, squares = moments(x, axes)
    return Standardized(x - mean, mean, (squares / count(x.value, axes) + epsilon).rsqrt())


def _parameters(x: Value, shape: Shape, *parameters: Value | None) -> list[Any]:
    """Weights and biases as Terms that broadcast against `x`. One that is absent stays None."""
    return [None if parameter is None else term(reshape(parameter, shape), x.dtype) for parameter in parameters]


def _affine(x: Term, weight: Term | None, bias: Term | None = None) -> Term:
    scaled = x if weight is None else x * weight
    return scaled if bias is None else scaled + bias


def _layer_gradients(
    grad: Term, statistics: Standardized, mean_of: Mean, weight: Term | None, axes: Axes, *parameters: Any
) -> list[Any]:
    """The gradients of the input, the weight and the bias. The last two are summed over `axes`."""
    normal = statistics.centred * statistics.scale
    inner = _affine(grad, weight)
    by_input = (inner - mean_of(inner) - normal * mean_of(inner * normal)) * statistics.scale
    by_parameters = [
        part.sum(axes).into(parameter.dtype, parameter.shape) if needs_gradient(parameter) else None
        for part, parameter in zip((grad * normal, grad), parameters, strict=True)
    ]
    return [by_input.value, *by_parameters]


# Over the last axes.


def _trailing(x: Value, shape: Shape, *parameters: Value | None) -> Axes:
    axes = tuple(range(x.ndim - len(shape), x.ndim))
    for each in (shape, *[parameter.shape for parameter in parameters if parameter is not None]):
        for axis, size in zip(axes, each, strict=True):
            agreed(x.shape[axis], size)
    return axes


def _widen(x: Value, *parameters: Value | None) -> list[Any]:
    return [None if parameter is None else term(parameter, x.dtype) for parameter in parameters]


axis_rule(aten.layer_norm, aten.rms_norm)(
    lambda axis, out, x, shape, *_: {0: axis} if axis < x.ndim - len(shape) else {}
)


@type_rule(aten.layer_norm)
def _(x: Value, shape: Shape, weight: Value | None, bias: Value | None, *_: Argument) -> TensorType:
    _trailing(x, shape, weight, bias)
    return layouts.fresh(x, x.shape)


def _layer_norm(x: Value, shape: Shape, weight: Any, bias: Any, epsilon: Argument) -> tuple[Value, Standardized]:
    statistics = _standardize(term(x), _trailing(x, shape), epsilon)
    return _affine(statistics.centred * statistics.scale, *_widen(x, weight, bias)).into(x.dtype), statistics


in_primitives(aten.layer_norm)(lambda *args: _layer_norm(*args[:5])[0])


@composite(aten.native_layer_norm)
def _(x: Value, *args: Any) -> Any:
    if x.dtype in HALVES:  # the dtype of the statistics depends on the device
        return NotImplemented
    out, statistics = _layer_norm(x, *args)
    return out, statistics.mean.value, statistics.scale.value


traits.inexact_at_third_order(aten.layer_norm, aten.native_layer_norm)  # it holds their statistics constant


@gradient(aten.layer_norm, aten.native_layer_norm)
def _(grad: Any, out: Any, x: Value, shape: Shape, weight: Any, bias: Any, epsilon: Argument, *_: bool) -> Any:
    axes, leading = _trailing(x, shape), tuple(range(x.ndim - len(shape)))
    statistics = _standardize(term(x), axes, epsilon)
    upstream = term(grad[0] if type(grad) is tuple else grad)
    by_input, *by_parameters = _layer_gradients(
        upstream, statistics, lambda part: part.mean(axes), *_widen(x, weight), leading, weight, bias
    )
    return by_input, None, *by_parameters


@type_rule(aten.rms_norm)
def _(x: Value, shape: Shape, weight: Value | None, epsilon: Argument) -> TensorType:
    _trailing(x, shape, weight)
    return layouts.like(x)


def _inverse_rms(x: Term, axes: Axes, epsilon: Argument) -> Term:
    return ((x * x).mean(axes) + (torch.finfo(x.dtype).eps if epsilon is None else epsilon)).rsqrt()


@in_primitives(aten.rms_norm)
def _(x: Value, shape: Shape, weight: Value | None, epsilon: Argument) -> Any:
    wide = term(x)
    return _affine(wide * _inverse_rms(wide, _trailing(x, shape), epsilon), *_widen(x, weight)).into(x.dtype)


@gradient(aten.rms_norm)
def _(grad: Value, out: Value, x: Value, shape: Shape, weight: Value | None, epsilon: Argument) -> Any:
    wide, upstream, axes = term(x), term(grad), _trailing(x, shape)
    scale = _inverse_rms(wide, axes, epsilon)
    normal, inner = wide * scale, _affine(upstream, *_widen(x, weight))
    by_input = (inner - normal * (inner * normal).mean(axes)) * scale
    return by_input.value, None, (upstream * normal).value if needs_gradient(weight) else None


# For each channel.


def _channels(x: Value) -> Shape:
    return along(1, x.shape[1], x.ndim)


def _all_but_channels(x: Value) -> Axes:
    return (0, *range(2, x.ndim))


def _batch_statistics(x: Value, epsilon: Argument) -> tuple[Standardized, Term]:
    """Also gives each channel's sum of squares, which eager finds in float64 for irregular layouts on the CPU."""
    wide, axes = term(x), _all_but_channels(x)
    is_regular = x.device.type != "cpu" or x.tensor.has_strides(layouts.image(x, x.shape).strides)
    mean, squares = moments(wide if is_regular else Term(x, torch.float64), axes)
    mean, scale = mean.to(wide.dtype), (squares / count(x, axes) + epsilon).rsqrt().to(wide.dtype)
    return Standardized(wide - mean, mean, scale), squares


def _channel_norm(x: Value, statistics: Standardized, weight: Value | None, bias: Value | None) -> Value:
    gain, shift = _parameters(x, _channels(x), weight, bias)
    return _affine(statistics.centred, _affine(statistics.scale, gain), shift).into(x.dtype)


@type_rule(aten.batch_norm, aten.instance_norm)
def _(x: Value, *args: Any) -> TensorType:
    for parameter in args[:4]:
        if parameter is not None and x.ndim > 1:
            agreed(parameter.tensor.numel, x.shape[1])
    return layouts.image(x, x.shape)


@in_primitives(aten.batch_norm)
def batch_norm(x: Value, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *args: Any) -> Any:
    epsilon = args[1]
    if training:
        if mean is not None or variance is not None:
            return NotImplemented
        return _channel_norm(x, _batch_statistics(x, epsilon)[0], weight, bias)
    centre, spread = _parameters(x, _channels(x), mean, variance)
    return _channel_norm(x, Standardized(term(x) - centre, centre, (spread + epsilon).rsqrt()), weight, bias)


@in_primitives(aten._native_batch_norm_legit_no_training)
def _(x: Value, weight: Any, bias: Any, mean: Value, variance: Value, momentum: Argument, epsilon: Argument) -> Any:
    if x.device.type != "cpu" or x.dtype in HALVES:
        return NotImplemented
    out = batch_norm(x, weight, bias, mean, variance, False, momentum, epsilon)
    return out, prims.full((0,), 0, x.dtype, x.device), prims.full((0,), 0, x.dtype, x.device)


@type_rule(aten.native_batch_norm)
def native_batch_norm_type(x: Value, *args: Any) -> Any:
    if not args[4] or x.ndim < 2:
        return NotImplemented
    require(at_least(x.tensor.numel, 1), "an empty batch has no statistics")
    is_mixed = any(parameter is not None and parameter.dtype is not x.dtype for parameter in args[:4])
    dtype = widened(x.dtype) if is_mixed or x.device.type != "cpu" else x.dtype
    return layouts.image(x, x.shape), *[layouts.fresh(x, x.shape[1:2], dtype)] * 2


@in_primitives(aten.native_batch_norm)
def _(x: Value, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *args: Any) -> Any:
    if not training or mean is not None or variance is not None:
        return NotImplemented
    kind = native_batch_norm_type(x, weight, bias, mean, variance, training)[1]
    statistics = _batch_statistics(x, args[1])[0]
    return _channel_norm(x, statistics, weight, bias), *[part.into(kind.dtype, kind.shape) for part in statistics[1:]]


@type_rule(aten._native_batch_norm_legit_functional)
def _(x: Value, *args: Any) -> Any:
    kinds = native_batch_norm_type(x, *args)
    return kinds if kinds is NotImplemented else (*kinds, *map(layouts.like, args[2:4]))


@in_primitives(aten._native_batch_norm_legit_functional)
def _(x: Value, weight: Any, bias: Any, mean: Value, variance: Value, training: bool, *args: Any) -> Any:
    """Gives what `native_batch_norm` does, then the new running statistics."""
    if not training:
        return NotImplemented
    kind = native_batch_norm_type(x, weight, bias, mean, variance, training)[1]
    statistics, squares = _batch_statistics(x, args[1])
    dtype, unbiased = statistics.mean.dtype, squares / (count(x, _all_but_channels(x)) - 1)
    momentum = operand(args[0], dtype, x.device)
    running = [
        (Term(old, dtype) * (1.0 - momentum) + new.to(dtype).reshape(old.shape) * momentum).into(old.dtype)
        for old, new in ((mean, statistics.mean), (variance, unbiased))
    ]
    saved = [part.into(kind.dtype, kind.shape) for part in statistics[1:]]
    return _channel_norm(x, statistics, weight, bias), *saved, *running


traits.returns_statistics(aten.native_batch_norm, aten._native_batch_norm_legit_functional)


@gradient(aten.batch_norm, aten.native_batch_norm, aten._native_batch_norm_legit_functional)
def _(grad: Any, out: Any, x: Value, weight: Any, bias: Any, *args: Any) -> Any:
    training, epsilon = args[2], args[4]
    if not training:
        return NotImplemented
    axes, shape, upstream = _all_but_channels(x), _channels(x), term(grad[0] if type(grad) is tuple else grad)
    if type(out) is tuple and out[1].dtype not in HALVES:
        mean, scale = term(reshape(out[1], shape)), term(reshape(out[2], shape))
        centred = term(x) - mean
    else:
        centred, mean, scale = _batch_statistics(x, epsilon)[0]
    # The weight is the same over all that is averaged, so its gradient and the bias's are the only two sums.
    by_bias, by_weight = upstream.sum(axes), (upstream * centred).sum(axes) * scale
    total = count(x, axes)
    gain = _affine(scale, *_parameters(x, shape, weight))
    by_input = (upstream - by_bias / total - centred * (by_weight * scale / total)) * gain
    return by_input.value, *[
        None if parameter is None else part.into(parameter.dtype, parameter.shape)
        for part, parameter in ((by_weight, weight), (by_bias, bias))
    ]


# For each group of channels.


class Groups:
    """Statistics over each group of channels, given for each channel.

    With channels last, a group's elements are strided. Each channel is then reduced first, reading memory in order.
    """

    def __init__(self, x: Value, groups: Dim) -> None:
        self.x, self.space = x, tuple(range(2, x.ndim))
        self.shape = (x.shape[0], groups, x.shape[1] // groups)
        self.is_interleaved = bool(self.space) and x.strides[1] == 1

    def _grouped(self, values: Term) -> tuple[Term, Axes]:
        return values.reshape((*self.shape, *self.x.shape[2:])), tuple(range(2, self.x.ndim + 1))

    def _for_channels(self, statistic: Term) -> Term:
        spread = broadcast(reshape(statistic.value, (*self.shape[:2], 1)), self.shape)
        if self.is_interleaved:  # kept in memory, so that a vector of channels loads it in one step
            spread = prims.copy(spread, dense_strides(self.shape))
        return Term(spread).reshape(reduced(self.x.shape, self.space))

    def mean(self, values: Term) -> Term:
        if self.is_interleaved:
            return self._for_channels(values.mean(self.space).reshape(self.shape).mean((2,)))
        return self._for_channels(Term.mean(*self._grouped(values)))

    def standardize(self, epsilon: Argument) -> Standardized:
        x, area = term(self.x), count(self.x, self.space)
        if self.is_interleaved:
            # A group's variance is the mean of its channels' variances, plus the variance of their means.
            means, within = (part.reshape(self.shape) for part in moments(x, self.space))
            mean, between = moments(means, (2,))
            variance = (within.sum((2,)) / area + between) / self.shape[2]
        else:
            mean, squares = moments(*self._grouped(x))
            variance = squares / (area * self.shape[2])
        mean = self._for_channels(mean)
        return Standardized(x - mean, mean, self._for_channels((variance + epsilon).rsqrt()))


@type_rule(aten.group_norm)
def _(x: Value, groups: Dim, weight: Value | None, bias: Value | None, *_: Argument) -> Any:
    if not all(at_least(size, 1) for size in x.shape[1:]):
        return NotImplemented  # versions of torch differ on empty groups
    for size in (x.shape[1] // groups * groups, *[p.tensor.numel for p in (weight, bias) if p is not None]):
        agreed(size, x.shape[1])
    return layouts.image(x, x.shape) if x.device.type == "cpu" else layouts.fresh(x, x.shape)


@in_primitives(aten.group_norm)
def group_norm(x: Value, groups: Dim, weight: Any, bias: Any, epsilon: Argument, *_: bool) -> Value:
    return _channel_norm(x, Groups(x, groups).standardize(epsilon), weight, bias)


@gradient(aten.group_norm)
def group_norm_gradient(grad: Value, out: Any, x: Value, groups: Dim, weight: Any, bias: Any, *args: Any) -> Any:
    grouped, (gain,) = Groups(x, groups), _parameters(x, _channels(x), weight)
    statistics, axes = grouped.standardize(args[0]), _all_but_channels(x)
    by_input, *rest = _layer_gradients(term(grad), statistics, grouped.mean, gain, axes, weight, bias)
    return by_input, None, *rest


@in_primitives(aten.instance_norm)
def _(x: Value, weight: Any, bias: Any, mean: Any, variance: Any, own_statistics: bool, *args: Any) -> Any:
    if not own_statistics:
        return batch_norm(x, weight, bias, mean, variance, False, *args)
    return group_norm(x, x.shape[1], weight, bias, args[1]) if mean is None and variance is None else NotImplemented


@gradient(aten.instance_norm)
def _(grad: Value, out: Value, x: Value, weight: Any, bias: Any, *args: Any) -> Any:
    if not args[2]:
        return NotImplemented
    by_input, _, *rest = group_norm_gradient(grad, out, x, x.shape[1], weight, bias, args[4])
    return by_input, *rest


def saved_statistics(op: object, args: tuple[Any, ...]) -> tuple[Value, ...]:
    """Emit the mean and the reciprocal deviation that torch saves for this op's backward, if it saves those."""
    if op in (aten.layer_norm.default, aten.native_layer_norm.default):
        statistics = _standardize(term(args[0]), _trailing(*args[:2]), args[4])
    elif op in (aten.batch_norm.default, aten.native_batch_norm.default) and args[5]:
        statistics, _ = _batch_statistics(args[0], args[7])
    elif op == aten.instance_norm.default and args[5]:
        statistics = Groups(args[0], args[0].shape[1]).standardize(args[7])
    elif op == aten.group_norm.default:
        statistics = Groups(*args[:2]).standardize(args[4])
    else:
        return ()
    return statistics.mean.value, statistics.scale.value
