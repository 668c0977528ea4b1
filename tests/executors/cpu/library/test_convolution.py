"""Convolution, its gradients and its epilogues."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.testing import assert_close

import sferic
from sferic.executors.cpu.library.sources import has_matrix_unit
from tests.support.cpu_kernels import (
    assert_matches,
    assert_near,
    assert_packed_once,
    c_source,
    checked,
    compiled,
    final_graph,
    library_marks,
    library_ops,
    renewed,
    trained,
)
from tests.support.eager import served

pytestmark = library_marks


def last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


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
    "one filter": ((2, 9, 40, 40), (1, 9, 3, 3), {}),
    "grouped": ((2, 48, 7, 6), (72, 16, 3, 3), {"groups": 3, "stride": 2, "padding": 1}),
    "narrow groups": ((1, 280, 5, 5), (350, 4, 3, 3), {"groups": 70, "padding": 1}),
    "1-D": ((2, 10, 50), (18, 10, 5), {"stride": 2, "padding": 3, "dilation": 2}),
    "transposed": ((2, 9, 5, 6), (9, 20, 4, 3), {"stride": (2, 3), "padding": 1, "output_padding": (0, 2)}),
    "transposed with gaps": ((2, 8, 7), (8, 5, 2), {"stride": 4, "dilation": 2, "groups": 2, "output_padding": 1}),
}
DEPTHWISE = {
    "depthwise": ((2, 83, 9, 8), (83, 1, 3, 3), {"groups": 83, "padding": 1}),
    "depthwise and uneven": ((1, 8, 5, 9), (8, 1, 5, 2), {"groups": 8, "stride": 2, "padding": 4, "dilation": (1, 3)}),
    "depthwise and transposed": ((2, 70, 9), (70, 1, 4), {"groups": 70, "stride": 2, "output_padding": 0}),
}
WINOGRAD = {
    "many tiles": ((3, 32, 22, 19), (40, 32, 3, 3), {"padding": 1}),
    "many filters": ((4, 80, 8, 8), (130, 80, 3, 3), {"padding": 1}),
    "many of both": ((4, 32, 16, 15), (260, 32, 3, 3), {"padding": 1}),
    "many groups": ((2, 96, 9, 10), (144, 32, 3, 3), {"padding": 1, "groups": 3}),
    "uneven padding": ((1, 48, 14, 11), (32, 48, 3, 3), {"padding": (0, 2)}),
}


CASES = DIRECT | DEPTHWISE | WINOGRAD


def case(name):
    image, weight, settings = CASES[name]
    kind = "conv_transpose" if "output_padding" in settings else "conv"
    return functools.partial(getattr(F, f"{kind}{len(image) - 2}d"), **settings), randn(image), randn(weight)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("layouts", [(torch.clone, torch.clone), (last, last)])
def test_convolution(name, layouts):
    function, x, weight = case(name)
    fast = checked(function, layouts[0](x), layouts[1](weight), randn(function(x, weight).shape[1]))
    assert len(library_ops(fast)) == 1
    assert ("Winograd's" in c_source(fast)) == (name in WINOGRAD)


@pytest.mark.parametrize("name", CASES)
def test_gradients(name):
    function, x, weight = case(name)
    weight = last(weight) if len(name) % 2 else weight
    kernels = library_ops(trained(function, last(x).requires_grad_(), weight.requires_grad_()))
    assert len(kernels) == 3 and ["weight_gradient"] in kernels


@pytest.mark.parametrize("change", [lambda grad: grad.round(), lambda grad: grad * (randn(14, 14) > 2.3)])
def test_a_weights_gradient_is_exact_for_whole_numbers_and_where_no_gradient_arrives(change):
    function = functools.partial(F.conv2d, padding=1)
    x, weight = randn(1, 32, 14, 14), randn(32, 32, 3, 3, requires_grad=True)
    fast = trained(lambda x, weight: function(x, weight), x, weight)
    grad = change(randn(x.shape))
    x = x.round() if torch.equal(grad, grad.round()) else x * (x > 1)
    (got,), (want,) = (torch.autograd.grad(run(x, weight), weight, grad) for run in (fast, function))
    assert torch.equal(got[want == want.round()], want[want == want.round()]) and (want == 0).any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_floats_are_summed_in_float32(dtype):
    function, *operands = case("grouped")
    operands = [each.to(dtype).requires_grad_() for each in (*operands, randn(72))]
    assert len(library_ops(trained(function, *operands, tolerance=2 * torch.finfo(dtype).eps))) == 3 * is_taken(dtype)


def test_autocast():
    convolve, x, weight = case("1-D")
    function = torch.autocast("cpu")(lambda x, weight: convolve(x, weight).tanh())
    fast = trained(function, x, (weight / 8).requires_grad_(), tolerance=0.03)
    assert len(library_ops(fast)) == 2 * is_taken(torch.bfloat16)


def is_taken(dtype):
    return not has_matrix_unit(dtype)


@pytest.mark.usefixtures("dot_products")
class TestPairsOfBfloat16:
    STEP = torch.finfo(torch.bfloat16).eps

    @pytest.mark.parametrize("name", CASES)
    @pytest.mark.parametrize("layout", [torch.clone, last])
    def test_a_result_is_within_one_rounding(self, name, layout):
        function, x, weight = case(name)
        args = [layout(x).bfloat16(), layout(weight).bfloat16(), randn(function(x, weight).shape[1]).bfloat16()]
        fast, args = compiled(function, *args), [renewed(each) for each in args]
        exact = function(*(each.double() for each in args))
        assert_close(served(fast, *args).double(), exact, rtol=0.51 * self.STEP, atol=1e-4)
        assert len(library_ops(fast)) == 1

    @pytest.mark.parametrize("name", ["a stem", "deep", "grouped", "1-D", "transposed with gaps", "many groups"])
    def test_gradients(self, name):
        function, *operands = case(name)
        operands = [each.bfloat16().requires_grad_() for each in operands]
        assert len(library_ops(trained(function, *operands, tolerance=2 * self.STEP))) == 3

    def test_images_of_any_size_are_read_as_they_are(self):
        function, _, weight = case("deep")
        weight = last(weight).bfloat16()
        fast = compiled(function, last(randn(2, 150, 6, 7)).bfloat16(), weight, dynamic={0: [0, 2, 3]})
        assert_matches(fast, function, last(randn(3, 150, 9, 12)).bfloat16(), weight, tolerance=self.STEP)
        assert not [node for node in final_graph(fast).walk() if node.op.name == "region.fusion"]

    def test_a_frozen_weight_is_packed_once(self):
        function, x, weight = case("grouped")
        assert_packed_once(function, last(x).bfloat16(), weight.bfloat16(), tolerance=self.STEP)


def test_a_weights_gradient_has_the_same_bits_on_any_number_of_threads():
    x, weight, grad = randn(3, 8, 40, 40), randn(8, 8, 3, 3, requires_grad=True), randn(3, 8, 38, 38)
    fast, found, before = trained(lambda x, weight: F.conv2d(x, weight), x, weight), [], torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            found += torch.autograd.grad(fast(x, weight), weight, grad)
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*found)


@pytest.mark.parametrize("name", ["grouped", "transposed", "depthwise", "many tiles", "many filters"])
def test_a_frozen_weight_is_packed_once(name):
    function, x, weight = case(name)
    assert_packed_once(lambda x, weight: function(x, weight), last(x), weight)


def by_winograd(x, weight):
    """Our result, and the exact one."""
    function = functools.partial(F.conv2d, padding=1)
    fast = compiled(function, randn(x.shape), randn(weight.shape))
    got = fast(x, weight)
    assert "Winograd's" in c_source(fast)
    return got.double(), function(x.double(), weight.double())


def with_pixel(value, channels=slice(None)):
    x = randn(1, 32, 14, 14)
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
    "zeros under the other taps": lambda: (randn(1, 32, 14, 14) * (randn(14, 14) > 1), with_taps([1.0, 0.7, 0.0])),
    "faint taps": lambda: (randn(1, 32, 14, 14) * (randn(14, 14) > 1), with_taps([1e-4, 1.0, 1e-4])),
    "huge everywhere": lambda: (torch.rand(1, 32, 14, 14) * 3e38, randn(32, 32, 3, 3) * 1e-4),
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
    x = torch.randint(largest // 2, largest + 1, (1, 32, 14, 14)).float()
    assert torch.equal(*by_winograd(x, torch.ones(32, 32, 3, 3)))


def test_a_filter_that_picks_one_pixel_copies_it():
    assert torch.equal(*by_winograd(randn(1, 32, 14, 14), torch.nn.init.dirac_(torch.empty(32, 32, 3, 3))))


def test_ordinary_data_takes_winograds_method():
    """An outlier sends the whole call to the direct kernel, so the last bits of the far outputs tell the two apart."""
    x, weight = randn(1, 32, 14, 14).relu(), randn(32, 32, 3, 3)
    fast = by_winograd(x, weight)[0]
    x[0, 0, 0, 0] = 1e9
    assert not torch.equal(fast[..., 6:], by_winograd(x, weight)[0][..., 6:])


def normalize(x, statistics):
    return F.batch_norm(x, statistics[0], statistics[1].abs() + 0.1, statistics[2], statistics[3])


@pytest.mark.parametrize("channels", [20, 32])
def test_a_residual_block_stores_only_what_it_must(channels):
    def block(x, first, second, statistics):
        y = F.silu(normalize(F.conv2d(x, first, padding=1), statistics))
        return F.hardswish(normalize(F.conv2d(y, second, padding=1), statistics) + x)

    weights = [randn(channels, channels, 3, 3) / 16 for _ in range(2)]
    fast = checked(block, last(randn(2, channels, 12, 11)), *weights, randn(4, channels), tolerance=1e-4)
    kernels = [node for node in final_graph(fast).walk() if node.op.name in ("region.library", "region.fusion")]
    assert [node.op.name for node in kernels if node.outputs[0].shape[0] == 2] == ["region.library"] * 2


def test_an_epilogue_follows_each_remainder_of_a_transposed_convolution():
    convolve, x, weight = case("transposed")

    def function(x, weight, gate, other):
        return convolve(x, weight) * gate + other

    fast = checked(function, last(x), weight, randn(2, 20, 1, 1), last(convolve(x, weight)))
    assert "add" in library_ops(fast)[0]


def test_one_program_serves_any_image_size():
    def function(x, first, second):
        return F.conv2d(F.conv2d(x, first, padding=1).relu(), second, padding=1)

    weights = randn(32, 3, 3, 3), randn(32, 32, 3, 3)
    fast = compiled(function, randn(2, 3, 9, 11), *weights, dynamic={0: [0, 2, 3]})
    for shape in ((2, 3, 9, 11), (3, 3, 4, 30), (4, 3, 17, 5)):
        assert_matches(fast, function, randn(shape), *weights)
    assert len(library_ops(fast)) == 2


def test_training_on_any_length_stays_in_the_library():
    def function(x, first, second):
        return F.conv1d(F.max_pool1d(F.conv1d(x, first, stride=5), 2), second, stride=2)

    weights = randn(8, 1, 10, requires_grad=True), randn(8, 8, 3, requires_grad=True)
    fast = sferic.compile(function, executors=["cpu"], strict=True)
    for length in (100, 131, 78):
        x = randn(2, 1, length)
        got, want = (torch.autograd.grad(run(x, *weights).square().sum(), weights) for run in (fast, function))
        assert_near(torch.cat([each.flatten() for each in got]), torch.cat([each.flatten() for each in want]))
    assert sferic.stats(fast).hits == 1 and len(library_ops(fast)) == 7


def test_training_on_lengths_that_come_from_data_stays_in_the_library():
    def function(x, first, second, width):
        return F.conv_transpose1d(F.conv1d(F.pad(x, (width, width), "reflect"), first), second, stride=2)

    weights = randn(8, 4, 3, requires_grad=True), randn(8, 4, 4, requires_grad=True)
    assert len(library_ops(trained(function, randn(2, 4, 9), *weights, torch.tensor(2)))) == 5


@pytest.mark.parametrize(
    ("function", "image", "weight"),
    [
        (functools.partial(F.conv2d, groups=4), (2, 8, 6, 6), (8, 2, 3, 3)),
        (F.conv_transpose3d, (2, 4, 4, 4, 4), (4, 8, 3, 3, 3)),
    ],
)
def test_other_convolutions_stay_with_torch(function, image, weight):
    assert not library_ops(checked(function, randn(image), randn(weight)))
