"""Sources: how to find again, on a later call, a value that the function read from outside."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from attrs import field, frozen


class Marker:
    """A unique object that no program can hold."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name


MISSING: Any = Marker("absent")


@frozen(eq=False)
class Constant:
    """This very object. Two constants are equal only if they hold the same one."""

    value: Any
    label: str | None = None

    def __eq__(self, other: object) -> bool:
        return type(other) is Constant and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


@frozen(cache_hash=True)
class Argument:
    """An argument of the compiled function, by position or by keyword."""

    key: int | str
    label: str = field(eq=False)


@frozen(cache_hash=True)
class Attribute:
    base: Source
    name: str


@frozen(cache_hash=True)
class Item:
    base: Source
    key: Source | int | str


@frozen(cache_hash=True)
class Call:
    """The result of calling a function again. `serial` tells apart calls that each give a new value."""

    function: Callable[..., Any]
    args: tuple[Source, ...]
    serial: int = 0


Source = Constant | Argument | Attribute | Item | Call

# Steps that a reader of `model.layers.0.weight` doesn't expect to see.
_NAMESPACES = ("__dict__", "_modules", "_parameters", "_buffers")


def fetch(source: Source | int | str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The value at a source, for a call with these arguments. It raises `LookupError` rather than run user code."""
    match source:
        case Constant(value):
            return value
        case Argument(key):
            return args[key] if isinstance(key, int) else kwargs[key]
        case Attribute(base, name):
            return getattr(fetch(base, args, kwargs), name)
        case Item(base, key):
            return fetch(base, args, kwargs)[fetch(key, args, kwargs)]
        case Call(function, operands) if function in (dict.get, object.__getattribute__):
            return function(*(fetch(operand, args, kwargs) for operand in operands))
        case Call():
            raise LookupError(describe(source))
    return source


def last_step(source: Source) -> object:
    """The attribute name or the key by which a source is reached from its parent."""
    match source:
        case Attribute(_, step) | Item(_, step) | Argument(step):
            return step
    return None


def describe(source: Source) -> str:
    """The source as the user would write it."""
    match source:
        case Constant(value, label):
            return show(value) if label is None else label
        case Argument(_, label):
            return label
        case Attribute(base, name) | Item(base, str(name)) if name in _NAMESPACES:
            return describe(base)
        case Attribute(Item(Attribute(_, "__closure__"), _) as cell, "cell_contents"):
            return describe(cell)
        case Item(Attribute(Constant(function), "__closure__"), int(index)):
            return str(function.__code__.co_freevars[index])
        case Attribute(base, name):
            return f"{describe(base)}.{name}"
        case Item(base, str(key)) if type(base) is Constant or last_step(base) in _NAMESPACES:
            return f"{describe(base)}.{key}".lstrip(".")
        case Item(base, key):
            return f"{describe(base)}[{key!r}]" if isinstance(key, int | str) else f"{describe(base)}[{describe(key)}]"
        case Call(function, (base, Constant("__dict__"))) if function is object.__getattribute__:
            return describe(base)
        case Call(function, (base, key, _)) if function is dict.get:
            return f"{describe(base)}[{describe(key)}]"
        case Call(function, args):
            return f"{show(function)}({', '.join(map(describe, args))})"
    raise TypeError(f"not a source: {source!r}")


def show(value: object) -> str:
    """A short text for a constant."""
    name = getattr(value, "__qualname__", None)
    return name if isinstance(name, str) else reprlib.repr(value)
