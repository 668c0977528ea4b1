"""Backward for what compiled code can't serve: `create_graph=True`, and batched or sparse gradients.

The region's graph runs once more, op by op under torch's autograd, from the call's inputs and its random state.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sferic.ir.autograd import custom
from sferic.ir.autograd.functions import Context, attach
from sferic.ir.autograd.markers import make_placeholder
from sferic.ir.autograd.pieces import Piece, divide, needed_nodes
from sferic.ir.definitions import implementation
from sferic.ir.errors import SfericError
from sferic.ir.graph import Effect, Graph
from sferic.ir.memory import graft
from sferic.ir.private.autograd import backward_number, version, without_autocast
from sferic.ir.reference import Environment, run_node
from sferic.ir.types import CPU, ObjectType
from sferic.ir.values import Value, map_values, values_in
from sferic.runtime.misses import RandomState, default_generator, restore_random_state, save_random_state

# For each piece, the tensors of the replay that stand at its edges and its results.
Ends = list[tuple[dict[Value, Tensor], list[Any]]]


def already_freed() -> RuntimeError:
    return RuntimeError(
        "Trying to backward through the graph a second time, but what it saved was freed by the first. "
        "Specify retain_graph=True in the first call of backward() or autograd.grad()."
    )


class Replayer:
    """What all the calls of one region share."""

    def __init__(self, graph: Graph, overwritten: Sequence[int]) -> None:
        self.graph = graph
        self.overwritten = overwritten
        self.tensors = [at for at, value in enumerate(graph.inputs) if value.is_tensor]
        self.transient = [at for at in self.tensors if not graph.inputs[at].tensor.static]
        self.objects = [at for at, value in enumerate(graph.inputs) if isinstance(value.type, ObjectType)]
        random = [node for node in graph.nodes if node.effect is Effect.RANDOM]
        devices = {CPU, *(value.device for node in random for value in node.outputs if value.is_tensor)}
        self.generators = [default_generator(device) for device in devices if random and device.type != "meta"]

    def random_state(self, inputs: Sequence[Any]) -> RandomState:
        return save_random_state([*self.generators, *(inputs[at] for at in self.objects)]) if self.generators else []

    def remember(self, inputs: Sequence[Any], random: RandomState) -> Call:
        """Keep a call's inputs, without holding any tensor that could come to have the call in its history."""
        held = list(inputs)
        for at in self.overwritten:
            held[at] = held[at].clone()
        computed = []
        for at in self.transient:
            if not held[at].requires_grad:
                held[at] = held[at].detach()
            elif not held[at].is_leaf:
                computed.append(at)
        if computed:
            for at, handle in zip(computed, _Keep.apply(*[held[at] for at in computed]), strict=True):
                held[at] = handle
        return Call(self, held, computed, [version(held[at]) for at in self.tensors], random)

    @functools.cached_property
    def pieces(self) -> list[Piece]:
        return divide(self.graph)

    @functools.cached_property
    def positions(self) -> list[int]:
        needed = sorted(needed_nodes(self.graph, values_in(piece.results for piece in self.pieces)))
        for node in map(self.graph.nodes.__getitem__, needed):
            if node.effect is Effect.EXTERNAL:
                raise SfericError(
                    f"this backward must run the forward again, but {node.op} at {node.source} can't be repeated. "
                    "Call the uncompiled function where you need create_graph=True or batched gradients."
                )
        return needed


class Call:
    """What one call keeps, until its backward has run, so that it can be replayed."""

    __slots__ = ("computed", "contexts", "inputs", "last", "random", "replayer", "versions")

    def __init__(
        self, replayer: Replayer, inputs: list[Any], computed: list[int], versions: list[int], random: RandomState
    ) -> None:
        self.replayer = replayer
        self.inputs = inputs
        self.computed = computed  # the inputs that a `_Keep` node holds
        self.versions = versions
        self.random = random
        self.contexts: dict[int, weakref.ref[Context]] = {}
        self.last: tuple[int, Ends] | None = None  # one replay serves all the pieces in one backward pass

    def note_context(self, position: int, context: Context) -> None:
        self.contexts[position] = weakref.ref(context)

    def pull_back(self, number: int, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The gradients at a piece's edges."""
        with without_autocast():
            if self.last is None or self.last[0] != backward_number():
                self.last = backward_number(), self._replay()
            edges, results = self.last[1][number]
            pairs = [
                (r, g.to_dense()) for r, g in zip(results, grads, strict=True) if g is not None and r.requires_grad
            ]
            tracked = {edge: tensor for edge, tensor in edges.items() if tensor.requires_grad}
            found: dict[Value | None, Tensor | None] = {}
            if pairs and tracked:
                outputs, seeds = zip(*pairs, strict=True)
                options = {"retain_graph": True, "create_graph": torch.is_grad_enabled(), "allow_unused": True}
                found.update(
                    zip(tracked, torch.autograd.grad(outputs, list(tracked.values()), seeds, **options), strict=True)
                )
        return [found.pop(edge, None) for edge in self.replayer.pieces[number].edges]

    def _replay(self) -> Ends:
        now = save_random_state([generator for generator, _ in self.random])
        restore_random_state(self.random)
        try:
            with torch.enable_grad():
                return self._run(self._restored_inputs())
        finally:
            restore_random_state(now)

    def _restored_inputs(self) -> list[Any]:
        graph, inputs = self.replayer.graph, list(self.inputs)
        read = {value for position in self.replayer.positions for value in graph.nodes[position].inputs}
        for at, before in zip(self.replayer.tensors, self.versions, strict=True):
            if graph.inputs[at] in read and version(inputs[at]) != before:
                raise RuntimeError(
                    f"{graph.inputs[at].name} has been modified by an inplace operation since the forward, which this "
                    "backward must run again. With create_graph=True, write to a clone of a compiled function's input."
                )
        if self.computed:
            join: Any = implementation.find(graft)
            for at, data in zip(self.computed, inputs[self.computed[0]].grad_fn.saved_tensors, strict=True):
                inputs[at] = join(data, inputs[at])
        return inputs

    def _run(self, inputs: Sequence[Any]) -> Ends:
        graph, pieces = self.replayer.graph, self.replayer.pieces
        environment = Environment()
        environment.bind(graph.inputs, inputs)
        piece_at = {position: at for at, piece in enumerate(pieces) for position in piece.positions}
        # Each piece reads its edges through aliases of its own, at which its share of the gradient can be taken.
        aliases: list[dict[Value, Tensor]] = [{} for _ in pieces]
        edges = [set(values_in(piece.edges)) for piece in pieces]
        for position in self.replayer.positions:
            node = graph.nodes[position]
            own: dict[Value, Any] = {}
            if (at := piece_at.get(position)) is not None:
                own = aliases[at]
                for value in edges[at].intersection(node.inputs) - own.keys():
                    own[value] = torch.ops.aten.alias(environment.values[value])
            args = environment.read(map_values(node.args, functools.partial(_through, own)))
            if node.op == custom:
                context = self.contexts[position]() if position in self.contexts else None
                results = list(attach(context or Context(), *args))
            else:
                results = run_node(node, args)
            environment.bind(node.outputs, results)
        return [(own, list(environment.read(piece.results))) for own, piece in zip(aliases, pieces, strict=True)]


def _through(aliases: dict[Value, Tensor], value: Value) -> Tensor | Value:
    return aliases.get(value, value)


class _Keep(torch.autograd.Function):
    """Saves computed inputs where saved-tensor hooks can reach them, and gives a handle on the history of each."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*[tensor.detach() for tensor in inputs])
        ctx.set_materialize_grads(False)
        return tuple([make_placeholder(tensor.shape, tensor.dtype, tensor.device) for tensor in inputs])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        return grads
