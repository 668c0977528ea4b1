"""Compiling FX graphs: those that `torch.compile` hands to its backend, and those that the user brings."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.compiler import is_dynamo_compiling

from sferic.dispatch import call_under_dynamo, dispatching
from sferic.frontends._torch.compiler import (
    INPUT_CHECKER,
    dynamo_errors,
    dynamo_frame_callback,
    flatten_arguments,
    graph_break,
    is_eager_forced,
    is_generated_forward,
    with_own_code,
)
from sferic.frontends.fx.importing import run_graph
from sferic.ir._torch import skip_dynamo
from sferic.ir.errors import SfericError
from sferic.ir.graph import Source
from sferic.options import OptionError, Options
from sferic.report import SEALED, FallbackEvent, Report

__all__ = ["backend"]

_MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune": {"cuda_graphs": True},
    "max-autotune-no-cudagraphs": {},
}


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str = "default",
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """The backend of `torch.compile(model, backend="sferic")`. Its `options` are those of `sferic.compile`."""
    if mode not in _MODES:
        raise OptionError(f"mode can't be {mode!r}. It can be: {', '.join(map(repr, _MODES))}")
    return _compile_graph(module, Report("graph", Options.parse({**_MODES[mode], **(options or {})})))


def compile_with_fx(function: Callable[..., Any], report: Report) -> Callable[..., Any]:
    """The `forward` of a GraphModule has its graph already. Dynamo makes the graphs of any other function."""
    call = (_from_own_graph if is_generated_forward(function) else _through_dynamo)(function, report)
    has_passes = bool(report.options.transforms)

    @skip_dynamo
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or dynamo_frame_callback():
            return call_under_dynamo(call, function, report.name, has_passes, args, kwargs)
        return (function if is_eager_forced() else call)(*args, **kwargs)

    return compiled


def _compile_graph(module: fx.GraphModule, report: Report) -> Callable[..., Any]:
    run = dispatching(run_graph, report)

    def compiled(*inputs: Any) -> Any:
        return run(module, list(inputs))

    vars(compiled)["__sferic__"] = report
    return compiled


def _from_own_graph(forward: Callable[..., Any], report: Report) -> Callable[..., Any]:
    signature = inspect.signature(forward)
    is_plain = all(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in signature.parameters.values())
    run = dispatching(run_graph, report)

    def compiled(module: fx.GraphModule, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) + 1 != len(signature.parameters) or not is_plain:
            bound = signature.bind(module, *args, **kwargs)
            bound.apply_defaults()
            args = tuple(bound.arguments.values())[1:]
        inputs = flatten_arguments(module, args)
        if (check := getattr(module, INPUT_CHECKER, None)) is not None:
            check(*inputs)
        return module.graph.process_outputs(run(module, inputs))

    return compiled


def _through_dynamo(function: Callable[..., Any], report: Report) -> Callable[..., Any]:
    options, verdict = report.options, " can't be compiled whole"
    parts = Report(report.name, options, events=report.events)  # counts the calls of each of Dynamo's graphs

    def compile_graph(module: fx.GraphModule, examples: Sequence[Any]) -> Any:
        if cause := graph_break(module):
            text, stack = cause
            where = Source(stack[-1].filename, stack[-1].lineno) if stack else None
            reason = f"Dynamo breaks the graph ({text.splitlines()[0]})"
            report.warn_once(FallbackEvent(reason, where, "The parts are compiled one by one", verdict))
        return _compile_graph(module, parts)

    @functools.cache
    def traced() -> Callable[..., Any]:
        entry = with_own_code(function)
        return torch.compile(entry, backend=compile_graph, dynamic=options.dynamic, fullgraph=options.strict)

    def compiled(*args: Any, **kwargs: Any) -> Any:
        before, parts.is_sealed = parts.stats(), report.is_sealed
        try:
            with contextlib.nullcontext() if report.may_trace else torch.compiler.set_stance("eager_on_recompile"):
                result = traced()(*args, **kwargs)
        except dynamo_errors() as error:
            raise SfericError(f"{report.name} can't be compiled: {error}") from error
        if parts.calls == before.calls:
            report.record_fallback(
                FallbackEvent(SEALED if report.is_sealed else "Dynamo makes no graph of it", verdict=verdict)
            )
        else:
            report.record_parts(parts, before)
        return result

    return compiled
