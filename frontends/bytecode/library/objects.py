"""The methods that every object has, descriptors, and the wrappers of `functools`."""

from __future__ import annotations

import copyreg
import functools
import operator
import types
from collections import OrderedDict, defaultdict, deque
from typing import TYPE_CHECKING, Any

import torch

from sferic.frontends.bytecode import calls
from sferic.frontends.bytecode.deferred import slots_of
from sferic.frontends.bytecode.intercepts import DECLINE, family, intercept, members
from sferic.frontends.bytecode.kinds import C_METHODS, FIELDS, TUPLE_GETTER, is_static
from sferic.frontends.bytecode.protocols import attributes, items, operators, text
from sferic.frontends.bytecode.protocols.attributes import builtin_field, call_special, lookup
from sferic.frontends.bytecode.sharing import base_of
from sferic.frontends.guards.paths import MISSING

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter

_CACHED = type(functools.lru_cache(len))
_SETTER_MODULES = ("builtins", "types", "functools", "_thread")


def _get_attribute(vm: Interpreter, getter: Any, owner: Any, name: Any, /) -> Any:
    value = attributes.by_builtin(vm, getter, owner, vm.outside.fix(name))
    return getter(owner, name) if value is MISSING else value


def _bind_natively(vm: Interpreter, getter: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getter(*args, **kwargs)


@family
def _attribute_access(method: Any) -> Any:
    if type(method) is not types.WrapperDescriptorType:
        return None
    if method.__name__ == "__getattribute__":
        return _get_attribute
    if method.__name__ in ("__setattr__", "__delattr__") and method.__objclass__.__module__ in _SETTER_MODULES:
        return attributes.set_by_builtin
    return _bind_natively if method.__name__ == "__get__" and method.__objclass__.__name__ == "instancemethod" else None


intercept(object.__getattribute__, told=True)(_get_attribute)
intercept(object.__setattr__, told=True)(attributes.set_by_builtin)
intercept(
    *members((types.FunctionType, types.ClassMethodDescriptorType, *C_METHODS, TUPLE_GETTER, _CACHED), "__get__"),
    *members(object, "__init__ __lt__ __le__ __gt__ __ge__"),
    types.MethodType,
    told=True,
)(_bind_natively)


@intercept(object.__eq__)
def _equal(vm: Interpreter, left: Any, right: Any, /) -> Any:
    return operators.identical(vm, left, right) or NotImplemented


@intercept(object.__ne__)
def _not_equal(vm: Interpreter, left: Any, right: Any, /) -> Any:
    result = call_special(vm, left, "__eq__", right)
    return result if result is NotImplemented else not operators.truth(vm, result)


@intercept(*members(types.MethodType, "__eq__ __ne__"), told=True)
def _compare_methods(vm: Interpreter, method: Any, left: Any, right: Any, /) -> Any:
    if type(right) is not types.MethodType:
        return NotImplemented
    parts = [[vm.outside.attribute(side, name) for side in (left, right)] for name in ("__self__", "__func__")]
    return all(operators.identical(vm, *pair) for pair in parts) == (method.__name__ == "__eq__")


@intercept(object.__str__)
def _str(vm: Interpreter, value: Any, /) -> Any:
    return text.render(vm, repr, value)


@intercept(object.__format__)
def _format(vm: Interpreter, value: Any, spec: Any, /) -> Any:
    return object.__format__(value, spec) if spec else text.render(vm, str, value)


@intercept(object.__repr__, types.FunctionType.__repr__, told=True)
def _repr(vm: Interpreter, method: Any, value: Any, /) -> Any:
    return text.deferred(vm, method, (value,)) if id(value) in vm.outside.paths else method(value)


@intercept(object.__dir__, type.__dir__, types.ModuleType.__dir__)
def _dir(vm: Interpreter, owner: Any, /) -> Any:
    subject = owner if isinstance(owner, type | types.ModuleType) else type(owner)
    if not vm.outside.operand(subject):
        return DECLINE
    own = () if subject is owner else attributes.namespace(vm, owner)
    return [*{*vm.items(() if own is None else own), *vm.outside.ask(_names, subject)}]


def _names(owner: Any) -> tuple[str, ...]:
    return tuple(type.__dir__(owner) if isinstance(owner, type) else vars(owner))


# Copying.


@intercept(*members(object, "__getstate__"))
def _get_state(vm: Interpreter, owner: Any, /) -> Any:
    own = attributes.namespace(vm, owner)
    state = (own is not None and dict(items.pairs(vm, own) or ())) or None
    slots = {field.__name__: vm.outside.field(owner, field) for field in slots_of(type(owner))}
    slots = {name: value for name, value in slots.items() if value is not MISSING}
    return (state, slots) if slots else state


@intercept(object.__reduce_ex__)
def _reduce(vm: Interpreter, owner: Any, protocol: int, /) -> Any:
    cls = type(owner)
    if lookup(vm, cls, "__reduce__") is not object.__reduce__:
        return call_special(vm, owner, "__reduce__")
    base = next(base for base in cls.__mro__ if is_static(base))
    if protocol < 2 or base not in (object, list, dict, tuple) or lookup(vm, cls, "__getnewargs_ex__") is not MISSING:
        return DECLINE
    args = call_special(vm, owner, "__getnewargs__")
    return (
        vars(copyreg)["__newobj__"],
        (cls, *(() if args is MISSING else args)),
        call_special(vm, owner, "__getstate__"),
        iter(vm.items(owner)) if base is list else None,
        iter(vm.items(call_special(vm, owner, "items"))) if base is dict else None,
    )


@intercept(*members((OrderedDict, defaultdict, deque, set, frozenset, types.SimpleNamespace), "__reduce__"), told=True)
def _reduce_builtin(vm: Interpreter, method: Any, owner: Any, /) -> Any:
    cls, state = type(owner), call_special(vm, owner, "__getstate__")
    if isinstance(owner, types.SimpleNamespace):
        return cls, (), state
    if isinstance(owner, dict):
        args = (builtin_field(vm, owner, "default_factory"),) if isinstance(owner, defaultdict) else ()
        return cls, args, state, None, iter(vm.items(call_special(vm, owner, "items")))
    bound = (builtin_field(vm, owner, "maxlen"),) if base_of(owner) is deque else ()
    return cls, (vm.items(owner), *bound), state


@intercept(types.SimpleNamespace.__init__)
def _fill_namespace(vm: Interpreter, owner: Any, /, **values: Any) -> None:
    for name, value in values.items():
        vm.containers.put(attributes.namespace(vm, owner), name, value)


# Descriptors.


@intercept(property.__get__)
def _get_property(vm: Interpreter, descriptor: Any, owner: Any, cls: Any = None, /) -> Any:
    if owner is None:
        return descriptor
    getter = builtin_field(vm, descriptor, "fget")
    return descriptor.__get__(owner) if getter is None else calls.start(vm, getter, (owner,), {})


@intercept(property.__set__, property.__delete__, told=True)
def _set_property(vm: Interpreter, method: Any, descriptor: Any, /, *args: Any) -> None:
    setter = builtin_field(vm, descriptor, "fset" if method is property.__set__ else "fdel")
    method(descriptor, *args) if setter is None else vm.call(setter, args)


@intercept(*members(property, "getter setter deleter"), told=True)
def _extend_property(vm: Interpreter, method: Any, descriptor: Any, function: Any, /) -> Any:
    for name in ("fget", "fset", "fdel"):
        builtin_field(vm, descriptor, name)
    return method(descriptor, function)


@intercept(staticmethod.__get__)
def _get_static_method(vm: Interpreter, descriptor: Any, owner: Any, cls: Any = None, /) -> Any:
    return builtin_field(vm, descriptor, "__func__")


@intercept(staticmethod.__call__)
def _call_static_method(vm: Interpreter, descriptor: Any, /, *args: Any, **kwargs: Any) -> Any:
    return calls.start(vm, builtin_field(vm, descriptor, "__func__"), args, kwargs)


@intercept(classmethod.__get__)
def _get_class_method(vm: Interpreter, descriptor: Any, owner: Any, cls: Any = None, /) -> Any:
    function = builtin_field(vm, descriptor, "__func__")
    if not isinstance(function, types.FunctionType | _CACHED):
        return DECLINE
    return types.MethodType(function, type(owner) if cls is None else cls)


@intercept(*members(FIELDS, "__get__"))
def _get_field(vm: Interpreter, field: Any, owner: Any, cls: Any = None, /) -> Any:
    return attributes.bind(vm, field, MISSING if owner is None else owner, cls)


@intercept(*members(FIELDS, "__set__ __delete__"))
def _set_field(vm: Interpreter, field: Any, owner: Any, value: Any = MISSING, /) -> None:
    attributes.set_field(vm, owner, field, value)


# Wrappers.


@intercept(functools.partial.__new__)
def _make_partial(vm: Interpreter, cls: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(function, functools.partial):  # which is unpacked into the new one
        _unpack(vm, function)
    return functools.partial.__new__(cls, function, *args, **kwargs)


def _unpack(vm: Interpreter, partial: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    function, args, keywords = (builtin_field(vm, partial, name) for name in ("func", "args", "keywords"))
    return function, args, dict(items.pairs(vm, keywords) or ())


@intercept(functools.partial.__call__)
def _call_partial(vm: Interpreter, partial: Any, /, *args: Any, **kwargs: Any) -> Any:
    function, first, keywords = _unpack(vm, partial)
    if any(arg is getattr(functools, "Placeholder", MISSING) for arg in first):
        return DECLINE
    return calls.start(vm, function, (*first, *args), keywords | kwargs)


def _call_with_keywords(function: Any, names: tuple[str, ...], /, *values: Any) -> Any:
    split = len(values) - len(names)
    return function(*values[:split], **dict(zip(names, values[split:], strict=True)))


@intercept(_CACHED.__call__)
def _call_cached(vm: Interpreter, cached: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The guards ask the cache itself. Where a key is new on each call, the cache could never answer."""
    values = [vm.outside.fix(value) for value in (*args, *kwargs.values())]
    if id(cached) in vm.outside.paths and all(map(vm.outside.operand, values)):
        if not kwargs:
            return vm.outside.ask(operator.call, cached, *values)
        return vm.outside.ask(_call_with_keywords, cached, tuple(kwargs), *values)
    if any(isinstance(value, torch.Tensor) and not vm.outside.operand(value) for value in values):
        return calls.start(vm, vm.getattr(cached, "__wrapped__"), args, kwargs)
    return DECLINE
