"""`torch.func`'s transforms compile whole, and one variant serves every batch size."""

import copy
import functools
import zlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.func import (
    functional_call,
    grad,
    grad_and_value,
    hessian,
    jacfwd,
    jacrev,
    jvp,
    stack_module_state,
    vjp,
    vmap,
)

import sferic
from tests.support.eager import assert_same, follow_eager, served, splits, without_kernels

pytestmark = pytest.mark.filterwarnings("ignore:.*(performance drop|torch.jit.script).*")


def mlp():
    return nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 3))


def weights_of(net):
    return {name: weight.detach() for name, weight in net.named_parameters()}


def at_any_size(function, make):
    """The last calls have sizes that no trace has seen."""
    calls = [make(size) for size in (4, 4, 6, 3, 9)]
    return follow_eager(function, calls, hits=3, strict=True, executors=["torch"])


def pulled_back(x, y):
    result, backward = vjp(lambda x: x.sin() @ x.T, x)
    return result, *backward(y @ y.T)


def writes_in_place(x):
    y = x.clone()
    y[0] = 1.0
    y[1:] *= 2
    return y.add_(x).view(y.size(0), -1).square().sum() * len(x)


def with_pytrees(x, y):
    inner = lambda given, scale: {"a": given["x"] @ given["w"], "b": (torch.ones(2), given["x"][0] * scale)}  # noqa: E731
    return vmap(inner, ({"x": 1, "w": None}, None), {"a": 1, "b": 0})({"x": x.T[None].transpose(1, 2), "w": y[0]}, 2)


TRANSFORMS = {
    "vmap": torch.vmap(lambda x, y: (x * y).sum().tanh() * 2.0),
    "vmap_of_vmap": vmap(vmap(torch.dot, (None, 0)), (0, None)),
    "pytrees": with_pytrees,
    "grad": grad(lambda x, y: (x * y).sin().mean(), argnums=(0, 1)),
    "grad_of_vmap": grad(lambda x, y: vmap(torch.dot)(x, y).square().mean()),
    "grad_of_grad": lambda x, y: vmap(grad(grad(lambda x: torch.tanh(x * 3.0) ** 2)))(x[:, 0]),
    "value_and_aux": grad_and_value(lambda x, y: ((x * y).var(0).sum(), {"twice": y * 2}), has_aux=True),
    "vjp": pulled_back,
    "jvp": lambda x, y: jvp(lambda x: (x.sin() * 3).exp().mean(0), (x,), (y,)),
    "jvp_of_grad": lambda x, y: jvp(grad(lambda x: x.softmax(1).square().sum()), (x,), (y,)),
    "jacrev": jacrev(lambda x, y: (x * y.sum(), y * 2), argnums=1, has_aux=True),
    "jacfwd": jacfwd(lambda x, y: (x * y).cos().sum(1)),
    "hessian": vmap(hessian(lambda x, y: (x * y).tanh().sum() ** 2)),
    "jacfwd_of_jacfwd": jacfwd(jacfwd(lambda x, y: (x @ y.T).tanh().sum())),
    "indices": vmap(lambda x, y: x[y.argmax()] * grad(lambda x: (x * torch.tensor([1.0, 2.0, 3.0])).norm())(x)),
    "named_results": vmap(lambda x, y: (x * y).max(0)),
    "writes": lambda x, y: vmap(grad(writes_in_place))(torch.stack([x, y])),
    "draws_for_each": vmap(lambda x, y: (torch.rand(2), F.dropout(x)), randomness="different"),
    "draws_once": vmap(lambda x, y: x + randn(3), randomness="same"),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_serves_new_sizes_and_has_a_history(name):
    at_any_size(TRANSFORMS[name], lambda size: (randn(size, 3, requires_grad=True), randn(size, 3)))


def per_sample_gradients(net, x, labels):
    def loss(weights, x, label):
        return F.cross_entropy(functional_call(net, weights, x[None]), label[None])

    return vmap(grad(loss), (None, 0, 0))(weights_of(net), x, labels)


def test_per_sample_gradients_of_a_convolution():
    layers = nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 3)
    net = nn.Sequential(*layers)
    at_any_size(per_sample_gradients, lambda size: (net, randn(size, 2, 6, 6), torch.randint(3, (size,))))


@pytest.mark.slow
def test_per_sample_gradients_of_a_transformer():
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, "gelu", batch_first=True)
    net = nn.Sequential(nn.Embedding(7, 4), layer, nn.Flatten(), nn.Linear(20, 3))
    at_any_size(per_sample_gradients, lambda size: (net, torch.randint(7, (size, 5)), torch.randint(3, (size,))))


def test_an_ensemble_on_changing_batches():
    members = [mlp() for _ in range(2)]
    base = copy.deepcopy(members[0]).to("meta")

    def predict(x):
        with torch.no_grad():
            state = stack_module_state(members)
            return vmap(lambda *state: functional_call(base, state, x))(*state)

    at_any_size(predict, lambda size: randn(size, 3))
    assert all(weight.is_meta for weight in base.parameters())


def test_stacked_weights_are_new_leaves():
    members = [mlp() for _ in range(2)]
    fast = without_kernels(lambda: stack_module_state(members), strict=True)
    fast()
    state = served(fast)
    assert_same(state, stack_module_state(members))
    assert all(weight.is_leaf for weight in state[0].values())


def test_meta_learning_with_a_changing_rate():
    def outer_loss(net, x, y, rate):
        def loss(weights, x, y):
            return F.mse_loss(functional_call(net, weights, x), y)

        def adapted(x, y):
            weights = dict(net.named_parameters())
            step = grad(loss)(weights, x, y)
            return loss({name: weights[name] - rate * step[name] for name in weights}, x * 2, y)

        return vmap(adapted)(x, y).mean()

    net = mlp()
    at_any_size(outer_loss, lambda size: (net, randn(2, size, 3), randn(2, size, 3), 1 / size))


@pytest.mark.parametrize(
    "function",
    [
        vmap(torch.sin, chunk_size=4),
        jacrev(torch.tanh, chunk_size=5),
        grad(lambda x: x.chunk(2)[0].square().sum()),
        grad(lambda x: torch.linalg.svdvals(x).sum()),
        grad(lambda x: x[:4].sum() + x[x > 0].square().sum()),
    ],
)
def test_sizes_that_no_formula_follows_are_fixed(function):
    calls = [torch.linspace(-1, 2, size * 3).view(size, 3).sin() for size in (8, 9, 9, 2, 2)]
    follow_eager(function, calls, hits=2, strict=True, executors=["torch"])


def test_the_python_inside_is_guarded_and_its_effects_are_repeated():
    settings, log = {"power": 2}, []

    def loss(x):
        log.append(settings["power"])
        return (x ** settings["power"]).sum() if x.sum() > 0 else x.sum()

    fast, x = without_kernels(grad(loss), strict=True), torch.full((2,), 3.0)
    for power, sign, want in [(2, 1, 6.0), (3, 1, 27.0), (3, -1, 1.0)]:
        settings["power"] = power
        fast(x * sign)
        assert served(fast, x * sign).tolist() == [want] * 2
    assert log == [2, 2, 3, 3, 3, 3]


def test_functional_call_updates_the_buffers_that_it_is_given():
    def run(net, mean, x):
        return functional_call(net, {"running_mean": mean, "weight": net.weight * 2}, x)

    at_any_size(run, lambda size: (nn.BatchNorm1d(3), randn(3), randn(size, 3)))


class Scaled(torch.autograd.Function):
    generate_vmap_rule = True
    factor = 3

    @staticmethod
    def forward(x):
        return x * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, given):
        return given * ctx.saved_tensors[0] * Scaled.factor


def hooked(x):
    hidden = x * x
    hidden.register_hook(lambda given: given * Scaled.factor)
    return hidden.sum() / 2


@pytest.mark.parametrize("loss", [lambda x: Scaled.apply(x).sum(), hooked])
def test_a_backward_in_python_is_guarded(loss, monkeypatch):
    fast, x = without_kernels(vmap(grad(loss)), strict=True), randn(4, 3)
    for factor in (3, 5):
        monkeypatch.setattr(Scaled, "factor", factor)
        fast(x)
        assert_same(served(fast, x + 1), (x + 1) * factor)


def test_autograd_goes_through_a_custom_function_under_a_transform():
    x = randn(4, 3, requires_grad=True)
    follow_eager(grad(lambda x: Scaled.apply(x).sin().sum()), [x, x], strict=True, executors=["torch"])
    splits(lambda x: vmap(Scaled.apply)(x * 2) + 1, "the rule that vmap generates", x)


def test_what_cannot_be_recorded_makes_the_transform_an_opaque_call():
    kept = []
    splits(lambda x: vmap(lambda row: row * zlib.crc32(b"a"))(x + 1) / 2, "zlib.crc32", randn(4, 3))
    splits(lambda x: grad(lambda x: kept.append(x.sin()) or x.sum())(x + 1) / 2, "kept outside", randn(3))


def test_errors_are_eagers():
    for function in (vmap(lambda x: x.item()), vmap(lambda x: x + randn(())), grad(torch.sin)):
        follow_eager(function, [randn(2), randn(3)], hits=0, executors=["torch"])
    assert not torch._C._are_functorch_transforms_active() and not torch._C._len_torch_function_stack()


@pytest.mark.parametrize("transform", [vmap, jacrev, functools.partial(jacfwd, argnums=0)])
def test_a_transform_of_a_compiled_function(transform):
    inner, x = without_kernels(lambda x: x.sin() * x), randn(3)
    want = transform(lambda x: x.sin() * x)(x)
    inner(x), inner(x[0])
    with pytest.warns(sferic.SfericWarning, match="torch.func transform"):
        assert_same(transform(inner)(x), want)
    outer = without_kernels(transform(inner), strict=True)
    outer(x + 1)
    assert_same(served(outer, x), want)


def test_a_function_from_vjp_that_outlives_the_call():
    fast, x = without_kernels(lambda x: vjp(torch.sin, x)[1]), randn(3)
    with pytest.warns(sferic.SfericWarning, match="outlives the call"):
        fast(x + 1)
    assert_same(fast(x)(torch.ones(3)), (x.cos(),))
