"""Rules for the containers that hash: dicts, their relatives and views, and sets."""

from __future__ import annotations

import collections
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from types import MappingProxyType
from typing import Any

from sferic.frontends.bytecode.calls import DECLINE, family, members, rule
from sferic.frontends.bytecode.containers import builtin_base, proxied_mapping, raw_items
from sferic.frontends.bytecode.interpreter import Interpreter
from sferic.frontends.bytecode.lookups import Lookup
from sferic.frontends.bytecode.protocols import attributes, items, iteration, operators
from sferic.frontends.bytecode.protocols.items import as_key
from sferic.frontends.guards.paths import MISSING

_DICTS = (dict, OrderedDict, defaultdict)
_VIEWS = tuple(type(getattr(cls(), name)()) for cls in _DICTS[:2] for name in ("keys", "values", "items"))
_SETS = (set, frozenset)
_OPERATORS = (
    "__and__ __or__ __sub__ __xor__ __rand__ __ror__ __rsub__ __rxor__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__"
)
_QUERIES = "union intersection difference symmetric_difference issubset issuperset isdisjoint copy __iter__"


def _find(vm: Interpreter, mapping: Any, key: Any) -> Any:
    lookup = Lookup.of(vm, mapping, key)
    return lookup.value() if lookup else vm.containers.get(mapping, as_key(vm, key))


@rule(dict.__getitem__)
def _get_item(vm: Interpreter, callee: Any, mapping: Any, key: Any, /) -> Any:
    value = _find(vm, mapping, key)
    if value is MISSING and (value := attributes.call_special(vm, mapping, "__missing__", key)) is MISSING:
        raise KeyError(as_key(vm, key))
    return value


@rule(defaultdict.__missing__)
def _make_missing(vm: Interpreter, callee: Any, mapping: Any, key: Any, /) -> Any:
    factory = attributes.builtin_field(vm, mapping, "default_factory")
    if factory is None:
        raise KeyError(as_key(vm, key))
    value = vm.call(factory)
    items.put(vm, mapping, key, value)
    return value


@rule(dict.get)
def _get(vm: Interpreter, callee: Any, mapping: Any, key: Any, default: Any = None, /) -> Any:
    value = _find(vm, mapping, key)
    return default if value is MISSING else value


@rule(dict.__contains__)
def _contains(vm: Interpreter, callee: Any, mapping: Any, key: Any, /) -> bool:
    lookup = Lookup.of(vm, mapping, key)
    return lookup.has(dict) if lookup else vm.containers.has(mapping, as_key(vm, key))


@rule(*members(_DICTS, "__setitem__ __delitem__"))
def _put(vm: Interpreter, callee: Any, mapping: Any, key: Any, value: Any = MISSING, /) -> None:
    lookup, shared = Lookup.of(vm, mapping, key), vm.containers.find(mapping)
    if lookup and shared and shared.view is None and (value is not MISSING or lookup.has(dict)):
        vm.containers.put_with_free_key(shared, key, value)
    else:
        vm.containers.put(mapping, as_key(vm, key), value)


def _store(vm: Interpreter, method: Any, mapping: Any, key: Any, value: Any) -> None:
    """Unlike those of `dict`, the methods of `OrderedDict` go through a subclass's `__setitem__`."""
    if method.__objclass__ is OrderedDict:
        items.put(vm, mapping, key, value)
    else:
        _put(vm, method, mapping, key, value)


@rule(*members(_DICTS, "setdefault"))
def _set_default(vm: Interpreter, method: Any, mapping: Any, /, key: Any, default: Any = None) -> Any:
    value = vm.containers.get(mapping, as_key(vm, key))
    if value is MISSING:
        _store(vm, method, mapping, key, default)
    return default if value is MISSING else value


@rule(*members(_DICTS, "pop"))
def _pop(vm: Interpreter, callee: Any, mapping: Any, /, key: Any, default: Any = MISSING) -> Any:
    value = _find(vm, mapping, key)
    if value is not MISSING:
        _put(vm, callee, mapping, key)
        return value
    if default is MISSING:
        raise KeyError(as_key(vm, key))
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


@rule(*members((dict, OrderedDict), "__init__ update __ior__"))
def _update(vm: Interpreter, method: Any, mapping: Any, given: Any = (), /, **named: Any) -> Any:
    for entries in (_entries(vm, given), named.items()):
        for key, value in entries:
            _store(vm, method, mapping, key, value)
    return mapping if method.__name__ == "__ior__" else None


@rule(defaultdict.__init__)
def _initialise(vm: Interpreter, callee: Any, mapping: Any, factory: Any = None, /, *args: Any, **named: Any) -> None:
    vm.outside.set_field(mapping, vars(defaultdict)["default_factory"], factory)
    _update(vm, dict.update, mapping, *args, **named)


@family
def _from_keys(function: Any) -> Any:
    def make(vm: Interpreter, function: Any, keys: Any, value: Any = None) -> Any:
        return function([as_key(vm, key) for key in vm.items(keys)], value)

    return make if any(function == cls.fromkeys for cls in _DICTS if type(function) is type(cls.fromkeys)) else None


@rule(*members(_DICTS, "keys values items __iter__ __reversed__"))
def _view(vm: Interpreter, method: Any, mapping: Any, /) -> Any:
    return method(vm.containers.read_all(mapping, to_iterate=method.__name__ in ("values", "items")))


@rule(*members(_VIEWS, "__iter__ __reversed__ __len__"))
def _use_view(vm: Interpreter, method: Any, view: Any, /) -> Any:
    return DECLINE if id(view) in vm.outside.paths else method(view)


@rule(*members(_DICTS, "copy __copy__"))
def _copy(vm: Interpreter, method: Any, mapping: Any, /) -> Any:
    cls = dict if method is dict.copy else type(mapping)
    factory = (attributes.builtin_field(vm, mapping, "default_factory"),) if issubclass(cls, defaultdict) else ()
    return vm.call(cls, (*factory, mapping))


@rule(*members(_DICTS, "__or__ __ror__"))
def _merge(vm: Interpreter, method: Any, mapping: Any, other: Any, /) -> Any:
    if not isinstance(other, dict):
        return NotImplemented
    merged = _copy(vm, method.__objclass__.copy, mapping)
    if method.__name__ == "__ror__":
        merged.clear()
        _update(vm, dict.update, merged, other)
    _update(vm, dict.update, merged, mapping if method.__name__ == "__ror__" else other)
    return merged


@rule(*members(_DICTS, "clear popitem move_to_end"))
def _change(vm: Interpreter, method: Any, mapping: Any, /, *args: Any, **named: Any) -> Any:
    return vm.containers.change(method, mapping, *(as_key(vm, arg) for arg in (*args, *named.values())))


@rule(*members(_DICTS, "__eq__ __ne__"))
def _compare(vm: Interpreter, method: Any, left: Any, right: Any, /) -> Any:
    if not isinstance(right, dict):
        return NotImplemented
    first, second = (dict(dict.items(vm.containers.read_all(mapping))) for mapping in (left, right))
    same = first.keys() == second.keys() and all(operators.equal(vm, first[key], second[key]) for key in first)
    if method.__objclass__ is OrderedDict and isinstance(right, OrderedDict):
        same = same and list(OrderedDict.keys(left)) == list(OrderedDict.keys(right))
    return same == (method.__name__ == "__eq__")


@rule(vars(collections)["_count_elements"])
def _count_elements(vm: Interpreter, callee: Any, mapping: Any, iterable: Any, /) -> None:
    for key in iteration.each(vm, iterable):
        items.put(vm, mapping, key, operators.binary(vm, "add", vm.call(vm.getattr(mapping, "get"), (key, 0)), 1))


@rule(MappingProxyType)
def _make_proxy(vm: Interpreter, callee: Any, /, mapping: Any) -> Any:
    return MappingProxyType(mapping)


@rule(
    *members(MappingProxyType, "__getitem__ __contains__ __iter__ __len__ __eq__ __ne__ __or__ __ror__ __reversed__"),
    *members(MappingProxyType, "get keys values items copy"),
)
def _through_proxy(vm: Interpreter, method: Any, proxy: Any, /, *args: Any) -> Any:
    mapping = (
        vm.outside.guarded_call(proxied_mapping, proxy) if id(proxy) in vm.outside.paths else proxied_mapping(proxy)
    )
    return vm.call(vm.getattr(mapping, method.__name__), args)


# Sets, and the views of dicts that act as sets.


def _keys(vm: Interpreter, iterable: Any) -> tuple[Any, ...]:
    return tuple(as_key(vm, item) for item in iteration.in_any_order(vm, iterable))


def _guarded_set(vm: Interpreter, container: Any) -> Any:
    for item in raw_items(vm.containers.read_all(container)):
        as_key(vm, item)
    return container


def _guard_order(vm: Interpreter, container: Any) -> None:
    """An equal set may have another order in the process that loads a saved file. An outside one is read in order."""
    keys = raw_items(container)
    if len(keys) > 1 and vm.outside.is_constant(container):
        vm.outside.guarded_call(tuple, container)
    elif len(keys) > 1 and id(container) not in vm.outside.paths and not all(type(key) is int for key in keys):
        vm.outside.guarded_call(order_of_sets)


def order_of_sets() -> int:
    """It changes with the seed from which Python hashes strings."""
    return hash("sferic")


@rule(frozenset.__new__)
def _new_frozenset(vm: Interpreter, callee: Any, cls: Any, iterable: Any = (), /) -> Any:
    return frozenset.__new__(cls, _keys(vm, iterable))


@rule(*members(_SETS, "__contains__"))
def _set_contains(vm: Interpreter, callee: Any, container: Any, item: Any, /) -> bool:
    if lookup := Lookup.of(vm, container, item):
        return lookup.has(builtin_base(container))
    return vm.containers.has(container, frozenset(_keys(vm, item)) if type(item) is set else as_key(vm, item))


@rule(*members(_SETS, _QUERIES))
def _query(vm: Interpreter, method: Any, container: Any, /, *others: Any) -> Any:
    if method.__name__ == "__iter__":
        _guard_order(vm, container)
    return method(_guarded_set(vm, container), *(_keys(vm, other) for other in others))


@rule(*members(_SETS, _OPERATORS))
def _operate_on_sets(vm: Interpreter, method: Any, container: Any, other: Any, /) -> Any:
    return method(_guarded_set(vm, container), _guarded_set(vm, other)) if isinstance(other, _SETS) else NotImplemented


@rule(*members(set, "add discard remove pop clear"))
def _change_set(vm: Interpreter, method: Any, container: Any, /, *keys: Any) -> Any:
    if method is set.pop:
        _guard_order(vm, container)
    return vm.containers.change(method, _guarded_set(vm, container), *(as_key(vm, key) for key in keys))


@rule(*members(set, "__init__ update intersection_update difference_update symmetric_difference_update"))
def _update_set(vm: Interpreter, method: Any, container: Any, /, *others: Any) -> Any:
    return vm.containers.change(method, _guarded_set(vm, container), *(_keys(vm, other) for other in others))


@rule(*members(set, "__iand__ __ior__ __isub__ __ixor__"))
def _operate_in_place(vm: Interpreter, method: Any, container: Any, other: Any, /) -> Any:
    if not isinstance(other, _SETS):
        return NotImplemented
    return vm.containers.change(method, _guarded_set(vm, container), frozenset(_keys(vm, other)))


@rule(*members(_VIEWS, f"{_OPERATORS} isdisjoint"))
def _operate_on_view(vm: Interpreter, method: Any, view: Any, other: Any, /) -> Any:
    if id(view) in vm.outside.paths:
        return DECLINE
    if not isinstance(other, (*_SETS, *_VIEWS)) and method.__name__.strip("_") in operators.COMPARISONS:
        return NotImplemented
    return getattr(set(_keys(vm, view)), method.__name__)(set(_keys(vm, other)))


@rule(*members(_VIEWS, "__contains__"))
def _view_contains(vm: Interpreter, callee: Any, view: Any, wanted: Any, /) -> Any:
    if id(view) in vm.outside.paths:
        return DECLINE
    if "keys" in type(view).__name__:
        return as_key(vm, wanted) in view
    return any(operators.equal(vm, item, wanted) for item in view)
