"""What is left of a history once a compiled function has gone backward through it, and which ones it can't follow."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

import sferic
from tests.support.eager import follow_eager, served
from tests.support.steps import Cube, follow, splits, squared, stepping
from tests.support.tensor_programs.library import gate

# What is left of the history.


def second_backward(loss, net):
    with pytest.raises(RuntimeError) as raised:
        loss.backward()
    return str(raised.value)[:60]


def test_a_returned_loss_raises_in_a_second_backward():
    follow(stepping(squared), after=second_backward)


def weighted_terms(out):
    first, second = out.square().mean(), out.abs().mean()
    return first + 0.1 * second, first, second


def summed_in_place(out):
    terms, total = [out.square().mean(), out.exp().mean(), out.sum()], 0
    for term in terms:
        total -= term
    return total, *terms


def with_views(out):
    rows = out.square().sum(1)
    return torch.cat([rows, rows.flip(0)[1:]]).mean(), rows, rows.view(-1, 1), *out.unbind(1), out


def with_a_metric(out):
    return out.square().mean(), out, (out.softmax(1) * out.detach().sin()).square().sum()


def times_the_batch(out):
    return (loss := out.square().mean()), loss * out.shape[0]


def through_a_written_view(out):
    first, table = out.square().mean(), out.new_zeros(3)
    table[1] = first
    return first, (table + 1).sum() + first


def with_a_hook(out):
    (middle := (first := out.square().mean()) + 1).register_hook(lambda grad: grad * 3)
    return middle + 1, first


def stepping_on(results):
    def make(net):
        optimizer = torch.optim.SGD(net.parameters(), 0.1)

        def step(x):
            found = results(net(x))
            found[0].backward()
            optimizer.step()
            optimizer.zero_grad()
            return found

        return step

    return make


def gradients_between(results, net):
    def attempt(result, other):
        seed = torch.linspace(1, 2, result.numel(), dtype=result.dtype).view(result.shape)
        try:
            return grad(result, other, seed, retain_graph=True, allow_unused=True)
        except RuntimeError as error:
            return str(error)[:50]

    return [attempt(result, other) for result in results for other in (*results, net[0].bias)]


@pytest.mark.parametrize("results", [weighted_terms, summed_in_place, with_views, with_a_metric, times_the_batch])
def test_a_gradient_passes_between_results_where_nothing_was_freed(results):
    fast = follow(stepping_on(results), calls=5, rows=lambda call: 3 + call, after=gradients_between)
    assert "region.autograd" not in [node.op.name for node in sferic.graphs(fast)["finish"].walk()]


@pytest.mark.parametrize("results", [through_a_written_view, with_a_hook])
def test_a_way_between_results_that_no_graph_shows(results):
    splits(stepping_on(results), "only in part", after=gradients_between)


def test_an_input_to_which_the_loss_is_added():
    def make(net):
        def step(x):
            (loss := squared(net, x)).backward()
            return x.add_(loss), loss

        return step

    splits(make, "only in part", after=gradients_between)


def test_a_loss_does_not_keep_the_result_of_which_it_is_the_mean():
    fast = sferic.compile(stepping_on(lambda out: ((rows := out.square()).mean(), rows))(torch.nn.Linear(3, 2)))
    fast(torch.ones(4, 3))
    loss, rows = served(fast, torch.ones(4, 3))
    memory = weakref.ref(rows.untyped_storage())
    del rows
    assert loss.requires_grad and memory() is None


def test_a_retained_graph_can_go_backward_again():
    def make(net):
        def step(x):
            loss = Cube.apply(net(x), 1.0, x)[0].sum()
            loss.register_hook(lambda grad: grad * 3)
            loss.backward(retain_graph=True)
            return loss

        return step

    follow(make, after=lambda loss, _: loss.backward())


def test_a_retained_graph_serves_a_backward_that_ends_before_the_updated_weights():
    def make(net):
        def step(x):
            loss = (out := net(x)).square().sum()
            loss.backward(retain_graph=True)
            with torch.no_grad():
                net[2].weight.sub_(net[2].weight.grad, alpha=0.01)
            return loss, out

        return step

    follow(make, after=lambda results, net: (grad(*results, retain_graph=True), second_backward(results[0], net)))


def penalty(out, x, seed=None):
    return grad(out if seed is not None else out.sum(), x, seed, create_graph=True)[0].square().sum()


def retained(loss):
    loss.backward(retain_graph=True)
    return loss


KEPT_HISTORIES = {
    "a product": lambda x, w: penalty((x * w).tanh(), x),
    "a copy": lambda x, w: penalty((x * w.clone()).tanh(), x),
    "layers": lambda x, w: penalty(F.linear(F.linear(x, w, w[0]).tanh(), w).square(), x),
    "a saved result": lambda x, w: penalty(w.softmax(0).mul(x).sin(), w),
    "a saved argument": lambda x, w: penalty(w.sin() * x, w),
    "an activation": lambda x, w: penalty(F.gelu(w) * x, w),
    "a norm's weight": lambda x, w: penalty(F.layer_norm(x * 2, (3,), w[0]).sin(), x),
    "a seed": lambda x, w: penalty(x.exp(), x, w),
    "a decomposed op": lambda x, w: retained((w.amin(0) * x).sum()),
}


@pytest.mark.parametrize("write", [lambda w: w.data.mul_(2), lambda w: w.detach().mul_(2)], ids=["data", "in place"])
@pytest.mark.parametrize("name", KEPT_HISTORIES)
def test_the_callers_backward_sees_a_write_as_in_eager(name, write):
    def use(run, x, w):
        loss = run(x, w)
        write(w)
        try:
            return grad(loss, (x, w), allow_unused=True)
        except RuntimeError as error:
            return str(error).partition(":")[0]

    calls = [[torch.randn(3, 3, dtype=torch.float64, requires_grad=True) for _ in range(2)] for _ in range(2)]
    follow_eager(KEPT_HISTORIES[name], map(tuple, calls), use=use, executors=["torch"], strict=True)


def test_an_op_that_saves_nothing_can_go_backward_again():
    def make(net):
        def step(x):
            (out := gate(net[2].bias, x)).square().sum().backward()
            return out

        return step

    follow(make, after=lambda out, _: out.sum().backward())


def test_a_gradient_that_nothing_reads():
    def leaf(x):
        grad((copied := x.clone()).sum(), copied)
        return copied.detach().clone().requires_grad_()

    fast, x = sferic.compile(leaf, executors=["torch"]), torch.ones(2, requires_grad=True)
    fast(x)
    assert served(fast, x).data_ptr() != x.data_ptr()


def test_a_second_backward_inside_raises_each_time():
    def twice(x):
        loss = x.exp().sum()
        loss.backward()
        loss.backward()

    fast, x = sferic.compile(twice), torch.zeros(2, requires_grad=True)
    for call in range(1, 4):
        with pytest.raises(RuntimeError, match="a second time"):
            fast(x)
        assert x.grad.tolist() == [call, call]


# What stays opaque.


def test_a_history_from_before_the_call():
    w = torch.ones(3, requires_grad=True)
    fast = sferic.compile(lambda x: x.square().sum().backward(), executors=["torch"])
    for _ in range(3):
        fast(torch.ones(3, requires_grad=True))
    for call in range(1, 5):
        fast(w * 2)
        assert w.grad.tolist() == [8 * call] * 3
    assert "from before the call" in str(sferic.explain(fast))


@pytest.mark.filterwarnings("ignore::sferic.SfericWarning")
@pytest.mark.parametrize("in_checkpoint", [False, True])
def test_a_write_that_backward_sees(in_checkpoint):
    def step(x, w):
        loss = checkpoint(lambda x: (x * w).sum(), x, use_reentrant=False) if in_checkpoint else (x * w).sum()
        (w if in_checkpoint else w.data).mul_(2)
        return grad(loss, x)[0]

    fast = sferic.compile(step, executors=["torch"])
    for _ in range(4):
        assert fast(torch.ones(2, requires_grad=True), torch.ones(2)).tolist() == [2, 2]
    assert "see a write" in str(sferic.explain(fast))


def retains_a_minimum(x, w):
    (lowest := (x * 1).amin() + w.amin()).backward(retain_graph=True)
    w.data.neg_()
    return lowest


def returns_a_seeded_gradient(x, w):
    (slope,) = grad(x.exp(), x, w, create_graph=True)
    w.data.mul_(3)
    return slope.sum()


@pytest.mark.parametrize("step", [retains_a_minimum, returns_a_seeded_gradient])
def test_a_write_that_the_callers_backward_sees(step):
    calls = [(torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True)) for _ in range(5)]
    fast = follow_eager(step, calls, executors=["torch"])
    assert "see a write" in str(sferic.explain(fast))


def test_a_gradient_that_is_a_view_of_its_seed():
    fast = sferic.compile(lambda x, seed: grad(x.t(), x, seed)[0])
    for _ in range(4):
        assert fast(torch.ones(2, 2, requires_grad=True), seed := torch.ones(2, 2)).data_ptr() == seed.data_ptr()


def test_a_hook_that_makes_an_opaque_call():
    def make(net):
        net[0].bias.register_hook(lambda grad: grad * float(grad.numpy().max()))
        return stepping(squared)(net)

    splits(make, "numpy", dynamic=True)


def test_a_history_that_is_freed_in_part():
    def make(net):
        def step(x):
            freed = net[0](x).square().sum()
            freed.backward()
            return freed + net[2].bias.square().sum()

        return step

    splits(make, "only in part", after=lambda loss, net: grad(loss, net[2].bias))
