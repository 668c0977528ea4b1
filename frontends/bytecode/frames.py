"""Interpreted frames, and the real objects that stand for them where native code expects a frame or a generator."""

from __future__ import annotations

import inspect
import os
import sys
import sysconfig
import types
from collections.abc import AsyncGenerator, Callable, Container, Generator, Iterator, Sequence
from functools import lru_cache, partial
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from sferic import frontends
from sferic.frontends.bytecode.decoder import NULL, Handler, decode
from sferic.frontends.bytecode.deferred import Concretizer
from sferic.frontends.guards.paths import MISSING, Marker
from sferic.ir import graph

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter

# An operation returns None to go on, a frame to call it, or one of these.
LOOP = Marker("LOOP")  # it jumped back
LEAVE = Marker("LEAVE")  # the frame returns or yields the top of its stack

# An op that has run once doesn't raise these later, on inputs of the same types.
_NEVER_FROM_DATA = ("NotImplementedError", "AttributeError", "KeyError", "ImportError", "TypeError", "StopIteration")

OPERATIONS: dict[str, Callable[..., Any]] = {}

# Frames are told apart by their files, as in any traceback.
_OURS = tuple(os.path.dirname(path) + os.sep for path in (frontends.__file__, graph.__file__))
_PACKAGE = os.path.dirname(str(sys.modules["sferic"].__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep


def operation(function: Callable[..., Any]) -> Callable[..., Any]:
    """Register `function(vm, frame, arg)` for the instruction of the same name."""
    OPERATIONS[function.__name__.removesuffix("_")] = function
    return function


class PreparedCode:
    """A code object, ready to interpret."""

    def __init__(self, code: CodeType) -> None:
        self.native = code
        self.decoded = decode(code)
        self.instructions = [(OPERATIONS[name], arg) for name, arg in self.decoded.instructions]
        self.slots = self.decoded.slots
        self.is_library = is_library(code.co_filename)
        self.first_keyword = code.co_posonlyargcount
        self.named = code.co_argcount + code.co_kwonlyargcount
        self.positions = {name: at for at, name in enumerate(self.slots[: self.named]) if at >= self.first_keyword}
        self.has_args = bool(code.co_flags & inspect.CO_VARARGS)
        self.has_kwargs = bool(code.co_flags & inspect.CO_VARKEYWORDS)
        self.lines: list[int] = []  # of each instruction

    def line(self, index: int) -> int:
        if not self.lines:
            first, spans = self.native.co_firstlineno, self.native.co_lines()
            lines = {offset: line or first for start, end, line in spans for offset in range(start, end, 2)}
            self.lines = [lines[offset] for offset in self.decoded.offsets]
        return self.lines[index]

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
        count = self.native.co_argcount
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
def prepared_code(code: CodeType, identity: int) -> PreparedCode:
    """`identity` is the code's id, which keeps apart the equal code objects of different files."""
    return PreparedCode(code)


class Frame:
    """The state of one interpreted call of one function."""

    __slots__ = (
        "before", "builtins", "code", "globals", "handled", "is_done", "keywords", "locals", "namespace",
        "next", "stack", "traceback_frame",
    )  # fmt: skip

    def __init__(
        self, code: PreparedCode, values: list[Any], globals_: dict[str, Any], builtins: dict[str, Any]
    ) -> None:
        self.code = code
        self.locals = values
        self.globals = globals_
        self.builtins = builtins
        self.stack: list[Any] = []
        self.next = 0  # the index of the next instruction
        self.keywords: tuple[str, ...] = ()  # the names of the last arguments of the coming call
        self.namespace: Any = None  # of a class body
        self.handled: BaseException | None = None  # the exception whose handler is running
        self.traceback_frame: Any = None  # the real frame that shows for this one in tracebacks
        self.is_done = False
        # For `rewind`: the stack, the keywords and the counts of effects and nodes before this instruction.
        # It is a bare tuple since every instruction makes one, and None once the instruction runs another frame.
        self.before: tuple[list[Any], tuple[str, ...], int, int] | None = None

    def take(self, count: int) -> list[Any]:
        """Pop values, and give them in the order in which they were pushed."""
        split = len(self.stack) - count
        values = self.stack[split:]
        del self.stack[split:]
        return values

    @property
    def line(self) -> int:
        return self.code.line(max(self.next - 1, 0))

    @property
    def site(self) -> CallSite:
        code = self.code.native
        return CallSite(code.co_filename, code.co_name, self.line, self.globals)


# Real frames, so that tracebacks, warnings and logs name the user's line.


def is_library(filename: str) -> bool:
    """Whether a line of this file would tell the user less than the line that called it."""
    in_standard_library = filename.startswith(_STANDARD) and "-packages" not in filename
    return in_standard_library or filename.startswith((_TORCH, _PACKAGE, *_OURS, "<frozen ", "<string>", "<attrs "))


def is_users(filename: str) -> bool:
    """Whether the file is the user's own, and no part of an installed package."""
    return not is_library(filename) and "-packages" + os.sep not in filename and not filename.startswith("<sferic")


class CallSite(NamedTuple):
    """Where an interpreted frame is at present."""

    filename: str
    name: str
    line: int
    globals: dict[str, Any]


# All on one line, so that moving the first line moves it all.
_FORWARD = (lambda _function, /, *_args, **_kwargs: _function(*_args, **_kwargs)).__code__


def _idle() -> Iterator[None]:
    yield


@lru_cache(maxsize=1024)
def _moved(template: CodeType, filename: str, name: str, line: int) -> CodeType:
    flags = template.co_flags & ~annotations.compiler_flag  # which `exec` would inherit
    return template.replace(co_flags=flags, co_filename=filename, co_name=name, co_qualname=name, co_firstlineno=line)


def called_from(sites: Sequence[CallSite], function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, as called through these frames, innermost first."""
    for filename, name, line, globals_ in sites:
        function = partial(FunctionType(_moved(_FORWARD, filename, name, line), globals_), function)
    return function


def traceback_frame(site: CallSite) -> FrameType:
    frame: FrameType = FunctionType(_moved(_idle.__code__, *site[:3]), site.globals)().gi_frame
    return frame


def without_interpreter(traceback: TracebackType | None) -> TracebackType | None:
    """The traceback less its leading entries that only show the interpreter at work."""
    while traceback is not None:
        code = traceback.tb_frame.f_code
        if not code.co_filename.startswith(_OURS) and code.co_varnames != _FORWARD.co_varnames:
            break
        traceback = traceback.tb_next
    return traceback


# Real generators.


class Yielded(NamedTuple):
    """What an asynchronous generator yields, as opposed to what passes through it while it awaits."""

    value: Any


def make_generator(vm: Interpreter, frame: Frame, function: Any) -> Any:
    """Wrap a frame in a real generator or coroutine, which native code can drive like any other."""
    flags = frame.code.native.co_flags
    result: Any
    if flags & inspect.CO_COROUTINE:
        result = _coroutine(vm, frame)
    elif flags & inspect.CO_ASYNC_GENERATOR:
        result = _asynchronous_generator(vm, frame)
    else:
        result = (_awaitable if flags & inspect.CO_ITERABLE_COROUTINE else _generator)(vm, frame)
    result.__name__, result.__qualname__ = function.__name__, function.__qualname__
    return result


def _generator(
    vm: Interpreter, frame: Frame, sent: Any = None, error: BaseException | None = None
) -> Generator[Any, Any, Any]:
    while True:
        try:
            value = [_resume(vm, frame, sent, error)]
        finally:
            sent = error = None
        if frame.is_done or type(value[0]) is Yielded:
            return value.pop()
        try:
            sent = yield value.pop()  # from a list, so that this frame doesn't keep it alive
        except BaseException as thrown:
            error = thrown


_awaitable = types.coroutine(types.FunctionType(_generator.__code__, globals(), None, _generator.__defaults__))


async def _coroutine(vm: Interpreter, frame: Frame) -> Any:
    return await _awaitable(vm, frame)


async def _asynchronous_generator(vm: Interpreter, frame: Frame) -> AsyncGenerator[Any, Any]:
    sent, error = None, None
    while type(result := await _awaitable(vm, frame, sent, error)) is Yielded:
        try:
            sent, error = (yield result.value), None
        except BaseException as thrown:
            sent, error = None, thrown


def _resume(vm: Interpreter, frame: Frame, sent: Any, error: BaseException | None) -> Any:
    if not vm.recording and vm.has_recorded:
        concretize = Concretizer(vm.outside_ids)
        concretize(frame.locals)
        concretize(frame.stack)
    if frame.next == 0:
        return vm.run(frame)
    name, end = frame.code.decoded.instructions[frame.next - 2]
    if error is not None and name == "send":
        try:
            if (value := _pass_on(vm, frame.stack[-1], error)) is not MISSING:
                return value
        except StopIteration as stop:
            frame.stack.pop()
            frame.next, sent, error = end, stop.value, None
        except BaseException as raised:
            error = raised
    frame.stack.append(sent)
    try:
        return vm.run(frame, error)
    finally:
        del error  # or this frame and the traceback would keep each other, and the whole recording, alive


def _pass_on(vm: Interpreter, delegate: Any, error: BaseException) -> Any:
    """Throw into the iterator of a `yield from` or an `await`, and give what it yields; MISSING if it takes no part."""
    is_closing = isinstance(error, GeneratorExit)
    method = vm.getattr(delegate, "close" if is_closing else "throw", None)
    value = MISSING if method is None else vm.call(method, () if is_closing else (error,))
    return MISSING if is_closing else value
