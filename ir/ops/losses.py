"""Loss functions."""

from contextlib import suppress
from typing import Any, NamedTuple

import torch

from sferic.ir import traits
from sferic.ir.definitions import Rule, gradient, index_rule, type_rule
from sferic.ir.errors import Undecided
from sferic.ir.facts import at_least, known_at_least
from sferic.ir.operators import aten, prims
from sferic.ir.ops.activations import sigmoid
from sferic.ir.ops.defining import composite, in_primitives, named
from sferic.ir.ops.elementwise import clamp, sign
from sferic.ir.ops.layouts import agreed, along, fresh, product, replaced
from sferic.ir.ops.normalization import below_peak
from sferic.ir.ops.promotion import result_type
from sferic.ir.ops.terms import Term, needs_gradient, positions, reshape, term, unsqueezed, where
from sferic.ir.sizes import Dim
from sferic.ir.types import TensorType
from sferic.ir.values import Argument, Value

NONE, MEAN, SUM = range(3)  # the values of `reduction`
# From these sizes on, `transforms/logits/` computes a layer and its cross-entropy a block of rows at a time.
MANY_LOGITS, MANY_ROWS = 1 << 23, 512


def block_count(rows: int, device: torch.device) -> int:
    """A block reads the whole weight and adds to its whole gradient, so it needs enough rows to pay for that."""
    fewest, most = (256, 512) if device.type == "cpu" else (2048, 4096)
    return max(4, min(8, rows // fewest), -(-rows // most))


def _total(losses: Term) -> Term:
    return losses.sum(tuple(range(losses.value.ndim))).reshape(())


def _reduce(losses: Term, reduction: int, dtype: torch.dtype) -> Value:
    if reduction == NONE:
        return losses.into(dtype)
    return (_total(losses) / losses.value.tensor.numel if reduction == MEAN else _total(losses)).into(dtype)


# Over classes.

traits.has_backward_op("aten.*_loss*.*", "aten.binary_cross_entropy*.*")

_NLL = named("nll_loss_nd nll_loss nll_loss2d")
traits.waits_for_device("aten.ctc_loss*", "aten._ctc_loss*")


def _class_axis(x: Value) -> int:
    return min(1, x.ndim - 1)


class Labels(NamedTuple):
    """Class numbers, in a shape that broadcasts against the scores."""

    number: Term  # 0 where ignored
    counts: Term  # whether it is not ignored
    weight: Term  # 0 where ignored

    def weighted(self, losses: Term) -> Term:
        return where(self.counts, losses * self.weight, 0.0)


def _labels(x: Value, target: Value, weight: Value | None, ignored: Dim) -> Labels:
    axis = _class_axis(x)
    given = Term(reshape(target, replaced(x.shape, axis, 1)), torch.int64)
    counts = given.ne(ignored)
    index = where(counts, given, 0)
    if weight is None:
        return Labels(index, counts, counts.to(term(x).dtype))
    table = term(reshape(weight, along(axis, x.shape[axis], x.ndim)), x.dtype)
    return Labels(index, counts, where(counts, Term(prims.take(table.value, axis, index.value)), 0.0))


def _reduce_labelled(losses: Term, labels: Labels, reduction: int, x: Value) -> Value:
    if reduction == NONE:
        return losses.into(x.dtype, replaced(x.shape, _class_axis(x)))
    return (_total(losses) / _total(labels.weight) if reduction == MEAN else _total(losses)).into(x.dtype)


def _has_labels(x: Value, target: Value) -> bool:
    return target.dtype is torch.int64 and target.ndim == x.ndim - 1


@index_rule(aten.cross_entropy_loss, aten.nll_loss_nd, aten.nll_loss_forward)
def _label_bounds(scores: Value, target: Value, weight: Any, reduction: Any, ignored: Any, *_: Any) -> Any:
    return target, scores.shape[min(1, scores.ndim - 1)], ignored


index_rule(aten.nll_loss_backward)(lambda grad, *args: _label_bounds(*args))
traits.leads_softmax(aten.cross_entropy_loss)


@type_rule(aten.cross_entropy_loss, *_NLL)
def _(x: Value, target: Value, weight: Value | None, reduction: int, *_: Argument) -> Any:
    rows, is_soft = replaced(x.shape, _class_axis(x)), target.dtype.is_floating_point
    if not is_soft and target.ndim != len(rows):
        return NotImplemented
    for left, right in zip(x.shape if is_soft else rows, target.shape, strict=True):
        agreed(left, right)
    if weight is not None:
        agreed(weight.tensor.numel, x.shape[_class_axis(x)])
    with suppress(Undecided):  # asking guards the answer, so that passes know whether symbolic logits are large
        if at_least(x.tensor.numel, MANY_LOGITS):
            at_least(product(rows), MANY_ROWS)
    return fresh(x, rows if reduction == NONE else (), result_type(x, target, weight) if is_soft else x.dtype)


@in_primitives(*_NLL)
def _(x: Value, target: Value, weight: Value | None, reduction: int, ignored: Dim) -> Any:
    if not _has_labels(x, target):
        return NotImplemented
    labels = _labels(x, target, weight, ignored)
    picked = term(prims.take(x, _class_axis(x), labels.number.value))
    return _reduce_labelled(labels.weighted(-picked), labels, reduction, x)


@in_primitives(aten.cross_entropy_loss)
def _(x: Value, target: Value, weight: Value | None, reduction: int, ignored: Dim, smoothing: Argument) -> Any:
    axis = _class_axis(x)
    if not known_at_least(x.shape[axis], 1) or type(smoothing) is not float:
        return NotImplemented
    if not _has_labels(x, target):
        return _against_probabilities(x, target, reduction) if weight is None and not smoothing else NotImplemented
    labels = _labels(x, target, weight, ignored)
    if smoothing:
        return _smoothed(x, labels, reduction, smoothing) if weight is None else NotImplemented
    shifted, peak = below_peak(term(x), (axis,))
    picked = term(prims.take(x, axis, labels.number.value))
    likelihood = picked - peak - shifted.exp().sum((axis,)).log()
    return _reduce_labelled(labels.weighted(-likelihood), labels, reduction, x)


def _against_probabilities(x: Value, target: Value, reduction: int) -> Any:
    if target.dtype is not x.dtype:
        return NotImplemented
    axis = _class_axis(x)
    losses = -(Term(aten.log_softmax(term(x).value, axis)) * term(target)).sum((axis,))
    return _reduce(losses.reshape(replaced(x.shape, axis)), reduction, x.dtype)


def _smoothed(x: Value, labels: Labels, reduction: int, smoothing: float) -> Value:
    axis = _class_axis(x)
    logs = aten.log_softmax(term(x).value, axis)
    losses = Term(prims.take(logs, axis, labels.number.value)) * (smoothing - 1) - Term(logs).mean((axis,)) * smoothing
    return _reduce_labelled(labels.weighted(losses), labels, reduction, x)


@gradient(aten.cross_entropy_loss)
def _(
    grad: Value, out: Value, x: Value, target: Value, weight: Any, reduction: int, ignored: Dim, smoothing: Any
) -> Any:
    axis = _class_axis(x)
    if smoothing != 0 or not _has_labels(x, target) or not known_at_least(x.shape[axis], 1):
        return NotImplemented
    labels = _labels(x, target, weight, ignored)
    upstream = term(unsqueezed(grad, axis) if reduction == NONE else grad)
    scale = labels.weighted(upstream / _total(labels.weight) if reduction == MEAN else upstream)
    weights = below_peak(term(x), (axis,))[0].exp()
    # Class numbers fit 32 bits, which a vector compares in one step beside 32-bit floats.
    is_label = positions(x, axis).to(torch.int32).eq(labels.number.to(torch.int32))
    return (weights * (scale / weights.sum((axis,))) - where(is_label, scale, 0.0)).value


# Element by element.


def _upstream(grad: Value, reduction: int, losses: Term) -> Term:
    """The gradient of each of the losses."""
    return term(grad) / losses.value.tensor.numel if reduction == MEAN else term(grad)


def _of_difference(op: Any, formula: Rule, slope: Rule) -> None:
    def error_of(x: Value, target: Value, *options: Argument) -> Term | None:
        dtype = result_type(x, target)
        is_usual = dtype.is_floating_point and all(type(option) is float and option > 0 for option in options)
        return term(x, dtype) - term(target, dtype) if is_usual else None

    @composite(op)
    def _(x: Value, target: Value, reduction: int, *options: Argument) -> Any:
        error = error_of(x, target, *options)
        return _reduce(formula(error, *options), reduction, result_type(x, target)) if error else NotImplemented

    @gradient(op)
    def _(grad: Value, out: Value, x: Value, target: Value, reduction: int, *options: Argument) -> Any:
        error = error_of(x, target, *options)
        if not error:
            return NotImplemented
        by_input = slope(error, *options) * _upstream(grad, reduction, error)
        return by_input.value, (-by_input).value if needs_gradient(target) else None


def _huber(error: Term, knee: float) -> Term:
    return where(abs(error) < knee, error * 0.5 * error, (abs(error) - knee / 2) * knee)


def _smooth_l1(error: Term, knee: float) -> Term:
    return where(abs(error) < knee, error * 0.5 * error / knee, abs(error) - knee / 2)


_of_difference(aten.mse_loss, lambda error: error * error, lambda error: error * 2.0)
_of_difference(aten.l1_loss, abs, sign)
_of_difference(aten.huber_loss, _huber, lambda error, knee: clamp(error, -knee, knee))
_of_difference(aten.smooth_l1_loss, _smooth_l1, lambda error, knee: clamp(error, -knee, knee) / knee)


def _is_uniform(x: Value, *others: Value | None) -> bool:
    return all(other is None or other.dtype is x.dtype for other in others)


@composite(aten.binary_cross_entropy_with_logits)
def _(x: Value, target: Value, weight: Value | None, positive: Value | None, reduction: int) -> Any:
    if not _is_uniform(x, target, weight, positive):
        return NotImplemented
    logits, truth = term(x), term(target)
    likelihood = Term(aten.log_sigmoid(logits.value))
    if positive is not None:
        likelihood = likelihood * ((term(positive) - 1.0) * truth + 1.0)
    losses = (1.0 - truth) * logits - likelihood
    return _reduce(losses if weight is None else losses * term(weight), reduction, x.dtype)


@gradient(aten.binary_cross_entropy_with_logits)
def _(grad: Value, out: Value, x: Value, target: Value, weight: Any, positive: Any, reduction: int) -> Any:
    if not _is_uniform(x, target, weight, positive) or needs_gradient(weight) or needs_gradient(positive):
        return NotImplemented
    logits, truth = term(x), term(target)
    if positive is None:
        by_input, by_target = sigmoid(logits) - truth, -logits
    else:
        boosted = term(positive) * truth
        by_input = (boosted + 1.0 - truth) * sigmoid(logits) - boosted
        by_target = Term(aten.log_sigmoid((-logits).value)) - Term(aten.log_sigmoid(logits.value)) * term(positive)
    upstream = _upstream(grad, reduction, by_input) * (1 if weight is None else term(weight))
    return (by_input * upstream).value, (by_target * upstream).value if needs_gradient(target) else None


@type_rule(aten.binary_cross_entropy)
def _(x: Value, target: Value, weight: Value | None, reduction: int) -> TensorType:
    return fresh(x, x.shape if reduction == NONE else ())


type_rule(aten.kl_div)(lambda x, target, reduction, _: fresh(x, x.shape if reduction == NONE else ()))
