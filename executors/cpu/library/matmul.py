"""Matrix products: which of them the library takes, and as which kernel."""

from typing import Any, NamedTuple

import torch
from attrs import evolve, frozen

from sferic.executors.cpu.library.fused import Fused
from sferic.executors.cpu.library.sources import (
    FLOATS,
    LANES,
    PANEL,
    BlockFunction,
    Packing,
    c_call,
    has_matrix_instructions,
    has_wide_vectors,
    nested,
    streaming,
    unit,
)
from sferic.executors.cpu.native import CCall, Scratch, TranslationUnit, constant
from sferic.ir.facts import known_at_least
from sferic.ir.graph import Node
from sferic.ir.ops.layouts import broadcasts_plainly, ceil_div, padded
from sferic.ir.ops.terms import Term, cast, narrow, term, transposed
from sferic.ir.sizes import Dim, minimum
from sferic.ir.types import size_hint
from sferic.ir.values import Value

OPS = tuple(f"aten.{name}.default" for name in ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm"))

_SCRATCH_FLOATS, _MOST_ROWS, _MOST_COLUMNS = (
    constant("matmul.c", name) for name in ("SCRATCH_FLOATS", "MOST_ROWS", "MOST_COLUMNS")
)
FEW_ROWS = constant("few_rows.c", "FEW_ROWS")
_FEW_COLUMNS, _LEAST_DOT = 4, 128
_TINY, _MANY_RESULTS = 4, 1024
_LEAST_WIDENED_WORK = 400  # multiplications in each matrix of a batch
_LONGEST_LONE_SUM = 4096
_LONGEST_SHORT_ROW, _THINNEST_SLAB, _MOST_SLABS = 8192, 64, 8  # see few_rows.c


class _Terms(NamedTuple):
    """An op as `a @ b * alpha + addend * beta`."""

    a: Value
    b: Value
    addend: Value | None = None
    beta: Any = 1
    alpha: Any = 1

    def complete(self, sums: Value) -> Value:
        """Emits what comes after the product."""
        result: Term = Term(sums) * self.alpha
        if self.addend is not None:
            result += term(self.addend) * self.beta
        return result.value


class _MatmulAxis(NamedTuple):
    """The size of an axis, and its stride in each tensor of `out = a @ b + addend`."""

    size: Dim = 1
    a: Dim = 0
    b: Dim = 0
    addend: Dim = 0
    out: Dim = 0


@frozen
class Product:
    """One of OPS as the kernels see it: a batch of matrices, with two axes, whose results lie row after row."""

    terms: _Terms
    a: Value  # with a result that is stored transposed, this is the op's second operand
    b: Value
    outer: _MatmulAxis
    inner: _MatmulAxis
    rows: _MatmulAxis
    columns: _MatmulAxis
    depth: _MatmulAxis

    @property
    def only_adds(self) -> bool:
        """Whether a kernel can do the rest of the op by itself: nothing is scaled, and an addend has whole rows."""
        has_rows = self.terms.addend is None or self.columns.addend == self.columns.out
        return has_rows and (self.terms.beta, self.terms.alpha) == (1, 1)

    @property
    def suits_few_rows(self) -> bool:
        """Whether few_rows.c can read the operands."""
        return self.depth.a == 1 and 1 in (self.depth.b, self.columns.b)

    @property
    def has_few_rows(self) -> bool:
        return self.suits_few_rows and known_at_least(FEW_ROWS, self.rows.size)

    @property
    def has_few_columns(self) -> bool:
        """Whether most lanes of a tile would idle, and few_rows.c can compute the transposed product."""
        is_narrow = known_at_least(_FEW_COLUMNS, self.columns.size) and known_at_least(self.depth.size, _LEAST_DOT)
        return is_narrow and self.depth.a == self.depth.b == 1

    def transposed(self) -> "Product":
        return Product(
            self.terms, self.b, self.a, *_swapped(self.outer, self.inner, self.columns, self.rows, self.depth)
        )

    def words(self, a: Value | None, b: Value | None, addend: Value | None, out: Value | Scratch | None) -> list[Any]:
        """The `products` of batches.h, for these tensors."""
        outer, inner, rows, columns, depth = self.outer, self.inner, self.rows, self.columns, self.depth
        words: list[Any] = [outer.size, inner.size, rows.size, columns.size, depth.size]
        words += [a, outer.a, inner.a, rows.a, depth.a, b, outer.b, inner.b, depth.b, columns.b]
        words += [addend, outer.addend, inner.addend, rows.addend, columns.addend]
        return [*words, out, outer.out, inner.out, rows.out, columns.out]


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
    if not has_wide_vectors() or has_matrix_instructions(out.dtype):
        return "torch's library is tuned for this processor"
    if product.has_few_columns and not is_resized:
        return _few_rows(product, fused, transposes=True)
    return _many_rows(product, fused, may_nest=not is_resized)


def is_tiny(node: Node) -> bool:
    """Whether a product is an outer one, or of matrices that fill no tile, so that a fused kernel is faster."""
    depth, out = _terms(node).a.shape[-1], node.output
    if not isinstance(depth, int) or depth > _TINY or size_hint(out.tensor.numel) < _MANY_RESULTS:
        return False
    if isinstance(product_of(node), str) or not all(x.is_tensor and x.dtype == out.dtype for x in node.inputs):
        return False
    return out.dtype in FLOATS if depth == 1 else out.dtype == torch.float32 and size_hint(out.shape[-1]) <= _TINY


def term_by_term(node: Node) -> Value:
    """Emits a tiny product as elementwise primitives. Its sum starts from zero, which settles the sign of a zero."""
    terms = _terms(node)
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
    b = _terms(node).b
    return b if b.ndim == 2 and node.inputs.count(b) == 1 and has_wide_vectors() else None


def packing(node: Node) -> Packing | None:
    """A float32 weight is kept as panels. A narrow one isn't, since those would be twice as much to read."""
    product = product_of(node)
    if isinstance(product, str) or product.has_few_rows or product.has_few_columns:
        return None
    if product.b.dtype != torch.float32 or product.b.ndim != 2:
        return None
    depth, columns = product.depth, product.columns
    if not (isinstance(depth.size, int) and isinstance(columns.size, int)):
        return None
    layout = f"panels of {depth.size} rows {depth.b} apart"
    return Packing(product.b, layout, depth.size * (columns.size + -columns.size % PANEL))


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


def _many_rows(product: Product, fused: Fused, may_nest: bool) -> CCall:
    (addend, finish), a, b = _ending(product, fused), fused.stored(product.a), fused.stored(product.b)
    functions = fused.reader(product.a), fused.reader(product.b), finish
    arguments = product, fused, (a, b, addend), functions, b.dtype.itemsize if b else 0, unit("panels")
    if not (may_nest and product.suits_few_rows) or known_at_least(product.rows.size, FEW_ROWS + 1):
        return tiled(*arguments)
    few = _few_rows(product, fused)
    return evolve(tiled(*arguments, nested(few)), shared_work=few.shared_work, excess=product.rows.size - FEW_ROWS)


def tiled(
    product: Product,
    fused: Fused,
    tensors: tuple[Value | None, Value | None, Value | None],
    functions: tuple[BlockFunction | None, ...],
    b_bytes: int,
    panels: TranslationUnit,
    few_rows: BlockFunction | None = None,
) -> CCall:
    """A call of matmul.c. `tensors` are a, b and the addend, and `functions` the two readers and the epilogue."""
    out = fused.room
    floats: Dim = _SCRATCH_FLOATS
    if not isinstance(out, Value):
        columns = minimum(ceil_div(product.columns.size, LANES) * LANES, _MOST_COLUMNS)
        floats += minimum(product.rows.size, _MOST_ROWS) * columns
    words = [*product.words(*tensors, out if isinstance(out, Value) else None), *functions, b_bytes, panels]
    return c_call("matmul", *words, Scratch(4 * floats, per_thread=True), floats, few_rows, FEW_ROWS, fused.packed)


def _terms(node: Node) -> _Terms:
    if node.op.packet not in ("aten.addmm", "aten.baddbmm"):
        return _Terms(*node.args)
    addend, a, b, beta, alpha = node.args
    return _Terms(a, b, None, 1, alpha) if beta == 0 else _Terms(a, b, addend, beta, alpha)


def product_of(node: Node) -> Product | str:
    """The op's matrices, or why no kernel takes them."""
    terms, out = _terms(node), node.output
    a, b, addend = terms[:3]
    if not all(type(factor) in (int, float) for factor in (terms.beta, terms.alpha)) or terms.alpha == 0:
        return "it scales its terms by a number that varies, or by zero"
    if a.ndim < 2 or b.ndim < 2:
        return "an operand is a vector"
    has_plain_batches = all(broadcasts_plainly(x.shape[:-2], out.shape[:-2]) for x in (a, b))
    if not has_plain_batches or not (addend is None or broadcasts_plainly(addend.shape, out.shape)):
        return "a size that varies may be broadcast"

    # Every operand is seen with the axes (*batch, rows, columns, depth).
    rank = out.ndim
    *a_strides, a_depth = _strides(a, rank)
    *b_strides, b_depth, b_column = _strides(b, rank)
    if node.op.packet == "aten.linear":
        b_depth, b_column = b_column, b_depth
    strides = ((*a_strides, 0), (*b_strides, 0, b_column), _strides(addend, rank), _strides(out, rank))
    *batch, rows, columns = map(_MatmulAxis._make, zip(out.shape, *strides, strict=True))
    depth = _MatmulAxis(a.shape[-1], a_depth, b_depth)
    if columns.out not in (0, 1):  # the result is stored transposed, so compute b^T a^T
        *batch, columns, rows, depth = _swapped(*batch, rows, columns, depth)
        a, b = b, a
    batch, rows = _merged(batch, rows)
    if columns.size == 1 and rows.out == depth.b == 1 and not known_at_least(FEW_ROWS, rows.size):  # it is also a row
        *batch, columns, rows, depth = _swapped(*batch, rows, columns, depth)
        a, b = b, a

    if len(batch) > 2 or columns.out not in (0, 1) or not out.tensor.is_dense:
        return "the layouts are too irregular"
    if rows.size == 0 or not all(known_at_least(axis.size, 1) for axis in (depth, columns, *batch)):
        return "an operand may be empty"
    fewest_results = 256 if known_at_least(FEW_ROWS, rows.size) else 1024
    if size_hint(depth.size) > _LONGEST_LONE_SUM and size_hint(out.tensor.numel) < fewest_results:
        return "only the sum is long enough to share between threads"
    outer, inner = [_MatmulAxis()] * (2 - len(batch)) + batch
    return Product(terms, a, b, outer, inner, rows, columns, depth)


def _strides(x: Value | None, rank: int) -> tuple[Dim, ...]:
    """With 0 for each axis that is absent or has one element."""
    if x is None:
        return (0,) * rank
    strides = (0,) * (rank - x.ndim) + x.strides
    return tuple(0 if size == 1 else stride for size, stride in zip(padded(x.shape, rank), strides, strict=True))


def _swapped(*axes: _MatmulAxis) -> list[_MatmulAxis]:
    return [axis._replace(a=axis.b, b=axis.a) for axis in axes]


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
