"""Elementwise ops: arithmetic, comparisons, logic, selection and mathematical functions."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sferic.ir import traits
from sferic.ir.definitions import error_rule, gradient, type_rule
from sferic.ir.operators import aten, prims
from sferic.ir.ops import defining
from sferic.ir.ops.defining import boolean, derivative, floating, named, pointwise, pointwise_type
from sferic.ir.ops.layouts import broadcast_shapes, fresh
from sferic.ir.ops.promotion import INTEGERS, fits, inexact, is_constant, is_tensor, real_part, result_type
from sferic.ir.ops.terms import Operand, Term, apply, needs_gradient, operand, term, where
from sferic.ir.values import Argument, Value

# Sums and products.

_SUBTRACT = named("sub subtract")
_MULTIPLY = named("mul multiply")
_DIVIDE = named("div.Tensor div.Scalar divide.Tensor divide.Scalar true_divide")
_TERMS = {"cuda": (0, 1, 2)}

traits.commutes(aten.add, aten.mul, prims.add, prims.mul)
traits.cheap(aten.rsub)

pointwise(aten.add, arity=2, free=3, unrounded=_TERMS)(lambda x, y, alpha: x + y * alpha)
derivative(aten.add, prims.add)(lambda grad, *_: grad, lambda grad, out, x, y, alpha=1: grad * alpha)

pointwise(*_SUBTRACT, arity=2, free=3, unrounded=_TERMS)(lambda x, y, alpha: x - y * alpha)
derivative(*_SUBTRACT, prims.sub)(lambda grad, *_: grad, lambda grad, out, x, y, alpha=1: grad * -alpha)

pointwise(aten.rsub, arity=2, free=3, unrounded=_TERMS)(lambda x, y, alpha: y - x * alpha)
derivative(aten.rsub)(lambda grad, out, x, y, alpha: grad * -alpha, lambda grad, *_: grad)

pointwise(*named("neg negative"))(lambda x: -x)
derivative(aten.neg, prims.neg)(lambda grad, *_: -grad)

pointwise(*_MULTIPLY, arity=2, unrounded={"cpu": (1,), "cuda": (0, 1)})(lambda x, y: x * y)
derivative(*_MULTIPLY, prims.mul)(lambda grad, out, x, y: grad * y, lambda grad, out, x, y: grad * x)


def _is_moderate(number: Operand) -> bool:
    return is_constant(number) and 1e-30 < abs(number) < 1e30


@pointwise(*_DIVIDE, arity=2, promotion=floating, unrounded={"cpu": (1,), "cuda": (1,)})
def _(x: Operand, y: Operand) -> Any:
    # CUDA multiplies by a number's reciprocal. For a power of two, that is the same anywhere.
    by_reciprocal = _is_moderate(y) and (x.value.device.type == "cuda" or abs(y).hex().startswith("0x1.0000000000000p"))
    return x * (1 / y) if by_reciprocal else x / y


derivative(*_DIVIDE, prims.div)(
    lambda grad, out, x, y: grad * (1 / y) if _is_moderate(y) else grad / y,
    lambda grad, out, x, y: -grad * (x / y / y),
)

pointwise(aten.reciprocal, promotion=floating)(lambda x: 1.0 / x)
derivative(aten.reciprocal)(lambda grad, out, x: -grad * (out * out))

pointwise(aten.addcmul, arity=3, free=4, unrounded={"cuda": (2, 3)})(lambda x, a, b, value: x + a * value * b)
derivative(aten.addcmul)(
    lambda grad, *_: grad,
    lambda grad, out, x, a, b, value: grad * (b * value),
    lambda grad, out, x, a, b, value: grad * (a * value),
)
pointwise(aten.addcdiv, arity=3, free=4)(lambda x, a, b, value: x + a * value / b)
derivative(aten.addcdiv)(
    lambda grad, *_: grad,
    lambda grad, out, x, a, b, value: grad * (1.0 / b * value),
    lambda grad, out, x, a, b, value: -grad * (a * value / (b * b)),
)


def _lerp(start: Term, end: Term, weight: Operand) -> Any:
    """Exact at both ends, by starting from the nearer one."""
    span, near = end - start, abs(weight) < 0.5
    if is_constant(weight):
        return start + span * weight if near else end + span * (weight - 1)
    return where(near, start, end) + span * where(near, weight, weight - 1.0)


pointwise(aten.lerp.Scalar, arity=2, free=3)(_lerp)
pointwise(aten.lerp.Tensor, arity=3, unrounded={"cuda": (2,)})(_lerp)
derivative(aten.lerp)(
    lambda grad, out, start, end, weight: grad * (1.0 - weight),
    lambda grad, out, start, end, weight: grad * weight,
    lambda grad, out, start, end, weight: grad * (end - start),
)

# Division that rounds. On floats eager corrects it with fmod, which no primitive offers.


def _on_integers(op: Any) -> Any:
    def formula(x: Operand, y: Operand) -> Any:
        return NotImplemented if (x if isinstance(x, Term) else y).dtype.is_floating_point else apply(op, x, y)

    return formula


pointwise(aten.floor_divide, arity=2)(_on_integers(prims.floor_div))
pointwise(aten.remainder, arity=2)(_on_integers(prims.remainder))
pointwise_type(*named("fmod gcd lcm fmax fmin nextafter heaviside hypot"), arity=2)
_DIVIDE_BY_MODE = named("div.Tensor_mode div.Scalar_mode divide.Tensor_mode divide.Scalar_mode")


@type_rule(*_DIVIDE_BY_MODE)
def _(x: Argument, y: Argument, mode: str | None) -> Any:
    return defining.elementwise_type(result_type(x, y) if mode else floating(result_type(x, y))[1], (x, y))


@defining.in_primitives(*_DIVIDE_BY_MODE)
def _(x: Argument, y: Argument, mode: str | None) -> Any:
    if mode is None:
        return aten.div.Tensor(x, y)
    is_whole = not result_type(x, y).is_floating_point
    return aten.floor_divide.default(x, y) if mode == "floor" and is_whole else NotImplemented


@error_rule(aten.floor_divide, aten.remainder, aten.fmod, *_DIVIDE_BY_MODE)
def _(x: Argument, y: Argument, *_: str | None) -> bool:
    return not result_type(x, y).is_floating_point  # an integer may be divided by zero


# Powers.


@pointwise(aten.pow, arity=2, free=1)
def power(x: Operand, exponent: Operand) -> Any:
    is_float = (x if isinstance(x, Term) else exponent).dtype.is_floating_point
    if is_constant(exponent):
        if exponent in (0, 1, 2, 3):
            return x.constant(1) if exponent == 0 else x if exponent == 1 else x * power(x, exponent - 1)
        if is_float and exponent in (-1, -2):
            return 1.0 / power(x, -exponent)
        if abs(exponent) == 0.5:
            return x.sqrt() if exponent > 0 else x.rsqrt()
    return x**exponent if is_float else NotImplemented


def _by_base(grad: Term, out: Term, x: Term, exponent: Operand) -> Any:
    if is_constant(exponent):
        return grad * (exponent * power(x, exponent - 1)) if exponent else grad.constant(0)
    return where(exponent.eq(0.0), 0.0, grad * (exponent * x ** (exponent - 1.0)))


def _by_exponent(grad: Term, out: Term, x: Operand, exponent: Term) -> Term:
    base = grad.constant(x) if is_constant(x) else x
    return grad * where(base.eq(0.0) & (exponent >= 0.0), 0.0, out * base.log())


derivative(aten.pow, prims.pow)(_by_base, _by_exponent)
traits.transcendental(aten.pow, prims.pow, when=lambda x, exponent, *_: exponent not in (2, 3))

pointwise(aten.square, promotion=lambda dtype: (torch.int64 if dtype is torch.bool else dtype,) * 2)(lambda x: x * x)
derivative(aten.square)(lambda grad, out, x: grad * (2.0 * x))
traits.cheap(aten.square)

# Comparisons and logic.

pointwise(aten.eq, arity=2, promotion=boolean)(Term.eq)
pointwise(*named("ne not_equal"), arity=2, promotion=boolean)(Term.ne)
pointwise(*named("lt less"), arity=2, promotion=boolean)(lambda x, y: x < y)
pointwise(*named("le less_equal"), arity=2, promotion=boolean)(lambda x, y: x <= y)
pointwise(*named("gt greater"), arity=2, promotion=boolean)(lambda x, y: x > y)
pointwise(*named("ge greater_equal"), arity=2, promotion=boolean)(lambda x, y: x >= y)
pointwise_type(aten.isclose, arity=2, promotion=boolean)

pointwise(*named("bitwise_and __and__"), arity=2, widen=False)(lambda x, y: apply(prims.bit_and, x, y))
pointwise(*named("bitwise_or __or__"), arity=2, widen=False)(lambda x, y: apply(prims.bit_or, x, y))
pointwise(*named("bitwise_xor __xor__"), arity=2, widen=False)(lambda x, y: apply(prims.bit_xor, x, y))
pointwise(aten.bitwise_not, widen=False)(lambda x: ~x)


def _shift(by_power: Callable[[Term, int], Term]) -> Callable[[Operand, Operand], Any]:
    """A shift by a constant is arithmetic with a power of two, if the dtype has that."""

    def formula(x: Operand, bits: Operand) -> Any:
        has_power = type(bits) is int and x.dtype in INTEGERS and 0 <= bits < torch.iinfo(x.dtype).max.bit_length()
        return by_power(x, 2**bits) if has_power else NotImplemented

    return formula


pointwise(*named("bitwise_left_shift __lshift__"), arity=2, widen=False)(_shift(lambda x, power: x * power))
pointwise(*named("bitwise_right_shift __rshift__"), arity=2, widen=False)(_shift(lambda x, power: x // power))


def _truth(dtype: torch.dtype) -> tuple[torch.dtype, torch.dtype]:
    return torch.bool, torch.bool


pointwise(aten.logical_and, arity=2, promotion=_truth, widen=False)(lambda x, y: x & y)
pointwise(aten.logical_or, arity=2, promotion=_truth, widen=False)(lambda x, y: x | y)
pointwise(aten.logical_xor, arity=2, promotion=_truth, widen=False)(lambda x, y: x ^ y)
pointwise(aten.logical_not, promotion=_truth, widen=False)(lambda x: ~x)

# Extremes.

_MAXIMUM, _MINIMUM = named("maximum max.other"), named("minimum min.other")
traits.commutes(aten.maximum, aten.minimum)


def _share(grad: Term, loses: Term, x: Operand, y: Operand) -> Term:
    """A tie splits the gradient."""
    return where(loses, 0.0, where(apply(prims.eq, x, y), grad * 0.5, grad))


pointwise(*_MAXIMUM, arity=2)(Term.maximum)
derivative(*_MAXIMUM, prims.maximum)(
    lambda grad, out, x, y: _share(grad, x < y, x, y), lambda grad, out, x, y: _share(grad, x > y, x, y)
)
pointwise(*_MINIMUM, arity=2)(Term.minimum)
derivative(*_MINIMUM, prims.minimum)(
    lambda grad, out, x, y: _share(grad, x > y, x, y), lambda grad, out, x, y: _share(grad, x < y, x, y)
)


@pointwise(*named("clamp clip"), arity=3)
def clamp(x: Term, low: Operand, high: Operand = None) -> Term:
    if low is not None:
        x = _bounded(x, low, prims.lt, prims.maximum)
    return x if high is None else _bounded(x, high, prims.gt, prims.minimum)


def _bounded(x: Term, bound: Operand, beyond: Any, extreme: Any) -> Term:
    """Against one number, eager keeps the sign of a zero. A bound that is NaN gives NaN."""
    if is_constant(bound):
        return where(apply(beyond, x, bound), bound, x) if bound == bound else apply(extreme, x, bound)
    if bound.value.ndim or not x.dtype.is_floating_point:
        return apply(extreme, x, bound)
    return where(apply(beyond, x, bound) | bound.ne(bound), bound, x)


@pointwise(aten.clamp.default, aten.clip.default, arity=3)
def _(x: Term, low: Operand, high: Operand = None) -> Term:
    if (low is None) == (high is None) or not _ignores_lone_nan_bound():
        return clamp(x, low, high)
    return where(apply(prims.gt, x, high), high, x) if low is None else where(apply(prims.lt, x, low), low, x)


@functools.cache
def _ignores_lone_nan_bound() -> bool:
    """Versions of torch differ in this."""
    return not torch.zeros((), device="cpu").clamp(min=math.nan).isnan()


pointwise(aten.clamp_min, arity=2)(clamp)
pointwise(aten.clamp_max, arity=2)(lambda x, high: clamp(x, None, high))


@functools.cache
def _gradient_passes_at_bounds() -> bool:
    """Versions of torch differ in this. The caller's saved-tensor hooks must not see the trial."""
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        x = torch.zeros((), device="cpu", requires_grad=True)
        return bool(torch.autograd.grad(x.clamp(0, 1), x)[0])


def _inside(grad: Term, out: Term, x: Term, low: Operand, high: Operand = None) -> Term:
    below = prims.le if _gradient_passes_at_bounds() else prims.lt
    if low is not None:
        grad = where(apply(below, low, x), grad, 0.0)
    return grad if high is None else where(apply(below, x, high), grad, 0.0)


derivative(aten.clamp.default, aten.clip.default, aten.clamp_min.default, compares=True)(_inside)
derivative(aten.clamp_max.default, compares=True)(lambda grad, out, x, high: _inside(grad, out, x, None, high))
# At a tie or with crossed bounds, their gradient also differs between versions of torch.
traits.differs_from_parts(aten.clamp.Tensor, aten.clip.Tensor, aten.clamp_min.Tensor, aten.clamp_max.Tensor)

# Selection.

_WHERE = named("where.self where.ScalarOther where.ScalarSelf where.Scalar")
traits.cheap(aten.where, aten.masked_fill)
traits.scatters(aten.masked_fill)
traits.waits_for_device("aten.masked_fill.Tensor*")  # it reads its value on the host


@type_rule(*_WHERE)
def _(condition: Value, chosen: Argument, otherwise: Argument) -> Any:
    return defining.elementwise_type(result_type(chosen, otherwise), (condition, chosen, otherwise))


def _select(condition: Value, chosen: Argument, otherwise: Argument, dtype: torch.dtype) -> Any:
    if condition.dtype is not torch.bool or not all(is_tensor(x) or fits(x, dtype) for x in (chosen, otherwise)):
        return NotImplemented
    if is_constant(chosen) and is_constant(otherwise):
        chosen = prims.full((), chosen, dtype, condition.device)
    return where(Term(condition), *(operand(x, dtype, condition.device) for x in (chosen, otherwise))).value


@defining.in_primitives(*_WHERE)
def _(condition: Value, chosen: Argument, otherwise: Argument) -> Any:
    return _select(condition, chosen, otherwise, result_type(chosen, otherwise))


@gradient(*_WHERE, prims.where)
def _(grad: Value, out: Value, condition: Value, chosen: Argument, otherwise: Argument) -> Any:
    if condition.dtype is not torch.bool:
        return NotImplemented
    return (
        None,
        prims.where(condition, grad, 0.0) if needs_gradient(chosen) else None,
        prims.where(condition, 0.0, grad) if needs_gradient(otherwise) else None,
    )


@type_rule(aten.masked_fill)
def _(x: Value, mask: Value, value: Argument) -> Any:
    return fresh(x, broadcast_shapes(x.shape, mask.shape))


@defining.in_primitives(aten.masked_fill)
def _(x: Value, mask: Value, value: Argument) -> Any:
    return _select(mask, value, x, x.dtype)


# Smooth functions. Each in this table is a primitive too, and the formula is its gradient.

_SMOOTH = {
    "exp": lambda grad, out, x: grad * out,
    "expm1 special_expm1": lambda grad, out, x: grad * (out + 1.0),
    "log": lambda grad, out, x: grad / x,
    "log1p special_log1p": lambda grad, out, x: grad / (x + 1.0),
    "tanh": lambda grad, out, x: grad * (1.0 - out * out),
    "erf special_erf": lambda grad, out, x: (-(x * x)).exp() * (2 / math.sqrt(math.pi)) * grad,
    "sin": lambda grad, out, x: grad * x.cos(),
    "cos": lambda grad, out, x: grad * -x.sin(),
    "sqrt": lambda grad, out, x: grad / (2.0 * out),
    "rsqrt": lambda grad, out, x: -0.5 * grad * (out * out * out),
}
for _names, _slope in _SMOOTH.items():
    _name = _names.split()[0]
    pointwise(*named(_names), promotion=floating)(getattr(Term, _name))
    derivative(*named(_names), getattr(prims, _name))(_slope)

traits.transcendental(*named("exp expm1 exp2 log log1p log2 log10 erf erfc"))
traits.transcendental(*named("sin cos tan asin acos atan atan2 sinh cosh tanh"))
traits.transcendental(prims.exp, prims.expm1, prims.log, prims.log1p, prims.erf, prims.sin, prims.cos, prims.tanh)

pointwise(aten.log2, promotion=floating)(lambda x: _log_in_base(x, 2))
pointwise(aten.log10, promotion=floating)(lambda x: _log_in_base(x, 10))
derivative(aten.log2)(lambda grad, out, x: grad / (x * math.log(2)))
derivative(aten.log10)(lambda grad, out, x: grad / (x * math.log(10)))


def _log_in_base(x: Term, base: int) -> Any:
    """Powers of the base must give whole numbers, since callers take the floor: hence the detour through float64."""
    return NotImplemented if x.dtype is torch.float64 else (x.to(torch.float64).log() / math.log(base)).to(x.dtype)


pointwise_type(
    *named(
        "tan asin acos atan sinh cosh asinh acosh atanh arcsin arccos arctan arcsinh arccosh arctanh exp2 erfc erfinv "
        "lgamma digamma i0 sinc logit deg2rad rad2deg special_erfc special_erfinv special_exp2 special_gammaln "
        "special_logit special_ndtr special_ndtri special_log_ndtr special_entr special_digamma special_sinc"
    ),
    promotion=floating,
)
pointwise_type(
    *named("atan2 arctan2 copysign xlogy special_xlogy special_xlog1py logaddexp logaddexp2"),
    arity=2,
    promotion=floating,
)

# Rounding and signs.


def _rounding(op: Any) -> Any:
    return lambda x: apply(op, x) if x.dtype.is_floating_point else x


def _flat(grad: Term, *_: Any) -> Term:
    return grad.constant(0)


for _names in ("floor", "ceil", "trunc fix", "round.default"):
    _primitive = getattr(prims, _names.split()[0].removesuffix(".default"))
    pointwise(*named(_names))(_rounding(_primitive))
    derivative(*named(_names), _primitive)(_flat)
pointwise_type(aten.round.decimals)

pointwise(aten.frac)(lambda x: x - apply(prims.trunc, x))


@pointwise(aten.sign, aten.sgn)
def sign(x: Term) -> Term:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


derivative(aten.sign, aten.sgn)(_flat)

pointwise(*named("abs absolute"), promotion=defining.magnitude)(abs)
derivative(*named("abs absolute"), prims.abs)(lambda grad, out, x: grad * sign(x))

# NaN and infinity.


def _on_floats(test: Any, otherwise: bool) -> Any:
    return lambda x: test(x) if x.dtype.is_floating_point else x.eq(x) if otherwise else x.ne(x)


pointwise(aten.isnan, promotion=boolean)(lambda x: x.ne(x))
pointwise(aten.isinf, promotion=boolean)(_on_floats(lambda x: abs(x).eq(math.inf), False))
pointwise(aten.isposinf, promotion=boolean)(_on_floats(lambda x: x.eq(math.inf), False))
pointwise(aten.isneginf, promotion=boolean)(_on_floats(lambda x: x.eq(-math.inf), False))
pointwise(aten.isfinite, promotion=boolean)(_on_floats(lambda x: abs(x) < math.inf, True))
pointwise_type(aten.signbit, aten.isreal, promotion=boolean)


@type_rule(aten.nan_to_num)
def _(x: Value, *_: Argument) -> Any:
    return defining.elementwise_type(x.dtype, (x,))


@defining.in_primitives(aten.nan_to_num)
def _(x: Value, *given: Argument) -> Any:
    if not x.dtype.is_floating_point or not all(n is None or (is_constant(n) and fits(n, x.dtype)) for n in given):
        return NotImplemented
    limits = torch.finfo(x.dtype)
    nan, high, low = (usual if n is None else n for n, usual in zip(given, (0.0, limits.max, limits.min), strict=True))
    wide = term(x)
    finite = where(wide.eq(math.inf), high, where(wide.eq(-math.inf), low, wide))
    return where(wide.ne(wide), nan, finite).into(x.dtype)


derivative(aten.nan_to_num)(lambda grad, out, x, *_: grad * (abs(x) < math.inf).to(grad.dtype))

# Complex numbers. Only the types are known, so torch runs and differentiates these.

pointwise_type(aten.complex, aten.polar, arity=2, promotion=lambda dtype: (dtype, dtype.to_complex()))
pointwise_type(aten.angle, promotion=lambda dtype: (dtype, real_part(inexact(dtype))))
pointwise_type(aten.conj_physical)


# Lists of tensors, as optimizers pass them.

_FOREACH = (
    "abs add addcdiv addcmul clamp_max clamp_min copy cos div erf exp expm1 lerp log log1p maximum minimum mul neg pow "
    "reciprocal rsqrt sigmoid sign sin sqrt sub tanh zero"
)
traits.maps_over_lists(*(f"aten._foreach_{name}{suffix}" for name in _FOREACH.split() for suffix in ("", "_")))
traits.skips_version("aten._fused_*", "aten._amp_*")
traits.steps_optimizer(*(f"aten._fused_{name}_" for name in ("adam", "adamw", "sgd", "adagrad")))
