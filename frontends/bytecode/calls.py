"""Decide how each call is made: by its rule, by a family's rule, by interpreting it, or natively after a refusal.

The table of rules is here. `rules/` fills it, and says how to write one.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, MethodWrapperType
from typing import TYPE_CHECKING, Any, TypeVar

from sferic.frontends.bytecode.decoder import NULL, UnknownOpcode
from sferic.frontends.bytecode.deferred import Concretizer, visible_type
from sferic.frontends.bytecode.frames import Frame, called_from, make_generator, prepared_code
from sferic.frontends.bytecode.kinds import C_METHODS, is_free_builtin
from sferic.frontends.bytecode.protocols import attributes
from sferic.frontends.guards.boundary import GuardKind
from sferic.frontends.guards.paths import MISSING, Attribute, Constant, Item, Marker

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Rule = Callable[..., Any]  # `rule(vm, callee, *args, **kwargs)` gives the result, a frame that will, or DECLINE
Family = Callable[[Any], Rule | None]  # gives the rule for a callable, if it is one of the family
R = TypeVar("R", bound=Rule)

DECLINE: Any = Marker("DECLINE")  # from a rule: go on as if this rule didn't exist

RULES: dict[int, Rule] = {}  # by id, since callables needn't be hashable
REGISTERED: list[tuple[object, Rule]] = []  # keeps each callable alive, so that no id is used again
_FAMILIES: list[Family] = []
_FRAME_READERS: set[int] = set()
AT_BARRIERS: set[int] = set()

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def rule(*callables: object, reads_frame: bool = False, at_barriers: bool = False) -> Callable[[R], R]:
    """Register the one rule of these callables. A method is given unbound; a code object stands for its functions.

    A call whose arguments don't fit the rule's signature is declined. A callable that `reads_frame`, as `locals` does,
    gets its rule even after the recording has stopped, since its caller's frame isn't a real one. With
    `at_barriers`, the rule also makes the call on each later run of a function that is split there.
    """

    def register(function: R) -> R:
        for target in callables:
            RULES[id(target)] = function
            REGISTERED.append((target, function))
            if reads_frame:
                _FRAME_READERS.add(id(target))
            if at_barriers:
                AT_BARRIERS.add(id(target))
        return function

    return register


def family(find: Family, first: bool = False) -> Family:
    """Register a function that finds the rule for callables that are too many to list, or not imported yet."""
    _FAMILIES.insert(0 if first else len(_FAMILIES), find)
    return find


def members(owners: object, names: str) -> list[Any]:
    """The members of these classes or modules that they define themselves, in this version of Python."""
    spaces = map(vars, owners if isinstance(owners, tuple) else (owners,))
    return [space[name] for space in spaces for name in names.split() if name in space]


def inner_code(factory: Callable[..., Any]) -> list[CodeType]:
    """The code of the functions that this one defines, which stands for all their closures in a rule."""
    return [constant for constant in factory.__code__.co_consts if type(constant) is CodeType]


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
    if own := RULES.get(id(function)):
        vm.outside.guard_identity(function)
    elif is_python and (own := RULES.get(id(function.__code__))):
        _guard_code(vm, function)
    if own and (result := apply_rule(vm, own, function, args, kwargs)) is not DECLINE:
        return result
    for found in _family_rules(vm, function):
        if vm.recording:
            vm.outside.guard_identity(function)
            if (result := apply_rule(vm, found, function, args, kwargs)) is not DECLINE:
                return result
    if is_python and vm.recording:
        return enter(vm, function, args, kwargs)
    if type(function) not in (BuiltinFunctionType, *C_METHODS) and vm.recording:
        method = attributes.lookup(vm, type(function), "__call__")
        if method is MISSING:
            return function(*args, **kwargs)  # raises
        if type(method) not in C_METHODS or id(method) in RULES:
            return start(vm, attributes.bind(vm, method, function, type(function)), args, kwargs)
    return call_unknown(vm, function, *args, **kwargs)


def is_known(vm: Interpreter, function: Any) -> bool:
    """Whether a call of a plain function stands a chance of being recorded."""
    return type(function) is FunctionType or id(function) in RULES or any(_family_rules(vm, function))


def has_rule(vm: Interpreter, function: FunctionType) -> bool:
    return id(function) in RULES or id(function.__code__) in RULES or any(_family_rules(vm, function))


def _family_rules(vm: Interpreter, function: Any) -> Iterable[Rule]:
    found = (rule for find in _FAMILIES if (rule := find(function)))
    key = function.__code__ if type(function) is FunctionType else function if type(function) in C_METHODS else None
    if key is None:
        return found
    if id(key) not in vm.families:
        vm.families[id(key)] = key, list(found)
    return vm.families[id(key)][1]


def apply_rule(vm: Interpreter, rule: Rule, function: Any, args: Args, kwargs: Kwargs) -> Any:
    try:
        return rule(vm, function, *args, **kwargs)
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


def call_unknown(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Give up on a call whose effects nobody knows, and make it."""
    module = getattr(function, "__module__", None)
    name = getattr(function, "__qualname__", None) or f"a {type(function).__qualname__} object"
    prefix = f"{module}." if type(function) is BuiltinFunctionType and module not in (None, "builtins") else ""
    refuse = vm.refuse if function is sys._getframe else vm.refuse_opaque  # only real frames can answer it
    refuse(f"it calls {prefix}{name}, which is native code whose effects can't be recorded")
    return call_unrecorded(vm, function, args, kwargs)


def call_unrecorded(vm: Interpreter, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Make a call after the recording has stopped."""
    if vm.has_recorded:
        args, kwargs = Concretizer(vm.outside_ids)((args, kwargs))
    return call_while_handling(vm, called_from([frame.site for frame in vm.frames[:-4:-1]], function), args, kwargs)


def call_while_handling(vm: Interpreter, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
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
    if id(function) in _FRAME_READERS and vm.frames:
        result = apply_rule(vm, RULES[id(function)], function, args, kwargs)
        if result is not DECLINE:
            return result
    return (vm.driver.start if vm.driver else call_unrecorded)(vm, function, args, kwargs)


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
        prepared = prepared_code(code, id(code))
    except UnknownOpcode as error:
        vm.refuse(f"{code.co_qualname} uses the instruction {error}, which the interpreter doesn't know")
        return call_unrecorded(vm, function, args, kwargs)
    _guard_code(vm, function)
    if vm.recording:
        vm.entered.add(id(code))
    elif vm.driver:
        prepared = vm.driver.plan.split(prepared).served

    def default(position: int) -> Any:
        if position < code.co_argcount:
            defaults = attributes.builtin_field(vm, function, "__defaults__") or ()
            return defaults[position - code.co_argcount] if code.co_argcount - position <= len(defaults) else NULL
        keywords = attributes.builtin_field(vm, function, "__kwdefaults__")
        value = MISSING if keywords is None else vm.containers.get(keywords, prepared.slots[position])
        return NULL if value is MISSING else value

    values = prepared.bind(args, kwargs, default)
    if values is None:
        return function(*args, **kwargs)  # raises, in Python's own words, before any of the function runs
    if function.__closure__:
        values[-len(function.__closure__) :] = function.__closure__
    frame = Frame(prepared, values, function.__globals__, function.__builtins__)
    return make_generator(vm, frame, function) if code.co_flags & _RESUMABLE else frame
