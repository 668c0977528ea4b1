"""Max pooling of channels-last images."""

import functools

import pytest
import torch
import torch.nn.functional as F

from tests.support.cpu_kernels import assert_matches, compiled, library_marks, library_ops

pytestmark = library_marks


@pytest.mark.parametrize(
    "settings",
    [{"kernel_size": 2}, {"kernel_size": (3, 2), "stride": 2, "padding": 1, "ceil_mode": True},
     {"kernel_size": 3, "stride": (1, 2), "padding": 1, "dilation": 2}],
)  # fmt: skip
def test_max_pool(settings):
    function, x = functools.partial(F.max_pool2d, **settings), torch.randn(2, 9, 10, 19).movedim(-1, 1)
    fast = compiled(function, x)
    x[0, 3, 4, 4], x[1, 18] = float("nan"), float("-inf")
    assert_matches(fast, function, x, tolerance=0)
    assert library_ops(fast) == [["max_pool2d"]]
