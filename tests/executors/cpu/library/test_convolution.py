"""Convolution, its epilogues, pooling, and the channels-last layout that they share."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.testing import assert_close

from tests.support.cpu_kernels import (
    assert_matches,
    c_source,
    checked,
    compiled,
    final_graph,
    library_marks,
    library_ops,
)

pytestmark = library_marks


def last(x):
    return x.contiguous(memory_format=torch.channels_last)


DIRECT = {
    "a stem": ((2, 3, 21, 18), (20, 3, 7, 7), {"stride": 2, "padding": 3}),
    "patches": ((2, 3, 16, 16), (70, 3, 8, 8), {"stride": 8}),
    "pointwise": ((1, 19, 5, 7), (33, 19, 1, 1), {}),
    "pointwise with a stride": ((3, 16, 9, 9), (8, 16, 1, 1), {"stride": 2}),
    "one channel": ((2, 1, 9, 9), (16, 1, 3, 3), {}),
    "one pixel": ((2, 12, 1, 1), (16, 12, 3, 3), {"padding": 1}),
    "uneven": ((2, 9, 12, 15), (17, 9, 2, 3), {"stride": (1, 2), "padding": (2, 0), "dilation": (3, 2)}),
    "same": ((1, 5, 8, 9), (9, 5, 5, 3), {"padding": "same", "dilation": (1, 2)}),
    "deep": ((1, 150, 6, 6), (66, 150, 3, 3), {"stride": 2, "padding": 1}),
}
DEPTHWISE = {
    "depthwise": ((2, 83, 9, 8), (83, 1, 3, 3), {"groups": 83, "padding": 1}),
    "depthwise and uneven": ((1, 8, 5, 9), (8, 1, 5, 2), {"groups": 8, "stride": 2, "padding": 4, "dilation": (1, 3)}),
}
WINOGRAD = {
    "many tiles": ((3, 32, 22, 19), (40, 32, 3, 3), {"padding": 1}),
    "many filters": ((2, 80, 7, 7), (130, 80, 3, 3), {"padding": 1}),
    "many of both": ((4, 32, 16, 15), (260, 32, 3, 3), {"padding": 1}),
    "uneven padding": ((1, 48, 14, 11), (32, 48, 3, 3), {"padding": (0, 2)}),
}


@pytest.mark.parametrize("name", DIRECT | DEPTHWISE | WINOGRAD)
@pytest.mark.parametrize("layouts", [(torch.clone, torch.clone), (last, torch.clone), (last, last)])
def test_convolution(name, layouts):
    image, weight, settings = (DIRECT | DEPTHWISE | WINOGRAD)[name]
    function = functools.partial(F.conv2d, **settings)
    fast = checked(function, layouts[0](randn(image)), layouts[1](randn(weight)), randn(weight[0]))
    assert library_ops(fast) == [["conv2d"]]
    assert ("Winograd's" in c_source(fast)) == (name in WINOGRAD)


def by_winograd(x, weight):
    """Our result, and the exact one."""
    function = functools.partial(F.conv2d, padding=1)
    fast = compiled(function, randn(x.shape), randn(weight.shape))
    got = fast(x, weight)
    assert "Winograd's" in c_source(fast)
    return got.double(), function(x.double(), weight.double())


def with_pixel(value, channels=slice(None)):
    x = randn(1, 32, 12, 12)
    x[0, channels, 5, 5] = value
    return x


def with_taps(taps):
    return randn(32, 32, 1, 1) * torch.tensor(taps).outer(torch.tensor(taps))


UNEVEN = {
    "a fill value": lambda: (with_pixel(-1e9), randn(32, 32, 3, 3)),
    "an outlier in one channel": lambda: (with_pixel(1e6, 3), randn(32, 32, 3, 3)),
    "the largest float": lambda: (with_pixel(torch.finfo().max, 3), randn(32, 32, 3, 3) / 9),
    "infinity": lambda: (with_pixel(torch.inf, 3), randn(32, 32, 3, 3)),
    "NaN": lambda: (with_pixel(torch.nan, 3), randn(32, 32, 3, 3)),
    "an outlier under zero taps": lambda: (with_pixel(3e3), with_taps([1.0, 0.7, 0.0])),
    "zeros under the other taps": lambda: (randn(1, 32, 12, 12) * (randn(12, 12) > 1), with_taps([1.0, 0.7, 0.0])),
    "faint taps": lambda: (randn(1, 32, 12, 12) * (randn(12, 12) > 1), with_taps([1e-4, 1.0, 1e-4])),
    "huge everywhere": lambda: (torch.rand(1, 32, 12, 12) * 3e38, randn(32, 32, 3, 3) * 1e-4),
}


@pytest.mark.parametrize("name", UNEVEN)
def test_an_output_errs_only_by_the_rounding_of_its_own_terms(name):
    x, weight = UNEVEN[name]()
    got, want = by_winograd(x, weight)
    terms = F.conv2d(x.double().abs(), weight.double().abs(), padding=1)
    finite = want.isfinite()
    assert ((got - want).abs() <= 2e-6 * terms)[finite].all()
    assert_close(got[~finite], want[~finite], equal_nan=True)


@pytest.mark.parametrize("largest", [1, 255, 50_000])
def test_sums_of_whole_numbers_are_exact(largest):
    x = torch.randint(largest // 2, largest + 1, (1, 32, 12, 12)).float()
    assert torch.equal(*by_winograd(x, torch.ones(32, 32, 3, 3)))


def test_a_filter_that_picks_one_pixel_copies_it():
    assert torch.equal(*by_winograd(randn(1, 32, 12, 12), torch.nn.init.dirac_(torch.empty(32, 32, 3, 3))))


def test_ordinary_data_takes_winograds_method():
    """An outlier sends the whole call to the direct kernel, so the last bits of the far outputs tell the two apart."""
    x, weight = randn(1, 32, 12, 12).relu(), randn(32, 32, 3, 3)
    fast = by_winograd(x, weight)[0]
    x[0, 0, 0, 0] = 1e9
    assert not torch.equal(fast[..., 6:], by_winograd(x, weight)[0][..., 6:])


def normalize(x, statistics):
    return F.batch_norm(x, statistics[0], statistics[1].abs() + 0.1, statistics[2], statistics[3])


@pytest.mark.parametrize("channels", [20, 32])
def test_a_residual_block_is_three_kernels(channels):
    def block(x, first, second, shortcut, statistics):
        y = normalize(F.conv2d(x, first, padding=1), statistics).relu_()
        y = normalize(F.conv2d(y, second, padding=1), statistics)
        y += F.conv2d(x, shortcut)
        return F.max_pool2d(F.relu6(y), 3, 2, 1).mean((2, 3))

    weights = [randn(channels, channels, size, size) for size in (3, 3, 1)]
    fast = checked(block, randn(2, channels, 10, 9), *weights, randn(4, channels), tolerance=1e-3)
    assert sorted(map(len, library_ops(fast))) == [1, 2, 3, 3]


def test_a_result_that_is_needed_twice_is_stored():
    def function(x, weight):
        y = F.conv2d(x, weight)
        return y.relu() + y + y

    assert library_ops(checked(function, randn(2, 4, 6, 6), randn(16, 4, 3, 3))) == [["conv2d"]]


def test_the_layout_is_carried_through_other_ops():
    def function(x, first, second, third):
        y = F.silu(F.group_norm(F.conv2d(x, first, padding=1), 4))
        y = F.conv2d(torch.cat([y, y * x[:, :1]], 1), second)
        return F.conv2d(F.interpolate(y, scale_factor=2), third).flatten(1), y.view(2, -1)

    fast = checked(function, randn(2, 3, 6, 6), randn(16, 3, 3, 3), randn(8, 32, 1, 1), randn(8, 8, 2, 2))
    kernels = [node for node in final_graph(fast).walk() if node.op.name == "region.library"]
    assert len(library_ops(fast)) == 3
    assert [node.args[0].strides[1] == 1 for node in kernels] == [False, True, True]


@pytest.mark.parametrize(
    "settings",
    [{"kernel_size": 2}, {"kernel_size": (3, 2), "stride": 2, "padding": 1, "ceil_mode": True},
     {"kernel_size": 3, "stride": (1, 2), "padding": 1, "dilation": 2}],
)  # fmt: skip
def test_max_pool(settings):
    function, x = functools.partial(F.max_pool2d, **settings), last(randn(2, 19, 9, 10))
    fast = compiled(function, x)
    x[0, 3, 4, 4], x[1, 18] = float("nan"), float("-inf")
    assert_matches(fast, function, x, tolerance=0)
    assert library_ops(fast) == [["max_pool2d"]]


def test_one_program_serves_any_image_size():
    def function(x, first, second):
        return F.conv2d(F.conv2d(x, first, padding=1).relu(), second, padding=1)

    weights = randn(32, 3, 3, 3), randn(32, 32, 3, 3)
    fast = compiled(function, randn(2, 3, 9, 11), *weights, dynamic={0: [0, 2, 3]})
    for shape in ((2, 3, 9, 11), (3, 3, 4, 30), (4, 3, 17, 5)):
        assert_matches(fast, function, randn(shape), *weights)
    assert len(library_ops(fast)) == 2


@pytest.mark.parametrize("function", [functools.partial(F.conv2d, groups=2), lambda x, w: F.conv_transpose2d(x, w[:8])])
def test_other_convolutions_stay_with_torch(function):
    assert not library_ops(checked(function, randn(2, 8, 6, 6), randn(16, 4, 3, 3)))
