"""Matrix products and the ops that are built on them. They stay whole, for a library to run."""

import string
from typing import Any

import torch

from sferic.ir import traits
from sferic.ir.builder import fresh_size
from sferic.ir.definitions import axis_rule, error_rule, gradient, type_rule
from sferic.ir.errors import require
from sferic.ir.facts import known_at_least, known_equal, less
from sferic.ir.operators import aten
from sferic.ir.ops import layouts
from sferic.ir.ops.defining import composite, named
from sferic.ir.ops.layouts import Shape, fresh
from sferic.ir.ops.terms import contiguous, needs_gradient, permute, reshape, sum_to, transposed, unsqueezed
from sferic.ir.raising import never, on_sizes
from sferic.ir.sizes import Dim, maximum, minimum
from sferic.ir.types import TensorType, dense_strides
from sferic.ir.values import Argument, Value

_PRODUCTS = named("matmul linalg_matmul mm.default bmm.default mv dot")
_PRODUCTS_AND_SUMS = named("addmm.default baddbmm.default addmv")


error_rule(*_PRODUCTS, *_PRODUCTS_AND_SUMS, aten.linear)(never)
error_rule(aten.einsum, aten.tensordot, aten.bilinear)(on_sizes)
traits.multiplies_matrices(*named("linear matmul linalg_matmul mm bmm addmm baddbmm mv addmv dot einsum"))
traits.follows_precision["matmul"]("*mm.*", "*matmul*", "*linear.*", "*einsum*", "*tensordot*", "*multi_dot*")


@type_rule(*_PRODUCTS)
def product_type(left: Value, right: Value) -> TensorType:
    require(left.ndim > 0 and right.ndim > 0, "a matrix product needs tensors with axes")
    require(left.dtype is right.dtype, f"a matrix product needs one dtype, not {left.dtype} and {right.dtype}")
    layouts.agreed(left.shape[-1], right.shape[-min(2, right.ndim)])
    columns = right.shape[-1:] if right.ndim > 1 else ()
    return fresh(left, (*layouts.broadcast_shapes(left.shape[:-2], right.shape[:-2]), *left.shape[-2:-1], *columns))


@axis_rule(aten.linear, aten.matmul, aten.mm.default)
def _(axis: int, out: Value, x: Value, weight: Value, bias: Value | None = None) -> dict[int, int]:
    return {0: axis} if weight.ndim == 2 and axis < x.ndim - 1 and (bias is None or bias.ndim <= 1) else {}


def _rows(x: Value) -> Value:
    return reshape(x, (layouts.product(x.shape[:-1]), x.shape[-1]))


def _product(left: Value, right: Value) -> Value:
    """A product of matrices. That of a column and a row, as behind a layer with one output, is elementwise."""
    result: Value = aten.mm.default(left, right) if left.shape[1] != 1 else left * right + 0.0  # a sum is never -0.0
    return result


def _product_like(left: Value, right: Value, like: Value) -> Value:
    """A product of matrices in the layout of `like`, so that it can be kept as its gradient without a copy."""
    if like.ndim == 2 and like.strides[0] == 1 != like.strides[1]:
        return transposed(aten.mm.default(transposed(right), transposed(left)))
    result: Value = aten.mm.default(left, right)
    return result


@gradient(*_PRODUCTS)
def product_gradient(grad: Value, out: Value, left: Value, right: Value) -> tuple[Value | None, Value | None]:
    by_left = by_right = None
    matrix = right if right.ndim > 1 else unsqueezed(right, 1)
    grad = grad if right.ndim > 1 else unsqueezed(grad, grad.ndim)
    if matrix.ndim == 2:
        if needs_gradient(left):
            by_left = reshape(_product_like(_rows(grad), transposed(matrix), left), left.shape)
        if needs_gradient(right):
            by_right = reshape(_product_like(transposed(_rows(left)), _rows(grad), right), right.shape)
        return by_left, by_right
    rows, grad = (left, grad) if left.ndim > 1 else (unsqueezed(left, 0), unsqueezed(grad, grad.ndim - 1))
    if needs_gradient(left):
        by_left = aten.matmul.default(grad, transposed(right))
    if needs_gradient(right):
        by_right = aten.matmul.default(transposed(rows), grad)
    return by_left, by_right


def _with_addend(kind: TensorType, addend: Value | None) -> TensorType:
    if addend is not None:
        layouts.require_broadcast(addend.shape, kind.shape)
    return kind


type_rule(*_PRODUCTS_AND_SUMS)(lambda addend, left, right, *_: _with_addend(product_type(left, right), addend))


def _scaled(x: Value | None, factor: Argument) -> Value | None:
    return x if x is None or factor == 1 else x * factor


@gradient(*_PRODUCTS_AND_SUMS)
def _(grad: Value, out: Value, addend: Value, left: Value, right: Value, beta: Argument, alpha: Argument) -> Any:
    by_addend = _scaled(sum_to(grad, addend), beta) if needs_gradient(addend) else None
    return by_addend, *[_scaled(part, alpha) for part in product_gradient(grad, out, left, right)]


@type_rule(aten.linear)
def _(x: Value, weight: Value, bias: Value | None) -> TensorType:
    require(x.dtype is weight.dtype, f"a linear layer needs one dtype, not {x.dtype} and {weight.dtype}")
    layouts.agreed(x.shape[-1], weight.shape[-1])
    return _with_addend(fresh(x, (*x.shape[:-1], *weight.shape[:-1])), bias)


@gradient(aten.linear)
def _(grad: Value, out: Value, x: Value, weight: Value, bias: Value | None) -> Any:
    if weight.ndim != 2:
        return NotImplemented
    rows = _rows(grad)
    by_input = reshape(_product(rows, weight), x.shape) if needs_gradient(x) else None
    by_weight = _product_like(transposed(rows), _rows(x), weight) if needs_gradient(weight) else None
    return by_input, by_weight, grad


composite(aten.outer, aten.ger)(lambda left, right: unsqueezed(left, 1) * right)


@type_rule(aten.tensordot)
def _(left: Value, right: Value, left_dims: tuple[int, ...], right_dims: tuple[int, ...]) -> TensorType:
    pairs = ((left, left_dims), (right, right_dims))
    kept = [
        layouts.reduced(x.shape, [layouts.axis_of(dim, x.ndim) for dim in dims], keepdim=False) for x, dims in pairs
    ]
    return fresh(left, kept[0] + kept[1])


type_rule(aten.bilinear)(lambda left, right, weight, bias: fresh(left, (*left.shape[:-1], weight.shape[0])))


@type_rule(aten.cdist)
def _(left: Value, right: Value, *_: Argument) -> TensorType:
    return fresh(left, (*layouts.broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-2]))


@type_rule(aten._grouped_mm)
def _(left: Value, right: Value, offsets: Value | None, bias: Value | None, dtype: Any) -> TensorType:
    """An operand without an axis for the groups is cut into groups at `offsets`."""
    groups = () if left.ndim != right.ndim else left.shape[:1] if offsets is None else offsets.shape
    return fresh(left, (*groups, left.shape[-2], right.shape[-1]), dtype)


def suits_groups(x: Value) -> bool:
    """Whether a grouped product is known to take the strides: whole rows or columns, a multiple of 16 bytes apart."""
    (rows, columns), (down, across) = x.shape[-2:], x.strides[-2:]
    step, length = (across, rows) if down == 1 else (down, columns)
    return 1 in (down, across) and known_at_least(step, length) and step * x.dtype.itemsize % 16 == 0


@gradient(aten._grouped_mm)
def _(grad: Value, out: Value, left: Value, right: Value, offsets: Value | None, bias: Value | None, _: Any) -> Any:
    """For groups of rows. A weight's gradient comes in the weight's layout."""
    if (left.ndim, right.ndim) != (2, 3) or bias is not None or out.dtype != left.dtype:
        return NotImplemented
    if any(size * out.dtype.itemsize % 16 != 0 for size in right.shape[1:]) or not known_at_least(left.shape[0], 2):
        return NotImplemented  # torch might refuse the strides of such a gradient
    grad, by_left, by_right, product = contiguous(grad), None, None, aten._grouped_mm.default
    if needs_gradient(left):
        by_left = product(grad, transposed(right), offsets)
    if needs_gradient(right) and right.strides[1] == 1:
        by_right = transposed(product(transposed(grad), left, offsets))
    elif needs_gradient(right):
        by_right = product(transposed(left), grad, offsets)
    return by_left, by_right


# Linear algebra. Most of it reads a status from the GPU.

traits.waits_for_device(
    *("aten.linalg_*", "aten._linalg_*", "aten.cholesky*", "aten.lu_*", "aten.matrix_exp*"),
    *named("inverse pinverse svd qr matrix_power triangular_solve"),
)
traits.waits_for_device(*named("linalg_vector_norm linalg_cross linalg_matmul linalg_vecdot"), when=False)
traits.follows_precision["matmul"]("*matrix_power*")
traits.sized_by_data(aten.linalg_lstsq)


@type_rule(aten.linalg_lstsq)
def _(left: Value, right: Value, cutoff: Argument, driver: str | None) -> Any:
    """Only the residuals have a size that depends on the data."""
    *batch, rows, columns = left.shape
    is_vector = right.shape == left.shape[:-1]
    if not (is_vector or right.shape[:-1] == left.shape[:-1]) or left.dtype.is_complex:
        return NotImplemented
    has_residuals = driver not in (None, "gelsy") and less(columns, rows)
    residuals = [fresh_size() for _ in left.shape[1:]] if has_residuals else [0]
    rank = (0,) if driver == "gels" or left.device.type != "cpu" else batch
    singular = (*batch, minimum(rows, columns)) if driver in ("gelsd", "gelss") else (0,)
    # The solution is the top of a buffer of columns, which is as tall as the larger side.
    sides = () if is_vector else right.shape[-1:]
    strides = dense_strides((*batch, *sides, maximum(rows, columns)))
    solution = layouts.viewed(left, (*batch, columns, *sides), (*strides[: len(batch)], 1, *strides[len(batch) : -1]))
    return solution, fresh(left, residuals), fresh(left, rank, torch.int64), fresh(left, singular)


# Einstein sums.


def _subscripts(equation: str, operands: tuple[Value, ...]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with an ellipsis spelled out."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    inputs, widest = [], 0
    for letters, x in zip(given.split(","), operands, strict=True):
        width = x.ndim - len(letters) + 3 if "..." in letters else 0
        widest = max(widest, width)
        inputs.append(letters.replace("...", spare[len(spare) - width :]))
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))
    return inputs, result.replace("...", spare[len(spare) - widest :])


@type_rule(aten.einsum)
def _(equation: str, operands: tuple[Value, ...], path: Any) -> Any:
    if len({x.dtype for x in operands}) > 1 or not operands[0].dtype.is_floating_point:
        return NotImplemented
    inputs, result = _subscripts(equation, operands)
    sizes: dict[str, Shape] = {}
    for letters, x in zip(inputs, operands, strict=True):
        for letter, size in zip(letters, x.shape, strict=True):
            sizes[letter] = layouts.broadcast_shapes(sizes.get(letter, (1,)), (size,))
    return fresh(operands[0], [sizes[letter][0] for letter in result])


def einsum_as_product(equation: str, operands: tuple[Value, ...], path: Any) -> Any:
    """Emits an einsum of two operands as a matrix product, unless it takes a diagonal or sums within one operand."""
    inputs, result = _subscripts(equation, operands)
    if len(operands) != 2 or operands[0].dtype != operands[1].dtype or any(len(set(s)) < len(s) for s in inputs):
        return NotImplemented
    # An axis of one element is broadcast, so it counts as absent.
    left, right = (
        {letter: size for letter, size in zip(letters, x.shape, strict=True) if size != 1}
        for letters, x in zip(inputs, operands, strict=True)
    )
    sizes, shared = left | right, [letter for letter in left if letter in right]
    if not all(known_equal(left[letter], right[letter]) for letter in shared) or sizes.keys() - {*shared, *result}:
        return NotImplemented
    batch = [letter for letter in result if letter in shared]
    rows, columns = ([letter for letter in result if letter in own and letter not in shared] for own in (left, right))
    summed = [letter for letter in shared if letter not in result]
    if not summed:
        return NotImplemented
    if rows and columns and result.index(columns[0]) < result.index(rows[0]):  # as eager lays out the result
        return einsum_as_product(f"{inputs[1]},{inputs[0]}->{result}", operands[::-1], path)
    leading = [[letter] for letter in batch] if len(batch) <= 2 else [batch]  # two axes needn't be evenly spaced

    def matrices(x: Value, own: dict[str, Dim], *groups: list[str]) -> Value:
        order = [list(own).index(letter) for group in groups for letter in group]
        x = permute(reshape(x, list(own.values())), order)
        return reshape(x, [layouts.product(sizes[letter] for letter in group) for group in groups])

    first = matrices(operands[0], left, *leading, rows, summed)
    product = aten.matmul.default(first, matrices(operands[1], right, *leading, summed, columns))
    made = [*batch, *rows, *columns]
    product = reshape(product, [sizes[letter] for letter in made])
    product = permute(product, [made.index(letter) for letter in result if letter in made])
    return reshape(product, [sizes.get(letter, 1) for letter in result])


@gradient(aten.einsum)
def _(grad: Value, out: Value, equation: str, operands: tuple[Value, ...], path: Any) -> Any:
    inputs, result = _subscripts(equation, operands)
    grads: list[Value | None] = []
    for at, (letters, x) in enumerate(zip(inputs, operands, strict=True)):
        others, spelled = (*operands[:at], grad, *operands[at + 1 :]), [*inputs[:at], result, *inputs[at + 1 :]]
        if not needs_gradient(x):
            grads.append(None)
        elif len(set(letters)) < len(letters) or not set(letters) <= set("".join(spelled)) or x.dtype != grad.dtype:
            return NotImplemented
        else:
            part = aten.einsum.default(f"{','.join(spelled)}->{letters}", others)
            grads.append(
                aten.expand(part, layouts.broadcast_shapes(part.shape, x.shape)) if part.shape != x.shape else part
            )
    return None, tuple(grads)
