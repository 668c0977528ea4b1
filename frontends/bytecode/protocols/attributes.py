"""Get, set and delete attributes, as `object`, `type`, modules and `super` do."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

import torch

from sferic.frontends._torch.callables import OPERATOR_TYPES
from sferic.frontends.bytecode.deferred import DeferredScalar, instance_dict, visible_type
from sferic.frontends.bytecode.frames import is_library
from sferic.frontends.bytecode.kinds import C_METHODS, FIELDS, TENSORS, Kind, is_immutable_class, kind_of
from sferic.frontends.bytecode.protocols import overrides
from sferic.frontends.bytecode.protocols.tensors import set_data, set_requires_grad
from sferic.frontends.bytecode.torch_recorder import OUTSIDE
from sferic.frontends.guards.boundary import GuardKind
from sferic.frontends.guards.paths import MISSING, Attribute, Constant, Marker
from sferic.frontends.recording import is_symbolic

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter

# By the id of a `__getattr__`: a quicker way to its result, or MISSING to interpret it after all.
SHORTCUTS: dict[int, Callable[[Interpreter, Any, str], Any]] = {}

_TENSOR_SETTERS: dict[str, Callable[..., None]] = {"data": set_data, "requires_grad": set_requires_grad}
_SUPER_FIELDS = [vars(super)[name] for name in ("__thisclass__", "__self__", "__self_class__")]


def type_name(value: Any) -> str:
    """The name of a value's type, as CPython's messages give it."""
    cls = visible_type(value)
    is_qualified = is_immutable_class(cls) and cls.__module__ != "builtins"
    return f"{cls.__module__}.{cls.__name__}" if is_qualified else cls.__name__


def lookup(vm: Interpreter, cls: type, name: str) -> Any:
    """A class's own or inherited attribute, with no descriptor applied; MISSING if there is none."""
    known = vm.class_attributes.get(id(cls))
    if known is None:
        known = vm.class_attributes[id(cls)] = {None: cls}
        if not is_immutable_class(cls) and cls not in TENSORS and id(cls) not in vm.outside.fresh_identities:
            vm.outside.guard(GuardKind.IS, Attribute(Constant(cls), "__mro__"), cls.__mro__)
    elif name in known and vm.recording:
        return known[name]
    found = known[name] = _search(vm, cls.__mro__, name)
    return found


def _search(vm: Interpreter, classes: tuple[type, ...], name: str) -> Any:
    for cls in classes:
        if is_immutable_class(cls) or cls is torch.Tensor.__base__ or cls is type(torch.Tensor):
            value = vars(cls).get(name, MISSING)
        else:
            value = vm.containers.get(vm.containers.of_class(cls), name)
        if value is not MISSING:
            return value
    return MISSING


def is_user_code(member: Any) -> bool:
    """Whether a class's attribute is code that neither Python nor torch has put there."""
    if type(member) is FunctionType:
        return not is_library(member.__code__.co_filename)
    return member is not MISSING and member is not None and type(member) not in C_METHODS


def call_special(vm: Interpreter, owner: Any, name: str, *args: Any) -> Any:
    """Call a method of the object's class; MISSING if there is none."""
    method = lookup(vm, visible_type(owner), name)
    return MISSING if method is MISSING else call_method(vm, method, owner, *args)


def call_method(vm: Interpreter, method: Any, owner: Any, *args: Any) -> Any:
    if type(method) is FunctionType or type(method) in C_METHODS:
        return vm.call(method, (owner, *args))
    return vm.call(bind(vm, method, owner, type(owner)), args)


def bind(vm: Interpreter, found: Any, owner: Any, cls: type) -> Any:
    """Apply the descriptor protocol to an attribute of a class. `owner` is MISSING for a read from the class itself."""
    kind = type(found)
    if kind is FunctionType:
        return found if owner is MISSING else MethodType(found, owner)
    if kind in C_METHODS:
        return found if owner is MISSING else found.__get__(owner, cls)
    if kind in FIELDS:
        return found if owner is MISSING else _get_field(vm, owner, found)
    getter = lookup(vm, visible_type(found), "__get__")
    return found if getter is MISSING else vm.call(getter, (found, None if owner is MISSING else owner, cls))


def _is_data_descriptor(vm: Interpreter, found: Any) -> bool:
    kind = type(found)
    if found is MISSING or kind is FunctionType or kind in C_METHODS or is_symbolic(found):
        return False
    sets = lookup(vm, kind, "__set__") is not MISSING or lookup(vm, kind, "__delete__") is not MISSING
    return sets and lookup(vm, kind, "__get__") is not MISSING


def namespace(vm: Interpreter, owner: Any) -> Any:
    """The object's `__dict__`, or None."""
    found = vm.namespaces.get(id(owner))
    if found is None and issubclass(type(owner), type):
        return vm.containers.of_class(owner)
    if found is None:
        getter = lookup(vm, type(owner), "__getattribute__")
        is_local = isinstance(owner, threading.local)
        found = threading.local.__getattribute__(owner, "__dict__") if is_local else instance_dict(owner)
        if found is not None and vm.outside.path_of(owner) is not None:
            vm.outside.objects.append(owner)
            plainly = type(getter) in C_METHODS and type(lookup(vm, type(owner), "__dict__")) in (*FIELDS, Marker)
            vm.namespaces[id(owner)] = vm.containers.of_instance(owner, found, plainly)
    return found


def builtin_field(vm: Interpreter, owner: Any, name: str) -> Any:
    """A field that the object's C class keeps, whatever its subclass makes of the name."""
    field = next(vars(cls)[name] for cls in type(owner).__mro__ if type(vars(cls).get(name)) in FIELDS)
    return _get_field(vm, owner, field)


def _get_field(vm: Interpreter, owner: Any, field: Any) -> Any:
    name, cls = field.__name__, type(owner)
    if name == "__class__":
        return visible_type(owner)
    if name == "__dict__":
        if isinstance(owner, type):
            vm.containers.of_class(owner)
            return field.__get__(owner)
        return namespace(vm, owner)
    if issubclass(cls, torch.Tensor) and vm.recording and issubclass(torch.Tensor, field.__objclass__):
        value = MISSING if cls in TENSORS else overrides.read_field(vm, owner, field)
        value = vm.recorder.attribute(owner, name) if value is MISSING else value
        if value is not OUTSIDE:
            return value
    base = vm.outside.path_of(owner)
    if base is None or (kind_of(cls) in (Kind.VALUE, Kind.TUPLE) and not cls.__dictoffset__):
        return field.__get__(owner)
    plainly = lookup(vm, cls, name) is field and type(lookup(vm, cls, "__getattribute__")) in C_METHODS
    value = vm.outside.field(owner, field, Attribute(base, name) if plainly else None)
    return field.__get__(owner) if value is MISSING else value


def of_object(vm: Interpreter, owner: Any, name: str) -> Any:
    """`object.__getattribute__`, giving MISSING where that finds nothing."""
    cls = type(owner)
    found = lookup(vm, cls, name)
    if not _is_data_descriptor(vm, found):
        own = namespace(vm, owner)
        if own is not None and (value := vm.containers.get(own, name)) is not MISSING:
            return value
    return MISSING if found is MISSING else bind(vm, found, owner, cls)


def _of_class(vm: Interpreter, cls: type, name: str) -> Any:
    of_metaclass = lookup(vm, type(cls), name)
    if not _is_data_descriptor(vm, of_metaclass) and (found := lookup(vm, cls, name)) is not MISSING:
        return bind(vm, found, MISSING, cls)
    return MISSING if of_metaclass is MISSING else bind(vm, of_metaclass, cls, type(cls))


def _of_module(vm: Interpreter, module: ModuleType, name: str) -> Any:
    own = namespace(vm, module)
    is_lazy = "__getattr__" in own or lookup(vm, type(module), "__getattr__") is not MISSING
    if is_lazy and name not in own and lookup(vm, type(module), name) is MISSING:
        return _look_up_natively(vm, module, name)
    return of_object(vm, module, name)


def _of_super(vm: Interpreter, proxy: Any, name: str) -> Any:
    start, owner, cls = [vm.outside.field(proxy, field) for field in _SUPER_FIELDS]
    if cls is not None and name != "__class__":
        lookup(vm, cls, "__class__")  # guards the order of its bases
        found = _search(vm, cls.__mro__[[*map(id, cls.__mro__)].index(id(start)) + 1 :], name)
        if found is not MISSING:
            return bind(vm, found, MISSING if owner is cls else owner, cls)
    return of_object(vm, proxy, name)


def _of_method(vm: Interpreter, method: MethodType, name: str) -> Any:
    found = of_object(vm, method, name)
    return find(vm, vm.outside.attribute(method, "__func__"), name) if found is MISSING else found


def _of_proxy(vm: Interpreter, proxy: Any, name: str) -> Any:
    vm.refuse("it uses a weak proxy")
    return getattr(proxy, name)


def _look_up_natively(vm: Interpreter, owner: Any, name: str) -> Any:
    """Leave a look-up to the object itself, such as a module that imports on demand, and have the guards repeat it."""
    if vm.outside.operand(owner):
        return vm.outside.guarded_call(getattr, owner, name, MISSING)
    return getattr(owner, name, MISSING)


_GETTERS: dict[Any, Callable[[Interpreter, Any, str], Any]] = {
    ModuleType: _of_module,
    super: _of_super,
    MethodType: _of_method,
    weakref.ProxyType: _of_proxy,
    weakref.CallableProxyType: _of_proxy,
}
_ORDINARY_MODULES = ("builtins", "collections", "functools", "itertools", "types", "_thread", "_random", "_contextvars")


def by_builtin(vm: Interpreter, getter: Any, owner: Any, name: str) -> Any:
    """Follow a `__getattribute__` that is written in C, giving MISSING where that finds nothing."""
    cls = getter.__objclass__
    if cls is object:
        return of_object(vm, owner, name)
    if issubclass(cls, type):
        return _of_class(vm, owner, name)
    if cls in _GETTERS:
        return _GETTERS[cls](vm, owner, name)
    is_ordinary = cls.__module__ in _ORDINARY_MODULES and kind_of(cls) is not Kind.IDENTITY
    return of_object(vm, owner, name) if is_ordinary or type(owner) is not cls else _look_up_natively(vm, owner, name)


def get(vm: Interpreter, owner: Any, name: str, required: bool = True) -> Any:
    cls = type(owner)
    if not vm.recording:
        return getattr(owner, name)
    if visible_type(owner) is not cls:
        if name == "__class__":
            return visible_type(owner)
        if cls is DeferredScalar and name == "item":
            return partial(visible_type(owner.number), owner)
        if is_symbolic(owner) or cls is DeferredScalar:
            plain = vm.outside.specialize(owner) if hasattr(visible_type(owner), name) else owner.__class__()
            return getattr(plain, name)
        return getattr(owner if hasattr(str, name) else "", name)
    if name == "tzinfo" and kind_of(cls) is Kind.VALUE:  # the one part of a value that may be any object
        return vm.outside.guarded_call(getattr, owner, name)
    is_sealed = is_immutable_class(cls) and not cls.__dictoffset__
    if kind_of(cls) is Kind.VALUE or (is_sealed and vm.outside.is_constant(owner)):
        return getattr(owner, name)
    getter = lookup(vm, cls, "__getattribute__")
    is_builtin = type(getter) in C_METHODS
    try:
        value = by_builtin(vm, getter, owner, name) if is_builtin else call_method(vm, getter, owner, name)
    except AttributeError:
        if lookup(vm, cls, "__getattr__") is MISSING:
            raise
        value = MISSING
    if value is not MISSING:
        return value
    hook = lookup(vm, cls, "__getattr__")
    if hook is MISSING:
        return getter(owner, name) if required else MISSING  # it raises, in Python's own words
    if id(hook) in SHORTCUTS and (value := SHORTCUTS[id(hook)](vm, owner, name)) is not MISSING:
        vm.outside.guard_identity(hook)
        return value
    if issubclass(cls, (ModuleType, *OPERATOR_TYPES)) and vm.outside.operand(owner):  # these look names up lazily
        value = _look_up_natively(vm, owner, name)
        return getattr(owner, name) if value is MISSING and required else value
    return call_method(vm, hook, owner, name)


def find(vm: Interpreter, owner: Any, name: str) -> Any:
    """An attribute, or MISSING."""
    try:
        return get(vm, owner, name, required=False)
    except AttributeError:
        return MISSING


def put(vm: Interpreter, owner: Any, name: str, value: Any) -> None:
    call_special(vm, owner, "__setattr__", name, value)


def delete(vm: Interpreter, owner: Any, name: str) -> None:
    call_special(vm, owner, "__delattr__", name)


def set_by_builtin(vm: Interpreter, setter: Any, owner: Any, name: str, value: Any = MISSING) -> None:
    """Follow a `__setattr__` or, with no value, a `__delattr__` that is written in C."""
    args = () if value is MISSING else (value,)
    found = lookup(vm, type(owner), name)
    if isinstance(owner, type):
        vm.class_attributes.clear()
    if type(found) in FIELDS:
        set_field(vm, owner, found, value)
    elif _is_data_descriptor(vm, found) or lookup(vm, visible_type(found), "__set__") is not MISSING:
        if call_special(vm, found, "__set__" if args else "__delete__", owner, *args) is MISSING:
            setter(owner, name, *args)
    elif isinstance(owner, type):
        vm.containers.put(vm.containers.of_class(owner), name, value, through=(setter, owner))
    elif (own := namespace(vm, owner)) is not None and (args or vm.containers.has(own, name)):
        vm.containers.put(own, name, value)
    else:
        setter(owner, name, *args)  # raises


def set_field(vm: Interpreter, owner: Any, field: Any, value: Any) -> None:
    name = field.__name__
    is_tensors = isinstance(owner, torch.Tensor) and issubclass(torch.Tensor, field.__objclass__)
    if name in ("__class__", "__dict__", "__code__", "__bases__") and vm.outside.path_of(owner) is not None:
        vm.refuse(f"it sets {name} of an object that it didn't make")
    is_recorders = is_tensors and vm.recording and not name.startswith("__")
    if is_recorders and value is not MISSING and overrides.are_involved(vm, (owner,)):
        overrides.call(vm, field.__set__, (owner, value), {})
    elif is_recorders and name in _TENSOR_SETTERS and value is not MISSING:
        _TENSOR_SETTERS[name](vm, owner, value)
    elif not is_recorders or vm.recorder.set_attribute(owner, name, None if value is MISSING else value) is OUTSIDE:
        vm.outside.set_field(owner, field, value)
