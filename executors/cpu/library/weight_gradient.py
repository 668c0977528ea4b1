"""The gradient of a convolution's weight: how its kernel cuts the work into tasks, and the memory that those need."""

import math

from sferic.executors.cpu.library.filters import POINTS, Filters
from sferic.executors.cpu.library.fused import Fused
from sferic.executors.cpu.library.images import images_of
from sferic.executors.cpu.library.sources import LANES, PANEL, c_call, unit
from sferic.executors.cpu.native import CCall, Scratch, constant
from sferic.ir.graph import Node
from sferic.ir.ops.windows import Convolution

_CHUNK, _TILES = constant("weight_gradient.c", "CHUNK"), constant("winograd_gradient.c", "TILES")
_ENOUGH_TASKS = 32
# The most that a task has. A row of its sums is one tap of one channel.
_FILTERS, _CHANNELS, _ROWS = 128, 96, 288


def lower(node: Node, fused: Fused) -> CCall:
    (grad, x, _, _, stride, padding, dilation, groups), out = node.args, node.output
    filters = Filters.of(out, Convolution(stride, padding, dilation, False, (), groups))
    is_tiled = filters.suit_winograd(x, grad, fewest=LANES) and filters.count % LANES == 0
    down, count = _parts(filters.count, _FILTERS)
    across, channels = _parts(filters.channels, min(max(LANES, _ROWS // filters.taps), _CHANNELS))
    slabs = math.ceil(_ENOUGH_TASKS / (filters.groups * down * across))

    # After the sums come a panel and the strips of weight_gradient.c, or the planes of winograd_gradient.c.
    pitch = (count if filters.is_depthwise else channels) + LANES
    direct = (_CHUNK + 2) * PANEL + filters.taps * _CHUNK * pitch
    tiled = POINTS * (_TILES * (channels + PANEL) + channels * PANEL + 3 * LANES) if is_tiled else 0
    own = (count + PANEL) * (filters.taps * channels + LANES) + max(direct, tiled)
    own += -own % LANES

    words = [unit("panels"), *images_of(x), *images_of(grad), *filters.words(), count, channels, slabs]
    words += [Scratch(4 * (slabs - 1) * out.tensor.numel), Scratch(4 * own, per_thread=True), own]
    words += [unit("depthwise") if filters.is_depthwise else None, unit("winograd_gradient") if is_tiled else None]
    return c_call("weight_gradient", *words)


def _parts(count: int, most: int) -> tuple[int, int]:
    """How many nearly equal parts to cut `count` into, and their size. All but the last are whole vectors."""
    parts = math.ceil(count / most)
    return parts, min(count, math.ceil(count / parts / LANES) * LANES)
