"""Attention for a few queries, as in decoding, together with the `cat` that grows its cache."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from attrs import evolve

from sferic.executors.cpu.library.absorption import library_region
from sferic.executors.cpu.library.fused import Fused
from sferic.executors.cpu.library.sources import LANES, c_call, streaming
from sferic.executors.cpu.native import CCall, Scratch, constant
from sferic.executors.cpu.native.runs import EXECUTOR, VIEWS
from sferic.ir.facts import assuming
from sferic.ir.graph import Graph, Node, users
from sferic.ir.ops.layouts import ceil_div, expanded_strides
from sferic.ir.values import Value

_ATTENTION = "aten.scaled_dot_product_attention.default"
_FEW_QUERIES = 4
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_CHUNK, _BLOCK, _WIDTH = (constant("attention_few.c", name) for name in ("CHUNK", "BLOCK", "WIDTH"))
_MASK_KINDS = {
    dtype: constant("attention_few.c", f"MASK_OF_{name}")
    for dtype, name in ((torch.bool, "BOOLS"), (torch.float32, "FLOATS"), (None, "ELEMENTS"))
}


def suits(node: Node) -> bool:
    """Whether the kernel takes an attention op whose shapes the library accepts."""
    if node.op.name != _ATTENTION:
        return False
    query, key, value, mask = node.args[:4]
    has_types = query.dtype in _DTYPES and query.dtype == key.dtype == value.dtype
    has_mask = mask is None or mask.dtype in (*_MASK_KINDS, query.dtype)
    is_few = isinstance(query.shape[-2], int) and query.shape[-2] <= _FEW_QUERIES
    return has_types and has_mask and is_few and all(x.strides[-1] == 1 for x in (query, key, value))


def lower(node: Node, fused: Fused, scale: float | Value) -> CCall:
    query, key, value, mask = node.args[:4]
    (batch, heads, queries, depth), (_, key_heads, keys, value_depth) = query.shape, value.shape
    rows, stride, width = heads // key_heads * queries, _padded(depth), _padded(value_depth)
    floats = rows * (stride + _CHUNK) + _BLOCK * max(stride, width)
    partials = Scratch(4 * batch * heads * queries * ceil_div(keys, _CHUNK) * (width + LANES))
    words: list[Any] = [Scratch(4 * floats, per_thread=True), floats, partials]
    words += [batch, key_heads, heads // key_heads, queries, keys, scale, node.argument("is_causal")]
    if mask is None:
        words += [0] * 6
    else:
        kind = _MASK_KINDS.get(mask.dtype, _MASK_KINDS[None])
        words += [kind, mask, *expanded_strides(mask, (batch, heads, queries, keys))]
    words += [*_heads(query), *_heads(node.output), *_memory(key, fused), *_memory(value, fused)]
    return streaming(c_call("attention_few", *words), query.dtype, batch * heads * queries * keys * depth)


def _padded(features: int) -> int:
    return features + -features % _WIDTH


def _heads(x: Value | None) -> list[Any]:
    return [0] * 4 if x is None else [x, *x.strides[:3]]


def _memory(x: Value, fused: Fused) -> list[Any]:
    old, new = next((cat.args[0] for cat in fused.front if cat.output == x), (x, None))
    return [x.shape[3], old.shape[2], *_heads(old), *_heads(new), *_heads(x if x in fused.outputs else None)]


def join_caches(graph: Graph, declines: Callable[[Node], str | None]) -> Graph:
    """Merge each `cat([cache, new])` into the attention that reads it, which then copies the cache as it goes by.

    The copy itself must stay: eager's result is dense, so every head moves, and it shares no memory with the old cache.
    """
    cats = {node.output: at for at, node in enumerate(graph.nodes) if _grows_cache(node)}
    if not cats:
        return graph
    read_at = users(graph)
    barriers = [0, *itertools.accumulate(node.is_barrier for node in graph.nodes)]
    nodes = {at: [node] for at, node in enumerate(graph.nodes)}

    def views_before(value: Value, end: int) -> set[int] | None:
        """The nodes before `end` that need the value, if they are mere views, which can wait."""
        found, pending = set(), [value]
        for each in pending:
            for at in read_at[each]:
                if at < end and graph.nodes[at].op.name not in VIEWS:
                    return None
                if at < end:
                    found.add(at)
                    pending.append(graph.nodes[at].output)
        is_needed_there = any(each in graph.nodes[end].inputs for each in pending[1:])
        return None if is_needed_there else found

    with assuming(graph.assumptions):
        for at, node in enumerate(graph.nodes):
            if node.executor != EXECUTOR or not suits(node) or node.argument("is_causal") or declines(node):
                continue
            members: list[Node] = []
            for x in filter(cats.__contains__, node.args[1:3]):
                views = views_before(x, at)
                if views is not None and node.inputs.count(x) == 1 and barriers[cats[x]] == barriers[at]:
                    members += nodes.pop(cats[x])
                    nodes[at] += [view for position in sorted(views) for view in nodes.pop(position)]
            if members:
                outputs = [cat.output for cat in members if set(read_at[cat.output]) != {at}]
                nodes[at][0] = library_region([*members, node], [*outputs, node.output], graph)
    return evolve(graph, nodes=tuple(itertools.chain.from_iterable(nodes.values())))


def _grows_cache(node: Node) -> bool:
    if node.op.name != "prims.cat" or node.executor != EXECUTOR or len(node.args[0]) != 2 or node.args[1] != 2:
        return False
    return all(x.ndim == 4 and x.strides[-1] == 1 for x in (*node.args[0], node.output))
