"""A compiled module: a proxy of the original, which differs only in that its `forward` is compiled."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch.fx import GraphModule
from torch.nn import Module

from sferic import pickling
from sferic.function import compile_callable
from sferic.ir.private import dynamo
from sferic.options import Options
from sferic.proxy import Proxy, empty_shell, follow, make_proxy, real_class, real_module
from sferic.report import Report


def compile_module(module: Module, options: Options, shell: Module | None = None) -> Module:
    """The original stays eager. Hooks on the module itself run eagerly, around the compiled forward."""
    original = real_module(module)
    kind = _CompiledGraph if isinstance(original, GraphModule) else _Compiled
    compiled: Module = make_proxy(kind, original, _Programs(type(original), options), shell)
    return compiled


class _Programs:
    """`direct` is the class's own forward, compiled. `indirect` takes any other as an argument."""

    def __init__(self, cls: type[Module], options: Options) -> None:
        self.options = options
        self.report = Report(cls.__name__)
        self.indirect = compile_callable(_call_forward, options, self.report)
        self.take_forward(cls)

    def take_forward(self, cls: type[Module]) -> None:
        plain = inspect.getattr_static(cls, "forward")
        self.plain = plain if type(plain) is FunctionType else None
        self.direct = self.plain and compile_callable(self.plain, self.options, self.report)


def _call_forward(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _served_by(indirect: Callable[..., Any], eager: Callable[..., Any]) -> Callable[..., Any]:
    def forward(*args: Any, **kwargs: Any) -> Any:
        return indirect(eager, *args, **kwargs)

    return functools.update_wrapper(forward, eager, updated=())


(_SERVED,) = (constant for constant in _served_by.__code__.co_consts if type(constant) is CodeType)
dynamo.skipped(_served_by(len, len))


class _Forward:
    """A data descriptor, so that a `forward` in the shared `__dict__` is compiled too, rather than hiding ours.

    What it gives is bound to the original, so the user's code sees its own `self`. It is a method where eager's is.
    """

    @dynamo.skipped_with_callees
    def __get__(self, module: Any, owner: Any = None) -> Any:
        if module is None:
            return real_class(owner).forward
        original, programs = module.__sferic_original__, module.__sferic_state__
        if "forward" not in original.__dict__ and type(original).forward is programs.plain:
            return dynamo.bind(programs.direct, original)
        follow(module)
        eager = original.forward
        if isinstance(eager, MethodType):
            return dynamo.bind(_served_by(programs.indirect, eager.__func__), eager.__self__)
        return _served_by(programs.indirect, eager)

    def __set__(self, module: Any, forward: Any) -> None:
        original = module.__sferic_original__
        is_method = type(forward) is MethodType and real_module(forward.__self__) is original
        function = forward.__func__ if is_method else forward
        # Putting back what was read restores what was there.
        if is_method and function is module.__sferic_state__.direct:
            original.__dict__.pop("forward", None)
            return
        if type(function) is FunctionType and function.__code__ is _SERVED:
            function = vars(function)["__wrapped__"]
        original.__dict__["forward"] = MethodType(function, original) if is_method else function

    def __delete__(self, module: Any) -> None:
        object.__delattr__(module.__sferic_original__, "forward")


class _Compiled(Proxy):
    __slots__ = ()
    forward = _Forward()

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


class _CompiledGraph(_Compiled):
    __slots__ = ()

    def recompile(self) -> Any:
        """It writes methods on `type(self)` that work only for instances of just that class."""
        code = self.__sferic_original__.recompile()
        self.__sferic_state__.take_forward(type(self.__sferic_original__))
        return code


# Pickles of format 1 refer to the next two functions by name.


def empty_module() -> Module:
    shell: Module = empty_shell()
    return shell


def restore_module(shell: Module, state: tuple[Any, ...]) -> None:
    pickling.check_format(state[0])
    _, original, keywords = state
    compile_module(original, Options.parse(keywords), shell)
