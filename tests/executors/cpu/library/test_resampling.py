"""Average pooling, linear interpolation and edge padding, and their gradients."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import sferic
from tests.support.cpu_kernels import assert_matches, compiled, library_marks, library_ops, trained
from tests.support.eager import served

pytestmark = library_marks

bilinear = partial(F.interpolate, mode="bilinear")
COPIES = {
    "reflected": partial(F.pad, pad=(3, 9, 0, 2), mode="reflect"),
    "reflected and cut": partial(F.pad, pad=(-7, 5, 4, -2), mode="reflect"),
    "replicated": partial(F.pad, pad=(12, -1, 1, 3), mode="replicate"),
}
AVERAGES = {
    "average": partial(F.avg_pool2d, kernel_size=2),
    "padded": partial(F.avg_pool2d, kernel_size=(3, 4), stride=2, padding=1, ceil_mode=True),
    "inside": partial(F.avg_pool2d, kernel_size=3, stride=(1, 4), padding=1, count_include_pad=False),
    "adaptive": partial(F.adaptive_avg_pool2d, output_size=(4, 13)),
}
CASES = (
    COPIES
    | AVERAGES
    | {
        "larger": partial(bilinear, size=(20, 10)),
        "by a fraction": partial(bilinear, scale_factor=(1.7, 0.45)),
        "aligned": partial(bilinear, size=(1, 23), align_corners=True),
    }
)


def images(channels, dtype=torch.float32):
    return randn(2, 9, 10, channels, dtype=dtype).movedim(-1, 1)


@pytest.mark.parametrize("name", CASES)
def test_nan_and_infinity_reach_the_same_pixels(name):
    x = images(75)
    fast = compiled(CASES[name], x)
    x[0, 3, 4, 7], x[1, 74, 0, 9], x[1, 5, 8, 0], x[0, 6] = torch.nan, torch.inf, -torch.inf, -0.0
    got = assert_matches(fast, CASES[name], x, tolerance=0 if name in COPIES else 2e-6)
    assert torch.equal(got[0, 6].signbit(), CASES[name](x)[0, 6].signbit()) or name not in COPIES | AVERAGES
    assert len(library_ops(fast)) == 1


@pytest.mark.parametrize("name", ["inside", "adaptive"])
def test_the_average_of_a_flat_image_is_exact(name):
    x = torch.full_like(images(8), 1e6)
    assert (compiled(CASES[name], x)(x) == 1e6).all()


@pytest.mark.parametrize("name", CASES)
def test_gradient(name):
    assert len(library_ops(trained(CASES[name], images(13).requires_grad_()))) == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_floats(dtype):
    x = images(70, dtype).requires_grad_()
    assert len(library_ops(trained(CASES["larger"], x, tolerance=2 * torch.finfo(dtype).eps))) == 2


@pytest.mark.parametrize(
    "resample",
    [partial(F.interpolate, scale_factor=2.5, mode="linear"), partial(F.pad, pad=(2, 5), mode="reflect")],
)
def test_lines_are_resampled_in_a_convolutions_layout(resample):
    def function(x, weight):
        return resample(F.conv1d(x, weight))

    fast = trained(function, randn(2, 4, 20), randn(12, 4, 3, requires_grad=True))
    assert len(library_ops(fast)) == 4


def test_far_places_are_rounded_as_in_eager():
    x = randn(1, 3, 5001, 4).movedim(-1, 1).requires_grad_()
    assert len(library_ops(trained(partial(bilinear, size=(5, 13003)), x, tolerance=2e-6))) == 2


def test_planes_are_copied_to_be_pooled():
    def function(x, weight):
        return F.conv2d(F.avg_pool2d(x, 3, 1, 1), weight)

    fast = compiled(function, randn(2, 8, 9, 11), weight := randn(8, 8, 1, 1), dynamic={0: [0, 2, 3]})
    for shape in ((2, 8, 9, 11), (3, 8, 70, 40)):
        assert_matches(fast, function, randn(shape), weight)
    assert len(library_ops(fast)) == 2


def test_a_reflection_that_data_makes_too_wide_raises_as_eager_does():
    def function(x, width):
        return F.pad(x, (width, 0, 0, 0), "reflect")

    fast, x = sferic.compile(function), images(8)
    fast(x, torch.tensor(2))
    assert torch.equal(served(fast, x, torch.tensor(9)), function(x, 9)) and library_ops(fast)
    with pytest.raises(RuntimeError, match="Padding size"):
        fast(x, torch.tensor(10))
