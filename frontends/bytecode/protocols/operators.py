"""Arithmetic, comparisons and truth, with Python's rules for whose method is asked first."""

from __future__ import annotations

import operator
from collections import deque
from types import BuiltinFunctionType
from typing import TYPE_CHECKING, Any

import torch

from sferic.frontends.bytecode import settings
from sferic.frontends.bytecode.deferred import DeferredScalar, visible_type
from sferic.frontends.bytecode.kinds import C_METHODS, TENSORS, Kind, kind_of
from sferic.frontends.bytecode.protocols import scalars
from sferic.frontends.bytecode.protocols.attributes import call_method, call_special, is_user_code, lookup, type_name
from sferic.frontends.guards.paths import MISSING
from sferic.frontends.recording import is_symbolic

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter

BINARY = {
    "add": "+", "and": "&", "floordiv": "//", "lshift": "<<", "matmul": "@", "mul": "*", "mod": "%", "or": "|",
    "pow": "**", "rshift": ">>", "sub": "-", "truediv": "/", "xor": "^",
}  # fmt: skip
COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "gt": ">", "ge": ">="}
UNARY = {"pos": "unary +", "neg": "unary -", "invert": "unary ~", "abs": "abs()"}

_MIRRORED = {"lt": "gt", "le": "ge", "eq": "eq", "ne": "ne", "gt": "lt", "ge": "le"}
_NUMBERS = TENSORS | {int, float, bool, complex, type(None)}
_COMPARABLE = _NUMBERS | {str, bytes, type, torch.dtype, torch.device}
_SEQUENCES = (list, tuple, str, bytes, deque)
# What the operators that torch writes in Python call in their turn, of `Tensor` and of `torch`.
_RELIED_ON = {
    "__rtruediv__": ("reciprocal __mul__", ""),
    "__contains__": ("__eq__ any item", ""),
    "__iter__": ("unbind", ""),
    "__rpow__": ("", "pow"),
    "__floordiv__": ("", "floor_divide"),
    "__rfloordiv__": ("", "floor_divide"),
    "__rmod__": ("", "remainder"),
}


def is_unpatched(vm: Interpreter, value: Any, *names: str) -> bool:
    """False if the value is a tensor and the user has replaced one of these methods. The answer is guarded."""
    cls = type(value)
    for name in names if cls in TENSORS and vm.recording else ():
        method = lookup(vm, cls, name)
        vm.outside.guard_identity(method)
        if is_user_code(method):
            return False
        if name in _RELIED_ON and type(method) not in C_METHODS:
            methods, functions = map(str.split, _RELIED_ON[name])
            require_unpatched(vm, value, *methods)
            if any(type(vm.getattr(torch, function)) is not BuiltinFunctionType for function in functions):
                vm.refuse(f"`Tensor.{name}` calls a function of torch's that has been replaced")
    return True


def require_unpatched(vm: Interpreter, value: Any, *names: str) -> None:
    """Refuse if native code is about to call a method of `Tensor` that the user has replaced."""
    if not is_unpatched(vm, value, *names):
        vm.refuse(f"native code calls a method of `Tensor` that has been replaced ({' or '.join(names)})")


def _is_number(value: Any) -> bool:
    """Whether the value's operators are safe to run natively: the recorder sees all that they do."""
    cls = type(value)
    return cls in _NUMBERS or is_symbolic(value) or (kind_of(cls) is Kind.VALUE and cls.__module__ == "numpy")


def _are_native(left: Any, right: Any) -> bool:
    return (_is_number(left) and _is_number(right)) or kind_of(type(left)) is kind_of(type(right)) is Kind.VALUE


def _operate(vm: Interpreter, name: str, *operands: Any) -> Any:
    function = getattr(operator, f"__{name}__")
    is_simple = all(type(value) in _COMPARABLE for value in operands)
    if is_simple or any(type(value) in TENSORS or is_symbolic(value) for value in operands):
        return function(*operands)
    return settings.compute(vm, function, *operands)


def _try_in_turn(vm: Interpreter, attempts: list[tuple[Any, Any, Any]]) -> Any:
    for method, owner, other in attempts:
        if method is MISSING:
            continue
        if is_symbolic(owner):
            owner = vm.outside.specialize(owner) if kind_of(type(other)) is Kind.VALUE else MISSING
        if owner is not MISSING and (result := call_method(vm, method, owner, other)) is not NotImplemented:
            return result
    return MISSING


def binary(vm: Interpreter, name: str, left: Any, right: Any) -> Any:
    """`name` is as in the `operator` module: "add", or "iadd" for `+=`."""
    if not vm.recording:
        return getattr(operator, f"__{name}__")(left, right)
    plain = name if name in BINARY else name[1:]
    if scalars.are_involved(left, right):
        if (result := scalars.operate(plain, left, right)) is not MISSING:
            return result
        left, right = scalars.native_operands(vm, left, right)
    is_native = _are_native(left, right) and is_unpatched(vm, left, f"__{name}__", f"__{plain}__")
    if is_native and (type(left) is type(right) or is_unpatched(vm, right, f"__r{plain}__")):
        return _operate(vm, name, left, right)
    first, second = visible_type(left), visible_type(right)
    forward = lookup(vm, first, f"__{plain}__")
    reflected = MISSING if first is second else lookup(vm, second, f"__r{plain}__")
    attempts = [(forward, left, right), (reflected, right, left)]
    if name != plain:
        attempts.insert(0, (lookup(vm, first, f"__{name}__"), left, right))
    is_overridden = first in second.__mro__ and reflected is not lookup(vm, first, f"__r{plain}__")
    # Joining and repeating sequences is Python's last resort.
    is_last_resort = plain in ("add", "mul") and issubclass(first, _SEQUENCES) and type(forward) in C_METHODS
    if is_last_resort and not issubclass(second, (*_SEQUENCES, int, torch.Tensor)):
        attempts.insert(0, attempts.pop())
    elif is_overridden:
        attempts[-2:] = attempts[:-3:-1]
    result = _try_in_turn(vm, attempts)
    if result is MISSING:
        symbol = "** or pow()" if name == "pow" else BINARY[plain] + "=" * (name != plain)
        raise TypeError(f"unsupported operand type(s) for {symbol}: {type_name(left)!r} and {type_name(right)!r}")
    return result


def compare(vm: Interpreter, name: str, left: Any, right: Any) -> Any:
    if not vm.recording:
        return getattr(operator, name)(left, right)
    if scalars.are_involved(left, right):
        if (result := scalars.operate(name, left, right)) is not MISSING:
            return result
        left, right = scalars.native_operands(vm, left, right)
    is_plain = (type(left) in _COMPARABLE and type(right) in _COMPARABLE) or _are_native(left, right)
    if is_plain and is_unpatched(vm, left, f"__{name}__") and is_unpatched(vm, right, f"__{_MIRRORED[name]}__"):
        return _operate(vm, name, left, right)
    first, second = visible_type(left), visible_type(right)
    attempts = [(lookup(vm, first, f"__{name}__"), left, right)]
    attempts.append((lookup(vm, second, f"__{_MIRRORED[name]}__"), right, left))
    result = _try_in_turn(vm, attempts[::-1] if first is not second and first in second.__mro__ else attempts)
    if result is not MISSING:
        return result
    if name in ("eq", "ne"):
        return identical(vm, left, right) == (name == "eq")
    names = f"{type_name(left)!r} and {type_name(right)!r}"
    raise TypeError(f"{COMPARISONS[name]!r} not supported between instances of {names}")


def equal(vm: Interpreter, left: Any, right: Any) -> bool:
    """Identity or equality, which is how containers compare their items."""
    return identical(vm, left, right) or truth(vm, compare(vm, "eq", left, right))


def identical(vm: Interpreter, left: Any, right: Any) -> bool:
    paths = vm.outside.paths
    if left is not right and type(left) is type(right) and id(left) in paths and id(right) in paths:
        vm.outside.note_identity(left)
        vm.outside.note_identity(right)
    return left is right


def unary(vm: Interpreter, name: str, value: Any) -> Any:
    if not vm.recording:
        return getattr(operator, name)(value)
    if type(value) is DeferredScalar and (result := scalars.operate(name, value)) is not MISSING:
        return result
    if _is_number(value) and is_unpatched(vm, value, f"__{name}__"):
        return _operate(vm, name, value)
    result = call_special(vm, value, f"__{name}__")
    if result is MISSING:
        raise TypeError(f"bad operand type for {UNARY[name]}: {type_name(value)!r}")
    return result


def truth(vm: Interpreter, value: Any) -> bool:
    cls = type(value)
    if not vm.recording or (cls in _COMPARABLE and is_unpatched(vm, value, "__bool__")) or is_symbolic(value):
        return bool(value)
    if cls is DeferredScalar:
        return bool(value.number)
    answer = call_special(vm, value, "__bool__")
    if answer is not MISSING:
        if type(answer) is not bool:
            raise TypeError(f"__bool__ should return bool, returned {type_name(answer)}")
        return answer
    length = lookup(vm, cls, "__len__")
    if type(length) in C_METHODS and length.__objclass__ in (list, dict, set, deque):
        return not vm.containers.is_empty(value)
    return length is MISSING or bool(call_method(vm, length, value))


def as_index(vm: Interpreter, value: Any) -> Any:
    """A position or a slice of a Python sequence, in plain ints. Anything else is left for the sequence to reject."""
    if type(value) is int or value is None:
        return value
    if type(value) is slice:
        return slice(as_index(vm, value.start), as_index(vm, value.stop), as_index(vm, value.step))
    if not is_symbolic(value) and not isinstance(value, int):
        if type(value) in TENSORS:
            value = vm.call(int, (value,)) if value.numel() == 1 and not value.is_floating_point() else value
        elif (index := call_special(vm, value, "__index__")) is not MISSING:
            value = index
    return vm.outside.specialize(value)
