"""Scaled dot-product attention and its gradients: which calls the library takes, and as which kernel."""

import math
from typing import Any

import torch

from sferic.executors.cpu.library import attention_few
from sferic.executors.cpu.library.fused import Fused
from sferic.executors.cpu.library.sources import LANES, PANEL, c_call, has_wide_vectors, unit
from sferic.executors.cpu.native import CCall, Scratch, constant
from sferic.ir.facts import known_at_least
from sferic.ir.graph import Node
from sferic.ir.ops.layouts import broadcasts_plainly, expanded_strides
from sferic.ir.sizes import Dim
from sferic.ir.values import Value

_PLAIN = "aten.scaled_dot_product_attention.default"
_WITH_LOGSUMEXP = "aten._scaled_dot_product_flash_attention_for_cpu.default"
_BACKWARD = "aten._scaled_dot_product_flash_attention_for_cpu_backward.default"
OPS = (_PLAIN, _WITH_LOGSUMEXP, _BACKWARD)

_KEYS = constant("attention.h", "KEYS")
_MASK_KINDS = {torch.bool: constant("attention.h", "BOOL_MASK"), torch.float32: constant("attention.h", "FLOAT_MASK")}


def lower(node: Node, fused: Fused) -> CCall | str:
    """The kernel for one of OPS, or why torch's library should run it."""
    query, key, value, mask, scale = map(node.argument, ("query", "key", "value", "attn_mask", "scale"))
    if node.argument("dropout_p") != 0:
        return "it has dropout"
    if any(x.ndim != 4 for x in (query, key, value)) or key.shape[:3] != value.shape[:3]:
        return "the operands are not [batch, head, position, feature]"
    (batch, heads, queries, depth), (_, key_heads, keys, value_depth) = query.shape, value.shape
    if key.shape[0] != batch or not all(isinstance(size, int) for size in (heads, key_heads, depth, value_depth)):
        return "the batch is broadcast, or the heads or features vary"
    if not all(known_at_least(size, 1) for size in (heads, key_heads, keys, depth, value_depth)) or heads % key_heads:
        return "an operand may be empty, or the heads are broadcast"
    if mask is not None and not broadcasts_plainly(mask.shape, (batch, heads, queries, keys)):
        return "the mask may be broadcast along a size that varies, or be larger than the scores"
    if any(x.ndim == 4 and x.strides[-1] != 1 and x.shape[-1] != 1 for x in node.outputs):
        return "the features of a result are not contiguous"
    scale = 1 / math.sqrt(depth) if scale is None else scale if isinstance(scale, Value) else float(scale)
    if attention_few.suits(node):
        return attention_few.lower(node, fused, scale)
    if any(x.dtype != torch.float32 for x in (query, key, value)) or (mask and mask.dtype not in _MASK_KINDS):
        return f"its kernels for this op are for float32, not {query.dtype}"

    if node.op.name == _BACKWARD:
        out, logsumexp = node.argument("out"), node.argument("logsumexp")
    else:
        out, logsumexp = (*node.outputs, None)[:2]
    words: list[Any] = [batch, heads, heads // key_heads, queries, keys, depth, value_depth, scale]
    words += [node.argument("is_causal"), 0 if mask is None else _MASK_KINDS[mask.dtype]]
    words += [word for x in (query, key, value) for word in (x, *x.strides)]
    words += [0] * 5 if mask is None else [mask, *expanded_strides(mask, (batch, heads, queries, keys))]
    words += [out, *out.strides, *([0] * 5 if logsumexp is None else [logsumexp, *logsumexp.strides, 0])]

    if not has_wide_vectors():
        return "torch's library is tuned for this processor"
    # Backward subtracts forward's logsumexp from the scores, so both must round them alike: they go to one library.
    is_starved = isinstance(batch, int) and batch * key_heads < min(torch.get_num_threads(), batch * heads)
    if is_starved and logsumexp is not None:
        return "too few heads have keys of their own to keep the threads busy"
    blocks = 2 * _KEYS * PANEL + keys * LANES * (math.ceil(depth / LANES) + math.ceil(value_depth / LANES))
    if node.op.name != _BACKWARD:
        return c_call("attention", unit("panels"), *_scratch(blocks + (depth + value_depth) * PANEL), *words)
    words += [word for x in (node.argument("grad_out"), *node.outputs) for word in (x, *x.strides)]
    features = math.ceil(max(depth, value_depth) / PANEL) * PANEL
    return c_call("attention_backward", unit("panels"), *_scratch(blocks + 5 * features * PANEL), *words)


def _scratch(floats: Dim) -> tuple[Scratch, Dim]:
    return Scratch(4 * floats, per_thread=True), floats
