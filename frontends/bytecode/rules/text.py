"""Rules for making text and putting it out, which freeze none of the tensors and symbolic numbers in it."""

import collections
import functools
import io
import logging
import operator
import string
import sys
import warnings
from collections.abc import Callable
from typing import Any

from sferic.frontends.bytecode import lookups, settings
from sferic.frontends.bytecode.calls import DECLINE, members, rule
from sferic.frontends.bytecode.containers import raw_items
from sferic.frontends.bytecode.deferred import DeferredText, OutsideString, current_value
from sferic.frontends.bytecode.frames import called_from
from sferic.frontends.bytecode.interpreter import Interpreter
from sferic.frontends.bytecode.kinds import ATOMS
from sferic.frontends.bytecode.protocols import items, operators, text
from sferic.frontends.bytecode.rules.pure import call_pure
from sferic.frontends.guards.boundary import GuardKind
from sferic.frontends.guards.paths import Item

_FILES = (io.TextIOWrapper, io.StringIO)


@rule(str.__add__)
def _concatenate(vm: Interpreter, callee: Any, left: Any, right: Any, /) -> Any:
    return text.compose(vm, operator.add, left, right) if isinstance(right, str) else str.__add__(left, right)


@rule(str.__eq__, str.__ne__)
def _compare(vm: Interpreter, method: Any, left: Any, right: Any, /) -> Any:
    """The guards compare the strings again, so all the strings that differ from one share a variant."""
    if not isinstance(right, str):
        return NotImplemented
    strings = left, right
    if current_value(strings) is not strings and (path := lookups.call_path(vm, method, *strings)):
        return vm.outside.read(path, method(*current_value(strings)))
    return method(*vm.outside.specialize(strings))


@rule(str.split)
def _split(vm: Interpreter, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A dotted name that changes is split again by the guards, so its parts may change too."""
    if kwargs or current_value(args) is args or not (path := lookups.call_path(vm, method, *args)):
        return call_pure(vm, method, *args, **kwargs)
    pieces = method(*current_value(args))
    vm.outside.guard(GuardKind.LENGTH, path, len(pieces))
    return [DeferredText(OutsideString(Item(path, at), piece)) for at, piece in enumerate(pieces)]


@rule(str.join)
def _join(vm: Interpreter, callee: Any, separator: Any, pieces: Any, /) -> Any:
    pieces = tuple(vm.items(pieces))
    if all(isinstance(piece, str) for piece in pieces):
        return text.compose(vm, str.join, separator, pieces)
    return separator.join(pieces)  # raises


@rule(str.__mod__)
def _interpolate(vm: Interpreter, callee: Any, template: Any, values: Any, /) -> Any:
    values = raw_items(values) if isinstance(values, tuple) else values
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


@rule(str.format)
def _format(vm: Interpreter, callee: Any, template: Any, /, *args: Any, **kwargs: Any) -> Any:
    if all(type(value) in ATOMS for value in (template, *args, *kwargs.values())):
        return settings.compute(vm, str.format, template, *args, **kwargs)
    return _Formatter(vm).fill(vm.outside.specialize(template), args, kwargs, iter(range(sys.maxsize)))


@rule(*members((list, tuple, dict), "__repr__"))
def _show_container(vm: Interpreter, method: Any, container: Any, /) -> Any:
    view = vm.containers.read_all(container)
    return text.render(
        vm, repr, dict(dict.items(view)) if isinstance(view, dict) else method.__objclass__(raw_items(view))
    )


rule(*members((set, frozenset, collections.OrderedDict, collections.deque), "__repr__"))(call_pure)


# Printing, logging and warning are done now, and later calls do them after the graph, in order.


def _apply(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def _emit(vm: Interpreter, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The arguments are frozen, or are outside objects that later calls find again."""
    output = functools.partial(function, *current_value(args, copy=True), **current_value(kwargs, copy=True))
    try:
        with vm.recorder.paused():
            result = vm.outside.rehearsal.hold_back(output) if vm.outside.rehearsal else output()
    except Exception:
        vm.refuse("printing, logging or warning raised an exception", transient=True)
        raise
    vm.outside.add_effect(functools.partial(_apply, function), args, kwargs)
    return result


def _is_outside(vm: Interpreter, stream: Any) -> bool:
    return id(stream) in vm.outside.paths


@rule(print)
def _print(vm: Interpreter, callee: Any, /, *values: Any, file: Any = None, **options: Any) -> Any:
    if file is not None and not _is_outside(vm, file):
        return DECLINE
    texts = tuple(text.render(vm, str, value) for value in values)
    return _emit(vm, print, texts, options if file is None else {"file": file, **options})


@rule(*members((*_FILES, io.IOBase.__base__), "write flush"))
def _write(vm: Interpreter, method: Any, stream: Any, /, *texts: Any) -> Any:
    if not _is_outside(vm, stream):
        return DECLINE
    frame = vm.frames[-1]
    if frame.code.decoded.instructions[frame.next][0] != "pop":  # the count that it returns is used
        vm.outside.specialize(texts)
        if vm.outside.rehearsal and texts:
            return _emit(vm, method, (stream, *texts), {}) or len(texts[0])
    return _emit(vm, method, (stream, *texts), {})


@rule(logging.Logger.isEnabledFor, logging.Logger.getEffectiveLevel, logging.getLogger)
def _query_logging(vm: Interpreter, function: Any, /, *args: Any) -> Any:
    args = vm.outside.specialize(args)
    return vm.outside.guarded_call(function, *args) if all(map(vm.outside.operand, args)) else DECLINE


@rule(vars(logging.Logger)["_log"])
def _log(vm: Interpreter, method: Any, logger: Any, /, level: Any, msg: Any, args: Any, **options: Any) -> Any:
    if not _is_outside(vm, logger) or options.get("exc_info") or options.get("stack_info"):
        return DECLINE
    if not text.can_interpolate(vm, args[0] if len(args) == 1 and type(args[0]) is not tuple else args):
        return DECLINE
    callers = [frame.site for frame in reversed(vm.frames) if frame.code.native.co_filename != logging.__file__]
    function = called_from(callers[: vm.outside.specialize(options.get("stacklevel", 1))], method)
    return _emit(vm, function, (logger, *text.freeze(vm, (level, msg, args))), text.freeze(vm, options))


@rule(warnings.warn)
def _warn(
    vm: Interpreter, warn: Any, /, message: Any, category: Any = None, stacklevel: Any = 1, **options: Any
) -> Any:
    if vm.is_catching():  # whether it raises decides what runs next
        vm.outside.guarded_call(_error_filters)
    if isinstance(message, Warning):
        message, category = text.render(vm, str, message), type(message)
    stacklevel = max(operators.as_index(vm, stacklevel), 1)
    callers = [frame.site for frame in reversed(vm.frames)][:stacklevel]
    args = (text.freeze(vm, message), category, min(stacklevel, len(callers)))
    return _emit(vm, called_from(callers, warn), args, text.freeze(vm, options))


def _error_filters() -> tuple[Any, ...]:
    return tuple(entry for entry in warnings.filters if entry[0] == "error")


@rule(warnings.catch_warnings.__enter__)
def _catch_warnings(vm: Interpreter, callee: Any, manager: Any, /) -> Any:
    if vm.getattr(manager, "_record"):
        vm.refuse("it records warnings")
    return DECLINE


@rule(*members(warnings, "_filters_mutated _filters_mutated_lock_held _acquire_lock _release_lock"))
def _note_new_filters(vm: Interpreter, function: Any, /) -> None:
    _emit(vm, function, (), {})
