"""Put text together without pinning the tensors and symbolic numbers in it."""

from __future__ import annotations

import collections
import operator
import string
import sys
from typing import TYPE_CHECKING, Any

from sferic.frontends.bytecode import ambient
from sferic.frontends.bytecode.intercepts import DECLINE, intercept, members
from sferic.frontends.bytecode.kinds import ATOMS
from sferic.frontends.bytecode.library.pure import call_pure
from sferic.frontends.bytecode.protocols import items, text
from sferic.frontends.bytecode.sharing import listed

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter


@intercept(str.__add__)
def _concatenate(vm: Interpreter, left: Any, right: Any, /) -> Any:
    return text.compose(vm, operator.add, left, right) if isinstance(right, str) else str.__add__(left, right)


@intercept(str.join)
def _join(vm: Interpreter, separator: Any, pieces: Any, /) -> Any:
    pieces = tuple(vm.items(pieces))
    if all(isinstance(piece, str) for piece in pieces):
        return text.compose(vm, str.join, separator, pieces)
    return separator.join(pieces)  # raises


@intercept(str.__mod__)
def _interpolate(vm: Interpreter, template: Any, values: Any, /) -> Any:
    values = listed(values) if isinstance(values, tuple) else values
    return text.compose(vm, operator.mod, template, values) if text.can_interpolate(vm, values) else DECLINE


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
    if all(type(value) in ATOMS for value in (template, *args, *kwargs.values())):
        return ambient.compute(vm, str.format, template, *args, **kwargs)
    return _Formatter(vm).fill(vm.outside.fix(template), args, kwargs, iter(range(sys.maxsize)))


@intercept(*members((list, tuple, dict), "__repr__"), told=True)
def _show_container(vm: Interpreter, method: Any, container: Any, /) -> Any:
    view = vm.containers.whole(container)
    return text.render(
        vm, repr, dict(dict.items(view)) if isinstance(view, dict) else method.__objclass__(listed(view))
    )


intercept(*members((set, frozenset, collections.OrderedDict, collections.deque), "__repr__"), told=True)(call_pure)
