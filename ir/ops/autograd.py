"""The ops by which a graph speaks of torch's autograd. `transforms/autograd/__init__.py` explains how they are used."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from attrs import evolve, frozen
from torch import Tensor

from sferic.ir import traits
from sferic.ir._torch import (
    base_of,
    set_grad_enabled,
    skip_dynamo_recursively,
    statistics_saved_for,
    will_run,
)
from sferic.ir.definitions import alias_rule, effect_rule, gradient, implementation, type_rule
from sferic.ir.graph import Effect
from sferic.ir.operators import Op
from sferic.ir.ops.memory import grafted
from sferic.ir.sizes import Dim
from sferic.ir.types import PLAIN_TENSORS, TensorType
from sferic.ir.values import Value

# Markers, which compute nothing.

observe = Op("autograd.observe")
"""`observe(x)` is x in its present state, with its history. Frontends return it for `register_hook` to hang on."""

grad_via = Op("autograd.grad_via")
"""`grad_via(x, position)` is x, but its gradient goes to the graph's output at `position`, where users' hooks see it.

A negative position `~k` stands for input k, once the graph has written to it.
"""

rebase = Op("autograd.rebase")
"""`rebase(x, new)` gives x the history and the version that `x.copy_(new)` would, and leaves its values alone."""

leaf = Op("autograd.leaf")
"""`leaf(x)` is `x.detach().requires_grad_()`."""

frozen_alias = Op("autograd.frozen_alias")
"""`frozen_alias(x)` is the very tensor x, while it doesn't require grad."""

with_data = Op("autograd.with_data")
"""`with_data(data, x)` is the very tensor x after `x.data = data`: it has that memory, and the history that it had."""

begin_checkpoint = Op("autograd.begin_checkpoint")
end_checkpoint = Op("autograd.end_checkpoint")
"""The nodes between the two are recomputed in backward, and not saved.

The first takes the checkpoint's arguments. The second takes True if the checkpoint is reentrant.
"""

reread = Op("autograd.reread")
"""`reread(x)` is x as a checkpoint reads it. Backward reads it again, so nothing computed from it can be saved."""

placeholder = Op("autograd.placeholder")
"""`placeholder(shape, dtype, device)` has no contents. It stands for a tensor of which only the gradient is needed."""


@type_rule(observe, grad_via, rebase, reread)
def _(x: Value, *_: int | Value) -> TensorType:
    return x.tensor


@implementation(observe, grad_via, reread)
def _identity(x: Tensor, *_: int) -> Tensor:
    return x


@alias_rule(reread, frozen_alias, with_data)
def _(x: Value, *_: Value) -> int:
    return 0


type_rule(frozen_alias, with_data)(lambda x, *_: x.tensor)
implementation(frozen_alias)(lambda x: x.detach())
implementation(with_data)(grafted)
traits.detaches(frozen_alias)
traits.stops_gradient(frozen_alias)


class _Rebase(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, new: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(x)
        return x

    @staticmethod
    @skip_dynamo_recursively
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        return None if grad is None else torch.zeros_like(grad), grad


@implementation(rebase)
def _rebase(x: Tensor, new: Tensor) -> Any:
    if new.requires_grad:
        return _Rebase.apply(x, new)
    torch.autograd.graph.increment_version(x)
    return x


@implementation(leaf)
def _leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_()


@type_rule(begin_checkpoint, end_checkpoint)
def _(*_: Value) -> tuple[()]:
    return ()


@effect_rule(begin_checkpoint, end_checkpoint)
def _(*_: Value) -> Effect:
    return Effect.CHECK  # so that no pass drops them, or moves a node across them


@implementation(begin_checkpoint, end_checkpoint)
def _nothing(*_: Tensor) -> tuple[()]:
    return ()


def make_first_order(node: Any) -> None:
    """Make an autograd node give gradients with no history, as all inside a reentrant checkpoint do in eager."""
    node.register_hook(_detach_gradients)


@skip_dynamo_recursively
def _detach_gradients(grads: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...] | None:
    return tuple(None if grad is None else grad.detach() for grad in grads) if torch.is_grad_enabled() else None


traits.only_allocates(placeholder)


@type_rule(placeholder)
def _(shape: tuple[Dim, ...], dtype: torch.dtype, device: torch.device) -> TensorType:
    return TensorType(dtype, shape, (0,) * len(shape), device)


@implementation(placeholder)
def make_placeholder(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty_strided(shape, (0,) * len(shape), dtype=dtype, device=device)


def leaf_like(tensor: Tensor) -> Tensor:
    """A leaf that can take this tensor's gradient, and holds no memory."""
    return make_placeholder(tensor.shape, tensor.dtype, tensor.device).requires_grad_()


# Autocast casts a weight once in each `autocast` block, and goes on using that cast when the weight has changed.

cached_cast = Op("autograd.cached_cast")
"""`cached_cast(weight, dtype)` is the weight's cast from autocast's cache, which eager code shares."""


def autocast_caches(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether autocast keeps this cast in its cache."""
    is_weight = tensor.dtype is torch.float32 and tensor.requires_grad and base_of(tensor) is None and tensor.is_leaf
    return is_weight and not torch.is_inference_mode_enabled() and dtype is torch.get_autocast_dtype(tensor.device.type)


@type_rule(cached_cast)
def _(weight: Value, dtype: torch.dtype) -> TensorType:
    return evolve(weight.tensor, dtype=dtype)


@gradient(cached_cast, reread)
def _(grad: Value, out: Value, x: Value, *_: torch.dtype) -> Value:
    return grad


@implementation(cached_cast)
def _cached_cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    cast = read_autocast_cache(weight, dtype)
    return cast if torch.is_grad_enabled() else cast.detach()


def read_autocast_cache(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Only an op can read the cache. A product with an empty tensor costs little, and saves the cast for a hook."""
    device, empty = weight.device.type, _empty(weight.ndim, dtype, weight.device)
    enabled, before = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    tracking = torch.is_grad_enabled()
    saved: list[Tensor] = []
    try:
        torch.set_autocast_enabled(device, True)
        torch.set_autocast_dtype(device, dtype)
        set_grad_enabled(True)
        with torch.autograd.graph.saved_tensors_hooks(saved.append, Tensor.detach):
            torch.linalg.vecdot(weight, empty)
    finally:
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_dtype(device, before)
        set_grad_enabled(tracking)
    cast = saved[saved[0] is empty]
    return cast if cast.dtype is dtype else cast.to(dtype)


@functools.cache
def _empty(ndim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty((0, *[1] * ndim), dtype=dtype, device=device, requires_grad=True)


# A user's `autograd.Function`: its forward becomes part of the graph, and its backward stays Python.

custom = Op("autograd.custom")
"""`custom(inputs, results, differentiable, saved, materialize)` gives the tensors among `results`, then their `ctx`.

The user's backward takes their gradient to `inputs`. None stands for an input or a result that is no tensor.
"""


class CustomContext:
    """What the user's backward gets as `ctx`. `fill_context` completes it once the whole graph has run."""

    __slots__ = ("__dict__", "__weakref__", "_sferic_function", "needs_input_grad", "saved_tensors")
    _sferic_function: Any
    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Tensor | None, ...]

    @property
    def saved_variables(self) -> tuple[Tensor | None, ...]:
        """Torch's deprecated name, which a user's backward may still read."""
        return self.saved_tensors


def fill_context(context: CustomContext, function: type[torch.autograd.Function], attributes: dict[str, Any]) -> None:
    context._sferic_function = function
    context.__dict__ = attributes


def backward_of(function: Any, context: CustomContext, grads: Sequence[Tensor | None]) -> Any:
    """Call the user's backward."""
    backward = function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp
    return backward(context, *([list(grads)] if getattr(function, "boxed_grads_call", False) else grads))


@frozen(eq=False)
class FinishedForward:
    """What the user's forward returned, and what it told its `ctx`."""

    context: CustomContext
    results: Sequence[Any]
    differentiable: Sequence[bool]
    saved: Sequence[Tensor | None]
    materialize: bool
    dirty: Sequence[Tensor] = ()
    call_backward: Callable[..., Any] = backward_of


class Custom(torch.autograd.Function):
    """`apply(finished, *inputs)` gives the results of a finished forward, with the user's backward as their history."""

    @staticmethod
    def forward(ctx: Any, finished: FinishedForward, *inputs: Any) -> tuple[Any, ...]:
        # The results may have other holders, who must not see them gain a history.
        # Nobody else holds a subclass, which may have no `detach`.
        aliases = {id(result): result.detach() for result in finished.results if type(result) in PLAIN_TENSORS}
        for tensor in finished.dirty:
            aliases.pop(id(tensor), None)
        results = [aliases.get(id(result), result) for result in finished.results]
        for given in inputs:
            aliases.pop(id(given), None)
        ctx.save_for_backward(*[aliases.get(id(tensor), tensor) for tensor in finished.saved])
        flagged = zip(results, finished.differentiable, strict=True)
        ctx.mark_non_differentiable(*[result for result, flag in flagged if isinstance(result, Tensor) and not flag])
        ctx.mark_dirty(*finished.dirty)
        ctx.set_materialize_grads(finished.materialize)
        ctx.saves = bool(finished.saved)  # or it can go backward again
        ctx.context, ctx.call_backward = finished.context, finished.call_backward
        return tuple(results)

    @staticmethod
    @skip_dynamo_recursively
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        context, needed = ctx.context, ctx.needs_input_grad[1:]
        context.saved_tensors, context.needs_input_grad = ctx.saved_tensors if ctx.saves else (), needed
        try:
            found = ctx.call_backward(context._sferic_function, context, grads)
        finally:
            context.saved_tensors = ()
        found = found if isinstance(found, tuple) else (found,)
        # Too many or too few gradients are left for torch to report.
        return None, *[grad if at >= len(needed) or needed[at] else None for at, grad in enumerate(found)]


@implementation(custom)
def _custom(inputs: Sequence[Any], *forward: Any) -> tuple[Any, ...]:
    context = CustomContext()
    results = Custom.apply(FinishedForward(context, *forward), *inputs)
    return *[result for result in results if result is not None], context


# The ops of a replay graph, which transforms/autograd/replay.py builds and explains.

restore = Op("autograd.restore")
"""`restore(result, values, is_saved)` puts forward's values into a result, and if `is_saved` into what its op saved."""

restore_statistics = Op("autograd.restore_statistics")
"""`restore_statistics(result, statistics)` puts forward's statistics in place of those that a norm has just saved."""

note_saves = Op("autograd.note_saves")
"""`note_saves(results, exposed, is_overwritten)` says that in eager the op with these results saves tensors.

`exposed` are those that users can write to, and `is_overwritten` says that the function itself has written to one.
"""

detour = Op("autograd.detour")
divert = Op("autograd.divert")
"""After `d = detour(x, output)`, `y = op(d)` and `divert(y, d)`, a later gradient of y goes to `output`, and not to x.

If an op saves its result, a second derivative passes through that result. Users hold it as `output`, with their hooks.
"""


@implementation(restore)
def _restore(result: Tensor, values: Tensor, is_saved: bool) -> None:
    if is_saved and 0 not in result.stride():
        result.data.copy_(values)
    else:
        result.data = values


@implementation(restore_statistics)
def _restore_statistics(result: Tensor, statistics: Sequence[Tensor]) -> None:
    for saved, values in zip(statistics_saved_for(result), statistics, strict=True) if result.numel() else ():
        # Ours may repeat each group's value for every channel.
        saved.data.copy_(values.reshape(*saved.shape, -1)[..., 0])


@implementation(note_saves)
def _note_saves(results: Sequence[Tensor], exposed: Sequence[Tensor], is_overwritten: bool) -> None:
    pass


class _Detour(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, output: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.diverted = None
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        diverted, ctx.diverted = ctx.diverted, None
        return grad, diverted


@implementation(detour)
def _detour(x: Tensor, output: Tensor) -> Any:
    return _Detour.apply(x, output)


@implementation(divert)
def _divert(result: Any, detoured: Any) -> None:
    detour_node, position = detoured.grad_fn, result.output_nr
    output_node = detour_node.next_functions[1][0]

    def take(grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...] | None:
        # The backward for which the replay is made stops at the piece's edges, and so doesn't run the output's node.
        if output_node is None or not will_run(output_node):
            return None
        detour_node.diverted = grads[position]
        return without_gradient(position, grads)

    result.grad_fn.register_prehook(take)


def without_gradient(position: int, grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return (*grads[:position], None, *grads[position + 1 :])
