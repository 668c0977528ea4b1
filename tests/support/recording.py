"""Recording a function's ops with no interpreter: its Python runs natively, and leaves no guards."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from attrs import frozen

from sferic.frontends._torch.tensors import leaves_of
from sferic.frontends.recording.recorder import Recorder
from sferic.ir.graph import Graph


@frozen(eq=False)
class Recording:
    graph: Graph
    inputs: tuple[Any, ...]  # the real ones, in the graph's order
    result: Any


def record(
    function: Callable[..., Any],
    *tensors: torch.Tensor,
    dynamic: Mapping[int, Sequence[int]] | None = None,
) -> Recording:
    """Run `function(*tensors)` once. The outputs are the tensors in its result, and those it closes over are inputs.

    `dynamic` gives the symbolic axes of each argument. Only ops see the symbols: `tensor.shape` stays concrete.
    """
    inputs: list[Any] = []

    def discover(thing: Any) -> None:
        inputs.append(thing)
        if isinstance(thing, torch.Tensor):
            recorder.add_input(thing, "captured", static=True)
        else:
            recorder.add_object(thing, "generator")

    recorder = Recorder(discover)
    with recorder:
        for position, tensor in enumerate(tensors):
            if not recorder.knows(tensor):
                inputs.append(tensor)
                recorder.add_input(tensor, f"x{position}", sizes=dict.fromkeys((dynamic or {}).get(position, ())))
        result = function(*tensors)
        positions = [recorder.output(leaf) for leaf in leaves_of(result) if isinstance(leaf, torch.Tensor)]
    graph = recorder.finish(getattr(function, "__name__", type(function).__name__))
    outputs = tuple(graph.outputs[position] for position in positions)
    return Recording(Graph(graph.name, graph.inputs, graph.nodes, outputs, graph.assumptions), tuple(inputs), result)


def trace(function: Callable[..., Any], *tensors: torch.Tensor) -> Graph:
    """The graph of one run of `function(*tensors)`."""
    return record(function, *tensors).graph
