"""Ops that combine the elements along an axis: reductions, scans, sorts and Fourier transforms."""

import math
from collections.abc import Callable
from typing import Any

import torch

from sferic.ir import traits
from sferic.ir.builder import fresh_size
from sferic.ir.definitions import Rule, axis_rule, error_rule, gradient, type_rule
from sferic.ir.errors import require
from sferic.ir.facts import at_least, known_at_least
from sferic.ir.operators import Op, aten, prims
from sferic.ir.ops.defining import composite, in_primitives, named
from sferic.ir.ops.layouts import axes_of, axis_of, broadcast_shapes, fresh, reduced, replaced
from sferic.ir.ops.promotion import accumulated, inexact, is_constant, real_part, result_type
from sferic.ir.ops.terms import Term, broadcast, cast, count, positions, reshape, term, where
from sferic.ir.raising import never, on_sizes
from sferic.ir.sizes import Dim
from sferic.ir.types import ScalarType, TensorType
from sferic.ir.values import Argument, Value

Axes = tuple[int, ...]
# Turns an overload's arguments, after the tensor, into (dims, keepdim, *options).
Reader = Callable[..., tuple[Any, ...]]


def _as_given(*args: Argument) -> tuple[Any, ...]:
    return args


def _whole(*options: Argument) -> tuple[Any, ...]:
    return (None, False, *options)


def reduction(
    readers: dict[str, Reader],
    dtypes: Callable[..., Any],
    formula: Rule | None = None,
    slope: Rule | None = None,
    needs_elements: bool = False,
) -> None:
    """Define reductions by their dtypes, their formula and the formula of their gradient.

    These are `dtypes(x, *options)`, `formula(x, axes, *options)` and `slope(grad, out, x, axes, *options)`, where
    results keep their axes, and `out()` gives the result if it is needed. An op with several results gives tuples.
    """
    for names, read in readers.items():
        _define_reduction(named(names), read, dtypes, formula, slope, needs_elements)


def _define_reduction(
    ops: list[Any], read: Reader, dtypes: Rule, formula: Rule | None, slope: Rule | None, needs_elements: bool
) -> None:
    error_rule(*ops)(on_sizes)

    @type_rule(*ops)
    def types(x: Value, *args: Argument) -> Any:
        dims, keepdim, *options = read(*args)
        axes = axes_of(dims, x.ndim)
        require(not needs_elements or all(at_least(x.shape[axis], 1) for axis in axes), "there is nothing to reduce")
        shape, dtype = reduced(x.shape, axes, keepdim), dtypes(x, *options)
        return tuple(fresh(x, shape, each) for each in dtype) if type(dtype) is tuple else fresh(x, shape, dtype)

    @axis_rule(*ops)
    def _(axis: int, out: Value, x: Value, *args: Argument) -> dict[int, int]:
        dims, keepdim, *_ = read(*args)
        others = [own for own in range(x.ndim) if own not in axes_of(dims, x.ndim)]
        return ({0: axis} if axis in others else {}) if keepdim else {0: others[axis]}

    def decompose(x: Value, *args: Argument) -> Any:
        assert formula is not None
        dims, _, *options = read(*args)
        kind, result = types(x, *args), formula(x, axes_of(dims, x.ndim), *options)
        if type(result) is tuple:
            return tuple(part.into(each.dtype, each.shape) for part, each in zip(result, kind, strict=True))
        return result if result is NotImplemented else result.into(kind.dtype, kind.shape)

    def differentiate(grad: Any, out: Any, x: Value, *args: Argument) -> Any:
        assert slope is not None
        dims, _, *options = read(*args)
        axes = axes_of(dims, x.ndim)
        kept = reduced(x.shape, axes)

        def lifted(value: Any) -> Any:
            return tuple(map(lifted, value)) if type(value) is tuple else value and term(reshape(value, kept))

        result = slope(lifted(grad), lambda: lifted(out), x, axes, *options)
        return broadcast(result.value, x.shape) if isinstance(result, Term) else result

    if formula:
        in_primitives(*ops)(decompose)
    if slope:
        gradient(*ops)(differentiate)


# Sums.


def _summed(x: Value, dtype: torch.dtype | None) -> torch.dtype:
    return dtype or accumulated(x.dtype)


def _from_zero(x: Term, axes: Axes) -> Term:
    """A sum starts from 0.0, so that of a lone -0.0 is 0.0."""
    return x + 0.0 if x.dtype.is_floating_point and count(x.value, axes) == 1 else x


def _sum(x: Value, axes: Axes, dtype: torch.dtype | None) -> Any:
    return NotImplemented if dtype is torch.bool else _from_zero(term(cast(x, _summed(x, dtype))), axes).sum(axes)


reduction({"sum.default": _whole, "sum.dim_IntList": _as_given}, _summed, _sum, lambda grad, *_: grad)
reduction(
    {"mean.default": _whole, "mean.dim": _as_given},
    _summed,
    lambda x, axes, dtype: _from_zero(term(x, dtype), axes).mean(axes),
    lambda grad, out, x, axes, dtype: grad / count(x, axes),
)
reduction({"prod.default": _whole, "prod.dim_int nansum nanmean": _as_given}, _summed)
traits.formula_follows_data(aten.prod)  # a zero rules out dividing the result by an element


def _nonzeros(x: Value, axes: Axes) -> Term:
    return Term(cast(x, torch.bool), torch.int64).sum(axes)


def _truth_dtype(x: Value) -> torch.dtype:
    return torch.uint8 if x.dtype is torch.uint8 else torch.bool


reduction({"count_nonzero": lambda dims: (dims, False)}, lambda x: torch.int64, _nonzeros)
reduction({"any.default _is_any_true": _whole, "any.dim": _as_given}, _truth_dtype, lambda *args: _nonzeros(*args) > 0)
reduction(
    {"all.default _is_all_true": _whole, "all.dim": _as_given},
    _truth_dtype,
    lambda x, axes: _nonzeros(x, axes).eq(count(x, axes)),
)


def _over_listed_axes(one_axis: Any) -> Rule:
    """Here, unlike in other reductions, an empty list names no axis."""

    def rule(x: Value, dims: Axes | None, keepdim: bool) -> Any:
        axes = axes_of(dims, x.ndim)
        if dims == () or not axes:
            return NotImplemented
        result = x
        for axis in axes:
            result = one_axis(result, axis, True)
        return reshape(result, reduced(x.shape, axes, keepdim))

    return rule


composite(aten.any.dims)(_over_listed_axes(aten.any.dim))
composite(aten.all.dims)(_over_listed_axes(aten.all.dim))

# Extremes.


def _ordered(x: Value) -> Term:
    return Term(x, torch.int32) if x.dtype is torch.bool else term(x)


def _is_at(x: Term, extreme: Term) -> Term:
    """A NaN is the extreme of its row."""
    return x.eq(extreme) | x.ne(x) if x.dtype.is_floating_point else x.eq(extreme)


def _spread_over_ties(grad: Term, out: Callable[[], Term], x: Value, axes: Axes) -> Term:
    ties = _is_at(term(x), out())
    return where(ties, grad / ties.to(grad.dtype).sum(axes), 0.0)


def _spread_over_equals(grad: Term, out: Callable[[], Term], x: Value, axes: Axes) -> Term:
    """A row in which nothing equals the result gets NaN, even if it has one element."""
    ties = term(x).eq(out()).to(grad.dtype)
    return grad / ties.sum(axes) * ties


def _define_extreme(name: str, reduce: Callable[[Term, Axes], Term]) -> None:
    def values(x: Value, axes: Axes) -> Term:
        return reduce(_ordered(x), axes)

    def with_indices(x: Value, axes: Axes) -> tuple[Term, Term]:
        ordered, total = _ordered(x), count(x, axes)
        extreme = reduce(ordered, axes)
        shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
        numbers = Term(reshape(prims.iota(total, torch.int64, x.device), shape))
        return extreme, where(_is_at(ordered, extreme), numbers, total).amin(axes)

    def at_indices(grads: tuple[Term, None], outs: Callable[[], tuple[Term, Term]], x: Value, axes: Axes) -> Term:
        return where(positions(x, axes[0]).eq(outs()[1]), grads[0], 0.0) if axes else grads[0]

    reduction({f"a{name}": _as_given}, lambda x: x.dtype, values, _spread_over_equals, needs_elements=True)
    reduction({f"{name}.default": _whole}, lambda x: x.dtype, values, _spread_over_ties, needs_elements=True)
    reduction({f"{name}.dim": _as_given}, lambda x: (x.dtype, torch.int64), with_indices, at_indices, True)
    reduction({f"arg{name}": _as_given}, lambda x: torch.int64, lambda *args: with_indices(*args)[1], None, True)


_define_extreme("max", Term.amax)
_define_extreme("min", Term.amin)
reduction({"aminmax": _as_given}, lambda x: (x.dtype, x.dtype))
reduction({"median.default nanmedian.default": _whole}, lambda x: x.dtype)
reduction(
    {"median.dim nanmedian.dim mode.default": _as_given, "kthvalue.default": lambda k, *rest: rest},
    lambda x: (x.dtype, torch.int64),
)


def _log_sum_exp(x: Value, axes: Axes) -> Any:
    if not known_at_least(count(x, axes), 1):
        return NotImplemented
    wide = term(x, inexact(x.dtype))
    peak = wide.amax(axes)
    shift = where(abs(peak).eq(math.inf), 0.0, peak)
    return (wide - shift).exp().sum(axes).log() + shift


reduction(
    {"logsumexp.default special_logsumexp": _as_given},
    lambda x: inexact(x.dtype),
    _log_sum_exp,
    lambda grad, out, x, axes: grad * (term(x) - out()).exp(),
)
traits.leads_softmax(aten.logsumexp)

# Spreads.

_SHRINK = 2.0**-32  # keeps a sum of the largest floats finite


def _spread_readers(name: str) -> dict[str, Reader]:
    return {
        f"{name}.default": lambda unbiased: (None, False, int(unbiased)),
        f"{name}.dim": lambda dims, unbiased, keepdim: (dims, keepdim, int(unbiased)),
        f"{name}.correction": lambda dims, given, keepdim: (dims, keepdim, 1 if given is None else given),
    }


def _has_freedom(x: Value, axes: Axes, correction: Argument) -> bool:
    """Eager warns where the correction leaves no degree of freedom."""
    return type(correction) is int and known_at_least(count(x, axes), correction + 1)


def moments(x: Term, axes: Axes, guess: Term | None = None) -> tuple[Term, Term]:
    """The mean, and the sum of squared distances from it, by the corrected two-pass algorithm.

    A plain mean is a few ulps off, which is all the spread that flat or offset data has. So it serves as a guess, and
    the sweep that sums the squares also finds its error.
    """
    if guess is None:
        guess = (x * _SHRINK).mean(axes) * (1 / _SHRINK)
    offsets = x - guess
    squares = (offsets * offsets).sum(axes)
    excess = offsets.sum(axes)
    error = where(abs(excess).eq(math.inf), 0.0, excess) / count(x.value, axes)
    spread = squares - excess * error  # this can overflow only if the squares have
    return guess + error, where(squares < math.inf, where(spread < 0.0, 0.0, spread), squares)


def _with_mean(x: Value, axes: Axes) -> tuple[Term, Term]:
    """The tensor in the dtype that eager finds its variance in, and a mean that is exact for flat data."""
    if x.dtype is not torch.float64 and x.device.type == "cpu":
        wide = Term(x, torch.float64)  # no square overflows or vanishes, and equal terms add up without rounding
        return wide, wide.mean(axes)
    wide = term(x)
    return wide, wide.mean(axes).maximum(wide.amin(axes)).minimum(wide.amax(axes))


def _variance_and_mean(x: Value, axes: Axes, correction: int) -> Any:
    if not _has_freedom(x, axes, correction):
        return NotImplemented
    wide, guess = _with_mean(x, axes)
    mean, squares = moments(wide, axes, guess)
    return squares / (count(x, axes) - correction), mean


def _from_moments(finish: Callable[[Term, Term], Any]) -> Rule:
    def formula(*args: Any) -> Any:
        found = _variance_and_mean(*args)
        return found if found is NotImplemented else finish(*found)

    return formula


def _variance_slope(grad: Term, out: Any, x: Value, axes: Axes, correction: int) -> Any:
    if not _has_freedom(x, axes, correction):
        return NotImplemented
    mean = _with_mean(x, axes)[1]
    rounded = mean.to(grad.dtype)
    centred = term(x) - rounded
    if mean.dtype is not grad.dtype:  # the digits that were rounded off, without wide arithmetic on each element
        centred = centred - where(abs(mean) < math.inf, mean - rounded.to(mean.dtype), 0.0).to(grad.dtype)
    return grad * (grad.constant(2.0) / (count(x, axes) - correction)) * centred


def _deviation_slope(grad: Term, out: Callable[[], Term], *args: Any) -> Any:
    deviation = out()
    return _variance_slope(where(deviation.eq(0.0), 0.0, grad / (deviation * 2.0)), out, *args)


def _both_slopes(grads: tuple[Term | None, Term | None], out: Any, x: Value, axes: Axes, correction: int) -> Any:
    of_variance, of_mean = grads
    by_variance = of_variance and _variance_slope(of_variance, out, x, axes, correction)
    if by_variance is NotImplemented or not of_mean:
        return by_variance
    by_mean = of_mean / count(x, axes)
    return by_variance + by_mean if by_variance else by_mean


def _real(x: Value, *_: Argument) -> torch.dtype:
    return real_part(x.dtype)


def _real_and_same(x: Value, *_: Argument) -> tuple[torch.dtype, torch.dtype]:
    return real_part(x.dtype), x.dtype


reduction(_spread_readers("var"), _real, _from_moments(lambda variance, _: variance), _variance_slope)
reduction(_spread_readers("std"), _real, _from_moments(lambda variance, _: variance.sqrt()), _deviation_slope)
reduction(_spread_readers("var_mean"), _real_and_same, _variance_and_mean, _both_slopes)
reduction(_spread_readers("std_mean"), _real_and_same)


def _norm(x: Value, axes: Axes, order: Argument, dtype: torch.dtype | None) -> Any:
    wide = term(x, dtype)
    if not is_constant(order) or order not in (1, 2):
        return NotImplemented
    # The square of a lone element could overflow where eager gives its magnitude.
    return abs(wide).sum(axes) if order == 1 or count(x, axes) == 1 else (wide * wide).sum(axes).sqrt()


def _norm_slope(grad: Term, out: Callable[[], Term], x: Value, axes: Axes, order: Argument, dtype: Any) -> Any:
    if order != 2:
        return None if order == 0 else NotImplemented
    norm = out()
    return grad * where(norm.eq(0.0), 0.0, term(x, grad.dtype) / norm)


reduction(
    {"linalg_vector_norm": lambda order, dims, keepdim, dtype: (dims, keepdim, order, dtype)},
    lambda x, order, dtype: real_part(dtype or x.dtype),
    _norm,
    _norm_slope,
)


def _of_vectors(x: Value, order: Any, dims: Any, keepdim: bool, dtype: torch.dtype | None) -> Any:
    """`linalg.norm` is a matrix norm for two axes, unless no order is given."""
    if order is not None and len(axes_of(dims, x.ndim)) > 1:
        return NotImplemented
    return aten.linalg_vector_norm.default(x, 2 if order is None else order, dims, keepdim, dtype)


composite(aten.linalg_norm.default)(_of_vectors)


@composite(Op("aten._foreach_norm.Scalar"))
def _(tensors: tuple[Value, ...], order: Argument, dtype: torch.dtype | None) -> Any:
    if any(x.device.type != "cpu" for x in tensors):  # a GPU has one kernel for them all
        return NotImplemented
    return tuple(aten.linalg_vector_norm.default(x, order, None, False, dtype) for x in tensors)


@type_rule(aten.cosine_similarity)
def _(x: Value, y: Value, dim: int, epsilon: Argument) -> TensorType:
    shape = broadcast_shapes(x.shape, y.shape)
    return fresh(x, reduced(shape, axes_of(dim, len(shape)), keepdim=False), result_type(x, y))


@composite(aten.pairwise_distance)
def _(x: Value, y: Value, order: Argument, epsilon: Argument, keepdim: bool) -> Any:
    return aten.linalg_vector_norm(x - y + epsilon, order, [-1], keepdim)


# Scans and sorts, which stay whole.

error_rule(*named("cumsum cumprod logcumsumexp cummax cummin sort argsort"))(never)
error_rule(aten.topk)(on_sizes)
traits.waits_for_device(*named("mode quantile nanquantile cov corrcoef segment_reduce"), "aten._segment_reduce*")
type_rule(aten.cumsum.default, aten.cumprod.default)(lambda x, dim, dtype: fresh(x, x.shape, _summed(x, dtype)))
type_rule(aten.logcumsumexp.default)(lambda x, dim: fresh(x, x.shape))
gradient(aten.cumsum.default)(lambda grad, out, x, dim, _: aten.flip(aten.cumsum(aten.flip(grad, [dim]), dim), [dim]))


@type_rule(aten.sort.default, aten.sort.stable, aten.cummax.default, aten.cummin.default)
def _(x: Value, *_: Argument) -> tuple[TensorType, TensorType]:
    return fresh(x, x.shape), fresh(x, x.shape, torch.int64)


type_rule(aten.argsort.default, aten.argsort.stable)(lambda x, *_: fresh(x, x.shape, torch.int64))


@type_rule(aten.topk)
def _(x: Value, k: Any, dim: int, *_: Argument) -> tuple[TensorType, TensorType]:
    axes = axes_of(dim, x.ndim)
    shape = [k if axis in axes else size for axis, size in enumerate(x.shape)]
    return fresh(x, shape), fresh(x, shape, torch.int64)


def _unsorted(position: int) -> Rule:
    def rule(grads: tuple[Value, None], outs: tuple[Value, Value], x: Value, *args: Argument) -> Any:
        return aten.scatter.src(prims.full(x.shape, 0, x.dtype, x.device), args[position], outs[1], grads[0])

    return rule


gradient(aten.sort.default)(_unsorted(0))
gradient(aten.sort.stable, aten.topk)(_unsorted(1))


@type_rule(aten.quantile.default, aten.nanquantile.default)
def _(x: Value, levels: Value, dim: int | None, keepdim: bool, interpolation: str) -> TensorType:
    return fresh(x, (*levels.shape, *reduced(x.shape, axes_of(dim, x.ndim), keepdim)))


# Tensors to numbers.

error_rule(aten.item, aten._local_scalar_dense, aten.equal)(never)


@type_rule(aten.item, aten._local_scalar_dense)
def _(x: Value) -> ScalarType:
    if x.dtype.is_floating_point or x.dtype.is_complex:
        return ScalarType(complex if x.dtype.is_complex else float)
    return ScalarType(bool) if x.dtype is torch.bool else ScalarType(int, fresh_size("n"))


type_rule(aten.is_nonzero, aten.equal, aten.allclose)(lambda *_: ScalarType(bool))


# Fourier transforms along one axis.


def _define_transform(names: str, length: Any, is_real: bool = False) -> None:
    @type_rule(*named(names))
    def _(x: Value, points: Dim | None, dim: int, norm: Argument) -> TensorType:
        axis, dtype = axis_of(dim, x.ndim), real_part(inexact(x.dtype))
        return fresh(
            x, replaced(x.shape, axis, length(x.shape[axis], points)), dtype if is_real else dtype.to_complex()
        )


_define_transform("fft_fft fft_ifft", lambda size, points: size if points is None else points)
_define_transform("fft_rfft fft_ihfft", lambda size, points: (size if points is None else points) // 2 + 1)
_define_transform("fft_irfft fft_hfft", lambda size, points: 2 * (size - 1) if points is None else points, True)
