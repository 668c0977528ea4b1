"""A convolution's weight as the kernels see it, and whether Winograd's method pays for it."""

import math
from typing import Any

import torch
from attrs import frozen

from sferic.executors.cpu.library.images import images, in_pairs, regular_strides, windows
from sferic.executors.cpu.library.sources import LANES, PANEL, has_dot_products
from sferic.executors.cpu.native import constant
from sferic.ir.ops.layouts import ceil_div
from sferic.ir.ops.windows import Convolution
from sferic.ir.sizes import Dim
from sferic.ir.types import size_hint
from sferic.ir.values import Value

POINTS = constant("winograd.h", "POINTS")
_FILTER_TRANSFORM = 12  # it costs as much as the products of so many tiles
_TILE_TRANSFORMS = 1.15  # and those of the tiles make their products this much dearer


@frozen
class Filters:
    """`groups` of `count` filters, each over `channels`. A depthwise weight counts as one group over one channel."""

    weight: Value
    settings: Convolution
    groups: int
    count: int
    channels: int
    taps: int
    is_depthwise: bool

    @staticmethod
    def of(weight: Value, settings: Convolution) -> "Filters":
        """The weight's sizes and the number of groups must be constants."""
        outer, inner, groups, *window = map(size_hint, (*weight.shape[:2], settings.groups, *weight.shape[2:]))
        if groups != 1 and (outer, inner) == (groups, 1):
            return Filters(weight, settings, 1, outer, 1, math.prod(window), True)
        count, channels = (inner, outer // groups) if settings.transposed else (outer // groups, inner)
        return Filters(weight, settings, groups, count, channels, math.prod(window), False)

    @property
    def panels(self) -> int:
        return self.groups * math.ceil(self.count / PANEL)

    @property
    def are_paired(self) -> bool:
        """Whether the kernel multiplies neighbouring channels in pairs. Other narrow filters are widened first."""
        return has_dot_products(self.weight.dtype) and self.channels % 2 == 0

    @property
    def paired_order(self) -> tuple[int, ...]:
        """The order of the weight's axes in which those pairs lie together."""
        taps = range(2, self.weight.ndim)
        return (1, *taps, 0) if self.settings.transposed else (0, *taps, 1)

    def in_pairs(self) -> "Filters":
        return Filters.of(in_pairs(self.weight, self.paired_order), self.settings)

    def words(self) -> list[Any]:
        """The first group as images, the number of groups and their stride, and the two windows."""
        shape, (outer, inner, *taps) = self.weight.shape, regular_strides(self.weight)
        strides = (inner, outer) if self.settings.transposed and not self.is_depthwise else (outer, inner)
        first = images(self.weight, (self.count, self.channels, *shape[2:]), (*strides, *taps))
        return [*first, self.groups, shape[0] // self.groups * outer, *windows(shape[2:], *self.settings[:3])]

    def suit_winograd(self, x: Value, out: Value, fewest: int) -> bool:
        """`fewest` is for the channels and the filters of a group."""
        if self.weight.shape[2:] != (3, 3) or {*self.settings.stride, *self.settings.dilation} != {1}:
            return False
        if self.weight.dtype != torch.float32 or self.channels % LANES or min(self.channels, self.count) < fewest:
            return False
        # The direct kernel skips the padding, which is much of a small image.
        sides = zip(x.shape[2:], out.shape[2:], strict=True)
        direct = out.shape[0] * math.prod(3 * size - (outputs - size + 2) for size, outputs in sides)
        return _TILE_TRANSFORMS * POINTS * (size_hint(tiles_of(out)) + _FILTER_TRANSFORM) < size_hint(direct)


def tiles_of(out: Value) -> Dim:
    return out.shape[0] * ceil_div(out.shape[2], 2) * ceil_div(out.shape[3], 2)
