"""The wrapper for each kind of thing that can be compiled."""

from typing import Any

import torch
from attrs import evolve

from sferic.function import CompiledFunction
from sferic.graph_function import GraphFunction
from sferic.ir.graph import Graph
from sferic.module import compile_module
from sferic.options import Options


def compile_target(target: Any, options: Options) -> Any:
    if isinstance(target, Graph):
        return GraphFunction(target, options)
    if isinstance(target, torch.export.ExportedProgram):
        target = target.module()
    if isinstance(target, torch.fx.GraphModule):
        options = evolve(options, frontend="fx")
    if isinstance(target, torch.nn.Module):
        return compile_module(target, options)
    if not callable(target):
        raise TypeError(f"sferic.compile takes a function, a module or a graph, not a {type(target).__name__}")
    return CompiledFunction(target, options)
