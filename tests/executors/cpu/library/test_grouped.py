"""Grouped matrix products, as in a mixture of experts."""

import pytest
import torch
from torch import randn

from sferic.executors.cpu.library.sources import has_matrix_instructions
from tests.support.cpu_kernels import assert_matches, assert_near, compiled, library_marks, library_ops, trained

pytestmark = library_marks


def ends(*numbers):
    return torch.tensor(numbers, dtype=torch.int32)


def experts(x, weight, ends):
    return torch._grouped_mm(x, weight.mT, ends)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("function", [experts, lambda *args: torch._grouped_mm(*args)])
def test_groups_of_many_rows_of_few_and_of_none(function, dtype):
    x, weight = randn(50, 40, dtype=dtype), randn((4, 72, 40) if function is experts else (4, 40, 72), dtype=dtype)
    tolerance = max(2e-5, torch.finfo(dtype).eps)
    fast = trained(function, x.requires_grad_(), weight.requires_grad_(), ends(3, 3, 41, 50), tolerance=tolerance)
    assert len(library_ops(fast)) == (0 if has_matrix_instructions(dtype) else 3)


def test_one_program_serves_any_rows_and_any_groups():
    weight = randn(3, 24, 16)
    fast = compiled(experts, randn(30, 16), weight, ends(10, 20, 30), dynamic={0: [0]})
    for cuts in ((0, 0, 2), (1, 900, 901), (5, 3, 20), (-4, 8, 12)):
        assert_matches(fast, experts, randn(cuts[-1], 16), weight, ends(*cuts))
    assert_matches(fast, experts, randn(12, 16), weight, ends(2, 500, 1000))
    assert len(library_ops(fast)) == 1


def test_experts_of_few_columns():
    args = randn(40, 136), randn(3, 4, 136), ends(3, 20, 40)
    assert_matches(fast := compiled(experts, *args), experts, *args)
    assert len(library_ops(fast)) == 1


@pytest.mark.parametrize("dynamic", [None, {0: [0]}])
@pytest.mark.parametrize("right", [lambda: randn(320, 16), lambda: randn(4, 320).T])
def test_stretches_of_the_sum_for_any_rows(right, dynamic):
    def function(a, b, ends):
        return torch._grouped_mm(a, b, ends)

    fast = compiled(function, randn(5, 320), right(), ends(3, 20, 320), dynamic=dynamic)
    for rows in (5, 40) if dynamic else (5,):
        assert_matches(fast, function, randn(rows, 320), right(), ends(200, 209, 320))
    assert len(library_ops(fast)) == 1


def test_a_step_of_decoding():
    args = randn(2, 64, dtype=torch.bfloat16), randn(4, 48, 64, dtype=torch.bfloat16), ends(0, 1, 1, 2)
    assert_matches(fast := compiled(experts, *args), experts, *args, tolerance=0.01)
    assert len(library_ops(fast)) == 1


def test_the_rows_of_no_group_are_zeros():
    args = randn(12, 16), randn(2, 24, 16), ends(4, 9)
    got = compiled(experts, *args)(*args)
    assert_near(got[:9], experts(*args)[:9])
    assert not got[9:].any()
