"""Applying one node's gradient rule."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from attrs import evolve

from sferic.ir.builder import normalize
from sferic.ir.definitions import Rule
from sferic.ir.errors import Undecided
from sferic.ir.graph import Node
from sferic.ir.operators import Op, active_builder, aten
from sferic.ir.ops.memory import own, unversioned
from sferic.ir.ops.terms import sum_to, term
from sferic.ir.sizes import Dim
from sferic.ir.types import TensorType
from sferic.ir.values import Argument, Value

Gradients: TypeAlias = dict[Value, Value]


def apply_rule(rule: Rule, node: Node, given: tuple[Value | None, ...]) -> list[tuple[Value, Value]] | None:
    """Emit the gradients of the node's arguments, and give each after its argument. None if the rule declines."""
    pair = (given, node.outputs) if _returns_several(node) else (given[0], node.output)
    try:
        found = rule(*pair, *normalize(node.args))
    except Undecided:
        return None
    if found is NotImplemented:
        return None
    return list(_pairs(node.args, found if isinstance(found, tuple | list) else (found,)))


def add_gradient(grads: Gradients, value: Value, grad: Value) -> None:
    """Add to a value's gradient, undoing broadcasts and promotions as torch's engine does."""
    if grad.dtype.is_complex and not value.dtype.is_complex:
        grad = aten.real(grad)
    grad = sum_to(grad, value)
    if grad.device != value.device:
        grad = aten._to_copy(grad, device=value.device)
    grads[value] = (term(grads[value]) + term(grad)).into(value.dtype) if value in grads else grad


def gradient_type(value: Value) -> TensorType:
    """Dense, and laid out as the value is: torch then takes a parameter's gradient without a copy."""
    kind = value.tensor
    if kind.is_dense:
        return TensorType(kind.dtype, kind.shape, kind.strides, kind.device)
    return TensorType.dense(kind.dtype, kind.shape, kind.device)


def private_copy(value: Value, strides: tuple[Dim, ...] | None = None) -> Value:
    """The value in memory that nobody else holds. It is only copied if somebody does."""
    result: Value = own(value, gradient_type(value).strides if strides is None else strides)
    return result


def unchecked(value: Value) -> Value:
    """The value as `.data` gives it: torch sees no write to it by the tensor that it comes from."""
    kind = evolve(value.tensor, requires_grad=False, static=False)
    return active_builder().emit_typed(unversioned, (value,), (kind,)).output


def _pairs(args: Sequence[Argument], found: Sequence[Any]) -> Iterator[tuple[Value, Value]]:
    for argument, grad in zip(args, found, strict=False):
        if type(argument) is tuple and grad is not None:
            yield from _pairs(argument, grad)
        elif type(argument) is Value and argument.requires_grad and grad is not None:
            yield argument, grad


def _returns_several(node: Node) -> bool:
    if len(node.outputs) > 1:
        return True
    return isinstance(node.op, Op) and not node.op.is_own and node.op.schema.returns[0].startswith("List")
