"""Ops that keep a tensor's numbers, and settle where they lie or where their gradient goes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from attrs import evolve
from torch import Tensor

from sferic.ir.definitions import alias_rule, decomposition, gradient, implementation, type_rule
from sferic.ir.graph import Effect, Node
from sferic.ir.memory.paths import is_plain, relaid, update, view
from sferic.ir.operators import Op
from sferic.ir.sizes import Dim
from sferic.ir.types import TensorType
from sferic.ir.values import Value

own = Op("memory.own")
"""`own(x, strides)`: x's numbers in that layout, in memory that nobody else holds. It is never merged or folded."""

conform = Op("memory.conform")
"""`conform(x, strides)`: x itself if it has that layout, and otherwise a copy that has."""

graft = Op("memory.graft")
"""`graft(value, history)`: value's numbers, whose gradient goes to `history`."""

_READ_LAYOUT = frozenset({"aten.view.dtype", "aten.view_as_complex.default", "memory.apply", view.name})


def depends_on_layout(node: Node) -> bool:
    """Whether the node needs its arguments laid out as in eager.

    Random ops draw in memory order, and a custom kernel may count on the strides that it has always been given.
    """
    op = node.op
    if not isinstance(op, Op):
        return False
    if op.name == update.name:
        return not is_plain(node.args[2])
    return node.effect is Effect.RANDOM or op.name in _READ_LAYOUT or not (op.name.startswith("aten.") or op.is_own)


@type_rule(own, conform)
def _(x: Value, strides: tuple[Dim, ...]) -> TensorType:
    return evolve(x.tensor, strides=strides)


@gradient(own, conform)
def _(grad: Value, out: Value, x: Value, strides: tuple[Dim, ...]) -> Value:
    return grad


implementation(own)(relaid)


@implementation(conform)
def _conform(x: Tensor, strides: Sequence[int]) -> Tensor:
    return x if x.stride() == strides else relaid(x, strides)


@alias_rule(conform, graft)
def _(*args: Any) -> int:
    return 0


@type_rule(graft)
def _(value: Value, history: Value) -> TensorType:
    return value.tensor


@decomposition(graft)
def _(value: Value, history: Value) -> Value:
    return value


@gradient(graft)
def _(grad: Value, out: Value, value: Value, history: Value) -> tuple[None, Value]:
    return None, grad


class _Graft(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, history: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


@implementation(graft)
def grafted(value: Tensor, history: Tensor) -> Tensor:
    return _Graft.apply(value, history) if history.requires_grad and torch.is_grad_enabled() else value
