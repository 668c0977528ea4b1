"""Convolution and its gradients: which calls the library takes, in what form, and as which kernel."""

import torch
from attrs import evolve

from sferic.executors.cpu.library import pairs
from sferic.executors.cpu.library import weight_gradient as gradient_kernel
from sferic.executors.cpu.library.filters import POINTS, Filters, tiles_of
from sferic.executors.cpu.library.fused import Fused
from sferic.executors.cpu.library.images import (
    channels_last,
    has_adjacent_channels,
    images,
    images_of,
    in_pairs,
    is_channels_last,
)
from sferic.executors.cpu.library.sources import (
    LANES,
    PANEL,
    Packing,
    c_call,
    has_matrix_unit,
    has_wide_vectors,
    unit,
)
from sferic.executors.cpu.native import CCall, Scratch, constant
from sferic.ir.builder import Builder
from sferic.ir.facts import known_at_least
from sferic.ir.graph import Graph, Node, users
from sferic.ir.operators import Op, active_builder, aten, prims
from sferic.ir.ops.layouts import along
from sferic.ir.ops.promotion import HALVES
from sferic.ir.ops.terms import Term, cast, reshape, term
from sferic.ir.ops.windows import CONVOLUTIONS, Convolution, weight_gradient
from sferic.ir.sizes import Dim
from sferic.ir.types import dense_strides, size_hint
from sferic.ir.values import Value

OPS = tuple(name for name in CONVOLUTIONS if "3d" not in name)
_BACKWARD = aten.convolution_backward.default

_BAND, _MOST_COLUMNS, _BLOCK_FLOATS = (constant("convolution.c", n) for n in ("BAND", "MOST_COLUMNS", "BLOCK_FLOATS"))
_CHANNELS, _FEW_TILES, _MANY_TILES = (constant("winograd.c", n) for n in ("CHANNELS", "FEW_TILES", "MANY_TILES"))
_MOST_TAPS = 4096  # a kernel lists them on its stack
_FEWEST_IN_GROUP = 4  # filters, or channels if each has its own
_FEWEST_TO_TRANSFORM = 32  # with fewer channels, the transforms cost a convolution what the products save


def takes(node: Node) -> bool:
    """Whether the node is a convolution or its backward, which the library will run once it has its form and layout."""
    return (node.op.name in OPS or node.op == _BACKWARD) and not node.executor and not isinstance(_settings(node), str)


def _settings(node: Node) -> Convolution | str:
    """Those of one of OPS or of its backward, or why torch's library should run it."""
    is_backward = node.op == _BACKWARD
    x, weight = node.args[is_backward:][:2]
    given = Convolution(*node.args[4:10]) if is_backward else CONVOLUTIONS[node.op.name](*node.args[3:])
    if x.device.type != "cpu" or x.dtype not in (torch.float32, *HALVES):
        return f"it has no kernels for {x.dtype} on {x.device}"
    if not has_wide_vectors() or has_matrix_unit(x.dtype):
        return "torch's library is tuned for this processor"
    if x.ndim != weight.ndim or x.ndim not in (3, 4):
        return "it has no batch, or three dimensions"
    if weight.type.symbols or type(given.groups) is not int or (full := given.spelled_out(weight)) is None:
        return "the weight varies in size, or the two sides of an axis are padded differently"
    result = node.args[0] if is_backward else node.output
    counts = (*x.shape, *weight.shape, *result.shape, *full.stride, *full.dilation)
    if not all(known_at_least(count, 1) for count in counts):
        return "an operand may be empty, or a stride or dilation not positive"
    if not all(known_at_least(number, 0) for number in full.padding):
        return "its padding may be negative"
    # The type rule has guarded a user's. That of a gradient is sound, although there may be no proof.
    extras = zip(full.output_padding, full.stride, strict=True) if full.transposed else ()
    if any(known_at_least(-1, extra) or known_at_least(extra, stride) for extra, stride in extras):
        return "its output padding is negative, or a stride or more"
    filters = Filters.of(weight, full)
    if filters.taps > _MOST_TAPS or (full.groups != 1 and filters.count < _FEWEST_IN_GROUP):
        return "the window is huge, or a group would leave most of a vector idle"
    return full


def _paired_filters(node: Node) -> Filters | None:
    """Those of one of OPS, if it is multiplied in pairs."""
    settings = _settings(node) if node.op.name in OPS else None
    filters = Filters.of(node.args[1], settings) if isinstance(settings, Convolution) else None
    return filters if filters and filters.are_paired else None


# Forms. The kernels take float32 or pairs of bfloat16, and compute each gradient by itself.


def in_kernel_forms(graph: Graph) -> Graph:
    """Rewrite narrow convolutions, and all backward ones. The casts and the sum for a bias then fuse with other ops."""
    read_at, dropped = users(graph), set[int]()

    def only_reader(value: Value, op: Op) -> Node | None:
        at, *others = read_at[value] or [len(graph.nodes)]
        is_sole = not others and at < len(graph.nodes) and graph.nodes[at].op == op and not graph.nodes[at].executor
        return graph.nodes[at] if is_sole else None

    def final(value: Value) -> Value:
        """A gradient that is only copied into another layout, or reshaped and made contiguous, is made that way."""
        view = only_reader(value, prims.reshape)
        copy = only_reader(view.output if view else value, prims.copy)
        if copy is None or (view and not copy.output.tensor.is_contiguous):
            return value
        dropped.update(read_at[value], read_at[copy.args[0]])
        return copy.output

    with Builder.like(graph) as builder:
        for position, node in enumerate(graph.nodes):
            builder.source = node.source
            if node.op == _BACKWARD and takes(node):
                _emit_gradients(node, final(node.outputs[1]))
            elif node.op.name in OPS and node.output.dtype in HALVES and takes(node) and not _paired_filters(node):
                wide = [x and cast(x, torch.float32) for x in node.args[:3]]
                _define(node.output, Op(node.op.name)(*wide, *node.args[3:]))
            elif position not in dropped:
                builder.append(node)
    return builder.finish(graph.outputs)


def _emit_gradients(node: Node, by_weight: Value) -> None:
    """The input's gradient is a convolution too, transposed if the original is not."""
    settings, (by_input, _, by_bias) = _settings(node), node.outputs
    assert isinstance(settings, Convolution)
    grad, x, weight = node.args[:3]
    wide = cast(grad, torch.float32)
    if by_bias.is_tensor:
        _define(by_bias, aten.sum.dim_IntList(wide, (0, *range(2, x.ndim))))
    if by_weight.is_tensor:
        pair = (cast(x, torch.float32), wide) if settings.transposed else (wide, cast(x, torch.float32))
        is_last = by_weight.shape == weight.shape and is_channels_last(by_weight) and x.dtype is torch.float32
        strides = channels_last(weight.shape) if is_last else dense_strides(weight.shape)
        result = weight_gradient(*pair, weight.shape, strides, *settings[:3], settings.groups)
        _define(by_weight, reshape(result, by_weight.shape), exactly=True)
    if by_input.is_tensor:
        axes = zip(x.shape[2:], grad.shape[2:], weight.shape[2:], *settings[:3], strict=True)
        # The pixels at the end of each axis that no window has reached.
        extra = [n - 1 - (outs - 1) * step + 2 * pad - gap * (taps - 1) for n, outs, taps, step, pad, gap in axes]
        extra = [0] * len(extra) if settings.transposed else extra
        reverse = settings._replace(transposed=not settings.transposed, output_padding=tuple(extra))
        # The type rule couldn't always prove these sizes from symbolic ones.
        operands = (grad, weight) if Filters.of(weight, reverse).are_paired else (wide, cast(weight, torch.float32))
        args, kind = (*operands, None, *reverse), evolve(by_input.tensor, dtype=operands[0].dtype)
        _define(by_input, active_builder().emit_typed(aten.convolution.default, args, [kind]).output)


def _define(value: Value, result: Value, exactly: bool = False) -> None:
    """Let the node that was just emitted for `result` define `value`, after a cast or a copy if it needs one."""
    if result.dtype != value.dtype:
        prims.cast(result, value.dtype)
    elif exactly and not result.tensor.has_strides(value.strides):
        prims.copy(result, value.strides)
    nodes = active_builder().nodes
    nodes[-1] = evolve(nodes[-1], outputs=(value,))


def operand_layouts(node: Node) -> dict[int, tuple[Dim, ...]]:
    """By position, the strides of the copies that one of RULES' nodes needs of its operands."""
    if filters := _paired_filters(node):
        layouts = channels_last(node.args[0].shape), dense_strides(filters.weight.shape, filters.paired_order)
        return {at: strides for at, strides in enumerate(layouts) if not node.args[at].tensor.has_strides(strides)}
    count = 2 if node.op == weight_gradient else 1
    wanted = {at: channels_last(x.shape) for at, x in enumerate(node.args[:count]) if not has_adjacent_channels(x)}
    if count == 1 and not (node.args[1].tensor.is_contiguous or is_channels_last(node.args[1])):
        wanted[1] = dense_strides(node.args[1].shape)
    return wanted


# Kernels.


def _lower(node: Node, fused: Fused) -> CCall | str:
    settings, (x, weight, bias), out = _settings(node), node.args[:3], node.output
    if isinstance(settings, str):
        return settings
    if not is_channels_last(out):
        return "the result is not channels-last"

    def add_bias(sums: Value) -> Value:
        return (Term(sums) + term(reshape(bias, along(1, out.shape[1], out.ndim)))).value

    filters, panels, read = Filters.of(weight, settings), unit("panels"), x
    if filters.are_paired:
        filters, panels = filters.in_pairs(), pairs.panels("BFLOAT16_PAIRS")
        read = in_pairs(x, (0, *range(2, x.ndim), 1))
    elif x.dtype != torch.float32:
        return f"its kernels for these filters are for float32, not {x.dtype}"
    words = [panels, fused.epilogue(bias and add_bias), x, *images_of(read)[1:]]
    words += [*images(None, out.shape, channels_last(out.shape)), weight, *filters.words()[1:], settings.transposed]
    own = _BAND * (_MOST_COLUMNS + 16) + max(_BLOCK_FLOATS, filters.taps * filters.channels * PANEL)
    if not filters.suit_winograd(x, out, _FEWEST_TO_TRANSFORM):
        depthwise = unit("depthwise") if filters.is_depthwise else None
        return c_call("convolution", *words, Scratch(4 * own, per_thread=True), own, depthwise, fused.packed)

    shares_filters = size_hint(tiles_of(out)) > filters.count or filters.groups > 1
    if shares_filters:
        shared: Dim = 0 if fused.packed else _transformed_floats(filters)
        own = max(own, POINTS * (_FEW_TILES * (max(filters.channels, _CHANNELS) + PANEL) + 2 * LANES))
    else:
        shared = POINTS * (tiles_of(out) * (filters.channels + LANES) + LANES)
        own = max(own, POINTS * ((_CHANNELS + _MANY_TILES) * PANEL + 2 * LANES))
    words += [Scratch(4 * own, per_thread=True), own, None, None]
    return c_call("winograd", *words, unit("convolution"), shares_filters, Scratch(4 * shared), fused.packed)


def packing(node: Node) -> Packing | None:
    """What the kernel keeps of a frozen weight: its panels, or their transforms."""
    settings, (x, weight) = _settings(node), node.args[:2]
    assert isinstance(settings, Convolution)
    layout, filters = f"{settings.groups} {settings.transposed}", Filters.of(weight, settings)
    filters = filters.in_pairs() if filters.are_paired else filters
    if filters.suit_winograd(x, node.output, _FEWEST_TO_TRANSFORM):
        return Packing(weight, f"winograd {layout}", _transformed_floats(filters))
    return Packing(weight, f"convolution {layout}", filters.panels * filters.taps * filters.channels * PANEL)


def _transformed_floats(filters: Filters) -> int:
    return POINTS * filters.panels * (filters.channels * PANEL + 4 * LANES)


RULES = {**dict.fromkeys(OPS, _lower), weight_gradient.name: gradient_kernel.lower}
