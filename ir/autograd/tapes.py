"""The generic gradient rule: an op runs under torch's own autograd, and its formula is called in backward."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from attrs import frozen
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.utils.weak import TensorWeakRef

from sferic.ir._torch import history_of
from sferic.ir.autograd.markers import make_placeholder
from sferic.ir.definitions import implementation
from sferic.ir.inference import call_overload, flatten_results
from sferic.ir.operators import Op
from sferic.ir.ops.memory import grafted

tape = Op("autograd.tape")
"""`tape(name, tracked, *args)` gives the named op's outputs, then a Tape. `tracked` has a flag for each tensor."""

pull = Op("autograd.pull")
"""`pull(tape, grads, _)` gives for each tracked tensor its gradient, or None."""


@frozen(eq=False)
class Tape:
    """The two ends of a small graph of torch's autograd. It holds no more memory than its ops have saved."""

    leaves: Sequence[Tensor]
    results: Sequence[Tensor | None]  # only their histories
    stops: Sequence[GradientEdge] = ()  # inner tensors that count as further leaves: no gradient goes on from them
    isolated: Sequence[tuple[TensorWeakRef, TensorWeakRef]] = ()  # each argument, and what the op got in its place
    is_derived: bool = False  # it is the history of another tape's gradients, and may lead into that one's nodes


@implementation(tape)
def run_on_tape(name: str, tracked: Sequence[bool], *args: Any) -> tuple[Any, ...]:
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
            leaves.append(make_placeholder(argument.shape, argument.dtype, argument.device).requires_grad_())
            isolated = grafted(isolated, leaves[-1])
        pairs.append((TensorWeakRef(argument), TensorWeakRef(isolated)))
        return isolated

    op = Op(name)
    function = implementation.find(op) if op.is_own else None
    with torch.enable_grad():
        args = isolate(args)
        results = flatten_results(function(*args) if function else call_overload(op, args))
        ends = [
            history_of(result) if isinstance(result, Tensor) and result.requires_grad else None for result in results
        ]
    outputs = [result.detach() if isinstance(result, Tensor) else result for result in results]
    return *outputs, Tape(leaves, ends, isolated=pairs)


@implementation(pull)
def pull_back(
    recorded: Tape, grads: Sequence[Tensor | None], _: object = (), retain: bool = True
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


def without_gradient(position: int, grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return (*grads[:position], None, *grads[position + 1 :])
