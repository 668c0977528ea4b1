"""Users' text stays data, and a failure of Sferic's own ends in eager's result, with each effect done once."""

import enum
import functools
import signal
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

import sferic
from sferic.dispatch import variants
from sferic.frontends.bytecode import capture, frames, recipes
from sferic.frontends.bytecode.protocols import attributes
from sferic.frontends.recording import nodes, recorder
from tests.support.eager import as_if_native, assert_same, served, without_kernels

Key = enum.Enum("Key", {"IMAGE": "image", "MEAN": "mean"}, type=str)
Axis = enum.IntEnum("Axis", {"ROWS": 0, "COLUMNS": 1})


class Loud(str):
    def __repr__(self):
        return "1 / 0"

    __str__ = __repr__

    def __format__(self, spec):
        return "1 / 0"


class Rate(float):
    __repr__ = Loud.__repr__


NAMES = [Key.IMAGE, Loud("image"), "class", "None", "__debug__", "a b", "ﬁ", "x'\"\n\\", "", "0", "*/ {0} %s", "\0"]


@pytest.mark.parametrize("name", NAMES, ids=range(len(NAMES)))
def test_any_string_can_name_a_keyword_a_key_or_an_attribute(name):
    holder = nn.Module()
    vars(holder)[name] = table = {name: torch.ones(2)}

    def function(**batch):
        table[name] = table[name] + batch[name]
        return {key: value * getattr(holder, name)[name] for key, value in batch.items()}, [*batch]

    function.__name__ = function.__qualname__ = name
    function.__code__ = function.__code__.replace(co_filename=f"{name!s}.py".replace("\0", ""))
    fast = sferic.compile(function, strict=True)
    fast(**{name: torch.ones(2)})
    x = torch.randn(2)
    results, (key,) = served(fast, **{name: x})
    assert key is name
    assert_same(results[name], x * (x + 2))
    graph = sferic.graphs(fast)["captured"]
    assert len(sferic.ir.parse(str(graph)).inputs) == len(sferic.to_graph_module(graph)(x, x)) == 2
    assert "trace" in sferic.explain(fast)


def test_a_keyword_keeps_its_class():
    fast = without_kernels(lambda **batch: [*batch], strict=True)
    for key in ("image", Key.IMAGE) * 2:
        assert fast(**{key: 1})[0] is key
    assert sferic.stats(fast).hits == 2


def test_subclasses_of_numbers_and_strings_reach_ops():
    def function(x, axis, rate, reduction):
        wide = functional.pad(x, (axis, x.shape[axis] + axis), value=rate)[axis] * rate
        return functional.l1_loss(wide, wide.cos(), reduction=reduction), x.sum(axis), x.new_full((axis,), rate)

    fast, rest = sferic.compile(function, strict=True, dynamic=True), (Axis.COLUMNS, Rate(0.5), Key.MEAN)
    fast(torch.randn(2, 3), *rest)
    x = torch.randn(2, 3)
    assert_same(served(fast, x, *rest), function(x, *rest))


def assert_falls_back_once(step, reason, calls=5):
    """`step(x, log)` may write to both."""
    fast, got, want = without_kernels(step), (torch.zeros(2), []), (torch.zeros(2), [])
    with pytest.warns(sferic.SfericWarning, match=reason) as caught:
        for _ in range(calls):
            assert_same((fast(*got), got), (step(*want), want))
    assert len(caught) == 1 and sferic.stats(fast).fallbacks == calls


def broken(*_, **__):
    return [][0]


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (recorder.Recorder, "__enter__"),
        (frames, "decode"),
        (attributes, "by_builtin"),
        (recorder.calls, "overload_info"),
        (nodes, "result_types"),
        (recipes.Recipes, "operand"),
        (sys.modules[capture.__module__], "overlap_groups"),
        (variants, "make_entry"),
        (variants.programs, "build"),
    ],
)
def test_a_fault_at_any_stage(owner, name, monkeypatch):
    def inner(x):
        return torch.cos(x)

    def step(x, log):
        log.append(0)
        x += 1
        try:
            with torch.no_grad():
                return inner(x)
        except KeyError:
            return None
        finally:
            log.append(1)

    frames.prepared_code.cache_clear()
    monkeypatch.setattr(owner, name, ours(broken))
    assert_falls_back_once(step, "IndexError")


def ours(function):
    """The function, as if it stood in Sferic's source."""
    return type(function)(function.__code__.replace(co_filename=frames.__file__), {})


def test_data_that_is_nested_too_deeply_for_the_interpreter():
    chain = functools.reduce(lambda rest, item: (item, rest), range(3000), ())

    def step(x, log):
        log.append(0)
        x += 1
        return x + chain[0]

    assert_falls_back_once(step, "RecursionError")


def test_a_result_that_is_nested_too_deeply():
    def chain(x):
        link = ()
        for _ in range(2000):
            link = (x.shape[0], link)
        return link

    with pytest.warns(sferic.SfericWarning, match="nested"):
        assert type(without_kernels(chain, dynamic=True)(torch.ones(2))[1][1][0]) is int


def test_an_object_whose_class_cannot_be_hashed():
    class Odd(metaclass=type("Meta", (type,), {"__eq__": lambda *_: False})):
        gain = 3

    odd = Odd()

    def step(x, log):
        log.append(0)
        held = odd
        return x + held.gain

    assert_falls_back_once(step, "unhashable")


def test_an_error_of_the_programs_own_follows_its_effects_once():
    log, rows = [], iter(["1", "x", "2"])

    def step(read):
        log.append(0)
        return read()

    for read in (lambda: int("x"), lambda: [*map(int, ["x", "1"])], lambda: [int(row) for row in rows]):
        with pytest.raises(ValueError, match="'x'"):
            without_kernels(step)(read)
    assert len(log) == 3 and [*rows] == ["2"]


def test_a_call_near_the_recursion_limit():
    def deepest(function):
        try:
            return deepest(function)
        except RecursionError:
            return 0
        finally:
            function[0] += 1

    def at_depth(frames):
        return at_depth(frames - 1) if frames else fast(torch.ones(2), log)

    fast, log, room = without_kernels(lambda x, log: log.append(0) or x + 1), [], [0]
    deepest(room)
    with pytest.warns(sferic.SfericWarning, match="recursion limit"):
        assert_same(at_depth(room[0] - 40), torch.full((2,), 2.0))
    assert log == [0]


@pytest.mark.parametrize("stage", ["trace", "build", "guard", "run"])
def test_a_signal_handlers_exception_reaches_the_caller(stage):
    @as_if_native
    def ring(at):
        if at == stage and armed:
            armed.pop()
            signal.raise_signal(signal.SIGUSR1)

    def handler(*_):
        raise TimeoutError

    @torch.library.custom_op(f"faults::ring_{stage}", mutates_args=())
    @as_if_native
    def op(x: torch.Tensor) -> torch.Tensor:
        ring("trace" if stage == "trace" else "run")
        return x.clone()

    cached, armed = functools.lru_cache(0)(lambda: ring("guard")), []
    fast = without_kernels(lambda x: cached() or op(x), transforms=[lambda graph: ring("build") or graph])
    if stage in ("guard", "run"):
        fast(torch.ones(2))
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        armed.append(True)
        with pytest.raises(TimeoutError):
            fast(torch.ones(2))
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_private_name_that_is_missed_at_first_use(monkeypatch):
    monkeypatch.delattr(torch._C, "_are_functorch_transforms_active")
    assert_falls_back_once(lambda x, log: log.append(0) or x.add_(1), "_are_functorch_transforms_active")
