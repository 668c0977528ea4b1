"""The native functions that are known to compute only from their arguments."""

from __future__ import annotations

import builtins
import collections
import contextlib
import inspect
import json
import operator
import os
import re
import string
import sys
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from sferic.frontends.bytecode import calls
from sferic.frontends.bytecode.deferred import Text, current, visible_type
from sferic.frontends.bytecode.intercepts import DECLINE, family, intercept, members
from sferic.frontends.bytecode.kinds import ATOMS, C_METHODS, TENSORS, Kind, is_static, kind_of
from sferic.frontends.bytecode.protocols import attributes, items, operators, text
from sferic.frontends.bytecode.sharing import listed
from sferic.frontends.bytecode.tensors import is_symbolic
from sferic.ir.boundary import MISSING, Constant

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter

_MODULES = ("math", "cmath", "unicodedata", "_struct", "binascii", "_string", "_codecs")
_IMPURE_METHODS = ("now", "today", "utcnow", "cwd", "home", "tofile", "dump")
_CONVERSIONS = {int: "__int__", float: "__float__", round: "__round__", operator.index: "__index__"}
_NUMPY_FUNCTIONS = """
    all allclose amax amin any append arange argmax argmin argsort around array array_equal asarray ascontiguousarray
    clip concatenate cumprod cumsum diff dot einsum empty expand_dims eye flip full full_like interp isclose isscalar
    linspace logspace max mean meshgrid min ndim nonzero ones ones_like outer pad prod repeat reshape roll round shape
    sort squeeze stack std sum tile transpose tril triu unique var where zeros zeros_like finfo iinfo
"""
_CONTAINERS = (list, tuple, dict, set, frozenset, collections.OrderedDict, collections.deque)


def _is_array(value: Any) -> bool:
    return type(value).__module__ == "numpy" and type(value).__name__ == "ndarray" and value.dtype.kind != "O"


def is_plain(vm: Interpreter, value: Any, depth: int = 0) -> bool:
    """Whether native code may read all of the value, which is guarded and pinned for that."""
    cls = type(value)
    if cls in ATOMS or vm.outside.is_constant(value):
        return True
    if visible_type(value) is not cls:
        vm.outside.fix(value)
        return True
    if depth < 32 and (cls in _CONTAINERS or (kind_of(cls) is Kind.TUPLE and cls is not slice)):
        view = vm.containers.whole(value)
        inside = (*listed(view), *dict.values(view)) if isinstance(view, dict) else listed(view)
        return all(is_plain(vm, item, depth + 1) for item in inside)
    if cls is slice:
        return is_plain(vm, (value.start, value.stop, value.step), depth + 1)
    is_own_memory = cls in (re.Match, bytearray) or _is_array(value) or kind_of(cls) is Kind.FIXED
    return is_own_memory and id(value) not in vm.outside.sources


def call_pure(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    has_numbers = any(type(arg) in TENSORS or is_symbolic(arg) for arg in args)
    if has_numbers and (handler := vm.recorder.handler(function, args)):
        return calls.call_torch(vm, handler, args, kwargs)
    if args and _is_array(args[0]) and id(args[0]) in vm.outside.sources and not kwargs:
        return _read_array(vm, function, *vm.outside.fix(args))
    if not is_plain(vm, (*args, *kwargs.values())):
        return DECLINE
    return function(*current(args, copy=True), **current(kwargs, copy=True))


def _read_array(vm: Interpreter, function: Any, array: Any, *args: Any) -> Any:
    """One number of an outside array is read again by the guards. More would have to be copied or compared."""
    is_reader = function.__name__ in ("__getitem__", "__len__", "item", "sum", "mean", "min", "max")
    if is_reader and vm.outside.is_constant(args):
        with contextlib.suppress(Exception):
            if vm.outside.is_constant(function(array, *args)):
                return vm.outside.ask(function, array, *args, may_vary=True)
    return DECLINE


intercept(
    *members(builtins, "bin oct hex chr ord complex bytes bytearray"),
    *members(re, "compile escape match search fullmatch split findall sub subn"),
    *members(sys, "intern getsizeof"),
    *members(json, "dumps loads"),
    os.fspath,
    collections.namedtuple,
    operator.itemgetter,
    operator.attrgetter,
    told=True,
)(call_pure)


@intercept(*_CONVERSIONS, told=True)
def _convert(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args and is_symbolic(args[0]) and function is operator.index and visible_type(args[0]) is int:
        return args[0]
    if args and kind_of(visible_type(args[0])) is Kind.OBJECT and type(args[0]) not in TENSORS:
        method = attributes.lookup(vm, type(args[0]), _CONVERSIONS[function])
        if type(method) is FunctionType:
            return vm.call(method, args, kwargs)
        if method is MISSING and attributes.lookup(vm, type(args[0]), "__index__") is MISSING:
            return function(*args, **kwargs)  # raises
    return call_pure(vm, function, *args, **kwargs)


def _call_operator(vm: Interpreter, method: Any, owner: Any, other: Any, /, *rest: Any) -> Any:
    """A builtin value's operator rejects an operand of a foreign type without looking inside it."""
    if kind_of(visible_type(other)) is Kind.OBJECT and method.__objclass__.__module__ != "numpy":
        is_repetition = "mul" in method.__name__ and isinstance(owner, str | bytes)
        return method(vm.outside.fix(owner), operators.as_index(vm, other) if is_repetition else other, *rest)
    return call_pure(vm, method, owner, other, *rest)


def _is_numpy_function(function: Any) -> bool:
    numpy = sys.modules.get("numpy")
    name = getattr(function, "__name__", None)
    if numpy is None or type(name) is not str:
        return False
    return type(function) is numpy.ufunc or (name in _NUMPY_FUNCTIONS.split() and vars(numpy).get(name) is function)


def _is_value_class(cls: type) -> bool:
    is_array = cls.__module__ == "numpy" and cls.__name__ in ("ndarray", "generic", "ufunc")
    return is_array or cls in (re.Match, bytearray) or kind_of(cls) in (Kind.VALUE, Kind.FIXED)


@family
def _pure(function: Any) -> Any:
    cls = type(function)
    if cls is FunctionType:
        return _better_run_natively(function)
    if cls in C_METHODS:
        owner, name = function.__objclass__, function.__name__
        if owner is type and name not in ("__or__", "__ror__", "__repr__"):
            return None
        if not _is_value_class(owner) or name in (*_IMPURE_METHODS, "__call__"):
            return None
        bare = name.strip("_")
        is_operator = bare in operators.COMPARISONS or bare.removeprefix("r") in operators.BINARY or bare == "rshift"
        return _call_operator if is_operator and name != bare else call_pure
    if cls is BuiltinFunctionType and function.__name__ not in _IMPURE_METHODS:
        owner = function.__self__
        if function.__module__ in _MODULES or (isinstance(owner, type) and kind_of(owner) is Kind.VALUE):
            return call_pure
    is_value_class = isinstance(function, type) and is_static(function) and kind_of(function) is Kind.VALUE
    is_builtin = any(function is builtin for builtin in (pow, divmod, str))
    return call_pure if is_value_class or is_builtin or _is_numpy_function(function) else None


def _better_run_natively(function: Any) -> Any:
    module = function.__module__
    if module in ("typing", "typing_extensions") and "." in function.__qualname__:
        return call_pure
    return call_pure if type(module) is str and module.startswith("numpy") and _is_numpy_function(function) else None


@intercept(*members((str, bytes, range), "__getitem__"), told=True)
def _get_item(vm: Interpreter, method: Any, sequence: Any, index: Any, /) -> Any:
    return method(vm.outside.fix(sequence), operators.as_index(vm, index))


# Text is put together without pinning what is in it.


@intercept(str.__add__)
def _concatenate(vm: Interpreter, left: Any, right: Any, /) -> Any:
    return text.compose(vm, operator.add, left, right) if Text in (type(left), type(right)) else DECLINE


@intercept(str.join)
def _join(vm: Interpreter, separator: Any, pieces: Any, /) -> Any:
    pieces = tuple(vm.items(pieces))
    if all(isinstance(piece, str) for piece in pieces):
        return text.compose(vm, str.join, separator, pieces)
    return separator.join(pieces)  # raises


@intercept(str.__mod__)
def _interpolate(vm: Interpreter, template: Any, values: Any, /) -> Any:
    return text.compose(vm, operator.mod, template, tuple(values) if isinstance(values, tuple) else values)


class _Formatter(string.Formatter):
    """`str.format`, with each look-up and conversion made by the interpreter."""

    def __init__(self, vm: Interpreter) -> None:
        self.vm = vm

    def fill(self, template: str, args: tuple[Any, ...], kwargs: Any, automatic: Any) -> Any:
        pieces: list[Any] = []
        for literal, field, spec, conversion in self.parse(template):
            pieces.append(literal)
            if field is not None:
                value = self.find(field, args, kwargs, automatic)
                if conversion:
                    value = text.render(self.vm, {"s": str, "r": repr, "a": ascii}[conversion], value)
                pieces.append(text.render(self.vm, format, value, self.fill(spec or "", args, kwargs, automatic)))
        return text.compose(self.vm, str.join, "", tuple(pieces))

    def find(self, field: str, args: tuple[Any, ...], kwargs: Any, automatic: Any) -> Any:
        first, path = vars(string)["_string"].formatter_field_name_split(field)
        first = next(automatic) if first == "" else first
        if type(first) is int and first >= len(args):
            raise IndexError(f"Replacement index {first} out of range for positional args tuple")
        value = args[first] if type(first) is int else items.get(self.vm, kwargs, first)
        for is_attribute, step in path:
            value = self.vm.getattr(value, step) if is_attribute else items.get(self.vm, value, step)
        return value


@intercept(str.format)
def _format(vm: Interpreter, template: Any, /, *args: Any, **kwargs: Any) -> Any:
    if vm.outside.is_constant((template, *args, *kwargs.values())):
        return template.format(*args, **kwargs)
    return _Formatter(vm).fill(vm.outside.fix(template), args, kwargs, iter(range(sys.maxsize)))


@intercept(*members((list, tuple, dict), "__repr__"), told=True)
def _show_container(vm: Interpreter, method: Any, container: Any, /) -> Any:
    view = vm.containers.whole(container)
    return text.render(
        vm, repr, dict(dict.items(view)) if isinstance(view, dict) else method.__objclass__(listed(view))
    )


intercept(*members((set, frozenset, collections.OrderedDict, collections.deque), "__repr__"), told=True)(call_pure)


@intercept(inspect.signature)
def _signature(vm: Interpreter, /, obj: Any) -> Any:
    """Interpreting this would take thousands of instructions, and leave hundreds of guards."""
    is_method = type(obj) is MethodType
    function = vm.outside.attribute(obj, "__func__") if is_method else obj
    chain = [function]
    while type(chain[-1]) is FunctionType and (inner := vm.getattr(chain[-1], "__wrapped__", None)) is not None:
        chain.append(inner)
    if any(type(link) is not FunctionType or vm.getattr(link, "__signature__", None) for link in chain):
        return DECLINE
    parts = [attributes.builtin_field(vm, chain[-1], name) for name in ("__code__", "__defaults__", "__kwdefaults__")]
    if not is_plain(vm, parts[1:]):
        return DECLINE
    signature = inspect.signature(obj)
    vm.outside.register(Constant(signature, "a signature"), signature)
    return signature
