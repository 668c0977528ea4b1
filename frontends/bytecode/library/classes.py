"""Make instances and classes, and ask what is an instance of what."""

from __future__ import annotations

import abc
import builtins
import types
from collections import OrderedDict, defaultdict, deque
from typing import TYPE_CHECKING, Any

import torch

from sferic.frontends.bytecode import calls
from sferic.frontends.bytecode.deferred import visible_type
from sferic.frontends.bytecode.intercepts import DECLINE, family, intercept, members, reads_frame
from sferic.frontends.bytecode.protocols import attributes, operators, text
from sferic.frontends.bytecode.protocols.attributes import call_special, lookup
from sferic.frontends.guards.paths import MISSING

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter

_EXCEPTIONS = tuple(cls for cls in vars(builtins).values() if isinstance(cls, type) and issubclass(cls, BaseException))
_STORING = (object, list, dict, set, deque, OrderedDict, defaultdict, types.SimpleNamespace, *_EXCEPTIONS)
_DESCRIPTORS = (property, staticmethod, classmethod)


@intercept(type.__call__, *members(type(torch.Tensor), "__call__"))
def _instantiate(vm: Interpreter, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    if type(lookup(vm, cls, "__del__")) is types.FunctionType:
        vm.refuse(f"it makes a {cls.__qualname__}, whose `__del__` could run at any time")
        return cls(*args, **kwargs)
    new = attributes.bind(vm, lookup(vm, cls, "__new__"), MISSING, cls)
    if new is MISSING or not calls.is_known(vm, new):
        return calls.unknown(vm, cls, *args, **kwargs)
    made = vm.call(new, (cls, *args), kwargs)
    if cls in type(made).__mro__:
        initialise = attributes.bind(vm, lookup(vm, type(made), "__init__"), made, type(made))
        if (result := vm.call(initialise, args, kwargs)) is not None:
            raise TypeError(f"__init__() should return None, not {attributes.type_name(result)!r}")
    return made


@intercept(
    *members((*_STORING, *_DESCRIPTORS, types.CellType), "__new__"),
    *members(_DESCRIPTORS, "__init__ __set_name__"),
    told=True,
)
def _allocate(vm: Interpreter, new: Any, /, *args: Any, **kwargs: Any) -> Any:
    """These keep their arguments, and don't look inside them."""
    return new(*args, **kwargs)


@intercept(*members((int, float, str, bytes), "__new__"), told=True)
def _new_value(vm: Interpreter, new: Any, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    if cls is new.__self__:
        return DECLINE
    made = new(cls, vm.outside.fix(vm.call(new.__self__, args, kwargs)))
    vm.outside.made[id(made)] = made
    return made


@intercept(*members(_EXCEPTIONS, "__init__ with_traceback add_note split subgroup derive"), told=True)
def _on_exception(vm: Interpreter, method: Any, error: Any, /, *args: Any, **kwargs: Any) -> Any:
    has_callback = method.__name__ in ("split", "subgroup") and type(args[0]) is types.FunctionType
    return DECLINE if has_callback or id(error) in vm.outside.paths else method(error, *args, **kwargs)


@intercept(*members(_EXCEPTIONS, "__str__ __repr__"), told=True)
def _describe_exception(vm: Interpreter, method: Any, error: Any, /) -> Any:
    args = attributes.builtin_field(vm, error, "args")
    if all(map(vm.outside.is_constant, args)):
        return method(error)
    if method is BaseException.__str__:
        return text.render(vm, str, args if args[1:] else args[0])
    return DECLINE


@intercept(type)
def _type(vm: Interpreter, value: Any, /) -> type:
    return visible_type(value)


def _alternatives(classes: Any) -> tuple[Any, ...] | None:
    return classes if type(classes) is tuple else classes.__args__ if type(classes) is types.UnionType else None


@intercept(isinstance)
def _is_instance(vm: Interpreter, value: Any, classes: Any, /) -> bool:
    if visible_type(value) is classes:
        return True
    if type(classes) is type:
        return _is_real_instance(vm, classes, value)
    if (alternatives := _alternatives(classes)) is not None:
        return any(_is_instance(vm, value, cls) for cls in alternatives)
    answer = call_special(vm, classes, "__instancecheck__", value)
    return isinstance(value, classes) if answer is MISSING else operators.truth(vm, answer)


def _claimed_class(vm: Interpreter, value: Any) -> Any:
    """An object's `__class__`, which may lie."""
    cls = visible_type(value)
    is_honest = lookup(vm, cls, "__class__") is vars(object)["__class__"]
    if is_honest and type(lookup(vm, cls, "__getattribute__")) is not types.FunctionType:
        return cls
    return vm.getattr(value, "__class__", cls)


@intercept(type.__instancecheck__)
def _is_real_instance(vm: Interpreter, cls: type, value: Any, /) -> bool:
    if type.__subclasscheck__(cls, visible_type(value)):
        return True
    claimed = _claimed_class(vm, value)
    return isinstance(claimed, type) and type.__subclasscheck__(cls, claimed)


@intercept(issubclass)
def _is_subclass(vm: Interpreter, cls: Any, classes: Any, /) -> bool:
    if (alternatives := _alternatives(classes)) is not None:
        return any(_is_subclass(vm, cls, other) for other in alternatives)
    answer = call_special(vm, classes, "__subclasscheck__", cls)
    return issubclass(cls, classes) if answer is MISSING else operators.truth(vm, answer)


intercept(type.__subclasscheck__, type.mro, told=True)(_allocate)


@intercept(abc.ABCMeta.__instancecheck__)
def _is_virtual_instance(vm: Interpreter, base: type, value: Any, /) -> bool:
    return any(_is_virtual_subclass(vm, base, cls) for cls in {visible_type(value), _claimed_class(vm, value)})


@intercept(abc.ABCMeta.__subclasscheck__)
def _is_virtual_subclass(vm: Interpreter, base: type, cls: Any, /) -> bool:
    """A class may be registered later, but never unregistered."""
    answer = abc.ABCMeta.__subclasscheck__(base, cls)  # type: ignore[arg-type]
    if not answer and vm.outside.operand(base) and vm.outside.operand(cls):
        vm.outside.ask(abc.ABCMeta.__subclasscheck__, base, cls)
    return answer


@intercept(type(torch.FloatTensor).__instancecheck__)
def _is_typed_tensor(vm: Interpreter, cls: type, value: Any, /) -> bool:
    if isinstance(value, torch.Tensor):
        vm.getattr(value, "dtype")  # makes it an input, whose type is guarded
    return isinstance(value, cls)


@family
def _class_methods(function: Any) -> Any:
    is_trivial = getattr(function, "__name__", "") in ("__class_getitem__", "__init_subclass__", "__subclasshook__")
    return _allocate if type(function) is types.BuiltinFunctionType and is_trivial else None


@reads_frame(builtins.__build_class__)
def _build_class(vm: Interpreter, body: Any, name: str, /, *bases: Any, **keywords: Any) -> Any:
    is_plain = not keywords and all(
        base is torch.autograd.Function  # its metaclass only adds a fresh class for the backward
        or (type(base) in (type, abc.ABCMeta) and type(lookup(vm, base, "__init_subclass__")) is not classmethod)
        for base in bases
    )
    if not is_plain:
        vm.refuse(f"it defines the class {name}, which has a metaclass or a base that runs code for each subclass")
    if not vm.recording:
        return calls.natively(vm, builtins.__build_class__, (body, name, *bases), keywords)
    frame = calls.enter(vm, body, (), {})
    namespace = frame.namespace = {}
    vm.run(frame)
    if any(type(lookup(vm, visible_type(value), "__set_name__")) is types.FunctionType for value in namespace.values()):
        vm.refuse(f"it defines the class {name}, which has a descriptor with `__set_name__`")
    cls = types.prepare_class(name, bases)[0](name, bases, {key: vm.outside.fix(v) for key, v in namespace.items()})
    vm.outside.made[id(cls)] = cls
    return cls
