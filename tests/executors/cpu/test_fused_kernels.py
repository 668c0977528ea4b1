"""The cpu executor's fused kernels, against eager."""

import pytest
import torch
import torch.nn.functional as F

import sferic
import sferic.testing
from sferic.executors import cpu
from sferic.executors.cpu import fusion_call
from sferic.testing import CASES, Case, check
from tests.support.eager import follow_eager
from tests.support.primitive_programs import check_program

# Large enough for threads, several chunks, and ragged last blocks.
LARGE = {
    "blocks": Case(lambda x, y: (x * y).tanh(), lambda d: (d.normal(3, 70001), d.normal(3, 1)), kernels=1),
    "tiles": Case(lambda x, y: x + y.mT, lambda d: (d.normal(2, 210, 301), d.normal(2, 301, 210)), kernels=1),
    "rows": Case(lambda x: x.tanh().softmax(-1), lambda d: [d.normal(101, 1501)], kernels=1),
    "rows_side_by_side": Case(lambda x: x.tanh().softmax(1), lambda d: [d.normal(3, 1100, 41)], kernels=1),
    "columns": Case(lambda x, b: ((y := x * b), y.sum(0)), lambda d: (d.normal(1001, 5, 37), d.normal(37)), kernels=1),
    "rows_and_columns": Case(
        CASES["rms_norm_backward"].function, lambda d: [d.leaf(701, 203), d.leaf(701, 203), d.leaf(203)], kernels=2
    ),
    "divided_by_total": Case(lambda x: x / x.abs().sum(), lambda d: [d.normal(300_007)], kernels=2),
}


@pytest.mark.parametrize("name", CASES)
def test_suite(name):
    outcome = check(cpu, name)
    assert outcome.claimed
    if CASES[name].kernels is not None:
        assert (len(outcome.claimed), outcome.left) == (CASES[name].kernels, ())


@pytest.mark.parametrize("name", LARGE)
def test_large_kernels_give_the_same_bits_on_any_number_of_threads(name):
    case = LARGE[name]
    assert len(check(cpu, case).claimed) == case.kernels
    compiled = sferic.compile(case.function, executors=[cpu], strict=True)
    inputs = case.inputs(sferic.testing.Draw(0, torch.device("cpu")))
    leaves = [x for x in inputs if x.requires_grad]
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 1, 2, 5):
            torch.set_num_threads(threads)
            result = compiled(*inputs)
            results.append(torch.autograd.grad(result, leaves, inputs[0].detach()) if leaves else result)
    finally:
        torch.set_num_threads(before)
    assert sferic.stats(compiled).hits == 3
    for result in results[2:]:
        torch.testing.assert_close(result, results[1], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "dims"),
    [((1 << 22,), 0), ((4, 1 << 20), 1), ((1 << 18, 16), 0), ((2, 1 << 17, 16), 1), ((64, 2, 1 << 14), (0, 2))],
)
def test_long_sums_are_as_accurate_as_eager(shape, dims):
    compiled = sferic.compile(lambda x: x.sum(dims), executors=[cpu], strict=True)
    compiled(torch.zeros(shape))
    x = torch.rand(shape) + 0.1
    exact = x.double().sum(dims)
    ours, eager = (((total - exact).abs() / exact).max() for total in (compiled(x), x.sum(dims)))
    assert sferic.stats(compiled).hits == 1
    assert ours <= max(eager, 2**-23)


def test_relu_keeps_the_sign_of_zero():
    check(cpu, Case(torch.relu, lambda draw: [draw.edges()], exact=True))


def test_a_product_is_rounded_before_the_next_op():
    """Contracted into one instruction, x * s - max(x * s) would be far from zero at the peak."""
    check(cpu, Case(lambda x: (x * 0.3).softmax(-1), lambda draw: [draw.normal(4, 9) * 1e30]))


def test_a_function_with_no_vector_form_is_left_to_torch_on_large_tensors():
    outcome = check(cpu, Case(lambda x: x.erf() * 2, lambda draw: [draw.normal(5000, dtype=torch.float64)]))
    assert [str(node.op) for node in outcome.left] == ["aten.erf"]


def test_layers_of_other_widths_share_one_source():
    def source(rows, columns):
        case = Case(lambda x, b: F.gelu(x + b), lambda draw: (draw.normal(rows, columns), draw.normal(columns)))
        (node,) = check(cpu, case).claimed
        return fusion_call(node).source

    assert source(200, 256) == source(150, 1024)


@pytest.mark.parametrize("seed", [*range(24), *(pytest.param(n, marks=pytest.mark.slow) for n in range(24, 1000))])
def test_random_programs(seed):
    check_program(seed)


def test_without_a_compiler_torch_runs_the_graph(monkeypatch, tmp_path):
    monkeypatch.setenv("SFERIC_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "no-such-compiler" in cpu.executor.unavailable()
    with pytest.warns(sferic.SfericWarning, match="no-such-compiler") as caught:
        compiled = sferic.compile(lambda x: x.exp() + 1, executors=[cpu])
        for x in torch.randn(3, 5):
            torch.testing.assert_close(compiled(x.clone()), x.exp() + 1)
    assert (len(caught), sferic.stats(compiled).hits) == (1, 2)


def test_a_row_is_kept_or_zeroed_by_the_sign_of_its_index():
    """With AVX-512, gcc 12 crashed on this."""
    calls = [torch.randn(m, n, k).permute(2, 1, 0) for k, n, m in [(3, 2, 6), (6, 19, 1), (37, 7, 1)]]
    follow_eager(lambda x: x.tril_(), calls, executors=[cpu], strict=True)
