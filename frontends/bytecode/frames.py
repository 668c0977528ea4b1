"""The state of one interpreted call of one function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container
from functools import lru_cache
from types import CodeType
from typing import Any

from sferic.frontends.bytecode.decoder import NULL, Handler, decode
from sferic.frontends.bytecode.sites import Site, is_library
from sferic.frontends.guards.paths import Marker

# An operation returns None to go on, a frame to call it, or one of these.
LOOP = Marker("LOOP")  # it jumped back
LEAVE = Marker("LEAVE")  # the frame returns or yields the top of its stack

# An op that has run once doesn't raise these later, on inputs of the same types.
_NEVER_FROM_DATA = ("NotImplementedError", "AttributeError", "KeyError", "ImportError", "TypeError", "StopIteration")

OPERATIONS: dict[str, Callable[..., Any]] = {}


def operation(function: Callable[..., Any]) -> Callable[..., Any]:
    """Register `function(vm, frame, arg)` for the instruction of the same name."""
    OPERATIONS[function.__name__.removesuffix("_")] = function
    return function


class Routine:
    """A code object, ready to interpret."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.decoded = decode(code)
        self.instructions = [(OPERATIONS[name], arg) for name, arg in self.decoded.instructions]
        self.slots = self.decoded.slots
        self.is_library = is_library(code.co_filename)
        self.first_keyword = code.co_posonlyargcount
        self.named = code.co_argcount + code.co_kwonlyargcount
        self.positions = {name: at for at, name in enumerate(self.slots[: self.named]) if at >= self.first_keyword}
        self.has_args = bool(code.co_flags & inspect.CO_VARARGS)
        self.has_kwargs = bool(code.co_flags & inspect.CO_VARKEYWORDS)
        self.lines: dict[int, int] = {}

    def line(self, index: int) -> int:
        if not self.lines:
            first, spans = self.code.co_firstlineno, self.code.co_lines()
            self.lines = {offset: line or first for start, end, line in spans for offset in range(start, end, 2)}
        return self.lines[self.decoded.offsets[index]]

    def handler(self, index: int) -> Handler | None:
        return next((handler for handler in self.decoded.handlers if handler.start <= index < handler.end), None)

    def catches(self, index: int, harmless: Container[str] = _NEVER_FROM_DATA) -> bool:
        """Whether an error here could reach an `except` clause that names more than the `harmless` classes."""
        seen = set()
        while (handler := self.handler(index)) and handler not in seen:
            seen.add(handler)
            index = handler.target
            if self.decoded.instructions[index][0] == "push_exc_info" and self._has_clause(index + 1, harmless):
                return True
        return False

    def _has_clause(self, index: int, harmless: Container[str]) -> bool:
        instructions, is_harmless = self.decoded.instructions, True
        if instructions[index][0] == "pop":  # a bare `except`
            return True
        for at, (name, arg) in enumerate(instructions[index : index + 40], index):
            if name == "check_exc_match" and is_harmless:
                return self._has_clause(instructions[at + 1][1], harmless)
            if name in ("check_exc_match", "check_eg_match"):
                return True
            if name in ("reraise", "push_exc_info", "exit_with_error"):
                break
            is_harmless &= name == "build_tuple" or (name == "load_global" and arg in harmless)
        return False

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any], default: Callable[[int], Any]) -> list[Any] | None:
        """The first values of the slots, or None if the arguments don't fit. `default` gives a value or NULL."""
        count = self.code.co_argcount
        if len(args) > count and not self.has_args:
            return None
        values = [*args[:count], *[NULL] * (len(self.slots) - min(len(args), count))]
        spare = {}
        for name, value in kwargs.items():
            position = self.positions.get(name)
            if position is None and self.has_kwargs:
                spare[name] = value
            elif position is None or values[position] is not NULL:
                return None
            else:
                values[position] = value
        for position in range(min(len(args), count), self.named):
            if values[position] is NULL:
                values[position] = default(position)
                if values[position] is NULL:
                    return None
        if self.has_args:
            values[self.named] = args[count:]
        if self.has_kwargs:
            values[self.named + self.has_args] = spare
        return values


@lru_cache(maxsize=4096)
def routine_of(code: CodeType, identity: int) -> Routine:
    """Equal code objects can come from different files, hence the `identity`."""
    return Routine(code)


class Frame:
    __slots__ = (
        "before", "builtins", "globals", "handled", "is_done", "keywords", "locals", "namespace", "next", "routine",
        "stack", "stand_in",
    )  # fmt: skip

    def __init__(self, routine: Routine, values: list[Any], globals_: dict[str, Any], builtins: dict[str, Any]) -> None:
        self.routine = routine
        self.locals = values
        self.globals = globals_
        self.builtins = builtins
        self.stack: list[Any] = []
        self.next = 0  # the index of the next instruction
        self.keywords: tuple[str, ...] = ()  # the names of the last arguments of the coming call
        self.namespace: Any = None  # of a class body
        self.handled: BaseException | None = None  # the exception whose handler is running
        self.stand_in: Any = None  # the real frame that shows for this one in tracebacks
        self.is_done = False
        # The stack, keywords, and counts of effects and nodes before this instruction; None once it runs a frame.
        self.before: tuple[list[Any], tuple[str, ...], int, int] | None = None

    @property
    def line(self) -> int:
        return self.routine.line(max(self.next - 1, 0))

    @property
    def site(self) -> Site:
        code = self.routine.code
        return Site(code.co_filename, code.co_name, self.line, self.globals)
