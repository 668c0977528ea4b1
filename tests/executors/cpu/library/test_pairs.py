"""Products of bfloat16 matrices, on a processor that multiplies them in pairs."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.support.cpu_kernels import (
    assert_matches,
    assert_packed_once,
    checked,
    compiled,
    library_marks,
    library_ops,
    trained,
)
from tests.support.eager import follow_eager, served

pytestmark = [*library_marks, pytest.mark.usefixtures("dot_products")]

STEP = torch.finfo(torch.bfloat16).eps


def randn(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


LAYOUTS = {
    "rows": randn,
    "columns": lambda rows, columns: randn(columns, rows).T,
    "shifted rows": lambda rows, columns: randn(rows, columns + 2)[:, 1:-1],
}


@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", LAYOUTS)
@pytest.mark.parametrize("sizes", [(70, 2, 38), (9, 34, 18), (101, 1570, 150), (211, 66, 1100)])
def test_any_layout_is_within_one_rounding(sizes, left, right):
    rows, depth, columns = sizes
    fast = compiled(torch.mm, LAYOUTS[left](rows, depth), LAYOUTS[right](depth, columns))
    a, b = LAYOUTS[left](rows, depth), LAYOUTS[right](depth, columns)
    assert_close(served(fast, a, b).double(), a.double() @ b.double(), rtol=STEP * 0.51, atol=2e-4)
    assert library_ops(fast) == [["mm"]]


FORMS = {
    "linear and a tail": (lambda x, w, b: F.silu(F.linear(x, w, b)), (2, 11, 40), (70, 40), (70,)),
    "baddbmm": (torch.baddbmm, (5, 1, 21), (5, 13, 10), (5, 10, 21)),
    "heads": (lambda q, k: q.transpose(1, 2) @ k.permute(0, 2, 3, 1), (2, 20, 3, 8), (2, 12, 3, 8)),
    "broadcast": (torch.matmul, (1, 3, 20, 8), (2, 1, 8, 17)),
    "attention": (F.scaled_dot_product_attention, (2, 2, 30, 16), (2, 2, 30, 16), (2, 2, 30, 16)),
}


@pytest.mark.parametrize("name", FORMS)
def test_forms(name):
    function, *shapes = FORMS[name]
    assert len(library_ops(checked(function, *(randn(*shape) for shape in shapes), tolerance=2 * STEP))) == 1


@pytest.mark.parametrize("layout", [lambda w: w, lambda w: w.T.contiguous().T], ids=["rows", "columns"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)
@pytest.mark.parametrize("shape", [(70, 1100), (600, 38)])
def test_a_weight_is_cast_and_scaled_as_it_is_read(shape, dtype, layout):
    def layer(x, weight, scale):
        return F.linear(x, weight.bfloat16() * scale)

    args = randn(21, shape[1]), layout((20 * torch.randn(shape)).to(dtype)), randn(shape[0], 1)
    (ops,) = library_ops(checked(layer, *args, tolerance=STEP))
    assert "cast" in ops


def test_gradients():
    fast = trained(F.linear, randn(3, 14, 40).requires_grad_(), randn(50, 40).requires_grad_(), tolerance=STEP)
    assert len(library_ops(fast)) == 3


def test_any_number_of_rows():
    fast = compiled(F.linear, randn(30, 64), randn(40, 64), dynamic={0: [0]})
    for rows in (2, 8, 9, 333):
        assert_matches(fast, F.linear, randn(rows, 64), randn(40, 64), tolerance=STEP)
    assert library_ops(fast) == [["linear"]]


@pytest.mark.parametrize("sizes", [(30, 33, 40), (9, 4, 16)], ids=["odd", "small"])
def test_torch_keeps_odd_sums_and_small_products(sizes):
    rows, depth, columns = sizes
    assert not library_ops(checked(torch.mm, randn(rows, depth), randn(depth, columns), tolerance=0))


def test_a_frozen_weight_is_packed_once():
    assert_packed_once(F.linear, randn(30, 1600), randn(70, 1600), tolerance=STEP)


def test_a_frozen_weight_whose_pairs_lie_apart_is_read_on_each_call():
    weight = randn(64, 70)
    calls = [randn(30, 64) for _ in range(3)]
    fast = follow_eager(lambda x: x @ weight, calls, hits=2, tolerance=STEP, executors=["cpu"], freeze=True)
    assert len(library_ops(fast)) == 1
