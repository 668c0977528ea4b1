"""Images and sliding windows, as the arguments that images.h describes."""

from collections.abc import Sequence
from typing import Any

from attrs import evolve

from sferic.ir.sizes import Dim
from sferic.ir.types import dense_strides
from sferic.ir.values import Value


def channels_last(shape: tuple[Dim, ...]) -> tuple[Dim, ...]:
    """The strides of dense images, of one to three dimensions, whose channels lie side by side."""
    return dense_strides(shape, (0, *range(2, len(shape)), 1))


def is_channels_last(x: Value) -> bool:
    return x.ndim in (3, 4, 5) and x.tensor.has_strides(channels_last(x.shape))


def has_adjacent_channels(x: Value) -> bool:
    """Whether a kernel can read the images. They may be a part of larger ones."""
    return 1 in (x.shape[1], x.strides[1])


def regular_strides(x: Value) -> tuple[Dim, ...]:
    """An axis of one element may have any stride, so a dense tensor gets the usual ones."""
    if x.tensor.is_contiguous and x.shape[1] == 1:
        return dense_strides(x.shape)
    if is_channels_last(x):
        return channels_last(x.shape)
    return dense_strides(x.shape) if x.tensor.is_contiguous else x.strides


def images(x: Value | None, shape: Sequence[Dim], strides: Sequence[Dim]) -> list[Any]:
    """One-dimensional images get a single row."""
    missing = 4 - len(shape)
    return [x, *shape[:2], *[1] * missing, *shape[2:], *strides[:2], *[0] * missing, *strides[2:]]


def images_of(x: Value) -> list[Any]:
    return images(x, x.shape, regular_strides(x))


def in_pairs(x: Value, order: Sequence[int]) -> Value:
    """A tensor that is dense in this order of axes, with each two neighbours counted as one element."""
    shape = tuple(size // 2 if axis == order[-1] else size for axis, size in enumerate(x.shape))
    return Value(x.name, evolve(x.tensor, shape=shape, strides=dense_strides(shape, order)))


def windows(*settings: Sequence[Dim]) -> list[Dim]:
    """Down and across, from the size, stride, padding and dilation along each axis."""
    return [
        *[1, 1, 0, 1] * (2 - len(settings[0])),
        *(number for axis in zip(*settings, strict=True) for number in axis),
    ]
