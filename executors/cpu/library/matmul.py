"""Matrix products: which of them the library takes, and as which kernel."""

import math
from typing import Any

import torch
from attrs import evolve

from sferic.executors.cpu.library import pairs
from sferic.executors.cpu.library.fused import Fused
from sferic.executors.cpu.library.products import FEW_ROWS, Product, TileInputs, product_of, terms_of
from sferic.executors.cpu.library.sources import (
    FLOATS,
    LANES,
    PANEL,
    BlockFunction,
    Packing,
    c_call,
    has_dot_products,
    has_matrix_instructions,
    has_wide_vectors,
    nested,
    streaming,
    unit,
)
from sferic.executors.cpu.native import CCall, Scratch, constant
from sferic.ir.facts import known_at_least
from sferic.ir.graph import Node
from sferic.ir.ops.layouts import ceil_div
from sferic.ir.ops.terms import cast, narrow, term, transposed
from sferic.ir.sizes import Dim, minimum
from sferic.ir.types import size_hint
from sferic.ir.values import Value

OPS = tuple(f"aten.{name}.default" for name in ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm"))

_SCRATCH_FLOATS, _MOST_ROWS, _MOST_COLUMNS = (
    constant("matmul.c", name) for name in ("SCRATCH_FLOATS", "MOST_ROWS", "MOST_COLUMNS")
)
_TINY, _MANY_RESULTS = 4, 1024
_LEAST_WIDENED_WORK = 400  # multiplications in each matrix of a batch
_MOST_UNPAIRED_WORK = 16**3  # dot products flush subnormals to zero, which eager does only above this size
_LONGEST_SHORT_ROW, _THINNEST_SLAB, _MOST_SLABS = 8192, 64, 8  # see few_rows.c


def lower(node: Node, fused: Fused, is_resized: bool = False) -> CCall | str:
    """The kernel for one of OPS, or why torch's library should run it.

    A call that `is_resized` has its sizes and operands changed at run time, so it keeps its axes and nests no other.
    """
    product, out = product_of(node), node.output
    if out.dtype not in FLOATS or any(x.is_tensor and x.dtype != out.dtype for x in node.inputs):
        return f"it has no kernel that multiplies {node.inputs[0].dtype}"
    if isinstance(product, str):
        return product
    work = size_hint(product.rows.size * product.columns.size * product.depth.size)
    if out.dtype != torch.float32 and product.inner.size != 1 and work < _LEAST_WIDENED_WORK:
        return "the matrices are too small to be worth widening"
    if product.has_few_rows:
        return _few_rows(product, fused)
    is_paired = _is_paired(product) and not is_resized
    if not has_wide_vectors() or (has_matrix_instructions(out.dtype) and not is_paired):
        return "torch's library is tuned for this processor"
    if product.has_few_columns and not is_resized:
        return _few_rows(product, fused, transposes=True)
    inputs = pairs.of_bfloat16(product, fused) if is_paired else _of_floats(product, fused)
    return _many_rows(product, inputs, fused, may_nest=not is_resized)


def is_tiny(node: Node) -> bool:
    """Whether a product is an outer one, or of matrices that fill no tile, so that a fused kernel is faster."""
    depth, out = terms_of(node).a.shape[-1], node.output
    if not isinstance(depth, int) or depth > _TINY or size_hint(out.tensor.numel) < _MANY_RESULTS:
        return False
    if isinstance(product_of(node), str) or not all(x.is_tensor and x.dtype == out.dtype for x in node.inputs):
        return False
    return out.dtype in FLOATS if depth == 1 else out.dtype == torch.float32 and size_hint(out.shape[-1]) <= _TINY


def term_by_term(node: Node) -> Value:
    """Emits a tiny product as elementwise primitives. Its sum starts from zero, which settles the sign of a zero."""
    terms = terms_of(node)
    a, b = terms.a, transposed(terms.b) if node.op.packet == "aten.linear" else terms.b
    sums: Any = 0.0
    for k in range(size_hint(a.shape[-1])):
        sums += term(narrow(a, a.ndim - 1, k, 1)) * term(narrow(b, b.ndim - 2, k, 1))
    return cast(terms.complete(sums.value), node.output.dtype)


def takes_tail(node: Node) -> bool:
    product = product_of(node)
    return isinstance(product, Product) and (product.has_few_rows or has_wide_vectors())


def weight_of(node: Node) -> Value | None:
    """The operand that the kernel can take from a reader. It is one matrix, so each block is read about once."""
    b = terms_of(node).b
    return b if b.ndim == 2 and node.inputs.count(b) == 1 and has_wide_vectors() else None


def packing(node: Node) -> Packing | None:
    """A weight is kept as panels, unless those would be widened, and so twice as much to read."""
    product = product_of(node)
    if isinstance(product, str) or product.has_few_rows or product.has_few_columns:
        return None
    if _is_paired(product) and pairs.lie_together(product, "b"):
        product = pairs.halved(product)
    elif product.b.dtype != torch.float32:
        return None
    depth, columns = product.depth, product.columns
    if product.b.ndim != 2 or not (isinstance(depth.size, int) and isinstance(columns.size, int)):
        return None
    layout = f"panels of {depth.size} rows {depth.b} apart"
    return Packing(product.b, layout, depth.size * (columns.size + -columns.size % PANEL))


def _is_paired(product: Product) -> bool:
    work = math.prod(size_hint(axis.size) for axis in product.axes)
    return has_dot_products(product.a.dtype) and work > _MOST_UNPAIRED_WORK and pairs.suit(product)


def _of_floats(product: Product, fused: Fused) -> TileInputs:
    a, b = fused.stored(product.a), fused.stored(product.b)
    readers = fused.reader(product.a), fused.reader(product.b)
    return TileInputs(product, unit("panels"), (a, b), readers, b.dtype.itemsize if b else 0)


def _ending(product: Product, fused: Fused) -> tuple[Value | None, BlockFunction | None]:
    """The addend from which a kernel's sums start, and the epilogue that does the rest of the op."""
    terms, is_wide = product.terms, fused.node.output.dtype == torch.float32
    if not (product.only_adds and (is_wide or terms.addend is None)):
        return None, fused.epilogue(terms.complete)
    return terms.addend, fused.epilogue() if fused.has_tail or not is_wide else None


def _few_rows(product: Product, fused: Fused, transposes: bool = False) -> CCall:
    (addend, finish), out = _ending(product, fused), fused.room
    product = product.transposed() if transposes else product
    count, columns, depth = product.outer.size * product.inner.size, product.columns.size, product.depth.size
    results = count * minimum(product.rows.size, FEW_ROWS) * columns
    a, b = fused.stored(product.a), fused.stored(product.b)
    words = product.words(a, b, addend, out if isinstance(out, Value) else Scratch(4 * results))
    words += [fused.reader(product.a), None if b else fused.reader(product.b), finish]
    slabs = 1
    if count == 1 and product.depth.b != 1 and isinstance(depth, int) and size_hint(columns) <= _LONGEST_SHORT_ROW:
        slabs = max(min(depth // _THINNEST_SLAB, _MOST_SLABS), 1)
    call = c_call("few_rows", *words, slabs, Scratch(4 * slabs * results) if slabs > 1 else None)
    defines = ["B_IS_TRANSPOSED"] if product.depth.b == 1 else []
    if b is None:
        defines.append("B_IS_READ")
    return streaming(call, b.dtype if b else torch.float32, count * columns * depth, *defines)


def _many_rows(product: Product, inputs: TileInputs, fused: Fused, may_nest: bool) -> CCall:
    arguments = inputs, fused, *_ending(product, fused)
    if not (may_nest and product.suits_few_rows) or known_at_least(product.rows.size, FEW_ROWS + 1):
        return tiled(*arguments)
    few = _few_rows(product, fused)
    return evolve(tiled(*arguments, nested(few)), shared_work=few.shared_work, excess=product.rows.size - FEW_ROWS)


def tiled(
    inputs: TileInputs,
    fused: Fused,
    addend: Value | None,
    finish: BlockFunction | None,
    few_rows: BlockFunction | None = None,
) -> CCall:
    """A call of matmul.c."""
    product, out = inputs.product, fused.room
    floats: Dim = _SCRATCH_FLOATS
    if not isinstance(out, Value):
        columns = minimum(ceil_div(product.columns.size, LANES) * LANES, _MOST_COLUMNS)
        floats += minimum(product.rows.size, _MOST_ROWS) * columns
    words = product.words(*inputs.operands, addend, out if isinstance(out, Value) else None)
    words += [*inputs.readers, finish, inputs.b_bytes, inputs.panels]
    return c_call("matmul", *words, Scratch(4 * floats, per_thread=True), floats, few_rows, FEW_ROWS, fused.packed)
