"""ATen's backward ops against torch: their values at another size, and their own gradients."""

import pytest
import torch

from tests.support.op_rules import assert_values, check_gradients, check_values, decomposed, run_typed, tensors_in
from tests.support.recording import record

aten = torch.ops.aten


def layer_norm_backward(wanted):
    def backward(grad, x):
        weight = x[0].detach() + 1
        _, mean, scale = aten.native_layer_norm(x, [4], weight, weight, 1e-5)
        return tensors_in(aten.native_layer_norm_backward(grad, x, [4], mean, scale, weight, weight, wanted))

    return backward


CASES = {
    "tanh": aten.tanh_backward,
    "sigmoid": aten.sigmoid_backward,
    "gelu": lambda grad, x: (aten.gelu_backward(grad, x), aten.gelu_backward(grad, x, approximate="tanh")),
    "softplus": lambda grad, x: aten.softplus_backward(grad, x, 2, 1),
    "threshold": lambda grad, x: aten.threshold_backward(grad, x, 0),
    "leaky_relu": lambda grad, x: aten.leaky_relu_backward(grad, x, 0.1, False),
    "softmax": lambda grad, x: aten._softmax_backward_data(grad, x, 0, x.dtype),
    "log_softmax": lambda grad, x: aten._log_softmax_backward_data(grad, x, -1, x.dtype),
    "mse": lambda grad, x: (aten.mse_loss_backward(grad[0, 0], x, grad, 1), aten.mse_loss_backward(grad, x, x * 2, 0)),
    "slice": lambda grad, x: aten.slice_backward(grad * x, [len(x), 9], 1, -6, 7, 1),
    "select": lambda grad, x: aten.select_backward(grad * x, [len(x), 3, 4], -2, -1),
    "layer_norm": layer_norm_backward([True, True, True]),
    "layer_norm_of_input": layer_norm_backward([True, False, False]),
}


@pytest.mark.parametrize("name", CASES)
def test_values(name):
    function = CASES[name]
    check_values(function, torch.randn(3, 4), torch.randn(3, 4))
    if name in ("slice", "select"):  # their sizes are arguments
        return
    graph = record(function, torch.randn(3, 4), torch.randn(3, 4), dynamic={0: [0], 1: [0]}).graph
    inputs = torch.randn(5, 4), torch.randn(5, 4)
    assert_values(run_typed(decomposed(graph), *inputs), tensors_in(function(*inputs)))


@pytest.mark.parametrize("name", [name for name in CASES if "norm" not in name])
def test_gradients(name):
    check_gradients(CASES[name], *[torch.randn(3, 4, dtype=torch.float64, requires_grad=True) for _ in range(2)])
