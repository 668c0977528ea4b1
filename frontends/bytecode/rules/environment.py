"""Rules for the state of the process: context variables, imports, clocks, locks and weak references."""

import builtins
import contextlib
import contextvars
import importlib
import os
import sys
import threading
import time
import weakref
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Parameter

from sferic.frontends.bytecode.calls import DECLINE, members, rule
from sferic.frontends.bytecode.deferred import current_value
from sferic.frontends.bytecode.interpreter import Interpreter, Opacity
from sferic.frontends.bytecode.outside import SideEffect
from sferic.frontends.guards.paths import MISSING, CallResult, Constant

_LOCKS = (type(threading.Lock()), type(threading.RLock()))


@rule(
    *members(sys, "getrecursionlimit gettrace getprofile is_finalizing"),
    *members(os, "getpid getcwd cpu_count"),
    *members(threading, "get_ident"),
)
def _look_up(vm: Interpreter, function: Any, /, *args: Any) -> Any:
    return vm.outside.guarded_call(function, *args, may_vary=True) if all(map(vm.outside.operand, args)) else DECLINE


@rule(weakref.ref.__call__)
def _follow_reference(vm: Interpreter, function: Any, reference: Any, /) -> Any:
    if _may_be_dropped(vm, function(reference)):
        _let_go(vm)
    elif vm.outside.operand(reference):
        return vm.outside.guarded_call(function, reference, may_vary=True)
    return function(reference)


def _may_be_dropped(vm: Interpreter, target: Any) -> bool:
    """Whether the call may have removed the last reference to an object, but for those of the recording."""
    if target is None or not vm.effect_count():
        return False
    if isinstance(target, Tensor) and not isinstance(target, Parameter):  # whatever held it may have gone
        return True
    changed = [shared for shared in vm.containers.shared.values() if shared.before is not None]
    return any(target is old for shared in changed for old in shared.displaced.values())


def _let_go(vm: Interpreter) -> None:
    vm.refuse("it follows a weak reference to an object that it may have dropped", opacity=Opacity.REQUIRED)
    vm.outside.inputs.clear()


@rule(weakref.ref)
def _make_reference(vm: Interpreter, callee: Any, target: Any, callback: Any = None, /) -> Any:
    if callback is not None:  # as a weak dict does when it is first filled
        vm.refuse_tentatively("it makes a weak reference with a callback")
        return weakref.ref(target, callback)
    return vm.outside.guarded_call(weakref.ref, target) if vm.outside.operand(target) else weakref.ref(target)


@rule(*members(weakref.WeakKeyDictionary, "get __getitem__ __contains__"))
@rule(*members(weakref.WeakValueDictionary, "get __getitem__ __contains__"))
def _look_up_weakly(vm: Interpreter, method: Any, mapping: Any, key: Any, /, *default: Any) -> Any:
    if not (vm.outside.operand(mapping) and vm.outside.operand(key)) or _is_written(vm, mapping):
        return DECLINE
    if type(mapping) is weakref.WeakValueDictionary and _may_be_dropped(vm, mapping.get(key)):
        _let_go(vm)
        return method(mapping, key, *default)
    value = vm.outside.guarded_call(type(mapping).get, mapping, key, MISSING)
    if method.__name__ == "__contains__":
        return value is not MISSING
    return method(mapping, key, *default) if value is MISSING else value


def _is_written(vm: Interpreter, mapping: Any) -> bool:
    shared = vm.containers.shared.get(id(mapping.data))
    return shared is not None and shared.before is not None


@rule(*members(time, "time time_ns monotonic monotonic_ns perf_counter perf_counter_ns process_time"))
def _read_clock(vm: Interpreter, clock: Any, /) -> Any:
    """A reading before any work is an input, taken as the call begins. A later one must wait for that work."""
    if time in vm.rule_state or vm.recorder.has_tensor_ops():
        vm.refuse("it times its own work", opacity=Opacity.UNKNOWN if time in vm.rule_state else Opacity.REQUIRED)
        return clock()
    vm.rule_state[time] = True
    return vm.outside.symbolic_number(CallResult(clock, ()), clock())


# Context variables. A `set` that is undone by `reset` leaves no effect.


class _Setting(NamedTuple):
    token: Any
    value: Any
    effect: SideEffect


def _settings(vm: Interpreter) -> dict[Any, list[_Setting]]:
    """For each variable, the calls of `set` that are not undone yet."""
    stacks: dict[Any, list[_Setting]] = vm.rule_state.setdefault(contextvars, {})
    return stacks


@rule(contextvars.ContextVar.get)
def _get_variable(vm: Interpreter, callee: Any, variable: Any, /, *default: Any) -> Any:
    if stack := _settings(vm).get(variable):
        return stack[-1].value
    get = contextvars.ContextVar.get
    value = vm.outside.guarded_call(get, variable, MISSING, may_vary=True)
    if value is not MISSING or default:
        return default[0] if value is MISSING else value
    variable.get()  # raises if the variable has no default of its own
    return vm.outside.guarded_call(get, variable)


@rule(contextvars.ContextVar.set)
def _set_variable(vm: Interpreter, callee: Any, variable: Any, value: Any, /) -> Any:
    token = variable.set(current_value(value))
    if vm.outside.rehearsal:
        vm.outside.rehearsal.on_undo(id(token), _reset_unless_done, variable, token)
    vm.outside.add_effect(contextvars.ContextVar.set, variable, value)
    _settings(vm).setdefault(variable, []).append(_Setting(token, value, vm.outside.effects[-1]))
    return token


def _reset_unless_done(variable: Any, token: Any) -> None:
    with contextlib.suppress(RuntimeError):
        variable.reset(token)


@rule(contextvars.ContextVar.reset)
def _reset_variable(vm: Interpreter, callee: Any, variable: Any, token: Any, /) -> Any:
    stack = _settings(vm).get(variable)
    if not stack and vm.segment:
        vm.refuse("it resets a context variable that it has set before an opaque call", opacity=Opacity.REQUIRED)
    if not stack or stack[-1].token is not token:
        return DECLINE
    variable.reset(token)
    undone = stack.pop().effect
    vm.outside.effects[:] = [effect for effect in vm.outside.effects if effect is not undone]
    return None


@rule(builtins.__import__)
def _import(
    vm: Interpreter,
    callee: Any,
    /,
    name: str,
    globals: Any = None,
    locals: Any = None,
    fromlist: Any = (),
    level: int = 0,
) -> Any:
    """The first import runs a module, and only once. After that the name stands for an entry of `sys.modules`."""
    try:
        with vm.recorder.paused():
            module = __import__(name, globals, locals, fromlist and tuple(vm.items(fromlist)), level)
    except ImportError:
        if level == 0 and "." not in name and vm.outside.guarded_call(is_not_imported, name):
            raise
        vm.refuse(f"it fails to import {name}")
        raise
    return _imported(vm, module)


@rule(importlib.import_module)
def _import_module(vm: Interpreter, callee: Any, /, name: str, package: str | None = None) -> Any:
    try:
        with vm.recorder.paused():
            return _imported(vm, importlib.import_module(vm.outside.specialize(name), package))
    except ImportError:
        vm.refuse(f"it fails to import {name}")
        raise


def is_not_imported(name: str) -> bool:
    return name not in sys.modules


def _imported(vm: Interpreter, module: Any) -> Any:
    vm.outside.register(Constant(sys.modules, "sys.modules"), sys.modules)
    name = module.__name__
    if sys.modules.get(name) is module:
        vm.containers.get(sys.modules, name)
    return module


@rule(*members(_LOCKS, "__enter__ acquire __exit__ release locked"))
def _use_lock(vm: Interpreter, method: Any, lock: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A replay would leave the lock out. But locks often guard lazy set-up, after which the next call takes none."""
    vm.refuse_tentatively("it takes a lock", Opacity.UNKNOWN)
    return method(lock, *current_value(args), **kwargs)
