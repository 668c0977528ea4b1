"""Runs of kernels, and where their intermediates lie."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from sferic.executors.cpu.native import loader
from sferic.executors.cpu.native.plan import CCall, plan
from tests.support.cpu_kernels import (
    assert_matches,
    assert_near,
    checked,
    compiled,
    final_graph,
    needs_library,
    renewed,
)


def steps(fast):
    return [node.op.name for node in final_graph(fast).nodes if not node.op.name.startswith("memory.")]


def layers(x, weight, depth=3):
    for _ in range(depth):
        left, right = F.linear(x, weight).chunk(2, -1)
        x = x + left.tanh() * right.sigmoid()
    return x


@needs_library
def test_kernels_and_the_views_between_them_take_one_call():
    def function(x, weight):
        y = F.linear(x[1:].T, weight.T[::2]).tanh()
        return F.linear(y[:, 1:4], y[:, 2:5]), y[1], y.T

    fast = checked(function, randn(7, 2), randn(6, 10))
    assert steps(fast).count("region.run") == 1 and not {"region.fusion", "region.library"} & set(steps(fast))
    _, row, transposed = fast(randn(7, 2), randn(6, 10))
    row.zero_()
    assert not transposed[:, 1].any()


def test_an_op_of_torchs_cuts_a_run_only_if_it_must():
    def function(x, weight):
        y = layers(x, weight, 1)
        y = layers(y + x.sort().values, weight, 1)
        return layers(y.sort().values, weight, 1)

    assert steps(checked(function, randn(2, 8), randn(16, 8))).count("region.run") == 2


def test_a_run_may_overwrite_what_an_earlier_op_made():
    def function(x, weight):
        y = x.sort().values
        return layers(y * layers(y, weight, 1), weight, 1)

    fast = checked(function, randn(2, 8), randn(16, 8))
    assert [node.op.name for node in final_graph(fast).nodes if node.executor == "cpu"] == ["region.run"]
    assert any(node.writes for node in final_graph(fast).nodes)


def test_the_arena_does_not_grow_with_depth():
    def arena_bytes(depth):
        fast = checked(lambda x, weight: layers(x, weight, depth), randn(2, 8), randn(16, 8))
        (run,) = [node for node in final_graph(fast).nodes if node.op.name == "region.run"]
        return plan(run, lambda _: CCall("", "", ())).layout.fixed_bytes

    assert 0 < arena_bytes(12) == arena_bytes(4)


def test_builds_do_not_grow_with_depth():
    examples = randn(2, 8), randn(16, 8)
    checked(lambda x, weight: layers(x, weight, 4), *examples)
    loaded = len(loader._loaded)
    checked(lambda x, weight: layers(x, weight, 12), *examples)
    assert len(loader._loaded) == loaded


def test_symbolic_sizes_move_the_slots_and_the_views():
    def function(x, weight):
        return layers(layers(x, weight).narrow(0, -3, 3), weight)

    weight = randn(16, 8)
    fast = compiled(function, randn(20, 8), weight, dynamic={0: [0]})
    for rows in (12, 4001, 33):
        assert_matches(fast, function, randn(rows, 8), weight, tolerance=1e-4)
    assert steps(fast).count("region.run") == 1


def test_threads_never_share_an_arena_or_an_output():
    weight, inputs = randn(128, 64) / 8, randn(8, 600, 64)
    fast = checked(layers, inputs[0], weight)

    def work(x):
        want = layers(x, weight)
        for _ in range(10):
            assert_near(fast(x, weight), want)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, inputs))


def test_saved_tensors_survive_later_calls():
    examples = randn(600, 64, requires_grad=True), (randn(128, 64) / 8).requires_grad_()
    fast, inputs = compiled(layers, *examples), [renewed(examples[0]) for _ in range(3)]
    totals = [sum(run(x, examples[1]).square().sum() for x in inputs) for run in (fast, layers)]
    for got, want in zip(*(torch.autograd.grad(total, [*inputs, examples[1]]) for total in totals), strict=True):
        assert_near(got, want, 1e-4)


def test_an_error_inside_a_run_is_eagers_and_writes_nothing():
    def function(state, table, indices, weight):
        state.add_(layers(table[indices].abs(), weight, 1))
        return state * 2

    state, table, weight = torch.zeros(2, 8), randn(5, 8), randn(16, 8)
    fast = compiled(function, state.clone(), table, torch.tensor([0, 1]), weight)
    with pytest.raises(Exception, match="out of"):
        fast(state, table, torch.tensor([0, 5]), weight)
    assert not state.any()
    want = function(state.clone(), table, torch.tensor([4, 2]), weight)
    assert_near(fast(state, table, torch.tensor([4, 2]), weight), want)
    assert_near(state * 2, want)


@pytest.mark.parametrize("dynamic", [None, {0: [0]}], ids=["static", "symbolic"])
@pytest.mark.parametrize("is_chained", [False, True], ids=["branches", "residual"])
def test_a_run_does_not_gather_the_results_of_ops_that_move_in_front_of_it(dynamic, is_chained):
    def function(x):
        total, term = x.exp(), x
        for step in range(12):
            term = term.cumsum(1) if is_chained else torch.special.xlog1py(x, step + 1.0)
            total = total + term
        return total

    rows = 5 if dynamic else 1 << 18  # 4 MiB
    fast = compiled(function, randn(rows, 4), dynamic=dynamic)
    assert_matches(fast, function, randn(rows, 4))
    calls = [node for node in final_graph(fast).nodes if node.executor == "cpu"]
    assert calls and max(len(node.inputs) for node in calls) <= 5
