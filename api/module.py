"""A compiled module: a proxy of the original, whose `forward` is compiled, as are the modules that its methods call.

The proxy's class derives from the module's, but is made without running any of the user's hooks for new classes.
"""

from __future__ import annotations

import copy
import functools
import inspect
import weakref
from collections.abc import Callable
from types import FunctionType, MemberDescriptorType, MethodDescriptorType, MethodType, WrapperDescriptorType
from typing import Any

from torch.fx import GraphModule
from torch.nn import Module

from sferic import pickling
from sferic.frontends._torch.compiler import bind_method
from sferic.frontends.bytecode.calls import inner_code
from sferic.function import compile_callable
from sferic.ir._torch import skip_dynamo, skip_dynamo_recursively
from sferic.methods import MethodCalls, served_methods
from sferic.options import Options
from sferic.report import Report

_set_class = vars(object)["__class__"].__set__
_NATIVE_MEMBERS = (MemberDescriptorType, MethodDescriptorType, WrapperDescriptorType)
_proxy_classes: weakref.WeakValueDictionary[tuple[int, int], type] = weakref.WeakValueDictionary()


def compile_module(module: Module, options: Options, shell: Module | None = None) -> Module:
    """The original stays eager. Hooks on the module itself run eagerly, around the compiled forward."""
    original = _real_module(module)
    kind = _CompiledModule
    if isinstance(original, GraphModule):
        kind, _ = _CompiledGraphModule, original.code  # a lazy GraphModule writes its forward now
    compiled: Module = _make_proxy(kind, original, _CompiledForwards(type(original), options), shell)
    return compiled


# The proxy: a second object for a module, which shares all of its state and passes for it.


def _real_module(module: Any) -> Any:
    return module.__sferic_original__ if issubclass(type(module), _Proxy) else module


def _real_class(cls: Any) -> Any:
    return cls.__bases__[-1] if issubclass(type(cls), _ProxyType) else cls


class _ProxyType(type):
    """`type(proxy)` does as the real class would: as a key, a constructor, a base, or a place to keep state."""

    def __new__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **keywords: Any) -> Any:
        return type(name, tuple(map(_real_class, bases)), namespace, **keywords)

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return _real_class(cls)(*args, **kwargs)

    def __eq__(cls, other: object) -> bool:
        return _real_class(cls) is _real_class(other)

    def __hash__(cls) -> int:
        return hash(_real_class(cls))

    def __setattr__(cls, name: str, value: Any) -> None:
        setattr(_real_class(cls), name, value)

    def __delattr__(cls, name: str) -> None:
        delattr(_real_class(cls), name)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _real_class(cls))

    __subclasscheck__ = type.__subclasscheck__  # an abstract base asks its subclasses, so this one can't ask it


class _NoSubclassHooks:
    """It stands ahead of the user's classes, so their `__init_subclass__` isn't reached. Ours keeps Dynamo out."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        for member in vars(cls).values():
            if type(function := getattr(member, "fget", member)) is FunctionType:
                skip_dynamo_recursively(function)


class _Proxy(_NoSubclassHooks):
    """Subclasses add behaviour, and may keep what they need in `__sferic_state__`."""

    __slots__ = ()
    __sferic_original__: Any
    __sferic_state__: Any

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        real = _real_class(cls)
        return real.__new__(real, *args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        _sync(self)
        return type(self.__sferic_original__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self, name) if _sync(self) else super().__getattr__(name)  # type: ignore[misc]

    def __setattr__(self, name: str, value: Any) -> None:
        _sync(self)
        if name in ("__class__", "__dict__"):
            setattr(self.__sferic_original__, name, _real_class(value))
            _sync(self)
        else:
            super().__setattr__(name, value)

    # Libraries keep a module's state in tables with the module as the key.
    def __eq__(self, other: object) -> Any:
        return self.__sferic_original__ == _real_module(other)

    def __hash__(self) -> int:
        return hash(self.__sferic_original__)


def _make_proxy(kind: type[_Proxy], original: Module, state: object, shell: Any = None) -> Any:
    """The proxy keeps the original alive. A `shell` is an object from `empty_module`, which becomes the proxy."""
    cls = _proxy_class(kind, type(original))
    proxy = _allocate(cls) if shell is None else shell
    _set_class(proxy, cls)
    for name, value in (("__sferic_original__", original), ("__sferic_state__", state), ("__dict__", vars(original))):
        object.__setattr__(proxy, name, value)
    return proxy


@skip_dynamo_recursively
def _sync(proxy: Any) -> bool:
    """Catch up with an original whose class or `__dict__` was replaced, as parametrizing and sharding do."""
    original, bases = proxy.__sferic_original__, type(proxy).__bases__
    is_stale = bases[-1] is not type(original) or proxy.__dict__ is not original.__dict__
    if is_stale:
        _make_proxy(bases[0], original, proxy.__sferic_state__, proxy)
    return is_stale


def _allocate(cls: type) -> Any:
    """A bare instance, made without calling any `__new__` of the user's."""
    makers = (vars(base).get("__new__") for base in cls.__mro__)
    return next(maker for maker in makers if inspect.isbuiltin(maker))(cls)


def _proxy_class(kind: type[_Proxy], real: type[Module]) -> type:
    if (known := _proxy_classes.get((id(kind), id(real)))) is not None:
        return known
    # Slots, and the contents of a builtin base, aren't in the shared `__dict__`.
    namespace: dict[str, Any] = {
        name: _forwarded(member)
        for base in real.__mro__[:-1]
        for name, member in vars(base).items()
        if type(member) in _NATIVE_MEMBERS and member is inspect.getattr_static(real, name)
        if name not in ("__getattribute__", *vars(_Proxy), "__reduce_ex__")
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


# What a compiled module adds to the proxy.


class _CompiledForwards:
    """`direct` is the class's own forward, compiled. `indirect` is compiled too, and calls the forward it is given."""

    def __init__(self, cls: type[Module], options: Options) -> None:
        self.options = options
        self.report = Report(cls.__name__, options)
        self.methods = MethodCalls(self.report)
        self.indirect = compile_callable(_call_forward, self.report)
        self.compile_forward_of(cls)

    def compile_forward_of(self, cls: type[Module]) -> None:
        plain = inspect.getattr_static(cls, "forward")
        self.plain = plain if type(plain) is FunctionType else None
        self.direct = self.plain and compile_callable(self.plain, self.report)


def _call_forward(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _bind_forward(indirect: Callable[..., Any], eager: Callable[..., Any]) -> Callable[..., Any]:
    """What stands for a forward that was assigned to the module, or to its class after `compile`."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        return indirect(eager, *args, **kwargs)

    return functools.update_wrapper(forward, eager, updated=())


(_BOUND_FORWARD_CODE,) = inner_code(_bind_forward)
skip_dynamo(_bind_forward(len, len))  # this marks the code, which every such function shares


class _ForwardDescriptor:
    """A data descriptor, so that a `forward` in the shared `__dict__` is compiled too, rather than hiding ours.

    What it gives is bound to the original, so the user's code sees its own `self`. It is a method where eager's is.
    """

    @skip_dynamo_recursively
    def __get__(self, module: Any, owner: Any = None) -> Any:
        if module is None:
            return _real_class(owner).forward
        original, forwards = module.__sferic_original__, module.__sferic_state__
        if "forward" not in original.__dict__ and type(original).forward is forwards.plain:
            return bind_method(forwards.direct, original)
        _sync(module)
        eager = original.forward
        if isinstance(eager, MethodType):
            return bind_method(_bind_forward(forwards.indirect, eager.__func__), eager.__self__)
        return _bind_forward(forwards.indirect, eager)

    def __set__(self, module: Any, forward: Any) -> None:
        original = module.__sferic_original__
        is_method = type(forward) is MethodType and _real_module(forward.__self__) is original
        function = forward.__func__ if is_method else forward
        # Putting back what was read restores what was there.
        if is_method and function is module.__sferic_state__.direct:
            original.__dict__.pop("forward", None)
            return
        if type(function) is FunctionType and function.__code__ is _BOUND_FORWARD_CODE:
            function = vars(function)["__wrapped__"]
        original.__dict__["forward"] = MethodType(function, original) if is_method else function

    def __delete__(self, module: Any) -> None:
        object.__delattr__(module.__sferic_original__, "forward")


class _CompiledModule(_Proxy):
    __slots__ = ()
    forward = _ForwardDescriptor()

    @property
    def __sferic__(self) -> Any:
        return self.__sferic_state__.report

    def __copy__(self) -> Module:
        return compile_module(copy.copy(self.__sferic_original__), self.__sferic_state__.options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        original = copy.deepcopy(self.__sferic_original__, memo)
        # If the state refers back to this module, its copy has been made meanwhile.
        return memo[id(self)] if id(self) in memo else compile_module(original, self.__sferic_state__.options)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return pickling.reduce(self.__sferic_original__, self.__sferic_state__.options)


class _CompiledGraphModule(_CompiledModule):
    __slots__ = ()

    def recompile(self) -> Any:
        """GraphModule writes the new forward on `type(self)`, so it must run on the original."""
        code = self.__sferic_original__.recompile()
        self.__sferic_state__.compile_forward_of(type(self.__sferic_original__))
        return code


pickling.recompile.register(Module, compile_module)


# Pickles of format 1 refer to the next two functions by name.


def empty_module() -> Module:
    shell: Module = _allocate(_slots_base(Module))
    return shell


def restore_module(shell: Module, state: tuple[Any, ...]) -> None:
    pickling.check_format(state[0])
    _, original, keywords = state
    compile_module(original, Options.parse(keywords), shell)
