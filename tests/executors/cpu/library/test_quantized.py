"""Torch's products with integer weights."""

import pytest
import torch
from torch import randn

from tests.support.cpu_kernels import checked, compiled, final_graph, library_marks, library_ops
from tests.support.eager import served

pytestmark = [*library_marks, pytest.mark.usefixtures("no_matrix_instructions")]


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def most_elements_made(fast):
    kernels = [node for node in final_graph(fast).walk() if node.op.name in ("region.fusion", "region.library")]
    return max(value.tensor.numel for node in kernels for value in node.outputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 21])
def test_int8_weights(rows, dtype):
    args = randn(rows, 96, dtype=dtype), int8(40, 96), randn(40, dtype=dtype)
    fast = checked(torch._weight_int8pack_mm, *args, tolerance=max(2 * torch.finfo(dtype).eps, 1e-5))
    assert len(library_ops(fast)) == 1 and most_elements_made(fast) < 40 * 96


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "columns"), [(41, 128), (21, 48), (1, 128), (2, 64), (39, 192)])
def test_int4_weights(rows, columns, dtype):
    def product(x, weight, scales):
        return torch.ops.aten._weight_int4pack_mm_for_cpu(x, weight, 32, scales)

    weight = torch.ops.aten._convert_weight_to_int4pack_for_cpu(torch.randint(16, (columns, 96), dtype=torch.int32), 1)
    args = randn(rows, 96, dtype=dtype), weight, randn(3, columns, 2, dtype=dtype)
    fast = checked(product, *args, tolerance=max(2 * torch.finfo(dtype).eps, 1e-5))
    if columns != 48:
        assert len(library_ops(fast)) == 1 and most_elements_made(fast) < columns * 96


LAYOUTS = {
    "rows": int8,
    "columns": lambda rows, columns: int8(columns, rows).T,
    "odd rows": lambda rows, columns: int8(rows, columns + 1)[:, 1:],
}


@pytest.mark.parametrize(
    "layouts", [("rows", "columns"), ("rows", "rows"), ("columns", "odd rows"), ("odd rows", "rows")]
)
@pytest.mark.parametrize("sizes", [(1, 2, 1), (3, 70, 37), (53, 3100, 50)])
def test_int8_by_int8_is_exact(sizes, layouts):
    (rows, depth, columns), (left, right) = sizes, layouts
    a, b = LAYOUTS[left](rows, depth), LAYOUTS[right](depth, columns)
    fast = compiled(torch._int_mm, a, b)
    a[0], b[:, 0] = -128, -127  # past what float32 holds exactly
    a[0, 0] = 1
    assert torch.equal(served(fast, a, b).long(), a.long() @ b.long())
    assert library_ops(fast) == [["_int_mm"]]


def test_int8_by_int8_is_scaled_as_it_is_stored():
    def layer(x, weight, scales):
        return torch._int_mm(x, weight.T).float() * scales

    fast = compiled(layer, int8(20, 64), int8(40, 64), randn(40), dynamic={0: [0]})
    for rows in (2, 33):
        x, weight, scales = int8(rows, 64), int8(40, 64), randn(40)
        # Eager is no reference: its sums saturate if oneDNN is held to AVX2 on a processor with VNNI.
        assert torch.equal(served(fast, x, weight, scales), (x.long() @ weight.long().T).float() * scales)
    assert "mul" in library_ops(fast)[0]
