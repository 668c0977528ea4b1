"""The matrix products of the cpu executor's library."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.testing import assert_close

from sferic.executors.cpu.library import sources
from tests.support.cpu_kernels import (
    assert_matches,
    c_source,
    checked,
    compiled,
    final_graph,
    library_marks,
    library_ops,
    renewed,
)
from tests.support.eager import follow_eager, served

pytestmark = library_marks


def matrix(rows, columns, layout, dtype=None):
    if layout == "gaps":
        return randn(rows + 1, 2 * columns + 3, dtype=dtype)[1:, 1:-2:2]
    return randn(rows, columns, dtype=dtype) if layout == "rows" else randn(columns, rows, dtype=dtype).T


@pytest.mark.parametrize("layouts", ["rows rows", "rows columns", "columns rows", "columns columns", "gaps gaps"])
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1),
        (1, 70, 37),
        (2, 33, 130),
        (7, 48, 5),
        (9, 1, 17),
        (70, 33, 1),
        (62, 19, 64),
        (53, 801, 150),
        (200, 16, 3),
        (261, 4200, 4),
    ],
)
def test_any_layout_and_ragged_size(sizes, layouts):
    (rows, depth, columns), (left, right) = sizes, layouts.split()
    fast = checked(torch.mm, matrix(rows, depth, left), matrix(depth, columns, right))
    assert library_ops(fast) == [["mm"]]


FORMS = {
    "linear": (F.linear, (2, 11, 40), (70, 40), (70,)),
    "linear of one row": (F.linear, (1, 1, 40), (70, 40), (70,)),
    "linear of strided rows": (lambda x, w: F.linear(x[:, 1:], w), (3, 12, 20), (24, 20)),
    "linear of transposed rows": (lambda x, w, b: F.linear(x.transpose(0, 1), w, b), (3, 12, 20), (24, 20), (24,)),
    "addmm of a row": (torch.addmm, (33,), (14, 900), (900, 33)),
    "addmm of a matrix": (torch.addmm, (2, 33), (2, 21), (21, 33)),
    "bmm": (torch.bmm, (5, 13, 9), (5, 9, 21)),
    "baddbmm": (torch.baddbmm, (5, 1, 21), (5, 13, 9), (5, 9, 21)),
    "heads": (lambda q, k: q.transpose(1, 2) @ k.permute(0, 2, 3, 1), (2, 10, 3, 8), (2, 12, 3, 8)),
    "one query for each head": (lambda q, k: q @ k.mT, (2, 3, 1, 8), (2, 3, 12, 8)),
    "broadcast left": (torch.matmul, (1, 3, 10, 8), (2, 1, 8, 6)),
    "broadcast right": (torch.matmul, (10, 8), (4, 8, 6)),
    "scaled": (lambda c, a, b: torch.addmm(c, a, b, beta=0.5, alpha=3), (3,), (5, 6), (6, 3)),
    "an addend that is ignored": (
        lambda c, a, b: torch.baddbmm(c, a, b, beta=0, alpha=0.5),
        (1,),
        (2, 9, 4),
        (2, 4, 7),
    ),
    "a column added": (torch.addmm, (5, 1), (5, 6), (6, 3)),
    "few columns": (F.linear, (3, 70, 130), (3, 130), (3,)),
    "few columns of each matrix": (lambda c, a, b: torch.baddbmm(c, a, b.mT), (3, 21, 4), (3, 21, 140), (3, 4, 140)),
    "few columns and a tail": (lambda x, w, r: F.linear(x, w).tanh() + r, (45, 128), (2, 128), (45, 2)),
}


@pytest.mark.parametrize("name", FORMS)
def test_forms(name):
    function, *shapes = FORMS[name]
    assert len(library_ops(checked(function, *map(randn, shapes)))) == 1


@pytest.mark.parametrize("freeze", [False, True])
def test_few_columns_of_a_quantized_weight_for_any_number_of_rows(freeze):
    weight, scale = torch.randint(-100, 100, (3, 160), dtype=torch.int8), randn(3, 1) / 100
    calls = [randn(rows, 160) for rows in (20, 30, 2, 333, 9)]
    fast = follow_eager(lambda x: F.linear(x, weight * scale).relu(), calls, hits=3, executors=["cpu"], freeze=freeze)
    assert len(library_ops(fast)) == 1


@pytest.mark.usefixtures("no_matrix_instructions")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
class TestNarrowFloats:
    """The sums are float32 and are rounded once, so the result is within one rounding of the exact one."""

    def check(self, function, dtype, *examples):
        fast = compiled(function, *examples)
        args = [renewed(x) for x in examples]
        exact = function(*(x.double() for x in args))
        assert_close(served(fast, *args).double(), exact, rtol=torch.finfo(dtype).eps * 0.51, atol=1e-4)
        assert len(library_ops(fast)) == 1

    @pytest.mark.parametrize("layouts", ["rows rows", "rows columns", "columns rows", "columns columns", "gaps gaps"])
    @pytest.mark.parametrize("sizes", [(9, 1, 17), (62, 19, 64), (101, 530, 150)])
    def test_any_layout(self, dtype, sizes, layouts):
        (rows, depth, columns), (left, right) = sizes, layouts.split()
        self.check(torch.mm, dtype, matrix(rows, depth, left, dtype), matrix(depth, columns, right, dtype))

    @pytest.mark.parametrize("name", ["linear", "linear of strided rows", "baddbmm", "heads", "scaled", "few columns"])
    def test_forms(self, dtype, name):
        function, *shapes = FORMS[name]
        self.check(function, dtype, *(randn(shape, dtype=dtype) for shape in shapes))

    def test_an_addend_for_each_short_matrix(self, dtype):
        self.check(torch.baddbmm, dtype, *(randn(shape, dtype=dtype) for shape in ((3, 1, 1), (3, 5, 90), (3, 90, 1))))

    def test_more_sums_than_scratch_memory_holds(self, dtype):
        self.check(F.linear, dtype, randn(1600, 260, dtype=dtype), randn(530, 260, dtype=dtype))


def test_a_processor_with_a_matrix_unit_keeps_bfloat16(monkeypatch):
    monkeypatch.setattr(sources, "_processor_flags", lambda: {"avx512_bf16", "amx_bf16"})
    fast = compiled(torch.mm, randn(20, 32).bfloat16(), randn(32, 32).bfloat16())
    fast(randn(20, 32).bfloat16(), randn(32, 32).bfloat16())
    assert not library_ops(fast)


TINY = {
    "an outer product": (F.linear, (50, 1), (30, 1), (30,)),
    "points": (lambda x, w: x @ w.T, (2, 200, 3), (3, 3)),
    "transforms": (lambda c, a, b: torch.baddbmm(c, a, b, alpha=2), (4,), (70, 4, 4), (70, 4, 4)),
}


@pytest.mark.parametrize("name", TINY)
def test_tiny_products_are_fused(name):
    function, *shapes = TINY[name]
    fast = checked(function, *map(randn, shapes))
    assert not library_ops(fast) and "region.fusion" in str(final_graph(fast))


def test_one_column_is_computed_as_a_row():
    fast = checked(lambda x, w, b: F.linear(x, w, b).sigmoid(), randn(3, 40, 64), randn(1, 64), randn(1))
    assert "read once and not packed" in c_source(fast) and len(library_ops(fast)[0]) > 1


DECLINED = {
    "float64": (torch.mm, randn(5, 4).double(), randn(4, 3).double()),
    "many tiny narrow ones": (torch.bmm, randn(9, 5, 5).bfloat16(), randn(9, 5, 5).bfloat16()),
    "an empty sum": (torch.mm, randn(5, 0), randn(0, 3)),
    "one long sum": (torch.mm, randn(2, 5000), randn(5000, 3)),
}


@pytest.mark.parametrize("name", DECLINED)
def test_other_products_stay_right(name):
    assert not library_ops(checked(*DECLINED[name]))


def test_few_rows_are_not_packed():
    assert "read once and not packed" in c_source(checked(F.linear, randn(3, 64), randn(32, 64)))


def test_one_program_serves_any_number_of_rows():
    weight, bias = randn(45, 30), randn(45)
    fast = compiled(F.linear, randn(20, 30), weight, bias, dynamic={0: [0]})
    for rows in (2, 8, 9, 100):
        assert_matches(fast, F.linear, randn(rows, 30), weight, bias)
    assert library_ops(fast) == [["linear"]]


def test_padding_lanes_never_leak_an_infinity():
    a, b = randn(13, 21), randn(21, 19)
    a[3, 20], b[0, 18], a[12, 0] = float("inf"), float("nan"), float("-inf")
    for rows in (a, a[3:4]):
        for right in (b, b.T.contiguous().T):
            assert_matches(compiled(torch.mm, rows, right), torch.mm, rows, right)


def test_a_write_through_data_is_seen():
    x, weight = randn(20, 30), randn(45, 30)
    fast = checked(F.linear, x, weight)
    fast(x, weight)
    weight.data.mul_(-2)
    assert_matches(fast, F.linear, x, weight)


@pytest.mark.parametrize("rows", [1, 150, 1001])
def test_the_bits_do_not_depend_on_the_threads(rows):
    x, weight = randn(rows, 300), randn(200, 300)
    fast, before, results = compiled(F.linear, x, weight), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(assert_matches(fast, F.linear, x, weight))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


def test_an_empty_batch_with_a_narrow_bias():
    checked(F.linear, *(torch.zeros(each, dtype=torch.bfloat16) for each in ((0, 3), (4, 3), 4)))
