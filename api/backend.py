"""Compiling FX graphs: those that `torch.compile` hands to its backend, and those that the user brings."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from attrs import evolve
from torch import fx

from sferic.frontends._torch import (
    INPUT_CHECKER,
    dynamo_errors,
    flatten_arguments,
    graph_break,
    is_generated_forward,
    with_own_code,
)
from sferic.frontends.fx.walking import run_graph
from sferic.function import record_calls
from sferic.ir.errors import SfericError
from sferic.ir.graph import Source
from sferic.module import compile_module
from sferic.options import OptionError, Options
from sferic.report import Event, Report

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
    return _compile_graph(module, Options.parse({**_MODES[mode], **(options or {})}), Report("graph"))


def compile_fx_program(program: fx.GraphModule | torch.export.ExportedProgram, options: Options) -> torch.nn.Module:
    module: Any = program.module() if isinstance(program, torch.export.ExportedProgram) else program
    if not is_generated_forward(type(module).forward):
        _ = module.code  # a lazy GraphModule writes its forward now
    return compile_module(module, evolve(options, frontend="fx"))


def compile_with_fx(function: Callable[..., Any], options: Options, report: Report) -> Callable[..., Any]:
    """The `forward` of a GraphModule has its graph already. Dynamo makes the graphs of any other function."""
    make = _from_own_graph if is_generated_forward(function) else _through_dynamo
    return make(function, options, report)


def _compile_graph(module: fx.GraphModule, options: Options, report: Report) -> Callable[..., Any]:
    run = record_calls(run_graph, options, report)

    def compiled(*inputs: Any) -> Any:
        return run(module, list(inputs))

    vars(compiled)["__sferic__"] = report
    return compiled


def _from_own_graph(forward: Callable[..., Any], options: Options, report: Report) -> Callable[..., Any]:
    signature = inspect.signature(forward)
    is_plain = all(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in signature.parameters.values())
    run = record_calls(run_graph, options, report)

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


def _through_dynamo(function: Callable[..., Any], options: Options, report: Report) -> Callable[..., Any]:
    graphs = Report(
        report.name, events=report.events
    )  # counts the calls of each graph, where `report` counts whole ones
    told: set[str] = set()

    def tell(reason: str, remedy: str, where: Source | None = None) -> None:
        if reason not in told or options.strict:
            told.add(reason)
            report.events.append(Event("fallback", report.calls, reason, where))
            options.complain(
                f"{report.name} can't be compiled whole{f' at {where}' if where else ''}: {reason}", remedy
            )

    def compile_graph(module: fx.GraphModule, examples: Sequence[Any]) -> Any:
        if cause := graph_break(module):
            where = Source(cause[1][-1].filename, cause[1][-1].lineno) if cause[1] else None
            tell(f"Dynamo breaks the graph ({cause[0].splitlines()[0]})", "The parts are compiled one by one", where)
        return _compile_graph(module, options, graphs)

    @functools.cache
    def traced() -> Callable[..., Any]:
        entry = with_own_code(function)
        return torch.compile(entry, backend=compile_graph, dynamic=options.dynamic, fullgraph=options.strict)

    def compiled(*args: Any, **kwargs: Any) -> Any:
        before = graphs.stats()
        try:
            result = traced()(*args, **kwargs)
        except dynamo_errors() as error:
            raise SfericError(f"{report.name} can't be compiled: {error}") from error
        report.last = graphs.last
        if graphs.calls == before.calls or graphs.fallbacks > before.fallbacks:
            report.fallbacks += 1
        elif graphs.traces > before.traces:
            report.traces += 1
        else:
            report.hits += 1
        if graphs.calls == before.calls:
            report.last = None
            tell("Dynamo makes no graph of it", "It runs eagerly")
        return result

    return compiled
