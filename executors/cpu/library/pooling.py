"""Max pooling and its gradient: which calls the library takes."""

import torch

from sferic.executors.cpu.library.fused import Fused
from sferic.executors.cpu.library.images import images_of, is_channels_last, windows
from sferic.executors.cpu.library.sources import c_call
from sferic.executors.cpu.native import CCall
from sferic.ir.facts import known_at_least
from sferic.ir.graph import Node
from sferic.ir.values import Value

_RANKS = {f"aten.max_pool{rank}d{kind}.default": rank for rank in (1, 2) for kind in ("", "_with_indices")}


def _lower(node: Node, fused: Fused) -> CCall | str:
    (x, size, stride, padding, dilation, _), rank = node.args, _RANKS[node.op.name]
    size, stride, padding, dilation = ((*each, *each)[:rank] for each in (size, stride or size, padding, dilation))
    if x.dtype is not torch.float32:
        return f"its kernel for this op is for float32, not {x.dtype}"
    if x.ndim != rank + 2 or x.strides[1] != 1 or not all(map(_fills_vectors, node.outputs)):
        return "the images are not channels-last"
    if not all(known_at_least(each, 1) for each in (*x.shape, *stride, *dilation)):
        return "the images may be empty, or the window unsound"
    if not all(
        known_at_least(pad, 0) and known_at_least(each, 2 * pad) for pad, each in zip(padding, size, strict=True)
    ):
        return "the padding may be negative, or more than half of the window"
    out, indices = node.outputs[0], node.outputs[1] if len(node.outputs) > 1 else None
    return c_call("max_pool", *images_of(x), *images_of(out), *windows(size, stride, padding, dilation), indices)


def _lower_backward(node: Node, fused: Fused) -> CCall | str:
    grad, indices, out = node.args[0], node.args[-1], node.output
    if (grad.dtype, indices.dtype) != (torch.float32, torch.int64):
        return f"its kernel for this op is for float32, not {grad.dtype}"
    if out.ndim != 4 or not (_fills_vectors(out) and is_channels_last(indices)):
        return "the images are not channels-last"
    if grad.shape != indices.shape or grad.shape[:2] != out.shape[:2]:
        return "the sizes may differ"
    return c_call("max_pool_backward", *images_of(grad), *images_of(out), indices)


def _fills_vectors(x: Value) -> bool:
    """A single channel counts as channels-last too, but would leave a vector idle."""
    return is_channels_last(x) and x.shape[1] != 1


RULES = {**dict.fromkeys(_RANKS, _lower), "aten.max_pool2d_with_indices_backward.default": _lower_backward}
