"""Let a segment go round a loop whose iterator is a real one, made before the segment began.

Its guards look at the coming items without taking them, and its effects take them. So only the turns that make an
opaque call end a segment.
"""

from __future__ import annotations

import copy
import operator
from collections import OrderedDict
from itertools import islice
from typing import TYPE_CHECKING, Any

from sferic.frontends.guards.boundary import GuardKind
from sferic.frontends.guards.paths import MISSING, CallResult, Item

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter

MAX_TURNS = 64  # in one segment
_MAX_COPIED = 1024  # items, since the copy of a dict's iterator lists all that are left

_CONTAINERS: tuple[Any, ...] = ([], (), range(0), {}, {}.values(), {}.items(), OrderedDict())
_COPYABLE = frozenset(type(iter(container)) for container in _CONTAINERS)


def upcoming(iterator: Any) -> list[Any] | None:
    """Its next items, one more than a segment may take. None if they can't be known without taking them."""
    twin = _twin(iterator, set())
    return None if twin is None else list(islice(twin, MAX_TURNS + 1))


def _twin(iterator: Any, seen: set[int]) -> Any:
    cls = type(iterator)
    if id(iterator) in seen:  # as in `zip(pairs, pairs)`
        return None
    seen.add(id(iterator))
    if cls is enumerate:
        inner, start = iterator.__reduce__()[1]
        return (twin := _twin(inner, seen)) and enumerate(twin, start)
    if cls is zip:
        twins = [_twin(inner, seen) for inner in iterator.__reduce__()[1]]
        is_even = None not in twins and len(set(map(operator.length_hint, twins))) == 1
        return zip(*twins, strict=False) if is_even and _COPYABLE.issuperset(map(type, twins)) else None
    if cls not in _COPYABLE or ("dict" in cls.__name__ and operator.length_hint(iterator) > _MAX_COPIED):
        return None
    try:
        return copy.copy(iterator)
    except RuntimeError:  # its dict has changed size
        return None


class Turns:
    """The items that one trace takes. It follows one iterator, since two might draw on the same."""

    def __init__(self) -> None:
        self.iterator: Any = None
        self.items: list[Any] | None = None
        self.taken = 0

    def can_take(self, vm: Interpreter, iterator: Any) -> bool:
        """Not after an effect, which may have changed the container behind the guards' backs."""
        if not vm.recording or id(iterator) not in vm.outside.paths or vm.effect_count():
            return False
        if self.iterator is None:
            self.iterator, self.items = iterator, upcoming(iterator)
        return iterator is self.iterator and self.items is not None and self.taken < MAX_TURNS

    def take(self, vm: Interpreter) -> Any:
        """The next item, or MISSING."""
        assert self.items is not None
        outside, at = vm.outside, self.taken
        path = CallResult(upcoming, (outside.paths[id(self.iterator)],))
        next(self.iterator, None)
        outside.add_effect(next, self.iterator, None, observable=False)
        if at == len(self.items):
            outside.guard(GuardKind.LENGTH, path, at)
            self.items = None
            return MISSING
        self.taken += 1
        return outside.read(Item(path, at), self.items[at])
