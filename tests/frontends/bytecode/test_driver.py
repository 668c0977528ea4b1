"""Opaque calls are made for real, once and in their place, and the work around them is compiled."""

import contextlib
import contextvars
import io
import sys
import threading
import time
import traceback
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import sferic
from tests.support.eager import assert_same, follow_eager, served, without_kernels


def checksum(tensor):
    return zlib.crc32(tensor.detach().sign().numpy().tobytes()) % 7 + 1


def settled(function, *args, **options):
    fast = without_kernels(function, **options)
    for _ in range(5):
        fast(*args)
    return fast


def nested(x):
    def inner(h):
        return h.tanh() * checksum(h)

    return (inner(x.sin()) + inner(x.cos())).exp()


def in_loops(x):
    for at, (scale, shift) in enumerate(zip([1.0, 2.0, 3.0], range(3), strict=True)):
        x = (x * scale + shift).sin() * (checksum(x) if at else 1)
    return torch.stack([x.cos() * checksum(x + step) for step in (0, 1)])


def in_one_turn(x):
    steps = [1.0, 2.0, 3.0, 4.0]
    for at, step in enumerate(steps):
        x = (x * step).sin() * (checksum(x) if at == 1 else 1)
        if at == 3 and x.sum() > 0:
            steps.append(5.0)
    return x


def in_displays(x):
    def take(*args, **kwargs):
        return args, kwargs

    items = [x.sin(), *(x.cos(), checksum(x)), x.exp(), *[x + 1]]
    table = {"a": x.sin(), **{"b": checksum(x)}, "c": x.exp()} | {key: x * checksum(x) for key in "de"}
    sizes = {x.sin().ndim + checksum(x) + step for step in (0, 9)}
    return take(*items, checksum(x), x.tanh(), **table, last=x * checksum(x), **{"z": x + 2}), sorted(sizes)


def in_generator(x):
    def parts():
        yield x.sin()
        yield x.cos() * checksum(x)
        yield from (x.tanh(), x.exp())

    waiting = parts()
    first = next(waiting) * checksum(x)
    return first + sum(waiting)


@contextlib.contextmanager
def doubling(box):
    box.append(zlib.crc32(b"in") % 5)
    yield 2
    box.append(zlib.crc32(b"out") % 5)


def in_with(x):
    box = []
    with doubling(box) as factor, torch.no_grad():
        y = x.sin() * checksum(x) * factor
    return y + x * sum(box)


def under_autocast(x):
    with torch.autocast("cpu"):
        y = x @ x.T
        y = y @ y * checksum(x)
    return y, x @ x.T


def in_try(x):
    y = x.sin()
    try:
        y = y * 2
        zlib.decompress(b"bad" if checksum(x) % 2 else zlib.compress(b""))
        y = y + 1
    except zlib.error:
        y = y.cos() * checksum(y)
    finally:
        y = y * 3
    return y - 1


def through_numpy(x):
    order = np.argsort(x.detach().exp().numpy(), axis=1)
    return x.gather(1, torch.from_numpy(order)).sin()


def sharing_with_numpy(x):
    y = x.detach() * 2
    array = y.numpy()
    y.mul_(3)
    return y + 1, float(array.sum()), float(array[0, 0])


def branch_after(x):
    y = x.sin() * checksum(x)
    return y.cos() if y.sum() > 0 else y.exp()


def inner_gradient(x):
    h = x.sin()
    (slope,) = torch.autograd.grad((h * h).sum(), h, create_graph=True)
    return slope * x


PLACES = [nested, in_loops, in_one_turn, in_displays, in_generator, in_with, under_autocast, in_try]


@pytest.mark.parametrize("function", [*PLACES, through_numpy, sharing_with_numpy, branch_after, inner_gradient])
def test_results_and_gradients_match_eager(function):
    calls = [torch.randn(3, 4, requires_grad=True) for _ in range(16)]
    fast = follow_eager(function, calls, hits=5, executors=["torch"])
    assert not sferic.stats(fast).fallbacks


def test_layers_around_a_hook_that_calls_native_code_do_not_run_in_python():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 2))
    log = io.StringIO()
    model[1].register_forward_hook(lambda module, args, out: log.write("x") and None)
    fast, x, ran = settled(model, torch.randn(2, 4)), torch.randn(2, 4), []
    sys.setprofile(lambda frame, event, _: ran.append(frame.f_code))
    try:
        result = served(fast, x)
    finally:
        sys.setprofile(None)
    assert nn.Linear.forward.__code__ not in ran and log.getvalue() == "x" * 6
    assert_same(result, model(x))


def test_the_turns_of_a_loop_between_two_opaque_calls_are_one_graph():
    def function(x):
        for at, step in enumerate(range(2, 9)):
            x = (x * step).sin() * (zlib.crc32(b"a") % 3 if at == 1 else 1)
        return x

    last = next(iter(sferic.graphs(settled(function, torch.ones(2))).values()))
    assert sum(str(node.op) == "aten.sin" for node in last.nodes) == 5


def test_a_value_that_only_passes_between_opaque_calls_may_change_on_every_call():
    log = io.BytesIO()

    def function(x, key):
        packed = zlib.compress(key)
        y = x.sin().cos()
        log.write(packed)
        return y

    fast = without_kernels(function)
    for number in range(8):
        fast(torch.ones(2), bytes([number]))
    assert_same(served(fast, torch.ones(2), b"last"), torch.ones(2).sin().cos())
    assert log.getvalue().endswith(zlib.compress(b"last"))


def test_a_segment_that_starts_at_a_call_has_its_keywords():
    log = io.BytesIO()

    def function(x, key):
        packed = zlib.compress(key)
        y = x.std(correction=0)  # as `x.std(0)`, it would be another op
        log.write(packed)
        return y

    fast, x = without_kernels(function), torch.randn(2, 3)
    for number in range(8):
        fast(x, bytes([number]))
    assert_same(served(fast, x, b"last"), x.std(correction=0))


def test_a_function_and_an_exception_live_whole_across_an_opaque_call():
    def function(x):
        def inner(a: int):
            pass

        try:
            x = x.sin() + {}["absent"]
        except KeyError as error:
            caught = error
        return x.cos() * checksum(x), inner.__annotations__, caught.args

    follow_eager(function, [torch.randn(2) for _ in range(8)], executors=["torch"])


def test_a_function_whose_first_calls_run_no_op_is_compiled_in_the_end():
    fast = without_kernels(lambda x, busy: zlib.crc32(b"a") and busy and x.sin())
    for call in range(140):
        fast(torch.ones(2), call > 5)
    assert [str(node.op) for node in sferic.graphs(fast)["captured"].nodes] == ["aten.sin"]


def test_threads_share_a_split_function_from_its_first_call():
    lock, state = threading.Lock(), {"calls": 0}

    def function(x):
        y = x.sin()
        with lock:
            state["calls"] += 1
            y = y * checksum(x)
        return y.cos()

    fast, inputs = without_kernels(function), [torch.randn(3) for _ in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(fast, inputs))
    assert state["calls"] == 200 and sferic.stats(fast).hits > 150
    assert_same(results, list(map(function, inputs)))


def test_a_function_that_reads_its_own_frame_is_not_kept_in_segments():
    def function(x):
        y = x.sin() * zlib.crc32(b"a")
        return y, "y" in sys._getframe().f_locals

    with pytest.warns(sferic.SfericWarning):
        assert settled(function, torch.ones(2))(torch.ones(2))[1]


def test_a_loop_over_rows_stops_fixing_the_sizes_of_the_model_before_it():
    def model(x):
        for _ in range(60):
            x = x.sin()
        return x

    def function(x):
        zlib.crc32(b"a")
        y = model(x)
        return [row.cos() for row in y]

    fast = without_kernels(function)
    for rows in range(2, 11):
        x = torch.randn(rows, 2)
        assert_same(fast(x), function(x))
    assert len(sferic.graphs(fast)["captured"].nodes) < 60


def test_a_miss_or_an_error_after_an_opaque_call_repeats_nothing():
    log, lock, total = io.StringIO(), threading.Lock(), torch.zeros(())

    def step(x, index):
        with lock:
            total.add_(1)
            log.write("a")
            y = x.sin() if x.sum() > 0 else x.cos()
            return y[index]

    fast = settled(step, torch.ones(3), torch.tensor([0]))
    assert_same(fast(-torch.ones(3), torch.tensor([1])), torch.ones(1).cos())
    with pytest.raises(IndexError) as raised:
        fast(torch.ones(3), torch.tensor([7]))
    assert [entry.line for entry in traceback.extract_tb(raised.tb) if entry.name == "step"] == ["return y[index]"]
    served(fast, torch.ones(3), torch.tensor([2]))
    assert (log.getvalue(), total.item(), lock.locked()) == ("a" * 8, 8, False)


@pytest.mark.parametrize("mark", [sferic.opaque, torch.compiler.disable])
def test_a_marked_function_runs_on_every_call_even_when_strict(mark):
    frames = []

    @mark
    def probe(h):
        frames.append(sys._getframe().f_code.co_name)
        return h + 1

    fast, x = settled(lambda x: probe(x.sin()).cos(), torch.ones(3), strict=True), torch.randn(3)
    assert_same(served(fast, x), (x.sin() + 1).cos())
    assert frames == ["probe"] * 6


LEVEL = contextvars.ContextVar("level", default=0)


def at_level(function, x):
    y = x * 2
    token = LEVEL.set(3)
    try:
        return function(y)
    finally:
        LEVEL.reset(token)


def test_strict_allows_a_context_variable_around_a_marked_call():
    marked, x = sferic.opaque(lambda h: h + LEVEL.get()), torch.randn(3)
    fast = settled(lambda x: at_level(lambda y: marked(y.sin()).cos(), x), x, strict=True)
    assert_same(served(fast, x), ((x * 2).sin() + 3).cos())
    assert LEVEL.get() == 0


def test_strict_raises_for_a_later_segment_only_once_the_call_has_finished():
    marked, log = sferic.opaque(torch.neg), []

    def function(x):
        try:
            return marked(x.sin()).cos() * checksum(x)
        except Exception:
            log.append("handler")
        finally:
            log.append("finally")

    fast = without_kernels(function, strict=True)
    with contextlib.suppress(sferic.SfericError):  # the first call may only find the marked one
        fast(torch.ones(2))
    with pytest.raises(sferic.SfericError, match="numpy"):
        fast(torch.ones(2))
    assert log == ["finally"] * 2


def test_opaque_wants_a_function():
    with pytest.raises(TypeError, match="not a int"):
        sferic.opaque(3)


def test_strict_raises_at_a_call_that_is_not_marked():
    with pytest.raises(sferic.SfericError, match="crc32"):
        without_kernels(lambda x: x * zlib.crc32(b"a"), strict=True)(torch.ones(2))


def test_explain_lists_an_opaque_call_with_the_users_line():
    def function(x):
        return x.sin() * zlib.crc32(b"a")

    text = str(sferic.explain(settled(function, torch.ones(2)))).partition("Opaque calls")[2]
    assert f"test_driver.py:{function.__code__.co_firstlineno + 1}: it calls zlib.crc32" in text


def test_native_code_in_lazy_set_up_leaves_one_graph():
    state = {}

    def function(x):
        y = x.sin()
        if "key" not in state:
            state["key"] = zlib.crc32(b"a") % 5
        return y * state["key"]

    assert len(next(iter(sferic.graphs(settled(function, torch.ones(2))).values())).nodes) == 2


def looping(x, layer):
    total = zlib.crc32(layer(x).detach().round().numpy().tobytes())
    for step in range(3_000):
        total = (3 * total + step) % 1009
    return zlib.crc32(str(total).encode())


def test_a_long_loop_between_segments_ends_in_a_fallback_with_compiled_children():
    layer, fast = nn.Linear(8, 8), without_kernels(looping)
    torch.manual_seed(0)
    with pytest.warns(sferic.SfericWarning, match="long Python loop"):
        for x in 9 * torch.randn(9, 8):
            hits = sferic.stats(fast).hits
            assert_same(fast(x, layer), looping(x, layer))
    assert sferic.stats(fast).hits == hits + 1 and "Linear: " in sferic.explain(fast)


def test_a_clock_is_read_after_the_work_before_it():
    ended = []

    @torch.library.custom_op("driver_test::noting_time", mutates_args=())
    def noting_time(x: torch.Tensor) -> torch.Tensor:
        ended.append(time.perf_counter())
        return x.clone()

    fast = settled(lambda x: (noting_time(x), time.perf_counter()), torch.ones(2))
    assert served(fast, torch.ones(2))[1] >= ended[-1]


def test_a_custom_op_sees_the_state_that_the_function_has_set():
    context = {"scale": 1.0}

    @torch.library.custom_op("driver_test::scaled", mutates_args=())
    def scaled(x: torch.Tensor) -> torch.Tensor:
        return x * context["scale"]

    def function(x):
        context["scale"] = 3.0
        y = scaled(x.sin())
        context["scale"] = 1.0
        return y + 1

    x = torch.randn(3)
    assert_same(served(settled(function, x), x), x.sin() * 3 + 1)


def test_a_counter_keeps_what_another_thread_adds_while_the_graph_runs():
    state, hidden = {"calls": 0}, 0

    def count():
        nonlocal hidden
        state["calls"] += 100
        hidden += 100

    def function(x):
        nonlocal hidden
        y = x.sin()
        state["calls"] += 1
        hidden += 1
        return y

    def meddle(frame, event, called):
        if event == "c_call" and called.__name__ == "sin":
            count()

    fast = settled(function, torch.ones(2))
    sys.setprofile(meddle)
    try:
        served(fast, torch.ones(2))
    finally:
        sys.setprofile(None)
    assert (state["calls"], hidden) == (106, 106)


def test_an_overridden_builtin_method_is_not_confused_with_its_override():
    class Log(io.StringIO):
        def write(self, text, x):
            return super().write(text * int(x.sum()))

    log = Log()
    served(settled(lambda x: x.sin() * log.write("a", x), torch.ones(2)), torch.ones(2))
    assert log.getvalue() == "aa" * 6


def test_a_lock_is_no_lazy_set_up_just_because_each_call_changes_what_it_read():
    lock, turns = threading.Lock(), ["left", "right"]

    def function(x):
        with lock:
            turns.reverse()
            sign = 1 if turns[0] == "left" else -1
        return x.tanh() * sign

    fast = sferic.compile(function, executors=["torch"])
    for call in range(16):
        x = torch.randn(3)
        result = served(fast, x) if call >= 12 else fast(x)
        torch.testing.assert_close(result, x.tanh() * (1 if call % 2 else -1))
