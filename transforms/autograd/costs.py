"""What it costs to save a tensor or to compute it again, in units of which four move one byte."""

from __future__ import annotations

import functools

import torch

from sferic.ir import traits
from sferic.ir.autograd import recall
from sferic.ir.graph import Node
from sferic.ir.operators import Op
from sferic.ir.types import size_hint
from sferic.ir.values import Value

READ = WRITE = 4
KEEP = 6  # holding a byte from forward until backward: it is worth a little more than moving one

# For each element.
_ARITHMETIC, _FUNCTION = 1, 8


def is_light(node: Node) -> bool:
    """Whether the node can be redone inside a kernel that backward runs anyway."""
    op = node.op
    if node.effect or not isinstance(op, Op) or (op.namespace == "autograd" and op != recall):
        return False
    return bool(node.aliases) or (len(node.outputs) == 1 and _is_light(op))


def is_reduction(node: Node) -> bool:
    return node.op in traits.reduces


def is_heavy(node: Node) -> bool:
    """Whether the node is a kernel of its own, which reads its arguments from memory."""
    return not (is_light(node) or is_reduction(node) or node.op.name == "prims.take")


@functools.cache
def _is_light(op: Op) -> bool:
    return op in traits.cheap or (op.namespace == "aten" and torch.Tag.pointwise in op.overload.tags)


def elements(value: Value) -> int:
    return size_hint(value.tensor.numel)


def size(value: Value) -> int:
    return elements(value) * value.dtype.itemsize


def arithmetic(node: Node) -> int:
    is_function = traits.transcendental.holds(node.op, node.args)
    return elements(node.outputs[0]) * (_FUNCTION if is_function else _ARITHMETIC)
