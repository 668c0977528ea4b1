"""A compiled call's place in torch's autograd graph means what eager's does."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import sferic
from sferic.transforms.autograd import pieces
from tests.support.tensor_programs.library import gate
from tests.support.training import PLAIN, agree, backward_graphs, leaf, warmed


def two_heads(x, trunk, left, right):
    hidden = (x @ trunk).tanh()
    return hidden @ left, (hidden @ right).log(), x.cos()


def two_heads_inputs():
    return torch.randn(3, 4), leaf(4, 4), leaf(4, 2), leaf(4, 2)


def test_each_output_requires_grad_as_in_eager():
    def use(run, *inputs):
        return [out.requires_grad for out in run(*inputs)]

    agree(two_heads, two_heads_inputs, use)


def test_an_unused_output_gives_no_gradient_and_no_nan():
    def use(run, *inputs):
        run(*inputs)[0].sum().backward()
        assert inputs[3].grad is None

    agree(two_heads, two_heads_inputs, use)


def test_independent_outputs_go_backward_one_after_the_other():
    def use(run, a, b):
        for out in run(a, b):
            out.sum().backward()

    agree(lambda a, b: (a.sin(), b.exp()), lambda: (leaf(3), leaf(3)), use)


def test_a_value_that_only_an_unused_output_reads_counts_as_zero():
    def function(x):
        first = x.sin()
        second = first.exp()
        return first * second, second.cos()

    agree(function, lambda: (leaf(5),), lambda run, x: run(x)[1].sum().backward())


def whole(x):
    features = x.tanh()
    return features.pow(3).sum(), features


def flattened(x):
    features = x.tanh().flatten()
    return features.pow(3).sum(), features


def pooled(x):
    hidden = x.tanh()
    first = hidden[0]
    return first.pow(3).sum() + hidden.exp().sum(), first, hidden


def repeated(x):
    features = x.tanh()
    return (features * x.tanh()).sum(), features


def filled(x):
    features = torch.zeros(3, 4)
    features[1:] = x.tanh()
    return features.exp().sum(), features


def read_through_an_older_view(x):
    features = x.tanh() + 1
    flat = features.view(-1)
    features.mul_(2)[0] = x[1]
    return flat.exp().sum(), features


def read_before_an_untracked_write(x):
    features = x.tanh() + 1
    score = (features + 1).exp().sum()
    with torch.no_grad():
        features.mul_(2)
    return score + features.sin().sum(), features


def of_the_input(x):
    row = x[1]
    return row.exp().sum() + x.sin().sum(), row


@pytest.mark.parametrize(
    "function",
    [
        whole,
        flattened,
        pooled,
        repeated,
        filled,
        read_through_an_older_view,
        read_before_an_untracked_write,
        of_the_input,
    ],
)
def test_gradient_of_one_output_with_respect_to_another(function):
    def use(run, x):
        score, *others = run(x)
        return torch.autograd.grad(score + others[0].mean(), [*others, x])

    agree(function, lambda: (leaf(2, 4),), use)


def test_a_hook_on_an_output_changes_what_flows_from_another():
    def use(run, x):
        score, features = run(x)
        features.register_hook(lambda grad: grad.clamp(max=0.1))
        features.retain_grad()
        score.backward()
        return features.grad

    agree(flattened, lambda: (leaf(2, 4),), use)


def test_retain_graph_accumulation_and_several_forwards():
    def use(run, x, w):
        first, second = run(x, w), run(x * 2, w)
        first.sum().backward(retain_graph=True)
        (first * second).sum().backward()
        with pytest.raises(RuntimeError, match="second time"):
            first.sum().backward()

    agree(lambda x, w: ((x @ w).sin() @ w).exp(), lambda: (torch.randn(2, 3), leaf(3, 3)), use)


def test_what_saves_nothing_can_go_backward_twice():
    def use(run, x, y):
        total = run(x, y).sum()
        total.backward()
        total.backward()

    agree(lambda x, y: x - y.t(), lambda: (leaf(2, 3), leaf(3, 2)), use)


def test_equal_gradients_share_no_memory():
    a, b, c = inputs = leaf(6), leaf(2, 3), leaf(3, 2)
    compiled = warmed(lambda a, b, c: (a + b.flatten() + c.flatten()).sin(), *inputs)
    for _ in range(2):
        compiled(*inputs).backward(torch.ones(6))
    assert_close([x.grad.flatten() for x in inputs], [2 * (a + b.flatten() + c.flatten()).cos()] * 3)


def penalty(run, x, *rest):
    result = run(x * 1.5, *rest)
    score = (result[0] if isinstance(result, tuple) else result).sum()
    (slope,) = torch.autograd.grad(score, x, create_graph=True)
    (score + slope.square().sum()).backward()
    return slope


@pytest.mark.parametrize("function", [whole, pooled, lambda x: F.dropout(x.exp() + torch.rand(4), 0.5).square()])
def test_double_backward(function):
    agree(function, lambda: (leaf(2, 4),), penalty)


def test_double_backward_after_the_statistics_have_moved_on():
    def use(run, x, net):
        score = run(x, net).sum()
        run(x + 1, net)
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        slope.square().sum().backward()
        return net.state_dict()

    def inputs():
        return leaf(5, 3), nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh())

    agree(lambda x, net: net(x), inputs, use, tolerance=1e-3)


def test_third_derivative():
    def use(run, x):
        result = run(x)
        for _ in range(3):
            (result,) = torch.autograd.grad(result.sum(), x, create_graph=True)
        return result

    agree(lambda x: x.sin() * x, lambda: (leaf(4),), use)


def test_batched_gradients():
    def use(run, x):
        return torch.autograd.grad(run(x), x, torch.eye(3), is_grads_batched=True)

    agree(lambda x: x.exp() * x.sum(), lambda: (leaf(3),), use)


def test_a_sparse_gradient_coming_in():
    def use(run, table):
        F.embedding(torch.tensor([0, 2]), run(table), sparse=True).sum().backward()
        assert table.grad.is_sparse
        table.grad = table.grad.to_dense()

    agree(lambda table: table * 3, lambda: (leaf(4, 2),), use)


@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
def test_a_sparse_gradient_going_out(layer):
    def use(run, ids, table, gain):
        run(ids, table, gain).sum().backward()
        assert table.weight.grad.is_sparse
        table.weight.grad = table.weight.grad.to_dense()

    def inputs():
        return torch.randint(4, (2, 3)), layer(5, 3, sparse=True), leaf(3)

    agree(lambda ids, table, gain: (table(ids + 1) * gain).sin(), inputs, use)


def test_saved_tensor_hooks_see_what_backward_uses():
    def use(run, x, w):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().double(), lambda t: t.float() * 0):
            result = run(x, w)
        result.sum().backward()
        assert not w.grad.any()

    agree(lambda x, w: (x @ w).exp(), lambda: (torch.randn(2, 3), leaf(3, 3)), use)


@pytest.mark.parametrize("target", [0, 1], ids=["input", "output"])
def test_writing_to_a_saved_tensor_raises(target):
    def use(run, x):
        tensors = [x * 2]
        tensors.append(run(tensors[0]))
        tensors[target].add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            tensors[1].sum().backward()

    agree(lambda x: x.sin().exp(), lambda: (leaf(4),), use)


@pytest.mark.parametrize("rows", [2, 1024], ids=["small", "large"])
def test_what_eager_does_not_save_may_be_written_to(rows):
    def function(x, data, bias):
        hidden = x + data + bias
        return hidden.sin().sum() * 2, (x + bias).cos() + 1

    def use(run, x, data, bias):
        computed = x * 2
        total, other = run(computed, data, bias)
        for tensor in (computed, data, other):
            tensor.mul_(3)
        with torch.no_grad():
            bias.add_(1)
        (total + other.sum()).backward()

    agree(function, lambda: (leaf(rows, 256), torch.randn(rows, 256), leaf(256)), use, tolerance=2e-3)


def test_an_input_that_the_function_overwrites():
    def function(x, w):
        x.mul_(w).sin_()
        return x * w

    def use(run, x, w):
        computed = x + 1
        (run(computed, w).sum() + computed.exp().sum()).backward()
        return computed

    agree(function, lambda: (leaf(4), leaf(4)), use)


@pytest.mark.parametrize("part", [slice(None), slice(1, None)], ids=["whole", "view"])
@pytest.mark.parametrize("tracked", [False, True])
def test_a_gradient_passes_through_the_input_that_the_function_has_overwritten(part, tracked):
    def function(x, w):
        x[1:].mul_(w)
        tail = x[1:]
        return (x.sin().sum() + tail.exp().sum()), tail

    def use(run, x, w):
        base = x * 2 if tracked else x.detach() * 2
        given = base[part] if part.start else base
        total, tail = run(given, w)
        given.register_hook(lambda grad: grad * 3)
        return torch.autograd.grad(total + base.sum(), (given, tail, w, *[x] * tracked)), base

    agree(function, lambda: (leaf(4), leaf(1)), use)


def test_an_output_may_be_written_to():
    def use(run, x):
        result = run(x)
        result[0].mul_(2)
        result.square().sum().backward()

    agree(lambda x: (x * 3).t(), lambda: (leaf(2, 3),), use)


@pytest.mark.usefixtures("no_collector")
def test_nothing_waits_for_the_collector():
    w = leaf(4)
    compiled = warmed(lambda x, w: ((x + w).exp(), (x + 1).relu()), leaf(4) * 2, w)
    x = leaf(4) * 2
    first, second = compiled(x, w)
    x += second  # the input now has the call in its history
    watched = [weakref.ref(tensor.untyped_storage()) for tensor in (x, first, second)]
    del x, first, second
    assert not any(ref() is not None for ref in watched)


def test_saved_tensors_are_freed_as_backward_goes():
    alive = []
    watched = []

    @torch.library.custom_op("sferic_tests::count_saved", mutates_args=())
    def count(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    def backward(ctx, grad):
        alive.append(sum(ref() is not None for ref in watched))
        return grad

    count.register_autograd(backward)

    def function(x, w):
        x = count(x)
        for _ in range(4):
            x = (x @ w).tanh()
        return x.sum()

    def pack(tensor):
        watched.append(weakref.ref(tensor.untyped_storage()))
        return tensor.detach()

    inputs = leaf(8, 8), leaf(8, 8)
    compiled = warmed(function, *inputs)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        total = compiled(*inputs)
    total.backward(retain_graph=True)
    total.backward()
    assert alive[0] == len(watched) >= 6
    assert alive[1] <= 2  # the weight, and the custom op's result on its tape


def test_parameters_get_their_gradients_as_backward_goes(monkeypatch):
    monkeypatch.setattr(pieces, "PART_BYTES", 2 * 16 * 16 * 4)

    def inputs():
        return torch.randn(2, 16), nn.ModuleList(nn.Linear(16, 16) for _ in range(6))

    def function(x, layers):
        for layer in layers:
            x = x + layer(x).tanh()
        return x

    compiled = agree(function, inputs)
    assert len(backward_graphs(compiled)) == 3
    x, layers = inputs()
    first_is_missing = []
    layers[-1].weight.register_post_accumulate_grad_hook(
        lambda _: first_is_missing.append(layers[0].weight.grad is None)
    )
    compiled(x, layers).sum().backward()
    assert first_is_missing == [True]
    agree(function, lambda: (leaf(2, 16), inputs()[1]), penalty)


def test_a_checkpoint_around_a_call_that_takes_another_branch():
    signs = iter([1, -1, 1, -1])

    def use(run, x):
        checkpoint(lambda x: run(x * 2).exp(), x, use_reentrant=False).sum().backward()

    agree(
        lambda x: x.sin() if x.sum() > 0 else x.cos(), lambda: ((torch.rand(3) * next(signs)).requires_grad_(),), use, 4
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_compiled_calls(reentrant):
    """Each recomputation must save what its forward saved, whether that was traced or served by some variant."""
    net = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Dropout(0.3), nn.Linear(4, 4), nn.Tanh())
    twin = copy.deepcopy(net)
    compiled = sferic.compile(twin, **PLAIN)
    for rows in ([2], [2], [2, 3], [2, 5]):
        batches = [leaf(count, 4) for count in rows]
        for run in (net, compiled):
            torch.manual_seed(1)
            results = [checkpoint(lambda x, run=run: run(run(x)), x, use_reentrant=reentrant) for x in batches]
            sum(result.sum() for result in results).backward()
        assert_close([p.grad for p in twin.parameters()], [p.grad for p in net.parameters()])
    assert sferic.stats(compiled).hits and not sferic.stats(compiled).fallbacks


def test_dynamo_does_not_trace_a_backward():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad * ctx.saved_tensors[0]

    def function(x):
        return Square.apply(x.sin()).cumprod(0).tanh().sum()  # a compiled piece, a custom one and a tape

    def backend(module, examples):
        traced.append(module)
        return module

    traced, x = [], leaf(4)
    loss = warmed(function, x)(x)
    torch.compiler.reset()
    torch.compile(lambda total: total.backward(), backend=backend)(loss)
    assert not traced
    assert_close(x.grad, torch.autograd.grad(function(x), x)[0])


def test_a_seed_that_passes_through_a_tape_is_not_kept_as_a_gradient():
    fast = sferic.compile(lambda x: gate(x, x * x), executors=["torch"])
    for _ in range(2):
        x, seed = torch.ones(3, requires_grad=True), torch.ones(3)
        fast(x).backward(seed)
        assert x.grad.data_ptr() != seed.data_ptr()
    assert sferic.stats(fast).hits == 1
