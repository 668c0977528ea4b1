"""Python's operators and math functions, on numbers that are known only at run time."""

import builtins
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from sferic.ir import sizes, traits
from sferic.ir.definitions import error_rule, implementation, type_rule
from sferic.ir.errors import CheckFailed
from sferic.ir.operators import scalar
from sferic.ir.ops.defining import named
from sferic.ir.ops.promotion import is_constant, kind_of
from sferic.ir.sizes import Dim, Size
from sferic.ir.types import NoneType, ScalarType
from sferic.ir.values import Argument

_ON_SIZES: dict[str, Callable[..., Dim]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "neg": operator.neg,
    "max": sizes.maximum,
    "min": sizes.minimum,
    "abs": lambda size: sizes.maximum(size, -size),
}
_FIXED_KINDS = {
    bool: ("eq", "ne", "lt", "le", "gt", "ge", "not_", "bool", "isnan", "isinf", "isfinite"),
    int: ("floor", "ceil", "trunc", "lshift", "rshift", "invert", "gcd", "isqrt"),
    float: (
        "truediv", "float", "sqrt", "exp", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan",
        "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "erf", "fabs", "fmod", "copysign", "hypot",
    ),
}  # fmt: skip
# These have a result for any numbers.
_TOTAL = {
    *_FIXED_KINDS[bool], "add", "sub", "mul", "neg", "abs", "max", "min", "float", "fabs", "tanh", "erf", "copysign",
}  # fmt: skip
traits.mergeable("scalar.*")


def _define(name: str, rule: Callable[..., ScalarType]) -> None:
    op = getattr(scalar, name)
    type_rule(op)(rule)
    error_rule(op)(lambda *numbers: name not in _TOTAL)
    implementation(op)(next(getattr(home, name) for home in (operator, builtins, math) if hasattr(home, name)))


def _widest(*numbers: Argument) -> type:
    kinds = set(map(kind_of, numbers))
    return next(kind for kind in (complex, float, int, bool) if kind in kinds)


def _arithmetic(name: str) -> Callable[..., ScalarType]:
    def rule(*numbers: Argument) -> ScalarType:
        if all(type(number) in (int, Size) for number in numbers):
            return ScalarType(int, _ON_SIZES[name](*numbers))
        return ScalarType(_widest(*numbers) if name in ("max", "min") else _widest(0, *numbers))

    return rule


def _always(kind: type) -> Callable[..., ScalarType]:
    return lambda *_: ScalarType(kind)


def _power(base: Argument, exponent: Any) -> ScalarType:
    return ScalarType(float if type(exponent) is int and exponent < 0 else _widest(0, base, exponent))


for _name in _ON_SIZES:
    _define(_name, _arithmetic(_name))
for _kind, _names in _FIXED_KINDS.items():
    for _name in _names:
        _define(_name, _always(_kind))
for _name in ("and_", "or_", "xor"):
    _define(_name, lambda *numbers: ScalarType(_widest(*numbers)))
_define("pow", _power)
_define("int", lambda number: ScalarType(int, number if type(number) in (int, Size) else None))
_define("round", lambda number, *digits: ScalarType(_widest(0, number) if digits else int))


error_rule(scalar.int)(lambda number: kind_of(number) is float)
error_rule(scalar.truediv, scalar.floordiv, scalar.mod)(lambda _, divisor: not (is_constant(divisor) and divisor))


@implementation(scalar.pow)
def power(base: Any, exponent: Any) -> Any:
    result = base**exponent
    if type(result) is complex and complex not in (type(base), type(exponent)):
        raise CheckFailed("a power of a negative number is complex")
    return result


type_rule(scalar.fit)(lambda number, dtype: ScalarType(float))
error_rule(scalar.fit)(lambda number, dtype: True)
_LARGEST = {dtype: torch.finfo(dtype).max for dtype in (torch.float32, torch.bfloat16)}


@implementation(scalar.fit)
def fit(number: float, dtype: torch.dtype) -> float:
    """The number itself, unless it is finite and `dtype` can't hold it."""
    if _LARGEST[dtype] < abs(number) < math.inf:
        raise RuntimeError(f"value cannot be converted to type {dtype} without overflow")
    return number


@type_rule(scalar.none)
def _() -> NoneType:
    return NoneType()


@implementation(scalar.none)
def none() -> None:
    """Lets a decomposition give an output that the op leaves undefined."""


# Questions about a tensor's type.

traits.reads_only_types(
    *named(
        "is_same_size result_type can_cast promote_types size stride numel dim sym_size sym_stride sym_numel "
        "is_contiguous sym_is_contiguous is_floating_point is_complex is_signed is_conj is_neg dense_dim sparse_dim "
        "_has_compatible_shallow_copy_type _use_cudnn_rnn_flatten_weight _use_cudnn_ctc_loss cudnn_is_acceptable"
    )
)
