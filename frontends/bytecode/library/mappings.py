"""Dicts, their relatives and their views."""

from __future__ import annotations

import collections
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from sferic.frontends.bytecode.intercepts import DECLINE, family, intercept, members
from sferic.frontends.bytecode.protocols import attributes, items, iteration, operators
from sferic.frontends.bytecode.protocols.items import as_key
from sferic.frontends.bytecode.sharing import behind
from sferic.frontends.guards.paths import MISSING

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter

_DICTS = (dict, OrderedDict, defaultdict)
VIEWS = tuple(type(getattr(cls(), name)()) for cls in _DICTS[:2] for name in ("keys", "values", "items"))


@intercept(dict.__getitem__)
def _get_item(vm: Interpreter, mapping: Any, key: Any, /) -> Any:
    key = as_key(vm, key)
    value = vm.containers.get(mapping, key)
    if value is MISSING and (value := attributes.call_special(vm, mapping, "__missing__", key)) is MISSING:
        raise KeyError(key)
    return value


@intercept(defaultdict.__missing__)
def _make_missing(vm: Interpreter, mapping: Any, key: Any, /) -> Any:
    factory = attributes.builtin_field(vm, mapping, "default_factory")
    if factory is None:
        raise KeyError(key)
    value = vm.call(factory)
    items.put(vm, mapping, key, value)
    return value


@intercept(dict.get)
def _get(vm: Interpreter, mapping: Any, key: Any, default: Any = None, /) -> Any:
    value = vm.containers.get(mapping, as_key(vm, key))
    return default if value is MISSING else value


@intercept(dict.__contains__)
def _contains(vm: Interpreter, mapping: Any, key: Any, /) -> bool:
    return vm.containers.has(mapping, as_key(vm, key))


@intercept(*members(_DICTS, "__setitem__ __delitem__"))
def _put(vm: Interpreter, mapping: Any, key: Any, value: Any = MISSING, /) -> None:
    vm.containers.put(mapping, as_key(vm, key), value)


def _store(vm: Interpreter, method: Any, mapping: Any, key: Any, value: Any) -> None:
    """Unlike those of `dict`, the methods of `OrderedDict` go through a subclass's `__setitem__`."""
    (items.put if method.__objclass__ is OrderedDict else _put)(vm, mapping, key, value)


@intercept(*members(_DICTS, "setdefault"), told=True)
def _set_default(vm: Interpreter, method: Any, mapping: Any, /, key: Any, default: Any = None) -> Any:
    value = _get(vm, mapping, key, MISSING)
    if value is MISSING:
        _store(vm, method, mapping, key, default)
    return default if value is MISSING else value


@intercept(*members(_DICTS, "pop"))
def _pop(vm: Interpreter, mapping: Any, /, key: Any, default: Any = MISSING) -> Any:
    value = _get(vm, mapping, key, MISSING)
    if value is not MISSING:
        _put(vm, mapping, key)
        return value
    if default is MISSING:
        raise KeyError(key)
    return default


def _entries(vm: Interpreter, given: Any) -> Iterator[tuple[Any, Any]]:
    pairs = items.pairs(vm, given)
    if pairs is not None:
        yield from pairs
        return
    for number, entry in enumerate(iteration.each(vm, given)):
        if not iteration.is_iterable(vm, entry):
            raise TypeError(f"cannot convert dictionary update sequence element #{number} to a sequence")
        pair = vm.items(entry)
        if len(pair) != 2:
            raise ValueError(f"dictionary update sequence element #{number} has length {len(pair)}; 2 is required")
        yield pair[0], pair[1]


@intercept(*members((dict, OrderedDict), "__init__ update __ior__"), told=True)
def _update(vm: Interpreter, method: Any, mapping: Any, given: Any = (), /, **named: Any) -> Any:
    for entries in (_entries(vm, given), named.items()):
        for key, value in entries:
            _store(vm, method, mapping, key, value)
    return mapping if method.__name__ == "__ior__" else None


@intercept(defaultdict.__init__)
def _initialise(vm: Interpreter, mapping: Any, factory: Any = None, /, *args: Any, **named: Any) -> None:
    vm.outside.set_field(mapping, vars(defaultdict)["default_factory"], factory)
    _update(vm, dict.update, mapping, *args, **named)


@family
def _from_keys(function: Any) -> Any:
    def rule(vm: Interpreter, function: Any, keys: Any, value: Any = None) -> Any:
        return function([as_key(vm, key) for key in vm.items(keys)], value)

    return rule if any(function == cls.fromkeys for cls in _DICTS if type(function) is type(cls.fromkeys)) else None


@intercept(*members(_DICTS, "keys values items __iter__ __reversed__"), told=True)
def _view(vm: Interpreter, method: Any, mapping: Any, /) -> Any:
    return method(vm.containers.whole(mapping, to_iterate=method.__name__ in ("values", "items")))


@intercept(*members(VIEWS, "__iter__ __reversed__ __len__"), told=True)
def _use_view(vm: Interpreter, method: Any, view: Any, /) -> Any:
    return DECLINE if id(view) in vm.outside.paths else method(view)


@intercept(*members(_DICTS, "copy __copy__"), told=True)
def _copy(vm: Interpreter, method: Any, mapping: Any, /) -> Any:
    cls = dict if method is dict.copy else type(mapping)
    factory = (attributes.builtin_field(vm, mapping, "default_factory"),) if issubclass(cls, defaultdict) else ()
    return vm.call(cls, (*factory, mapping))


@intercept(*members(_DICTS, "__or__ __ror__"), told=True)
def _merge(vm: Interpreter, method: Any, mapping: Any, other: Any, /) -> Any:
    if not isinstance(other, dict):
        return NotImplemented
    merged = _copy(vm, method.__objclass__.copy, mapping)
    if method.__name__ == "__ror__":
        merged.clear()
        _update(vm, dict.update, merged, other)
    _update(vm, dict.update, merged, mapping if method.__name__ == "__ror__" else other)
    return merged


@intercept(*members(_DICTS, "clear popitem move_to_end"), told=True)
def _change(vm: Interpreter, method: Any, mapping: Any, /, *args: Any, **named: Any) -> Any:
    return vm.containers.change(method, mapping, *(as_key(vm, arg) for arg in (*args, *named.values())))


@intercept(*members(_DICTS, "__eq__ __ne__"), told=True)
def _compare(vm: Interpreter, method: Any, left: Any, right: Any, /) -> Any:
    if not isinstance(right, dict):
        return NotImplemented
    first, second = (dict(dict.items(vm.containers.whole(mapping))) for mapping in (left, right))
    same = first.keys() == second.keys() and all(operators.equal(vm, first[key], second[key]) for key in first)
    if method.__objclass__ is OrderedDict and isinstance(right, OrderedDict):
        same = same and list(OrderedDict.keys(left)) == list(OrderedDict.keys(right))
    return same == (method.__name__ == "__eq__")


@intercept(vars(collections)["_count_elements"])
def _count_elements(vm: Interpreter, mapping: Any, iterable: Any, /) -> None:
    for key in iteration.each(vm, iterable):
        items.put(vm, mapping, key, operators.binary(vm, "add", vm.call(vm.getattr(mapping, "get"), (key, 0)), 1))


@intercept(MappingProxyType)
def _make_proxy(vm: Interpreter, /, mapping: Any) -> Any:
    return MappingProxyType(mapping)


@intercept(
    *members(MappingProxyType, "__getitem__ __contains__ __iter__ __len__ __eq__ __ne__ __or__ __ror__ __reversed__"),
    *members(MappingProxyType, "get keys values items copy"),
    told=True,
)
def _through_proxy(vm: Interpreter, method: Any, proxy: Any, /, *args: Any) -> Any:
    mapping = vm.outside.ask(behind, proxy) if id(proxy) in vm.outside.paths else behind(proxy)
    return vm.call(vm.getattr(mapping, method.__name__), args)
