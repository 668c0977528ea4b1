"""Subscripts, lengths, membership and keys."""

from __future__ import annotations

from types import FunctionType
from typing import TYPE_CHECKING, Any, cast

import torch

from sferic.frontends.bytecode.deferred import DeferredScalar, slots_of, visible_type
from sferic.frontends.bytecode.kinds import ATOMS, TENSORS, Kind, is_array, kind_of, parts
from sferic.frontends.bytecode.lookups import Lookup
from sferic.frontends.bytecode.number_lists import as_input
from sferic.frontends.bytecode.protocols import attributes, iteration, operators
from sferic.frontends.bytecode.protocols.attributes import call_special, lookup, type_name
from sferic.frontends.guards.paths import MISSING
from sferic.ir.errors import reraise_interruption

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter


def _as_tensors(vm: Interpreter, index: Any) -> Any:
    """An index with tensors in place of its arrays, and of its lists of ints that change."""
    if type(index) is tuple and any(is_array(part) or type(part) is list for part in index):
        return tuple(_as_tensors(vm, part) for part in index)
    if type(index) is list and index and all(type(item) is int for item in index):
        tensor = as_input(vm, index, None)
        return index if tensor is None else tensor
    return vm.call(torch.tensor, (index,)) if is_array(index) and index.ndim else index


def get(vm: Interpreter, container: Any, key: Any) -> Any:
    cls = type(container)
    if not vm.recording:
        return container[key]
    if cls in TENSORS and operators.is_unpatched(vm, container, "__getitem__"):
        key = _as_tensors(vm, key)
    if cls is tuple and (found := Lookup.of(vm, container, key)) and (item := found.item()) is not MISSING:
        return item
    if cls is tuple or cls is torch.Size:
        return container[operators.as_index(vm, key)]
    value = call_special(vm, container, "__getitem__", key)
    if value is not MISSING:
        return value
    if not isinstance(container, type):
        raise TypeError(f"{type_name(container)!r} object is not subscriptable")
    if container is type or container.__module__ == "collections.abc":
        return cast(Any, container)[key]
    method = vm.getattr(container, "__class_getitem__", None)
    if method is None:
        raise TypeError(f"type {container.__name__!r} is not subscriptable")
    return vm.call(method, (key,))


def put(vm: Interpreter, container: Any, key: Any, value: Any) -> None:
    if type(value) is DeferredScalar and isinstance(container, torch.Tensor) and not isinstance(value, float):
        value = vm.outside.specialize(value)  # torch accepts only some of NumPy's classes here
    if vm.recording and type(container) in TENSORS and operators.is_unpatched(vm, container, "__setitem__"):
        key = _as_tensors(vm, key)
    if not vm.recording:
        container[key] = value
    elif call_special(vm, container, "__setitem__", key, value) is MISSING:
        raise TypeError(f"{type_name(container)!r} object does not support item assignment")


def delete(vm: Interpreter, container: Any, key: Any) -> None:
    if call_special(vm, container, "__delitem__", key) is MISSING:
        raise TypeError(f"{type_name(container)!r} object doesn't support item deletion")


def length(vm: Interpreter, value: Any) -> Any:
    if not vm.recording or type(value) in (tuple, torch.Size):
        return len(value)
    result = call_special(vm, value, "__len__")
    if result is MISSING:
        raise TypeError(f"object of type {type_name(value)!r} has no len()")
    return result


def contains(vm: Interpreter, container: Any, item: Any) -> bool:
    operators.is_unpatched(vm, container, "__contains__")  # guards the methods that a tensor's calls in its turn
    if not vm.recording:
        return item in container
    found = call_special(vm, container, "__contains__", item)
    if found is not MISSING:
        return operators.truth(vm, found)
    candidates = iteration.each(vm, container, "argument of type {!r} is not iterable")
    return any(operators.equal(vm, candidate, item) for candidate in candidates)


def as_key(vm: Interpreter, key: Any) -> Any:
    """Make a value fit for a real dict or set to hash and compare."""
    cls = type(key)
    if cls in ATOMS:
        return key
    kind = kind_of(cls)
    if visible_type(key) is not cls or kind in (Kind.VALUE, Kind.IDENTITY):
        return vm.outside.specialize(key)
    is_tensor = cls in TENSORS or lookup(vm, cls, "__hash__") is torch.Tensor.__hash__
    methods = [] if is_tensor else [lookup(vm, cls, name) for name in ("__hash__", "__eq__")]
    written = [method for method in methods if type(method) is FunctionType]
    if not written and kind is Kind.TUPLE:
        for part in parts(key):
            as_key(vm, part)
        return vm.outside.specialize(key)
    if not written:
        vm.outside.note_identity(key)
    elif methods[0] is not None:
        _guard_key_methods(vm, key)
    return key


def _guard_key_methods(vm: Interpreter, key: Any) -> None:
    """A dict will run the key's own `__hash__` and `__eq__` natively. Running them here first guards what they read."""
    effects = vm.effect_count()
    try:
        call_special(vm, key, "__hash__")
        call_special(vm, key, "__eq__", key)
    except Exception as error:
        reraise_interruption(error)
        effects = -1
    # `__eq__` may have stopped at `self is other`, and would read more of another object.
    vm.outside.note_identity(key)
    own = attributes.namespace(vm, key)
    fields = [vm.outside.field(key, field) for field in slots_of(type(key))]
    for value in [*fields, *(() if own is None else vm.containers.read_all(own).values())]:
        vm.containers.read_all(vm.outside.specialize(value))
    if vm.effect_count() != effects:
        vm.refuse(f"it uses a {type(key).__qualname__} as a key, whose `__hash__` or `__eq__` raises or has effects")


def pairs(vm: Interpreter, mapping: Any) -> list[tuple[Any, Any]] | None:
    """The keys and values that `**mapping` gives, or None if it isn't a mapping."""
    if isinstance(mapping, dict) and lookup(vm, type(mapping), "__iter__") is dict.__iter__:
        return list(dict.items(vm.containers.read_all(mapping)))
    keys = attributes.find(vm, mapping, "keys")
    if keys is MISSING:
        return None
    return [(as_key(vm, key), get(vm, mapping, key)) for key in vm.items(vm.call(keys))]
