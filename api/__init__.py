"""Sferic, a compiler for PyTorch: the result eager would give, sooner, or a plain statement of why not.

This file has the public names. The others in this folder:

    what `compile` returns   targets.py picks among function.py, module.py, graph_function.py and backend.py
    a compiled module        proxy.py shares the original's state; methods.py and own_type.py serve its other methods
    serving a call           options.py, dispatch/, then pipeline.py, linking.py and checking.py to build a program
    reports                  report.py keeps the record that explanation.py prints
    other processes          pickling.py keeps no compiled code; serving.py has `save` and `load`, which use stored/
    for executors' authors   testing/
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

import torch

from sferic import executors, ir, transforms
from sferic.explanation import explain, program_of, show
from sferic.frontends._torch.tensors import mark_static
from sferic.frontends.builder import GraphBuilder
from sferic.frontends.bytecode.rules.opaque import opaque
from sferic.frontends.fx import to_graph_module
from sferic.ir.errors import SfericError, SfericWarning
from sferic.ir.graph import Graph
from sferic.options import Options
from sferic.registry import Executor, Kernel
from sferic.report import Stats, report_of
from sferic.serving import load, release_memory, save, seal
from sferic.targets import compile_target

__all__ = [
    "Executor",
    "Graph",
    "GraphBuilder",
    "Kernel",
    "SfericError",
    "SfericWarning",
    "compile",
    "executors",
    "explain",
    "graphs",
    "ir",
    "load",
    "mark_static",
    "opaque",
    "release_memory",
    "save",
    "seal",
    "show",
    "stats",
    "to_graph_module",
    "transforms",
]
__version__ = "0.1.0"

T = TypeVar("T", bound=Callable[..., Any])


@overload
def compile(target: T, /, **options: Any) -> T: ...
@overload
def compile(target: Graph | torch.export.ExportedProgram, /, **options: Any) -> Callable[..., Any]: ...
@overload
def compile(**options: Any) -> Callable[[T], T]: ...
def compile(
    target: Any = ...,
    /,
    *,
    executors: Sequence[Any] | None = None,
    frontend: str = "bytecode",
    transforms: Sequence[Any] = (),
    cuda_graphs: bool = False,
    dynamic: bool | None = None,
    max_traces: int = 32,
    strict: bool = False,
    check: bool = False,
    freeze: bool = False,
    **unknown: Any,
) -> Any:
    """Compile a function, module, `Graph`, `GraphModule` or `ExportedProgram`. Also a decorator.

    Args:
        executors: in priority order: names, executors, or their modules. `torch` always comes last.
            The default is all that are available.
        frontend: "bytecode" or "fx".
        transforms: your own passes.
        cuda_graphs: capture and replay CUDA regions.
        dynamic: when sizes and numbers turn symbolic: once seen to change (None), at once (True) or never (False).
        max_traces: how often the target may be traced. Past that, a call that no variant serves falls back.
        strict: raise a `SfericError` wherever the default would warn and fall back.
        check: compare each new program with eager, and raise a `SfericError` that names the first node to differ.
        freeze: promise that weights won't change, so that they are packed once, and constants are folded.
    """
    given = {"executors": executors, "frontend": frontend, "transforms": transforms, "cuda_graphs": cuda_graphs}
    others = {"dynamic": dynamic, "max_traces": max_traces, "strict": strict, "check": check, "freeze": freeze}
    options = Options.parse(given | others | unknown)
    return functools.partial(compile_target, options=options) if target is ... else compile_target(target, options)


def stats(compiled: object) -> Stats:
    """How the calls so far were served: `.calls`, `.hits`, `.traces` and `.fallbacks`."""
    return report_of(compiled).stats()


def graphs(compiled: object, *, call: int | None = None) -> dict[str, Graph]:
    """The last call's graph after each stage, in order. Empty if that call had no graph.

    `call` is the number of an earlier call that traced, as `explain` gives it.
    """
    program = program_of(report_of(compiled), call)
    return {} if program is None else dict(program.stages)
