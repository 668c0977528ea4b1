"""Joining a tape, which is an autograd graph of its own, to the user's graph, for derivatives of any order."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from sferic.ir._torch import history_of, skip_dynamo_recursively
from sferic.ir.ops.autograd import GradientTape, tape_vjp
from sferic.runtime._torch import is_lazy, retains_graph


def attach_tape(
    tape: GradientTape, results: Sequence[Tensor | None], edges: Sequence[Tensor], returned: Sequence[int] = ()
) -> Any:
    """The results, with a history that leads through the tape to `edges`, which stand for its leaves and stops.

    The op saves the results at the positions `returned`, and users hold them.
    """
    return Taped.apply((tape, results, [history_of(edge) for edge in edges], returned), *edges)


class Taped(torch.autograd.Function):
    """The node of a tape piece. Its op has already run."""

    @staticmethod
    def forward(ctx: Any, state: Any, *edges: Tensor) -> tuple[Tensor | None, ...]:
        ctx.tape, given, ctx.edges, ctx.returned = state
        ctx.is_shared = ctx.tape.is_derived
        results = tuple([None if result is None else result.detach() for result in given])
        ctx.save_for_backward(*[results[at] for at in ctx.returned])
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    @skip_dynamo_recursively
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        tape = ctx.tape
        if not torch.is_grad_enabled():
            found = tape_vjp(tape, grads, retain=ctx.is_shared or retains_graph())
            # No kernel reads a lazy conjugate.
            return None, *[grad.clone() if grad is not None and is_lazy(grad) else grad for grad in found]
        ctx.is_shared = True  # with the tape of the gradients, so neither may free its nodes
        # A later gradient of a saved result goes to the tensor that users hold, where their hooks see it.
        returned = [GradientEdge(*tape.results[at].grad_fn.next_functions[0]) for at in ctx.returned]
        outer = [*ctx.edges, *(ctx.saved_tensors if returned else ())]
        return None, *_differentiable_gradients(tape, grads, [*tape.stops, *returned], outer)


def _differentiable_gradients(
    tape: GradientTape, grads: Sequence[Tensor | None], stops: Sequence[GradientEdge], outer: Sequence[Tensor]
) -> list[Any]:
    """The tape's gradients, with a new tape as their history. `outer` stands for its leaves, and then for `stops`."""
    seeds = [grad.detach().requires_grad_() if _is_tracked(grad) else grad for grad in grads]
    found = tape_vjp(tape, seeds)
    tracked = [grad if _is_tracked(grad) else None for grad in found]
    reached = _edges_behind([grad for grad in tracked if grad is not None], {stop[:2] for stop in stops})
    # An edge to anything else would give hooks a gradient of None.
    pairs: list[Any] = [*zip(tape.leaves, outer, strict=False), *zip(seeds, grads, strict=True)]
    leaves = [pair for pair in pairs if _is_tracked(pair[0]) and get_gradient_edge(pair[0])[:2] in reached]
    ends = [pair for pair in zip(stops, outer[len(tape.leaves) :], strict=True) if pair[0][:2] in reached]
    if not (leaves or ends):
        return list(found)
    inner = GradientTape([leaf for leaf, _ in leaves], tracked, [stop for stop, _ in ends], is_derived=True)
    attached = attach_tape(inner, tracked, [edge for _, edge in (*leaves, *ends)])
    return [old if new is None else new for old, new in zip(found, attached, strict=True)]


def _is_tracked(tensor: Tensor | None) -> TypeGuard[Tensor]:
    return tensor is not None and tensor.requires_grad


def _edges_behind(tensors: Iterable[Tensor], stops: set[Any]) -> set[Any]:
    """Each (node, position) that a gradient of these tensors can reach."""
    pending: list[Any] = [get_gradient_edge(tensor)[:2] for tensor in tensors]
    seen = set(pending)
    while pending:
        edge = pending.pop()
        found = set() if edge in stops else {inner for inner in edge[0].next_functions if inner[0] is not None} - seen
        seen |= found
        pending += found
    return seen
