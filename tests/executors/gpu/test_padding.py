"""Padding the awkward sizes of matrix products."""

import pytest
import torch
from torch.nn.functional import linear

from sferic import graphs
from sferic.executors.gpu import padding
from sferic.ir.builder import Builder
from sferic.ir.operators import aten
from sferic.ir.types import TensorType
from tests.support.eager import follow_eager
from tests.support.gpu.targets import on_host

pytest.importorskip("triton")
PRODUCTS = {
    "linear": (lambda x, w, b: linear(x, w), [(2, 8, 16), (13, 16), (13,)]),
    "linear_with_bias": (linear, [(16, 11), (13, 11), (13,)]),
    "matmul": (lambda x, w, b: (x @ w).view(-1), [(2, 5, 11), (11, 16), (1,)]),
    "addmm": (lambda x, w, b: torch.addmm(b, x.T, w), [(16, 9), (16, 13), (13,)]),
}


def products(compiled, stage):
    names = ("aten.mm", "aten.addmm", "aten.linear", "aten.matmul")
    return [node for node in graphs(compiled)[stage].walk() if node.op.packet in names]


@pytest.mark.parametrize("name", PRODUCTS)
def test_results_and_gradients_keep_their_values_and_strides(name, monkeypatch):
    monkeypatch.setattr(padding, "LEAST_WORK", 0)
    monkeypatch.setattr(padding, "LEAST_REUSE", 0)
    function, shapes = PRODUCTS[name]
    calls = [tuple(torch.randint(-3, 4, shape).bfloat16().requires_grad_() for shape in shapes) for _ in range(2)]
    compiled = follow_eager(function, calls, tolerance=None, executors=[on_host("triton")])
    assert compiled(*calls[0]).stride() == function(*calls[0]).stride()
    matrices = [x for node in products(compiled, "claim") for x in (*node.inputs, node.output) if x.ndim == 2]
    assert len(matrices) == 9
    assert all(max(x.strides) % 8 == 0 for x in matrices)


@pytest.mark.parametrize(
    ("rows", "words", "dtype", "padded"),
    [
        (4096, 50257, torch.bfloat16, 50264),
        (64, 50257, torch.bfloat16, 50257),
        (4096, 50257, torch.float32, 50257),
        (4095, 32000, torch.float16, 32000),
    ],
)
def test_only_a_product_that_pays_for_the_copies_is_padded(rows, words, dtype, padded):
    with Builder() as builder:
        x, weight = (builder.input(TensorType.dense(dtype, (size, 768)), "x") for size in (rows, words))
        graph = builder.finish([aten.linear(x, weight)])
    result = padding.pad_products(graph, "cpu")
    (product,) = (node for node in result.nodes if node.op.packet in ("aten.mm", "aten.linear"))
    assert product.output.shape == (rows, padded)
    assert result.outputs[0].type == graph.outputs[0].type
