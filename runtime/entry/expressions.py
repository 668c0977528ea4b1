"""Write sources as Python. Users' objects and strings get there as data, never as code."""

from __future__ import annotations

import keyword
from typing import Any

from sferic.ir.boundary import Argument, Attribute, Call, Constant, Item, Source


class Expressions:
    """Each source is evaluated once, into a variable, so that sources with a common prefix share its cost."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.globals: dict[str, Any] = {}
        self.constants: dict[int, str] = {}
        self.variables: dict[Source, str] = {}
        self.shared: set[Source] = set()  # the sources that are needed more than once

    def constant(self, value: Any) -> str:
        if value is None or type(value) is bool:
            return repr(value)
        if id(value) not in self.constants:
            name = self.constants[id(value)] = f"c{len(self.constants)}"
            self.globals[name] = value
        return self.constants[id(value)]

    def key(self, key: Source | int | str) -> str:
        if type(key) is str or (type(key) is int and key.bit_length() < 64):
            return repr(key)
        return self.constant(key) if isinstance(key, int | str) else self.value(key)  # an enum's `repr` is no literal

    def count(self, source: Any, seen: set[Source]) -> None:
        """Note one use of a source, ahead of writing."""
        if type(source) not in (Attribute, Item, Call, Argument):
            return
        if source in seen:
            self.shared.add(source)
            return
        seen.add(source)
        if type(source) is Call:
            inner: tuple[Any, ...] = source.args
        else:
            inner = (getattr(source, "base", None), getattr(source, "key", None))
        for part in inner:
            self.count(part, seen)

    def value(self, source: Source) -> str:
        """An expression for a source, to be used once and at once."""
        if isinstance(source, Constant):
            return self.constant(source.value)
        return self.variable(source) if source in self.shared or source in self.variables else self._spell(source)

    def variable(self, source: Source) -> str:
        """A name that holds the source's value from here on."""
        if isinstance(source, Constant):
            return self.constant(source.value)
        if source not in self.variables:
            text = self._spell(source)
            name = self.variables[source] = f"v{len(self.variables)}"
            self.lines.append(f"{name} = {text}")
        return self.variables[source]

    def _spell(self, source: Argument | Attribute | Item | Call) -> str:
        match source:
            case Item():
                return f"{self.value(source.base)}[{self.key(source.key)}]"
            case Attribute():
                return self._attribute(self.value(source.base), source.name)
            case Argument():
                return f"{'args' if isinstance(source.key, int) else 'kwargs'}[{self.key(source.key)}]"
            case Call(function, (base, Constant(name))) if function is getattr:
                return self._attribute(self.value(base), name)
        return f"{self.constant(source.function)}({', '.join(map(self.value, source.args))})"

    def _attribute(self, base: str, name: str) -> str:
        is_plain = type(name) is str and name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        return f"{base}.{name}" if is_plain else f"getattr({base}, {self.constant(name)})"
