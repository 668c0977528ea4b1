"""Iterate over anything."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from sferic.frontends.bytecode.deferred import visible_type
from sferic.frontends.bytecode.kinds import is_builtin_iterator
from sferic.frontends.bytecode.protocols.attributes import call_method, call_special, lookup, type_name
from sferic.frontends.bytecode.protocols.operators import is_unpatched
from sferic.frontends.guards.paths import MISSING

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter

NOT_ITERABLE = "{!r} object is not iterable"


def is_iterable(vm: Interpreter, value: Any) -> bool:
    cls = visible_type(value)
    method = lookup(vm, cls, "__iter__")
    return method is not None and (method is not MISSING or lookup(vm, cls, "__getitem__") is not MISSING)


def iterate(vm: Interpreter, value: Any, message: str = NOT_ITERABLE) -> Any:
    """`iter(value)`. The result may be written in Python: step it with `advance`."""
    cls = type(value)
    if cls in (tuple, range, str) or (cls is list and id(value) not in vm.outside.paths):
        return iter(value)
    if not is_iterable(vm, value):
        raise TypeError(message.format(type_name(value)))
    is_unpatched(vm, value, "__iter__")  # guards the methods that a tensor's calls in its turn
    if not vm.recording:
        return iter(value)
    iterator = call_special(vm, value, "__iter__")
    if iterator is MISSING:
        return by_index(vm, value, itertools.count())
    if lookup(vm, type(iterator), "__next__") is MISSING:
        raise TypeError(f"iter() returned non-iterator of type {type_name(iterator)!r}")
    return iterator


def by_index(vm: Interpreter, sequence: Any, indices: Iterator[int]) -> Iterator[Any]:
    for index in indices:
        try:
            item = call_special(vm, sequence, "__getitem__", index)
        except (IndexError, StopIteration):
            return
        yield item


def _runs_natively(vm: Interpreter, iterator: Any) -> bool:
    """Whether `next` is safe: a builtin iterator that this call made was given only guarded values."""
    return not vm.recording or (is_builtin_iterator(type(iterator)) and id(iterator) not in vm.outside.paths)


def advance(vm: Interpreter, iterator: Any) -> Any:
    """The next item, or MISSING."""
    if _runs_natively(vm, iterator):
        return next(iterator, MISSING)
    try:
        return call_method(vm, lookup(vm, type(iterator), "__next__"), iterator)
    except StopIteration:
        return MISSING


def each(vm: Interpreter, iterable: Any, message: str = NOT_ITERABLE) -> Iterator[Any]:
    """An iterator that native code may drive."""
    iterator = iterate(vm, iterable, message)
    return iterator if _runs_natively(vm, iterator) else _stepped(vm, iterator)


def in_any_order(vm: Interpreter, iterable: Any) -> Iterator[Any]:
    """`each`, for a caller to whom the order of a set's strings doesn't matter."""
    is_fresh_set = type(iterable) is set and id(iterable) not in vm.outside.paths
    return iter(iterable) if is_fresh_set and all(type(item) is str for item in iterable) else each(vm, iterable)


def _stepped(vm: Interpreter, iterator: Any) -> Iterator[Any]:
    while (item := advance(vm, iterator)) is not MISSING:
        yield item
