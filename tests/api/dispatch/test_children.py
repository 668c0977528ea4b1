"""A call that falls back runs in Python's own frames, and the modules that it calls stay compiled."""

import copy
import itertools
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import sferic
from sferic.dispatch import children
from sferic.frontends.bytecode import interpreter
from tests.support.eager import assert_call_matches, assert_same, without_kernels

pytestmark = pytest.mark.filterwarnings("ignore::sferic.SfericWarning")


def refuse():
    sys._getframe()


class Block(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)

    def forward(self, x):
        return super().forward(x).tanh()


class Stubborn(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.first, self.inner = Block(), inner

    def forward(self, x):
        refuse()
        return self.inner(self.first(x) * 2)


def entered_by(fast, *args):
    """The code of each Python function that runs in a call."""
    entered = []
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code))
    try:
        fast(*args)
    finally:
        sys.setprofile(None)
    return entered


def warmed(function, calls=4, **options):
    fast = without_kernels(function, **options)
    for _ in range(calls):
        x = torch.randn(2, 3)
        assert_same(fast(x), function(x))
    return fast


@pytest.mark.parametrize("calls", [3, 12, 20])
def test_the_users_frames_are_native_and_the_children_compiled(calls):
    net = Stubborn(Stubborn(Block()))
    names = [list(vars(module)) for module in net.modules()]
    fast = warmed(net, calls)
    hits = sferic.stats(fast).hits
    entered = entered_by(fast, torch.randn(2, 3))
    assert entered.count(Stubborn.forward.__code__) == 2 and Block.forward.__code__ not in entered
    assert not any(code.co_filename == interpreter.__file__ for code in entered)
    assert sferic.stats(fast).hits == hits + 3
    assert [list(vars(module)) for module in net.modules()] == names
    assert entered_by(net, torch.randn(2, 3)).count(Block.forward.__code__) == 3


def test_stats_add_up():
    stats = sferic.stats(warmed(Stubborn(Block())))
    assert (stats.calls, stats.hits, stats.traces, stats.fallbacks) == (10, 4, 2, 4)


def test_a_child_that_keeps_falling_back_is_passed_over():
    fast = warmed(Stubborn(Stubborn(Block())), calls=children.MAX_FALLBACKS + 6)
    before = sferic.stats(fast).fallbacks
    fast(torch.randn(2, 3))
    assert sferic.stats(fast).fallbacks == before + 1


def test_children_stay_compiled_past_the_limit_on_traces(monkeypatch):
    monkeypatch.setattr(children, "FIRST_RACE", 1000)
    block = Block()
    function = lambda x, mode: block(x) * len(mode)  # noqa: E731
    fast, x = without_kernels(function, dynamic=False), torch.randn(3)
    for length in range(140):
        assert_same(fast(x, "a" * length), function(x, "a" * length))
    assert sferic.stats(fast).hits == 140 - 32 - 1
    searches = [entered_by(fast, x, "b") for _ in range(16)]
    assert sorted(sum(code.co_name == "entry" for code in entered) for entered in searches) == [2] * 15 + [33]
    for _ in range(17):
        fast(x, "a")
    assert entered_by(fast, x, "a").count(function.__code__) == 0


@pytest.mark.parametrize(("seconds", "stays"), [(0.5, True), (1.04, True), (1.2, False)])
def test_children_that_lose_a_race_against_eager_are_left_eager(monkeypatch, seconds, stays):
    fast = without_kernels(Stubborn(Block()))
    readings = itertools.accumulate(itertools.cycle([0, seconds, 0, 1]))
    monkeypatch.setattr(children, "time", SimpleNamespace(perf_counter=readings.__next__))
    monkeypatch.setattr(torch.cuda, "is_initialized", bool)
    for _ in range(children.FIRST_RACE + children.RACE_CALLS + 2):
        fast(torch.randn(2, 3))
    assert entered_by(fast, torch.randn(2, 3)).count(Block.forward.__code__) == (0 if stays else 2)


def test_a_module_on_a_later_branch_is_found():
    first, second, state = Block(), Block(), {"late": False}
    function = lambda x: refuse() or (second if state["late"] else first)(x)  # noqa: E731
    fast = warmed(function)
    state["late"] = True
    for _ in range(16):
        fast(torch.randn(2, 3))
    assert Block.forward.__code__ not in entered_by(fast, torch.randn(2, 3))


def test_a_childs_hooks_run_once():
    net, seen = Stubborn(Block()), []
    net.first.register_forward_hook(lambda module, args, result: seen.append(1) or result + 1)
    fast = warmed(net, calls=5)
    assert len(seen) == 10 and sferic.stats(fast).hits == 6


def test_a_copy_made_meanwhile_uses_its_own_weights():
    block = Block()

    def function(x):
        refuse()
        y, twin = block(x), block._replicate_for_data_parallel()
        twin.weight, twin.bias = -block.weight, block.bias
        return y, twin(x), copy.deepcopy(block)(x)

    assert sferic.stats(warmed(function, calls=6)).hits


def test_another_thread_calls_the_original_eagerly_meanwhile():
    block, seen = Block(), []

    def function(x):
        refuse()
        thread = threading.Thread(target=lambda: seen.append(Block.forward.__code__ in entered_by(block, x)))
        thread.start(), thread.join()
        return block(x)

    assert sferic.stats(warmed(function)).hits and all(seen)


@pytest.mark.parametrize("is_inside", [False, True])
def test_checkpoints_recompute_what_their_forward_saved(is_inside):
    def function(net, x):
        refuse()
        return net(checkpoint(net, x, use_reentrant=False) if is_inside else x)

    fast, net = without_kernels(function), nn.Sequential(Block(), Block())
    for _ in range(3):
        fast(net, torch.randn(2, 3))
    for _ in range(3):
        x, grads = torch.randn(2, 3), []
        for run in (fast, function):
            result = run(net, x) if is_inside else checkpoint(run, net, x, use_reentrant=False)
            grads.append(torch.autograd.grad(result.sum(), [*net.parameters()]))
        assert_same(*grads)
    assert_call_matches(function, fast, net, x)


@pytest.mark.parametrize(("limit", "reason"), [("MAX_NODES", "tensor ops"), ("MAX_GUARDS", "Python values")])
def test_a_limit_ends_the_recording_when_it_is_crossed(monkeypatch, limit, reason):
    def function(x, log):
        for _ in range(1000):
            x = x + 1
            log.append(None)
        return x

    recorded, refuse = [], interpreter.Interpreter.refuse
    monkeypatch.setattr(interpreter, limit, 50)
    monkeypatch.setattr(interpreter.Interpreter, "refuse", lambda *args: recorded.append(len(log)) or refuse(*args))
    log = []
    with pytest.warns(sferic.SfericWarning, match=reason):
        assert_same(without_kernels(function)(torch.zeros(()), log), torch.tensor(1000.0))
    assert recorded[0] < 100 and len(log) == 1000


@pytest.mark.parametrize("is_called_directly", [False, True])
def test_a_fallback_names_the_users_line(is_called_directly):
    library = {"sys": sys}
    exec(compile("def work(x):\n    sys._getframe()\n    return x", "/env/site-packages/work.py", "exec"), library)
    work = library["work"]
    function = lambda x: work(x)  # noqa: E731
    with pytest.warns(sferic.SfericWarning) as caught:
        without_kernels(work if is_called_directly else function)(torch.ones(2))
    assert f"{__file__}:{function.__code__.co_firstlineno + 2 * is_called_directly}:" in str(caught[0].message)
    assert caught[0].filename == __file__
