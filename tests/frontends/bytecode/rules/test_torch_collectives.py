"""Functional collectives, in one process. tests/support/dtensor_ranks.py runs them in two."""

import pytest
import torch
import torch.distributed as dist

import sferic
from sferic.ir.ops import collectives as ops
from tests.support.eager import assert_same, served, splits, without_kernels

collectives = pytest.importorskip("torch.distributed._functional_collectives")


@pytest.fixture(autouse=True)
def lone_process():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture
def launched(monkeypatch):
    """The ops of the collectives that compiled code or a trace has started."""
    found, call = [], ops.call_overload
    monkeypatch.setattr(ops, "call_overload", lambda op, args: found.append(op.packet.split(".")[1]) or call(op, args))
    return found


def summed(x):
    return collectives.all_reduce(x, "sum", dist.group.WORLD)


@pytest.mark.parametrize("executors", [["torch"], None])
def test_a_wait_sinks_to_the_first_use(executors):
    def function(x, weight):
        total = summed(x).view(-1)
        return (x @ weight).sin().sum() * total

    fast = sferic.compile(function, strict=True, executors=executors)
    for rows in (3, 4, 5):
        args = torch.randn(rows, 8), torch.randn(8, 8)
        assert_same(fast(*args), function(*args))
    assert sferic.stats(fast).hits == 1
    names = [node.op.name for node in sferic.graphs(fast)["finish"].walk()]
    between = names[names.index("distributed.start") : names.index("distributed.wait")]
    assert any("matmul" in name for name in between) and any("sin" in name for name in between)


def test_each_runs_once_and_in_order_whether_a_call_hits_or_misses(launched):
    def function(x, flag):
        collectives.broadcast(x, 0, dist.group.WORLD)  # nothing reads this one
        first, second = summed(x), summed(x)
        return first + second if flag.sum() > 0 else first * second

    fast = without_kernels(function, strict=True)
    for sign in (1, 1, -1, -1, 1):
        x, flag = torch.randn(3), torch.full((2,), sign)
        launched.clear()
        assert_same(fast(x, flag), x + x if sign > 0 else x * x)
        assert launched == ["broadcast", "all_reduce", "all_reduce"]
    assert sferic.stats(fast).hits == 3


def test_a_miss_in_training_comes_before_the_collective(launched):
    def function(x):
        total = summed(x.detach() * 2) * x
        return total.sin() if x[0] > 0 else total.cos()

    fast = without_kernels(function, strict=True)
    for sign in (1, 1, -1, -1, 1):
        x = (torch.rand(3) * sign).requires_grad_()
        launched.clear()
        got = fast(x)
        assert launched == ["all_reduce"]
        assert_same(*[torch.autograd.grad(result.sum(), x) for result in (got, function(x))])
    assert sferic.stats(fast).hits == 3


def test_a_bad_label_after_a_collective_raises_as_in_eager(launched):
    def function(x, labels, count):
        count += 1
        return torch.nn.functional.cross_entropy(summed(x), labels)

    fast, x, count = without_kernels(function, strict=True), torch.randn(2, 3), torch.zeros(())
    fast(x, torch.tensor([0, 1]), count)
    served(fast, x, torch.tensor([2, -100]), count)
    with pytest.raises(IndexError, match="out of bounds"):
        fast(x, torch.tensor([0, 3]), count)
    assert count == 3 and len(launched) == 3


def test_a_branch_on_a_collectives_result_splits_the_function():
    splits(lambda x: x + 1 if summed(x).sum() > 0 else x, "can't be undone", torch.ones(2))


def test_pending_results_go_in_and_out():
    fast = without_kernels(lambda pending: summed(pending * 2), strict=True)
    fast(summed(torch.randn(3)))
    x = torch.randn(3)
    result = served(fast, summed(x))
    assert type(result) is collectives.AsyncCollectiveTensor
    assert_same(result.wait(), x * 2)
