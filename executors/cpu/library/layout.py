"""Propagating the channels-last layout from each convolution through the ops that follow it."""

from collections.abc import Set

from attrs import evolve

from sferic.executors.cpu.library.convolution import CHANNELS_LAST, is_channels_last, needs_channels_last
from sferic.ir.builder import Builder
from sferic.ir.definitions import type_rule
from sferic.ir.errors import IRError, Undecided
from sferic.ir.facts import assuming
from sferic.ir.graph import Graph, Node
from sferic.ir.operators import prims
from sferic.ir.rewriting import replace_inputs
from sferic.ir.sizes import Dim
from sferic.ir.types import TensorType, dense_strides
from sferic.ir.values import Value

# Their results are pinned to a layout, or depend on their operand's.
_LAYOUT_MATTERS = ("memory.", "prims.copy", "aten.as_strided", "aten.view.dtype", "aten.view_as_")
_COPIES = ("aten.contiguous.default", "aten.clone.default")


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
