"""Max pooling of channels-last images, and its gradient."""

import functools

import pytest
import torch
import torch.nn.functional as F

from tests.support.cpu_kernels import assert_matches, compiled, library_marks, library_ops, trained

pytestmark = library_marks

SETTINGS = [
    {"kernel_size": 2},
    {"kernel_size": (3, 2), "stride": 2, "padding": 1, "ceil_mode": True},
    {"kernel_size": 3, "stride": (1, 2), "padding": 1, "dilation": 2},
]


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("with_indices", [False, True])
def test_ties_infinities_and_nan(settings, with_indices):
    function = functools.partial(F.max_pool2d, return_indices=with_indices, **settings)
    x = torch.randn(2, 9, 10, 19).round().movedim(-1, 1)
    fast = compiled(function, x)
    x[0, 3, 4, 4:6], x[1, 18] = float("nan"), float("-inf")
    assert_matches(fast, function, x, tolerance=0)
    assert len(library_ops(fast)) == 1


@pytest.mark.parametrize(("settings", "channels"), list(zip(SETTINGS, (5, 70, 64), strict=True)))
def test_gradient(settings, channels):
    x = torch.randn(2, 9, 10, channels).movedim(-1, 1).requires_grad_()
    assert len(library_ops(trained(functools.partial(F.max_pool2d, **settings), x))) == 2


def test_lines_are_pooled_in_a_convolutions_layout():
    def function(x, weight):
        return F.max_pool1d(F.conv1d(x, weight), 3, 2, 1)

    fast = trained(function, torch.randn(2, 4, 20), torch.randn(12, 4, 3, requires_grad=True))
    assert sum("max_pool" in kernel[0] for kernel in library_ops(fast)) == 2
