"""Programs that speak to autograd: custom Functions, hooks, checkpoints, and the modes that stop or cast gradients."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import sferic
from tests.support.eager import backward_of_sum, gradients
from tests.support.training import PLAIN, agree, leaf, saved_bytes, warmed

SETTINGS = {"strength": 1.0}


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -SETTINGS["strength"] * grad


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale, shift):
        result = scale * x**3 + shift
        ctx.save_for_backward(x, None, result)
        ctx.scale, ctx.rows, ctx.mask = scale, x.shape[0], x > -1
        return result, "cubed", x.argmax()

    @staticmethod
    def backward(ctx, grad, no_text, no_index):
        x, nothing, result = ctx.saved_tensors
        assert nothing is None and x.requires_grad and x.shape[0] == ctx.rows
        shift = grad * result if ctx.needs_input_grad[2] else None
        return 3 * ctx.scale * x.view(-1).view(x.shape) ** 2 * grad * ctx.mask, None, shift


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(a, b, gain=2.0):
        return a * gain, b * gain, a + b

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.gain = inputs[2]
        ctx.mark_non_differentiable(output[2])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx, left, right, _):
        return left * ctx.gain, None if right is None else right * ctx.gain, None


def falls_back(function, make_inputs, reason, use=backward_of_sum):
    compiled = sferic.compile(function, executors=["torch"])
    with pytest.warns(Warning, match=reason):
        for _ in range(3):
            inputs = make_inputs()
            twins = copy.deepcopy(inputs)
            assert_close((use(compiled, *inputs), gradients(inputs)), (use(function, *twins), gradients(twins)))


def test_a_backward_reads_outside_state_when_it_runs(monkeypatch):
    def use(run, x):
        result = run(x)
        monkeypatch.setitem(SETTINGS, "strength", torch.rand(()).item())
        result.sum().backward()

    agree(lambda x: Reverse.apply(x.exp()).sin() + x, lambda: (leaf(4),), use)


def cubed(x, shift):
    result, text, index = Cube.apply(x.t().contiguous().sin(), 0.5, shift)
    return result.tanh() * len(text), index


@pytest.mark.parametrize("trainable", [False, True])
def test_saved_tensors_attributes_and_results_that_are_no_tensors(trainable):
    agree(cubed, lambda: (leaf(3, 2), torch.randn(2, 3, requires_grad=trainable)))


def test_a_custom_function_at_changing_sizes():
    sizes = iter(range(2, 7))

    def inputs():
        rows = next(sizes)
        return leaf(3, rows), leaf(rows, 3)

    assert sferic.stats(agree(cubed, inputs, calls=5)).traces <= 2


def test_a_backward_that_gives_none_leaves_grad_none():
    def function(a, b):
        left, _, constant = Pair.apply(a.sin(), b.cos())
        return left * constant, constant

    compiled = agree(function, lambda: (leaf(3), leaf(3)))
    a, b = leaf(3), leaf(3)
    compiled(a, b)[0].sum().backward()
    assert b.grad is None


def test_double_backward_through_a_custom_function():
    def use(run, x, shift):
        (slope,) = torch.autograd.grad(run(x, shift)[0].sum(), x, create_graph=True)
        slope.square().sum().backward()

    agree(cubed, lambda: (leaf(3, 2), leaf(2, 3)), use)


def test_a_custom_function_without_gradients():
    x = leaf(3)
    with torch.no_grad():
        result = warmed(lambda x: Reverse.apply(x), x)(x)
    assert_close(result, x)
    assert not result.requires_grad


def test_a_function_that_writes_to_its_argument_falls_back():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.mul_(2)

        @staticmethod
        def backward(ctx, grad):
            return grad * 5

    def function(x):
        y = x.sin() + 1
        Double.apply(y)
        return y

    falls_back(function, lambda: (leaf(3),), "writes to its argument")


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_a_deprecated_module_backward_hook_falls_back():
    def inputs():
        net = nn.Tanh()
        net.register_backward_hook(lambda module, grads, _: (grads[0] * 2,))
        return leaf(4, 3), net

    falls_back(lambda x, net: net(x).sin(), inputs, "grad_fn")


def test_hooks_run_in_order_on_the_whole_gradient():
    def function(x, limit, seen):
        hidden = x.sin()
        before = hidden.exp()
        hidden.register_hook(lambda grad: grad.clamp(max=limit))
        hidden.register_hook(seen.append)
        return before + hidden.cos()

    def use(run, x):
        seen = []
        run(x, 0.5, seen).sum().backward()
        assert len(seen) == 1
        return seen

    agree(function, lambda: (leaf(6),), use)


def test_a_hook_stays_with_the_state_that_it_was_hung_on():
    def function(x):
        hidden = x * 2
        hidden.register_hook(lambda grad: grad + 1)
        side = hidden + 1
        return hidden.relu_().exp() + side

    agree(function, lambda: (leaf(6),))


def test_a_hook_on_an_input_and_a_retained_gradient():
    def function(x, kept):
        x.register_hook(lambda grad: grad * 3)
        kept.append(x.sin())
        kept[0].retain_grad()
        return kept[0].exp()

    def use(run, x):
        kept = []
        run(x, kept).sum().backward()
        return kept[0].grad

    agree(function, lambda: (leaf(4),), use)


def test_a_handle_that_escapes_removes_its_own_hook():
    def function(x):
        hidden = x.sin()
        return hidden.exp(), hidden.register_hook(lambda grad: grad * 0)

    compiled = sferic.compile(function, executors=["torch"])
    with pytest.warns(Warning):
        for _ in range(3):
            x = leaf(3)
            result, handle = compiled(x)
            handle.remove()
            result.sum().backward()
            assert_close(x.grad, x.sin().exp() * x.cos())


def blocks(count=3, width=16):
    def block():
        return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(0.2))

    return nn.ModuleList(block() for _ in range(count))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_save_only_their_inputs_and_masks(reentrant):
    def function(x, layers):
        for layer in layers:
            x = checkpoint(lambda x, layer=layer: x + layer(x), x, use_reentrant=reentrant)
        return x

    compiled = agree(function, lambda: (leaf(8, 16), blocks()))
    x, layers = leaf(8, 16), blocks()
    fresh = sferic.compile(function, **PLAIN)
    assert saved_bytes(fresh, x, layers) == 2 * x.nbytes, "the call that traces"
    assert saved_bytes(compiled, x, layers) == 2 * x.nbytes + 3 * x.numel()


def test_nested_and_sequential_checkpoints_at_changing_sizes():
    sizes = iter(range(2, 7))

    def function(x, layers):
        rows = x.shape[0]

        def outer(x, gain):
            return checkpoint_sequential(layers[0], 2, x, use_reentrant=False).view(rows, -1) * gain

        return checkpoint(outer, x, gain=rows, use_reentrant=False)

    compiled = agree(function, lambda: (leaf(next(sizes), 16), blocks(1)), calls=5)
    assert sferic.stats(compiled).traces <= 2


def test_a_checkpoint_with_side_effects_falls_back():
    def use(run, x, norm):
        run(x, norm).square().sum().backward()
        return norm.state_dict()

    def function(x, norm):
        return checkpoint(norm, x, use_reentrant=False).exp()

    falls_back(function, lambda: (leaf(4, 3), nn.BatchNorm1d(3, momentum=None)), "changes state outside", use)


def test_a_frozen_start_made_to_require_grad_for_a_reentrant_checkpoint():
    def function(x, layers):
        start = x.sin().requires_grad_()
        return checkpoint(layers[0], start, use_reentrant=True), start.cos()

    agree(function, lambda: (torch.randn(8, 16), blocks(1)))


def test_a_new_leaf_that_the_caller_gets_falls_back():
    def function(x):
        start = x.sin().requires_grad_()
        return start.exp(), start

    def use(run, x):
        result, start = run(x)
        result.sum().backward()
        return start.grad

    falls_back(function, lambda: (torch.randn(3),), "made to require grad", use)


def test_no_grad_detach_and_writes_to_views():
    def function(x, w):
        hidden = x @ w
        with torch.no_grad():
            target = hidden.tanh()
            hidden[0] += 1
        canvas = hidden * hidden.detach()
        canvas[:, :2] = w[0, :2]
        canvas[1].mul_(x[0])
        return (canvas - target).square()

    agree(function, lambda: (leaf(3, 3), leaf(3, 3)))


def test_autocast_with_a_full_precision_island():
    def function(x, w):
        rough = F.linear(x, w).relu()
        with torch.autocast("cpu", enabled=False):
            return rough, rough.float() @ w

    def use(run, x, w):
        with torch.autocast("cpu"):
            results = run(x, w)
        (results[0].float() + results[1]).sum().backward()
        return results

    agree(function, lambda: (leaf(4, 8), leaf(8, 8)), use, tolerance=2e-2)


def test_statistics_and_dropout_follow_eager():
    def inputs():
        return leaf(4, 2, 5, 5), nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Dropout(0.4), nn.Dropout2d())

    def use(run, x, net):
        return backward_of_sum(run, x, net), net.state_dict()

    agree(lambda x, net: net(x), inputs, use, tolerance=1e-3)
