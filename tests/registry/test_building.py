"""A kernel that can't be built or loaded costs its executor that node, and no more."""

import re
import subprocess

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import sferic
from sferic.executors import cpu
from sferic.executors.fusion import FusingExecutor
from sferic.ir import aten, evaluate
from tests.support.eager import follow_eager
from tests.support.gpu.targets import PYTHON, executor, needs_cuda, on_host


def has(node, name):
    return any(part.op.name == f"prims.{name}" for part in node.op.graph.walk())


class Flawed(FusingExecutor):
    """Its kernels with a tanh fail, when they are built or, having spoilt what they write to, when they are called."""

    name = "flawed"

    def __init__(self, when):
        self.when, self.ran, self.spoilt = when, 0, 0

    def build(self, nodes):
        return [
            OSError("no code") if self.when == "build" and has(node, "tanh") else self.kernel(node) for node in nodes
        ]

    def kernel(self, node):
        def run(*args):
            if has(node, "tanh"):
                for at in node.writes:
                    args[at].data.fill_(torch.nan)
                    self.spoilt += 1
                raise OSError("no code")
            self.ran += 1
            results = [result.clone() for result in evaluate(node.op.graph, *args)]
            places = node.aliases or [None] * len(results)
            return tuple(out if at is None else args[at].copy_(out) for out, at in zip(results, places, strict=True))

        return sferic.Kernel(run)


def layers(x, weight):
    return ((x @ weight).tanh() @ weight).sin().sum(-1)


def trains_as_eager(fast, lengths):
    for length in lengths:
        inputs = torch.randn(length, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)
        got, want = fast(*inputs), layers(*inputs)
        assert_close(got, want)
        assert_close(*(torch.autograd.grad(y.sum(), inputs) for y in (got, want)))
    assert sferic.stats(fast).hits == len(lengths) - 1


@pytest.mark.parametrize("when", ["build", "call"])
@pytest.mark.parametrize("following", ["cpu", "torch"])
def test_the_next_executor_takes_the_node_and_the_first_keeps_the_rest(when, following):
    flawed = Flawed(when)
    fast = sferic.compile(layers, executors=[flawed, following], dynamic=True)
    with pytest.warns(sferic.SfericWarning, match="'flawed' failed .*no code") as caught:
        trains_as_eager(fast, (3, 5, 6))
    assert len(caught) == 1 and flawed.ran >= 4


@pytest.mark.parametrize("when", ["build", "call"])
def test_the_successor_writes_where_the_kernel_should_have(when):
    def step(state, x):
        state.copy_((state + x).tanh())
        return (x @ x).cos()

    flawed = Flawed(when)
    fast, got, want = sferic.compile(step, executors=[flawed, "cpu"]), torch.ones(3, 3), torch.ones(3, 3)
    with pytest.warns(sferic.SfericWarning, match="no code"):
        for _ in range(3):
            x = torch.randn(3, 3)
            assert_close((fast(got, x), got), (step(want, x), want))
    assert (sferic.stats(fast).hits, flawed.ran, flawed.spoilt) == (2, 2, when == "call")
    assert got._version == want._version


def test_one_kernel_of_a_merged_run_fails(monkeypatch):
    fusion_call = cpu.fusion_call
    monkeypatch.setattr(cpu, "fusion_call", lambda node: 1 / 0 if has(node, "exp") else fusion_call(node))

    def function(x, weight):
        return ((x @ weight).softmax(-1) @ weight).sum(-1).sin()

    with pytest.warns(sferic.SfericWarning, match="'cpu' failed while building region.fusion") as caught:
        fast = follow_eager(function, [(torch.randn(32, 64), torch.randn(64, 64)) for _ in range(2)], executors=["cpu"])
    kernels = "".join(sferic.explain(fast).kernels.values())
    assert len(caught) == 1 and re.search(r"(\b|_)sin\w*\(", kernels) and not re.search(r"(\b|_)exp\w*\(", kernels)


def test_a_pattern_that_fails_is_run_as_its_ops():
    broken = sferic.Executor("broken")
    broken.claims(lambda gate, up: aten.silu(gate) * up)(lambda gate, up: 1 / 0)
    fast = sferic.compile(lambda x: F.silu(x) * 3 + 1, executors=[broken, "cpu"])
    with pytest.warns(sferic.SfericWarning, match="ZeroDivisionError"):
        for x in torch.randn(3, 5):
            assert_close(fast(x), F.silu(x) * 3 + 1)
    assert sferic.stats(fast).hits == 2


def test_an_error_that_the_arguments_cause_is_eagers_and_costs_the_kernel_nothing():
    calls, lookup = [], sferic.Executor("lookup")
    lookup.claims(aten.index_select)(lambda *args: calls.append(1) or torch.index_select(*args))
    fast = sferic.compile(lambda x, at: x.index_select(0, at), executors=[lookup])
    x = torch.randn(3)
    fast(x, torch.tensor([0]))
    with pytest.raises(IndexError):
        fast(x, torch.tensor([7]))
    assert fast(x, torch.tensor([2])) == x[2] and len(calls) == 2


def test_strict_refuses_a_kernel_that_fails_in_a_later_call():
    fast = sferic.compile(layers, executors=[Flawed("call")], strict=True)
    fast(torch.randn(3, 4), torch.randn(4, 4))
    with pytest.raises(sferic.SfericError, match="'flawed' failed"):
        fast(torch.randn(3, 4), torch.randn(4, 4))


@pytest.mark.parametrize("loads", [0, 1])
def test_a_gpu_kernel_that_does_not_load_now_or_for_other_sizes(loads, monkeypatch):
    triton = type(on_host("triton") or pytest.skip("Triton is not installed"))()
    allowed = [triton.load] * loads
    monkeypatch.setattr(triton, "load", lambda *args: allowed.pop()(*args))
    fast = sferic.compile(lambda x: x.softmax(-1), executors=[triton], dynamic=True)
    with pytest.warns(sferic.SfericWarning, match="running" if loads else "building") as caught:
        for length in (3, 5, 70, 6):
            x = torch.randn(2, length)
            assert_close(fast(x), x.softmax(-1))
    assert sferic.stats(fast).hits == 3 and len(caught) == 1
    assert ("aten.softmax" in str(sferic.graphs(fast)["finish"])) == (not loads)


WITHOUT_A_COMPILER = """
import os, sys, torch, triton, sferic
os.environ["CC"], triton.knobs.cache.dir = "no-such-compiler", sys.argv[1]
fast = sferic.compile(lambda x: x.exp() * 2, executors=["triton", "cupy"])
for x in torch.randn(3, 8, device="cuda"):
    torch.testing.assert_close(fast(x), x.exp() * 2)
print(sferic.explain(fast))
"""


@needs_cuda
@pytest.mark.slow
def test_cupy_takes_over_where_triton_has_no_c_compiler(tmp_path):
    executor("triton"), executor("cupy")
    done = subprocess.run([*PYTHON, "-c", WITHOUT_A_COMPILER, tmp_path], capture_output=True, text=True)
    assert "2 hits" in done.stdout and "cupy: 1 calls" in done.stdout, done.stdout + done.stderr
    assert done.stderr.count("executor 'triton' failed") == 1
