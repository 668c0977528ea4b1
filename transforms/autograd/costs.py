"""What it costs to save a tensor or to compute it again, in units of which four move one byte."""

from __future__ import annotations

import functools

import torch

from sferic.ir.autograd import recall
from sferic.ir.graph import Node
from sferic.ir.operators import Op
from sferic.ir.ops.primitives import BINARY, COMPARISONS, UNARY
from sferic.ir.types import size_hint
from sferic.ir.values import Value

READ = WRITE = 4
KEEP = 6  # holding a byte from forward until backward: it is worth a little more than moving one

# For each element.
_ARITHMETIC, _FUNCTION = 1, 8

_LIGHT_PRIMITIVES = frozenset(
    {*UNARY, *BINARY, *COMPARISONS, "where", "cast", "copy", "full", "iota", "constant", "cat"}
)
_LIGHT_WITHOUT_TAG = frozenset({
    "to", "_to_copy", "type_as", "contiguous", "reshape", "flatten", "_unsafe_view", "cat", "stack", "rsub", "square",
    "gelu", "where", "masked_fill", "full", "zeros", "ones", "scalar_tensor", "arange", "tril", "triu", "repeat",
})  # fmt: skip
_FUNCTIONS = frozenset({
    "exp", "expm1", "exp2", "log", "log1p", "log2", "log10", "tanh", "erf", "erfc", "sin", "cos", "tan", "pow",
    "sigmoid", "silu", "gelu", "mish", "softplus", "elu", "sinh", "cosh", "asin", "acos", "atan", "atan2",
})  # fmt: skip


def is_light(node: Node) -> bool:
    """Whether the node can be redone inside a kernel that backward runs anyway."""
    op = node.op
    if node.effect or not isinstance(op, Op) or (op.namespace == "autograd" and op != recall):
        return False
    return bool(node.aliases) or (len(node.outputs) == 1 and _is_light(op))


def is_reduction(node: Node) -> bool:
    return node.op.name in ("prims.sum", "prims.amax", "prims.amin")


def is_heavy(node: Node) -> bool:
    """Whether the node is a kernel of its own, which reads its arguments from memory."""
    return not (is_light(node) or is_reduction(node) or node.op.name == "prims.take")


@functools.cache
def _is_light(op: Op) -> bool:
    name = op.packet.partition(".")[2]
    if op.namespace == "aten":
        return name in _LIGHT_WITHOUT_TAG or torch.Tag.pointwise in op.overload.tags
    return op.namespace == "prims" and name in _LIGHT_PRIMITIVES


def elements(value: Value) -> int:
    return size_hint(value.tensor.numel)


def size(value: Value) -> int:
    return elements(value) * value.dtype.itemsize


def arithmetic(node: Node) -> int:
    name = node.op.packet.partition(".")[2]
    is_function = name in _FUNCTIONS and not (name == "pow" and node.args[1] in (2, 3))
    return elements(node.outputs[0]) * (_FUNCTION if is_function else _ARITHMETIC)
