"""Ops that read or write elements at computed places."""

from typing import Any

import torch

from sferic.ir import traits
from sferic.ir.builder import fresh_size
from sferic.ir.definitions import error_rule, gradient, index_rule, type_rule
from sferic.ir.errors import require
from sferic.ir.facts import at_least, equal, known_at_least
from sferic.ir.operators import aten, prims
from sferic.ir.ops import layouts
from sferic.ir.ops.defining import in_primitives, named
from sferic.ir.ops.layouts import Shape, axis_of, fresh, replaced
from sferic.ir.ops.terms import Term, cast, filled, narrow, needs_gradient, permute, reshape, sum_to, where
from sferic.ir.raising import on_indices, on_sizes
from sferic.ir.sizes import Dim
from sferic.ir.types import TensorType
from sferic.ir.values import Argument, Value

Indices = tuple[Value | None, ...]
_MASKS = (torch.bool, torch.uint8)

error_rule(*named("index_add index_copy index_fill index_put index_reduce scatter scatter_add scatter_reduce"))(
    on_indices
)
error_rule(*named("nonzero argwhere slice_scatter select_scatter diagonal_scatter bucketize isin"))(on_sizes)


def _take(x: Value, axis: int, index: Value) -> Value:
    """Replace one axis of `x` by all the axes of `index`."""
    listed = index.shape or (1,)
    source = reshape(x, replaced(x.shape, axis, *layouts.padded(x.shape[axis : axis + 1], len(listed))))
    spread = reshape(cast(index, torch.int64), replaced((1,) * x.ndim, axis, *listed))
    return reshape(prims.take(source, axis + len(listed) - 1, spread), replaced(x.shape, axis, *index.shape))


# Along one axis.

traits.has_sparse_gradient(aten.embedding.default, aten.gather.default, when=lambda *args: args[-1])
traits.has_sparse_gradient(aten.embedding_bag.default, aten.embedding_bag.padding_idx, when=lambda *args: args[5])
traits.waits_for_device("aten.embedding_renorm*", "aten.embedding_bag*", "aten._embedding_bag*")

traits.blind_to_sizes(aten.embedding)

index_rule(aten.embedding)(lambda weight, index, *_: (index, weight.shape[0], None))
type_rule(aten.embedding)(lambda weight, index, *_: fresh(weight, (*index.shape, *weight.shape[1:])))


@in_primitives(aten.embedding)
def _(weight: Value, index: Value, padding: Dim, by_frequency: bool, sparse: bool) -> Any:
    return NotImplemented if sparse and weight.requires_grad else _take(weight, 0, index)


@gradient(aten.embedding)
def _(grad: Value, out: Value, weight: Value, index: Value, padding: Dim, by_frequency: bool, sparse: bool) -> Any:
    if sparse:
        return NotImplemented
    return aten.embedding_dense_backward.default(grad, index, weight.shape[0], padding, by_frequency)


index_rule(aten.embedding_dense_backward)(lambda grad, index, rows, *_: (index, rows, None))
type_rule(aten.embedding_dense_backward)(lambda grad, index, rows, *_: fresh(grad, (rows, grad.shape[-1])))


@type_rule(aten.index_select.default)
def _(x: Value, dim: int, index: Value) -> TensorType:
    return fresh(x, replaced(x.shape, axis_of(dim, x.ndim), index.tensor.numel) if x.ndim else ())


@in_primitives(aten.index_select.default)
def _(x: Value, dim: int, index: Value) -> Any:
    if not (x.ndim and known_at_least(x.tensor.numel, 1)):  # eager checks the indices even if the result is empty
        return NotImplemented
    return _take(x, axis_of(dim, x.ndim), reshape(index, (index.tensor.numel,)))


gradient(aten.index_select.default)(lambda grad, out, x, dim, index: aten.index_add(filled(x, 0), dim, index, grad))


@type_rule(aten.gather.default)
def _(x: Value, dim: int, index: Value, sparse: bool) -> TensorType:
    if index.ndim == x.ndim:
        others = [axis for axis in range(x.ndim) if axis != axis_of(dim, x.ndim)]
        require(all(at_least(x.shape[axis], index.shape[axis]) for axis in others), "the index is too large")
    return fresh(x, index.shape)


@in_primitives(aten.gather.default)
def _(x: Value, dim: int, index: Value, sparse: bool) -> Any:
    if not x.ndim or index.ndim != x.ndim or (sparse and x.requires_grad):
        return NotImplemented
    axis = axis_of(dim, x.ndim)
    for other in range(x.ndim):
        x = x if other == axis else narrow(x, other, 0, index.shape[other])
    return prims.take(x, axis, cast(index, torch.int64))


@type_rule(aten.take_along_dim)
def _(x: Value, index: Value, dim: int | None) -> TensorType:
    if dim is None:
        return fresh(x, (index.tensor.numel,))
    return fresh(x, layouts.broadcast_shapes(replaced(x.shape, axis_of(dim, x.ndim), 1), index.shape) if x.ndim else ())


type_rule(aten.take)(lambda x, index: fresh(x, index.shape))

# By several index tensors and masks.


def _indexed_axes(indices: Indices) -> list[int]:
    axes: list[int] = []
    axis = 0
    for index in indices:
        width = index.ndim if index is not None and index.dtype in _MASKS else 1
        axes += [] if index is None else range(axis, axis + width)
        axis += width
    return axes


def _has_mask(indices: Indices) -> bool:
    return any(index is not None and index.dtype in _MASKS for index in indices)


# Only a mask has to be counted first.
traits.sized_by_data(aten.index.Tensor, when=lambda x, indices: _has_mask(indices))
traits.waits_for_device(
    *named("index index_put index_put_ _index_put_impl _index_put_impl_"),
    when=lambda x, indices, *_: _has_mask(indices),
)


def _gathered(x: Value, axes: list[int]) -> tuple[list[int], list[int]]:
    """The other axes of `x` that come before and after those of the index. Scattered axes move to the front."""
    others = [axis for axis in range(x.ndim) if axis not in axes]
    before = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    return others[:before], others[before:]


@type_rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def index_type(x: Value, indices: Indices) -> Any:
    axes = _indexed_axes(indices)
    if not axes:
        return NotImplemented
    shape = layouts.broadcast_shapes((), *[i.shape for i in indices if i is not None and i.dtype not in _MASKS])
    if _has_mask(indices):
        shape = (*shape[:-1], fresh_size())
    before, after = _gathered(x, axes)
    return fresh(x, [*(x.shape[axis] for axis in before), *shape, *(x.shape[axis] for axis in after)])


def _from_the_front(index: Value, size: Dim) -> Term:
    places = Term(index, torch.int64)
    return where(places < 0, places + size, places)


@in_primitives(aten.index.Tensor, aten._unsafe_index.Tensor)
def _(x: Value, indices: Indices) -> Any:
    given, axes = [index for index in indices if index is not None], _indexed_axes(indices)
    if not given or _has_mask(indices) or any(index.device != x.device for index in given):
        return NotImplemented
    sizes = [x.shape[axis] for axis in axes]
    flat, *places = map(_from_the_front, given, sizes)
    # One index out of range must not alias another element, so it makes the flat index negative.
    for at, place in enumerate(places, 1):
        is_valid = (flat >= 0) & (flat < layouts.product(sizes[:at])) & (place >= 0) & (place < sizes[at])
        flat = where(is_valid, flat * sizes[at] + place, -1)
    before, after = _gathered(x, axes)
    merged = [*(x.shape[axis] for axis in before), layouts.product(sizes), *(x.shape[axis] for axis in after)]
    return _take(reshape(permute(x, [*before, *axes, *after]), merged), len(before), flat.value)


gradient(aten.index.Tensor, aten._unsafe_index.Tensor)(
    lambda grad, out, x, indices: aten.index_put.default(filled(x, 0), indices, grad, True)
)

# Writes to a copy. They stay whole, so that they can be done in place later.

traits.scatters(*named("index_add index_copy index_fill index_put index_reduce masked_scatter put"))
traits.scatters(aten.scatter, aten.scatter_add, aten.scatter_reduce)
traits.waits_for_device("aten.index_fill.int_Tensor*", aten.masked_scatter_backward)
type_rule(*named("index_fill put slice_scatter select_scatter diagonal_scatter"))(lambda x, *_: layouts.like(x))


@type_rule(aten.index_put.default, aten._unsafe_index_put)
def _(x: Value, indices: Indices, values: Value, accumulate: bool) -> TensorType:
    if not _has_mask(indices) and _indexed_axes(indices):
        layouts.require_broadcast(values.shape, index_type(x, indices).shape)
    return layouts.like(x)


@type_rule(aten.index_add.default, aten.index_copy.default, aten.index_reduce)
def _(x: Value, dim: int, index: Value, source: Value, *_: Argument) -> TensorType:
    if source.ndim == x.ndim > 0:
        for size, wanted in zip(source.shape, replaced(x.shape, axis_of(dim, x.ndim), index.tensor.numel), strict=True):
            layouts.agreed(size, wanted)
    return layouts.like(x)


@type_rule(aten.scatter, aten.scatter_add, aten.scatter_reduce)
def _(x: Value, dim: int, index: Value, source: Argument, *_: Argument) -> TensorType:
    if needs_gradient(source):
        _is_used_whole(source, index)  # the gradient will ask too, when only the graph's assumptions can answer
    return layouts.like(x)


def _is_used_whole(source: Value, index: Value) -> bool:
    return source.ndim == index.ndim and all(map(equal, source.shape, index.shape))


def _if_needed(x: Argument, make: Any) -> Any:
    return make() if needs_gradient(x) else None


@gradient(aten.index_put.default)
def _(grad: Value, out: Value, x: Value, indices: Indices, values: Value, accumulate: bool) -> Any:
    if values.device != x.device:
        return NotImplemented
    by_self = _if_needed(x, lambda: grad if accumulate else aten.index_put.default(grad, indices, filled(grad, 0, ())))
    if _has_mask(indices) and needs_gradient(values):  # the number of picked elements would be a new symbol
        return NotImplemented
    return by_self, None, _if_needed(values, lambda: sum_to(aten.index.Tensor(grad, indices), values))


def _rows_of(grad: Value, dim: int, index: Value, source: Value) -> Value:
    return reshape(aten.index_select(grad, dim, index), source.shape)


@gradient(aten.index_add.default)
def _(grad: Value, out: Value, x: Value, dim: int, index: Value, source: Value, alpha: Argument) -> Any:
    rows = _if_needed(source, lambda: _rows_of(grad, dim, index, source))
    return grad, None, None, rows if rows is None or alpha == 1 else rows * alpha


@gradient(aten.index_copy.default)
def _(grad: Value, out: Value, x: Value, dim: int, index: Value, source: Value) -> Any:
    by_self = _if_needed(x, lambda: aten.index_fill.int_Scalar(grad, dim, index, 0))
    return by_self, None, None, _if_needed(source, lambda: _rows_of(grad, dim, index, source))


def _scatter_gradient(overwrites: bool) -> Any:
    def rule(grad: Value, out: Value, x: Value, dim: int, index: Value, source: Argument) -> Any:
        if needs_gradient(source) and not _is_used_whole(source, index):
            return NotImplemented
        by_self = _if_needed(x, lambda: aten.scatter.value(grad, dim, index, 0) if overwrites else grad)
        return by_self, None, None, _if_needed(source, lambda: aten.gather(grad, dim, index))

    return rule


gradient(aten.scatter.src, aten.scatter.value)(_scatter_gradient(overwrites=True))
gradient(aten.scatter_add.default)(_scatter_gradient(overwrites=False))


def _part_gradient(scatter: Any, view: Any) -> None:
    @gradient(scatter)
    def _(grad: Value, out: Value, x: Value, source: Value, *place: Argument) -> Any:
        return _if_needed(x, lambda: scatter(grad, filled(source, 0), *place)), view(grad, *place)


_part_gradient(aten.slice_scatter.default, aten.slice.Tensor)
_part_gradient(aten.select_scatter.default, aten.select.int)

type_rule(aten.masked_scatter)(lambda x, mask, source: fresh(x, layouts.broadcast_shapes(x.shape, mask.shape)))
type_rule(aten.masked_scatter_backward)(lambda grad, mask, shape: fresh(grad, shape))


@gradient(aten.masked_scatter)
def _(grad: Value, out: Value, x: Value, mask: Value, source: Value) -> Any:
    by_source = _if_needed(source, lambda: aten.masked_scatter_backward.default(grad, mask, source.shape))
    return _if_needed(x, lambda: prims.where(mask, 0.0, grad)), None, by_source


# Searches. Where the data decides a size, it is a new symbol.

traits.sized_by_data(*named("where.default nonzero nonzero_numpy argwhere masked_select bincount"))
traits.sized_by_data(*named("_unique _unique2 unique_dim unique_consecutive unique_dim_consecutive"))
traits.sized_by_data(aten.one_hot, when=lambda x, classes, *_: classes == -1)
traits.sized_by_data(aten.repeat_interleave.Tensor, aten.repeat_interleave.self_Tensor, when=lambda *a: a[-1] is None)
traits.waits_for_device(aten.isin, aten.histc)
traits.waits_for_device(aten.searchsorted, when=lambda *args: args[5] is not None)  # it checks a sorter's range


@type_rule(aten.nonzero, aten.argwhere)
def _(x: Value) -> TensorType:
    count = fresh_size()
    return TensorType(torch.int64, (count, x.ndim), (1, count), x.device)  # each axis's indices lie together


@type_rule(aten.where.default, aten.nonzero_numpy)
def _(x: Value) -> tuple[TensorType, ...]:
    return (TensorType(torch.int64, (fresh_size(),), (1,), x.device),) * max(x.ndim, 1)


type_rule(aten.masked_select)(lambda x, mask: fresh(x, (fresh_size(),)))


@gradient(aten.masked_select)
def _(grad: Value, out: Value, x: Value, mask: Value) -> Any:
    return aten.masked_scatter(filled(x, 0, layouts.broadcast_shapes(x.shape, mask.shape)), mask, grad)


@type_rule(aten.bincount)
def _(x: Value, weights: Value | None, least: Dim) -> TensorType:
    dtype = torch.int64 if weights is None else torch.float32 if weights.dtype is torch.float32 else torch.float64
    return fresh(x, (fresh_size(),), dtype)


@type_rule(aten._unique2)
def _(x: Value, is_sorted: bool, inverse: bool, counts: bool) -> tuple[TensorType, ...]:
    found = (fresh_size(),)
    extras = (x.shape if inverse or counts else (0,), found if counts else (0,))
    return fresh(x, found), *[fresh(x, shape, torch.int64) for shape in extras]


@type_rule(aten.repeat_interleave.Tensor)
def _(repeats: Value, total: Dim | None) -> TensorType:
    return fresh(repeats, (fresh_size() if total is None else total,))


@type_rule(aten.repeat_interleave.self_Tensor)
def _(x: Value, repeats: Value, dim: int | None, total: Dim | None) -> TensorType:
    size = fresh_size() if total is None else total
    return fresh(x, (size,) if dim is None else replaced(x.shape, axis_of(dim, x.ndim), size))


@type_rule(aten.one_hot)
def _(x: Value, classes: Dim) -> TensorType:
    return fresh(x, (*x.shape, fresh_size() if classes == -1 else classes))


def _places(like: Value, shape: Shape, as_int32: bool) -> TensorType:
    return fresh(like, shape, torch.int32 if as_int32 else torch.int64)


type_rule(aten.searchsorted.Tensor)(lambda table, x, as_int32, *_: _places(x, x.shape, as_int32))
type_rule(aten.bucketize.Tensor)(lambda x, table, as_int32, *_: _places(x, x.shape, as_int32))
type_rule(aten.isin.Tensor_Tensor, aten.isin.Tensor_Scalar)(lambda x, *_: fresh(x, x.shape, torch.bool))
type_rule(aten.histc)(lambda x, bins, *_: fresh(x, (bins,)))
