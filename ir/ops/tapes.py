"""The generic gradient rule: an op runs on a *tape*, under torch's own autograd, and backward calls torch's formula."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any, TypeGuard

import torch
from attrs import evolve, frozen
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils.weak import TensorWeakRef

from sferic.ir._torch import base_of, history_of, is_lazy, retains_graph, skip_dynamo_recursively, storage_of
from sferic.ir.definitions import implementation, wrapped_call
from sferic.ir.inference import call_overload, flatten_results
from sferic.ir.operators import Op
from sferic.ir.ops.autograd import leaf_like, without_gradient
from sferic.ir.ops.memory import grafted

tape = Op("autograd.tape")
"""`tape(op, tracked, *args)` gives the op's outputs, then a GradientTape. `tracked` has a flag for each tensor."""

vjp = Op("autograd.vjp")
"""`vjp(tape, grads, _)` gives the gradient, or None, of each tracked tensor of a GradientTape."""

pullback = Op("autograd.pullback")
"""`pullback(tape, grads, sources, held)` is `vjp` with new tensors for results, and zeros for None.

`sources` are the tape's tracked tensors, if the results are to have a history, and otherwise there are none. For each
of the tape's results, `held` has the tensor through which a further derivative must pass, or None.
"""


@frozen(eq=False)
class GradientTape:
    """A small graph of torch's autograd, cut off from the rest. It keeps alive only what its ops have saved."""

    leaves: Sequence[Tensor]
    results: Sequence[Tensor | None]  # only their histories
    stops: Sequence[GradientEdge] = ()  # inner tensors that count as further leaves: no gradient goes on from them
    isolated: Sequence[tuple[TensorWeakRef, TensorWeakRef]] = ()  # each argument, and what the op got in its place
    is_derived: bool = False  # it is the history of another tape's gradients, and may lead into that one's nodes

    def with_arguments(self, tensors: Sequence[Tensor | None]) -> GradientTape:
        """The tape, following the `.data` of these tensors, which users hold in place of the op's arguments."""
        pairs = zip(tensors, self.isolated, strict=True)
        return evolve(self, isolated=[(old if new is None else TensorWeakRef(new), got) for new, (old, got) in pairs])


wrapped_call(tape)(lambda op, tracked, *args: (op, args))


@implementation(tape)
def _tape(op: Op, tracked: Sequence[bool], *args: Any) -> tuple[Any, ...]:
    flags = iter(tracked)
    leaves: list[Tensor] = []
    pairs = []

    def isolate(argument: Any) -> Any:
        if type(argument) in (tuple, list):
            return tuple(map(isolate, argument))
        if not isinstance(argument, Tensor):
            return argument
        isolated = argument.detach()
        if next(flags):
            leaves.append(leaf_like(argument))
            isolated = grafted(isolated, leaves[-1])
        pairs.append((TensorWeakRef(argument), TensorWeakRef(isolated)))
        return isolated

    function = implementation.find(op) if op.is_own else None
    with torch.enable_grad():
        args = isolate(args)
        results = flatten_results(function(*args) if function else call_overload(op, args))
        ends = [
            history_of(result) if isinstance(result, Tensor) and result.requires_grad else None for result in results
        ]
    outputs = [result.detach() if isinstance(result, Tensor) else result for result in results]
    return *outputs, GradientTape(leaves, ends, isolated=pairs)


@implementation(vjp)
def tape_vjp(
    recorded: GradientTape, grads: Sequence[Tensor | None], _: object = (), retain: bool = True
) -> tuple[Tensor | None, ...]:
    """With grad mode on, the gradients have a history that leads to the tape's leaves and to `grads`."""
    for argument, isolated in ((first(), second()) for first, second in recorded.isolated):
        # Eager would have saved the argument itself, and would see `argument.data = other`.
        if argument is not None and isolated is not None and not isolated.is_set_to(argument):
            isolated.data = argument.data
    ends = [(end, grad) for end, grad in zip(recorded.results, grads, strict=True) if end is not None]
    seeds = [(end, grad.to_dense() if grad.is_sparse else grad) for end, grad in ends if grad is not None]
    inputs: list[Any] = [*recorded.leaves, *recorded.stops]
    if not ends:
        return (None,) * len(inputs)
    if not seeds:  # torch still calls the op's backward, and a custom op's is given zeros
        with torch.enable_grad():
            seeds = [(_NoGradient.apply(*[end for end, _ in ends]), torch.zeros(()))]
    results, given = zip(*seeds, strict=True)
    options = {"retain_graph": retain, "create_graph": torch.is_grad_enabled(), "allow_unused": True}
    with ExitStack() as hooks:
        for stop in recorded.stops:
            hooks.enter_context(stop.node.register_prehook(functools.partial(without_gradient, stop.output_nr)))
        return torch.autograd.grad(results, inputs, given, **options)


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *results: Tensor) -> Tensor:
        return torch.zeros(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


@implementation(pullback)
def _pullback(
    recorded: GradientTape, grads: Sequence[Tensor | None], sources: Sequence[Tensor], held: Sequence[Tensor | None]
) -> list[Tensor]:
    with torch.set_grad_enabled(bool(sources) and torch.is_grad_enabled()):
        if torch.is_grad_enabled():
            stops = [_edge_of_result(recorded, at) for at, tensor in enumerate(held) if tensor is not None]
            outer = [*sources, *(tensor for tensor in held if tensor is not None)]
            found: Sequence[Any] = _differentiable_gradients(recorded, grads, stops, outer)
        else:
            found = tape_vjp(recorded, grads)
        taken, results = {storage_of(grad) for grad in grads if grad is not None}, []
        for leaf, grad in zip(recorded.leaves, found, strict=True):
            grad = torch.zeros_like(leaf, memory_format=torch.contiguous_format) if grad is None else grad.to_dense()
            results.append(grad.clone() if is_lazy(grad) or storage_of(grad) in taken else grad)
            taken.add(storage_of(results[-1]))
    return results


# Joining a tape, which is an autograd graph of its own, to the user's graph, for derivatives of any order.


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
            found = tuple([_as_given(grad, grads) for grad in found])
            # No kernel reads a lazy conjugate.
            return None, *[grad.clone() if grad is not None and is_lazy(grad) else grad for grad in found]
        ctx.is_shared = True  # with the tape of the gradients, so neither may free its nodes
        # A later gradient of a saved result goes to the tensor that users hold, where their hooks see it.
        returned = [_edge_of_result(tape, at) for at in ctx.returned]
        outer = [*ctx.edges, *(ctx.saved_tensors if returned else ())]
        return None, *_differentiable_gradients(tape, grads, [*tape.stops, *returned], outer)


def _edge_of_result(tape: GradientTape, position: int) -> GradientEdge:
    history: Any = tape.results[position]
    return GradientEdge(*history.grad_fn.next_functions[0])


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
    inner = GradientTape([leaf for leaf, _ in leaves], tracked, [stop for stop, _ in ends], tape.isolated, True)
    attached = attach_tape(inner, tracked, [edge for _, edge in (*leaves, *ends)])
    return [old if new is None else new for old, new in zip(found, attached, strict=True)]


def _as_given(grad: Tensor | None, given: Sequence[Tensor | None]) -> Tensor | None:
    """A gradient that only passes through comes out as a view, which torch would keep as a `.grad` without a copy."""
    base = None if grad is None else base_of(grad)
    if grad is None or base is None or is_lazy(grad):
        return grad
    sources = (each for each in given if each is not None and (each is base or base_of(each) is base))
    return next((each for each in sources if each.dtype is grad.dtype and each.is_set_to(grad)), grad)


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
