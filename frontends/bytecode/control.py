"""The instructions that change the flow of control: jumps, calls, generators, exceptions, imports and `match`."""

import inspect
import sys
from types import CellType, CoroutineType, FunctionType, GeneratorType
from typing import Any

from sferic.frontends.bytecode import calls
from sferic.frontends.bytecode.decoder import NULL
from sferic.frontends.bytecode.deferred import current_value, visible_type
from sferic.frontends.bytecode.frames import LEAVE, LOOP, Frame, Yielded, operation
from sferic.frontends.bytecode.interpreter import Interpreter
from sferic.frontends.bytecode.protocols import attributes, items, iteration, operators
from sferic.frontends.guards.paths import MISSING

_SEQUENCE, _MAPPING, _MATCHES_ITSELF = 1 << 5, 1 << 6, 1 << 22  # flags of a type


@operation
def jump(vm: Interpreter, frame: Frame, target: int) -> Any:
    is_back, frame.next = target < frame.next, target
    return LOOP if is_back else None


@operation
def jump_if_true(vm: Interpreter, frame: Frame, target: int) -> Any:
    return jump(vm, frame, target) if operators.truth(vm, frame.stack.pop()) else None


@operation
def jump_if_false(vm: Interpreter, frame: Frame, target: int) -> Any:
    return None if operators.truth(vm, frame.stack.pop()) else jump(vm, frame, target)


@operation
def jump_if_none(vm: Interpreter, frame: Frame, target: int) -> Any:
    return jump(vm, frame, target) if frame.stack.pop() is None else None


@operation
def jump_if_not_none(vm: Interpreter, frame: Frame, target: int) -> Any:
    return None if frame.stack.pop() is None else jump(vm, frame, target)


@operation
def get_iter(vm: Interpreter, frame: Frame, _: int) -> None:
    frame.stack.append(iteration.iterate(vm, frame.stack.pop()))


@operation
def for_iter(vm: Interpreter, frame: Frame, end: int) -> None:
    value = iteration.advance(vm, frame.stack[-1])
    if value is MISSING:
        frame.stack.pop()
        frame.next = end
    else:
        frame.stack.append(value if vm.recording or not vm.has_recorded else current_value(value))


# Functions and calls.


@operation
def make_function(vm: Interpreter, frame: Frame, _: int) -> None:
    code = frame.stack.pop()
    frame.stack.append(FunctionType(code, frame.globals, closure=tuple(CellType() for _ in code.co_freevars)))


@operation
def set_function_part(vm: Interpreter, frame: Frame, name: str) -> None:
    value, function = frame.take(2)
    if name == "__closure__":
        function = FunctionType(function.__code__, frame.globals, closure=value)
    else:
        is_flat = name == "__annotations__" and type(value) is tuple
        setattr(function, name, dict(zip(value[::2], value[1::2], strict=True)) if is_flat else value)
    frame.stack.append(function)


def _call(vm: Interpreter, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Frame | None:
    """Under the arguments lie a callable and a NULL, in either order, or a callable and its first argument."""
    second, first = frame.stack.pop(), frame.stack.pop()
    if first is NULL:
        first = second
    elif second is not NULL:
        args = (second, *args)
    result = calls.start(vm, first, args, kwargs)
    if type(result) is Frame:
        return result
    frame.stack.append(result)
    return None


@operation
def name_keywords(vm: Interpreter, frame: Frame, _: int) -> None:
    frame.keywords = frame.stack.pop()


@operation
def call(vm: Interpreter, frame: Frame, count: int) -> Frame | None:
    names, frame.keywords = frame.keywords, ()
    kwargs = dict(zip(names, frame.take(len(names)), strict=True)) if names else {}
    return _call(vm, frame, tuple(frame.take(count - len(names))), kwargs)


def _callee(pair: list[Any]) -> str:
    function = pair[pair[0] is NULL]
    module = getattr(function, "__module__", None)
    name = getattr(function, "__qualname__", None)
    if name is None:
        return str(function)
    return f"{name}()" if module in (None, "builtins") else f"{module}.{name}()"


@operation
def call_unpacked(vm: Interpreter, frame: Frame, _: int) -> Frame | None:
    args, kwargs = frame.take(2)
    if type(args) is not tuple:
        if not iteration.is_iterable(vm, args):
            name = attributes.type_name(args)
            raise TypeError(f"{_callee(frame.stack[-2:])} argument after * must be an iterable, not {name}")
        args = tuple(iteration.each(vm, args))
    kwargs = {} if kwargs is NULL else vm.containers.read_all(kwargs)
    if not all(isinstance(name, str) for name in kwargs):
        raise TypeError("keywords must be strings")
    return _call(vm, frame, args, kwargs)


@operation
def dict_merge(vm: Interpreter, frame: Frame, depth: int) -> None:
    mapping = frame.stack.pop()
    pairs, keywords, callee = items.pairs(vm, mapping), frame.stack[-depth], frame.stack[-depth - 3 : -depth - 1]
    if pairs is None:
        raise TypeError(f"{_callee(callee)} argument after ** must be a mapping, not {attributes.type_name(mapping)}")
    for name, value in pairs:
        if vm.containers.has(keywords, name):
            raise TypeError(f"{_callee(callee)} got multiple values for keyword argument {name!r}")
        vm.containers.put(keywords, name, value)


@operation
def call_super(vm: Interpreter, frame: Frame, is_explicit: int) -> None:
    function, *args = frame.take(3)
    frame.stack.append(vm.call(function, tuple(args) if is_explicit or function is super else ()))


@operation
def return_value(vm: Interpreter, frame: Frame, _: int) -> Any:
    frame.is_done = True
    return LEAVE


# Generators and coroutines.


@operation
def yield_value(vm: Interpreter, frame: Frame, _: int) -> Any:
    return LEAVE


@operation
def async_gen_wrap(vm: Interpreter, frame: Frame, _: int) -> None:
    frame.stack.append(Yielded(frame.stack.pop()))


@operation
def get_yield_from_iter(vm: Interpreter, frame: Frame, _: int) -> None:
    if type(frame.stack[-1]) is not CoroutineType:
        get_iter(vm, frame, 0)


@operation
def send(vm: Interpreter, frame: Frame, end: int) -> None:
    value, receiver = frame.stack.pop(), frame.stack[-1]
    try:
        if value is None and type(receiver) is not CoroutineType:
            frame.stack.append(attributes.call_special(vm, receiver, "__next__"))
        else:
            frame.stack.append(vm.call(vm.getattr(receiver, "send"), (value,)))
    except StopIteration as stop:
        frame.stack[-1], frame.next = stop.value, end


@operation
def cleanup_throw(vm: Interpreter, frame: Frame, _: int) -> None:
    """A delegate that ends while something is thrown into it is dealt with as the generator resumes."""
    raise frame.stack.pop()


def _special(vm: Interpreter, owner: Any, name: str, message: str) -> Any:
    method = attributes.lookup(vm, visible_type(owner), name)
    if method is MISSING:
        raise TypeError(message.format(attributes.type_name(owner)))
    return attributes.bind(vm, method, owner, type(owner))


@operation
def get_awaitable(vm: Interpreter, frame: Frame, _: int) -> None:
    value = frame.stack[-1]
    is_marked = type(value) is GeneratorType and value.gi_code.co_flags & inspect.CO_ITERABLE_COROUTINE
    if type(value) is not CoroutineType and not is_marked:
        frame.stack[-1] = vm.call(_special(vm, value, "__await__", "object {} can't be used in 'await' expression"))


@operation
def get_aiter(vm: Interpreter, frame: Frame, _: int) -> None:
    message = "'async for' requires an object with __aiter__ method, got {}"
    frame.stack.append(vm.call(_special(vm, frame.stack.pop(), "__aiter__", message)))


@operation
def get_anext(vm: Interpreter, frame: Frame, _: int) -> None:
    message = "'async for' requires an iterator with __anext__ method, got {}"
    frame.stack.append(vm.call(_special(vm, frame.stack[-1], "__anext__", message)))
    get_awaitable(vm, frame, 0)


@operation
def end_async_for(vm: Interpreter, frame: Frame, _: int) -> None:
    error = frame.take(2)[1]
    if not isinstance(error, StopAsyncIteration):
        raise error


# Exceptions and `with`.


def _exception(vm: Interpreter, value: Any, message: str) -> Any:
    if isinstance(value, type) and issubclass(value, BaseException):
        value = vm.call(value)
    if not isinstance(value, BaseException):
        raise TypeError(message)
    return value


@operation
def raise_varargs(vm: Interpreter, frame: Frame, count: int) -> None:
    if count == 0:
        if (handled := vm.handled()) is not None:
            raise handled
        vm.refuse("it raises again an exception that its caller is handling", transient=True)
        raise
    value, *causes = frame.take(count)
    error = _exception(vm, value, "exceptions must derive from BaseException")
    for cause in causes:
        message = "exception causes must derive from BaseException"
        error.__cause__ = None if cause is None else _exception(vm, cause, message)
    vm.chain(error)
    frame.traceback_frame = None  # a new entry of the traceback
    raise error


@operation
def reraise(vm: Interpreter, frame: Frame, _: int) -> None:
    raise frame.stack.pop()


@operation
def push_exc_info(vm: Interpreter, frame: Frame, _: int) -> None:
    frame.stack.insert(-1, frame.handled)
    frame.handled = frame.stack[-1]


@operation
def pop_except(vm: Interpreter, frame: Frame, _: int) -> None:
    frame.handled = frame.stack.pop()


def _matches(error: BaseException | None, wanted: Any) -> bool:
    classes = wanted if isinstance(wanted, tuple) else (wanted,)
    if not all(isinstance(cls, type) and issubclass(cls, BaseException) for cls in classes):
        raise TypeError("catching classes that do not inherit from BaseException is not allowed")
    return any(cls in type(error).__mro__ for cls in classes)


@operation
def check_exc_match(vm: Interpreter, frame: Frame, _: int) -> None:
    wanted = frame.stack.pop()
    frame.stack.append(_matches(frame.stack[-1], wanted))


@operation
def check_eg_match(vm: Interpreter, frame: Frame, _: int) -> None:
    error, wanted = frame.take(2)
    is_group = isinstance(error, BaseExceptionGroup)
    if _matches(error, wanted):
        match, rest = error if is_group else BaseExceptionGroup("", (error,)), None
    else:
        match, rest = error.split(wanted) if is_group else (None, error)
    frame.stack += [rest, match]
    if match is not None:
        frame.handled = match


def _manager_method(vm: Interpreter, manager: Any, name: str) -> Any:
    protocol = "asynchronous context manager" if name.startswith("__a") else "context manager"
    missed = f" (missed {name} method)" if "exit" in name else ""
    return _special(vm, manager, name, f"{{!r}} object does not support the {protocol} protocol{missed}")


@operation
def load_special(vm: Interpreter, frame: Frame, name: str) -> None:
    frame.stack.append(_manager_method(vm, frame.stack.pop(), name))


@operation
def enter(vm: Interpreter, frame: Frame, names: tuple[str, str]) -> None:
    manager = frame.stack.pop()
    opening, closing = (_manager_method(vm, manager, name) for name in names)
    frame.stack += [closing, vm.call(opening)]


@operation
def exit_with_error(vm: Interpreter, frame: Frame, depth: int) -> None:
    error = frame.stack[-1]
    frame.stack.append(vm.call(frame.stack[-depth], (type(error), error, error.__traceback__)))


# Imports.


@operation
def import_name(vm: Interpreter, frame: Frame, name: str) -> None:
    level, names = frame.take(2)
    function = vm.containers.get(frame.builtins, "__import__")
    frame.stack.append(vm.call(function, (name, frame.globals, None, names, level)))


@operation
def import_from(vm: Interpreter, frame: Frame, name: str) -> None:
    module = frame.stack[-1]
    value = attributes.find(vm, module, name)
    if value is MISSING:
        value = vm.outside.guarded_call(dict.get, _modules(vm), f"{module.__name__}.{name}", None) or MISSING
    if value is MISSING:
        path = getattr(module, "__file__", None)
        message = f"cannot import name {name!r} from {module.__name__!r} ({path or 'unknown location'})"
        raise ImportError(message, name=module.__name__, path=path)
    frame.stack.append(value)


def _modules(vm: Interpreter) -> Any:
    return vm.getattr(sys, "modules")


# `match`.


@operation
def match_sequence(vm: Interpreter, frame: Frame, _: int) -> None:
    frame.stack.append(bool(visible_type(frame.stack[-1]).__flags__ & _SEQUENCE))


@operation
def match_mapping(vm: Interpreter, frame: Frame, _: int) -> None:
    frame.stack.append(bool(visible_type(frame.stack[-1]).__flags__ & _MAPPING))


def _all_found(values: Any) -> tuple[Any, ...] | None:
    found = []
    for value in values:
        if value is MISSING:
            return None
        found.append(value)
    return tuple(found)


@operation
def match_keys(vm: Interpreter, frame: Frame, _: int) -> None:
    subject, keys = frame.stack[-2:]
    get = vm.getattr(subject, "get")
    frame.stack.append(_all_found(vm.call(get, (key, MISSING)) for key in keys))


@operation
def match_class(vm: Interpreter, frame: Frame, count: int) -> None:
    subject, cls, keywords = frame.take(3)
    if not isinstance(cls, type):
        raise TypeError("called match pattern must be a class")
    if not vm.call(isinstance, (subject, cls)):
        frame.stack.append(None)
        return
    positional = vm.getattr(cls, "__match_args__", None) if count else ()
    itself = (subject,) if positional is None and cls.__flags__ & _MATCHES_ITSELF else ()
    if count > (allowed := len(itself or positional or ())):
        plural = "" if allowed == 1 else "s"
        raise TypeError(f"{cls.__name__}() accepts {allowed} positional sub-pattern{plural} ({count} given)")
    found = _all_found(attributes.find(vm, subject, name) for name in (*(positional or ())[:count], *keywords))
    frame.stack.append(None if found is None else itself + found)
