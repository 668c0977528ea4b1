"""The channels-last layout, carried from each convolution through the ops that follow it.

In training this runs before autograd, so that saved tensors have the layout, and again on forward and on backward.
"""

from attrs import evolve

from sferic.executors.cpu.library import convolution, resampling, volumes
from sferic.executors.cpu.library.images import channels_last, is_channels_last
from sferic.ir import traits
from sferic.ir.builder import Builder
from sferic.ir.definitions import type_rule
from sferic.ir.errors import IRError, Undecided
from sferic.ir.graph import Graph, Node
from sferic.ir.operators import prims
from sferic.ir.ops.memory import depends_on_layout, own
from sferic.ir.ops.windows import weight_gradient
from sferic.ir.rewriting import replace_inputs
from sferic.ir.sizes import Dim
from sferic.ir.types import TensorType, dense_strides
from sferic.ir.values import Value

# Their results are pinned to a layout, depend on their operand's, or are seen by users.
_LAYOUT_MATTERS = ("memory.", "autograd.", "aten.as_strided", "aten.view.dtype", "aten.view_as_")
# In one dimension torch has no such layout, so their type rules don't keep it, as they do in two.
_RESIZING = ("aten.max_pool1d", "aten.cat.", "prims.cat", "aten.pad.", "aten.constant_pad_nd.")
_COPIES = ("aten.contiguous.default", "aten.clone.default")
_IN_GROUPS = (0, 3, 4, 1, 2)  # the order of channels-last images whose channels are split into two axes


def carry_channels_last(graph: Graph, is_pinned: bool) -> Graph:
    """Give the library's convolutions channels-last results. What needs a tensor as it was gets a copy.

    Until the graph `is_pinned`, an `own` copies by itself.
    """
    convolutions = {at for at, node in enumerate(graph.nodes) if _is_convolution(node)}
    shapes = {x.shape for at in convolutions for x in (graph.nodes[at].args[0], graph.nodes[at].output)}
    shapes.update(x.shape for node in graph.nodes if node.op == weight_gradient for x in node.inputs)
    if not shapes:
        return graph
    moved: dict[Value, Value] = {}  # from a value to its counterpart in another layout
    restored: dict[Value, Value] = {}

    def restore(value: Value) -> Value:
        if value in moved and value not in restored:
            strides = value.strides if value.tensor.is_dense else dense_strides(value.shape, value.tensor.order)
            restored[value] = prims.copy(moved[value], strides)
        return restored.get(value, value)

    with Builder.like(graph) as builder:
        for position, original in enumerate(graph.nodes):
            builder.source = original.source
            node, layouts = replace_inputs(original, moved), []
            if node.op.name in _COPIES and not node.executor and _leaves_channels_last(node):
                moved[original.output] = node.args[0]
                continue
            takes_any = node.op in (prims.copy, weight_gradient) or (node.op == own and not is_pinned)
            if position in convolutions or resampling.wants_channels_last(node):
                layouts = [channels_last(node.output.shape)]
            elif not takes_any and (node is not original or _mixes_layouts(node, shapes)):
                layouts = _layouts_after(node)
                node = node if layouts else replace_inputs(original, {x: restore(x) for x in original.inputs})
            for value, strides in zip(node.outputs, layouts, strict=False):
                if strides != value.strides:
                    moved[value] = Value(value.name, evolve(value.tensor, strides=strides))
            builder.append(evolve(node, outputs=tuple(moved.get(v, v) for v in node.outputs)) if layouts else node)
            if (
                node.op in traits.permutes
                and not node.executor
                and _shuffles_channels(result := builder.nodes[-1].output)
            ):
                moved[original.output] = prims.copy(result, dense_strides(result.shape, _IN_GROUPS))
        return builder.finish([restore(value) for value in graph.outputs])


def _is_convolution(node: Node) -> bool:
    return (node.op.name in convolution.OPS and convolution.takes(node)) or volumes.takes(node)


def _leaves_channels_last(copy: Node) -> bool:
    x, out = copy.args[0], copy.output
    is_last = is_channels_last(x) or (x.ndim == 5 and x.tensor.has_strides(dense_strides(x.shape, _IN_GROUPS)))
    return is_last and not x.tensor.has_strides(out.strides) and x.requires_grad == out.requires_grad


def _shuffles_channels(x: Value) -> bool:
    """Whether two axes that were split from adjacent channels have been swapped. Joining them again needs a copy."""
    return x.ndim == 5 and 1 not in x.shape[1:] and x.tensor.has_strides(dense_strides(x.shape, (0, 3, 4, 2, 1)))


def _mixes_layouts(node: Node, shapes: set[tuple[Dim, ...]]) -> bool:
    """Whether a result has another layout than an operand that is channels-last, as an output's gradient can give."""
    others = {out.shape for out in node.outputs if out.is_tensor and out.shape in shapes and not is_channels_last(out)}
    return not node.aliases and any(x.is_tensor and x.shape in others and is_channels_last(x) for x in node.inputs)


def _layouts_after(node: Node) -> list[tuple[Dim, ...]]:
    """The strides of the outputs of a node whose operands have moved. Empty if it needs them as they were."""
    rule = type_rule.find(node.op)
    if rule is None or node.executor or node.has_effect or node.op.name.startswith(_LAYOUT_MATTERS):
        return []
    if depends_on_layout(node) or node.op in traits.reads_address:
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
    if node.op.name.startswith(_RESIZING) and any(len(shape) == 3 for shape in images):
        images = {kind.shape for kind in kinds}
    return [channels_last(kind.shape) if kind.shape in images and not node.aliases else kind.strides for kind in kinds]
