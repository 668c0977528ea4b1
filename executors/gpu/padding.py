"""Padding the awkward sizes of large matrix products, such as a vocabulary of 50,257.

cuBLAS has its fast kernels for 16-bit floats only where each row of the operands and the result starts at a multiple of
16 bytes. Zeros add nothing to a sum, and the rows and columns that they add to the result are cut off.
"""

import math
from typing import Any

from sferic.executors.gpu.source import HALVES
from sferic.executors.gpu.tiling import VECTOR
from sferic.ir.graph import Graph, Node
from sferic.ir.operators import aten, prims
from sferic.ir.ops import memory
from sferic.ir.ops.terms import narrow, reshape, transposed
from sferic.ir.rewriting import rewrite
from sferic.ir.sizes import evaluate
from sferic.ir.values import Value

LEAST_REUSE = 256  # multiplications for each element that is copied; with fewer, copying costs more than it saves
LEAST_WORK = 1 << 30  # multiplications; a smaller product takes no longer than the launches that would pad it


def pad_products(graph: Graph, device_type: str) -> Graph:
    if not any(_margins(node, device_type) for node in graph.nodes):
        return graph
    sources: dict[Value, Value] = {}  # of the transposed matrices
    known: dict[tuple[Value, int, int], Value] = {}  # backward reads a gradient twice, once transposed
    tops: set[Value] = set()  # results that are the first rows of a padded one, and their views

    def padded(x: Value, rows: int, columns: int) -> Value:
        if not (rows or columns):
            return x
        if _is_transposed(x):
            return transposed(padded(sources.get(x) or transposed(x), columns, rows))
        if (x, rows, columns) not in known:
            known[x, rows, columns] = aten.constant_pad_nd(x, (0, columns, 0, rows), 0)
        return known[x, rows, columns]

    def pad(node: Node) -> Any:
        if node.is_barrier:
            known.clear()
        elif node.op == prims.permute and _is_transposed(node.output) and not _is_transposed(node.args[0]):
            sources[node.output] = node.args[0]
        if node.aliases == (0,) and node.args[0] in tops:
            tops.add(node.output)
        if node.op == memory.own and node.args[0] in tops and node.output.tensor.is_dense:
            return memory.conform(*node.args)  # `own` would copy all the rows to be rid of a few
        if (margins := _margins(node, device_type)) is None:
            return None
        (left, right, bias), (rows, inner, columns) = _operands(node), margins
        left = reshape(left, (math.prod(left.shape[:-1]), left.shape[-1]))
        right = transposed(right) if node.op.packet == "aten.linear" else right
        factors = padded(left, rows, inner), padded(right, inner, columns)
        if bias is None:
            result = aten.mm.default(*factors)
        else:
            result = aten.addmm.default(aten.constant_pad_nd(bias, (0, columns), 0) if columns else bias, *factors)
        result = reshape(narrow(narrow(result, 0, 0, left.shape[0]), 1, 0, right.shape[1]), node.output.shape)
        if result.strides != node.output.strides:
            return prims.copy(result, node.output.strides)
        if rows:
            tops.add(result)
        return result

    return rewrite(graph, pad)


def _operands(node: Node) -> tuple[Value, Value, Value | None]:
    """The two factors, and the bias."""
    if node.op.packet == "aten.addmm":
        return node.args[1], node.args[2], node.args[0]
    return node.args[0], node.args[1], node.args[2] if node.op.packet == "aten.linear" else None


def _is_transposed(x: Value) -> bool:
    return x.ndim == 2 and x.strides[0] == 1 != x.strides[1]


def _margins(node: Node, device_type: str) -> tuple[int, int, int] | None:
    """What to add to the rows, the inner size and the columns of a product. None if that isn't worth it."""
    is_product = node.op.name in ("aten.mm.default", "aten.matmul.default", "aten.linear.default")
    is_product |= node.op.name == "aten.addmm.default" and node.args[3:] == (1, 1)
    if not is_product or node.executor or node.symbols:
        return None
    (left, right, bias), result = _operands(node), node.output
    if result.device.type != device_type or result.dtype not in HALVES or result.requires_grad:
        return None
    if left.ndim < 2 or right.ndim != 2 or (bias is not None and bias.shape != result.shape[-1:]):
        return None
    sizes = [evaluate(size, {}) for size in (math.prod(left.shape[:-1]), left.shape[-1], result.shape[-1])]
    if (work := math.prod(sizes)) < LEAST_WORK:
        return None
    # Only a size along which memory is contiguous decides where rows start.
    is_by_inner = _is_transposed(right) != (node.op.packet == "aten.linear")
    matters = _is_transposed(left), not _is_transposed(left) or is_by_inner, True
    rows, inner, columns = margins = [-size % VECTOR * counts for size, counts in zip(sizes, matters, strict=True)]
    copied = sum(work // size for at, size in enumerate(sizes) if any(margins[:at] + margins[at + 1 :]))
    return (rows, inner, columns) if copied and work >= LEAST_REUSE * copied else None
