"""Scaled dot-product attention and its gradients: which calls the library takes, and as which kernel."""

import math
from typing import Any

import torch

from sferic.executors.cpu.library import attention_few
from sferic.executors.cpu.library.fused import Fused, mask_reader, reader, writer
from sferic.executors.cpu.library.sources import (
    FLOATS,
    LANES,
    PANEL,
    c_call,
    has_matrix_unit,
    has_wide_vectors,
    unit,
)
from sferic.executors.cpu.native import CCall, Scratch, constant
from sferic.ir.facts import known_at_least
from sferic.ir.graph import Node
from sferic.ir.ops.layouts import broadcasts_plainly, ceil_div, expanded_strides
from sferic.ir.sizes import Dim
from sferic.ir.values import Value

_PLAIN = "aten.scaled_dot_product_attention.default"
_WITH_LOGSUMEXP = "aten._scaled_dot_product_flash_attention_for_cpu.default"
_BACKWARD = "aten._scaled_dot_product_flash_attention_for_cpu_backward.default"
OPS = (_PLAIN, _WITH_LOGSUMEXP, _BACKWARD)

_KEYS = constant("attention.h", "KEYS")
_FORWARD_QUERIES, _BACKWARD_QUERIES = constant("attention.c", "QUERIES"), constant("attention_backward.c", "QUERIES")
_ABSENT = (None,) * 6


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
    if query.dtype not in FLOATS or any(x.dtype != query.dtype for x in (key, value)):
        return f"it has no kernel for {query.dtype}"
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        return f"it has no kernel for a mask of {mask.dtype}"
    if not has_wide_vectors() or has_matrix_unit(query.dtype):
        return "torch's library is tuned for this processor"
    # Backward subtracts forward's logsumexp from the scores, so both must round them alike: they go to one library.
    is_starved = isinstance(batch, int) and batch * key_heads < min(torch.get_num_threads(), batch * heads)
    if is_starved and node.op.name != _PLAIN:
        return "too few heads have keys of their own to keep the threads busy"

    words: list[Any] = [batch, heads, heads // key_heads, queries, keys, depth, value_depth, scale]
    words += [node.argument("is_causal"), *_read(query), *_read(key), *_read(value)]
    words += [mask, *expanded_strides(mask, (batch, heads, queries, keys)), mask_reader(mask)] if mask else _ABSENT
    features, widest = _padded(depth) + _padded(value_depth), _padded(max(depth, value_depth), PANEL)
    floats = _padded(keys) * features + PANEL * max(widest, _KEYS)
    if node.op.name != _BACKWARD:
        out, *logsumexp = node.outputs
        words += [*_written(out), *(_read(*logsumexp) if logsumexp else _ABSENT)]
        return _call("attention", floats + _KEYS * PANEL + _FORWARD_QUERIES * features, words)
    words += [word for name in ("out", "logsumexp", "grad_out") for word in _read(node.argument(name))]
    grad_query, *others = node.outputs
    words += [*_written(grad_query), *(word for x in others for word in (x, *x.strides, writer(x)))]
    floats += _padded(keys) * features + _BACKWARD_QUERIES * (2 * _KEYS + 5 * widest)
    return _call("attention_backward", floats, words)


def _read(x: Value) -> list[Any]:
    """An `operand` of attention.h. The logsumexp has no axis for features."""
    return [x, *(*x.strides, 0)[:4], reader(x)]


def _written(x: Value) -> list[Any]:
    return [x, *x.strides, None if x.dtype == torch.float32 else writer(x)]


def _padded(size: Any, multiple: int = LANES) -> Any:
    return ceil_div(size, multiple) * multiple


def _call(name: str, floats: Dim, words: list[Any]) -> CCall:
    return c_call(name, unit("panels"), Scratch(4 * floats, per_thread=True), floats, *words)
