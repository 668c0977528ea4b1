"""Convolution in three dimensions."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import sferic
from sferic.executors.cpu.library import volumes
from tests.support.cpu_kernels import (
    assert_matches,
    assert_near,
    checked,
    compiled,
    library_marks,
    library_ops,
    trained,
)
from tests.support.eager import served

pytestmark = library_marks

CASES = {
    "whole frames": ((2, 5, 6, 7, 8), (9, 5, 3, 3, 3), {"padding": 1}),
    "interleaved frames": ((1, 16, 1, 3, 4), (20, 16, 3, 3, 3), {"padding": "same"}),
    "uneven": ((2, 3, 9, 6, 7), (8, 3, 2, 1, 3), {"stride": (3, 1, 2), "padding": (2, 0, 1), "dilation": (2, 1, 1)}),
    "grouped": ((1, 8, 5, 4, 4), (12, 4, 3, 2, 2), {"groups": 2, "stride": 2}),
    "each frame by itself": ((2, 8, 3, 5, 5), (8, 1, 1, 3, 3), {"groups": 8}),
}


@pytest.mark.parametrize("name", CASES)
def test_result_and_gradients(name):
    image, weight, settings = CASES[name]
    function, operands = partial(F.conv3d, **settings), [randn(image), randn(weight), randn(weight[0])]
    assert len(library_ops(checked(function, *operands))) == 1
    assert len(library_ops(trained(function, *(each.requires_grad_() for each in operands)))) == 3


def test_a_large_volume_is_copied_a_stretch_at_a_time(monkeypatch):
    monkeypatch.setattr(volumes, "_LARGE", 0)
    function, operands = partial(F.conv3d, padding=1, stride=(2, 1, 1)), [randn(2, 4, 15, 5, 6), randn(8, 4, 3, 3, 3)]
    assert len(library_ops(checked(function, *operands))) == 3
    assert len(library_ops(trained(function, *(each.requires_grad_() for each in operands)))) == 9


def test_one_program_serves_any_clip():
    function, weight = partial(F.conv3d, padding=1), randn(8, 4, 3, 3, 3)
    fast = compiled(function, randn(2, 4, 5, 6, 7), weight, dynamic={0: [0, 2, 3, 4]})
    assert_matches(fast, function, randn(3, 4, 2, 9, 4), weight)
    assert len(library_ops(fast)) == 1


@pytest.mark.parametrize("training", [False, True])
def test_the_layout_is_carried_through_a_network(training):
    net = nn.Sequential(
        nn.Conv3d(2, 8, 3, bias=False), nn.BatchNorm3d(8), nn.Tanh(), nn.MaxPool3d(2), nn.Conv3d(8, 4, 2)
    )
    net.append(nn.Flatten()).train(training).requires_grad_(training)
    fast = sferic.compile(net, strict=True)
    fast(randn(2, 2, 8, 8, 8))
    x = randn(2, 2, 8, 8, 8)
    got, want = served(fast, x), net(x)
    assert_near(got, want)
    grads = [torch.autograd.grad(y.square().sum(), [*net.parameters()]) if training else () for y in (got, want)]
    for mine, theirs in zip(*grads, strict=True):
        assert_near(mine, theirs, 1e-4)
