"""Rules for Python's object model: classes, instances, the methods that every object has, and descriptors."""

import abc
import builtins
import copyreg
import functools
import inspect
import operator
import types
from collections import OrderedDict, defaultdict, deque
from types import FunctionType, MethodType
from typing import Any

import torch

from sferic.frontends.bytecode import calls
from sferic.frontends.bytecode.calls import DECLINE, family, members, rule
from sferic.frontends.bytecode.containers import builtin_base
from sferic.frontends.bytecode.deferred import slots_of, visible_type
from sferic.frontends.bytecode.interpreter import Interpreter
from sferic.frontends.bytecode.kinds import C_METHODS, FIELDS, TUPLE_GETTER, is_immutable_class
from sferic.frontends.bytecode.protocols import attributes, items, operators, text
from sferic.frontends.bytecode.protocols.attributes import builtin_field, call_special, lookup
from sferic.frontends.bytecode.rules.pure import is_readable
from sferic.frontends.guards.paths import MISSING, Constant

_EXCEPTIONS = tuple(cls for cls in vars(builtins).values() if isinstance(cls, type) and issubclass(cls, BaseException))
_STORING = (object, list, dict, set, deque, OrderedDict, defaultdict, types.SimpleNamespace, *_EXCEPTIONS)
_DESCRIPTORS = (property, staticmethod, classmethod)
_CACHED = type(functools.lru_cache(len))
_SETTER_MODULES = ("builtins", "types", "functools", "_thread")


# Making instances and classes, and asking what is an instance of what.


@rule(type.__call__, *members(type(torch.Tensor), "__call__"))
def _instantiate(vm: Interpreter, callee: Any, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    if type(lookup(vm, cls, "__del__")) is types.FunctionType:
        vm.refuse_opaque(f"it makes a {cls.__qualname__}, whose `__del__` could run at any time")
        return cls(*args, **kwargs)
    new = attributes.bind(vm, lookup(vm, cls, "__new__"), MISSING, cls)
    if new is MISSING or not calls.is_known(vm, new):
        return calls.call_unknown(vm, cls, *args, **kwargs)
    made = vm.call(new, (cls, *args), kwargs)
    if cls in type(made).__mro__:
        initialise = attributes.bind(vm, lookup(vm, type(made), "__init__"), made, type(made))
        if (result := vm.call(initialise, args, kwargs)) is not None:
            raise TypeError(f"__init__() should return None, not {attributes.type_name(result)!r}")
    return made


@rule(
    *members((*_STORING, *_DESCRIPTORS, types.CellType), "__new__"),
    *members(_DESCRIPTORS, "__init__ __set_name__"),
)
def _call_natively(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a function that only keeps or compares its arguments, and doesn't look inside them."""
    return function(*args, **kwargs)


@rule(*members((int, float, str, bytes), "__new__"))
def _new_value(vm: Interpreter, new: Any, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    if cls is new.__self__:
        return DECLINE
    made = new(cls, vm.outside.specialize(vm.call(new.__self__, args, kwargs)))
    vm.outside.fresh_identities[id(made)] = made
    return made


@rule(*members(_EXCEPTIONS, "__init__ with_traceback add_note split subgroup derive"))
def _on_exception(vm: Interpreter, method: Any, error: Any, /, *args: Any, **kwargs: Any) -> Any:
    has_callback = method.__name__ in ("split", "subgroup") and type(args[0]) is types.FunctionType
    return DECLINE if has_callback or id(error) in vm.outside.paths else method(error, *args, **kwargs)


@rule(*members(_EXCEPTIONS, "__str__ __repr__"))
def _describe_exception(vm: Interpreter, method: Any, error: Any, /) -> Any:
    args = attributes.builtin_field(vm, error, "args")
    if all(map(vm.outside.is_constant, args)):
        return method(error)
    if method is BaseException.__str__:
        return text.render(vm, str, args if args[1:] else args[0])
    return DECLINE


@rule(type)
def _type(vm: Interpreter, callee: Any, value: Any, /) -> type:
    return visible_type(value)


def _alternatives(classes: Any) -> tuple[Any, ...] | None:
    if type(classes) is types.UnionType:
        return classes.__args__
    return classes if type(classes) is tuple else None


@rule(isinstance)
def _is_instance(vm: Interpreter, callee: Any, value: Any, classes: Any, /) -> bool:
    if visible_type(value) is classes:
        return True
    if type(classes) is type:
        return _is_real_instance(vm, callee, classes, value)
    if (alternatives := _alternatives(classes)) is not None:
        return any(_is_instance(vm, callee, value, cls) for cls in alternatives)
    answer = call_special(vm, classes, "__instancecheck__", value)
    return isinstance(value, classes) if answer is MISSING else operators.truth(vm, answer)


def _claimed_class(vm: Interpreter, value: Any) -> Any:
    """An object's `__class__`, which may lie."""
    cls = visible_type(value)
    is_honest = lookup(vm, cls, "__class__") is vars(object)["__class__"]
    if is_honest and type(lookup(vm, cls, "__getattribute__")) is not types.FunctionType:
        return cls
    return vm.getattr(value, "__class__", cls)


@rule(type.__instancecheck__)
def _is_real_instance(vm: Interpreter, callee: Any, cls: type, value: Any, /) -> bool:
    if type.__subclasscheck__(cls, visible_type(value)):
        return True
    claimed = _claimed_class(vm, value)
    return isinstance(claimed, type) and type.__subclasscheck__(cls, claimed)


@rule(issubclass)
def _is_subclass(vm: Interpreter, callee: Any, cls: Any, classes: Any, /) -> bool:
    if (alternatives := _alternatives(classes)) is not None:
        return any(_is_subclass(vm, callee, cls, other) for other in alternatives)
    answer = call_special(vm, classes, "__subclasscheck__", cls)
    return issubclass(cls, classes) if answer is MISSING else operators.truth(vm, answer)


rule(type.__subclasscheck__, type.mro)(_call_natively)


@rule(abc.ABCMeta.__instancecheck__)
def _is_virtual_instance(vm: Interpreter, callee: Any, base: type, value: Any, /) -> bool:
    return any(_is_virtual_subclass(vm, callee, base, cls) for cls in {visible_type(value), _claimed_class(vm, value)})


@rule(abc.ABCMeta.__subclasscheck__)
def _is_virtual_subclass(vm: Interpreter, callee: Any, base: type, cls: Any, /) -> bool:
    """A class may be registered later, but never unregistered."""
    answer = abc.ABCMeta.__subclasscheck__(base, cls)  # type: ignore[arg-type]
    if not answer and vm.outside.operand(base) and vm.outside.operand(cls):
        vm.outside.guarded_call(abc.ABCMeta.__subclasscheck__, base, cls)
    return answer


@rule(type(torch.FloatTensor).__instancecheck__)
def _is_typed_tensor(vm: Interpreter, callee: Any, cls: type, value: Any, /) -> bool:
    if isinstance(value, torch.Tensor):
        vm.getattr(value, "dtype")  # makes it an input, whose type is guarded
    return isinstance(value, cls)


@family
def _class_methods(function: Any) -> Any:
    is_trivial = getattr(function, "__name__", "") in ("__class_getitem__", "__init_subclass__", "__subclasshook__")
    return _call_natively if type(function) is types.BuiltinFunctionType and is_trivial else None


@rule(builtins.__build_class__, reads_frame=True)
def _build_class(vm: Interpreter, callee: Any, body: Any, name: str, /, *bases: Any, **keywords: Any) -> Any:
    is_plain = not keywords and all(
        base is torch.autograd.Function  # its metaclass only adds a fresh class for the backward
        or (type(base) in (type, abc.ABCMeta) and type(lookup(vm, base, "__init_subclass__")) is not classmethod)
        for base in bases
    )
    if not is_plain:
        vm.refuse(f"it defines the class {name}, which has a metaclass or a base that runs code for each subclass")
    if not vm.recording:
        return calls.call_unrecorded(vm, builtins.__build_class__, (body, name, *bases), keywords)
    frame = calls.enter(vm, body, (), {})
    namespace = frame.namespace = {}
    vm.run(frame)
    if any(type(lookup(vm, visible_type(value), "__set_name__")) is types.FunctionType for value in namespace.values()):
        vm.refuse(f"it defines the class {name}, which has a descriptor with `__set_name__`")
    cls = types.prepare_class(name, bases)[0](
        name, bases, {key: vm.outside.specialize(v) for key, v in namespace.items()}
    )
    vm.outside.fresh_identities[id(cls)] = cls
    return cls


# The methods that every object has.


def _get_attribute(vm: Interpreter, getter: Any, owner: Any, name: Any, /) -> Any:
    value = attributes.by_builtin(vm, getter, owner, vm.outside.specialize(name))
    return getter(owner, name) if value is MISSING else value


@family
def _attribute_access(method: Any) -> Any:
    if type(method) is not types.WrapperDescriptorType:
        return None
    if method.__name__ == "__getattribute__":
        return _get_attribute
    if method.__name__ in ("__setattr__", "__delattr__") and method.__objclass__.__module__ in _SETTER_MODULES:
        return attributes.set_by_builtin
    return _call_natively if method.__name__ == "__get__" and method.__objclass__.__name__ == "instancemethod" else None


rule(object.__getattribute__)(_get_attribute)
rule(object.__setattr__)(attributes.set_by_builtin)
rule(
    *members((types.FunctionType, types.ClassMethodDescriptorType, *C_METHODS, TUPLE_GETTER, _CACHED), "__get__"),
    *members(object, "__init__ __lt__ __le__ __gt__ __ge__"),
    types.MethodType,
)(_call_natively)


@rule(object.__eq__)
def _equal(vm: Interpreter, callee: Any, left: Any, right: Any, /) -> Any:
    return operators.identical(vm, left, right) or NotImplemented


@rule(object.__ne__)
def _not_equal(vm: Interpreter, callee: Any, left: Any, right: Any, /) -> Any:
    result = call_special(vm, left, "__eq__", right)
    return result if result is NotImplemented else not operators.truth(vm, result)


@rule(*members(types.MethodType, "__eq__ __ne__"))
def _compare_methods(vm: Interpreter, method: Any, left: Any, right: Any, /) -> Any:
    if type(right) is not types.MethodType:
        return NotImplemented
    parts = [[vm.outside.attribute(side, name) for side in (left, right)] for name in ("__self__", "__func__")]
    return all(operators.identical(vm, *pair) for pair in parts) == (method.__name__ == "__eq__")


@rule(object.__str__)
def _str(vm: Interpreter, callee: Any, value: Any, /) -> Any:
    return text.render(vm, repr, value)


@rule(object.__format__)
def _format(vm: Interpreter, callee: Any, value: Any, spec: Any, /) -> Any:
    return object.__format__(value, spec) if spec else text.render(vm, str, value)


@rule(object.__repr__, types.FunctionType.__repr__)
def _repr(vm: Interpreter, method: Any, value: Any, /) -> Any:
    return text.deferred(vm, method, (value,)) if id(value) in vm.outside.paths else method(value)


@rule(object.__dir__, type.__dir__, types.ModuleType.__dir__)
def _dir(vm: Interpreter, callee: Any, owner: Any, /) -> Any:
    subject = owner if isinstance(owner, type | types.ModuleType) else type(owner)
    if not vm.outside.operand(subject):
        return DECLINE
    own = () if subject is owner else attributes.namespace(vm, owner)
    return [*{*vm.items(() if own is None else own), *vm.outside.guarded_call(_names, subject)}]


def _names(owner: Any) -> tuple[str, ...]:
    return tuple(type.__dir__(owner) if isinstance(owner, type) else vars(owner))


# Copying.


@rule(*members(object, "__getstate__"))
def _get_state(vm: Interpreter, callee: Any, owner: Any, /) -> Any:
    own = attributes.namespace(vm, owner)
    state = (own is not None and dict(items.pairs(vm, own) or ())) or None
    slots = {field.__name__: vm.outside.field(owner, field) for field in slots_of(type(owner))}
    slots = {name: value for name, value in slots.items() if value is not MISSING}
    return (state, slots) if slots else state


@rule(object.__reduce_ex__)
def _reduce(vm: Interpreter, callee: Any, owner: Any, protocol: int, /) -> Any:
    cls = type(owner)
    if lookup(vm, cls, "__reduce__") is not object.__reduce__:
        return call_special(vm, owner, "__reduce__")
    base = next(base for base in cls.__mro__ if is_immutable_class(base))
    if protocol < 2 or base not in (object, list, dict, tuple) or lookup(vm, cls, "__getnewargs_ex__") is not MISSING:
        return DECLINE
    args = call_special(vm, owner, "__getnewargs__")
    return (
        vars(copyreg)["__newobj__"],
        (cls, *(() if args is MISSING else args)),
        call_special(vm, owner, "__getstate__"),
        iter(vm.items(owner)) if base is list else None,
        iter(vm.items(call_special(vm, owner, "items"))) if base is dict else None,
    )


@rule(*members((OrderedDict, defaultdict, deque, set, frozenset, types.SimpleNamespace), "__reduce__"))
def _reduce_builtin(vm: Interpreter, method: Any, owner: Any, /) -> Any:
    cls, state = type(owner), call_special(vm, owner, "__getstate__")
    if isinstance(owner, types.SimpleNamespace):
        return cls, (), state
    if isinstance(owner, dict):
        args = (builtin_field(vm, owner, "default_factory"),) if isinstance(owner, defaultdict) else ()
        return cls, args, state, None, iter(vm.items(call_special(vm, owner, "items")))
    bound = (builtin_field(vm, owner, "maxlen"),) if builtin_base(owner) is deque else ()
    return cls, (vm.items(owner), *bound), state


@rule(types.SimpleNamespace.__init__)
def _fill_namespace(vm: Interpreter, callee: Any, owner: Any, /, **values: Any) -> None:
    for name, value in values.items():
        vm.containers.put(attributes.namespace(vm, owner), name, value)


# Descriptors.


@rule(property.__get__)
def _get_property(vm: Interpreter, callee: Any, descriptor: Any, owner: Any, cls: Any = None, /) -> Any:
    if owner is None:
        return descriptor
    getter = builtin_field(vm, descriptor, "fget")
    return descriptor.__get__(owner) if getter is None else calls.start(vm, getter, (owner,), {})


@rule(property.__set__, property.__delete__)
def _set_property(vm: Interpreter, method: Any, descriptor: Any, /, *args: Any) -> None:
    setter = builtin_field(vm, descriptor, "fset" if method is property.__set__ else "fdel")
    if setter is None:
        method(descriptor, *args)  # raises
    else:
        vm.call(setter, args)


@rule(*members(property, "getter setter deleter"))
def _extend_property(vm: Interpreter, method: Any, descriptor: Any, function: Any, /) -> Any:
    for name in ("fget", "fset", "fdel"):
        builtin_field(vm, descriptor, name)
    return method(descriptor, function)


@rule(staticmethod.__get__)
def _get_static_method(vm: Interpreter, callee: Any, descriptor: Any, owner: Any, cls: Any = None, /) -> Any:
    return builtin_field(vm, descriptor, "__func__")


@rule(staticmethod.__call__)
def _call_static_method(vm: Interpreter, callee: Any, descriptor: Any, /, *args: Any, **kwargs: Any) -> Any:
    return calls.start(vm, builtin_field(vm, descriptor, "__func__"), args, kwargs)


@rule(classmethod.__get__)
def _get_class_method(vm: Interpreter, callee: Any, descriptor: Any, owner: Any, cls: Any = None, /) -> Any:
    function = builtin_field(vm, descriptor, "__func__")
    if not isinstance(function, types.FunctionType | _CACHED):
        return DECLINE
    return types.MethodType(function, type(owner) if cls is None else cls)


@rule(*members(FIELDS, "__get__"))
def _get_field(vm: Interpreter, callee: Any, field: Any, owner: Any, cls: Any = None, /) -> Any:
    return attributes.bind(vm, field, MISSING if owner is None else owner, cls)


@rule(*members(FIELDS, "__set__ __delete__"))
def _set_field(vm: Interpreter, callee: Any, field: Any, owner: Any, value: Any = MISSING, /) -> None:
    attributes.set_field(vm, owner, field, value)


# Wrappers.


@rule(functools.partial.__new__)
def _make_partial(vm: Interpreter, callee: Any, cls: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(function, functools.partial):  # which is unpacked into the new one
        _unpack(vm, function)
    return functools.partial.__new__(cls, function, *args, **kwargs)


def _unpack(vm: Interpreter, partial: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    function, args, keywords = (builtin_field(vm, partial, name) for name in ("func", "args", "keywords"))
    return function, args, dict(items.pairs(vm, keywords) or ())


@rule(functools.partial.__call__)
def _call_partial(vm: Interpreter, callee: Any, partial: Any, /, *args: Any, **kwargs: Any) -> Any:
    function, first, keywords = _unpack(vm, partial)
    if any(arg is getattr(functools, "Placeholder", MISSING) for arg in first):
        return DECLINE
    return calls.start(vm, function, (*first, *args), keywords | kwargs)


def _call_with_keywords(function: Any, names: tuple[str, ...], /, *values: Any) -> Any:
    split = len(values) - len(names)
    return function(*values[:split], **dict(zip(names, values[split:], strict=True)))


@rule(_CACHED.__call__)
def _call_cached(vm: Interpreter, callee: Any, cached: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The guards ask the cache itself. Where a key is new on each call, the cache could never answer."""
    values = [vm.outside.specialize(value) for value in (*args, *kwargs.values())]
    if id(cached) in vm.outside.paths and all(map(vm.outside.operand, values)):
        if not kwargs:
            return vm.outside.guarded_call(operator.call, cached, *values)
        return vm.outside.guarded_call(_call_with_keywords, cached, tuple(kwargs), *values)
    if any(isinstance(value, torch.Tensor) and not vm.outside.operand(value) for value in values):
        return calls.start(vm, vm.getattr(cached, "__wrapped__"), args, kwargs)
    return DECLINE


# Introspection.


@rule(inspect.signature)
def _signature(vm: Interpreter, callee: Any, /, obj: Any) -> Any:
    """Libraries call it on each forward pass, and interpreting it would leave hundreds of guards."""
    is_method = type(obj) is MethodType
    function = vm.outside.attribute(obj, "__func__") if is_method else obj
    chain = [function]
    while type(chain[-1]) is FunctionType and (inner := vm.getattr(chain[-1], "__wrapped__", None)) is not None:
        chain.append(inner)
    if any(type(link) is not FunctionType or vm.getattr(link, "__signature__", None) for link in chain):
        return DECLINE
    parts = [attributes.builtin_field(vm, chain[-1], name) for name in ("__code__", "__defaults__", "__kwdefaults__")]
    if not is_readable(vm, parts[1:]):
        return DECLINE
    signature = inspect.signature(obj)
    vm.outside.register(Constant(signature, "a signature"), signature)
    return signature
