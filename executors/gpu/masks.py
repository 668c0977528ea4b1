"""Converting an attention mask once, for all the layers that share it."""

import collections
import math
from collections.abc import Callable, Hashable

import torch
from attrs import evolve

from sferic.ir.graph import Graph, Node
from sferic.ir.operators import active_builder
from sferic.ir.ops.attention import additive_mask
from sferic.ir.ops.terms import Term, where
from sferic.ir.rewriting import rewrite
from sferic.ir.values import Value, argument_key

ATTENTION = "aten.scaled_dot_product_attention.default"
# Beside a key whose mask is above `SHOWN`, one below `HIDDEN` has a share of exactly 0, unless scores overflow.
HIDDEN, SHOWN = -(2.0**127), -(2.0**64)


def convert_masks(graph: Graph, device_type: str, takes: Callable[[Node], bool]) -> Graph:
    """torch's kernels would each make numbers from bools. Ours, which `takes` tells, skip only `-inf` and False."""

    def mask_of(node: Node) -> Value | None:
        is_open = node.op.name == ATTENTION and node.executor is None and node.output.device.type == device_type
        return node.args[3] if is_open else None

    counts = collections.Counter(mask for mask in map(mask_of, graph.nodes) if mask is not None)
    if not counts:
        return graph
    converted: dict[Hashable, Value | None] = {}

    def convert(node: Node) -> tuple[Value, ...] | None:
        if node.is_barrier:
            converted.clear()
        if (mask := mask_of(node)) is None:
            return None
        # All that the choice of a kernel depends on.
        key = mask, tuple((x.dtype, x.shape, x.strides[-1]) for x in node.args[:3]), argument_key(node.args[4:])
        if key not in converted:
            if takes(node):
                converted[key] = _with_infinities(mask)
            else:
                converted[key] = additive_mask(*node.args) if counts[mask] > 1 else None
        if converted[key] is None:
            return None
        return active_builder().append(evolve(node, args=(*node.args[:3], converted[key], *node.args[4:]))).outputs

    return rewrite(graph, convert)


def _with_infinities(mask: Value) -> Value | None:
    """Many models hide a key by the lowest finite number, so that a query that sees none attends to all alike."""
    if mask.dtype not in (torch.float32, torch.bfloat16) or not mask.ndim or mask.shape[-1] == 1:
        return None
    bias = Term(mask)
    return where((bias < HIDDEN) & (bias.amax((mask.ndim - 1,)) > SHOWN), -math.inf, bias).value
