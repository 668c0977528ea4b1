"""A user's pass applies to every call, the one that traces too, and whatever else that call does is done once."""

import collections
import contextvars
import io
import random
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import sferic
from sferic.ir import aten, rewrite
from tests.support.eager import assert_call_matches, assert_same, backward_of_sum, without_kernels


def swap(graph):
    return rewrite(graph, lambda node: aten.cos(node.args[0]) if node.op.packet == "aten.sin" else None)


def swapped(function, **options):
    return without_kernels(function, transforms=[swap], **options)


@pytest.mark.parametrize("target", [lambda x: x.sin(), torch.fx.symbolic_trace(lambda x: x.sin())])
def test_every_call_has_the_pass(target):
    fast = swapped(target)
    for size in (4, 4, 5, 6, 1, 1):
        x = torch.randn(size)
        assert_same(fast(x), x.cos())
    stats = sferic.stats(fast)
    assert (stats.calls, stats.traces, stats.hits) == (6, 3, 3)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_writes_draws_and_gradients(mode):
    def step(wave, net, x, total, history):
        total[1:] += wave(x).sum().detach()
        y = net(wave(x) + torch.rand(3))
        history += y.sum()
        return y

    net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
    fast = swapped(lambda *args: step(torch.sin, *args))
    use = backward_of_sum if mode is torch.enable_grad else lambda run, *args: mode()(run)(*args)
    for rows in (4, 4, 5):
        args = net, torch.randn(rows, 3), torch.zeros(3), torch.zeros(())
        assert assert_call_matches(lambda *args: step(torch.cos, *args), fast, *args, use=use) is None


def test_python_effects_happen_once():
    def make(wave):
        class State:
            calls = 0

        state, table, recent, seen = State(), {"a": 1, "b": 2}, collections.deque(maxlen=2), set()
        log, file, variable = [], io.StringIO(), contextvars.ContextVar("calls", default=0)
        numbers, generator, count = random.Random(0), torch.Generator().manual_seed(0), 0

        def step(x):
            nonlocal count
            count += 1
            State.calls += 1
            state.last = y = wave(x) * numbers.random() + torch.rand(2, generator=generator)
            table["a"] = table.pop("a") + 1
            log.append(y), recent.append(count), seen.add(len(log))
            variable.set(variable.get() + 1)
            print(f"sum {y.sum().item():.3f}", file=file)
            return y

        def observe():
            return [count, State.calls, vars(state), table, recent, seen, log, file.getvalue(), variable.get()]

        return step, observe

    (step, got), (eager, want) = make(torch.sin), make(torch.cos)
    fast = swapped(step)
    for size in (1, 1, 2, 2):
        x = torch.randn(size, 2)
        assert_same((fast(x), got()), (eager(x), want()))


def test_a_hook_on_an_input_and_a_switch_are_set_once():
    def step(x):
        x.register_hook(lambda grad: grad * 2)
        y = x.sin()
        torch.set_grad_enabled(False)
        return y

    x = torch.randn(3, requires_grad=True)
    with torch.enable_grad():
        y = swapped(step)(x)
        assert not torch.is_grad_enabled()
    y.backward(torch.ones(3))
    assert_same(x.grad, -2 * x.detach().sin())


def test_a_write_to_an_input_with_a_history():
    def use(run, x):
        hidden = x * 3
        (run(hidden) + hidden).sum().backward()

    def step(wave, hidden):
        hidden[1:] *= 2
        return wave(hidden.relu_())

    fast = swapped(lambda hidden: step(torch.sin, hidden))
    for _ in range(2):
        x = torch.randn(8, requires_grad=True)
        assert assert_call_matches(lambda hidden: step(torch.cos, hidden), fast, x, use=use) is None


def test_inside_a_checkpoint():
    x = torch.randn(3, requires_grad=True)
    checkpoint(swapped(lambda x: x.sin().exp()), x, use_reentrant=False).sum().backward()
    assert_same(x.grad, torch.autograd.grad(x.cos().exp().sum(), x)[0])


def test_a_caller_that_is_compiled_keeps_the_pass():
    inner = swapped(lambda x: x.sin())
    outer = without_kernels(lambda x: inner(x).sin())
    with pytest.warns(sferic.SfericWarning, match="passes of its own"):
        for x in torch.randn(3, 2):
            assert_same(outer(x), x.cos().sin())


def test_dynamo_does_not_stand_in_for_the_pass():
    inner, x = swapped(lambda x: x.sin()), torch.randn(2)
    assert_same(torch.compile(lambda x: inner(x) + 1, backend="eager")(x), x.cos() + 1)
    with pytest.raises(Exception, match=r"be applied.*fullgraph"):
        torch.compile(lambda x: inner(x) - 1, backend="eager", fullgraph=True)(x)


def test_the_users_error_follows_its_effects_once(capsys):
    def step(x, log):
        log.append(print("before"))
        raise KeyError("mine")

    log = []
    with pytest.raises(KeyError, match="mine"):
        swapped(step)(torch.ones(2), log)
    assert log == [None] and capsys.readouterr().out == "before\n"


@torch.library.custom_op("rehearsal::send", mutates_args=())
def send(x: torch.Tensor) -> None:
    pass


def catching(x):
    try:
        return x.sin().index_select(0, x.long() + 9)
    except (IndexError, RuntimeError):
        return x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: sys._getframe() and x.sin(), "_getframe"),
        (lambda x: x + 1 if x.sin().sum() > 1 else x, "another branch"),
        (lambda x: send(x.sin()), "twice"),
        (lambda x: torch._foreach_add_([x, x + 1], 1), "autograd history"),
        (catching, "raised"),
    ],
)
def test_a_call_that_cannot_have_the_pass_raises_each_time(function, reason):
    fast = swapped(function)
    for _ in range(3):
        with pytest.raises(sferic.SfericError, match=f"can't be applied .* at {__file__}.*{reason}"):
            fast(torch.zeros(2, requires_grad=True) * 1)


def test_a_mode_and_a_broken_pass_raise():
    with torch.overrides.BaseTorchFunctionMode(), pytest.raises(sferic.SfericError, match="mode is active"):
        swapped(torch.sin)(torch.ones(2))
    log = []
    with pytest.raises(sferic.SfericError, match="ZeroDivisionError"):
        without_kernels(lambda x: log.append(x + 1), transforms=[lambda graph: 1 / 0])(torch.ones(2))
    assert not log
