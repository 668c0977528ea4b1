"""Wrap an interpreted frame in a real generator or coroutine, which native code can drive like any other."""

from __future__ import annotations

import inspect
import types
from collections.abc import AsyncGenerator, Generator
from typing import TYPE_CHECKING, Any, NamedTuple

from sferic.frontends.bytecode.deferred import Scrubber
from sferic.frontends.bytecode.frames import Frame
from sferic.frontends.guards.paths import MISSING

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter


class Yielded(NamedTuple):
    """What an asynchronous generator yields, as opposed to what passes through it while it awaits."""

    value: Any


def wrap(vm: Interpreter, frame: Frame, function: Any) -> Any:
    flags = frame.routine.code.co_flags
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
    if not vm.recording and not vm.delegate:
        scrub = Scrubber(vm.settled)
        scrub(frame.locals), scrub(frame.stack)
    if frame.next == 0:
        return vm.run(frame)
    name, end = frame.routine.decoded.instructions[frame.next - 2]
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
    return vm.run(frame, error)


def _pass_on(vm: Interpreter, delegate: Any, error: BaseException) -> Any:
    """Throw into the iterator of a `yield from` or an `await`, and give what it yields; MISSING if it takes no part."""
    is_closing = isinstance(error, GeneratorExit)
    method = vm.getattr(delegate, "close" if is_closing else "throw", None)
    value = MISSING if method is None else vm.call(method, () if is_closing else (error,))
    return MISSING if is_closing else value
