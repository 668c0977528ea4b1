"""Wrapper subclasses as inputs, weights, intermediates, results, gradients and the targets of writes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import sferic
from tests.support.eager import assert_same, served, without_kernels
from tests.support.subclasses import Pair, Quantised, Rounding, pair, unwrapped


def follows(function, make, use=lambda run, *args: run(*args), sizes=(4, 4, 4), traces=1, **options):
    """For the arguments `make(size)`, `use` gives the same with both, and leaves them the same."""
    fast = without_kernels(function, strict=True, **options)
    for seed, size in enumerate(sizes):
        outcomes = []
        for run in (fast, function):
            torch.manual_seed(seed)
            args = make(size)
            result = use(run, *args)
            grads = [arg.grad for arg in args if arg.is_leaf]
            outcomes.append(unwrapped([result, args, grads, [arg._version > 0 for arg in args]]))
        assert_same(*outcomes)
    stats = sferic.stats(fast)
    assert stats.traces <= traces and stats.hits == stats.calls - stats.traces, sferic.explain(fast)
    return fast


def backward(run, *args):
    result = run(*args)
    result.square().sum().backward()
    return result


def op_names(fast, stage="captured"):
    return [node.op.name for node in sferic.graphs(fast)[stage].walk()]


def test_a_weight_with_an_override_serves_any_length():
    def make(size):
        return torch.randn(2, size, 8), Quantised.of(torch.randn(6, 8))

    follows(lambda x, w: F.gelu(F.linear(x, w)) * w.shape[0], make, sizes=(3, 4, 5, 6), traces=2)


def test_a_wrapper_that_is_made_inside_keeps_its_sizes_symbolic():
    def function(x, w):
        quantised = Quantised.of(x)
        return F.linear(quantised, w).view(quantised.shape[0], 2, -1), quantised

    follows(function, lambda size: (torch.randn(size, 8), torch.randn(6, 8)), sizes=(3, 4, 5, 6), traces=2)


def test_a_composite_op_that_a_subclass_calls_is_opened(monkeypatch):
    def dequantise(codes, scales):
        return codes * scales

    library = torch.library.Library("wrapped", "FRAGMENT")
    library.define("dequantise(Tensor codes, Tensor scales) -> Tensor")
    library.impl("dequantise", dequantise, "CompositeImplicitAutograd")
    op = torch.ops.wrapped.dequantise
    monkeypatch.setitem(pytest.importorskip("torch._decomp").decomposition_table, op.default, dequantise)
    monkeypatch.setattr(Quantised, "dense", lambda self: op(self.codes, self.scales))
    fast = follows(F.linear, lambda size: (torch.randn(size, 8), Quantised.of(torch.randn(6, 8))))
    assert op_names(fast) == ["aten.mul.Tensor", "aten.linear.default"]


def test_a_changed_attribute_of_a_weight_is_noticed():
    weight, x = Quantised.of(torch.randn(6, 8)), torch.randn(4, 8)
    fast = without_kernels(lambda x: F.linear(x, weight), strict=True)
    for shift in (0.0, 0.0, 1.0, 2.0, 3.0):
        weight.shift, weight.codes = shift, -weight.codes
        assert_same(fast(x), F.linear(x, weight))
    assert sferic.stats(fast).hits >= 2


def test_the_parts_of_a_parameter_are_static():
    layer = nn.Linear(8, 6, bias=False)
    layer.weight = nn.Parameter(Rounding(torch.randn(6, 8)), requires_grad=False)
    fast = without_kernels(layer, strict=True)
    fast(torch.randn(4, 8))
    inputs = sferic.graphs(fast)["captured"].inputs
    assert [value.tensor.static for value in inputs if value.name.endswith("inner")] == [True]


def test_a_caller_that_turns_overrides_off_gets_eagers_error():
    fast, args = without_kernels(F.linear), (torch.randn(4, 8), Quantised.of(torch.randn(6, 8)))
    fast(*args)
    served(fast, *args)
    with torch._C.DisableTorchFunctionSubclass(), pytest.raises(NotImplementedError):
        fast(*args)


@pytest.mark.parametrize(
    "function",
    [
        lambda p, x: (p * 2 + x).sin(),
        lambda p, x: (1 - p @ x.T).softmax(-1)[1:, 0],
        lambda p, x: torch.cat([p, p.exp()]).chunk(2, 1),
        lambda p, x: F.layer_norm(p, p.shape[1:]).left + x,
        lambda p, x: Pair(x, x * 2).max(0)[0] * p.sum().item(),
        lambda p, x: p.mul_(2).add_(x)[0].zero_(),
        lambda p, x: p.data.mul_(2).left,
        lambda p, x: torch._foreach_mul_([p], 0.5) and None,
        lambda p, x: {p: x}[p] + len(p) + p.numel() + p.is_contiguous(),
    ],
)
def test_dispatch(function):
    follows(function, lambda size: (pair(size, 3), torch.randn(size, 3)))


def test_where_an_inner_tensor_starts_is_guarded():
    fast = without_kernels(lambda p: p[1:].storage_offset(), strict=True)
    assert [fast(Pair(torch.ones(9)[at:][:4], torch.ones(4))) for at in (0, 0, 2, 2)] == [1, 1, 3, 3]
    assert sferic.stats(fast).hits == 2


def test_nested_wrappers():
    follows(lambda p: (p.cos() + p).add_(1), lambda size: (Pair(pair(size), pair(size)),))


def test_dispatch_keeps_sizes_symbolic():
    follows(lambda p: (p * 2).sum(0, keepdim=True) + p, lambda size: (pair(size, 3),), sizes=(4, 5, 6, 7), traces=2)


def test_a_product_with_a_wrapper_keeps_the_batch_symbolic():
    def make(size):
        return torch.randn(2, size, 8), Rounding(torch.randn(6, 8))

    follows(lambda x, w: F.linear(x, w), make, sizes=(3, 4, 5, 6), traces=2)


def test_what_dispatch_reads_is_guarded_and_what_it_changes_is_changed(monkeypatch):
    x, weight = torch.randn(4, 8), Rounding(torch.randn(6, 8))
    fast = without_kernels(lambda x: F.linear(x, weight), strict=True)
    for step in (0.25, 0.25, 0.25, 0.5, 1.0, 2.0):
        monkeypatch.setattr(Rounding, "step", step)
        before = Rounding.products
        assert_same(fast(x), F.linear(x, weight))
        assert Rounding.products == before + 2
    assert sferic.stats(fast).hits >= 3


def test_inner_ops_are_fused_and_checked():
    fast = follows(lambda p: (p * 2).sin() + 1, lambda size: (pair(size, 3),), executors=None, check=True)
    assert "region.fusion" in op_names(fast, "claim")


def test_inference_mode():
    fast = without_kernels(lambda p, w: F.linear(p, w).relu(), strict=True)
    with torch.inference_mode():
        for _ in range(3):
            p, w = pair(2, 4, 3), torch.randn(5, 3)
            assert_same(unwrapped(fast(p, w)), unwrapped(F.linear(p, w).relu()))
    assert sferic.stats(fast).hits == 2


# Gradients.


def residual_in_place(p, w):
    hidden = p @ w
    hidden += p
    return hidden.relu_()


@pytest.mark.parametrize(
    "function",
    [
        lambda p, w: F.linear(p.tanh(), w.cos()).exp(),
        lambda p, w: torch.mul(*(p * w[0]).chunk(2)) + p.detach()[:2],
        lambda p, w: p.contiguous() * p * w.argmax(),
        lambda p, w: checkpoint(lambda p: (p @ w).sin(), p * 2, use_reentrant=False),
        residual_in_place,
    ],
)
def test_gradients_are_wrappers_as_in_eager(function):
    def make(size):
        return pair(size, 3, requires_grad=True), pair(3, 3, requires_grad=True)

    follows(function, make, backward)


def test_the_gradient_is_the_subclasss_own():
    def make(size):
        return torch.randn(size, 8, requires_grad=True), Rounding(torch.randn(6, 8)).requires_grad_()

    def function(x, w):
        total = x[:, :6].sin()
        total += F.linear(x.cos(), w)
        return total

    follows(function, make, backward, sizes=[4] * 4, traces=2)  # the second makes its counter symbolic


def test_second_and_third_derivatives():
    def differentiate(run, p):
        result = run(p)
        for _ in range(3):
            (result,) = torch.autograd.grad(result.square().sum(), p, create_graph=True)
        return result

    follows(lambda p: (p * p.sin()).tanh(), lambda size: (pair(size, requires_grad=True),), differentiate)


def test_two_forwards_before_their_backwards():
    def twice(run, p, q):
        first, second = run(p), run(q)
        first.sum().backward()
        second.sum().backward()

    follows(lambda p: (p * 2).sin(), lambda size: [pair(size, requires_grad=True) for _ in range(2)], twice)


def test_a_checkpoint_around_the_call():
    def use(run, p):
        return backward(lambda p: checkpoint(run, p, use_reentrant=False), p)

    follows(lambda p: (p * p).sin(), lambda size: (pair(size, requires_grad=True),), use)


def test_a_write_to_a_saved_wrapper_raises_in_backward():
    fast, step = without_kernels(lambda p: p.sin(), strict=True), without_kernels(lambda p: p.mul_(2), strict=True)
    for _ in range(3):
        p = pair(3, requires_grad=True)
        result = fast(p)
        with torch.no_grad():
            step(p)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


class Mirror(torch.autograd.Function):
    """It makes a wrapper, and saves that."""

    @staticmethod
    def forward(ctx, x):
        result = Pair(x.exp(), -x)
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, grad):
        (result,) = ctx.saved_tensors
        return grad.left * result.left - grad.right


def test_a_custom_function_makes_and_saves_a_wrapper():
    follows(lambda x: Mirror.apply(x.cos()) * 3, lambda size: (torch.randn(size, requires_grad=True),), backward)


def test_a_write_to_a_wrapper_with_views_under_autograd_runs_eagerly():
    def function(p):
        hidden = p * 2
        row = hidden[0]
        hidden.mul_(3)
        return row + 1

    with pytest.raises(sferic.SfericError, match="has views"):
        without_kernels(function, strict=True)(pair(2, 3, requires_grad=True))


def test_an_optimizer_steps_wrappers():
    def train(wrap):
        torch.manual_seed(0)
        weight = nn.Parameter(pair(3, 3))
        step = wrap(torch.optim.AdamW([weight], 0.1).step)
        for _ in range(4):
            weight.grad = pair(3, 3)
            step()
        return step, weight

    step, got = train(lambda step: without_kernels(step, strict=True))
    assert_same(unwrapped(got), unwrapped(train(lambda step: step)[1]))
    assert sferic.stats(step).hits == 2


def test_a_backward_inside_the_function_is_compiled_to_inner_ops():
    def step(p, w):
        hidden = (p @ w).tanh()
        (hidden * hidden + p).sum().backward()
        return torch.autograd.grad(p.exp().sum(), p)

    def make(size):
        return pair(size, 3, requires_grad=True), pair(3, 3, requires_grad=True)

    names = op_names(follows(step, make), "finish")
    assert names.count("aten.mm.default") == 2 * 3 and "region.autograd" not in names


def test_a_backward_inside_the_function_gives_the_subclasss_own_gradient():
    def make(size):
        return torch.randn(size, 8, requires_grad=True), Rounding(torch.randn(6, 8))

    follows(lambda x, w: F.linear(x.cos(), w).sin().sum().backward(), make, sizes=[4] * 4, traces=2)


def test_a_backward_inside_the_function_goes_from_a_wrapper_to_plain_tensors():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: Pair(x + 1, x * 2))
        backward = staticmethod(lambda ctx, grad: grad.left + grad.right * 2)

    follows(lambda x: Double.apply(x.cos()).sin().sum().backward(), lambda size: (torch.randn(size).requires_grad_(),))


def test_a_wrapper_is_read_and_written_through_data():
    def average(slow, fast):
        slow.data.mul_(0.9).add_(fast.data, alpha=0.1)
        return slow.data + fast

    follows(average, lambda size: (pair(size, requires_grad=True), pair(size, requires_grad=True)), backward)
