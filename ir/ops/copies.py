"""Ops that copy elements, to another dtype, device, layout or arrangement."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from sferic.ir import traits
from sferic.ir.definitions import alias_rule, axis_rule, decomposition, error_rule, gradient, type_rule, view_rule
from sferic.ir.errors import require
from sferic.ir.facts import at_least, less
from sferic.ir.operators import aten, prims
from sferic.ir.ops import layouts
from sferic.ir.ops.defining import composite, in_primitives, named
from sferic.ir.ops.layouts import Shape, agreed, along, axis_of, padded, replaced, require_broadcast
from sferic.ir.ops.primitives import cat_type
from sferic.ir.ops.promotion import ORDINARY, fits, result_type
from sferic.ir.ops.terms import Term, broadcast, cast, filled, narrow, operand, positions, reshape, unsqueezed, where
from sferic.ir.raising import never, on_sizes
from sferic.ir.sizes import Dim, Size
from sferic.ir.types import TensorType, dense_strides
from sferic.ir.values import Argument, Value

# Conversions. Each overload's arguments are read as (dtype, device, memory format, always copies, pin_memory).

_CONVERSIONS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "to.dtype": lambda dtype, _, copy, form: (dtype, None, form, copy, False),
    "to.device": lambda device, dtype, _, copy, form: (dtype, device, form, copy, False),
    "to.other": lambda other, _, copy, form: (other.dtype, other.device, form, copy, False),
    "to.dtype_layout": lambda dtype, layout, device, pin, _, copy, form: (dtype, device, form, copy, pin),
    "_to_copy": lambda dtype, layout, device, pin, _, form: (dtype, device, form, True, pin),
    "type_as": lambda other: (other.dtype, other.device, None, False, False),
    "clone": lambda form: (None, None, form, True, False),
    "lift_fresh_copy": lambda: (None, None, None, True, False),
}


def _define_conversion(op: Any, read: Callable[..., tuple[Any, ...]]) -> None:
    def converted(x: Value, *args: Argument) -> TensorType:
        """The very type of `x` if the op gives `x` back."""
        dtype, device, form, copies, _ = read(*args)
        dtype, device = dtype or x.dtype, layouts.placed(device or x.device)
        keeps_layout = form in (None, torch.preserve_format) or (
            (form == torch.contiguous_format) == (layouts.suggested_order(x) is None)
        )
        if (dtype, device) == (x.dtype, x.device) and keeps_layout and not copies:
            return x.tensor
        return TensorType(dtype, x.shape, layouts.formatted(x, form), device)

    type_rule(op)(converted)
    error_rule(op)(never)
    axis_rule(op)(lambda axis, *_: {0: axis})
    alias_rule(op)(lambda x, *args: 0 if converted(x, *args) is x.type else None)

    @view_rule(op)
    def _(x: Value, *args: Argument) -> bool:
        if read(*args)[2] not in (None, torch.preserve_format):
            layouts.ask_unit_sizes(x)
        return converted(x, *args) is x.type

    @in_primitives(op)
    def _(x: Value, *args: Argument) -> Any:
        kind = converted(x, *args)
        if kind.device != x.device or read(*args)[-1]:
            return NotImplemented
        return cast(x, kind.dtype) if kind.dtype is not x.dtype or kind is x.type else prims.copy(x, kind.strides)

    @gradient(op)
    def _(grad: Value, out: Value, x: Value, *_: Argument) -> Any:
        return grad if grad.device == x.device else aten.to.device(grad, x.device, x.dtype)


for _name, _read in _CONVERSIONS.items():
    _define_conversion(named(_name)[0], _read)

axis_rule(aten.contiguous, prims.cast)(lambda axis, *_: {0: axis})
traits.casts(aten.to, aten._to_copy, aten.type_as)
traits.blind_to_sizes(aten.to, aten.type_as)
traits.keeps_elements(aten.clone, aten.contiguous)
traits.cheap(aten.to, aten._to_copy, aten.type_as, aten.contiguous)
traits.may_return_argument(aten.type_as)
traits.pins_memory(aten.pin_memory, aten._pin_memory)


@type_rule(aten.contiguous)
def contiguous_type(x: Value, memory_format: torch.memory_format) -> TensorType:
    strides = layouts.formatted(x, memory_format)
    return x.tensor if x.tensor.has_strides(strides) else layouts.viewed(x, x.shape, strides)


@in_primitives(aten.contiguous)
def _(x: Value, memory_format: torch.memory_format) -> Any:
    kind = contiguous_type(x, memory_format)
    return x if kind is x.type else prims.copy(x, kind.strides)


gradient(aten.contiguous)(lambda grad, *_: grad)
view_rule(aten.contiguous)(lambda x, form: layouts.lies_as(x.shape, x.strides, layouts.formatted(x, form)))
error_rule(aten.contiguous, aten.copy.default)(never)


@type_rule(aten.copy.default)
def _(x: Value, source: Value, non_blocking: bool) -> TensorType:
    require_broadcast(source.shape, x.shape)
    return layouts.like(x)


@in_primitives(aten.copy.default)
def _(x: Value, source: Value, non_blocking: bool) -> Any:
    if source.device != x.device or source.ndim > x.ndim:
        return NotImplemented
    return broadcast(cast(source, x.dtype), x.shape)


# Joining.

_CAT = named("cat.default concat.default concatenate.default")
traits.cheap(aten.cat, aten.stack)


def _joined(parts: tuple[Value, ...]) -> tuple[Value, ...]:
    """Eager skips an empty vector, whatever the shape of the others."""
    return tuple(part for part in parts if part.shape != (0,)) or parts


@type_rule(*_CAT)
def _(parts: tuple[Value, ...], dim: int) -> TensorType:
    kept = _joined(parts)
    kind = cat_type(kept, axis_of(dim, kept[0].ndim), result_type(*parts))
    return kind if len(kept) == len(parts) else TensorType.dense(kind.dtype, kind.shape, kind.device)


@decomposition(*_CAT)
def cat(parts: tuple[Value, ...], dim: int) -> Any:
    kept, dtype = _joined(parts), result_type(*parts)
    axis = axis_of(dim, kept[0].ndim)
    # An empty part that needs a gradient must get one.
    kept = tuple(part for part in parts if 0 not in part.shape or part.requires_grad)
    if not kept or any(part.dtype not in ORDINARY or 0 in part.shape for part in kept):
        return NotImplemented
    return prims.cat([cast(part, dtype) for part in kept], axis) if len(kept) > 1 else cast(kept[0], dtype)


@composite(aten.stack)
def _(parts: tuple[Value, ...], dim: int) -> Any:
    axis, dtype = axis_of(dim, parts[0].ndim + 1), result_type(*parts)
    return prims.cat([unsqueezed(cast(part, dtype), axis) for part in parts], axis)


composite(aten.hstack)(lambda parts: _side_by_side(parts, 1, int(parts[0].ndim > 1)))
composite(aten.vstack, aten.row_stack)(lambda parts: _side_by_side(parts, 2, 0))


def _side_by_side(parts: tuple[Value, ...], ndim: int, axis: int) -> Any:
    return cat(tuple(reshape(part, padded(part.shape, ndim)) for part in parts), axis)


@composite(aten.roll)
def _(x: Value, shifts: Shape, dims: tuple[int, ...]) -> Any:
    rolled = x if dims else reshape(x, (x.tensor.numel,))
    for shift, dim in zip(shifts, dims or (0,), strict=True):
        axis = axis_of(dim, rolled.ndim)
        size = rolled.shape[axis]
        if not less(0, size):
            return NotImplemented
        wrapped = shift % size
        if wrapped != 0:
            rest = size - wrapped
            rolled = prims.cat([narrow(rolled, axis, rest, wrapped), narrow(rolled, axis, 0, rest)], axis)
    return reshape(rolled, x.shape)


# Padding.

_EDGE_PADS = [f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3)]


def _margins(x: Value, widths: Shape) -> list[tuple[int, Dim, Dim]]:
    return [(x.ndim - 1 - at // 2, widths[at], widths[at + 1]) for at in range(0, len(widths), 2)]


@type_rule(aten.pad, aten.constant_pad_nd, *named(" ".join(_EDGE_PADS)))
def _(x: Value, widths: Shape, *_: Argument) -> TensorType:
    shape = list(x.shape)
    for axis, before, after in _margins(x, widths):
        shape[axis] = shape[axis] + before + after
        require(at_least(shape[axis], 0), "the padding removes more than there is")
    return layouts.image(x, shape)


@in_primitives(aten.constant_pad_nd)
def constant_pad(x: Value, widths: Shape, value: Argument) -> Any:
    if not fits(value, x.dtype):
        return NotImplemented
    for axis, before, after in _margins(x, widths):
        start, cut = (0 if at_least(width, 0) else -width for width in (before, after))
        if not at_least(x.shape[axis], start + cut):
            return NotImplemented
        x = narrow(x, axis, start, x.shape[axis] - start - cut)
        left, right = (
            [] if width == 0 else [filled(x, value, replaced(x.shape, axis, width))]
            for width in (before + start, after + cut)
        )
        x = prims.cat([*left, x, *right], axis) if left or right else x
    return x


@in_primitives(aten.pad)
def _(x: Value, widths: Shape, mode: str, value: Argument) -> Any:
    return constant_pad(x, widths, 0 if value is None else value) if mode == "constant" else NotImplemented


@gradient(aten.pad)
def _(grad: Value, out: Value, x: Value, widths: Shape, mode: str, value: Argument) -> Any:
    kind = {"reflect": "reflection", "replicate": "replication"}.get(mode)
    return getattr(aten, f"{kind}_pad{len(widths) // 2}d_backward").default(grad, x, widths) if kind else NotImplemented


error_rule(aten.pad, *named(" ".join(_EDGE_PADS)))(on_sizes)
type_rule(*(getattr(aten, f"{name}_backward") for name in _EDGE_PADS))(lambda grad, x, _: layouts.image(x, x.shape))


# Repeating.


def repeated(x: Value, counts: Sequence[Dim], each: bool) -> Value:
    """Repeat `each` element, or else the whole, along every axis."""
    narrow_shape: list[Dim] = []
    wide_shape: list[Dim] = []
    for size, times in zip(padded(x.shape, len(counts)), counts, strict=True):
        require(at_least(times, 0), "a number of repeats can't be negative")
        narrow_shape += [size] if times == 1 else [size, 1] if each else [1, size]
        wide_shape += [size] if times == 1 else [size, times] if each else [times, size]
    shape = [size * times for size, times in zip(padded(x.shape, len(counts)), counts, strict=True)]
    wide = broadcast(reshape(x, narrow_shape), wide_shape)
    return reshape(prims.copy(wide, dense_strides(wide.shape)), shape)


composite(aten.repeat, aten.tile)(lambda x, counts: repeated(x, padded(counts, x.ndim), each=False))
traits.cheap(aten.repeat)


@composite(aten.repeat_interleave.self_int)
def _(x: Value, times: Dim, dim: int | None, output_size: Dim | None) -> Value:
    if dim is None or not x.ndim:
        x, dim = reshape(x, (x.tensor.numel,)), 0
    if output_size is not None:
        agreed(output_size, x.shape[axis_of(dim, x.ndim)] * times)
    return repeated(x, along(axis_of(dim, x.ndim), times, x.ndim), each=True)


# Mirroring and masking.

type_rule(aten.flip)(lambda x, dims: layouts.like(x))
gradient(aten.flip)(lambda grad, out, x, dims: aten.flip(grad, dims))


@in_primitives(aten.flip)
def _(x: Value, dims: tuple[int, ...]) -> Any:
    for axis in (axis_of(dim, x.ndim) for dim in dims if x.ndim):
        x = prims.take(x, axis, prims.sub(x.shape[axis] - 1, positions(x, axis).value))
    return x


def _triangle(keeps: Callable[[Term, Term], Term]) -> Callable[[Value, Dim], Any]:
    def rule(x: Value, diagonal: Dim) -> Any:
        if not isinstance(diagonal, Size) and abs(diagonal) > 2**62:
            return NotImplemented
        rows, columns = positions(x, x.ndim - 2), positions(x, x.ndim - 1)
        kept = keeps(columns, rows if diagonal == 0 else rows + diagonal)
        return where(kept, x, operand(0, x.dtype, x.device)).value

    return rule


type_rule(aten.tril, aten.triu)(lambda x, diagonal: layouts.fresh(x, x.shape))
in_primitives(aten.tril)(_triangle(lambda columns, limit: columns <= limit))
in_primitives(aten.triu)(_triangle(lambda columns, limit: columns >= limit))
traits.cheap(aten.tril, aten.triu)


@composite(aten.diff)
def _(x: Value, times: int, dim: int, before: Value | None, after: Value | None) -> Any:
    axis = axis_of(dim, x.ndim)
    if times:
        x = aten.cat([part for part in (before, x, after) if part is not None], axis) if before or after else x
    if not at_least(x.shape[axis], times):
        return NotImplemented
    for _ in range(times):
        earlier, later = (narrow(x, axis, start, x.shape[axis] - 1) for start in (0, 1))
        x = later ^ earlier if x.dtype is torch.bool else later - earlier
    return x


@type_rule(aten.diag_embed)
def _(x: Value, offset: int, first: int, second: int) -> TensorType:
    sides, rest = {axis_of(dim, x.ndim + 1) for dim in (first, second)}, iter(x.shape)
    return layouts.fresh(x, [x.shape[-1] + abs(offset) if axis in sides else next(rest) for axis in range(x.ndim + 1)])
