"""Convolution in three dimensions, as one in two: the frames that a window spans become the channels of one image."""

import functools
from itertools import pairwise
from typing import Any

from sferic.executors.cpu.library import convolution
from sferic.ir.builder import Builder
from sferic.ir.definitions import Rule
from sferic.ir.facts import known_at_least
from sferic.ir.graph import Node
from sferic.ir.operators import aten, prims
from sferic.ir.ops.copies import constant_pad
from sferic.ir.ops.terms import contiguous, narrow, permute, reshape, unsqueezed
from sferic.ir.ops.windows import CONVOLUTIONS
from sferic.ir.rewriting import expand
from sferic.ir.sizes import Dim
from sferic.ir.types import size_hint
from sferic.ir.values import Value

_MOST_COPIES = 3  # of each frame, unless the result is larger still
_LARGE = 2**22  # elements of the copies


def takes(node: Node) -> bool:
    """Whether the node is a convolution in three dimensions, and the library would run its `form`."""
    if node.op.name not in CONVOLUTIONS or node.args[1].ndim != 5 or node.executor:
        return False
    with Builder() as trial:
        trial.reserve(node.inputs)
        return expand(node, form(node)) is not None and any(map(convolution.takes, trial.nodes))


def form(node: Node) -> Rule:
    return functools.partial(_by_frames, node)


def _by_frames(node: Node, x: Value, weight: Value, bias: Value | None, *args: Any) -> Any:
    settings = CONVOLUTIONS[node.op.name](*args).spelled_out(weight)
    if x.ndim != 5 or settings is None or settings.transposed or weight.type.symbols:
        return NotImplemented
    (stride, *strides), (padding, *paddings), (dilation, *dilations) = settings[:3]
    batch, filters, steps, *area = node.output.shape
    channels, taps = size_hint(x.shape[1]), size_hint(weight.shape[2])
    if type(stride) is not int or (taps > _MOST_COPIES * stride and taps * channels > size_hint(filters)):
        return NotImplemented

    frames = constant_pad(permute(x, (0, 2, 3, 4, 1)), (0,) * 6 + (padding, padding), 0)
    copied = size_hint(frames.tensor.numel) * taps // stride
    # Whole frames are quicker to copy than interleaved ones, but then the weight must be reordered too.
    are_whole = taps > 1 and settings.groups == 1 and copied > size_hint(weight.tensor.numel)
    weight = permute(weight, (0, 2, 1, 3, 4)) if are_whole else weight
    weight = reshape(weight, (filters, weight.shape[1] * weight.shape[2], *weight.shape[3:]))

    def convolve(first: Dim, count: Dim) -> Value:
        """So many frames of the result, with their channels last."""
        parts = [narrow(frames, 1, first * stride + tap * dilation, count, stride) for tap in range(taps)]
        parts = parts if are_whole else [unsqueezed(part, 5) for part in parts]
        joined = contiguous(prims.cat(parts, parts[0].ndim - 1) if taps > 1 else parts[0])
        images = permute(reshape(joined, (batch * count, *x.shape[3:], taps * channels)), (0, 3, 1, 2))
        out = aten.convolution.default(
            images, weight, bias, strides, paddings, dilations, False, (0, 0), settings.groups
        )
        return reshape(permute(out, (0, 2, 3, 1)), (batch, count, *area, filters))

    if taps <= stride or copied < _LARGE or not known_at_least(steps, taps):
        return permute(convolve(0, steps), (0, 4, 1, 2, 3))
    # A stretch at a time, so that the copies are no larger than the input.
    count = min(taps, _MOST_COPIES)
    ends = [steps * at // count for at in range(count + 1)]
    return permute(prims.cat([convolve(first, end - first) for first, end in pairwise(ends)], 1), (0, 4, 1, 2, 3))
