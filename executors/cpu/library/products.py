"""Matrix products as the kernels see them: batches of matrices, with each operand's strides."""

from typing import Any, NamedTuple

from attrs import frozen

from sferic.executors.cpu.library.sources import BlockFunction
from sferic.executors.cpu.native import Scratch, TranslationUnit, constant
from sferic.ir.facts import known_at_least
from sferic.ir.graph import Node
from sferic.ir.ops.layouts import broadcasts_plainly, padded
from sferic.ir.ops.terms import Term, term
from sferic.ir.sizes import Dim
from sferic.ir.types import size_hint
from sferic.ir.values import Value

FEW_ROWS = constant("few_rows.c", "FEW_ROWS")
_FEW_COLUMNS, _LEAST_DOT = 4, 128
_LONGEST_LONE_SUM = 4096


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
    """An op as a batch of matrices, with two axes, whose results lie row after row."""

    terms: _Terms
    a: Value  # with a result that is stored transposed, this is the op's second operand
    b: Value
    outer: _MatmulAxis
    inner: _MatmulAxis
    rows: _MatmulAxis
    columns: _MatmulAxis
    depth: _MatmulAxis

    @property
    def axes(self) -> tuple[_MatmulAxis, ...]:
        return self.outer, self.inner, self.rows, self.columns, self.depth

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
        outer, inner, rows, columns, depth = self.axes
        words: list[Any] = [outer.size, inner.size, rows.size, columns.size, depth.size]
        words += [a, outer.a, inner.a, rows.a, depth.a, b, outer.b, inner.b, depth.b, columns.b]
        words += [addend, outer.addend, inner.addend, rows.addend, columns.addend]
        return [*words, out, outer.out, inner.out, rows.out, columns.out]


class TileInputs(NamedTuple):
    """How matmul.c multiplies a product: with which build of panels.c, and how it gets at `a` and `b`."""

    product: Product  # in the elements that the panels hold
    panels: TranslationUnit
    operands: tuple[Value | None, Value | None]
    readers: tuple[BlockFunction | None, BlockFunction | None]
    b_bytes: int  # in memory, for each of those elements


def terms_of(node: Node) -> _Terms:
    if node.op.packet not in ("aten.addmm", "aten.baddbmm"):
        return _Terms(*node.args)
    addend, a, b, beta, alpha = node.args
    return _Terms(a, b, None, 1, alpha) if beta == 0 else _Terms(a, b, addend, beta, alpha)


def product_of(node: Node) -> Product | str:
    """The op's matrices, or why no kernel takes them."""
    terms, out = terms_of(node), node.output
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
