"""A compiled module: a proxy of the original, whose `forward` is compiled, as are the modules that its methods call."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from torch.fx import GraphModule
from torch.nn import Module

from sferic import pickling
from sferic.frontends._torch.compiler import bind_method
from sferic.frontends.bytecode.calls import inner_code
from sferic.function import compile_callable
from sferic.ir._torch import skip_dynamo, skip_dynamo_recursively
from sferic.methods import MethodCalls
from sferic.options import Options
from sferic.proxy import Proxy, empty_shell, make_proxy, real_class, real_module, sync
from sferic.report import Report


def compile_module(module: Module, options: Options, shell: Module | None = None) -> Module:
    """The original stays eager. Hooks on the module itself run eagerly, around the compiled forward."""
    original = real_module(module)
    kind = _CompiledModule
    if isinstance(original, GraphModule):
        kind, _ = _CompiledGraphModule, original.code  # a lazy GraphModule writes its forward now
    compiled: Module = make_proxy(kind, original, _CompiledForwards(type(original), options), shell)
    return compiled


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
            return real_class(owner).forward
        original, forwards = module.__sferic_original__, module.__sferic_state__
        if "forward" not in original.__dict__ and type(original).forward is forwards.plain:
            return bind_method(forwards.direct, original)
        sync(module)
        eager = original.forward
        if isinstance(eager, MethodType):
            return bind_method(_bind_forward(forwards.indirect, eager.__func__), eager.__self__)
        return _bind_forward(forwards.indirect, eager)

    def __set__(self, module: Any, forward: Any) -> None:
        original = module.__sferic_original__
        is_method = type(forward) is MethodType and real_module(forward.__self__) is original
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


class _CompiledModule(Proxy):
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
    return empty_shell()


def restore_module(shell: Module, state: tuple[Any, ...]) -> None:
    pickling.check_format(state[0])
    _, original, keywords = state
    compile_module(original, Options.parse(keywords), shell)
