"""Recurrent layers as matrix products and scans, forward and backward."""

import pytest
import torch
from torch import nn, randn
from torch.testing import assert_close

import sferic
from tests.support.cpu_kernels import assert_near, assert_packed_once, final_graph, library_marks, library_ops
from tests.support.eager import follow_eager, served, without_kernels

pytestmark = library_marks


def flat(result):
    return [result] if isinstance(result, torch.Tensor) else [tensor for each in result for tensor in flat(each)]


def outcome(run, layer, x, *states, used=slice(None)):
    """The results, and with grad mode on the gradients that flow from the `used` ones."""
    torch.manual_seed(1)
    results = flat(run(x, *([states if isinstance(layer, nn.LSTM | nn.LSTMCell) else states[0]] if states else [])))
    if torch.is_grad_enabled():
        leaves = [each for each in (x, *states, *layer.parameters()) if each.requires_grad]
        results += torch.autograd.grad(results[used], leaves, [randn(each.shape).to(each) for each in results[used]])
    return results


def check(layer, *shapes, tolerance=2e-5, dtype=torch.float32, **settings):
    fast = sferic.compile(layer, executors=["cpu"], strict=True)
    for _ in range(2):
        inputs = [randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
        found = outcome(fast, layer, *inputs, **settings)
    assert sferic.stats(fast).hits == 1
    for got, want in zip(found, outcome(layer, layer, *inputs, **settings), strict=True):
        assert_near(got, want, tolerance)
    assert [each.stride() for each in found[:1]] == [flat(layer(inputs[0]))[0].stride()]
    return fast


def scans(fast):
    ops = [op for kernel in library_ops(fast) for op in kernel]
    return ops.count("scan"), ops.count("scan_backward")


LAYERS = {
    "gru": (lambda: nn.GRU(12, 21), [(7, 5, 12)], 1),
    "lstm": (lambda: nn.LSTM(12, 21), [(7, 5, 12), (1, 5, 21), (1, 5, 21)], 1),
    "tanh": (lambda: nn.RNN(12, 21, bias=False), [(7, 5, 12), (1, 5, 21)], 1),
    "relu": (lambda: nn.RNN(12, 21, nonlinearity="relu"), [(7, 12)], 1),
    "wide": (lambda: nn.GRU(12, 150, batch_first=True), [(53, 3, 12), (1, 53, 150)], 1),
    "deep gru": (lambda: nn.GRU(12, 21, 2, bidirectional=True, dropout=0.3), [(7, 5, 12), (4, 5, 21)], 4),
    "deep lstm": (lambda: nn.LSTM(12, 21, 2, False, True, 0.3, True), [(5, 7, 12)], 4),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("training", [False, True])
def test_layers(name, training):
    make, shapes, count = LAYERS[name]
    with torch.set_grad_enabled(training):
        assert scans(check(make(), *shapes)) == (count, count * training)


@pytest.mark.parametrize("used", [slice(0, 1), slice(1, 2), slice(2, 3)])
def test_a_gradient_from_one_result(used):
    check(nn.LSTM(12, 21), (7, 5, 12), used=used)


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (lambda: nn.GRUCell(12, 21), [(5, 12), (5, 21)]),
        (lambda: nn.LSTMCell(12, 21), [(5, 12), (5, 21), (5, 21)]),
        (lambda: nn.RNN(12, 21), [(1, 5, 12)]),
    ],
)
def test_a_single_step_is_products_and_fused_kernels(make, shapes):
    fast = check(make(), *shapes)
    assert scans(fast) == (0, 0) and "autograd.tape" not in str(final_graph(fast))


def test_a_narrow_layer_is_computed_in_float32():
    assert scans(check(nn.GRU(12, 21).bfloat16(), (7, 5, 12), dtype=torch.bfloat16, tolerance=0.05)) == (1, 1)


def test_a_gru_under_autocast():
    """Torch's own loop is recorded. It writes to one part of a tensor while another part is saved."""
    layer, x = nn.GRU(4, 8), randn(2, 3, 4)
    function = torch.autocast("cpu")(lambda x: layer(x)[0])
    fast = without_kernels(function, strict=True)
    fast(x)
    got, want = (torch.autograd.grad(out.sum(), layer.weight_hh_l0)[0] for out in (served(fast, x), function(x)))
    assert_near(got, want, 0.03)


def test_one_program_serves_any_length_and_batch():
    layer = nn.GRU(12, 21)
    fast = sferic.compile(layer, executors=["cpu"], strict=True)
    for shape in ((4, 3), (6, 5), (30, 2), (2, 9)):
        x = randn(*shape, 12)
        assert_close(outcome(fast, layer, x), outcome(layer, layer, x), atol=1e-4, rtol=1e-4)
    assert sferic.stats(fast).hits == 2 and scans(fast) == (1, 1)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN])
def test_second_derivatives(kind):
    def penalize(run, layer, x):
        (slope,) = torch.autograd.grad(run(layer, x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()

    layer, x = kind(3, 4, bidirectional=True), randn(5, 2, 3, requires_grad=True)
    fast = sferic.compile(lambda layer, x: layer(x)[0], executors=["cpu"], strict=True)
    fast(layer, x)
    found = []
    for run in (lambda *args: served(fast, *args), lambda layer, x: layer(x)[0]):
        layer.zero_grad()
        penalize(run, layer, x)
        found.append([each.grad for each in layer.parameters()])
    assert_close(*found, atol=1e-4, rtol=1e-4)
    assert scans(fast) == (2, 2)


def test_a_weight_that_is_written_before_backward_raises_as_in_eager():
    layer = nn.GRU(12, 21)
    fast = check(layer, (7, 5, 12))
    out = served(fast, randn(7, 5, 12, requires_grad=True))[0]
    with torch.no_grad():
        layer.weight_hh_l0.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_frozen_weight_is_packed_once():
    def function(x, weight):
        return torch.gru(x, x[:1], [torch.eye(63, 21), weight], False, 1, 0.0, False, False, False)[0]

    assert_packed_once(function, randn(7, 5, 21), randn(63, 21) / 8)


def test_saturated_gates_and_nan():
    layer = nn.GRU(4, 9)
    x = randn(6, 3, 4) * 1e4
    x[3, 1, 2] = torch.nan
    with torch.no_grad():
        follow_eager(lambda x: layer(x)[0] + 2, [randn(6, 3, 4), x], executors=["cpu"])


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("make", [lambda: nn.LSTM(12, 21, proj_size=5), lambda: nn.GRU(12, 21).double()])
def test_other_layers_stay_with_torch(make):
    layer = make()
    assert scans(check(layer, (7, 5, 12), dtype=layer.weight_hh_l0.dtype)) == (0, 0)
