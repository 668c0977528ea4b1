"""The compiled function."""

from __future__ import annotations

import copy
import functools
import sys
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from torch import is_grad_enabled
from torch.compiler import is_dynamo_compiling

from sferic import pickling
from sferic.dispatch import Dispatcher
from sferic.frontends._torch import (
    DYNAMO_ORIGINAL,
    bind_method,
    call_without_dynamo,
    dynamo_frame_callback,
    run_at_trace_time,
    set_dynamo_original,
    wants_whole_graph,
)
from sferic.frontends.bytecode import calls
from sferic.frontends.bytecode.intercepts import intercept
from sferic.frontends.guards.entry import Failure
from sferic.ir._torch import missing_names, skip_dynamo, skip_dynamo_recursively
from sferic.options import Options
from sferic.report import Report
from sferic.runtime.autograd import checkpoint_log

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter


class CompiledFunction(functools.partial[Any]):
    """What `compile` gives for a callable. A Python function would be shared by copies, and pickled only by name.

    It derives from `partial` because that passes a call on without a Python frame.
    """

    __slots__ = ("_options", "_target", DYNAMO_ORIGINAL)
    _options: Options
    _target: Callable[..., Any]

    def __new__(cls, target: Callable[..., Any], options: Options) -> Any:
        front = compile_callable(target, options)
        self: Any = super().__new__(_Descriptor if _binds(target) else CompiledFunction, front)
        self.__dict__ = vars(front) | {"__wrapped__": target} if isinstance(front, MethodType) else vars(front)
        self.__module__, self.__doc__ = front.__module__, front.__doc__
        self._target, self._options = target, options
        set_dynamo_original(self, front)
        return self

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self  # whatever this Python's `partial` does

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


def compile_callable(function: Callable[..., Any], options: Options, report: Report | None = None) -> Any:
    """A real Python function or method, with the signature of the one that it wraps."""
    if isinstance(function, MethodType):
        return MethodType(compile_callable(function.__func__, options, report), function.__self__)
    report = report or Report(str(getattr(function, "__qualname__", type(function).__name__)))
    if options.frontend == "fx" and not missing_names:
        from sferic.backend import compile_with_fx

        compiled = outside_dynamo(compile_with_fx(function, options, report), function, report.name)
    else:
        compiled = record_calls(function, options, report)
    # Another callable's `__dict__` is its state, of which a copy would go stale.
    functools.update_wrapper(compiled, function, updated=["__dict__"] * isinstance(function, FunctionType))
    vars(compiled)["__sferic__"] = report
    return compiled


def record_calls(function: Callable[..., Any], options: Options, report: Report) -> Callable[..., Any]:
    """Compile with the bytecode frontend."""
    dispatcher = Dispatcher(function, options, report)
    if missing_names:
        return lambda *args, **kwargs: dispatcher(*args, **kwargs)

    @skip_dynamo
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or dynamo_frame_callback():
            return _under_dynamo(this(), function, report.name, args, kwargs)
        if is_grad_enabled() and (log := checkpoint_log(dispatcher)) is not None:
            return dispatcher.serve_in_checkpoint(log, args, kwargs)
        entries = dispatcher.entries
        if not entries:
            return dispatcher.serve(args, kwargs, entries, [])[0]
        result = entries[0](args, kwargs)
        return dispatcher.serve(args, kwargs, entries, [result])[0] if type(result) is Failure else result

    this = weakref.ref(compiled)  # a cycle would keep the programs until the collector runs
    vars(compiled).update(__sferic__=report, __wrapped__=function)
    return compiled


def outside_dynamo(call: Callable[..., Any], eager: Callable[..., Any], name: str) -> Callable[..., Any]:
    """`call`, for callers that may have switched Dynamo on."""

    @skip_dynamo
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or dynamo_frame_callback():
            return _under_dynamo(call, eager, name, args, kwargs)
        return call(*args, **kwargs)

    return compiled


@skip_dynamo
def _under_dynamo(call: Any, eager: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return eager(*args, **kwargs) if _is_left_to_dynamo(name) else call_without_dynamo(call, args, kwargs)


@run_at_trace_time
def _is_left_to_dynamo(name: str) -> bool:
    if is_left := wants_whole_graph():
        problem = f"{name} is called by a function under torch.compile(fullgraph=True), which allows no graph break"
        Options().complain(problem, "Dynamo compiles it in Sferic's place")
    return is_left


def _count_hit(report: Report) -> None:
    report.hits += 1


@intercept(*(constant for constant in record_calls.__code__.co_consts if type(constant) is CodeType), told=True)
def _inline(vm: Interpreter, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A compiled function that another calls becomes part of the caller's graph, which then serves it too."""
    report = vm.getattr(compiled, "__sferic__")
    if report is vm.owner:  # a module's forward that wraps its earlier self is still one call
        vm.outside.pin(report)
    else:
        vm.defer(_count_hit, report, counted=False)
    return calls.start(vm, vm.getattr(compiled, "__wrapped__"), args, kwargs)
