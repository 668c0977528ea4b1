"""Backward by eager's own formulas, for what a compiled piece can't serve, such as `create_graph=True`.

The piece's replay graph says how, and also tells which of eager's ops a backward for a few inputs would run.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sferic.ir import traits
from sferic.ir._torch import without_autocast
from sferic.ir.autograd.replays import detour, saving
from sferic.ir.graph import Effect, Graph
from sferic.ir.reference import evaluate
from sferic.ir.types import CPU
from sferic.ir.values import Value
from sferic.runtime._torch import has_saved_tensor_hooks, without_transforms
from sferic.runtime.misses import default_generator, restore_random_state, save_random_state


def already_freed() -> RuntimeError:
    return RuntimeError(
        "Trying to backward through the graph a second time, but what it saved was freed by the first. "
        "Specify retain_graph=True in the first call of backward() or autograd.grad()."
    )


def modified_in_place(what: str) -> RuntimeError:
    return RuntimeError(
        f"one of the variables needed for gradient computation has been modified by an inplace operation: {what}"
    )


class Saver(NamedTuple):
    """An op that saves tensors in eager."""

    edges: int  # as bits, those that its gradient reaches. Eager runs it if any of them is asked for
    shared: dict[int, str]  # the names of the inputs that it checks for writes, by position
    overwritten: str | None  # what to blame, if the function itself has written to one of its tensors


class Replay:
    """The graph takes what the piece's backward takes, but the edges for the seeds. It gives results, then edges."""

    def __init__(self, graph: Graph, edges: int) -> None:
        self.graph = graph
        self.edges = edges
        self.all_edges = (1 << edges) - 1
        marks = [node for node in graph.nodes if node.op == saving]
        self.saves = bool(marks)
        self.overwrites = any(node.args[2] for node in marks)
        self._covering: dict[tuple[bool, ...], bool] = {}

    @functools.cached_property
    def savers(self) -> list[Saver]:
        reach = {edge: 1 << bit for bit, edge in enumerate(self.graph.inputs[-self.edges :])}
        position = {value: at for at, value in enumerate(self.graph.inputs)}
        savers = []
        for node in self.graph.nodes:
            edges = 0
            for value in node.inputs:
                edges |= reach.get(value, 0)
            reach.update((output, edges) for output in node.outputs if output.requires_grad)
            if node.op == saving:
                results, shared, is_overwritten = node.args
                blame = f"a tensor that was saved for {results[0].name} at {node.source}" if is_overwritten else None
                savers.append(Saver(edges, {position[value]: value.name for value in shared}, blame))
        return savers

    @functools.cached_property
    def is_separable(self) -> bool:
        """Whether a backward for some edges can leave all that is saved for others."""
        return all(saver.edges != self.all_edges for saver in self.savers)

    @functools.cached_property
    def _products(self) -> set[tuple[str, torch.dtype]]:
        nodes = [
            node for node in self.graph.walk() if node.op in traits.multiplies_matrices and node.output.requires_grad
        ]
        return {(node.output.device.type, node.output.dtype) for node in nodes}

    def feels_autocast(self) -> bool:
        return any(
            torch.is_autocast_enabled(device) and dtype not in (torch.float64, torch.get_autocast_dtype(device))
            for device, dtype in self._products
        )

    def is_covered(self, given: tuple[bool, ...]) -> bool:
        """Whether these results' gradients reach every op. Then zeros for the others are only ever added."""
        if given not in self._covering:
            reached = {result for result, is_given in zip(self.graph.outputs, given, strict=False) if is_given}
            missed = False
            for node in reversed(self.graph.nodes):
                if not reached.isdisjoint(node.outputs):
                    reached.update(node.inputs[:1] if node.op == detour else node.inputs)
                else:
                    missed |= any(output.requires_grad for output in node.outputs)
            self._covering[given] = not missed
        return self._covering[given]

    def pull_back(self, inputs: Sequence[Any], grads: Sequence[Tensor | None], wanted: int) -> list[Tensor | None]:
        """The gradients at the `wanted` edges. They come from the caller's modes, as eager's would."""
        outputs = self._rebuild(inputs)
        seeds = [
            (result, grad)
            for result, grad in zip(outputs, grads, strict=False)
            if grad is not None and result.requires_grad
        ]
        edges = {bit: edge for bit, edge in enumerate(outputs[len(grads) :]) if wanted >> bit & 1}
        found: dict[int, Tensor | None] = {}
        if edges and seeds:
            results, given = [result for result, _ in seeds], [grad for _, grad in seeds]
            options = {"create_graph": torch.is_grad_enabled(), "allow_unused": True}
            found.update(zip(edges, torch.autograd.grad(results, list(edges.values()), given, **options), strict=True))
        return [found.get(bit) for bit in range(self.edges)]

    def _rebuild(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        with ExitStack() as modes:
            for mode in (without_transforms(), without_autocast(), torch.enable_grad()):
                modes.enter_context(mode)
            if has_saved_tensor_hooks():  # one that copied a result would do so before it is restored
                modes.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach))
            modes.callback(restore_random_state, save_random_state(self._generators))
            return evaluate(self.graph, *modes.enter_context(_flagged_as(self.graph.inputs, inputs)))

    @functools.cached_property
    def _generators(self) -> list[torch.Generator]:
        random = [node for node in self.graph.nodes if node.effect is Effect.RANDOM]
        devices = {CPU, *(value.device for node in random for value in node.outputs if value.is_tensor)}
        return [default_generator(device) for device in devices if random and device.type != "meta"]


@contextmanager
def _flagged_as(values: Sequence[Value], inputs: Sequence[Any]) -> Iterator[list[Any]]:
    """Weights may have been frozen or unfrozen since the forward, whose flags decide where gradients go."""
    inputs, flipped = list(inputs), []
    for at, (value, tensor) in enumerate(zip(values, inputs, strict=True)):
        if value.is_tensor and tensor.requires_grad != value.requires_grad:
            if tensor.is_leaf:
                flipped.append(tensor.requires_grad_(value.requires_grad))
            else:
                inputs[at] = tensor.detach()
    try:
        yield inputs
    finally:
        for tensor in flipped:
            tensor.requires_grad_(not tensor.requires_grad)
