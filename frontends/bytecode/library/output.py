"""Printing, logging and warning: done now, and logged, so that later calls do them after the graph, in order."""

from __future__ import annotations

import functools
import io
import logging
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sferic.frontends.bytecode.deferred import current
from sferic.frontends.bytecode.intercepts import DECLINE, intercept, members
from sferic.frontends.bytecode.protocols import operators, text
from sferic.frontends.bytecode.sites import called_from

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter

_FILES = (io.TextIOWrapper, io.StringIO)


def _apply(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def _emit(vm: Interpreter, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The arguments are frozen, or are outside objects that later calls find again."""
    try:
        with vm.recorder.paused():
            result = function(*current(args, copy=True), **current(kwargs, copy=True))
    except Exception:
        vm.refuse("printing, logging or warning raised an exception", transient=True)
        raise
    vm.defer(functools.partial(_apply, function), args, kwargs)
    return result


def _is_outside(vm: Interpreter, stream: Any) -> bool:
    return id(stream) in vm.outside.paths


@intercept(print)
def _print(vm: Interpreter, /, *values: Any, file: Any = None, **options: Any) -> Any:
    if file is not None and not _is_outside(vm, file):
        return DECLINE
    texts = tuple(text.render(vm, str, value) for value in values)
    return _emit(vm, print, texts, options if file is None else {"file": file, **options})


@intercept(*members((*_FILES, io.IOBase.__base__), "write flush"), told=True)
def _write(vm: Interpreter, method: Any, stream: Any, /, *texts: Any) -> Any:
    if not _is_outside(vm, stream):
        return DECLINE
    frame = vm.frames[-1]
    if frame.routine.decoded.instructions[frame.next][0] != "pop":  # the count that it returns is used
        vm.outside.fix(texts)
    return _emit(vm, method, (stream, *texts), {})


@intercept(logging.Logger.isEnabledFor, logging.Logger.getEffectiveLevel, logging.getLogger, told=True)
def _ask_logging(vm: Interpreter, function: Any, /, *args: Any) -> Any:
    args = vm.outside.fix(args)
    return vm.outside.ask(function, *args) if all(map(vm.outside.operand, args)) else DECLINE


@intercept(vars(logging.Logger)["_log"], told=True)
def _log(vm: Interpreter, method: Any, logger: Any, /, level: Any, msg: Any, args: Any, **options: Any) -> Any:
    if not _is_outside(vm, logger) or options.get("exc_info") or options.get("stack_info"):
        return DECLINE
    if not text.can_interpolate(vm, args[0] if len(args) == 1 and type(args[0]) is not tuple else args):
        return DECLINE
    callers = [frame.site for frame in reversed(vm.frames) if frame.routine.code.co_filename != logging.__file__]
    function = called_from(callers[: vm.outside.fix(options.get("stacklevel", 1))], method)
    return _emit(vm, function, (logger, *text.freeze(vm, (level, msg, args))), text.freeze(vm, options))


@intercept(warnings.warn, told=True)
def _warn(
    vm: Interpreter, warn: Any, /, message: Any, category: Any = None, stacklevel: Any = 1, **options: Any
) -> Any:
    if vm.is_catching():  # whether it raises decides what runs next
        vm.outside.ask(_error_filters)
    if isinstance(message, Warning):
        message, category = text.render(vm, str, message), type(message)
    stacklevel = max(operators.as_index(vm, stacklevel), 1)
    callers = [frame.site for frame in reversed(vm.frames)][:stacklevel]
    args = (text.freeze(vm, message), category, min(stacklevel, len(callers)))
    return _emit(vm, called_from(callers, warn), args, text.freeze(vm, options))


def _error_filters() -> tuple[Any, ...]:
    return tuple(entry for entry in warnings.filters if entry[0] == "error")


@intercept(warnings.catch_warnings.__enter__)
def _catch_warnings(vm: Interpreter, manager: Any, /) -> Any:
    if vm.getattr(manager, "_record"):
        vm.refuse("it records warnings")
    return DECLINE


@intercept(*members(warnings, "_filters_mutated _filters_mutated_lock_held _acquire_lock _release_lock"), told=True)
def _note_new_filters(vm: Interpreter, function: Any, /) -> None:
    _emit(vm, function, (), {})
