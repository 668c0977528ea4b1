"""With `create_graph=True`, a compiled backward gives eager's higher derivatives."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support.backward_programs import FUNCTIONS, Product, two_matrices
from tests.support.training import agree, leaf


@pytest.mark.parametrize("name", FUNCTIONS)
def test_derivatives_to_the_third_order(name):
    def use(run, x, w):
        computed = w * 1.5
        total, found = run(x, computed).sin().sum(), []
        for _ in range(3):
            found += torch.autograd.grad(total, (x, w), create_graph=True, allow_unused=True)
            total = sum(grad.sin().sum() for grad in found[-2:] if grad is not None)
        return found

    agree(FUNCTIONS[name], two_matrices, use, calls=2, tolerance=2e-3)


def penalty(total, x):
    (slope,) = torch.autograd.grad(total, x, create_graph=True)
    slope.square().sum().backward()


@pytest.mark.parametrize(
    "last", [torch.tanh, torch.sin, lambda x: x.logsumexp(0), lambda x: x.cumprod(0), lambda x: Product.apply(x, x / 4)]
)
def test_a_second_derivative_passes_hooks_and_returned_features(last):
    def function(x, w):
        features = last(x @ w)
        features.register_hook(lambda grad: grad * 0.5)
        return features.exp().sum(), features

    def use(run, x, w):
        total, features = run(x, w)
        slopes = torch.autograd.grad(total, (x, features), create_graph=True)
        for _ in range(2):
            slopes = torch.autograd.grad(
                sum(slope.tanh().sum() for slope in slopes), (features, x, w), create_graph=True
            )
        return slopes

    agree(function, two_matrices, use, tolerance=1e-3)


@pytest.mark.parametrize("name", ["product", "linear"])
@pytest.mark.parametrize("trainable", [False, True])
def test_a_weight_that_is_frozen_or_unfrozen_after_the_forward(name, trainable):
    def use(run, x, w):
        total = run(x, w.requires_grad_(trainable)).sum()
        w.requires_grad_(not trainable)
        penalty(total, x)

    agree(FUNCTIONS[name], two_matrices, use)


@pytest.mark.parametrize("rate", [0.0, 0.25])
def test_create_graph_after_the_input_is_refilled_and_the_mode_has_ended(rate):
    def use(run, x, w):
        with sdpa_kernel(SDPBackend.MATH):
            total = run(x, w).sum()
        x.normal_()
        penalty(total, w)

    def function(x, w):
        return F.scaled_dot_product_attention(*[((x * 2) @ w)[None, None]] * 3, dropout_p=rate)

    agree(function, lambda: (torch.randn(4, 8), leaf(8, 8)), use, tolerance=2e-2)


def test_create_graph_after_a_norms_input_is_written_to():
    def use(run, x, w):
        total = run(x, w).sin().sum()
        x.data.mul_(2)
        penalty(total, x)

    agree(FUNCTIONS["norm"], two_matrices, use, tolerance=1e-3)


NORMS = {
    "layer": lambda x, w: F.layer_norm(x, (4,), w),
    "native layer": lambda x, w: torch.native_layer_norm(x, (4,), w, None, 1e-5)[0],
    "group": lambda x, w: F.group_norm(x, 2, w, w * 2),
    "instance": lambda x, w: F.instance_norm(x, weight=w),
    "batch": lambda x, w: F.batch_norm(x, None, None, w, training=True),
    "root mean square": lambda x, w: F.rms_norm(x, (4,), w),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.1)])
def test_a_second_derivative_keeps_a_norms_statistics(name, dtype, tolerance):
    def use(run, x, w):
        total = run(x, w).float().sin().sum()
        x.data.mul_(0.5).add_(0.5)
        penalty(total, x)

    def make_inputs():
        x = torch.randn(2, 4, 3, 4, dtype=dtype) * 4
        layout = torch.channels_last if name == "group" and dtype is torch.float32 else torch.contiguous_format
        return x.to(memory_format=layout).requires_grad_(), (torch.rand(4, dtype=dtype) + 1).requires_grad_()

    agree(NORMS[name], make_inputs, use, calls=2, tolerance=tolerance)


def test_create_graph_under_saved_tensor_hooks_that_copy():
    def use(run, x, w):
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor):
            penalty(run(x, w).sum(), x)

    agree(lambda x, w: (x + w).tanh() * 2, two_matrices, use)
