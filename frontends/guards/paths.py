"""Access paths, such as `model.layers[0].weight`: how a later call finds a value that the recorded call read."""

from __future__ import annotations

import functools
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from attrs import field, frozen

from sferic.ir.errors import reraise_interruption
from sferic.ir.sizes import Size, evaluate


class Marker:
    """A sentinel with a readable name, which no user's code ever sees."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name


MISSING: Any = Marker("absent")


@frozen(eq=False)
class Constant:
    """A path that starts at a known object. Two are equal only if they hold the same object."""

    value: Any
    label: str | None = None

    def __eq__(self, other: object) -> bool:
        return type(other) is Constant and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


@frozen(cache_hash=True)
class CallArgument:
    """An argument of the compiled function, by position or by keyword."""

    key: int | str
    label: str = field(eq=False)


class _Link:
    """A path that extends another. Chains can outgrow Python's recursion limit, so they are compared in a loop."""

    __slots__ = ("_hash",)
    _hash: int
    base: AccessPath

    def __attrs_post_init__(self) -> None:
        object.__setattr__(self, "_hash", hash((self.base, last_step(self))))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: Any) -> bool:
        this: Any = self
        while this is not other and isinstance(this, _Link):
            if type(this) is not type(other) or this._hash != other._hash or last_step(this) != last_step(other):
                return False
            this, other = this.base, other.base
        return this is other or bool(this == other)


@frozen(eq=False)
class Attribute(_Link):
    """`base.name`"""

    base: AccessPath
    name: str


@frozen(eq=False)
class Item(_Link):
    """`base[key]`"""

    base: AccessPath
    key: AccessPath | int | str


@frozen(cache_hash=True)
class CallResult:
    """`function(*args)`, which the guards call again. `serial` tells apart calls such as `random()`, which differ."""

    function: Callable[..., Any]
    args: tuple[AccessPath, ...]
    serial: int = 0


@frozen
class Formula:
    """A size, as the function of a `CallResult`. It takes the values of its symbols, in alphabetical order."""

    size: Size

    def __call__(self, *values: int) -> int:
        return evaluate(self.size, dict(zip(sorted(self.size.symbols), values, strict=True)))


def address_as_key(thing: object) -> int:
    """`id`, as the function of a `CallResult` whose number only tells objects apart. Each process has its own."""
    return id(thing)


AccessPath = Constant | CallArgument | Attribute | Item | CallResult

# Left out of descriptions, so that a path reads `model.layers.0.weight`.
_NAMESPACES = ("__dict__", "_modules", "_parameters", "_buffers")


def fetch(path: AccessPath | int | str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The value at a path, for a call with these arguments. It raises `LookupError` rather than run user code."""
    match path:
        case Constant(value):
            return value
        case CallArgument(key):
            return args[key] if isinstance(key, int) else kwargs[key]
        case Attribute(base, name):
            return getattr(fetch(base, args, kwargs), name)
        case Item(base, key):
            return fetch(base, args, kwargs)[fetch(key, args, kwargs)]
        case CallResult(function, operands) if function in (dict.get, object.__getattribute__):
            return function(*(fetch(operand, args, kwargs) for operand in operands))
        case CallResult():
            raise LookupError(describe(path))
    return path


def last_step(path: Any) -> object:
    """The attribute name or the key by which a path is reached from its parent."""
    return path.name if type(path) is Attribute else path.key if type(path) in (Item, CallArgument) else None


def describe(path: AccessPath, steps: int = 100) -> str:
    """The path as the user would write it, or its last `steps` steps."""
    if not steps:
        return "_"
    inner = functools.partial(describe, steps=steps - 1)
    match path:
        case Constant(value, label):
            return show(value) if label is None else label
        case CallArgument(_, label):
            return label
        case Attribute(base, name) | Item(base, str(name)) if name in _NAMESPACES:
            return inner(base)
        case Attribute(Item(Attribute(_, "__closure__"), _) as cell, "cell_contents"):
            return inner(cell)
        case Item(Attribute(Constant(function), "__closure__"), int(index)):
            return str(function.__code__.co_freevars[index])
        case Attribute(base, name):
            return f"{inner(base)}.{name}"
        case Item(base, str(key)) if type(base) is Constant or last_step(base) in _NAMESPACES:
            return f"{inner(base)}.{key}".lstrip(".")
        case Item(base, key):
            return f"{inner(base)}[{show(key)}]" if isinstance(key, int | str) else f"{inner(base)}[{inner(key)}]"
        case CallResult(function, (base, Constant("__dict__"))) if function is object.__getattribute__:
            return inner(base)
        case CallResult(function, (base, key, _)) if function is dict.get:
            return f"{inner(base)}[{inner(key)}]"
        case CallResult(Formula(size), args):
            return with_names(size, dict(zip(sorted(size.symbols), map(inner, args), strict=True)))
        case CallResult(function, args):
            return f"{show(function)}({', '.join(map(inner, args))})"
    raise TypeError(f"not a path: {path!r}")


def with_names(expression: object, names: Mapping[str, str]) -> str:
    """The text of a size or a condition, with these names in place of its symbols."""
    return re.sub(r"\b[a-z]\d+\b", lambda match: names.get(match[0], match[0]), str(expression))


def show(value: object) -> str:
    """A short text for a constant."""
    try:
        name = getattr(value, "__qualname__", None)
        return name if type(name) is str else reprlib.repr(value)
    except Exception as error:
        reraise_interruption(error)
        return f"<{type(value).__name__}>"
