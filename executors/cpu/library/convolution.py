"""Convolution with its epilogue, and pooling: which calls the library takes, in which layout, and as which kernel."""

import math
from collections.abc import Sequence, Set
from typing import Any

from attrs import evolve, frozen

from sferic.executors.cpu.library.sources import LANES, PANEL, c_call, has_wide_vectors, unit
from sferic.executors.cpu.native import CCall, Scratch, constant
from sferic.ir.builder import Builder
from sferic.ir.definitions import type_rule
from sferic.ir.errors import IRError, Undecided
from sferic.ir.facts import assuming, known_at_least
from sferic.ir.graph import Graph, Node, users
from sferic.ir.operators import aten, prims
from sferic.ir.rewriting import replace_inputs
from sferic.ir.sizes import Dim, maximum
from sferic.ir.types import TensorType, dense_strides, size_hint
from sferic.ir.values import Value

CONVOLUTIONS = ("aten.conv2d.default", "aten.convolution.default")
POOLS = ("aten.max_pool2d.default",)
CHANNELS_LAST = (0, 2, 3, 1)

_CLAMPS = {"aten.relu.default": (0.0, math.inf), "aten.relu6.default": (0.0, 6.0)}
_MAX_DEPTH = constant("convolution.c", "MAX_DEPTH")
_POINTS, _CHANNELS = constant("winograd.c", "POINTS"), constant("winograd.c", "CHANNELS")
_FEW_TILES, _MANY_TILES = constant("winograd.c", "FEW_TILES"), constant("winograd.c", "MANY_TILES")
_WINOGRAD_CHANNELS = 32  # with fewer, the transforms cost more than the products save
_WINOGRAD_TILES = 24  # with fewer, so does transforming the filters

# Their results are pinned to a layout, or depend on their operand's.
_LAYOUT_MATTERS = ("memory.", "prims.copy", "aten.as_strided", "aten.view.dtype", "aten.view_as_")
_COPIES = ("aten.contiguous.default", "aten.clone.default")


@frozen
class Epilogue:
    """What a kernel applies to each sum as it stores it: `clamp(normalize(sum) + residual, low, high)`."""

    normalization: tuple[Value | None, ...] = (None,) * 4  # mean, variance, gain, shift
    epsilon: float = 0.0
    residual: Value | None = None
    low: float = -math.inf
    high: float = math.inf


def is_channels_last(x: Value) -> bool:
    return x.ndim == 4 and x.tensor.has_strides(dense_strides(x.shape, CHANNELS_LAST))


def with_numeric_padding(node: Node) -> Any:
    """Emits the plain form of a convolution whose padding is "same" or "valid", if it pads both sides alike."""
    x, weight, bias, stride, padding, dilation, groups = node.args
    totals = [(weight.shape[2:][axis] - 1) * dilation[axis] if padding == "same" else 0 for axis in (0, -1)]
    if not all(isinstance(total, int) and total % 2 == 0 for total in totals):
        return None
    return aten.conv2d.default(x, weight, bias, stride, [total // 2 for total in totals], dilation, groups)


def declines(node: Node) -> str | None:
    """Why torch's library should run one of CONVOLUTIONS, whatever the layout of its images."""
    x, weight, bias = node.args[:3]
    if x.ndim != 4 or (node.op.packet == "aten.convolution" and node.argument("transposed")):
        return "it is transposed or not two-dimensional"
    if node.argument("groups") != 1 and not _is_depthwise(node):
        return "it is grouped"
    if weight.type.symbols or not (weight.tensor.is_contiguous or is_channels_last(weight)):
        return "the weight varies in size or is not dense"
    if not all(known_at_least(size, 1) for size in x.shape + weight.shape) or not is_plain_vector(bias):
        return "an operand may be empty, or the bias is strided"
    if not _has_sound_window(node):
        return "its padding may be negative, or a stride or dilation not positive"
    if weight.shape[2] * weight.shape[3] > _MAX_DEPTH or weight.shape[0] < LANES // 2:
        return "the window is huge, or there are too few filters to fill a vector"
    return None if has_wide_vectors() else "torch's library is tuned for this processor"


def _has_sound_window(node: Node) -> bool:
    least = {"padding": 0, "stride": 1, "dilation": 1}
    return all(known_at_least(number, least[name]) for name in least for number in node.argument(name))


def is_plain_vector(x: Value | None) -> bool:
    return x is None or (x.ndim == 1 and x.tensor.is_contiguous)


def needs_channels_last(node: Node) -> bool:
    """Whether the best kernel for one of CONVOLUTIONS can't read an input in any other layout."""
    return _is_depthwise(node) or _suits_winograd(node)


def _is_depthwise(node: Node) -> bool:
    return bool(node.args[1].shape[:2] == (node.argument("groups"), 1))


def _suits_winograd(node: Node) -> bool:
    filters, channels, *window = node.args[1].shape
    steps = (*node.argument("stride"), *node.argument("dilation"))
    if window != [3, 3] or any(step != 1 for step in steps) or channels % LANES:
        return False
    return min(filters, channels) >= _WINOGRAD_CHANNELS and size_hint(_tiles(node.output)) >= _WINOGRAD_TILES


def epilogue_of(chain: Sequence[Node]) -> Epilogue | None:
    """What the nodes after the first do to its result, if a kernel can do it."""
    epilogue, x, stage = Epilogue(), chain[0].output, 0
    for node in chain[1:]:
        if node.executor or node.has_effect or len(node.outputs) != 1 or not _is_like(node.output, x):
            return None
        name = node.op.name
        if stage < 1 and name == "aten.batch_norm.default" and not node.argument("training"):
            vectors = tuple(map(node.argument, ("running_mean", "running_var", "weight", "bias")))
            if not all(v is None or (is_plain_vector(v) and v.dtype == x.dtype) for v in vectors):
                return None
            epilogue, stage = evolve(epilogue, normalization=vectors, epsilon=node.argument("eps")), 1
        elif stage < 2 and name == "aten.add.Tensor" and node.args[2] == 1:
            other = node.args[node.args[0] == x]
            if other == x or not (isinstance(other, Value) and _is_like(other, x)):
                return None
            epilogue, stage = evolve(epilogue, residual=other), 2
        elif stage < 3 and (name in _CLAMPS or name == "aten.hardtanh.default"):
            low, high = _CLAMPS.get(name) or node.args[1:]
            if not (isinstance(low, int | float) and isinstance(high, int | float) and low <= high):
                return None
            epilogue, stage = evolve(epilogue, low=float(low), high=float(high)), 3
        else:
            return None
        x = node.output
    return epilogue


def epilogue_chains(graph: Graph, starts: Sequence[int]) -> list[list[int]]:
    """For each convolution at `starts`, its position and those of the nodes that make its epilogue.

    Where two convolutions feed one sum, the later one takes it.
    """
    read_at = users(graph)
    barriers = [0]  # how many writes and effects come before each position
    for node in graph.nodes:
        barriers.append(barriers[-1] + node.has_effect)
    taken: set[int] = set()
    found = []
    for start in reversed(starts):
        assert graph.nodes[start].op.name in CONVOLUTIONS
        chain = [start]
        while len(readers := read_at[graph.nodes[chain[-1]].output]) == 1:
            (at,) = readers
            if at == len(graph.nodes) or at in taken or barriers[at] != barriers[start]:
                break
            if epilogue_of([graph.nodes[position] for position in (*chain, at)]) is None:
                break
            chain.append(at)
        taken.update(chain)
        found.append(chain)
    return found


def lower_convolution(node: Node, epilogue: Epilogue, out: Value) -> CCall | str:
    """The kernel for one of CONVOLUTIONS and the ops after it, which end in `out`."""
    if reason := declines(node):
        return reason
    if not is_channels_last(out):
        return "the result is not channels-last"
    x, weight, bias = node.args[:3]
    down, across = _windows(node, weight.shape[2:], node.argument("stride"))
    words = [*_images(x), *_images(weight), *_images(out), *down, *across]
    words += [bias, *epilogue.normalization, epilogue.residual, epilogue.epsilon, epilogue.low, epilogue.high]

    count, channels, height, width = x.shape
    if _is_depthwise(node):
        if x.strides[1] != 1:
            return "the input is not channels-last"
        # For each channel: its taps, and its share of a vector's epilogue, which is largest for the narrowest vectors.
        floats = (weight.shape[2] * weight.shape[3] + 4) * (channels + LANES)
        return c_call("depthwise", unit("panels"), None, 0, Scratch(4 * floats), None, 0, *words)
    is_read_in_place = down[2] == across[2] == 0 and (x.strides[1] == 1 or channels == 1)
    shared = 0 if is_read_in_place else count * channels * (height + 2 * down[2]) * (width + 2 * across[2])
    own = _MAX_DEPTH * PANEL
    if not (_suits_winograd(node) and x.strides[1] == 1):
        return c_call("convolution", unit("panels"), None, 0, Scratch(4 * shared), Scratch(4 * own, True), own, *words)

    filters, tiles = weight.shape[0], _tiles(out)
    shares_filters = size_hint(tiles) > filters
    if shares_filters:
        transformed = math.ceil(filters / PANEL) * (channels * PANEL + 4 * LANES)
        own = max(own, _POINTS * (_FEW_TILES * (channels + PANEL) + 2 * LANES))
    else:
        transformed = tiles * (channels + LANES) + LANES
        own = max(own, _POINTS * ((_CHANNELS + _MANY_TILES) * PANEL + 2 * LANES))
    scratch = Scratch(4 * maximum(shared, _POINTS * transformed)), Scratch(4 * own, True), own
    return c_call("winograd", unit("panels"), unit("convolution"), shares_filters, *scratch, *words)


def lower_pool(node: Node) -> CCall | str:
    """The kernel for one of POOLS, or why torch should run it."""
    x, size = node.args[:2]
    if not (is_channels_last(node.output) and x.strides[1] == 1):
        return "the images are not channels-last"
    if not (_has_sound_window(node) and all(known_at_least(each, 1) for each in x.shape)):
        return "the images may be empty, or the window unsound"
    if any(2 * padding > each for padding, each in zip(node.argument("padding") * 2, size * 2, strict=False)):
        return "the padding is more than half of the window"
    down, across = _windows(node, size, node.argument("stride") or size)
    return c_call("max_pool", *_images(x), *_images(node.output), *down, *across)


def _tiles(out: Value) -> Dim:
    return out.shape[0] * ((out.shape[2] + 1) // 2) * ((out.shape[3] + 1) // 2)


def _windows(node: Node, size: Sequence[Dim], stride: Sequence[Dim]) -> list[list[Dim]]:
    """Size, stride, padding and dilation along each axis. One number stands for both axes."""
    settings = (size, stride, node.argument("padding"), node.argument("dilation"))
    return [[setting[axis] for setting in settings] for axis in (0, -1)]


def _images(x: Value) -> list[Any]:
    """An axis of one element may have any stride, so a dense tensor gets the regular ones."""
    is_regular = is_channels_last(x) or x.tensor.is_contiguous
    strides = dense_strides(x.shape, CHANNELS_LAST if is_channels_last(x) else None) if is_regular else x.strides
    return [x, *x.shape, strides[0], 1 if x.shape[1] == 1 else strides[1], *strides[2:]]


def _is_like(value: Value, x: Value) -> bool:
    return value.is_tensor and (value.shape, value.dtype) == (x.shape, x.dtype) and is_channels_last(value)


# The channels-last layout, carried from each convolution through the ops that follow it.


def carry_channels_last(graph: Graph, convolutions: Set[int]) -> Graph:
    """Give the convolutions at these positions channels-last results, unless converting back would cost more.

    It would in the forward graph of training, whose activations are nearly all saved for backward.
    """
    builder = Builder.like(graph)
    moved: dict[Value, Value] = {}  # from a value to its counterpart in another layout
    restored: dict[Value, Value] = {}

    def restore(value: Value) -> Value:
        if value in moved and value not in restored:
            restored[value] = prims.copy(moved[value], value.strides if value.tensor.is_dense else _packed(value))
        return restored.get(value, value)

    with builder, assuming(graph.assumptions):
        for position, original in enumerate(graph.nodes):
            builder.source = original.source
            node = replace_inputs(original, moved)
            if node.op.name in _COPIES and not node.executor and _leaves_channels_last(node):
                moved[original.output] = node.args[0]
                continue
            if position in convolutions:
                x = node.args[0]
                if needs_channels_last(node) and x.strides[1] != 1:
                    node = evolve(node, args=(prims.copy(x, dense_strides(x.shape, CHANNELS_LAST)), *node.args[1:]))
                layouts = [dense_strides(node.output.shape, CHANNELS_LAST)]
            elif node is original:
                layouts = []
            elif not (layouts := _layouts_after(node)):
                node = replace_inputs(original, {value: restore(value) for value in original.inputs})
            for value, strides in zip(node.outputs, layouts, strict=False):
                if strides != value.strides:
                    moved[value] = Value(value.name, evolve(value.tensor, strides=strides))
            builder.append(evolve(node, outputs=tuple(moved.get(v, v) for v in node.outputs)) if layouts else node)
        outputs = [restore(value) for value in graph.outputs]
    return graph if len(restored) > (len(convolutions) + 1) // 2 else builder.finish(outputs)


def _leaves_channels_last(copy: Node) -> bool:
    return is_channels_last(copy.args[0]) and not is_channels_last(copy.output)


def _layouts_after(node: Node) -> list[tuple[Dim, ...]]:
    """The strides of the outputs of a node whose operands have moved. Empty if it needs them as they were."""
    rule = type_rule.find(node.op)
    if rule is None or node.executor or node.has_effect or node.op.name.startswith(_LAYOUT_MATTERS):
        return []
    try:
        result = rule(*node.args)
    except (Undecided, IRError):
        return []
    kinds = result if isinstance(result, tuple | list) else (result,)
    if len(kinds) != len(node.outputs) or not all(isinstance(kind, TensorType) for kind in kinds):
        return []
    if any(kind.shape != value.shape for kind, value in zip(kinds, node.outputs, strict=True)):
        return []
    images = {value.shape for value in node.inputs if value.is_tensor and is_channels_last(value)}
    return [
        dense_strides(kind.shape, CHANNELS_LAST) if kind.shape in images and not node.aliases else kind.strides
        for kind in kinds
    ]


def _packed(value: Value) -> tuple[Dim, ...]:
    return dense_strides(value.shape, value.tensor.order)
