"""What can't be compiled still gives eager's result, with one warning."""

import copy
import gc
import os
import sys
import threading
import traceback
import tracemalloc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from torch import nn

import sferic
from sferic import dispatch
from sferic.frontends import bytecode
from sferic.frontends.bytecode import interpreter
from sferic.frontends.bytecode.protocols import operators
from tests.support.eager import assert_same, served, splits, without_kernels

X = torch.arange(3.0)


def unknown(number):
    return eval("number")


def warnings_of(function, *calls, **options):
    fast = without_kernels(function, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for args in calls:
            assert_same(fast(*args), function(*args))
    return [str(warning.message) for warning in caught], fast


def test_a_call_that_needs_real_frames_warns_once_with_its_line():
    (message,), fast = warnings_of(lambda x: x * unknown(x.shape[0]), *[(torch.ones(n),) for n in (2, 3, 4)])
    assert f"{__file__}:{unknown.__code__.co_firstlineno + 1}" in message and "eval" in message
    assert sferic.stats(fast).fallbacks == 3
    with pytest.raises(sferic.SfericError, match="eval"):
        without_kernels(unknown, strict=True)(1)


def test_no_symbolic_number_survives_a_refusal():
    kept = []

    def step(x, n):
        sizes = [x.shape, {"n": n + 1}, f"{n}"]
        kept.append(sizes)
        return [x.new_ones(size) * unknown(n) for size in (n, x.shape[0])], sizes

    with pytest.warns(sferic.SfericWarning):
        got = without_kernels(step, dynamic=True)(X, 5)
    assert_same(got, step(X, 5))
    assert_same(*kept)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda: eval("1 + 1"), "eval"),
        (lambda: sys._getframe().f_code.co_name, "_getframe"),
        (lambda: (lambda x: eval("x"))(3), "eval"),
        (lambda: len(str(X)), "printed form"),
    ],
)
def test_other_refusals(function, reason):
    with pytest.warns(sferic.SfericWarning, match=reason):
        assert without_kernels(function)() == function()


def test_a_file_or_a_finalizer_is_no_reason_to_fall_back():
    splits(lambda: X + os.path.exists(__file__), "native code")
    dying = type("Dying", (), {"__del__": lambda self: None})
    splits(lambda: dying() and X + 1, "__del__")


def test_a_generator_function_still_works():
    def numbers(x):
        yield x + 1
        yield x + 2

    fast = without_kernels(numbers)
    with pytest.warns(sferic.SfericWarning, match="generator"):
        for _ in range(3):
            assert_same(list(fast(X)), [X + 1, X + 2])


def test_an_outside_iterator_advances_once_per_call():
    numbers = iter(range(9))
    fast = without_kernels(lambda: next(numbers))
    assert [fast() for _ in range(5)] == [0, 1, 2, 3, 4] and "didn't make" in sferic.explain(fast)


def test_a_lock_is_opaque_unless_it_only_guards_set_up():
    lock, state = threading.Lock(), {}

    def set_up_once():
        if not state:
            with lock:
                state["gain"] = 2
        return X * state["gain"]

    def always():
        with lock:
            return X + 1

    fast = without_kernels(set_up_once, strict=True)
    fast(), fast()
    assert_same(served(fast), X * 2)
    splits(always, "lock")


def test_a_refusal_on_rare_data_is_tried_again():
    def step(x):
        return x * unknown(2) if x.sum() < 0 else x + 1

    fast = without_kernels(step)
    with pytest.warns(sferic.SfericWarning):
        fast(-X)
        for _ in range(dispatch.RETRIES[0] + 1):
            fast(X)
    assert_same(served(fast, X * 2), X * 2 + 1)
    assert_same(fast(-X), step(-X))


def test_variants_are_capped_and_the_warning_names_the_guard():
    def step(x, mode):
        return x * len(mode)

    (early, message), fast = warnings_of(step, *[(X, "a" * n) for n in range(35)])
    assert "mode == " in early and "mode == " in message and "limit" in message
    assert (sferic.stats(fast).traces, sferic.stats(fast).fallbacks) == (32, 3)
    assert_same(served(fast, X, "aa"), X * 2)


def test_endless_branching_on_data_stays_right_past_the_cap():
    def count_down(x):
        while x > 0:
            x = x - 1
        return x

    (message,), fast = warnings_of(count_down, *[(torch.tensor(n + 0.5),) for n in range(7)], max_traces=5)
    assert "limit" in message
    assert_same(served(fast, torch.tensor(4.75)), torch.tensor(-0.25))


def test_deep_recursion_and_long_loops(monkeypatch):
    class Deep:
        def __getitem__(self, n):
            return n and self[n - 1] + 1

    def deep(n):
        return n and deep(n - 1) + 1

    def endless(n):
        return endless(n + 1)

    monkeypatch.setattr(interpreter, "MAX_INSTRUCTIONS", 20_000)
    for function, reason in (
        (deep, "deep"),
        (lambda n: Deep()[n // 5], "deep"),
        (lambda n: sum(i for i in range(n * 20)), "instructions"),
    ):
        (message,), _ = warnings_of(function, (600,), (600,))
        assert reason in message
    with pytest.raises(RecursionError):
        without_kernels(endless)(0)


def test_an_unknown_python_runs_eagerly(monkeypatch):
    monkeypatch.setattr(bytecode, "VERSION", (3, 99))
    (message,), _ = warnings_of(torch.sin, (X,), (X,))
    assert "3.99" in message


@pytest.mark.parametrize("has_effect", [False, True])
def test_exceptions_keep_their_type_message_and_lines(has_effect):
    log = []

    def inner(x):
        if x.shape[0] > 3:
            raise ValueError(f"too long: {x.shape[0]}")
        return x @ torch.ones(3)

    def outer(x):
        if has_effect:
            log.append(None)
        return [inner(x) for _ in range(1)]

    fast = without_kernels(outer)
    fast(X)
    for bad in (torch.ones(4), torch.ones(5), torch.ones(2)):
        seen = []
        for function in (outer, fast):
            with pytest.raises((ValueError, RuntimeError)) as caught:
                function(bad)
            lines = [(f.name, f.lineno) for f in traceback.extract_tb(caught.tb) if f.filename == __file__]
            seen.append((caught.type, caught.value.args, type(caught.value.args[0]), lines))
        assert seen[0] == seen[1]
    assert_same(served(fast, X), outer(X))
    assert len(log) == 9 * has_effect


def test_a_fault_of_the_interpreter_is_not_the_users_error(monkeypatch):
    monkeypatch.setattr(operators, "unary", lambda *_: 1 / 0)
    (message,), _ = warnings_of(lambda x: -x, (X,), (X,))
    assert "ZeroDivisionError" in message


def test_an_ops_error_reaches_the_handler_on_a_later_call():
    def pick(x, index, log):
        log.append("tried")
        try:
            return x.index_select(0, index)
        except (IndexError, RuntimeError):
            return x * 0

    fast, log = without_kernels(pick), []
    fast(X, torch.tensor([1]), log)
    with pytest.warns(sferic.SfericWarning, match="an op raised"):
        assert_same(fast(X, torch.tensor([7]), log), X * 0)
    assert_same(served(fast, X, torch.tensor([2]), log), X[2:])
    assert log == ["tried"] * 3


@pytest.mark.parametrize("after", [5, 40, 90])
def test_ctrl_c_while_tracing(monkeypatch, after):
    log = []

    def step(x):
        try:
            with torch.no_grad():
                for _ in range(100):
                    x = x + 1
        finally:
            log.append("cleaned up")
        return x

    def interrupting(vm, left=[after]):  # noqa: B006
        left[0] -= 1
        if left[0] == 0:
            raise KeyboardInterrupt

    fast = without_kernels(step)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(interpreter.Interpreter, "locate", interrupting)
        fast(X)
    assert log == ["cleaned up"] and torch.is_grad_enabled()
    assert torch.utils._python_dispatch._get_current_dispatch_mode() is None
    fast(X)
    assert_same(served(fast, X), X + 100)


def test_ctrl_c_while_building():
    def interrupt(graph, left=[1]):  # noqa: B006
        if left and left.pop():
            raise KeyboardInterrupt
        return graph

    fast = without_kernels(lambda x: x + 1, transforms=[interrupt])
    with pytest.raises(KeyboardInterrupt):
        fast(X)
    assert_same(served(fast, X * 2), X * 2 + 1)


def test_eight_threads_share_the_first_trace():
    net, barrier = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), threading.Barrier(8)
    fast = without_kernels(net, strict=True)

    def work(seed):
        barrier.wait()
        for x in torch.randn(20, 3, generator=torch.Generator().manual_seed(seed)):
            assert_same(fast(x), net(x))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert (sferic.stats(fast).traces, sferic.stats(fast).hits) == (1, 159)


def test_nested_compiled_functions_become_one_graph():
    inner = without_kernels(lambda x: x.sin())
    outer = without_kernels(lambda x: inner(x) + 1, strict=True)
    outer(X)
    assert_same(served(outer, X * 2), (X * 2).sin() + 1)
    assert sferic.stats(inner).traces == 0


def test_a_compiled_method_is_copied_with_its_object():
    net = nn.Linear(3, 1)
    net.forward = without_kernels(net.forward)
    net(X)
    twin = copy.deepcopy(net)
    twin.weight.data += 1
    assert_same(twin(X), nn.Linear.forward(twin, X))


@pytest.mark.parametrize("gain", [lambda: 2, lambda: unknown(2), sferic.opaque(lambda: 2)])
@pytest.mark.usefixtures("no_collector")
def test_a_dropped_model_is_freed_without_the_collector(gain):
    class Net(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * gain()

    gc.collect()
    fast = without_kernels(Net(nn.Linear(3, 3)))
    watched = [weakref.ref(fast[0].weight)]
    with warnings.catch_warnings(action="ignore"):
        for _ in range(3):
            x = torch.randn(3)
            watched += [weakref.ref(x), weakref.ref(fast(x))]
    del fast, x
    assert [ref() for ref in watched] == [None] * 7


def test_memory_is_flat_over_ten_thousand_calls():
    fast = without_kernels(lambda x, n: {"y": x * n if x[0] > 0 else x}, strict=True)
    inputs = (X + 1, X - 1)
    for n in range(2_500):  # enough to fill CPython's free lists, too
        fast(inputs[n % 2], n)
    tracemalloc.start()
    try:
        for n in range(10_000):
            fast(inputs[n % 2], n)
        grown = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert grown < 50_000 and sferic.stats(fast).hits >= 10_000


def test_an_array_that_shares_a_tensors_memory_is_not_frozen():
    def step(x):
        array = numpy.zeros(3, "float32")
        torch.from_numpy(array).add_(x)
        return float(array.sum())

    messages, fast = warnings_of(step, *[(X + n,) for n in range(6)])
    assert not messages and sferic.stats(fast).hits
