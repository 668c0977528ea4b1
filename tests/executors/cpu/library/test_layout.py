"""The channels-last layout, which starts at convolutions, in inference and in training."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.utils.checkpoint import checkpoint

import sferic
from sferic.ir import aten
from tests.support.cpu_kernels import checked, final_graph, library_marks, library_ops, trained
from tests.support.eager import assert_call_matches, backward_of_sum, served
from tests.support.training import agree, leaf

pytestmark = library_marks


def test_the_layout_is_carried_through_other_ops():
    def function(x, first, second, third):
        y = F.silu(F.group_norm(F.conv2d(x, first, padding=1), 4))
        y = F.conv2d(torch.cat([y, y * x[:, :1]], 1), second)
        return F.conv2d(F.interpolate(y, scale_factor=2), third).flatten(1), y.view(2, -1)

    fast = checked(function, randn(2, 3, 6, 6), randn(16, 3, 3, 3), randn(8, 32, 1, 1), randn(8, 8, 2, 2))
    assert len(library_ops(fast)) == 3


def test_shuffled_channels_stay_side_by_side():
    def function(x, first, second):
        y = F.conv2d(x, first).view(2, 2, 8, 3, 3).transpose(1, 2).contiguous().view(2, 16, 3, 3)
        return F.conv2d(y.chunk(2, 1)[1], second)

    fast = trained(function, randn(2, 3, 3, 3), leaf(16, 3, 1, 1), leaf(8, 8, 1, 1))
    second = [node for node in sferic.graphs(fast)["finish.forward"].walk() if node.op == aten.conv2d.default][-1]
    assert second.args[0].strides[1:] == (1, 48, 16)


def test_training_keeps_the_layout_and_gives_gradients_eagers_strides():
    net = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Conv2d(8, 8, 2))
    )
    fast = sferic.compile(net, executors=["cpu"], strict=True)
    fast(leaf(2, 3, 8, 8))
    x, found = leaf(2, 3, 8, 8), []
    for out in (served(fast, x), net(x)):
        found.append([out, *torch.autograd.grad(out.square().sum(), [x, *net.parameters()])])
    torch.testing.assert_close(*found, check_stride=True, atol=1e-4, rtol=1e-4)
    graphs = sferic.graphs(fast)
    saved = [value for value in graphs["finish.backward"].inputs if value.shape[:2] == (2, 8) and value.shape[2] > 2]
    assert saved and all(value.strides[1] == 1 for value in saved)
    assert "batch_norm" not in str(final_graph(fast).nodes[0].op.forward)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].view(-1)[1]


BETWEEN = {
    "a random draw": lambda y: F.dropout(y, 0.5) + 1,
    "a view of memory": lambda y: y.as_strided(y.shape, (128, 16, 1, 4)),
    "a custom backward": Doubled.apply,
    "a checkpoint": lambda y: checkpoint(torch.tanh, y, use_reentrant=False),
    "an op on a tape": lambda y: y.cummax(2)[0],
}


@pytest.mark.parametrize("name", BETWEEN)
def test_ops_between_convolutions_see_what_they_see_in_eager(name):
    def function(x, first, second):
        hidden = F.conv2d(x, first)
        return F.conv2d(BETWEEN[name](hidden), second), hidden

    agree(function, lambda: (leaf(2, 3, 4, 4), leaf(8, 3, 1, 1), leaf(8, 8, 1, 1)), calls=2, executors=["cpu"])


def second_derivative(run, x, *weights):
    (slope,) = torch.autograd.grad(run(x, *weights).square().sum(), x, create_graph=True)
    slope.square().mean().backward()


def writing_the_input(run, x, *weights):
    out = run(x, *weights)
    x.data.mul_(2)
    backward_of_sum(lambda: out)


@pytest.mark.parametrize("use", [second_derivative, writing_the_input])
def test_backward_behaves_as_eagers(use):
    def function(x, first, second):
        return F.conv2d(F.conv2d(x, first).tanh(), second).tanh()

    fast = sferic.compile(function, executors=["cpu"], strict=True)
    for _ in range(2):
        assert not assert_call_matches(
            function, fast, leaf(2, 3, 4, 4), leaf(8, 3, 1, 1), leaf(8, 8, 1, 1), use=use, tolerance=1e-3
        )
    assert sferic.stats(fast).hits == 1
