"""Rules for the native functions that compute only from their arguments, such as those of `math`, `re` and NumPy."""

import builtins
import collections
import contextlib
import json
import math
import operator
import os
import re
import sys
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch

from sferic.frontends.bytecode import kinds, lookups, settings
from sferic.frontends.bytecode.calls import DECLINE, RULES, family, members, rule
from sferic.frontends.bytecode.containers import raw_items
from sferic.frontends.bytecode.deferred import DeferredScalar, current_value, visible_type
from sferic.frontends.bytecode.interpreter import Interpreter
from sferic.frontends.bytecode.kinds import Kind, kind_of
from sferic.frontends.bytecode.protocols import attributes, operators
from sferic.frontends.bytecode.rules.torch_bindings import call_torch, has_graph_value, run_directly
from sferic.frontends.bytecode.rules.torch_tensors import convert_number
from sferic.frontends.guards.paths import MISSING, Item
from sferic.frontends.recording import is_symbolic
from sferic.ir.errors import ignoring
from sferic.ir.values import Value

_MODULES = ("math", "cmath", "unicodedata", "_struct", "binascii", "_string", "_codecs")
_IMPURE_METHODS = ("now", "today", "utcnow", "cwd", "home")
_NOT_FUNCTIONS = ("__call__", "__getattribute__", "__setattr__", "__delattr__", "__init__")
_CALLING_BACK = ("dumps", "loads")
_CONVERSIONS = {int: "__int__", float: "__float__", round: "__round__", operator.index: "__index__"}
_CONTAINERS = (list, tuple, dict, set, frozenset, collections.OrderedDict, collections.deque)
_NUMPY_FUNCTIONS = """
    all allclose amax amin any append arange argmax argmin argsort around array array_equal asarray ascontiguousarray
    clip concatenate cumprod cumsum diff dot einsum empty expand_dims eye flip full full_like interp isclose isscalar
    linspace logspace max mean meshgrid min ndim nonzero ones ones_like outer pad prod repeat reshape roll round shape
    sort squeeze stack std sum tile transpose tril triu unique var where zeros zeros_like finfo iinfo
"""
_NUMPY_NAMES = frozenset(_NUMPY_FUNCTIONS.split())
_ARRAY_READERS = ("__getitem__", "__len__", "item", "sum", "mean", "min", "max")
_WRITING_FILES = ("tofile", "dump")


def is_readable(vm: Interpreter, value: Any, depth: int = 0) -> bool:
    """Whether native code may read all of the value. Asking guards its contents, and specializes its numbers."""
    cls = type(value)
    if cls in kinds.ATOMS or vm.outside.is_constant(value):
        return True
    if visible_type(value) is not cls:
        vm.outside.specialize(value)
        return True
    if depth < 32 and (cls in _CONTAINERS or (kind_of(cls) is Kind.TUPLE and cls is not slice)):
        view = vm.containers.read_all(value)
        inside = (*raw_items(view), *dict.values(view)) if isinstance(view, dict) else raw_items(view)
        return all(is_readable(vm, item, depth + 1) for item in inside)
    if cls is slice:
        return is_readable(vm, (value.start, value.stop, value.step), depth + 1)
    if kinds.is_array(value) and id(kinds.array_root(value)) in vm.outside.shared_arrays:
        return False
    is_own_memory = cls in (re.Match, bytearray) or kinds.is_array(value) or kind_of(cls) is Kind.IDENTITY
    return is_own_memory and id(value) not in vm.outside.paths


def call_pure(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The rule for a function that computes only from its arguments: it is called once, and gives a constant."""
    values = (*args, *kwargs.values())
    if not is_readable(vm, values) or (
        getattr(function, "__name__", "") in _CALLING_BACK and any(map(callable, values))
    ):
        return DECLINE
    return settings.compute(vm, function, *current_value(args, copy=True), **current_value(kwargs, copy=True))


rule(
    *members(builtins, "bin oct hex chr ord complex bytes bytearray"),
    *members(re, "compile escape match search fullmatch split findall finditer"),
    *members(sys, "intern getsizeof"),
    *members(json, "dumps loads"),
    os.fspath,
    slice.indices,
    collections.namedtuple,
    operator.itemgetter,
    operator.attrgetter,
)(call_pure)


@rule(*_CONVERSIONS)
def _convert(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args and type(args[0]) is DeferredScalar and function is not round:
        args = (args[0].number, *args[1:])
    if args and is_symbolic(args[0]) and function is operator.index and visible_type(args[0]) is int:
        return args[0]
    may_have_method = args and kind_of(visible_type(args[0])) in (Kind.OBJECT, Kind.IDENTITY)
    if may_have_method and not (
        type(args[0]) in kinds.TENSORS and operators.is_unpatched(vm, args[0], _CONVERSIONS[function])
    ):
        method = attributes.lookup(vm, type(args[0]), _CONVERSIONS[function])
        if type(method) is FunctionType:
            result = vm.call(method, args, kwargs)
            if function is not round and not issubclass(visible_type(result), float if function is float else int):
                raise TypeError(f"{method.__name__} returned a value of type {attributes.type_name(result)}")
            return result
        is_object = kind_of(type(args[0])) is Kind.OBJECT
        if is_object and method is MISSING and attributes.lookup(vm, type(args[0]), "__index__") is MISSING:
            return function(*args, **kwargs)  # raises
    if not has_graph_value(args):
        return call_pure(vm, function, *args, **kwargs)
    for arg in args:
        operators.require_unpatched(vm, arg, "__float__", "__int__", "__index__")
    return call_torch(vm, run_directly if function is round else convert_number, function, *args, **kwargs)


def _call_operator(vm: Interpreter, method: Any, owner: Any, other: Any, /, *rest: Any) -> Any:
    """A builtin value's operator rejects an operand of a foreign type without looking inside it."""
    is_foreign = kind_of(visible_type(other)) in (Kind.OBJECT, Kind.TUPLE)
    if is_foreign and method.__objclass__.__module__ != "numpy" and method is not bytes.__mod__:
        is_repetition = "mul" in method.__name__ and isinstance(owner, str | bytes)
        return method(vm.outside.specialize(owner), operators.as_index(vm, other) if is_repetition else other, *rest)
    return call_pure(vm, method, owner, other, *rest)


def _is_value_class(cls: type) -> bool:
    return cls in (re.Match, bytearray) or kind_of(cls) in (Kind.VALUE, Kind.IDENTITY)


@family
def _pure(function: Any) -> Any:
    cls = type(function)
    if cls is FunctionType:
        is_typing = function.__module__ in ("typing", "typing_extensions") and "." in function.__qualname__
        return call_pure if is_typing else None
    if cls in kinds.C_METHODS:
        owner, name = function.__objclass__, function.__name__
        if owner is type and name not in ("__or__", "__ror__", "__repr__"):
            return None
        if not _is_value_class(owner) or name in (*_IMPURE_METHODS, *_NOT_FUNCTIONS) or id(function) in RULES:
            return None
        bare = name.strip("_")
        is_operator = bare in operators.COMPARISONS or bare.removeprefix("r") in operators.BINARY or bare == "rshift"
        return _call_operator if is_operator and name != bare else call_pure
    if cls is BuiltinFunctionType and function.__name__ not in _IMPURE_METHODS:
        owner = function.__self__
        if function.__module__ in _MODULES or (isinstance(owner, type) and kind_of(owner) is Kind.VALUE):
            return call_pure
    is_value_class = (
        isinstance(function, type) and kinds.is_immutable_class(function) and kind_of(function) is Kind.VALUE
    )
    is_builtin = any(function is builtin for builtin in (pow, divmod, str))
    return call_pure if is_value_class or is_builtin else None


@rule(*members((str, bytes, range), "__getitem__"))
def _get_item(vm: Interpreter, method: Any, sequence: Any, index: Any, /) -> Any:
    return method(vm.outside.specialize(sequence), operators.as_index(vm, index))


@rule(math.fsum)
def _sum_exactly(vm: Interpreter, function: Any, iterable: Any, /) -> Any:
    return function([vm.outside.specialize(vm.call(float, (item,))) for item in vm.items(iterable)])


@rule(*members((re, re.Pattern), "sub subn"))
def _substitute(
    vm: Interpreter, function: Any, pattern: Any, /, repl: Any, string: Any, *args: Any, **kwargs: Any
) -> Any:
    if not callable(repl):
        return call_pure(vm, function, pattern, repl, string, *args, **kwargs)
    if not is_readable(vm, (pattern, string, *args, *kwargs.values())):
        return DECLINE
    return function(pattern, lambda match: vm.outside.specialize(vm.call(repl, (match,))), string, *args, **kwargs)


# NumPy. An array that the call computes from constants is a constant; an outside array is never taken for one.


def _call_array_method(vm: Interpreter, method: Any, array: Any, /, *args: Any, **kwargs: Any) -> Any:
    if id(array) not in vm.outside.paths:
        return call_pure(vm, method, array, *args, **kwargs)
    if vm.recorder.input_writes and (vm.segment or getattr(array, "base", None) is not None):
        return DECLINE  # it may share a written tensor's memory, and the guards would read it before the write
    # The guards read one number again. More would have to be copied or compared on each call.
    is_plain_item = method.__name__ == "__getitem__" and kinds.is_array(array) and current_value(args) is not args
    if is_plain_item and (index := lookups.path_to(vm, *args)):
        with contextlib.suppress(IndexError):
            if vm.outside.is_constant(item := array[current_value(*args)]):
                return lookups.read_found(vm, Item(vm.outside.paths[id(array)], index), item)
    args = vm.outside.specialize(args)
    if method.__name__ in _ARRAY_READERS and kinds.is_array(array) and not kwargs and vm.outside.is_constant(args):
        with ignoring(Exception):
            if vm.outside.is_constant(method(array, *args)):
                return vm.outside.guarded_call(method, array, *args, may_vary=True)
    return DECLINE


@family
def _numpy(function: Any) -> Any:
    numpy = sys.modules.get("numpy")
    if numpy is None:
        return None
    if type(function) in kinds.C_METHODS:
        is_arrays = function.__objclass__ in (numpy.ndarray, numpy.generic) and function.__name__ not in _WRITING_FILES
        return _call_array_method if is_arrays and not function.__name__.endswith(("attr__", "attribute__")) else None
    if type(function) is numpy.ufunc:
        return call_pure
    is_numpys = kind_of(type(function)) is Kind.IDENTITY or type(function) in (FunctionType, BuiltinFunctionType)
    name = getattr(function, "__name__", None) if is_numpys else None
    return call_pure if name in _NUMPY_NAMES and vars(numpy).get(name) is function else None


@rule(torch.from_numpy, torch.FloatTensor, torch.LongTensor)
def tensor_from_array(vm: Interpreter, function: Any, array: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The tensor is a literal of the graph. It may share the array's memory, so the array may not be used again."""
    is_plain = kinds.is_array(array) and not kwargs.get("requires_grad")
    if not is_plain or not is_readable(vm, (array, *args, *kwargs.values())):
        return DECLINE
    with vm.recorder.paused():
        tensor = function(array, *args, **kwargs)
    if not tensor.is_contiguous():
        return DECLINE
    if function is not torch.tensor:
        vm.outside.shared_arrays[id(kinds.array_root(array))] = array
    literal = torch.tensor(array.ravel().tolist(), dtype=tensor.dtype, device=tensor.device).view(tensor.shape)
    if isinstance(value := vm.recorder.value(literal.clone()), Value):
        vm.recorder.bind(tensor, value)
    return tensor
