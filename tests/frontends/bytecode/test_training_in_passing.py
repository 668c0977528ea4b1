"""What training code does in passing: it sets `.data`, freezes weights, hooks modules and checkpoints batch norms.

Each program runs twice over: with its backward and update outside the compiled function, and as one whole step.
"""

import contextlib
import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import sferic
from tests.support.eager import assert_same, served, without_kernels
from tests.support.training import PLAIN, leaf, saved_bytes, warmed

aten = torch.ops.aten
both_ways = pytest.mark.parametrize("whole", [False, True], ids=["loss", "step"])


def mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))


def convolution():
    return nn.Sequential(nn.Unflatten(1, (1, 3)), nn.Conv1d(1, 3, 3), nn.Flatten())


def trains_alike(loss, make=mlp, whole=False, **options):
    """Train two networks by `loss(first, second, x)`. All that they hold must match eager's after each step."""

    def step(nets, x, loss):
        value = loss(*nets, x)
        value.backward()
        with torch.no_grad():
            grads = [weight.grad for weight in nets.parameters()]
            for weight in nets.parameters():
                if weight.grad is not None:
                    weight.sub_(weight.grad * 0.1)
                weight.grad = None
        return value.detach(), grads

    compiled, seen = sferic.compile(step if whole else loss, **(PLAIN | options)), []
    for run, inner in ((step, loss), (compiled, loss) if whole else (step, compiled)):
        torch.manual_seed(0)
        nets = nn.ModuleList([make(), make()])
        seen.append([])
        for size in (4, 4, 5, 6, 7):
            result = run(nets, torch.randn(size, 3), inner)
            seen[-1].append(copy.deepcopy((result, nets.state_dict(), [w.requires_grad for w in nets.parameters()])))
    assert_same(seen[1], seen[0], 1e-5)
    stats = sferic.stats(compiled)
    assert stats.hits >= 2 and not stats.fallbacks, sferic.explain(compiled)


# `.data`


def momentum_encoder(query, key, x):
    with torch.no_grad():
        for fast, slow in zip(query.parameters(), key.parameters(), strict=True):
            slow.data = slow.data * 0.9 + fast.data * 0.1
        target = key(x)
    return (query(x) * target).sum()


def clips_first(first, second, x):
    for weight in second.parameters():
        weight.data = weight.data.clamp(-0.2, 0.2)
        weight.data.mul_(0.9)
        weight.data += 0.01
    return second(first(x)).square().sum()


def swaps(first, second, x):
    for a, b in zip(first.parameters(), second.parameters(), strict=True):
        a.data, b.data = b.data, a.data
    return (first(x) * second(x).detach()).sum()


def straight_through(first, second, x):
    hidden = first(x)
    hidden.data = hidden.data.sign()
    return second(hidden).square().sum()


@both_ways
@pytest.mark.parametrize("make", [pytest.param(mlp, marks=pytest.mark.slow), convolution])
@pytest.mark.parametrize("loss", [momentum_encoder, clips_first, swaps, straight_through])
def test_assigning_data(loss, make, whole):
    trains_alike(loss, make, whole)


def writes_afterwards(first, second, x):
    value = second(first(x)).square().sum()
    for weight in second.parameters():
        weight.data.mul_(0.5)
    return value


def restores_afterwards(first, second, x):
    kept = [weight.data for weight in second.parameters()]
    for weight in second.parameters():
        weight.data = weight.data.sign()
    value = second(first(x)).square().mean()
    for weight, old in zip(second.parameters(), kept, strict=True):
        weight.data = old
    return value


@pytest.mark.parametrize("make", [mlp, convolution])
@pytest.mark.parametrize("loss", [writes_afterwards, restores_afterwards])
def test_backward_sees_later_data_where_eagers_does(loss, make):
    trains_alike(loss, make)


def test_a_step_whose_backward_would_see_later_data_is_split():
    trains_alike(restores_afterwards, convolution, whole=True, strict=False)


def test_the_old_memory_stays_with_whoever_holds_it():
    def double(x):
        before = x[:1]
        x.data = x.data * 2
        x.add_(1)
        return before + 0

    fast = without_kernels(double, strict=True)
    fast(torch.ones(2))
    x = torch.ones(2)
    snapshot = x.detach()
    assert served(fast, x).tolist() == [1] and snapshot.tolist() == [1, 1] and x.tolist() == [3, 3]


@pytest.mark.parametrize("order", ["set write", "set write save", "set save set write", "write set write save"])
def test_a_write_to_new_data_advances_the_version(order):
    def function(x, w):
        result = x + 1
        for step in order.split():
            if step == "set":
                w.data = w.data * 2
            elif step == "write":
                w[1:].add_(1)
            else:
                result = result * w
        return result

    def outcome(run):
        x, w = torch.ones(2, requires_grad=True), torch.ones(2)
        found = []
        for result in (x * w, run(x, w)):
            try:
                found.append(torch.autograd.grad(result.sum(), x))
            except RuntimeError as error:
                found.append("inplace operation" in str(error))
        return found, w, w._version > 0

    fast = without_kernels(function, strict=True)
    outcome(fast)
    assert_same(outcome(functools.partial(served, fast)), outcome(function))


def test_data_that_is_shared_in_one_call_need_not_be_in_the_next():
    def share(a, b):
        a.data = b.data

    fast, b = without_kernels(share, strict=True), torch.ones(2)
    fast(b.detach(), b)
    served(fast, a := torch.zeros(2), b)
    assert a.is_set_to(b)


def test_data_of_another_size_or_dtype():
    def grow(queue, x):
        queue.data = torch.cat([queue, x])
        return queue.sum()

    for dtype in (torch.float32, torch.float64):
        fast, queue = without_kernels(grow), torch.ones(2)
        totals = [fast(queue, torch.ones(1, dtype=dtype)) for _ in range(5)]
        assert_same(torch.stack(totals), torch.arange(3, 8, dtype=dtype))
        assert sferic.stats(fast).hits


def test_new_data_for_a_saved_intermediate_falls_back():
    def function(x):
        hidden = x.detach() * 2
        result = x * hidden
        hidden.data = hidden.data + 1
        return result

    fast = without_kernels(function)
    with pytest.warns(sferic.SfericWarning, match="assignment to `.data`"):
        for _ in range(2):
            fast(x := torch.ones(2, requires_grad=True)).sum().backward()
            assert x.grad.tolist() == [3, 3]


def test_an_attack_that_steps_its_own_leaf_through_data():
    def loss(first, second, x):
        change = torch.zeros_like(x, requires_grad=True)
        for _ in range(2):
            (grad,) = torch.autograd.grad(first(x + change).square().sum(), change)
            change.data = (change + 0.1 * grad).clamp(-0.15, 0.15)
        return first(x + change.detach()).square().sum()

    trains_alike(loss, whole=True)


# Freezing


def frozen_for_a_moment(generator, critic, x):
    critic.requires_grad_(False)
    value = critic(generator(x)).mean()
    critic.requires_grad_(True)
    return value + critic(x).square().mean()


def left_frozen(generator, critic, x):
    for weight in critic.parameters():
        weight.requires_grad = True
    value = critic(x).square().mean()
    for weight in critic.parameters():
        weight.requires_grad = False
    return value + critic(generator(x)).mean()


def takes_turns(first, second, x):
    is_training = next(first.parameters()).requires_grad
    first.requires_grad_(not is_training), second.requires_grad_(is_training)
    return second(first(x)).square().mean()


def frozen_with_new_data(first, second, x):
    second.requires_grad_(False)
    for weight in second.parameters():
        weight.data = weight.data * 0.9
        weight.add_(0.01)
    value = second(first(x)).mean()
    return value + second.requires_grad_(True)(x).square().mean()


@both_ways
@pytest.mark.parametrize("loss", [frozen_for_a_moment, left_frozen, takes_turns, frozen_with_new_data])
def test_freezing_inside(loss, whole):
    trains_alike(loss, convolution, whole, dynamic=True)


def test_a_gan_step_that_leaves_its_critic_frozen():
    def loss(generator, critic, x):
        critic.requires_grad_(True)
        (critic(x).mean() - critic(generator(x).detach()).square().mean()).backward()
        for weight in critic.parameters():
            weight.data.add_(weight.grad, alpha=-0.1).clamp_(-0.3, 0.3)
        critic.requires_grad_(False)
        return critic(generator(x)).mean()

    trains_alike(loss, whole=True, dynamic=True)


def test_an_argument_that_is_made_to_require_grad():
    def function(x):
        return x.requires_grad_().square() if x.sum() > 0 else x + 1

    fast = without_kernels(function, strict=True)
    fast(-torch.ones(2)), fast(torch.ones(2))
    assert not served(fast, x := -torch.ones(2)).requires_grad and not x.requires_grad, "a miss must put the flag back"
    result = served(fast, x := torch.full((2,), 3.0))
    assert torch.autograd.grad(result.sum(), x)[0].tolist() == [6, 6]
    with pytest.raises(RuntimeError, match="leaf"):
        without_kernels(lambda x: x.requires_grad_(False))(x * 2)


# Backward hooks of modules


@both_ways
def test_module_hooks_change_gradients(whole):
    def make():
        net = mlp()
        net[2].register_full_backward_hook(lambda module, inputs, outputs: (inputs[0].clamp(-0.1, 0.1) * 2,))
        net[1].register_full_backward_pre_hook(lambda module, outputs: (outputs[0] + 1,))
        return net

    trains_alike(lambda first, second, x: second(first(x)).square().sum(), make, whole)


def test_what_a_module_hook_is_given():
    class Pair(nn.Module):
        def forward(self, a, scale, b, unused):
            return a * b * scale, "text", a.sin(), b + 1

    net, log = Pair(), []
    net.register_full_backward_hook(lambda module, *grads: log.append((module is net, *grads)))
    function = lambda a, b: net(a, 2, b, a * 2)[0].sum()  # noqa: E731
    fast, a, b = without_kernels(function, strict=True), leaf(2), torch.randn(2)
    fast(a, b)
    function(a, b).backward()
    served(fast, a, b).backward()
    assert len(log) == 2
    assert_same(*log)


# Checkpoints


def normed():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, momentum=0.3), nn.Tanh(), nn.BatchNorm1d(3, affine=False))


@both_ways
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_batch_norm_is_updated_twice(reentrant, whole):
    def loss(first, second, x):
        hidden = first(x)
        for _ in range(2):
            hidden = checkpoint(second, hidden, use_reentrant=reentrant).relu_() + hidden
        return hidden.square().mean()

    trains_alike(loss, normed, whole)


def test_a_norm_that_recomputing_does_not_reach_is_updated_once():
    def loss(first, second, x):
        both = lambda x: (first(x), second[3](x))  # noqa: E731
        return torch.mul(*checkpoint(both, x, use_reentrant=False)).sum()

    trains_alike(loss, normed)


@pytest.mark.parametrize("after", [nn.Identity, nn.Tanh])
def test_a_checkpointed_instance_norm(after):
    def make():
        norm = nn.InstanceNorm1d(1, track_running_stats=True)
        return nn.Sequential(nn.Linear(3, 3), nn.Unflatten(1, (1, 3)), norm, after())

    trains_alike(lambda first, second, x: checkpoint(first, x, use_reentrant=False).sin().sum(), make)


def test_a_checkpoint_that_no_backward_reaches_updates_once():
    norm = nn.BatchNorm1d(3)
    warmed(lambda x: checkpoint(norm, x, use_reentrant=False), leaf(4, 3))
    assert norm.num_batches_tracked == 2


def saves_products(context, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if op is aten.addmm.default else CheckpointPolicy.PREFER_RECOMPUTE


def selectively(policy):
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    return functools.partial(checkpoint, use_reentrant=False, context_fn=contexts)


@both_ways
def test_a_selective_checkpoint_trains(whole):
    trains_alike(lambda first, second, x: selectively(saves_products)(second, first(x)).square().sum(), mlp, whole)


@pytest.mark.parametrize(("policy", "floats"), [([], 0), ([aten.addmm.default], 5 * 4), (saves_products, 5 * 4)])
def test_a_selective_checkpoint_saves_what_its_policy_says(policy, floats):
    net, x = mlp(), leaf(5, 3)
    assert saved_bytes(warmed(lambda x: selectively(policy)(net, x).sum(), x), x) == 4 * floats


def test_other_contexts_fall_back():
    def function(x):
        contexts = lambda: (contextlib.nullcontext(), torch.autocast("cpu", enabled=False))  # noqa: E731
        return checkpoint(torch.sin, x, use_reentrant=False, context_fn=contexts)

    with pytest.warns(sferic.SfericWarning, match="context_fn"):
        without_kernels(function)(x := leaf(2)).sum().backward()
    assert_same(x.grad, x.detach().cos())
