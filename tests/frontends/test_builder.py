import inspect

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import sferic
from sferic.ir import IRError, aten, parse


def mlp():
    with sferic.GraphBuilder("mlp") as builder:
        x = builder.input("x", ["batch", 8])
        weight = builder.input("weight", [4, 8], static=True)
        hidden = aten.gelu(aten.linear(x, weight)) * builder.number("scale") + builder.constant(torch.arange(4.0))
        return builder.finish(aten.softmax(1 - hidden, -1))


def eager_mlp(x, weight, scale):
    return (1 - (F.gelu(F.linear(x, weight)) * scale + torch.arange(4.0))).softmax(-1)


@pytest.mark.parametrize("make", [mlp, lambda: parse(str(mlp()))])
def test_a_graph_runs_on_every_batch_size(make):
    fast = sferic.compile(make(), strict=True)
    for batch in (5, 1, 0, 33):
        args = torch.randn(8, batch).T, torch.randn(4, 8), batch / 7
        assert_close(fast(*args), eager_mlp(*args))
    assert sferic.stats(fast).hits == 4
    assert any(node.executor == "cpu" for node in sferic.graphs(fast)["claim"].nodes)


def test_gradients_flow_through_a_graph():
    fast = sferic.compile(mlp(), strict=True)
    x, weight, upstream = torch.randn(5, 8), torch.randn(4, 8, requires_grad=True), torch.randn(5, 4)
    got, want = (torch.autograd.grad(f(x, weight, 0.5), weight, upstream) for f in (fast, eager_mlp))
    assert_close(got, want)
    assert any("backward" in stage for stage in sferic.graphs(fast))


def test_writes_reach_views_but_not_copies():
    with sferic.GraphBuilder() as builder:
        x = builder.input("x", [2, 3])
        aten.add_(aten.reshape(x, [6]), 1)
        copy = aten.mul_(aten.reshape(aten.t(x), [6]), 10)
        fast = sferic.compile(builder.finish(copy), strict=True)
    x = torch.randn(2, 3)
    want = x + 1
    assert_close(fast(x), want.T.reshape(6) * 10)
    assert_close(x, want)


def test_a_stage_of_a_compiled_function_compiles_again():
    first = sferic.compile(mlp())
    args = torch.randn(5, 8), torch.randn(4, 8), 2.0
    first(*args)
    for stage in ("simplify", "claim"):
        assert_close(sferic.compile(parse(str(sferic.graphs(first)[stage])), strict=True)(*args), eager_mlp(*args))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x, y: x + y,
        lambda x, y: x @ x,
        lambda x, y: aten.softmax(x, 5),
        lambda x, y: aten.sin(x, y),
        lambda x, y: aten.no_such_op(x),
        lambda x, y: aten.view(x, [7]),
        lambda x, y: x * torch.ones(3),
        lambda x, y: x + mlp().inputs[0],
    ],
)
def test_a_mistake_is_raised_at_its_line(mistake):
    with sferic.GraphBuilder() as builder:
        x, y = builder.input("x", [2, 3]), builder.input("y", [4])
        with pytest.raises(IRError, match=rf"test_builder.py:{inspect.getsourcelines(mistake)[1]}: "):
            mistake(x, y)
        assert builder.finish(x).nodes == ()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((torch.ones(2, 8),), r"takes 3 inputs \(%x, %weight, %scale\)"),
        ((torch.ones(2, 9), torch.ones(4, 8), 1.0), r"%x must be f32\[s0, 8\].* not f32\[2, 9\]"),
        ((torch.ones(2, 8).double(), torch.ones(4, 8), 1.0), r"not f64\[2, 8\]"),
        ((torch.ones(2, 8), torch.ones(4, 8), "1"), "%scale must be float, not a str"),
    ],
)
def test_wrong_inputs_are_named(args, message):
    with pytest.raises(sferic.SfericError, match=message):
        sferic.compile(mlp())(*args)
