"""A compiled module that is still that module: an instance of a subclass, sharing the original's state."""

from __future__ import annotations

import copy
import functools
import inspect
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

from attrs import frozen
from torch.nn import Module

from sferic.ir.errors import SfericError
from sferic.ir.private import dynamo
from sferic.options import Options
from sferic.report import Report

PICKLE_FORMAT = 1


@frozen
class _Origin:
    base: type[Module]
    module: weakref.ref[Module]
    options: Options


def compile_module(module: Module, options: Options) -> Module:
    """The original stays eager. Hooks on the module itself run eagerly, around the compiled forward."""
    original = original_of(module) if hasattr(type(module), "__sferic_origin__") else module
    compiled: Module = object.__new__(_compiled_class(original, options))
    object.__setattr__(compiled, "__dict__", original.__dict__)
    return compiled


def _compiled_class(original: Module, options: Options, report: Report | None = None) -> type[Module]:
    base = type(original)
    report = report or Report(base.__name__)

    def __setattr__(self: Module, name: str, value: Any) -> None:
        if name == "__class__":
            _change_class(self, value)
        else:
            base.__setattr__(self, name, value)

    namespace = {
        # Libraries recognise a model by these.
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__sferic__": report,
        "__sferic_origin__": _Origin(base, weakref.ref(original), options),
        "__getattr__": _parametrized_getattr(base),
        "__setattr__": __setattr__,
        "__reduce_ex__": _reduce,
        "__deepcopy__": _deep_copy,
        "__copy__": lambda self: compile_module(copy.copy(original_of(self)), options),
        "forward": _Forward(base, options, report),
    }
    made: type[Module] = type(base)(base.__name__, (base,), namespace)  # type: ignore[misc]
    return made


class _Forward:
    """A data descriptor, so that a `forward` in the shared `__dict__` is compiled too, rather than hiding ours."""

    def __init__(self, base: type[Module], options: Options, report: Report) -> None:
        from sferic.frontend import compile_callable

        def call_current_forward(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            return _eager_forward(module, base)(*args, **kwargs)

        self.base = base
        self.plain = inspect.getattr_static(base, "forward")
        self.indirect = compile_callable(call_current_forward, options, report)
        is_function = inspect.isfunction(self.plain)
        self.direct = compile_callable(self.plain, options, report) if is_function else None

    @dynamo.skipped_with_callees
    def __get__(self, module: Module | None, owner: type | None = None) -> Any:
        if module is None:
            return self.direct or self.indirect
        if self.direct is not None and "forward" not in module.__dict__ and self.base.forward is self.plain:
            return self.direct.__get__(module, owner)
        forward = functools.partial(self.indirect, module)
        forward.__dict__.update(__wrapped__=_eager_forward(module, self.base), __name__="forward")
        return forward

    def __set__(self, module: Module, forward: Callable[..., Any]) -> None:
        # Putting back what was read must not make the forward call itself.
        if isinstance(forward, functools.partial) and forward.func is self.indirect:
            forward = forward.__wrapped__  # type: ignore[attr-defined]
        if isinstance(forward, MethodType) and forward.__func__ is self.direct and forward.__self__ is module:
            module.__dict__.pop("forward", None)
        else:
            module.__dict__["forward"] = forward

    def __delete__(self, module: Module) -> None:
        if module.__dict__.pop("forward", None) is None:
            raise AttributeError("forward")


def _eager_forward(module: Module, base: type[Module]) -> Any:
    if not hasattr(type(module), "__sferic_origin__"):  # the FX frontend traces the eager twin
        return module.forward
    if "forward" in module.__dict__:
        return module.__dict__["forward"]
    return next(vars(cls)["forward"] for cls in base.__mro__ if "forward" in vars(cls)).__get__(module, base)


def _parametrized_getattr(base: type[Module]) -> Callable[[Module, str], Any]:
    """A parametrization, such as `weight_norm`, puts its property on the class of one twin. This serves the other."""

    def __getattr__(self: Module, name: str) -> Any:
        modules = self.__dict__.get("_modules", ())
        if "parametrizations" in modules and name in modules["parametrizations"]:
            return modules["parametrizations"][name]()
        return base.__getattr__(self, name)

    return __getattr__


def _change_class(compiled: Module, new: type[Module]) -> None:
    """Keep the original working, and the compiled module compiled, when a library swaps the class."""
    origin, original = _origin(compiled), original_of(compiled)
    if not hasattr(new, "__sferic_origin__"):  # as when a lazy module materialises
        original.__class__ = new
        new = _compiled_class(original, origin.options, type(compiled).__sferic__)  # type: ignore[attr-defined]
    elif "__sferic_origin__" in vars(new):
        original.__class__ = origin.base
    else:
        namespace = {"__module__": origin.base.__module__, "__getattr__": _parametrized_getattr(origin.base)}
        original.__class__ = type(origin.base.__name__, (origin.base,), namespace)
    object.__setattr__(compiled, "__class__", new)


def _origin(compiled: Module) -> _Origin:
    origin: _Origin = type(compiled).__sferic_origin__  # type: ignore[attr-defined]
    return origin


def original_of(compiled: Module) -> Module:
    """The eager module that shares this one's state: the user's own if it still lives."""
    origin = _origin(compiled)
    original = origin.module()
    if original is None or original.__dict__ is not compiled.__dict__:
        original = object.__new__(origin.base)
        object.__setattr__(original, "__dict__", compiled.__dict__)
    return original


def _become(shell: Module, original: Module, options: Options) -> None:
    object.__setattr__(shell, "__class__", _compiled_class(original, options))
    object.__setattr__(shell, "__dict__", original.__dict__)


def _deep_copy(compiled: Module, memo: dict[int, Any]) -> Module:
    shell = memo[id(compiled)] = empty_module()  # first, since the state may refer back to the module
    _become(shell, copy.deepcopy(original_of(compiled), memo), _origin(compiled).options)
    return shell


def _reduce(compiled: Module, protocol: int) -> tuple[Any, ...]:
    state = PICKLE_FORMAT, original_of(compiled), _origin(compiled).options.to_keywords()
    return empty_module, (), state, None, None, restore_module


# Pickles refer to the next two functions by name, so their names and module never change.


def empty_module() -> Module:
    return object.__new__(Module)


def restore_module(shell: Module, state: tuple[Any, ...]) -> None:
    if state[0] != PICKLE_FORMAT:
        raise SfericError(f"this module was pickled in format {state[0]}, by a later Sferic. Upgrade Sferic to load it")
    _, original, keywords = state
    _become(shell, original, Options.parse(keywords))
