"""A function that goes backward itself is one graph, and leaves all as eager does."""

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import sferic
from sferic.transforms.autograd import generic_ops
from tests.support.steps import Cube, follow, mlp, ops_of, squared, stepping
from tests.support.tensor_programs.library import gate

# Whole steps.


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_step_with_clipping_a_schedule_and_an_average(set_to_none):
    def make(net):
        optimizer = torch.optim.AdamW(net.parameters(), 0.05)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
        average = [p.detach().clone() for p in net.parameters()]

        def step(x):
            loss = squared(net, x)
            loss.backward()
            norm = nn.utils.clip_grad_norm_(net.parameters(), 0.1)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad(set_to_none)
            for mean, p in zip(average, net.parameters(), strict=True):
                mean.lerp_(p.data, 0.1)
            return loss, norm, [mean.clone() for mean in average]

        return step

    follow(make, calls=6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["Adadelta", "Adagrad", "Adam", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"]
)
def test_each_optimizer(name):
    follow(stepping(squared, lambda parameters: getattr(torch.optim, name)(parameters, 0.01)), calls=5)


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}])
def test_an_optimizer_that_takes_all_tensors_at_once(options):
    follow(stepping(squared, lambda parameters: torch.optim.Adam(parameters, 0.01, **options)), calls=5)


def test_kernels_update_in_place_and_no_gradient_leaves_the_program():
    def make(net):
        optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)

        def step(x):
            loss = squared(net, x)
            loss.backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
            return loss

        return step

    fast = follow(make, executors=["cpu", "torch"], check=True)
    assert len(sferic.graphs(fast)["finish"].outputs) == 1
    assert not {"aten.copy_.default", "region.autograd"} & set(ops_of(fast))


def test_a_step_serves_any_batch_size():
    assert sferic.stats(follow(stepping(squared), calls=6, rows=lambda call: 3 + call)).traces <= 3


def test_gradients_accumulate_over_calls_in_the_same_tensors():
    def make(net):
        return lambda x: squared(net, x).backward()

    follow(make, after=lambda _, net: vars(net).setdefault("first", [net[0].bias.grad])[0] is net[0].bias.grad)


def test_a_gradient_has_the_layout_of_its_parameter():
    def net():
        return nn.Sequential(
            nn.Unflatten(1, (3, 1, 1)), nn.Conv2d(3, 2, 3, padding=2).to(memory_format=torch.channels_last)
        )

    follow(stepping(squared), net)


def test_parameters_that_get_equal_gradients_get_their_own_tensors():
    def make(net):
        def step(x):
            net.zero_grad()
            ((net[0] + net[1]) * x[0]).sum().backward()

        return step

    follow(make, lambda: nn.ParameterList(torch.ones(3) for _ in range(3)), after=lambda _, net: net[0].grad.add_(1))


def test_two_networks_take_turns():
    def make(nets):
        generator, critic = nets
        first, second = (torch.optim.SGD(net.parameters(), 0.05) for net in nets)

        def step(x):
            fake = generator(torch.randn_like(x))
            second.zero_grad()
            F.softplus(-critic(x)).mean().backward()
            F.softplus(critic(fake.detach())).mean().backward()
            second.step()
            for p in critic.parameters():
                p.data.clamp_(-0.5, 0.5)
            first.zero_grad()
            F.softplus(-critic(fake)).mean().backward()
            first.step()
            return fake

        return step

    follow(make, lambda: nn.ModuleList([mlp(lambda: nn.ReLU(True), 3), mlp(lambda: nn.BatchNorm1d(5), 1)]), calls=3)


def test_seeds_inputs_and_a_retained_graph():
    def make(net):
        def step(x):
            hidden = net[0](x)
            out = net[2](hidden.sin())
            out.backward(x[:, :2], retain_graph=True, inputs=[net[0].bias, hidden])
            torch.autograd.backward([out.sum(), hidden], [None, hidden.detach()], retain_graph=True)
            unused = grad(hidden.sum(), net.parameters(), allow_unused=True, retain_graph=True)
            return hidden.grad, unused, grad(hidden.sum(), net.parameters(), materialize_grads=True)

        return step

    follow(make)


def test_a_backward_from_a_leaf():
    follow(lambda net: lambda x: net[2].bias.backward(x[0, :2]))


def test_equal_tensors_keep_their_own_gradients():
    def loss(net, x):
        out = net(x)
        first, second, copied = out.view(-1), out.view(-1), torch.empty_like(out).copy_(out)
        total = first.sum() + second.square().sum() + (copied * 1).exp().sum()
        return sum(each.sum() for each in grad(total, (first, second, copied), retain_graph=True)) * total

    follow(stepping(loss))


def test_a_leaf_that_the_function_makes_and_updates():
    def make(net):
        def attack(x):
            delta = torch.zeros_like(x, requires_grad=True)
            for _ in range(2):
                squared(net, x + delta).backward()
                delta.data.add_(delta.grad.sign(), alpha=0.1)
                with torch.no_grad():
                    delta.clamp_(-0.15, 0.15)
                delta.grad.mul_(0.5)
            return delta

        return attack

    follow(make, after=lambda delta, _: (delta.is_leaf, delta.grad))


@pytest.mark.parametrize("enabled", [True, False])
def test_autocast_and_a_scaler(enabled):
    def make(net):
        net.float()
        optimizer, scaler = (
            torch.optim.SGD(net.parameters(), 0.1),
            torch.amp.GradScaler("cpu", enabled=enabled, growth_interval=2),
        )

        def step(x):
            with torch.autocast("cpu", torch.bfloat16):
                loss = net(x.float()).float().square().mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            return scaler.get_scale()

        return step

    follow(make, lambda: nn.Linear(3, 2, bias=False), calls=6)


def test_an_op_without_a_rule_runs_torchs_formula():
    fast = follow(stepping(lambda net, x: net(x).logcumsumexp(0).cumprod(1).sum()))
    assert generic_ops(sferic.graphs(fast)["autograd"])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_computed_again(reentrant):
    def loss(net, x):
        return checkpoint(lambda hidden: F.dropout(net[2](hidden).sin()), net[0](x), use_reentrant=reentrant).sum()

    assert ops_of(follow(stepping(loss))).count("aten.linear.default") == 3


# Hooks and `Function`s.


def test_hooks_run_in_order_and_change_the_gradient():
    def make(net):
        seen = []
        net[0].weight.register_hook(lambda grad: seen.append(grad.sum()) or grad * 2)

        def step(x):
            seen.clear()
            hidden = net[0](x)
            hidden.register_hook(lambda grad: seen.append(grad))
            hidden.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
            hidden.relu_()
            hidden.retain_grad()
            loss = net[2](hidden).square().sum()
            loss.backward(retain_graph=True)
            loss.backward()
            return list(seen), hidden

        return step

    follow(make, after=lambda result, _: result[1].grad)


def test_a_hook_replaces_a_gradient_that_was_only_passed_on():
    def make(net):
        def step(x):
            (out := net(x)).register_hook(lambda grad: grad * 2)
            (out + 1).backward(x[:, :2].clone())

        return step

    follow(make)


@pytest.mark.parametrize("inside", [True, False])
def test_hooks_that_the_function_removes_again(inside):
    def make(net):
        def step(x):
            loss = squared(net, x)
            with net[0].bias.register_hook(lambda grad: grad * 2), loss.register_hook(lambda grad: grad * 3):
                if inside:
                    loss.backward(retain_graph=True)
            return loss

        return step

    follow(make, after=lambda loss, _: loss.backward())


def test_an_optimizer_that_steps_inside_backward():
    def make(net):
        optimizers = {p: torch.optim.Adam([p], 0.05) for p in net.parameters()}

        def update(p):
            optimizers[p].step()
            optimizers[p].zero_grad()

        for p in net.parameters():
            p.register_post_accumulate_grad_hook(update)
        return lambda x: squared(net, x).backward()

    follow(make)


@pytest.mark.parametrize("on_node", [False, True])
def test_a_hook_that_is_hung_later_is_seen(on_node):
    w, calls = torch.ones(3, requires_grad=True), []
    fast = sferic.compile(lambda x: (w * x).sum().backward(), executors=["torch"])
    for _ in range(3):
        fast(torch.ones(3))
    holder = torch.autograd.graph.get_gradient_edge(w).node if on_node else w
    holder.register_hook(lambda *_: calls.append(1))
    for _ in range(3):
        fast(torch.ones(3))
    assert len(calls) == 3 and w.grad.tolist() == [6, 6, 6]


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, module, x):
        ctx.module = module
        ctx.save_for_backward(x)
        return module(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.module(x).backward(grad)
        return None, x.grad


def test_a_functions_backward_is_compiled():
    fast = follow(stepping(lambda net, x: Cube.apply(net[0](x), 2.0, net[2].bias)[0].sum()))
    assert not any(name.startswith("autograd.") for name in ops_of(fast))


def test_broadcast_gradients_in_python_code_serve_any_batch_size():
    def loss(net, x):
        (out := net(x)).register_hook(lambda grad: grad * 2)
        return out.sum() + Cube.apply(net[0](x), 2.0, x)[0].sum() / 100

    assert sferic.stats(follow(stepping(loss), calls=6, rows=lambda call: 3 + call)).traces <= 3


def test_a_custom_op_after_zero_grad():
    follow(stepping(lambda net, x: gate(net(x), x).square().sum()))


def test_a_function_that_goes_backward_in_its_backward():
    follow(stepping(lambda net, x: Recomputed.apply(net[2], net[0](x)).square().sum()))


# Higher derivatives.


def penalty(function, order=1):
    def loss(net, x):
        out = function(net, x := x.clone().requires_grad_())
        for _ in range(order):
            (out,) = grad(out.square().sum(), x, create_graph=True)
        return (out.norm(dim=1) - 1).square().mean() / 100

    return loss


HIGHER = {
    "tanh": (lambda net, x: net(x), mlp),
    "relu": (lambda net, x: net(x), lambda: mlp(nn.ReLU)),
    "batch norm": (lambda net, x: net(x).sin(), lambda: mlp(lambda: nn.BatchNorm1d(5))),
    "layer norm": (lambda net, x: net(x).softmax(1), lambda: mlp(lambda: nn.LayerNorm(5))),
    "dropout": (lambda net, x: net(x), lambda: mlp(nn.Dropout)),
    "no rule": (lambda net, x: net(x).logcumsumexp(0).cumprod(1), mlp),
    "function": (lambda net, x: Cube.apply(net(x), 2.0, x)[0], mlp),
    "convolution": (lambda net, x: F.max_pool1d(net(x[:, None]), 2).flatten(1), lambda: nn.Conv1d(1, 2, 2)),
}
THIRD = ["tanh", "layer norm", "no rule", "function"]


@pytest.mark.parametrize(("name", "order"), [*((name, 1) for name in HIGHER), *((name, 2) for name in THIRD)])
def test_a_step_on_derivatives(name, order):
    follow(stepping(penalty(HIGHER[name][0], order)), HIGHER[name][1], calls=3)


@pytest.mark.parametrize("name", ["tanh", "dropout", "no rule", "function"])
def test_a_derivative_that_the_caller_differentiates(name):
    def make(net):
        return lambda x: penalty(HIGHER[name][0])(net, x)

    follow(make, HIGHER[name][1], calls=3, after=lambda loss, _: loss.backward())


def test_the_caller_gets_zeros_where_eager_gives_zeros():
    def make(net):
        return lambda x: grad(net(x := x.clone().requires_grad_()).sum(), x, create_graph=True)[0]

    follow(make, lambda: mlp(nn.ReLU), after=lambda slope, _: slope.square().sum().backward())


def test_a_step_through_inner_steps():
    def loss(net, x):
        weights = list(net.parameters())

        def error(x):
            return F.linear(F.linear(x, *weights[:2]).tanh(), *weights[2:]).square().mean()

        for _ in range(2):
            weights = [w - 0.3 * g for w, g in zip(weights, grad(error(x), weights, create_graph=True), strict=True)]
        return error(x.flip(1))

    follow(stepping(loss))
