"""The compiled function."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from types import CodeType, MethodType
from typing import TYPE_CHECKING, Any

from torch import is_grad_enabled
from torch.compiler import is_dynamo_compiling

from sferic.calls.dispatcher import Dispatcher
from sferic.frontends.bytecode import calls
from sferic.frontends.bytecode.intercepts import intercept
from sferic.ir.private import dynamo
from sferic.ir.private.dynamo import frame_callback
from sferic.options import Options
from sferic.report import Report
from sferic.runtime.autograd import checkpoint_log
from sferic.runtime.entry import Failure

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter


def compile_function(function: Callable[..., Any], options: Options, report: Report | None = None) -> Any:
    """A real Python function, so that it binds as a method, and has the signature of the one that it wraps."""
    if isinstance(function, MethodType):  # so that a deep copy of its object gets a method of its own
        return MethodType(compile_function(function.__func__, options, report), function.__self__)
    report = report or Report(getattr(function, "__qualname__", type(function).__name__))
    compiled = functools.update_wrapper(_front(Dispatcher(function, options, report)), function)
    vars(compiled)["__sferic__"] = report
    return compiled


def _front(dispatcher: Dispatcher) -> Callable[..., Any]:
    function, name = dispatcher.function, dispatcher.report.name

    @dynamo.skipped
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or frame_callback():
            if _is_left_to_dynamo(name):
                return function(*args, **kwargs)
            return dynamo.call_without_dynamo(this(), args, kwargs)
        if is_grad_enabled() and (log := checkpoint_log(dispatcher)) is not None:
            return dispatcher.serve_in_checkpoint(log, args, kwargs)
        entries = dispatcher.entries
        if not entries:
            return dispatcher.serve(args, kwargs, entries, [])[0]
        result = entries[0](args, kwargs)
        return dispatcher.serve(args, kwargs, entries, [result])[0] if type(result) is Failure else result

    this = weakref.ref(compiled)  # a cycle would keep the programs until the collector runs
    return compiled


@dynamo.run_at_trace_time
def _is_left_to_dynamo(name: str) -> bool:
    if is_left := dynamo.wants_whole_graph():
        problem = f"{name} is called by a function under torch.compile(fullgraph=True), which allows no graph break"
        Options().complain(problem, "Dynamo compiles it in Sferic's place")
    return is_left


def _count_hit(report: Report) -> None:
    report.hits += 1


@intercept(*(constant for constant in _front.__code__.co_consts if type(constant) is CodeType), told=True)
def _inline(vm: Interpreter, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A compiled function that another calls becomes part of the caller's graph, which then serves it too."""
    vm.defer(_count_hit, vm.getattr(compiled, "__sferic__"), counted=False)
    return calls.start(vm, vm.getattr(compiled, "__wrapped__"), args, kwargs)
