"""Symbolic ints and floats, which stand in for Python's own while a call is recorded.

They are safe in any code. Arithmetic stays symbolic, and a comparison gives a real bool and adds a guard or a check.
Whatever needs the plain value *specializes* the number: the graph then serves only that value. Once the recording is
over they act as plain numbers.
"""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import torch

from sferic.frontends._torch.dispatcher import NumberNode
from sferic.frontends.recording.symbols import Symbols
from sferic.ir.facts import Condition
from sferic.ir.sizes import Dim, Size, is_unwieldy
from sferic.ir.values import Argument, Value

# Applied to sizes, these give a size, and need no node.
_POLYNOMIAL = ("add", "sub", "mul", "floordiv", "mod", "neg")
_RELATIONS: dict[str, Callable[[Dim], Condition]] = {
    "eq": lambda difference: Condition(difference, "=="),
    "ne": lambda difference: Condition(difference, "!="),
    "ge": lambda difference: Condition(difference, ">="),
    "gt": lambda difference: Condition(difference - 1, ">="),
    "le": lambda difference: Condition(-difference, ">="),
    "lt": lambda difference: Condition(-difference - 1, ">="),
}
_LARGEST_POWER = 4


def _method(name: str, reflected: bool = False) -> Any:
    """A special method whose result stays symbolic."""
    function = getattr(operator, name)

    def method(self: Symbolic, *others: Any) -> Any:
        operands = (*others, self) if reflected else (self, *others)
        if all(type(operand) in _OPERANDS for operand in operands):
            return calculate(name, function, *operands)
        if all(isinstance(other, numbers.Number) for other in others):
            return function(*map(specialize_number, operands))
        return NotImplemented

    return method


def _specializing(function: Callable[..., Any], reflected: bool = False) -> Any:
    """A special method that needs the plain values."""

    def method(self: Symbolic, *others: Any) -> Any:
        if any(isinstance(other, torch.Tensor) for other in others):
            return NotImplemented
        return function(*map(specialize_number, (*others, self) if reflected else (self, *others)))

    return method


class Symbolic:
    """A number with a value in this call, its `hint`, and an `argument` that stands for it in the graph."""

    hint: Any = None  # hides the property of torch's classes

    def __init__(self, symbols: Symbols, argument: Size | Value, hint: int | float) -> None:
        symbols.has_numbers = True
        self.symbols = symbols
        self.argument = argument
        self.hint = hint
        self.ratio: tuple[Any, Any] | None = None  # the two ints whose quotient this float is

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.hint)  # so that `isinstance(size, int)` holds

    @property
    def node(self) -> Any:
        return NumberNode(self, self.hint, self.specialize)

    def specialize(self) -> Any:
        """The plain value. The graph then serves only that value."""
        builder = self.symbols.builder
        if self.symbols.postponed is not None:
            self.symbols.postponed[id(self)] = self
            return self.hint
        if isinstance(self.argument, Size):
            return self.symbols.specialize(self.argument)
        if builder.is_open:
            name, other = ("ne", self.argument) if self.hint != self.hint else ("eq", self.hint)
            needs = f"{builder.op} needs a number to be" if builder.op else "a number is"
            builder.check(builder.compute(name, (self.argument, other), bool), True, f"{needs} {self.hint}")
        if type(self.hint) is float and self.hint == 0:  # -0.0 equals 0.0
            bool(calculate("copysign", math.copysign, 1.0, self) > 0)
        return self.hint

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        if isinstance(self.argument, Size):
            return self if self >= 0 else -self
        return calculate("abs", abs, self)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __floor__(self) -> Any:
        return self.ratio[0] // self.ratio[1] if self.ratio else self._to_int("floor", math.floor)

    def __ceil__(self) -> Any:
        return -(-self.ratio[0] // self.ratio[1]) if self.ratio else self._to_int("ceil", math.ceil)

    def __trunc__(self) -> Any:
        if self.ratio and self.ratio[0] >= 0 and self.ratio[1] > 0:
            return self.__floor__()
        return self._to_int("int", int)

    def __round__(self, digits: Any = None) -> Any:
        if digits is None:
            return self._to_int("round", round)
        return calculate("round", round, self, specialize_number(digits))

    def _to_int(self, name: str, function: Callable[[Any], int]) -> Any:
        return self if type(self.hint) is int else calculate(name, function, self)

    def __deepcopy__(self, _: object) -> Any:
        return self

    def __reduce_ex__(self, _: object) -> Any:
        return type(self.hint), (self.specialize(),)

    def __getattr__(self, name: str) -> Any:
        getattr(self.hint, name)  # a name that the plain number lacks specializes nothing
        return getattr(self.specialize(), name)

    __copy__ = __pos__
    __add__, __radd__ = _method("add"), _method("add", reflected=True)
    __sub__, __rsub__ = _method("sub"), _method("sub", reflected=True)
    __mul__, __rmul__ = _method("mul"), _method("mul", reflected=True)
    __truediv__, __rtruediv__ = _method("truediv"), _method("truediv", reflected=True)
    __floordiv__, __rfloordiv__ = _method("floordiv"), _method("floordiv", reflected=True)
    __mod__, __rmod__ = _method("mod"), _method("mod", reflected=True)
    __pow__, __rpow__ = _method("pow"), _method("pow", reflected=True)
    __eq__, __ne__, __neg__ = _method("eq"), _method("ne"), _method("neg")
    __lt__, __le__, __gt__, __ge__ = _method("lt"), _method("le"), _method("gt"), _method("ge")
    __and__ = __rand__ = _specializing(operator.and_)
    __or__ = __ror__ = _specializing(operator.or_)
    __xor__ = __rxor__ = _specializing(operator.xor)
    __lshift__, __rlshift__ = _specializing(operator.lshift), _specializing(operator.lshift, reflected=True)
    __rshift__, __rrshift__ = _specializing(operator.rshift), _specializing(operator.rshift, reflected=True)
    __invert__, __hash__ = _specializing(operator.invert), _specializing(hash)
    __int__, __float__ = _specializing(int), _specializing(float)
    __repr__, __str__, __format__ = _specializing(repr), _specializing(str), _specializing(format)


class SymbolicInt(Symbolic, torch.SymInt):  # type: ignore[override]
    __index__ = _specializing(operator.index)


class SymbolicFloat(Symbolic, torch.SymFloat):  # type: ignore[override]
    is_integer = _specializing(float.is_integer)


SYMBOLIC = frozenset([SymbolicInt, SymbolicFloat])
WRAPPED = frozenset([torch.SymInt, torch.SymFloat])  # C++ wraps our numbers in these when it hands them back
_OPERANDS = SYMBOLIC | {int, float, bool}


def is_symbolic(value: object) -> bool:
    return type(value) in SYMBOLIC


def python_type(value: Any) -> type:
    """`type(value)`, as the user's code expects it."""
    return type(value.hint) if type(value) in SYMBOLIC else type(value)


def specialize_number(value: Any) -> Any:
    return value.specialize() if type(value) in SYMBOLIC else value


def from_size(symbols: Symbols, dim: Dim) -> Any:
    dim = symbols.current(dim)
    return SymbolicInt(symbols, dim, symbols.hint(dim)) if isinstance(dim, Size) else dim


def as_argument(number: Any) -> Argument:
    if type(number) not in SYMBOLIC:
        return number
    return number.symbols.current(number.argument) if isinstance(number.argument, Size) else number.argument


def calculate(name: str, function: Callable[..., Any], *operands: Any) -> Any:
    """Apply a function to numbers, of which at least one is symbolic. `name` is its op in the `scalar` namespace."""
    symbols = next(operand.symbols for operand in operands if type(operand) in SYMBOLIC)
    builder = symbols.builder
    hints = [operand.hint if type(operand) in SYMBOLIC else operand for operand in operands]
    if not builder.is_open:
        return function(*hints)
    try:
        hint = function(*hints)
    except (ArithmeticError, ValueError):
        for operand in operands:
            specialize_number(operand)
        raise
    args = tuple(map(as_argument, operands))
    if not any(type(arg) in (Size, Value) for arg in args):
        return hint
    integral = all(type(value) in (int, bool) for value in hints)
    if integral and name in _RELATIONS:
        return symbols.decide(_RELATIONS[name](args[0] - args[1]))
    if integral and name in ("floordiv", "mod", "truediv"):
        bool(operands[1])  # later calls must not divide by zero
    if integral and name in _POLYNOMIAL:
        return from_size(symbols, _abbreviated(symbols, function(*args)))
    if integral and name == "pow" and type(hint) is int:
        power = specialize_number(operands[1])
        return math.prod([operands[0]] * power) if power <= _LARGEST_POWER else specialize_number(operands[0]) ** power
    if integral and name == "pow":
        bool(operands[1] < 0)  # otherwise the power is an int
    if type(hint) is bool:
        builder.check(builder.compute(name, args, bool), hint, f"a comparison of numbers is {hint}")
        return hint
    if type(hint) is int:
        size = symbols.for_result(builder.fresh_symbol("n"), hint)
        builder.compute(name, args, int, size)
        return SymbolicInt(symbols, size, hint)
    if type(hint) is not float:
        return function(*map(specialize_number, operands))
    result = SymbolicFloat(symbols, builder.compute(name, args, float), hint)
    if integral and name == "truediv":
        result.ratio = operands[0], operands[1]
    return result


def _abbreviated(symbols: Symbols, dim: Dim) -> Dim:
    """The size, or if it is unwieldy a new symbol that a node defines as it."""
    if not is_unwieldy(dim):
        return dim
    size = symbols.for_result(symbols.builder.fresh_symbol("n"), symbols.hint(dim))
    symbols.defined.add(size.text)
    symbols.builder.compute("int", (dim,), int, size)
    return size


def map_numbers(value: Any, function: Callable[[Symbolic], Any]) -> Any:
    """Replace the symbolic numbers in plain containers, copying only those that hold one."""
    kind = type(value)
    if kind in SYMBOLIC:
        return function(value)
    if kind in WRAPPED and type(value.node) is NumberNode:
        return map_numbers(value.node.number, function)
    if kind is dict:
        items = list(value.values())
    elif kind is slice:
        items = [value.start, value.stop, value.step]
    elif kind is tuple or kind is list or kind is torch.Size:
        items = value
    else:
        return value
    mapped = [map_numbers(item, function) for item in items]
    if all(map(operator.is_, mapped, items)):
        return value
    if kind is dict:
        return dict(zip(value, mapped, strict=True))
    return slice(*mapped) if kind is slice else kind(mapped)


def can_be_symbolic(value: object) -> bool:
    """Whether it is a float, or an int that is small enough for a kernel's arithmetic."""
    return type(value) is float or (type(value) is int and abs(value) < 2**62)


def symbolic_in(value: Any) -> list[Symbolic]:
    """The symbolic numbers in plain containers."""
    found: list[Symbolic] = []

    def note(number: Symbolic) -> Symbolic:
        found.append(number)
        return number

    map_numbers(value, note)
    return found


def concrete(value: Any) -> Any:
    """The value with each symbolic number replaced by what it is in this call. Nothing is specialized."""
    return map_numbers(value, operator.attrgetter("hint"))
