"""Max pooling: which calls the library takes."""

from sferic.executors.cpu.library.fused import Fused
from sferic.executors.cpu.library.images import images_of, is_channels_last, windows
from sferic.executors.cpu.library.sources import c_call
from sferic.executors.cpu.native import CCall
from sferic.ir.facts import known_at_least
from sferic.ir.graph import Node


def _lower(node: Node, fused: Fused) -> CCall | str:
    x, size, stride, padding, dilation, _ = node.args
    size, stride, padding, dilation = (
        (*each, *each)[: x.ndim - 2] for each in (size, stride or size, padding, dilation)
    )
    if x.ndim != 4 or not (is_channels_last(node.output) and x.strides[1] == 1):
        return "the images are not channels-last"
    if not all(known_at_least(each, 1) for each in (*x.shape, *stride, *dilation)):
        return "the images may be empty, or the window unsound"
    if not all(
        known_at_least(pad, 0) and known_at_least(each, 2 * pad) for pad, each in zip(padding, size, strict=True)
    ):
        return "the padding may be negative, or more than half of the window"
    return c_call("max_pool", *images_of(x), *images_of(node.output), *windows(size, stride, padding, dilation))


RULES = {"aten.max_pool2d.default": _lower}
