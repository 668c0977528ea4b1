"""Ops that slide a window over an image: convolution, pooling and resampling."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sferic.ir import traits
from sferic.ir.definitions import error_rule, gradient, implementation, training_form, type_rule
from sferic.ir.errors import Undecided, require
from sferic.ir.facts import at_least, known_at_least
from sferic.ir.operators import Op, aten
from sferic.ir.ops import layouts
from sferic.ir.ops.copies import repeated
from sferic.ir.ops.defining import in_primitives, named
from sferic.ir.ops.layouts import Shape, agreed, ceil_div, padded
from sferic.ir.ops.terms import needs_gradient, reshape, term, unsqueezed
from sferic.ir.raising import on_sizes
from sferic.ir.sizes import Dim, Size
from sferic.ir.types import NoneType, TensorType
from sferic.ir.values import Argument, Value


def _each(setting: Shape, rank: int) -> Shape:
    return setting * rank if len(setting) == 1 else setting


def _slides(size: Dim, kernel: Dim, stride: Dim, padding: Dim, dilation: Dim, ceil: bool = False) -> Dim:
    """The number of places that a window takes along one axis."""
    is_sound = at_least(padding, 0) and all(at_least(number, 1) for number in (kernel, stride, dilation))
    require(is_sound, "padding can't be negative, and a window's size, stride and dilation must be positive")
    room = size + 2 * padding - dilation * (kernel - 1) - 1
    places = (ceil_div(room, stride) if ceil else room // stride) + 1
    if ceil and at_least((places - 1) * stride, size + padding):
        places = places - 1
    require(at_least(room + (stride - 1 if ceil else 0), 0), "the window is larger than the image")
    return places


# Convolution.

traits.follows_precision["conv"]("*conv*")


class Convolution(NamedTuple):
    """The settings of `aten.convolution`, which every other form comes down to."""

    stride: Shape
    padding: Any  # a shape, "valid" or "same"
    dilation: Shape
    transposed: bool
    output_padding: Shape
    groups: Dim

    def spelled_out(self, weight: Value) -> Convolution | None:
        """With one number for each axis. None if the two sides of an axis are padded differently."""
        rank = weight.ndim - 2
        stride, dilation, extra = (_each(each, rank) for each in (self.stride, self.dilation, self.output_padding))
        padding = (0,) if self.padding == "valid" else self.padding
        if padding == "same":
            spans = [step * (size - 1) for step, size in zip(dilation, weight.shape[2:], strict=True)]
            if any(span % 2 != 0 for span in spans):
                return None
            padding = tuple(span // 2 for span in spans)
        return Convolution(stride, _each(padding, rank), dilation, self.transposed, extra, self.groups)


# By the name of an op, the function that gives its settings from the arguments after the bias.
CONVOLUTIONS: dict[str, Callable[..., Convolution]] = {}


def _define_convolution(ops: list[Op], read: Callable[..., Convolution]) -> None:
    CONVOLUTIONS.update(dict.fromkeys((op.name for op in ops), read))
    error_rule(*ops)(on_sizes)

    @type_rule(*ops)
    def _(x: Value, weight: Value, bias: Value | None, *settings: Argument) -> TensorType:
        given, rank = read(*settings), weight.ndim - 2
        *batch, channels = x.shape[: x.ndim - rank]
        space, full = x.shape[x.ndim - rank :], given.spelled_out(weight)
        agreed(channels, weight.shape[0] if given.transposed else weight.shape[1] * given.groups)
        if full is not None:
            axes = zip(space, weight.shape[2:], full.stride, full.padding, full.dilation, strict=True)
            space = tuple(
                _spread(*axis) + extra if full.transposed else _slides(*axis)
                for axis, extra in zip(axes, full.output_padding, strict=True)
            )
            _guard_margins(*(size - 1 for size in x.shape[-rank:] + space), *full.output_padding)
            _guard_margins(*(step - extra - 1 for step, extra in zip(full.stride, full.output_padding, strict=True)))
        features = weight.shape[1] * given.groups if given.transposed else weight.shape[0]
        if bias is not None:
            agreed(bias.tensor.numel, features)
        return TensorType.dense(x.dtype, (*batch, features, *space), x.device, _order(x, weight) if batch else None)

    @gradient(*ops)
    def _(grad: Value, out: Value, x: Value, weight: Value, bias: Value | None, *settings: Argument) -> Any:
        full = read(*settings).spelled_out(weight)
        if full is None:
            return NotImplemented
        wanted = tuple(map(needs_gradient, (x, weight, bias)))
        upstream, images = (reshape(each, padded(each.shape, weight.ndim)) for each in (grad, x))
        bias_shape = None if bias is None else bias.shape
        grads = aten.convolution_backward.default(upstream, images, weight, bias_shape, *full, wanted)
        return tuple(
            reshape(each, like.shape) if like is not None and wants else None
            for each, like, wants in zip(grads, (x, weight, bias), wanted, strict=True)
        )


def _guard_margins(*margins: Dim) -> None:
    """While recording, leave guards that tell whether each is negative, which a kernel must know."""
    for margin in margins:
        with suppress(Undecided):
            at_least(margin, 0)


def _spread(size: Dim, kernel: Dim, stride: Dim, padding: Dim, dilation: Dim) -> Dim:
    return (size - 1) * stride - 2 * padding + dilation * (kernel - 1) + 1


def _order(x: Value, weight: Value) -> tuple[int, ...] | None:
    return layouts.suggested_order(x) or layouts.suggested_order(weight)


_define_convolution([aten.convolution.default], Convolution)
_define_convolution(
    [Op(f"aten.conv{rank}d.{overload}") for rank in (1, 2, 3) for overload in ("default", "padding")],
    lambda stride, padding, dilation, groups: Convolution(stride, padding, dilation, False, (0,), groups),
)
_define_convolution(
    named("conv_transpose1d.default conv_transpose2d.input conv_transpose3d.input"),
    lambda stride, padding, extra, groups, dilation: Convolution(stride, padding, dilation, True, extra, groups),
)


@type_rule(aten.convolution_backward)
def _(grad: Value, x: Value, weight: Value, *settings: Any) -> tuple[Any, ...]:
    order = _order(x, weight)
    kinds = [TensorType.dense(like.dtype, like.shape, like.device, order) for like in (x, weight)]
    kinds.append(layouts.fresh(grad, grad.shape[1:2]))
    return tuple(kind if wanted else NoneType() for kind, wanted in zip(kinds, settings[-1], strict=True))


weight_gradient = Op("convolution.weight_gradient")
"""`weight_gradient(grad, x, shape, strides, stride, padding, dilation, groups)`: a part of `convolution_backward`."""

type_rule(weight_gradient)(lambda grad, x, shape, strides, *_: TensorType(x.dtype, shape, strides, x.device))


@implementation(weight_gradient)
def _weight_gradient(grad: Tensor, x: Tensor, shape: Any, strides: Any, *settings: Any) -> Tensor:
    result, (*window, groups) = x.new_empty_strided(shape, strides), settings
    unpadded, wanted = [0] * (x.ndim - 2), (False, True, False)
    found = torch.ops.aten.convolution_backward(grad, x, result, None, *window, False, unpadded, groups, wanted)
    return result.copy_(found[1])


# Pooling.


def _pooled(x: Value, rank: int, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape, ceil: bool) -> Any:
    settings = (_each(setting, rank) for setting in (kernel, stride or kernel, padding, dilation))
    space = [_slides(*axis, ceil) for axis in zip(x.shape[-rank:], *settings, strict=True)]  # type: ignore[call-arg]
    _guard_margins(*(size - 1 for size in x.shape[-rank:]))
    return _resized(x, space)


def _resized(x: Value, space: Any) -> TensorType:
    shape = (*x.shape[: x.ndim - len(space)], *space)
    return layouts.image(x, shape) if x.ndim == len(space) + 2 else layouts.fresh(x, shape)


def _as_one_row(x: Value, kind: TensorType, rank: int) -> TensorType:
    """Torch pools lines as images of one row, and so keeps their channels last."""
    is_last = (rank, x.ndim) == (1, 3) and x.strides[1] == 1 and 1 not in x.shape[1:] and x.strides[0] != 0
    return TensorType.dense(kind.dtype, kind.shape, kind.device, (0, 2, 1)) if is_last else kind


def _with_indices(kind: TensorType) -> tuple[TensorType, TensorType]:
    return kind, TensorType(torch.int64, kind.shape, kind.strides, kind.device)


def _like_input(grad: Value, x: Value, *_: Argument) -> TensorType:
    return layouts.image(x, x.shape)


def _unpool_line(grads: Any, outs: Any, x: Value, kernel: Shape, stride: Shape, padding: Shape, *rest: Any) -> Value:
    (dilation, ceil), (grad, image, indices) = rest, (unsqueezed(each, x.ndim - 1) for each in (grads[0], x, outs[1]))
    settings = (1, *kernel), (1, *(stride or kernel)), (0, *padding), (1, *dilation)
    return reshape(aten.max_pool2d_with_indices_backward.default(grad, image, *settings, ceil, indices), x.shape)


def _define_pooling(rank: int) -> None:
    largest, indexed, average, adaptive, adaptive_largest = named(
        f"max_pool{rank}d max_pool{rank}d_with_indices avg_pool{rank}d adaptive_avg_pool{rank}d "
        f"adaptive_max_pool{rank}d"
    )
    error_rule(largest, indexed, average, adaptive, adaptive_largest)(on_sizes)
    type_rule(largest)(lambda x, *settings: _pooled(x, rank, *settings))
    type_rule(indexed)(lambda x, *settings: _with_indices(_as_one_row(x, _pooled(x, rank, *settings), rank)))
    type_rule(average)(
        lambda x, kernel, stride, padding, ceil, *_: _pooled(x, rank, kernel, stride, padding, (1,), ceil)
    )
    type_rule(adaptive)(lambda x, space: _resized(x, _each(space, rank)))
    type_rule(adaptive_largest)(lambda x, space: _with_indices(_resized(x, _each(space, rank))))

    @in_primitives(adaptive)
    def _(x: Value, space: Shape) -> Any:
        is_global = all(size == 1 for size in space) and x.dtype.is_floating_point
        is_global &= all(known_at_least(size, 1) for size in x.shape[-rank:])
        return term(x).mean(tuple(range(x.ndim - rank, x.ndim))).into(x.dtype) if is_global else NotImplemented

    training_form(largest)(lambda *args: indexed.default(*args)[0])
    if rank == 1:
        gradient(indexed)(_unpool_line)
        return
    unpool, unaverage, unadapt = named(
        f"max_pool{rank}d_with_indices_backward.default avg_pool{rank}d_backward.default "
        f"_adaptive_avg_pool{rank}d_backward.default"
    )
    type_rule(unpool, unaverage, unadapt)(_like_input)
    gradient(indexed)(lambda grads, outs, *args: unpool(grads[0], *args, outs[1]))
    gradient(average)(lambda grad, out, *args: unaverage(grad, *args))
    gradient(adaptive)(lambda grad, out, x, space: NotImplemented if set(space) == {1} else unadapt(grad, x))


for _rank in (1, 2, 3):
    _define_pooling(_rank)

# Resampling.


def _target(x: Value, size: Shape | None, factors: tuple[Any, ...] | None) -> Any:
    """The size that a `.vec` overload resamples to, or None if a fraction of a symbolic size is asked for."""
    if size is not None or factors is None:
        return size
    pairs = list(zip(x.shape[2:], factors, strict=True))
    if any(type(factor) is not float or (isinstance(old, Size) and factor % 1) for old, factor in pairs):
        return None
    return tuple(old * int(factor) if isinstance(old, Size) else math.floor(old * factor) for old, factor in pairs)


def _define_resampling(name: str, rank: int) -> None:
    by_list, by_size, backward = named(f"{name}.vec {name}.default {name}_backward.default")
    error_rule(by_list, by_size)(on_sizes)
    traits.sized_by_floats(by_list)
    type_rule(by_size)(lambda x, size, *_: _resized(x, size))
    type_rule(backward)(lambda grad, size, shape, *_: layouts.image(grad, shape))
    gradient(by_size)(lambda grad, out, x, size, *settings: backward(grad, size, x.shape, *settings))

    @type_rule(by_list)
    def _(x: Value, size: Shape | None, *settings: Any) -> Any:
        target = _target(x, size, settings[-1])
        return NotImplemented if target is None else _resized(x, target)

    @gradient(by_list)
    def _(grad: Value, out: Value, x: Value, size: Shape | None, *settings: Any) -> Any:
        if "nearest" in name and _whole_factors(x, size, settings[-1]):
            return NotImplemented  # the decomposition's gradient fuses
        return backward(grad, out.shape[2:], x.shape, *settings[:-1], *(settings[-1] or (None,) * rank))

    if "nearest" in name:
        in_primitives(by_list)(_repeat_pixels)


def _whole_factors(x: Value, size: Shape | None, factors: tuple[Any, ...] | None) -> Shape | None:
    """Past 8, eager's rounding of the source index can differ from a plain repeat."""
    target = _target(x, size, factors)
    if target is None or any(factor % 1 for factor in factors or ()):
        return None
    if not all(known_at_least(size, 1) for size in x.shape[1:]):
        return None
    counts = tuple(new // old for old, new in zip(x.shape[2:], target, strict=True))
    is_exact = all(old * count == new for old, count, new in zip(x.shape[2:], counts, target, strict=True))
    return counts if is_exact and all(count in range(1, 9) for count in counts) else None


def _repeat_pixels(x: Value, size: Shape | None, factors: tuple[Any, ...] | None) -> Any:
    counts = _whole_factors(x, size, factors)
    return NotImplemented if counts is None else repeated(x, (1, 1, *counts), each=True)


for _rank, _smooth in ((1, "linear"), (2, "bilinear"), (3, "trilinear")):
    for _name in ("upsample_nearest", "_upsample_nearest_exact", f"upsample_{_smooth}"):
        _define_resampling(f"{_name}{_rank}d", _rank)
for _name in ("upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"):
    _define_resampling(_name, 2)


@type_rule(aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d)
def _(x: Value, grid: Value, *_: Argument) -> TensorType:
    return layouts.fresh(x, (*x.shape[:2], *grid.shape[1:-1]))


@type_rule(aten.im2col)
def _(x: Value, kernel: Shape, dilation: Shape, padding: Shape, stride: Shape) -> TensorType:
    rows, columns = map(_slides, x.shape[-2:], kernel, stride, padding, dilation)
    return layouts.fresh(x, (*x.shape[:-3], x.shape[-3] * kernel[0] * kernel[1], rows * columns))


@type_rule(aten.col2im)
def _(x: Value, size: Shape, kernel: Shape, *_: Argument) -> TensorType:
    return layouts.fresh(x, (*x.shape[:-2], x.shape[-2] // (kernel[0] * kernel[1]), *size))


type_rule(aten.channel_shuffle)(lambda x, groups: layouts.image(x, x.shape))


@type_rule(aten.pixel_shuffle)
def _(x: Value, factor: int) -> TensorType:
    *batch, channels, rows, columns = x.shape
    return layouts.image(x, (*batch, channels // factor**2, rows * factor, columns * factor))


@type_rule(aten.pixel_unshuffle)
def _(x: Value, factor: int) -> TensorType:
    *batch, channels, rows, columns = x.shape
    return layouts.image(x, (*batch, channels * factor**2, rows // factor, columns // factor))
