"""The part of the `triton` executor that serves decoding, where a step has a few rows and many small launches.

This file has its share in each of the executor's steps. The work is in:

- `products.py`, `product_groups.py` and `product_writer.py`: matrix products, with a prologue and an epilogue.
- `attention.py` and `attention_writer.py`: attention.
- `cache_writes.py`: a cache's new row, stored by the kernel that computes it.
- `bundles.py`: kernels that share a launch.
"""

from collections.abc import Callable
from typing import Any

import torch

from sferic.executors.fusion import lower
from sferic.executors.gpu import GpuExecutor, tuning
from sferic.executors.gpu.launcher import GpuLauncher
from sferic.executors.gpu.masks import ATTENTION
from sferic.executors.gpu.source import KernelSource
from sferic.executors.gpu.tiling import GpuSchedule, LoopSchedule, Tile
from sferic.executors.triton.attention import AttentionStage, declines_attention, lower_attention, wrap_attention
from sferic.executors.triton.attention_writer import write_attention
from sferic.executors.triton.bundles import BundleSchedule, BundleStage, defer_counters, write_bundle
from sferic.executors.triton.cache_writes import merge_cache_writes, wrap_cache_writes
from sferic.executors.triton.multi_tensor import MultiTensorStage, write_multi_tensor
from sferic.executors.triton.product_groups import wrap_products
from sferic.executors.triton.product_writer import ProductSchedule, writer_for
from sferic.executors.triton.products import declines_product, lower_product, product_of
from sferic.ir.facts import assuming
from sferic.ir.graph import Graph, Node
from sferic.ir.reference import evaluate
from sferic.ir.regions import Region, RunRegion
from sferic.ir.rewriting import Pass
from sferic.ir.types import TensorType, size_hint

FEW_ROWS = 4  # with more, a product of plain weights needs more instructions than the wait for memory hides


def covers(node: Node) -> bool:
    return node.op.name == ATTENTION or product_of(node) is not None


def declines(node: Node) -> str | None:
    product = product_of(node)
    return declines_attention(node) if product is None else declines_product(product, node.output)


def fuse(graph: Graph, executor: GpuExecutor, fuse_primitives: Pass) -> Graph:
    name = executor.name
    with assuming(graph.assumptions):
        graph = wrap_products(graph, name, _judge(executor))
        graph = wrap_attention(wrap_cache_writes(graph, name), name)
        return defer_counters(merge_cache_writes(fuse_primitives(graph), name), name)


def _judge(executor: GpuExecutor) -> Callable[[Node], bool]:
    """The function that says whether a product of plain weights is better generated than left to cuBLAS."""
    winners: dict[GpuSchedule, bool] = {}

    def beats_library(node: Node) -> bool:
        graph = _graph(node)
        product, stage = product_of(graph.nodes[0]), lower_product(graph)
        assert product is not None
        if stage is None or not executor.tune or node.symbols:
            return stage is not None and size_hint(product.rows) <= FEW_ROWS
        if (key := ProductSchedule(stage)) not in winners:
            winners[key] = _wins_race(node, GpuLauncher(executor, node, key))
        return winners[key]

    return beats_library


def _wins_race(node: Node, launcher: GpuLauncher) -> bool:
    """cuBLAS also pays for one small launch, which the ops beside a product would need at the least."""
    graph, device = _graph(node), launcher.device
    args = [_zeros(value.tensor) for value in graph.inputs]

    def generated() -> None:
        launcher(*args)

    def library() -> None:
        evaluate(graph, *args)[0].neg_()

    problem = f"against cuBLAS on {launcher.hardware}\n{launcher.sources_for_size_hints()[0].text}"
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        return tuning.fastest(problem, [generated, library], device) == 0


def _zeros(kind: TensorType) -> torch.Tensor:
    memory = torch.zeros(size_hint(kind.byte_span), dtype=torch.uint8, device=kind.device).view(kind.dtype)
    return memory.as_strided(list(map(size_hint, kind.shape)), list(map(size_hint, kind.strides)))


def _graph(node: Node) -> Graph:
    assert isinstance(node.op, Region)
    return node.op.graph


def schedule(node: Node) -> GpuSchedule:
    graph = _graph(node)
    if isinstance(node.op, RunRegion):
        return MultiTensorStage.of(graph, schedule) or BundleSchedule.of(graph, schedule)
    if not any(map(covers, graph.nodes)):
        return LoopSchedule(lower(node))
    if graph.nodes[-1].op.name == ATTENTION:
        found: GpuSchedule | None = lower_attention(graph)
    else:
        found = None if (stage := lower_product(graph)) is None else ProductSchedule(stage)
    assert found is not None, "a region is made only if it can be lowered"
    return found


def write(stage: Any, tile: Tile) -> KernelSource:
    if isinstance(stage, MultiTensorStage):
        return write_multi_tensor(stage, tile)
    if isinstance(stage, AttentionStage):
        return write_attention(stage, tile)
    return write_bundle(stage, tile) if isinstance(stage, BundleStage) else writer_for(stage)(stage, tile).write()
