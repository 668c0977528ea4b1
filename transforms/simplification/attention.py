"""Sparing attention the masks and the copies of keys that it can do without."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from attrs import evolve

from sferic.ir.graph import Node
from sferic.ir.private.switches import restricts_attention
from sferic.ir.values import Value
from sferic.transforms.simplification.algebra import BROADCASTS, RESHAPES, Producers

ATTENTION = "aten.scaled_dot_product_attention.default"


def lighter_attention(node: Node, producers: Producers, known: Mapping[Value, Any]) -> Node:
    query, key, value, mask, dropout, causal, scale, grouped = node.args
    on_cpu = query.device.type == "cpu"
    if not on_cpu and (dropout != 0 or restricts_attention()):
        return node  # other arguments may need another kernel, which draws other numbers or is turned off
    # A triangular mask stays: it lets a NaN among the later keys through, where `is_causal` would not.
    if mask in known and causal is False and _is_open(known[mask]):
        mask = None
    # On a GPU only the flash kernels take groups; the others would leave the work to the slowest one.
    if query.ndim == 4 and (on_cpu or (mask is None and query.dtype.itemsize == 2)):
        keys, values = _unrepeated(key, producers), _unrepeated(value, producers)
        if keys and values and keys.shape[1] == values.shape[1] and key.shape[1] == value.shape[1] == query.shape[1]:
            key, value, grouped = keys, values, True
    return evolve(node, args=(query, key, value, mask, dropout, causal, scale, grouped))


def _is_open(mask: torch.Tensor) -> bool:
    for axis, stride in enumerate(mask.stride()[:-2]):
        if stride == 0:
            mask = mask.narrow(axis, 0, min(1, mask.shape[axis]))
    return bool((mask if mask.dtype is torch.bool else mask == 0).all())


def _unrepeated(heads: Value, producers: Producers) -> Value | None:
    """The tensor whose heads, each repeated in place, make up this one."""
    node = producers.get(heads)
    if node is None or heads.ndim != 4:
        return None
    if node.op.name == "aten.repeat_interleave.self_int" and node.args[2] in (1, -3):
        return node.args[0]  # type: ignore[no-any-return]
    chain = []
    for packets in (RESHAPES, BROADCASTS, RESHAPES):
        if node is None or node.op.packet not in packets or node.args[0].dtype != heads.dtype:
            return None
        chain.append(node.args[0])
        node = producers.get(node.args[0])
    repeated, spaced, source = chain
    if source.ndim != 4 or repeated.ndim != 5:
        return None
    (batch, groups, *rest), copies = source.shape, repeated.shape[2]
    expected = (batch, groups, 1, *rest), (batch, groups, copies, *rest), (batch, groups * copies, *rest)
    return source if (spaced.shape, repeated.shape, heads.shape) == expected else None
