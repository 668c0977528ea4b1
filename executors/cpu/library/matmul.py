"""Matrix products: which of them the library takes, and as which kernel."""

from typing import Any, NamedTuple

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


class _MatmulAxis(NamedTuple):
    """The size of an axis, and its stride in each tensor of `out = a @ b + addend`."""

    size: Dim = 1
    a: Dim = 0
    b: Dim = 0
    addend: Dim = 0
    out: Dim = 0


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

    has_plain_batches = all(broadcasts_plainly(x.shape[:-2], out.shape[:-2]) for x in (a, b))
    if not has_plain_batches or not (addend is None or broadcasts_plainly(addend.shape, out.shape)):
        return "a size that varies may be broadcast"

    # Every operand is seen with the axes (*batch, rows, columns, depth).
    rank = out.ndim
    *a_strides, a_depth = _strides(a, rank)
    *b_strides, b_depth, b_column = _strides(b, rank)
    if name == "aten.linear":
        b_depth, b_column = b_column, b_depth
    strides = ((*a_strides, 0), (*b_strides, 0, b_column), _strides(addend, rank), _strides(out, rank))
    *batch, rows, columns = map(_MatmulAxis._make, zip(out.shape, *strides, strict=True))
    if columns.out not in (0, 1):  # the result is stored transposed, so compute b^T a^T
        *batch, columns, rows = [axis._replace(a=axis.b, b=axis.a) for axis in (*batch, rows, columns)]
        a, b, a_depth, b_depth = b, a, b_depth, a_depth
    batch, rows = _merged(batch, rows)
    depth = node.args[name in ("aten.addmm", "aten.baddbmm")].shape[-1]

    if len(batch) > 2 or columns.out not in (0, 1) or (addend is not None and columns.addend != columns.out):
        return "the layouts are too irregular"
    if not all(known_at_least(size, 1) for size in (depth, columns.size, *(axis.size for axis in batch))):
        return "an operand may be empty"
    if size_hint(depth) > _LONGEST_LONE_SUM and size_hint(out.tensor.numel) < 1024:
        return "only the sum is long enough to share between threads"

    outer, inner = [_MatmulAxis()] * (2 - len(batch)) + batch
    words: list[Any] = [outer.size, inner.size, rows.size, columns.size, depth]
    words += [a, outer.a, inner.a, rows.a, a_depth, b, outer.b, inner.b, b_depth, columns.b]
    words += [addend, outer.addend, inner.addend, rows.addend, 1, out, outer.out, inner.out, rows.out, 1]
    few = _FEW_ROWS if a_depth == 1 and 1 in (b_depth, columns.b) else 0
    if few and isinstance(rows.size, int) and rows.size <= few:
        return c_call("few_rows", *words)
    if not has_wide_vectors():
        return "torch's library is tuned for this processor"
    few_rows = unit("few_rows") if few and isinstance(rows.size, Size) else None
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
        if axis.size == 1:
            continue
        if size == 1 and axis.b == 0:
            merged[0] = axis
        elif size != 1 and all(outer == size * stride for outer, stride in zip(axis[1:], strides, strict=True)):
            merged[0] = merged[0]._replace(size=size * axis.size)
        else:
            merged.insert(0, axis)
    return merged[:-1], merged[-1]
