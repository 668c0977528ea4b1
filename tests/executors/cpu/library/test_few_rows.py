"""Products of a few rows, as in decoding, which stream a weight of any type."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.testing import assert_close

from sferic.ir.errors import SfericError
from tests.support.cpu_kernels import assert_matches, c_source, checked, compiled, library_marks, library_ops, renewed
from tests.support.eager import served

pytestmark = library_marks

# Rows, depth and columns. The deepest is staged in parts, and those from 128 on are cut into slabs.
SIZES = [(1, 2, 1), (1, 70, 37), (2, 128, 48), (5, 201, 19), (8, 2100, 70), (1, 1100, 1500)]


def weight(depth, columns, layout, make):
    return make(depth, columns) if layout == "rows" else make(columns, depth).T


def assert_rounded_once(function, *examples):
    """Within one rounding of the exact result, on new values."""
    fast, args = compiled(function, *examples), [renewed(x) for x in examples]
    got, exact = served(fast, *args), function(*(x.double() if x.is_floating_point() else x for x in args))
    assert_close(got.double(), exact, rtol=torch.finfo(got.dtype).eps * 0.51, atol=2e-6 * exact.abs().max().item())
    assert len(library_ops(fast)) == 1 and "read once and not packed" in c_source(fast)
    return fast


@pytest.mark.parametrize("layout", ["rows", "columns"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_floats(dtype, layout):
    for rows, depth, columns in SIZES:
        b = weight(depth, columns, layout, lambda *shape: randn(shape, dtype=dtype))
        assert_rounded_once(torch.mm, randn(rows, depth, dtype=dtype), b)
    assert_rounded_once(torch.addmm, randn(columns, dtype=dtype), randn(3, depth, dtype=dtype), b)


@pytest.mark.parametrize("layout", ["rows", "columns"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_bytes_are_widened_in_the_kernel(dtype, layout):
    for rows, depth, columns in SIZES[1:]:
        b = weight(depth, columns, layout, lambda *shape: torch.randint(256, shape).to(dtype))
        fast = assert_rounded_once(lambda a, b: a @ b.to(a.dtype), randn(rows, depth), b)
        assert "cast" in library_ops(fast)[0]


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("rows", [1, 5])
def test_a_weight_that_is_scaled_by_groups(rows, is_transposed):
    def function(x, numbers, scales):
        dequantized = (numbers.float().view(1280, -1, 32) * scales).view(1280, -1)
        return x @ (dequantized.T if is_transposed else dequantized)

    fast = checked(function, randn(rows, 1280), torch.randint(-9, 9, (1280, 1280)).to(torch.int8), randn(1280, 40, 1))
    assert "cast" in library_ops(fast)[0] and "read once and not packed" in c_source(fast)


@pytest.mark.parametrize("layout", ["rows", "columns"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_padding_never_leaks_an_infinity(dtype, layout):
    a, b = randn(3, 21, dtype=dtype), weight(21, 19, layout, lambda *shape: randn(shape, dtype=dtype))
    a[1, 20], b[0, 18], b[3, 4] = torch.inf, torch.nan, -torch.inf
    assert_matches(compiled(torch.mm, a, b), torch.mm, a, b, tolerance=1e-2)


def test_a_long_sum_with_enough_columns_stays():
    assert library_ops(checked(F.linear, randn(1, 4864), randn(256, 4864)))


@pytest.mark.usefixtures("no_matrix_instructions")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_symbolic_number_of_rows(dtype):
    def function(x, b, bias):
        return torch.addmm(bias, x, b).relu()

    b, bias = randn(130, 48, dtype=dtype), randn(48, dtype=dtype)
    fast = compiled(function, randn(20, 130, dtype=dtype), b, bias, dynamic={0: [0]})
    for rows in (2, 8, 9):
        tolerance = max(1e-5, torch.finfo(dtype).eps)
        assert_matches(fast, function, randn(rows, 130, dtype=dtype), b, bias, tolerance=tolerance)
    assert len(library_ops(fast)) == 1


def block(x, table, at, gate, up, down):
    for _ in range(3):
        h = F.rms_norm(x + table[at], x.shape[-1:])
        x = x + (F.silu(F.linear(h, gate)) * F.linear(h, up) + F.linear(h, down).softmax(-1)) @ down
    return x


def test_a_team_gives_the_same_bits_whatever_its_size_and_reports_an_error():
    args = [randn(2, 200), randn(5, 200), torch.tensor([1, 4]), *randn(3, 300, 200) / 16]
    fast, before, results = compiled(block, *args), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(assert_matches(fast, block, *args))
            with pytest.raises(SfericError, match="index out of range"):
                fast(*args[:2], torch.tensor([1, 5]), *args[3:])
    finally:
        torch.set_num_threads(before)
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


def test_a_team_breaks_up_as_a_symbolic_batch_grows():
    def inputs(rows):
        return randn(rows, 200), randn(5, 200), torch.arange(rows) % 5, *randn(3, 300, 200) / 16

    fast, before = compiled(block, *inputs(3), dynamic={0: [0], 2: [0]}), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        for rows in (3, 8, 9, 300):
            assert_matches(fast, block, *inputs(rows))
    finally:
        torch.set_num_threads(before)
