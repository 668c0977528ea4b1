"""A proxy: a second object for a module, which shares all of its state and passes for it.

Its class derives from the module's, but is made without running any of the user's hooks for new classes.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from types import FunctionType, MemberDescriptorType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

from torch.nn import Module

from sferic.ir._torch import skip_dynamo_recursively
from sferic.methods import served_methods

_set_class = vars(object)["__class__"].__set__
_NATIVE_MEMBERS = (MemberDescriptorType, MethodDescriptorType, WrapperDescriptorType)
_proxy_classes: weakref.WeakValueDictionary[tuple[int, int], type] = weakref.WeakValueDictionary()


def real_module(module: Any) -> Any:
    return module.__sferic_original__ if issubclass(type(module), Proxy) else module


def real_class(cls: Any) -> Any:
    return cls.__bases__[-1] if issubclass(type(cls), _ProxyType) else cls


class _ProxyType(type):
    """`type(proxy)` does as the real class would: as a key, a constructor, a base, or a place to keep state."""

    def __new__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **keywords: Any) -> Any:
        return type(name, tuple(map(real_class, bases)), namespace, **keywords)

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return real_class(cls)(*args, **kwargs)

    def __eq__(cls, other: object) -> bool:
        return real_class(cls) is real_class(other)

    def __hash__(cls) -> int:
        return hash(real_class(cls))

    def __setattr__(cls, name: str, value: Any) -> None:
        setattr(real_class(cls), name, value)

    def __delattr__(cls, name: str) -> None:
        delattr(real_class(cls), name)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, real_class(cls))

    __subclasscheck__ = type.__subclasscheck__  # an abstract base asks its subclasses, so this one can't ask it


class _NoSubclassHooks:
    """It stands ahead of the user's classes, so their `__init_subclass__` isn't reached. Ours keeps Dynamo out."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        for member in vars(cls).values():
            if type(function := getattr(member, "fget", member)) is FunctionType:
                skip_dynamo_recursively(function)


class Proxy(_NoSubclassHooks):
    """Subclasses add behaviour, and may keep what they need in `__sferic_state__`."""

    __slots__ = ()
    __sferic_original__: Any
    __sferic_state__: Any

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        real = real_class(cls)
        return real.__new__(real, *args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        sync(self)
        return type(self.__sferic_original__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self, name) if sync(self) else super().__getattr__(name)  # type: ignore[misc]

    def __setattr__(self, name: str, value: Any) -> None:
        sync(self)
        if name in ("__class__", "__dict__"):
            setattr(self.__sferic_original__, name, real_class(value))
            sync(self)
        else:
            super().__setattr__(name, value)

    # Libraries keep a module's state in tables with the module as the key.
    def __eq__(self, other: object) -> Any:
        return self.__sferic_original__ == real_module(other)

    def __hash__(self) -> int:
        return hash(self.__sferic_original__)


def make_proxy(kind: type[Proxy], original: Module, state: object, shell: Any = None) -> Any:
    """The proxy keeps the original alive. A `shell`, from `empty_shell`, becomes the proxy."""
    cls = _proxy_class(kind, type(original))
    proxy = _allocate(cls) if shell is None else shell
    _set_class(proxy, cls)
    for name, value in (("__sferic_original__", original), ("__sferic_state__", state), ("__dict__", vars(original))):
        object.__setattr__(proxy, name, value)
    return proxy


@skip_dynamo_recursively
def sync(proxy: Any) -> bool:
    """Catch up with an original whose class or `__dict__` was replaced, as parametrizing and sharding do."""
    original, bases = proxy.__sferic_original__, type(proxy).__bases__
    is_stale = bases[-1] is not type(original) or proxy.__dict__ is not original.__dict__
    if is_stale:
        make_proxy(bases[0], original, proxy.__sferic_state__, proxy)
    return is_stale


def empty_shell() -> Module:
    shell: Module = _allocate(_slots_base(Module))
    return shell


def _allocate(cls: type) -> Any:
    """A bare instance, made without calling any `__new__` of the user's."""
    makers = (vars(base).get("__new__") for base in cls.__mro__)
    return next(maker for maker in makers if inspect.isbuiltin(maker))(cls)


def _proxy_class(kind: type[Proxy], real: type[Module]) -> type:
    if (known := _proxy_classes.get((id(kind), id(real)))) is not None:
        return known
    # Slots, and the contents of a builtin base, aren't in the shared `__dict__`.
    namespace: dict[str, Any] = {
        name: _forwarded(member)
        for base in real.__mro__[:-1]
        for name, member in vars(base).items()
        if type(member) in _NATIVE_MEMBERS and member is inspect.getattr_static(real, name)
        if name not in ("__getattribute__", *vars(Proxy), "__reduce_ex__")
    }
    namespace |= served_methods(real)
    if hasattr(real, "__del__"):
        namespace["__del__"] = lambda _: None  # the original runs it, once both are gone
    # Libraries recognise a model by these.
    namespace.update(__module__=real.__module__, __qualname__=real.__qualname__, __doc__=real.__doc__, __slots__=())
    alike = (base for base in reversed(real.__mro__) if base.__basicsize__ == real.__basicsize__)
    slots_base = _slots_base(next(base for base in alike if Module in base.__mro__))
    meta: type = type(real)
    made: type = type.__new__(_metaclass(meta), real.__name__, (kind, slots_base, real), namespace)
    _proxy_classes[id(kind), id(real)] = made
    return made


def _forwarded(member: Any) -> property:
    return property(
        lambda proxy: member.__get__(proxy.__sferic_original__),
        lambda proxy, value: member.__set__(proxy.__sferic_original__, value),
        lambda proxy: member.__delete__(proxy.__sferic_original__),
    )


@functools.cache
def _slots_base(base: type[Module]) -> type:
    """Python lets an object move between two classes only if their slots come from one common base."""
    slots = {"__slots__": ("__sferic_original__", "__sferic_state__")}
    return type.__new__(type(base), "Layout", (_NoSubclassHooks, base), slots)


@functools.cache
def _metaclass(real: type) -> type:
    return type(real.__name__, (_ProxyType, real), {})
