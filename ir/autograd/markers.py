"""Ops that compute nothing, and tell the autograd pass something."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sferic.ir.definitions import alias_rule, effect_rule, gradient, implementation, type_rule
from sferic.ir.graph import Effect
from sferic.ir.operators import Op
from sferic.ir.sizes import Dim
from sferic.ir.types import TensorType
from sferic.ir.values import Value

watch = Op("autograd.watch")
"""`watch(x, position)` is x, but its gradient passes through the graph's output at `position`, where users see it.

A negative position `~k` stands for input k, once the graph has written to it.
"""

rebase = Op("autograd.rebase")
"""`rebase(x, new)` gives x the history and the version that `x.copy_(new)` would, but not yet the numbers."""

observe = Op("autograd.observe")
"""`observe(x)` is x as it is now, with its history. A gradient hook hangs on it."""

leaf = Op("autograd.leaf")
"""`leaf(x)` is x as a new tensor that requires grad."""

begin_checkpoint = Op("autograd.begin_checkpoint")
end_checkpoint = Op("autograd.end_checkpoint")
"""What stands between the two is computed again in backward, and not saved. The first takes its arguments."""

recall = Op("autograd.recall")
"""`recall(x)` is x, as a checkpoint reads it. In backward, that is once more."""

placeholder = Op("autograd.placeholder")
"""`placeholder(shape, dtype, device)` has no contents. It is the end of an edge in torch's autograd graph."""


@type_rule(watch, observe, recall)
def _(x: Value, *_: int) -> TensorType:
    return x.tensor


@alias_rule(recall)
def _(x: Value) -> int:
    return 0


@gradient(recall)
def _(grad: Value, out: Value, x: Value) -> Value:
    return grad


@implementation(watch, observe, recall)
def identity(x: Tensor, *_: int) -> Tensor:
    return x


class _Rebase(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, new: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        return None if grad is None else torch.zeros_like(grad), grad


@implementation(rebase)
def _rebase(x: Tensor, new: Tensor) -> Any:
    if new.requires_grad:
        return _Rebase.apply(x, new)
    torch.autograd.graph.increment_version(x)
    return x


@type_rule(rebase)
def _(x: Value, new: Value) -> TensorType:
    return x.tensor


@implementation(leaf)
def make_leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_()


@type_rule(begin_checkpoint, end_checkpoint)
def _(*_: Value) -> tuple[()]:
    return ()


@effect_rule(begin_checkpoint, end_checkpoint)
def _(*_: Value) -> Effect:
    return Effect.CHECK  # so that no pass drops them, or moves a node across them


@implementation(begin_checkpoint, end_checkpoint)
def nothing(*_: Tensor) -> tuple[()]:
    return ()


@type_rule(placeholder)
def _(shape: tuple[Dim, ...], dtype: torch.dtype, device: torch.device) -> TensorType:
    return TensorType(dtype, shape, (0,) * len(shape), device)


@implementation(placeholder)
def make_placeholder(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty_strided(shape, (0,) * len(shape), dtype=dtype, device=device)
