"""What a function does to the world happens once on each call, in order."""

import contextvars
import logging
import sys
import types
import warnings

import pytest
import torch
from torch import nn

import sferic
from sferic import pipeline
from tests.support.eager import assert_same, served, without_kernels

CALLS = 0


def test_writes_of_every_kind():
    def make():
        class Counter:
            __slots__ = ("__dict__", "slot")
            made = 0

        thing, total = Counter(), 0
        thing.slot, thing.history, thing.table = 0, [], {}

        def step(x):
            global CALLS
            nonlocal total
            CALLS += 1
            total += 2
            Counter.made += 1
            thing.slot += 1
            thing.scratch = x
            del thing.scratch
            thing.history.append({"sum": x.sum(), "count": len(thing.history), "value": x[0].item()})
            thing.table["last"] = thing.history[-1]
            return x * total + Counter.made + thing.slot

        return step, thing

    (step, got), (eager, want), before = make(), make(), CALLS
    fast = without_kernels(step, strict=True)
    for _ in range(6):
        x = torch.randn(2)
        assert_same(fast(x), eager(x))
        assert_same(vars(got), vars(want))
        assert got.table["last"] is got.history[-1]
    assert before + 12 == CALLS
    assert sferic.stats(fast).traces == 2


def test_a_swap_reads_before_it_writes():
    def swap(holder):
        holder.a, holder.b = holder.b, holder.a

    fast, first, second = without_kernels(swap, strict=True), [], []
    holder = types.SimpleNamespace(a=first, b=second)
    fast(holder)
    served(fast, holder)
    assert holder.a is first and holder.b is second


def test_running_statistics_in_a_dict_turn_symbolic():
    def step(totals, x):
        for name, value in totals.items():
            totals[name] = value + x.sum().item()

    fast, got, want = without_kernels(step, strict=True), {"a": 0.0, "b": 1.0}, {"a": 0.0, "b": 1.0}
    for _ in range(6):
        x = torch.randn(2)
        fast(got, x), step(want, x)
        assert_same(got, want)
    assert sferic.stats(fast).traces <= 2


def test_results_are_new_on_each_call():
    def make(x):
        count = 0

        def bump():
            nonlocal count
            count += 1
            return x * count

        y = x + 1
        y.note = "kept"
        return [], bump, y

    fast = without_kernels(make, strict=True)
    fast(torch.ones(1))
    first, second = served(fast, torch.ones(1)), served(fast, torch.full((1,), 5.0))
    assert first[0] is not second[0] and second[2].note == "kept"
    assert [first[1]().item(), first[1]().item(), second[1]().item()] == [1, 2, 5]


def test_printing(capsys):
    weight = torch.ones(2, requires_grad=True)

    def report(x, step):
        y, seen = x * 2, [step]
        print("before", y, y.shape, seen, sep=" | ")
        y += 1
        seen.append({"loss": y[:2] * weight})
        print(f"step {step:03d}: {y.sum().item():.3f} {y[0]:.2f} {y!r}", seen, "%5.1f" % y.max().item())  # noqa: UP031
        sys.stdout.write("{} of {.shape}\n".format(step, y) + str(weight) + "\n")  # noqa: UP032
        print("oops", file=sys.stderr)

    fast = without_kernels(report, strict=True)
    for step in range(5):
        x = torch.randn(2 + step)
        report(x, step)
        want = capsys.readouterr()
        fast(x, step)
        assert capsys.readouterr() == want
    assert sferic.stats(fast).traces == 2


def test_logging_keeps_its_line_and_follows_the_level(caplog):
    logger = logging.getLogger("tests.effects")

    def step(x):
        logger.debug("hidden %s", x)
        logger.warning("sum %.2f", x.sum())

    fast = without_kernels(step, strict=True)
    for level in (logging.INFO, logging.DEBUG):
        caplog.set_level(level, logger.name)
        for _ in range(3):
            x, records = torch.randn(2), []
            for function in (step, fast):
                caplog.clear()
                function(x)
                records.append([(r.getMessage(), r.pathname, r.lineno, r.funcName) for r in caplog.records])
            assert records[0] == records[1]
    assert sferic.stats(fast).hits == 4


def test_warnings_keep_their_line():
    def helper():
        warnings.warn("deprecated", FutureWarning, stacklevel=2)

    def step(x):
        helper()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            helper()
        return x + 1

    fast, seen = without_kernels(step, strict=True), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for function in (step, fast, fast, fast):
            function(torch.ones(1))
            seen.append([(w.category, w.filename, w.lineno) for w in caught])
            caught.clear()
    assert len(seen[0]) == 1 and all(entry == seen[0] for entry in seen)
    assert sferic.stats(fast).hits


def test_context_variables():
    scoped, kept = contextvars.ContextVar("scoped", default=0), contextvars.ContextVar("kept")

    def step(x):
        token = scoped.set(2)
        kept.set(x * scoped.get())
        scoped.reset(token)

    fast = without_kernels(step, strict=True)
    fast(torch.ones(1))
    served(fast, torch.full((1,), 4.0))
    assert (scoped.get(), kept.get().item()) == (0, 8)


def test_a_failed_check_leaves_no_trace(capsys):
    def step(x, log):
        log.append("entered")
        print("entered")
        x += torch.rand(1)
        return x * 2 if x.sum() > 0 else x

    fast, got_log, want_log = without_kernels(step, strict=True), [], []
    for sign in (5.0, -5.0, 5.0, -5.0, 5.0):
        got_x, want_x, state = torch.tensor([sign]), torch.tensor([sign]), torch.get_rng_state()
        got = fast(got_x, got_log), got_x, torch.rand(1), capsys.readouterr()
        torch.set_rng_state(state)
        assert_same(got, (step(want_x, want_log), want_x, torch.rand(1), capsys.readouterr()))
    assert got_log == want_log and sferic.stats(fast).hits == 3


@pytest.mark.parametrize("removes", [True, False])
def test_hooks_that_the_function_adds(removes):
    def features(net, x):
        seen = []
        handle = net[0].register_forward_hook(lambda module, args, y: seen.append(y) or y + 1)
        result = net(x)
        if removes:
            handle.remove()
        return result, seen

    got, want = (nn.Sequential(nn.Tanh(), nn.Sigmoid()) for _ in range(2))
    fast = without_kernels(features, strict=True)
    for _ in range(4):
        x = torch.randn(2)
        assert_same(fast(got, x), features(want, x))
    assert sferic.stats(fast).hits == (3 if removes else 0)


def test_a_trace_that_may_never_recur_is_built_on_demand(monkeypatch):
    built, state, build = [], {"calls": 0}, pipeline.build
    monkeypatch.setattr(pipeline, "build", lambda *args: built.append(None) or build(*args))

    def step(x):
        state["calls"] += 1
        return x + 1

    fast = without_kernels(step)
    fast(torch.ones(1))
    assert not built
    assert "captured" in sferic.graphs(fast) and len(built) == 1


def test_lazy_state_is_made_once():
    class Lazy(nn.Module):
        def forward(self, x):
            if not hasattr(self, "table"):
                self.register_buffer("table", torch.randn(3))
                self.activation = nn.Tanh()
            return self.activation(x + self.table)

    fast = without_kernels(Lazy(), strict=True)
    first = fast(torch.zeros(3))
    fast(torch.ones(3))
    assert_same(served(fast, torch.zeros(3)), first)


@pytest.mark.parametrize(
    "make",
    [
        lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.1),
        lambda parameters: torch.optim.AdamW(parameters, lr=0.1),
        lambda parameters: torch.optim.AdamW(parameters, lr=0.1, foreach=True),
    ],
)
def test_optimizer_steps_follow_a_schedule(make):
    runs = []
    for wrap in (lambda step: step, lambda step: without_kernels(step, strict=True)):
        torch.manual_seed(0)
        net = nn.Linear(3, 2)
        optimizer = make(net.parameters())
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        step = wrap(lambda optimizer=optimizer: (optimizer.step(), optimizer.zero_grad()))
        for _ in range(6):
            net(torch.randn(4, 3)).square().sum().backward()
            step()
            schedule.step()
        runs.append((dict(net.state_dict()), optimizer.state_dict()["state"], net.weight.grad))
    assert_same(*runs)
    assert sferic.stats(step).hits >= 3
