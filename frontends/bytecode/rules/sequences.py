"""Rules for lists, tuples and deques, and for sorting them."""

from __future__ import annotations

import bisect
import functools
import heapq
import sys
from collections import deque
from typing import Any

import torch

from sferic.frontends.bytecode.calls import DECLINE, members, rule
from sferic.frontends.bytecode.containers import builtin_base, raw_items
from sferic.frontends.bytecode.deferred import visible_type
from sferic.frontends.bytecode.interpreter import Interpreter
from sferic.frontends.bytecode.kinds import parts
from sferic.frontends.bytecode.lookups import Lookup
from sferic.frontends.bytecode.number_lists import derived
from sferic.frontends.bytecode.protocols import iteration, operators
from sferic.frontends.bytecode.protocols.operators import as_index
from sferic.frontends.guards.paths import MISSING

_ALL = (list, tuple, deque, torch.Size)
_MUTABLE = (list, deque)


class SortKey:
    """A sort key that asks the interpreter for each comparison."""

    def __init__(self, vm: Interpreter, key: Any, item: Any) -> None:
        self.vm = vm
        self.item = item
        self.value = item if key is None else vm.call(key, (item,))

    def __lt__(self, other: SortKey) -> bool:
        return operators.truth(self.vm, operators.compare(self.vm, "lt", self.value, other.value))

    def __gt__(self, other: SortKey) -> bool:
        return operators.truth(self.vm, operators.compare(self.vm, "gt", self.value, other.value))


def _items(vm: Interpreter, sequence: Any) -> tuple[Any, ...]:
    return raw_items(vm.containers.read_all(sequence))


@rule(list, tuple)
def _make(vm: Interpreter, cls: type, iterable: Any = (), /) -> Any:
    if cls is list and type(iterable) is list and (copy := derived(vm, list.copy, iterable)) is not None:
        return copy
    return iterable if cls is tuple and type(iterable) is tuple else cls(iteration.each(vm, iterable))


@rule(tuple.__new__)
def _new_tuple(vm: Interpreter, new: Any, cls: type, iterable: Any = (), /) -> Any:
    return new(cls, iteration.each(vm, iterable))


@rule(*members(_MUTABLE, "__init__"))
def _initialise(vm: Interpreter, method: Any, sequence: Any, /, iterable: Any = (), *args: Any, **kwargs: Any) -> Any:
    lengths = [as_index(vm, length) for length in (*args, *kwargs.values())]
    return vm.containers.change(method, sequence, tuple(vm.items(iterable)), *lengths)


@rule(*members((*_ALL, dict, set, frozenset), "__len__"))
def _length(vm: Interpreter, callee: Any, container: Any, /) -> Any:
    return vm.containers.length(container)


@rule(*members(_ALL, "__getitem__"))
def _get_item(vm: Interpreter, method: Any, sequence: Any, index: Any, /) -> Any:
    if (lookup := Lookup.of(vm, sequence, index)) and (item := lookup.item()) is not MISSING:
        return item
    is_slice = type(index) is slice and {*map(visible_type, parts(index))} <= {int, type(None)}
    if is_slice and (part := derived(vm, method, sequence, index)) is not None:
        return part
    index = as_index(vm, index)
    if type(index) is int and (item := vm.containers.item(sequence, index)) is not MISSING:
        return item
    return method(vm.containers.read_all(sequence), index)


@rule(*members(_ALL, "__iter__ __reversed__"))
def _iterate(vm: Interpreter, method: Any, sequence: Any, /) -> Any:
    return method(vm.containers.read_all(sequence, to_iterate=True))


@rule(*members(_ALL, "copy __copy__ __getnewargs__ __add__ __radd__"))
def _read(vm: Interpreter, method: Any, /, *sequences: Any) -> Any:
    result = derived(vm, method, *sequences)
    return method(*map(vm.containers.read_all, sequences)) if result is None else result


@rule(*members(_ALL, "__mul__ __rmul__"))
def _repeat(vm: Interpreter, method: Any, sequence: Any, times: Any, /) -> Any:
    result = derived(vm, method, sequence, times)
    return method(vm.containers.read_all(sequence), as_index(vm, times)) if result is None else result


@rule(*members(_ALL, "__contains__"))
def _contains(vm: Interpreter, callee: Any, sequence: Any, wanted: Any, /) -> bool:
    return any(operators.equal(vm, item, wanted) for item in _items(vm, sequence))


@rule(*members(_ALL, "count"))
def _count(vm: Interpreter, callee: Any, sequence: Any, wanted: Any, /) -> int:
    return sum(operators.equal(vm, item, wanted) for item in _items(vm, sequence))


def _position(vm: Interpreter, sequence: Any, wanted: Any, part: slice) -> int | None:
    items = _items(vm, sequence)
    return next((at for at in range(len(items))[part] if operators.equal(vm, items[at], wanted)), None)


@rule(*members(_ALL, "index"))
def _index(vm: Interpreter, callee: Any, sequence: Any, wanted: Any, start: Any = 0, stop: Any = sys.maxsize, /) -> Any:
    position = _position(vm, sequence, wanted, as_index(vm, slice(start, stop)))
    return builtin_base(sequence)().index(wanted) if position is None else position


@rule(*members(_MUTABLE, "remove"))
def _remove(vm: Interpreter, callee: Any, sequence: Any, wanted: Any, /) -> Any:
    position, base = _position(vm, sequence, wanted, slice(None)), builtin_base(sequence)
    return base().remove(wanted) if position is None else vm.containers.change(base.__delitem__, sequence, position)


@rule(*members(_ALL, "__eq__ __ne__ __lt__ __le__ __gt__ __ge__"))
def _compare(vm: Interpreter, method: Any, left: Any, right: Any, /) -> Any:
    if not issubclass(type(right), builtin_base(left)):
        return NotImplemented
    name, firsts, seconds = method.__name__.strip("_"), _items(vm, left), _items(vm, right)
    if len(firsts) == len(seconds) or name not in ("eq", "ne"):
        for first, second in zip(firsts, seconds, strict=False):
            if not operators.equal(vm, first, second):
                return name == "ne" if name in ("eq", "ne") else operators.compare(vm, name, first, second)
    return operators.compare(vm, name, len(firsts), len(seconds))


@rule(*members(_MUTABLE, "append"))
def _append(vm: Interpreter, callee: Any, sequence: Any, item: Any, /) -> None:
    vm.containers.append(sequence, item)


@rule(*members(_MUTABLE, "extend __iadd__"))
def _extend(vm: Interpreter, method: Any, sequence: Any, iterable: Any, /) -> Any:
    for item in vm.items(iterable) if iterable is sequence else iteration.each(vm, iterable):
        vm.containers.append(sequence, item)
    return sequence if method.__name__ == "__iadd__" else None


@rule(deque.extendleft)
def _extend_left(vm: Interpreter, method: Any, sequence: Any, iterable: Any, /) -> Any:
    return vm.containers.change(method, sequence, tuple(vm.items(iterable)))


@rule(*members(_MUTABLE, "pop popleft"))
def _pop(vm: Interpreter, method: Any, sequence: Any, /, *index: Any) -> Any:
    return vm.containers.pop(method, sequence, *(as_index(vm, at) for at in index))


@rule(*members(_MUTABLE, "clear reverse appendleft"))
def _change(vm: Interpreter, method: Any, sequence: Any, /, *items: Any) -> Any:
    return vm.containers.change(method, sequence, *items)


@rule(*members(_MUTABLE, "insert rotate __setitem__ __delitem__ __imul__"))
def _change_at(vm: Interpreter, method: Any, sequence: Any, /, *args: Any) -> Any:
    if args and type(args[0]) is slice:
        args = (args[0], *(tuple(vm.items(iterable)) for iterable in args[1:]))
    return vm.containers.change(method, sequence, *(as_index(vm, index) for index in args[:1]), *args[1:])


@rule(sorted)
def _sorted(vm: Interpreter, callee: Any, iterable: Any, /, *, key: Any = None, reverse: Any = False) -> list[Any]:
    items = list(iteration.in_any_order(vm, iterable)) if key is None and type(iterable) is set else vm.items(iterable)
    return sorted(items, key=lambda item: SortKey(vm, key, item), reverse=operators.truth(vm, reverse))


@rule(list.sort)
def _sort(vm: Interpreter, callee: Any, sequence: Any, /, *, key: Any = None, reverse: Any = False) -> None:
    items = _sorted(vm, sorted, _items(vm, sequence), key=key, reverse=reverse)
    vm.containers.change(list.__setitem__, sequence, slice(None), tuple(items))


@rule(bisect.bisect_left, bisect.bisect_right)
def _bisect(vm: Interpreter, function: Any, /, a: Any, x: Any, lo: Any = 0, hi: Any = None, *, key: Any = None) -> Any:
    if type(a) not in (list, tuple):
        return DECLINE
    bounds = as_index(vm, lo), as_index(vm, hi)
    return function(_items(vm, a), SortKey(vm, None, x), *bounds, key=lambda item: SortKey(vm, key, item))


@rule(*members(heapq, "heapify heappush heappop heapreplace heappushpop _heapify_max _heapreplace_max"))
def _use_heap(vm: Interpreter, function: Any, heap: Any, /, *items: Any) -> Any:
    if type(heap) is not list:
        return DECLINE
    rank = functools.partial(SortKey, vm, None)
    ranked = list(map(rank, _items(vm, heap)))
    result = function(ranked, *map(rank, items))
    vm.containers.change(list.__setitem__, heap, slice(None), tuple(entry.item for entry in ranked))
    return result and result.item


@rule(functools.cmp_to_key)
def _key_from_comparison(vm: Interpreter, callee: Any, /, mycmp: Any) -> Any:
    return functools.partial(_Compared, mycmp)


class _Compared:
    """Interpreted, unlike the class that `cmp_to_key` really gives."""

    def __init__(self, compare: Any, obj: Any) -> None:
        self.compare = compare
        self.obj = obj

    def __lt__(self, other: _Compared) -> Any:
        return self.compare(self.obj, other.obj) < 0

    def __eq__(self, other: Any) -> Any:
        return self.compare(self.obj, other.obj) == 0
