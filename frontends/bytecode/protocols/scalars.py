"""Arithmetic on the NumPy scalars that change from call to call.

It stays symbolic where Python's own numbers give the same result: with a tensor, and in `float64` and `int64`.
"""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any

from sferic.frontends.bytecode.deferred import DeferredScalar, current_value, visible_type
from sferic.frontends.bytecode.kinds import TENSORS, is_numpy_number
from sferic.frontends.guards.paths import MISSING
from sferic.frontends.recording.numbers import calculate, is_symbolic

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter

_COMPARISONS = ("lt", "le", "eq", "ne", "gt", "ge")
_EXACT = {"float64": ("add", "sub", "mul", "truediv", "neg"), "int64": ("add", "sub", "mul", "floordiv", "mod", "neg")}


def are_involved(*operands: Any) -> bool:
    """Whether one operand is a NumPy scalar, and it or another changes."""
    if not any(is_numpy_number(visible_type(operand)) for operand in operands):
        return False
    return any(type(operand) is DeferredScalar or is_symbolic(operand) for operand in operands)


def as_number(value: Any) -> Any:
    """The Python number that a NumPy scalar holds. Any other value is left as it is."""
    if type(value) is DeferredScalar:
        return value.number
    return value.item() if is_numpy_number(type(value)) else value


def native_operands(vm: Interpreter, *operands: Any) -> list[Any]:
    """Operands that serve where `operate` doesn't. NumPy leaves an operator to a tensor, which takes any number."""
    if any(type(operand) in TENSORS for operand in operands):
        return list(map(as_number, operands))
    return [vm.outside.specialize(x) if type(x) is DeferredScalar or is_symbolic(x) else x for x in operands]


def operate(name: str, *operands: Any) -> Any:
    """The result of an operator, or MISSING if only NumPy can give it."""
    classes = set(map(visible_type, operands))
    cls, *others = [each for each in classes if is_numpy_number(each)]
    if others or cls.__name__ not in _EXACT or name not in (*_EXACT[cls.__name__], *_COMPARISONS):
        return MISSING
    is_float = issubclass(cls, float)
    if not classes <= {cls, int, float if is_float else int}:
        return MISSING
    function, numbers = getattr(operator, name), list(map(as_number, operands))
    if not all(isinstance(number, float) or _fits(number, 2**53 if is_float else 2**62) for number in numbers):
        return MISSING
    if name in _COMPARISONS:
        return (cls(1) == 1) if function(*numbers) else (cls(1) != 1)  # NumPy's own bools
    # NumPy warns of a division by zero and of an overflow, so such calls are left to it.
    if name in ("truediv", "floordiv", "mod") and not current_value(numbers[1]):
        return MISSING
    result = function(*numbers)
    if not is_symbolic(result):
        return cls(result)
    is_in_range = calculate("isfinite", math.isfinite, result) if is_float else _fits(result, 2**62)
    return DeferredScalar(cls, result) if is_in_range else MISSING


def _fits(number: Any, bound: int) -> bool:
    return bool(-bound < number < bound)
