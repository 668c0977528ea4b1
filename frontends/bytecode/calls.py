"""Decide how each call is made: by a rule, by the recorder, by interpreting it, or not at all."""

from __future__ import annotations

import inspect
from types import BuiltinFunctionType, FunctionType, MethodType, MethodWrapperType
from typing import TYPE_CHECKING, Any

import torch

from sferic.frontends.bytecode import generators
from sferic.frontends.bytecode.decoder import NULL, UnknownOpcode
from sferic.frontends.bytecode.deferred import Scrubber, Text, visible_type
from sferic.frontends.bytecode.frames import Frame, routine_of
from sferic.frontends.bytecode.intercepts import DECLINE, FAMILIES, FRAME_READERS, RULES
from sferic.frontends.bytecode.kinds import ATOMS, C_METHODS, TENSORS, Kind, is_free_builtin, kind_of
from sferic.frontends.bytecode.protocols import attributes
from sferic.frontends.bytecode.sites import called_from
from sferic.frontends.bytecode.tensors import is_symbolic
from sferic.frontends.guards.boundary import GuardKind
from sferic.frontends.guards.paths import MISSING, Attribute, Constant, Item

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_NUMBER_HOOKS = ("__index__", "__int__", "__float__", "__torch_function__", "__array__", "__getitem__")


def start(vm: Interpreter, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """The result of a call, or a frame that will return it."""
    if vm.recording:
        vm.notice_failure()
    if not vm.recording:
        return _start_unrecorded(vm, function, args, kwargs)
    function, args = _unbind(vm, function, args)
    if type(function) in C_METHODS and not (args and issubclass(visible_type(args[0]), function.__objclass__)):
        return function(*args, **kwargs)  # raises
    is_python = type(function) is FunctionType
    if entry := RULES.get(id(function)):
        vm.outside.pin(function)
    elif is_python and (entry := RULES.get(id(function.__code__))):
        _guard_code(vm, function)
    if entry and (result := _apply(vm, entry, function, args, kwargs)) is not DECLINE:
        return result
    if vm.recording and (handler := vm.recorder.handler(function, args)):
        vm.outside.pin(function)
        return call_torch(vm, handler, args, kwargs)
    for rule in _rules_by_family(vm, function):
        if vm.recording:
            vm.outside.pin(function)
            if (result := _apply(vm, (rule, True, function), function, args, kwargs)) is not DECLINE:
                return result
    if is_python and vm.recording:
        return enter(vm, function, args, kwargs)
    if type(function) not in (BuiltinFunctionType, *C_METHODS) and vm.recording:
        method = attributes.lookup(vm, type(function), "__call__")
        if method is MISSING:
            return function(*args, **kwargs)
        if type(method) not in C_METHODS or id(method) in RULES:
            return start(vm, attributes.bind(vm, method, function, type(function)), args, kwargs)
    return unknown(vm, function, *args, **kwargs)


def _rules_by_family(vm: Interpreter, function: Any) -> list[Any]:
    key = function.__code__ if type(function) is FunctionType else function if type(function) in C_METHODS else None
    if key is None or id(key) not in vm.families:
        vm.families[id(key)] = key, [rule for family in FAMILIES if (rule := family(function))]
    return vm.families[id(key)][1]


def _apply(vm: Interpreter, entry: tuple[Any, bool, object], function: Any, args: Args, kwargs: Kwargs) -> Any:
    rule, told, _ = entry
    try:
        return rule(vm, function, *args, **kwargs) if told else rule(vm, *args, **kwargs)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
    return DECLINE  # the arguments don't fit the rule, and the real function has the right words for that


def _unbind(vm: Interpreter, function: Any, args: Args) -> tuple[Any, Args]:
    """Make the object of a method its first argument."""
    outside = vm.outside
    while type(function) is MethodType:
        args = (outside.attribute(function, "__self__"), *args)
        function = outside.attribute(function, "__func__")
    if issubclass(type(function), BuiltinFunctionType | MethodWrapperType):
        owner = function.__self__
        for base in type(owner).__mro__ if owner is not None else ():
            method: Any = vars(base).get(function.__name__)
            if type(method) in C_METHODS and method.__get__(owner, type(owner)) == function:
                if not is_free_builtin(function):
                    outside.attribute(function, "__qualname__")
                return method, (outside.attribute(function, "__self__"), *args)
    return function, args


def unknown(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Give up on a call whose effects nobody knows, and make it."""
    module = getattr(function, "__module__", None)
    name = getattr(function, "__qualname__", None) or f"a {type(function).__qualname__} object"
    prefix = f"{module}." if type(function) is BuiltinFunctionType and module not in (None, "builtins") else ""
    vm.refuse(f"it calls {prefix}{name}, which is native code whose effects can't be recorded")
    return natively(vm, function, args, kwargs)


def natively(vm: Interpreter, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Make a call after the recording has stopped."""
    scrub = Scrubber(vm.settled)
    args, kwargs = (args, kwargs) if vm.delegate else (scrub(args), scrub(kwargs))
    call = called_from([frame.site for frame in vm.frames[:-4:-1]], function)
    handled = vm.handled()
    if handled is None:
        return call(*args, **kwargs)
    traceback = handled.__traceback__
    try:
        raise handled  # so that the callee finds it in `sys.exc_info()`
    except BaseException:
        handled.__traceback__ = traceback
        return call(*args, **kwargs)


def _start_unrecorded(vm: Interpreter, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if id(function) in FRAME_READERS and vm.frames:
        result = _apply(vm, RULES[id(function)], function, args, kwargs)
        if result is not DECLINE:
            return result
    if vm.delegate:
        choice = vm.delegate(function)
        if choice is None:
            return enter(vm, *_unbind(vm, function, args), kwargs)
        function = choice
    return natively(vm, function, args, kwargs)


def _guard_code(vm: Interpreter, function: Any) -> None:
    """Guard the code rather than the function, which may be a new closure on each call."""
    outside = vm.outside
    path = outside.paths.get(id(function))
    if path is not None and id(function) not in vm.functions:
        vm.functions[id(function)] = function
        outside.guard(GuardKind.IS, Attribute(path, "__code__"), function.__code__)
        if type(path) is not Constant:
            outside.guard(GuardKind.IS, Attribute(path, "__globals__"), function.__globals__)
        for index, cell in enumerate(function.__closure__ or ()):
            outside.register(Item(Attribute(path, "__closure__"), index), cell)
    for namespace in (function.__globals__, function.__builtins__):
        if id(namespace) not in vm.functions and vm.recording:
            vm.functions[id(namespace)] = namespace
            outside.register(Constant(namespace, ""), namespace)


def enter(vm: Interpreter, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """A frame for a call of a Python function, or the generator or coroutine that the call makes."""
    code = function.__code__
    try:
        routine = routine_of(code, id(code))
    except UnknownOpcode as error:
        vm.refuse(f"{code.co_qualname} uses the instruction {error}, which the interpreter doesn't know")
        return natively(vm, function, args, kwargs)
    _guard_code(vm, function)

    def default(position: int) -> Any:
        if position < code.co_argcount:
            defaults = attributes.builtin_field(vm, function, "__defaults__") or ()
            return defaults[position - code.co_argcount] if code.co_argcount - position <= len(defaults) else NULL
        keywords = attributes.builtin_field(vm, function, "__kwdefaults__")
        value = MISSING if keywords is None else vm.containers.get(keywords, routine.slots[position])
        return NULL if value is MISSING else value

    values = routine.bind(args, kwargs, default)
    if values is None:
        return function(*args, **kwargs)  # raises, in Python's own words, before any of the function runs
    if function.__closure__:
        values[-len(function.__closure__) :] = function.__closure__
    frame = Frame(routine, values, function.__globals__, function.__builtins__)
    return generators.wrap(vm, frame, function) if code.co_flags & _RESUMABLE else frame


def call_torch(vm: Interpreter, handler: Any, args: Args, kwargs: Kwargs | None = None) -> Any:
    """Call one of the recorder's handlers, which read the containers that they are given whole."""
    args = tuple([_opened(vm, arg) for arg in args])
    kwargs = {name: _opened(vm, arg) for name, arg in kwargs.items()} if kwargs else {}
    try:
        return handler(*args, **kwargs)
    finally:
        vm.notice_failure()


def _opened(vm: Interpreter, value: Any) -> Any:
    cls = type(value)
    if cls in TENSORS or cls in ATOMS or is_symbolic(value):
        return value
    if cls is Text:
        return vm.outside.fix(value)
    if issubclass(cls, list | tuple | dict):
        view = vm.containers.whole(value)
        old = list(dict.values(view) if issubclass(cls, dict) else view)
        new = [_opened(vm, item) for item in old]
        if all(a is b for a, b in zip(old, new, strict=True)):
            return view
        return dict(zip(view, new, strict=True)) if issubclass(cls, dict) else (tuple, list)[cls is list](new)
    if kind_of(cls) is Kind.OBJECT and not issubclass(cls, torch.Tensor | torch.Generator):
        hooks = [attributes.lookup(vm, cls, name) for name in _NUMBER_HOOKS]
        is_outside = id(value) in vm.outside.paths
        if any(type(hook) is FunctionType or (is_outside and hook is not MISSING) for hook in hooks):
            vm.refuse(f"it passes torch a {cls.__qualname__}, whose contents can't be guarded")
        vm.outside.pin(value)
    return value


def is_known(vm: Interpreter, function: Any) -> bool:
    """Whether a call of a plain function stands a chance of being recorded."""
    return type(function) is FunctionType or id(function) in RULES or bool(_rules_by_family(vm, function))
