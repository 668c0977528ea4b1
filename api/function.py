"""What `compile` returns for a function, a method or any other callable that is not a module."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from sferic import pickling
from sferic.dispatch import dispatching, optimizers  # noqa: F401 (for its rules)
from sferic.frontends._torch.compiler import DYNAMO_ORIGINAL, bind_method, set_dynamo_original
from sferic.ir._torch import missing_names, skip_dynamo_recursively
from sferic.options import Options, is_disabled
from sferic.report import Report


class CompiledFunction(functools.partial[Any]):
    """It is an object because a Python function would be shared by copies, and pickled only by name.

    It derives from `partial` because that passes a call on without a Python frame.
    """

    __slots__ = ("_options", "_target", DYNAMO_ORIGINAL)
    _options: Options
    _target: Callable[..., Any]

    def __new__(cls, target: Callable[..., Any], options: Options) -> Any:
        named = target.__func__ if isinstance(target, MethodType) else target
        wrapper = compile_callable(target, Report(str(getattr(named, "__qualname__", type(named).__name__)), options))
        self: Any = super().__new__(_Descriptor if _binds(target) else CompiledFunction, wrapper)
        self.__dict__ = vars(wrapper) | {"__wrapped__": target} if isinstance(wrapper, MethodType) else vars(wrapper)
        self.__module__, self.__doc__ = wrapper.__module__, wrapper.__doc__
        self._target, self._options = target, options
        set_dynamo_original(self, wrapper)
        return self

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self  # newer versions of `partial` would bind

    def __getattr__(self, name: str) -> Any:
        return getattr(self.func if hasattr(self.func, name) else self._target, name)

    def __repr__(self) -> str:
        return f"sferic.compile({self._target!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        target = copy.deepcopy(self._target, memo)
        if id(self) in memo:  # the target refers back to this
            return memo[id(self)]
        return self if target is self._target else CompiledFunction(target, self._options)

    def __reduce__(self) -> Any:
        found: Any = sys.modules.get(self.__module__)
        for name in self.__qualname__.split("."):
            found = getattr(found, name, None)
        # As a decorator it has taken its target's name.
        return self.__qualname__ if found is self else pickling.reduce(self._target, self._options)


class _Descriptor(CompiledFunction):
    """For a target that becomes a method when it stands in a class."""

    __slots__ = ()

    @skip_dynamo_recursively
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else bind_method(self.func, instance)


def _binds(target: object) -> bool:
    is_bound = isinstance(target, MethodType | staticmethod | functools.partial) and type(target) is not _Descriptor
    return hasattr(type(target), "__get__") and not is_bound


def compile_callable(function: Callable[..., Any], report: Report) -> Any:
    """A real Python function or method, with the signature of the one that it wraps."""
    if isinstance(function, MethodType):
        return MethodType(compile_callable(function.__func__, report), function.__self__)
    if report.options.frontend == "fx" and not missing_names and not is_disabled():
        from sferic.backend import compile_with_fx  # only this frontend pays for the import

        compiled = compile_with_fx(function, report)
    else:
        compiled = dispatching(function, report)
    # Another callable's `__dict__` is its state, of which a copy would go stale.
    functools.update_wrapper(compiled, function, updated=["__dict__"] if isinstance(function, FunctionType) else [])
    vars(compiled)["__sferic__"] = report
    return compiled


pickling.recompile.register(object, CompiledFunction)
