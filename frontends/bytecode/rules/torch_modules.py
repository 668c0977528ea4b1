"""Rules that cut through `nn.Module` and torch's wrappers, which would be two fifths of a model's instructions."""

from types import FunctionType
from typing import Any

from torch.nn import Module
from torch.utils.hooks import RemovableHandle

from sferic.frontends._torch.callables import (
    GLOBAL_MODULE_HOOKS,
    MODULE_CALL,
    MODULE_HOOKS,
    MODULE_INNER_CALL,
    MODULE_MEMBERS,
    call_module,
)
from sferic.frontends._torch.compiler import (
    DYNAMO_ORIGINAL,
    HIDDEN_FROM_DYNAMO,
    dynamo_bookkeeping,
    is_disabled_by_user,
    is_dynamo_wrapper,
)
from sferic.frontends.bytecode import calls
from sferic.frontends.bytecode.calls import DECLINE, family, rule
from sferic.frontends.bytecode.deferred import DeferredText
from sferic.frontends.bytecode.interpreter import Interpreter
from sferic.frontends.bytecode.lookups import Lookup
from sferic.frontends.bytecode.protocols import attributes
from sferic.frontends.bytecode.rules.opaque import call_marked
from sferic.frontends.guards.boundary import GuardKind
from sferic.frontends.guards.paths import MISSING, Constant, Item


@rule(MODULE_CALL, call_module)
def _call_module(vm: Interpreter, callee: Any, module: Module, /, *args: Any, **kwargs: Any) -> Any:
    name = "forward" if _only_calls_forward(vm, module) else MODULE_INNER_CALL.__name__
    return calls.start(vm, attributes.get(vm, module, name), args, kwargs)


def _only_calls_forward(vm: Interpreter, module: Module) -> bool:
    own, containers = attributes.namespace(vm, module), vm.containers
    if Module not in vm.rule_state:
        for hooks in GLOBAL_MODULE_HOOKS:
            vm.outside.register(Constant(hooks, "the global module hooks"), hooks)
        vm.rule_state[Module] = True
    if not all(map(containers.is_empty, GLOBAL_MODULE_HOOKS)):
        return False
    name = MODULE_INNER_CALL.__name__
    inner_call = attributes.lookup(vm, type(module), name)
    vm.outside.guard_identity(inner_call)
    if inner_call is not MODULE_INNER_CALL or containers.get(own, name) is not MISSING:
        return False
    return all(containers.holds_empty(own, name) for name in MODULE_HOOKS)


def _find_member(vm: Interpreter, module: Module, name: str) -> Any:
    own = attributes.namespace(vm, module)
    for group in MODULE_MEMBERS:
        members = vm.containers.get(own, group)
        if not isinstance(members, dict):
            break
        if (value := vm.containers.get(members, name)) is not MISSING:
            return value
    return MISSING


attributes.SHORTCUTS[id(Module.__getattr__)] = _find_member


def member_named(vm: Interpreter, module: Any, name: Any) -> Any:
    """`getattr` for a name that changes from call to call and leads to a parameter, buffer or child; or MISSING."""
    cls = type(module)
    if type(name) is not DeferredText or not issubclass(cls, Module):
        return MISSING
    getter, hook = (attributes.lookup(vm, cls, special) for special in ("__getattribute__", "__getattr__"))
    if getter is not object.__getattribute__ or id(hook) not in attributes.SHORTCUTS:
        return MISSING
    vm.outside.guard_identity(hook)
    own = attributes.namespace(vm, module)
    for place in (*map(vm.containers.of_class, cls.__mro__), own):
        if not (lookup := Lookup.of(vm, place, name)) or lookup.has(dict):
            return MISSING
    for group in MODULE_MEMBERS:
        members = vm.containers.get(own, group)
        if not (isinstance(members, dict) and (lookup := Lookup.of(vm, members, name))):
            break
        if (value := lookup.value()) is not MISSING:
            return value
    return MISSING


@rule(RemovableHandle.__init__)
def _make_hook_handle(vm: Interpreter, callee: Any, handle: Any, hooks: Any, /, **options: Any) -> Any:
    """A hook's id only has to be unique. If the call removes each hook that it adds, the id counter needs no guard."""
    outside, first = vm.outside, RemovableHandle.next_id
    counter = vm.containers.find(vm.containers.of_class(RemovableHandle))

    def close() -> None:
        if counter and any(number in table for number, table in vm.rule_state[RemovableHandle]):
            outside.guard(GuardKind.EQUALS, Item(counter.path, "next_id"), first)
        else:
            outside.effects[:] = [e for e in outside.effects if not (e.args and e.args[0] is RemovableHandle)]

    if counter and "next_id" not in counter.known:
        counter.known["next_id"] = first
        vm.finalizers.append(close)
    vm.rule_state.setdefault(RemovableHandle, []).append((first, hooks))
    return DECLINE


@rule(HIDDEN_FROM_DYNAMO)
def _unwrap(vm: Interpreter, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What torch has hidden from `torch.compile`, or compiled by it, is still an ordinary function."""
    if is_disabled_by_user(wrapper):
        return call_marked(vm, wrapper, *args, **kwargs)
    name = DYNAMO_ORIGINAL if is_dynamo_wrapper(wrapper) else "__wrapped__"
    return calls.start(vm, vm.getattr(wrapper, name), args, kwargs)


@family
def _dynamo_wrappers(function: Any) -> Any:
    return _unwrap if type(function) is FunctionType and is_dynamo_wrapper(function) else None


@family
def _dynamo_bookkeeping(function: Any) -> Any:
    """Dynamo has `Module.__init__` note each new module. This is a family since Dynamo may be imported at any time."""
    is_noting = type(function) is FunctionType and function in dynamo_bookkeeping()
    return (lambda *_: None) if is_noting else None
