"""Elementwise mathematical functions."""

from __future__ import annotations

import math
from typing import Any

import torch

from sferic.ir.definitions import type_rule
from sferic.ir.operators import aten, prims
from sferic.ir.ops.defining import lowering, named
from sferic.ir.ops.pointwise import (
    boolean,
    derivative,
    elementwise_type,
    floating,
    magnitude,
    pointwise,
    pointwise_type,
)
from sferic.ir.ops.promotion import fits, is_constant
from sferic.ir.ops.terms import Term, apply, term, where
from sferic.ir.values import Argument, Value

# Each of these is a primitive too. The formula is its gradient.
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

# Steps.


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

pointwise(*named("abs absolute"), promotion=magnitude)(abs)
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
    return elementwise_type(x.dtype, (x,))


@lowering(aten.nan_to_num)
def _(x: Value, *given: Argument) -> Any:
    if not x.dtype.is_floating_point or not all(n is None or (is_constant(n) and fits(n, x.dtype)) for n in given):
        return NotImplemented
    limits = torch.finfo(x.dtype)
    nan, high, low = (usual if n is None else n for n, usual in zip(given, (0.0, limits.max, limits.min), strict=True))
    wide = term(x)
    finite = where(wide.eq(math.inf), high, where(wide.eq(-math.inf), low, wide))
    return where(wide.ne(wide), nan, finite).into(x.dtype)


derivative(aten.nan_to_num)(lambda grad, out, x, *_: grad * (abs(x) < math.inf).to(grad.dtype))
