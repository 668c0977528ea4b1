"""An op raises as in eager though its result goes unused, and leaves the inputs as eager leaves them."""

import math

import pytest
import torch
import torch.nn.functional as F

import sferic
from sferic.ir import Node, Op, aten
from sferic.ir.builder import Builder
from sferic.ir.raising import may_raise
from sferic.ir.types import TensorType
from tests.support.eager import as_if_native, follow_eager


def labelled(tracked=False):
    """Calls with a table and labels, of which the last two are out of range."""
    labels = [[0, 1], [1, 2], [2, 2], [0, 9], [-9, 1]]
    return [(torch.randn(5, 4, requires_grad=tracked), torch.tensor(each)) for each in labels]


LOOKUPS = {
    "uniform": lambda x, at: torch.ones(5)[at] + x[0, 0],
    "expanded": lambda x, at: x[:1].expand(5, 4)[at] * 2,
    "one row": lambda x, at: x[:1][at // 3] * 2,
    "constant": lambda x, at: torch.arange(5.0).gather(0, at) + x[0, 0],
    "times zero": lambda x, at: x[at] * 0,
    "power zero": lambda x, at: x[at] ** 0,
    "sliced": lambda x, at: (x[at] + 1)[:1] * 2,
    "sliced away": lambda x, at: torch.cat([x, x[at]])[:5] * 2,
    "emptied": lambda x, at: x[at][:0] + 1,
    "broadcast to nothing": lambda x, at: x[at, 0] * x[:, 0][(at > 0).all() & (at < 9).all() & (x[:, 0] < 9)][:, None],
    "shape": lambda x, at: x * x[at].shape[0],
    "like": lambda x, at: torch.ones_like(x[at]) * x[0],
    "as": lambda x, at: x[0].expand_as(x[at]) * 2,
    "overwritten": lambda x, at: x[at].fill_(1) * x[0],
}


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("name", LOOKUPS)
def test_every_index_is_checked(name, tracked):
    follow_eager(LOOKUPS[name], labelled(tracked), hits=2)


UNUSED = {
    "loss": lambda x, at: F.cross_entropy(x[:2], at),
    "embedding": lambda x, at: F.embedding(at, x),
    "scatter": lambda x, at: x.clone().index_fill_(0, at, 1),
    "one_hot": lambda x, at: F.one_hot(at, 5),
    "division": lambda x, at: at // (at.abs() < 9),
    "remainder": lambda x, at: at.fmod((at.abs() < 9).long()),
    "no rule": lambda x, at: torch.linalg.cholesky(torch.eye(2) * (5 - at.abs())),
    "python": lambda x, at: math.sqrt(5.0 - at.abs().max().item()),
}


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("name", UNUSED)
def test_an_unused_op_raises(name, tracked):
    follow_eager(lambda x, at: (UNUSED[name](x, at), x * 2)[1], labelled(tracked), hits=2)


def test_an_unused_op_that_cannot_raise_is_dropped():
    def function(x):
        F.gelu(x @ x.T).softmax(0).cumsum(0)[1:].reshape(-1).long() // 2
        return x + 1

    fast = follow_eager(function, [(torch.randn(size, 3),) for size in (4, 5, 6)])
    assert [node.op.packet for node in sferic.graphs(fast)["simplify"].nodes] == ["aten.add", "memory.own"]


def test_an_op_that_nothing_is_known_of_may_raise():
    with Builder() as builder:
        x = builder.input(TensorType.dense(torch.float32, (3, 3)))
        aten.tanh(x)
    assert not may_raise(builder.nodes[0])
    assert may_raise(Node(Op("aten.matrix_exp.default"), (x,), builder.nodes[0].outputs))


WRITES = {
    "whole": lambda x, at: x.mul_(2),
    "row": lambda x, at: x[1].add_(1),
    "assigned": lambda x, at: x.__setitem__(slice(1, 3), x[0] + 1),
    "counter": lambda x, at: x[0, 0].add_(1),
    "index_add": lambda x, at: x.index_add_(0, at.abs() % 5, torch.ones(2, 4)),
    "index_copy": lambda x, at: x.index_copy_(0, at[:1].abs() % 5, x[3:4] + 1),
    "index_fill": lambda x, at: x.index_fill_(0, -(at.abs() % 5), 7),
    "index_put": lambda x, at: x.index_put_((at % 5,), torch.ones(()), accumulate=True),
    "scatter_add": lambda x, at: x.scatter_add_(0, (at % 5)[None], torch.ones(1, 2)),
    "raising": lambda x, at: x.index_add_(0, at, torch.ones(2, 4)),
}


@pytest.mark.parametrize("name", WRITES)
def test_an_error_leaves_what_eager_leaves(name):
    def function(x, at, later, log):
        WRITES[name](x, at)
        log.append("written")
        picked = x.index_select(0, at) * 2
        WRITES[name](later, at)
        return picked + later[0]

    follow_eager(function, [(x, at, x + 1, []) for x, at in labelled()], hits=2)


def test_a_write_is_undone_at_the_indices_that_it_had():
    def function(x, at, labels):
        x.index_add_(0, at, torch.ones(1, 4))
        at[0] += 1
        return x[labels] + at

    follow_eager(function, [(x, torch.tensor([1]), labels) for x, labels in labelled()], hits=2)


def test_a_handler_gets_an_error_that_follows_a_write():
    def function(x, at):
        x[0] += 1
        try:
            return x[at]
        except IndexError:
            return x * 2

    with pytest.warns(sferic.SfericWarning, match="an op raised"):
        follow_eager(function, labelled(), hits=2)


def test_a_cache_is_written_in_place_ahead_of_a_lookup():
    def function(cache, at):
        cache.index_copy_(0, at[:1], torch.ones(1, 4))
        return cache[at].sum()

    fast = follow_eager(function, labelled()[:3], hits=2)
    names = {node.op.packet for node in sferic.graphs(fast)["finish"].nodes}
    assert "aten.index_copy_" in names and "aten.copy_" not in names


def test_an_optimizer_step_stays_in_place_and_saves_no_parameter():
    parameters = [torch.nn.Parameter(torch.randn(size)) for size in (3, 4)]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    step = sferic.compile(torch.optim.Adam(parameters).step)
    for _ in range(4):
        step()
    nodes = sferic.graphs(step)["reinplace"].nodes
    assert sferic.stats(step).hits and all(node.op.packet != "aten.copy_" for node in nodes)


REPORTED = []


@torch.library.custom_op("errors_stay::report", mutates_args=())
@as_if_native
def report(x: torch.Tensor) -> None:
    REPORTED.append(x.sum().item())


def test_an_error_after_an_op_that_cannot_be_undone_loses_nothing():
    def function(x, at, log):
        log.append("called")
        x += 1
        report(x)
        return x[at]

    fast, log, x = sferic.compile(function), [], torch.zeros(3)
    REPORTED.clear()
    for at in (0, 1, 2, 0):
        fast(x, torch.tensor([at]), log)
    assert sferic.stats(fast).hits
    with pytest.raises(IndexError):
        fast(x, torch.tensor([7]), log)
    assert (len(log), x.tolist(), REPORTED) == (5, [5, 5, 5], [3, 6, 9, 12, 15])


def test_with_nothing_to_lose_such_an_error_comes_from_compiled_code():
    fast = sferic.compile(lambda x, at: (report(x), x[at])[1])
    REPORTED.clear()
    for at in (0, 1):
        fast(torch.ones(3), torch.tensor([at]))
    with pytest.raises(IndexError):
        fast(torch.ones(3), torch.tensor([7]))
    assert sferic.stats(fast).hits and REPORTED == [3, 3, 3]
