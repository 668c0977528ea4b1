"""Ops that see the same memory in another shape."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sferic.ir import traits
from sferic.ir.definitions import R, error_rule, gradient, type_rule, view_rule
from sferic.ir.errors import require
from sferic.ir.facts import at_least, equal, less
from sferic.ir.operators import aten, prims
from sferic.ir.ops import layouts
from sferic.ir.ops.defining import named, rearrangement
from sferic.ir.ops.layouts import Shape, axis_of, replaced
from sferic.ir.ops.promotion import real_part
from sferic.ir.ops.terms import broadcast, filled, narrow, permute, reshape, transposed, unsqueezed
from sferic.ir.raising import on_sizes
from sferic.ir.sizes import Dim, Size
from sferic.ir.types import TensorType, dense_strides
from sferic.ir.values import Value

_ENDLESS = 2**62  # an open-ended slice arrives with the largest int64 as its end

rearrangement(*named("alias detach lift_fresh positive"))(lambda x: x)
gradient(aten.detach)(lambda *_: None)
traits.keeps_elements(aten.alias, aten.detach)
traits.detaches(aten.detach.default)
traits.stops_gradient("*.detach*.*")
traits.changes_metadata(aten.set_, aten.set_data)

# New shapes.

traits.reshapes(*named("reshape view flatten unflatten squeeze unsqueeze"))
traits.broadcasts(*named("expand expand_as broadcast_to"))
traits.needs_viewable(*named("view.default _unsafe_view.default view_as.default"))
traits.may_return_argument(aten._unsafe_view)
traits.cheap(*named("reshape flatten _unsafe_view"))


def _reshaping(*ops: Any) -> Callable[[R], R]:
    """Define ops by the shape that they give. At some sizes such an op is a view, and at others it copies or raises."""

    def register(shape_of: R) -> R:
        rearrangement(*ops)(lambda x, *args: reshape(x, shape_of(x, *args)))
        view_rule(*ops)(lambda x, *args: layouts.has_view(x, shape_of(x, *args)))
        return shape_of

    return register


def _resolved(shape: Shape, numel: Dim) -> Shape:
    if -1 in shape:
        axis = shape.index(-1)
        known = layouts.product(replaced(shape, axis))
        require(less(0, known), "the size to be inferred could be anything")
        shape = replaced(shape, axis, numel // known)
    require(all(at_least(size, 0) for size in shape), "a size can't be negative")
    require(equal(layouts.product(shape), numel), f"{numel} elements don't fill the shape {list(shape)}")
    return shape


_reshaping(*named("view.default reshape _unsafe_view"))(lambda x, shape: _resolved(shape, x.tensor.numel))
_reshaping(*named("view_as reshape_as"))(lambda x, other: _resolved(other.shape, x.tensor.numel))
rearrangement(aten.unsqueeze)(lambda x, dim: unsqueezed(x, axis_of(dim, x.ndim + 1)))


@_reshaping(aten.flatten.using_ints)
def _(x: Value, start: int, end: int) -> Shape:
    first, last = axis_of(start, x.ndim), axis_of(end, x.ndim) + 1
    return (*x.shape[:first], layouts.product(x.shape[first:last]), *x.shape[last:])


rearrangement(aten.ravel)(lambda x: reshape(x, (x.tensor.numel,)))
view_rule(aten.ravel)(lambda x: layouts.lies_as(x.shape, x.strides, dense_strides(x.shape)))


@_reshaping(aten.unflatten.int)
def _(x: Value, dim: int, sizes: Shape) -> Shape:
    axis = axis_of(dim, x.ndim)
    return replaced(x.shape, axis, *_resolved(sizes, x.shape[axis]))


@rearrangement(*named("squeeze.default squeeze.dim squeeze.dims"))
def _(x: Value, dims: int | Sequence[int] | None = None) -> Value:
    listed = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    axes = {axis_of(dim, x.ndim) for dim in listed}
    return reshape(x, [size for axis, size in enumerate(x.shape) if not (axis in axes and equal(size, 1))])


@rearrangement(*named("expand broadcast_to"))
def expand(x: Value, shape: Shape, implicit: bool = False) -> Value:
    require(len(shape) >= x.ndim, "an expansion can't drop axes")
    old = layouts.padded(x.shape, len(shape))
    new = tuple(size if wanted == -1 else wanted for size, wanted in zip(old, shape, strict=True))
    require(all(at_least(size, 0) for size in new), "a size can't be negative")
    layouts.require_broadcast(old, new)
    return broadcast(x, new)


rearrangement(aten.expand_as)(lambda x, other: expand(x, other.shape))


@rearrangement(aten.broadcast_tensors)
def _(tensors: tuple[Value, ...]) -> Any:
    shape = layouts.broadcast_shapes(*[x.shape for x in tensors])
    return [broadcast(x, shape) for x in tensors]


@rearrangement(aten.meshgrid)
def _(vectors: tuple[Value, ...], indexing: str = "ij") -> list[Value]:
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    shape = [vectors[axis].tensor.numel for axis in axes]
    return [
        broadcast(reshape(x, layouts.along(axis, shape[axis], len(axes))), shape)
        for axis, x in zip(axes, vectors, strict=True)
    ]


# New orders.

traits.permutes(*named("permute transpose t"))
rearrangement(aten.permute)(lambda x, dims: permute(x, [axis_of(dim, x.ndim) for dim in dims]))
rearrangement(*named("t numpy_T"))(lambda x: permute(x, range(x.ndim)[::-1]))
rearrangement(aten.mT)(lambda x: transposed(x) if x.ndim else x)


@rearrangement(*named("transpose.int swapaxes swapdims"))
def _(x: Value, first: int, second: int) -> Value:
    first, second = axis_of(first, x.ndim), axis_of(second, x.ndim)
    return x if first == second else transposed(x, first, second)


@rearrangement(*named("movedim moveaxis"))
def _(x: Value, source: Any, destination: Any) -> Value:
    pairs = [(destination, source)] if isinstance(source, int) else zip(destination, source, strict=True)
    placed = {axis_of(to, x.ndim): axis_of(origin, x.ndim) for to, origin in pairs}
    rest = (axis for axis in range(x.ndim) if axis not in placed.values())
    return permute(x, [placed[axis] if axis in placed else next(rest) for axis in range(x.ndim)])


# Parts.

traits.slices(aten.slice, aten.narrow)
traits.sized_by_data(aten.narrow.Tensor, aten.tensor_split.tensor_indices_or_sections)
traits.waits_for_device(aten.narrow.Tensor)


def clamped(index: Dim, size: Dim) -> Dim:
    if isinstance(index, int) and abs(index) >= _ENDLESS:
        return size if index > 0 else 0
    if less(index, 0):
        return index + size if at_least(index + size, 0) else 0
    return index if at_least(size, index) else size


@rearrangement(aten.slice.Tensor)
def slice_(x: Value, dim: int, start: Dim | None, end: Dim | None, step: Dim = 1) -> Value:
    require(x.ndim > 0 and less(0, step), "a slice needs an axis and a positive step")
    axis = axis_of(dim, x.ndim)
    size = x.shape[axis]
    first = 0 if start is None else clamped(start, size)
    last = size if end is None else clamped(end, size)
    return narrow(x, axis, first, layouts.ceil_div(last - first, step) if at_least(last, first) else 0, step)


@rearrangement(aten.narrow.default)
def narrow_(x: Value, dim: int, start: Dim, length: Dim) -> Value:
    axis = axis_of(dim, x.ndim)
    size = x.shape[axis]
    first = start + size if less(start, 0) else start
    require(at_least(first, 0) and at_least(length, 0) and at_least(size, first + length), "the part is out of range")
    return narrow(x, axis, first, length)


@rearrangement(aten.select.int)
def select(x: Value, dim: int, index: Dim) -> Value:
    return reshape(narrow_(x, dim, index, 1), replaced(x.shape, axis_of(dim, x.ndim)))


@rearrangement(*named("split_with_sizes split.sizes unsafe_split_with_sizes"))
def split_with_sizes(x: Value, sizes: Sequence[Dim], dim: int) -> list[Value]:
    axis = axis_of(dim, x.ndim)
    *starts, total = itertools.accumulate(sizes, initial=0)
    require(all(at_least(size, 0) for size in sizes) and equal(total, x.shape[axis]), "the parts must fill the axis")
    return [narrow(x, axis, start, size) for start, size in zip(starts, sizes, strict=True)]


@rearrangement(*named("split.Tensor unsafe_split.Tensor"))
def split(x: Value, length: Dim, dim: int) -> Any:
    rest, sizes = x.shape[axis_of(dim, x.ndim)], []
    require(less(0, length) or (equal(length, 0) and equal(rest, 0)), "the parts must have a positive size")
    while less(length, rest):
        sizes.append(length)
        rest = rest - length
    return split_with_sizes(x, [*sizes, rest], dim)


@rearrangement(*named("chunk unsafe_chunk"))
def _(x: Value, chunks: int, dim: int) -> Any:
    size = x.shape[axis_of(dim, x.ndim)]
    return split_with_sizes(x, [0] * chunks, dim) if equal(size, 0) else split(x, layouts.ceil_div(size, chunks), dim)


@rearrangement(aten.tensor_split.sections)
def _(x: Value, sections: Dim, dim: int) -> Any:
    if isinstance(sections, Size):
        return NotImplemented
    size = x.shape[axis_of(dim, x.ndim)]
    short = size // sections
    return split_with_sizes(x, [short + less(part, size - short * sections) for part in range(sections)], dim)


@rearrangement(aten.tensor_split.indices)
def _(x: Value, indices: Shape, dim: int) -> list[Value]:
    return [slice_(x, dim, start, end) for start, end in itertools.pairwise((None, *indices, None))]


@rearrangement(aten.unbind.int)
def _(x: Value, dim: int) -> Any:
    size = x.shape[axis_of(dim, x.ndim)]
    return NotImplemented if isinstance(size, Size) else [select(x, dim, index) for index in range(size)]


traits.splits_versions(*named("unsafe_chunk unsafe_split unsafe_split_with_sizes"))


@gradient(*named("split split_with_sizes chunk unsafe_chunk unsafe_split unbind.int tensor_split.sections"))
def _(grads: tuple[Value | None, ...], parts: tuple[Value, ...], x: Value, *args: Any) -> Any:
    if isinstance(parts, Value):
        grads, parts = (grads,), (parts,)
    axis = axis_of(args[-1], x.ndim)
    pieces = [filled(part, 0) if grad is None else grad for grad, part in zip(grads, parts, strict=True)]
    return prims.cat([piece if piece.ndim == x.ndim else unsqueezed(piece, axis) for piece in pieces], axis)


# Views that no primitive expresses.

error_rule(*named("diagonal unfold as_strided view.dtype mH real imag view_as_real view_as_complex"))(on_sizes)
traits.reads_layout(aten.view.dtype, aten.view_as_complex.default)
traits.reads_address(aten.as_strided)


@type_rule(aten.diagonal.default)
def _(x: Value, offset: int, dim1: int, dim2: int) -> TensorType:
    first, second = axis_of(dim1, x.ndim), axis_of(dim2, x.ndim)
    rows, columns = x.shape[first] + min(offset, 0), x.shape[second] - max(offset, 0)
    length = rows if at_least(columns, rows) else columns
    others = [axis for axis in range(x.ndim) if axis not in (first, second)]
    shape = [*(x.shape[axis] for axis in others), length if at_least(length, 0) else 0]
    return layouts.viewed(x, shape, [*(x.strides[axis] for axis in others), x.strides[first] + x.strides[second]])


@type_rule(aten.unfold)
def _(x: Value, dim: int, size: int, step: int) -> Any:
    if not x.ndim:
        return NotImplemented
    axis = axis_of(dim, x.ndim)
    require(at_least(x.shape[axis], size), "the window is longer than the axis")
    shape = replaced(x.shape, axis, (x.shape[axis] - size) // step + 1)
    return layouts.viewed(x, (*shape, size), (*replaced(x.strides, axis, x.strides[axis] * step), x.strides[axis]))


type_rule(aten.as_strided)(lambda x, shape, strides, offset: layouts.viewed(x, shape, strides))


@type_rule(aten.view.dtype)
def _(x: Value, dtype: torch.dtype) -> Any:
    return TensorType(dtype, x.shape, x.strides, x.device) if dtype.itemsize == x.dtype.itemsize else NotImplemented


@type_rule(aten.real, aten.imag)
def _(x: Value) -> TensorType:
    width = 2 if x.dtype.is_complex else 1
    return TensorType(real_part(x.dtype), x.shape, tuple(width * stride for stride in x.strides), x.device)


@type_rule(aten.view_as_real)
def _(x: Value) -> TensorType:
    return TensorType(x.dtype.to_real(), (*x.shape, 2), (*(2 * stride for stride in x.strides), 1), x.device)


@type_rule(aten.view_as_complex)
def _(x: Value) -> TensorType:
    return TensorType(x.dtype.to_complex(), x.shape[:-1], tuple(stride // 2 for stride in x.strides[:-1]), x.device)
