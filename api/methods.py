"""A compiled module's other methods, such as `generate`: Python runs them, and the modules they call are compiled."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from sferic.dispatch import Dispatcher
from sferic.dispatch.children import SURVEY_SPACING, Child, Children, is_serving
from sferic.dispatch.variants import Args, Kwargs
from sferic.frontends._torch.callables import call_module
from sferic.frontends._torch.compiler import dynamo_frame_callback, is_eager_forced
from sferic.frontends.bytecode import calls
from sferic.ir._torch import missing_names, skip_dynamo, skip_dynamo_recursively
from sferic.options import is_disabled
from sferic.own_type import with_exact_type
from sferic.report import Report

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter

_ASYNCHRONOUS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class MethodCalls:
    """The children of one compiled module's methods. A child has the same variants whichever method calls it."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self.known: dict[int, Child] = {}
        self.by_method: dict[str, Children] = {}
        self.is_off = is_disabled() or bool(missing_names)

    def run(self, owner: Module, name: str, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if self.is_off or is_serving() or dynamo_frame_callback() or is_eager_forced():
            return function(*args, **kwargs)
        if name not in self.by_method:
            # A user's pass applies to every call, so no module may wait for the next survey.
            spacing = 1 if self.report.options.transforms else SURVEY_SPACING
            self.by_method[name] = Children(self.known, races=False, spacing=spacing)
        return self.by_method[name].run(function, functools.partial(self._adopt, owner), args, kwargs)

    def _adopt(self, owner: Module, module: Module) -> Dispatcher | None:
        """Only a part of the model: a loss that the method has just made won't be called again."""
        path = next((path for path, part in owner.named_modules() if part is module), None)
        return Dispatcher(call_module, self.report.for_child(path), depth=1) if path else None


def served_methods(cls: type[Module]) -> dict[str, _Method]:
    """A descriptor for each method that the class adds to `Module`."""
    members = {name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()}
    return {
        name: _Method(cls, name, member)
        for name, member in members.items()
        if type(member) is FunctionType and not member.__code__.co_flags & _ASYNCHRONOUS
        if not name.startswith("__") and not hasattr(Module, name) and name != "recompile"
    }


class _Method:
    """It finds the real method on each use, since that may be replaced in its class."""

    def __init__(self, cls: type[Module], name: str, function: FunctionType) -> None:
        self.namespaces = tuple(map(vars, cls.__mro__))
        self.cls, self.name = cls, name
        self.last = function, _serving(function, name)  # a real method, and what stands for it

    @skip_dynamo_recursively
    def __get__(self, module: Any, owner: Any = None) -> Any:
        if module is None:
            return getattr(self.cls, self.name)
        for namespace in self.namespaces:
            if self.name in namespace:
                member = namespace[self.name]
                break
        else:
            raise AttributeError(self.name)
        if type(member) is not FunctionType or is_dynamo_compiling():
            return member.__get__(module, self.cls) if hasattr(type(member), "__get__") else member
        if (last := self.last)[0] is not member:
            last = self.last = member, _serving(member, self.name)
        return MethodType(last[1], module)


def _serving(real: Any, name: str) -> Callable[..., Any]:
    function = with_exact_type(real)

    def method(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not hasattr(type(module), "__sferic_state__"):
            return function(module, *args, **kwargs)
        return module.__sferic_state__.methods.run(module, name, function, (module, *args), kwargs)

    def generator(module: Any, /, *args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        return (yield from _Resumed(function(module, *args, **kwargs), module, name))

    return functools.update_wrapper(generator if inspect.isgeneratorfunction(real) else method, function)


skip_dynamo(_serving(lambda: None, ""))  # this marks the code, which every such function shares


class _Resumed:
    """A generator whose children are compiled while it runs, but not while it waits at a `yield`."""

    def __init__(self, generator: Generator[Any, Any, Any], module: Any, name: str) -> None:
        self.generator, self.throw, self.close = generator, generator.throw, generator.close
        self.module, self.name = module, name

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, value: Any) -> Any:
        return self.module.__sferic_state__.methods.run(self.module, self.name, self.generator.send, (value,), {})


@calls.rule(*calls.inner_code(_serving))
def _inline(vm: Interpreter, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """In a function that is itself compiled, the method and its modules become part of that graph."""
    return calls.start(vm, vm.getattr(method, "__wrapped__"), args, kwargs)
