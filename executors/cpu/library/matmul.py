"""Matrix products: which of them the library takes, and as which kernel."""

from typing import Any, TypeAlias

from sferic.executors.cpu.library.sources import c_call, has_wide_vectors, unit
from sferic.executors.cpu.native import CCall, Scratch, constant
from sferic.ir.facts import known_at_least
from sferic.ir.graph import Node
from sferic.ir.ops.layouts import broadcasts_plainly, padded
from sferic.ir.sizes import Dim, Size
from sferic.ir.types import size_hint
from sferic.ir.values import Value

OPS = tuple(f"aten.{name}.default" for name in ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm"))

_SCRATCH = Scratch(4 * constant("matmul.c", "SCRATCH_FLOATS"), per_thread=True)
_FEW_ROWS = 8
_LONGEST_LONE_SUM = 4096

# The size of an axis, then its stride in a, b, the addend and the result.
_MatmulAxis: TypeAlias = tuple[Dim, ...]
_ABSENT: _MatmulAxis = (1, 0, 0, 0, 0)


def lower(node: Node) -> CCall | str:
    """The kernel for one of OPS, or why torch's library should run it."""
    name, out = node.op.packet, node.output
    if name in ("aten.addmm", "aten.baddbmm"):
        addend, a, b, beta, alpha = node.args
        if (beta, alpha) != (1, 1):
            return "it scales its terms"
    else:
        a, b, addend = (*node.args, None)[:3]
    if a.ndim < 2 or b.ndim < 2:
        return "an operand is a vector"

    if not all(broadcasts_plainly(x.shape[:-2], out.shape[:-2]) for x in (a, b)) or not (
        addend is None or broadcasts_plainly(addend.shape, out.shape)
    ):
        return "a size that varies may be broadcast"

    # Every operand is seen with the axes (*batch, rows, columns, depth).
    rank = out.ndim
    *a_strides, a_depth = _strides(a, rank)
    *b_strides, b_depth, b_column = _strides(b, rank)
    if name == "aten.linear":
        b_depth, b_column = b_column, b_depth
    strides = ((*a_strides, 0), (*b_strides, 0, b_column), _strides(addend, rank), _strides(out, rank))
    axes: list[_MatmulAxis] = list(zip(out.shape, *strides, strict=True))
    *batch, rows, columns = axes
    if columns[4] not in (0, 1):  # the result is stored transposed, so compute b^T a^T
        *batch, columns, rows = [(size, of_b, of_a, *rest) for size, of_a, of_b, *rest in (*batch, rows, columns)]
        a, b, a_depth, b_depth = b, a, b_depth, a_depth
    batch, rows = _merged(batch, rows)
    depth = node.args[name in ("aten.addmm", "aten.baddbmm")].shape[-1]

    if len(batch) > 2 or columns[4] not in (0, 1) or (addend is not None and columns[3] != columns[4]):
        return "the layouts are too irregular"
    if not all(known_at_least(size, 1) for size in (depth, columns[0], *(axis[0] for axis in batch))):
        return "an operand may be empty"
    if size_hint(depth) > _LONGEST_LONE_SUM and size_hint(out.tensor.numel) < 1024:
        return "only the sum is long enough to share between threads"

    outer, inner = [_ABSENT] * (2 - len(batch)) + batch
    words: list[Any] = [outer[0], inner[0], rows[0], columns[0], depth]
    words += [a, outer[1], inner[1], rows[1], a_depth, b, outer[2], inner[2], b_depth, columns[2]]
    words += [addend, outer[3], inner[3], rows[3], 1, out, outer[4], inner[4], rows[4], 1]
    few = _FEW_ROWS if a_depth == 1 and 1 in (b_depth, columns[2]) else 0
    if few and isinstance(rows[0], int) and rows[0] <= few:
        return c_call("few_rows", *words)
    if not has_wide_vectors():
        return "torch's library is tuned for this processor"
    few_rows = unit("few_rows") if few and isinstance(rows[0], Size) else None
    return c_call("matmul", *words, unit("panels"), _SCRATCH, few_rows, few)


def _strides(x: Value | None, rank: int) -> tuple[Dim, ...]:
    """With 0 for each axis that is absent or has one element."""
    if x is None:
        return (0,) * rank
    strides = (0,) * (rank - x.ndim) + x.strides
    return tuple(0 if size == 1 else stride for size, stride in zip(padded(x.shape, rank), strides, strict=True))


def _merged(batch: list[_MatmulAxis], rows: _MatmulAxis) -> tuple[list[_MatmulAxis], _MatmulAxis]:
    """Join the axes that follow each other in every operand. Those that share one `b` can join the rows."""
    merged = [rows]
    for axis in reversed(batch):
        size, *strides = merged[0]
        if axis[0] == 1:
            continue
        if size == 1 and axis[2] == 0:
            merged[0] = axis
        elif size != 1 and all(outer == size * stride for outer, stride in zip(axis[1:], strides, strict=True)):
            merged[0] = (size * axis[0], *merged[0][1:])
        else:
            merged.insert(0, axis)
    return merged[:-1], merged[-1]
