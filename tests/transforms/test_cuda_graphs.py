"""Which nodes the CUDA-graph pass captures. The graphs are typed for CUDA, and never run."""

import pytest
import torch

from sferic.ir import TensorType, aten, prims, verify
from sferic.ir.builder import Builder
from sferic.ir.operators import Op
from sferic.ir.types import ObjectType, ScalarType
from sferic.transforms.cuda_graphs import capture_cuda_graphs, obstacles

GPU, OTHER_GPU, CPU = torch.device("cuda", 0), torch.device("cuda", 1), torch.device("cpu")


def graph_of(function, device=GPU):
    with Builder() as builder:
        x = builder.input(TensorType.dense(torch.float32, (4, 4), device), "x")
        return builder.finish([function(x, builder)])


def outline_of(graph):
    """The ops in order, with those of each region in a list."""
    captured = verify(capture_cuda_graphs(graph))
    return [
        [inner.op.packet for inner in node.op.graph.nodes] if node.op.name == "region.cuda_graph" else node.op.packet
        for node in captured.nodes
    ]


def moved(x, builder, device):
    op = aten._to_copy.default
    args = (x, None, None, device, None, False, None)
    return builder.emit_typed(op, args, [TensorType.dense(x.dtype, x.shape, device)]).output


def test_a_graph_without_cuda_tensors_is_left_as_it_is():
    graph = graph_of(lambda x, _: aten.sin(x) + 1, CPU)
    assert capture_cuda_graphs(graph) == graph
    assert not list(obstacles(graph))


def test_work_that_does_not_wait_for_the_host_shares_one_region():
    def function(x, builder):
        first = aten.sin(x)
        from_host = moved(prims.full((4, 4), 1.0, torch.float32, CPU), builder, GPU)
        return first + from_host

    assert outline_of(graph_of(function)) == ["prims.full", "aten._to_copy", ["aten.sin", "aten.add"]]


def test_a_trip_to_the_host_cuts_a_region_but_not_what_is_beside_it():
    def function(x, builder):
        back = moved(aten.exp(moved(aten.sin(x), builder, CPU)), builder, GPU)
        return back + aten.cos(x)

    assert outline_of(graph_of(function)) == [
        ["aten.sin", "aten.cos"],
        "aten._to_copy",
        "aten.exp",
        "aten._to_copy",
        ["aten.add"],
    ]


def test_each_gpu_has_regions_of_its_own():
    graph = graph_of(lambda x, builder: aten.cos(moved(aten.sin(x), builder, OTHER_GPU)))
    assert outline_of(graph) == [["aten.sin"], "aten._to_copy", ["aten.cos"]]


def test_views_alone_are_not_worth_a_region():
    assert outline_of(graph_of(lambda x, _: aten.t(x))) == ["aten.t"]


def test_indexing_by_numbers_is_captured():
    graph = graph_of(lambda x, _: aten.index_put(x, [prims.iota(4, torch.int64, GPU)], x))
    assert outline_of(graph) == [["prims.iota", "aten.index_put"]]


def test_fused_attention_is_captured_although_it_returns_sizes():
    def function(x, _):
        heads = aten.reshape(x, (1, 1, 2, 8))
        return aten._scaled_dot_product_flash_attention(heads, heads, heads)[0]

    assert outline_of(graph_of(function)) == [["aten.reshape", "aten._scaled_dot_product_flash_attention"]]


@torch.library.custom_op("sferic_tests::waits_for_the_host", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def waits_for_the_host(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


def same_type(op, *args):
    return lambda x, builder: builder.emit_typed(op, (x, *args), [x.type]).output


def with_a_generator(x, builder):
    return builder.emit_typed(aten.bernoulli.default, (x, builder.input(ObjectType(), "generator")), [x.type]).output


OBSTACLES = {
    "size depends on data": lambda x, _: aten.nonzero(x) + 1,
    "wait for the GPU": lambda x, _: aten.index_put(x, [x > 0], prims.full((), 0.0, x.dtype, GPU)),
    "wait for the": same_type(aten.linalg_inv.default),
    "wait": same_type(Op("sferic_tests.waits_for_the_host.default")),
    "host wait": lambda x, builder: builder.emit_typed(aten.is_nonzero.default, (x,), [ScalarType(bool)]).output,
    "Python object": with_a_generator,
    "one GPU alone": lambda x, _: x * prims.full((), 2.0, x.dtype, CPU),
    "isn't static": lambda x, _: aten.copy_(x, aten.sin(x)),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_cannot_be_captured_stays_outside_with_its_reason(reason):
    graph = graph_of(OBSTACLES[reason])
    found = list(obstacles(graph))
    assert found
    assert all(reason in text for _, text in found)
    assert {node for node, _ in found} <= set(capture_cuda_graphs(graph).nodes)
