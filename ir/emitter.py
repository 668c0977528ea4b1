"""Writing a Python function line by line, for the guards, the program and the kernel launchers."""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
import itertools
import linecache
import re
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

_live_functions: collections.Counter[str] = collections.Counter()  # by file name, which equal texts share
_LONG_TEXT = 2_000  # characters


class _PackedLines(Sequence[str]):
    """The lines of a large model's guards would take megabytes, and only a traceback reads them."""

    def __init__(self, text: str) -> None:
        self._packed, self._count = zlib.compress(text.encode(), 1), len(text.splitlines())

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[str]:
        yield from self[:]

    def __getitem__(self, at: Any) -> Any:
        return zlib.decompress(self._packed).decode().splitlines(keepends=True)[at]


def compile_python(text: str, title: str) -> CodeType:
    """Compile text that defines a function. While that lives, tracebacks and `inspect` can show its lines."""
    filename = f"<{title} {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    code: CodeType = compile(text, filename, "exec")
    _live_functions[filename] += 1
    lines: Any = _PackedLines(text) if len(text) > _LONG_TEXT else text.splitlines(keepends=True)
    linecache.cache[filename] = (len(text), None, lines, filename)
    functions = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    weakref.finalize(functions[-1], _forget_lines, filename).atexit = False
    return code


def _forget_lines(filename: str) -> None:
    _live_functions[filename] -= 1
    if _live_functions[filename] <= 0:
        del _live_functions[filename]
        linecache.cache.pop(filename, None)


class PythonEmitter:
    """The lines of one function, and the globals that they use.

    Users' objects and strings never enter the text: `constant` passes them as data, and `fresh` makes up names.
    """

    def __init__(self, **helpers: object) -> None:
        self.lines: list[str] = []
        self.globals: dict[str, Any] = helpers
        self._indent = ""
        self._serials = itertools.count()
        self._constants: dict[int, str] = {}

    @property
    def text(self) -> str:
        return "\n".join(self.lines) + "\n"

    def line(self, *lines: str) -> None:
        self.lines += [self._indent + line for line in lines]

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        """Write `header:`, and indent the lines that are written inside the `with`."""
        self.line(f"{header}:")
        outer, self._indent = self._indent, self._indent + "    "
        yield
        self._indent = outer

    def fresh(self, hint: str) -> str:
        """A new identifier that looks like `hint`, which may be any text."""
        return f"{_stem(hint)}_{next(self._serials)}"

    def constant(self, value: object, hint: str = "constant") -> str:
        """The name of a global that holds this very object."""
        if id(value) not in self._constants:
            name = self._constants[id(value)] = self.fresh(hint)
            self.globals[name] = value
        return self._constants[id(value)]

    def define(self, title: str, compiler: Callable[[str, str], CodeType] = compile_python) -> FunctionType:
        """The function that the lines define. Its globals don't hold it, so no cycle keeps them alive."""
        defined: dict[str, FunctionType] = {}
        exec(compiler(self.text, title), self.globals, defined)
        (function,) = defined.values()
        return function


@functools.lru_cache(maxsize=256)
def _stem(hint: str) -> str:
    stem = re.sub("[^A-Za-z0-9]", "_", hint[-40:]).strip("_")
    return stem if stem[:1].isalpha() else f"v{stem}"
