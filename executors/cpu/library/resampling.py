"""Average pooling, linear interpolation and edge padding, and their gradients: which calls resample.c takes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from attrs import evolve

from sferic.executors.cpu.library.fused import Fused
from sferic.executors.cpu.library.images import channels_last, has_adjacent_channels, images_of, is_channels_last
from sferic.executors.cpu.library.sources import FLOATS, c_call, has_wide_vectors, streaming
from sferic.executors.cpu.native import CCall, Scratch, constant
from sferic.ir.facts import known_at_least
from sferic.ir.graph import Node
from sferic.ir.sizes import Dim, Size

_FEWEST_CHANNELS = 4
_MOST_OVERLAPS = 32  # windows that may share a pixel along an axis, each of which takes room in a table
_TAP_BYTES = 16


class _Sampling(NamedTuple):
    """The `axis` of resample.c."""

    kind: str
    size: Any = 1  # the most taps of an output. An adaptive axis has this many, and one more for each input
    stride: Any = 1
    padding: Any = 0
    scale: Any = 0.0


_Plan = Sequence[_Sampling] | str


def _average(
    rank: int, size: Any, stride: Any, padding: Any, ceil: bool, counts_padding: bool, divisor: Any = None
) -> _Plan:
    settings = ((*each, *each)[:rank] for each in (size, stride or size, padding))
    axes = [_Sampling("AVERAGE" if counts_padding else "AVERAGE_INSIDE", *each) for each in zip(*settings, strict=True)]
    if divisor is not None or not all(type(number) is int for axis in axes for number in axis[1:4]):
        return "it has a divisor of its own, or its window varies"
    if not all(0 <= 2 * axis.padding <= axis.size and 0 < axis.size <= _MOST_OVERLAPS * axis.stride for axis in axes):
        return "its window is unsound, or overlaps very many others"
    return axes


def _adaptive(rank: int, space: Any = ()) -> _Plan:
    return "it is a plain mean" if set(space) == {1} else [_Sampling("ADAPTIVE")] * rank


def _linear(rank: int, is_aligned: bool, scales: Any) -> _Plan:
    scales = [scale or 0.0 for scale in scales or [None] * rank]
    if not all(type(scale) in (int, float) for scale in scales):
        return "its scale varies"
    return [_Sampling("LINEAR_ALIGNED" if is_aligned else "LINEAR", 2, scale=float(scale)) for scale in scales]


def _edges(widths: Any, mode: str) -> _Plan:
    if mode not in ("reflect", "replicate") or not all(isinstance(width, int | Size) for width in widths):
        return "it neither reflects nor replicates the edges by known widths"
    return [_Sampling(mode.upper(), padding=before) for before in widths[-2::-2]]


def _forms(rank: int) -> dict[str, Callable[..., _Plan]]:
    """By the name of an op, the function that gives its axes from the arguments after the first."""
    linear = f"aten.upsample_{'bi' * (rank - 1)}linear{rank}d"
    return {
        f"aten.avg_pool{rank}d.default": partial(_average, rank),
        f"aten.adaptive_avg_pool{rank}d.default": partial(_adaptive, rank),
        f"{linear}.vec": lambda size, is_aligned, scales: _linear(rank, is_aligned, scales),
        f"{linear}.default": lambda size, is_aligned, *scales: _linear(rank, is_aligned, scales),
        f"{linear}_backward.default": lambda size, shape, is_aligned, *scales: _linear(rank, is_aligned, scales),
        f"aten.reflection_pad{rank}d_backward.default": lambda x, widths: _edges(widths, "reflect"),
        f"aten.replication_pad{rank}d_backward.default": lambda x, widths: _edges(widths, "replicate"),
    }


_FORMS: dict[str, Callable[..., _Plan]] = {
    **_forms(1),
    **_forms(2),
    "aten.avg_pool2d_backward.default": lambda x, *settings: _average(2, *settings),
    "aten._adaptive_avg_pool2d_backward.default": lambda x: _adaptive(2),
    "aten.pad.default": lambda widths, mode, value: "it has a value" if value else _edges(widths, mode),
}


def _axes(node: Node) -> _Plan:
    """Those of one of RULES' nodes, or why torch should run it."""
    x, out, axes = node.args[0], node.output, _FORMS[node.op.name](*node.args[1:])
    if isinstance(axes, str):
        return axes
    if x.device.type != "cpu" or x.dtype not in FLOATS or any(v.is_tensor and v.dtype != x.dtype for v in node.inputs):
        return f"it has no kernel for {x.dtype} on {x.device}"
    if not has_wide_vectors():
        return "torch's library is tuned for this processor"
    if not len(axes) + 2 == x.ndim == out.ndim <= 4 or x.shape[:2] != out.shape[:2]:
        return "it has no batch, or three dimensions"
    space = () if "pad" in node.op.name else (*x.shape[2:], *out.shape[2:])  # the kernel checks what is padded
    if not (known_at_least(x.shape[1], _FEWEST_CHANNELS) and all(known_at_least(n, 1) for n in (x.shape[0], *space))):
        return "the images may be empty, or would leave most of a vector idle"
    return axes


def wants_channels_last(node: Node) -> bool:
    """Torch pools separate planes, and scatters their gradients, so slowly that it pays to copy them first."""
    name = node.op.name
    if name not in _FORMS or node.executor or isinstance(_axes(node), str):
        return False
    return has_adjacent_channels(node.args[0]) or "pool" in name or ("linear" in name and "backward" in name)


def operand_layouts(node: Node) -> dict[int, tuple[Dim, ...]]:
    x = node.args[0]
    return {} if has_adjacent_channels(x) else {0: channels_last(x.shape)}


def _lower(node: Node, fused: Fused) -> CCall | str:
    x, out, axes = node.args[0], node.output, _axes(node)
    if isinstance(axes, str):
        return axes
    if not is_channels_last(out):
        return "the images are not channels-last"
    is_backward, missing = "backward" in node.op.name, 2 - len(axes)
    axes = [*[_Sampling("REPLICATE")] * missing, *axes]
    sources, targets = ((1,) * missing + each.shape[2:] for each in (x, out))
    words = [*images_of(x), *images_of(out), is_backward]
    words += [word for axis in axes for word in (constant("resample.c", axis.kind), *axis[1:])]
    for axis, read, made in zip(axes, sources, targets, strict=True):
        inputs, outputs = (made, read) if is_backward else (read, made)
        taps = outputs * axis.size + (inputs if axis.kind == "ADAPTIVE" else 0)
        words.append(Scratch(8 * (made + 2) + _TAP_BYTES * taps))
    return evolve(streaming(c_call("resample", *words), x.dtype, 0), shared_work=None, excess=1)


RULES = dict.fromkeys(_FORMS, _lower)
