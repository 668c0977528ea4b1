"""A user's `autograd.Function` whose forward has become part of a graph, while its backward stays Python."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from attrs import frozen
from torch import Tensor

from sferic.ir._torch import skip_dynamo_recursively
from sferic.ir.definitions import implementation
from sferic.ir.operators import Op

custom = Op("autograd.custom")
"""`custom(inputs, results, differentiable, saved, materialize)` gives the tensors among `results`, then a Context.

The gradient goes from them to `inputs` by the user's backward. None stands for an input or result that is no tensor.
"""


class Context:
    """What the user's backward gets as `ctx`. It is filled in by `bind`, once the whole graph has run."""

    __slots__ = ("__dict__", "__weakref__", "_sferic_function", "needs_input_grad", "saved_tensors")
    _sferic_function: Any
    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Tensor | None, ...]

    @property
    def saved_variables(self) -> tuple[Tensor | None, ...]:
        return self.saved_tensors


def bind(context: Context, function: type[torch.autograd.Function], attributes: dict[str, Any]) -> None:
    context._sferic_function = function
    context.__dict__ = attributes


@frozen(eq=False)
class Outcome:
    """What a forward left behind."""

    context: Context
    results: Sequence[Any]
    differentiable: Sequence[bool]
    saved: Sequence[Tensor | None]
    materialize: bool
    dirty: Sequence[Tensor] = ()


class Custom(torch.autograd.Function):
    """`apply(outcome, *inputs)` gives the outcome's results, with the user's backward as their history."""

    @staticmethod
    def forward(ctx: Any, outcome: Outcome, *inputs: Any) -> tuple[Any, ...]:
        # The results may have other holders, who must not see them gain a history.
        aliases = {id(result): result.detach() for result in outcome.results if isinstance(result, Tensor)}
        for tensor in outcome.dirty:
            aliases.pop(id(tensor), None)
        results = [aliases.get(id(result), result) for result in outcome.results]
        for given in inputs:
            aliases.pop(id(given), None)
        ctx.save_for_backward(*[aliases.get(id(tensor), tensor) for tensor in outcome.saved])
        flagged = zip(results, outcome.differentiable, strict=True)
        ctx.mark_non_differentiable(*[result for result, flag in flagged if isinstance(result, Tensor) and not flag])
        ctx.mark_dirty(*outcome.dirty)
        ctx.set_materialize_grads(outcome.materialize)
        ctx.context = outcome.context
        return tuple(results)

    @staticmethod
    @skip_dynamo_recursively
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        return None, *call_backward(ctx.context, ctx.saved_tensors, ctx.needs_input_grad[1:], grads)


def call_backward(context: Context, saved: Sequence[Any], needed: Sequence[bool], grads: Sequence[Any]) -> list[Any]:
    function = context._sferic_function
    backward = function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp
    context.saved_tensors, context.needs_input_grad = tuple(saved), tuple(needed)
    try:
        found = backward(context, *([list(grads)] if getattr(function, "boxed_grads_call", False) else grads))
    finally:
        context.saved_tensors = ()
    found = list(found) if isinstance(found, tuple) else [found]
    # Too many or too few are left for torch to report.
    return [grad if position >= len(needed) or needed[position] else None for position, grad in enumerate(found)]


def attach(context: Context, inputs: Sequence[Any], *outcome: Any) -> tuple[Any, ...]:
    results = Custom.apply(Outcome(context, *outcome), *inputs)
    return *[result for result in results if result is not None], context


@implementation(custom)
def attach_anew(inputs: Sequence[Any], *outcome: Any) -> tuple[Any, ...]:
    return attach(Context(), inputs, *outcome)
