"""Whatever a function reads from outside is guarded or is an input."""

import collections
import contextvars
import enum
import functools
import os
import random
import threading
import time
import types

import numpy
import pytest
import torch
from torch import nn

import sferic
from tests.support.eager import assert_same, served, without_kernels

SCALE = 2
X = torch.arange(3.0)


def follows(function, *changes):
    """After each change of the outside world, a traced call and a compiled one both give eager's result."""
    fast = without_kernels(function, strict=True)
    for change in (lambda: None, *changes):
        change()
        assert_same(fast(), function())
        assert_same(served(fast), function())


def test_a_global_and_a_shadowed_builtin(monkeypatch):
    follows(
        lambda: X * abs(SCALE),
        lambda: monkeypatch.setitem(globals(), "SCALE", -3),
        lambda: monkeypatch.setitem(globals(), "abs", lambda number: number),
    )


def test_a_cell_a_default_and_the_code():
    offset = 1

    def helper(x, gain=2, *, shift=0):
        return x * gain + offset + shift

    def set_offset():
        nonlocal offset
        offset = 5

    follows(
        lambda: helper(X),
        set_offset,
        lambda: setattr(helper, "__defaults__", (7,)),
        lambda: helper.__kwdefaults__.update(shift=4),
        lambda: setattr(helper, "__code__", (lambda x, gain, *, shift: x - offset).__code__),
    )


def test_classes_that_are_patched():
    class Base:
        gain = 2

        def apply(self, x):
            return x * self.gain

    class Derived(Base):
        pass

    class Other(Base):
        gain = 11

    thing = Derived()
    follows(
        lambda: thing.apply(X),
        lambda: setattr(Base, "gain", 3),
        lambda: setattr(Derived, "gain", 4),
        lambda: setattr(thing, "gain", 5),
        lambda: setattr(Base, "gain", property(lambda self: 6)) or delattr(Derived, "gain"),
        lambda: setattr(Derived, "apply", lambda self, x: x - self.gain),
        lambda: setattr(Derived, "__bases__", (Other,)),
        lambda: setattr(thing, "__class__", Base),
    )


@pytest.mark.parametrize("values", [(1, True, 1.0), (0.0, -0.0), ((1,), (1.0,)), (float("nan"), 1.5), ("a", b"a")])
def test_equal_values_that_differ(values):
    fast = without_kernels(lambda value: repr(value), dynamic=False, strict=True)
    for value in values:
        assert fast(value) == served(fast, value) == repr(value)


def test_containers():
    items, table, tags = [1, 2], {"a": 1}, {"x"}
    groups, queue = collections.defaultdict(int, a=1), collections.deque([1])
    follows(
        lambda: (X * items[-1], sum(items), table.get("b"), list(table), "y" in tags, groups.get("b"), list(queue)),
        lambda: items.append(3),
        lambda: items.reverse(),
        lambda: table.update(b=2),
        lambda: table.update(a=table.pop("a")),
        lambda: tags.add("y"),
        lambda: groups["b"],
        lambda: queue.appendleft(0),
    )


def test_guards_leave_a_defaultdict_alone():
    groups = collections.defaultdict(list, a=[1])
    fast = without_kernels(lambda: groups["a"][0] if "a" in groups else None)
    assert fast() == served(fast) == 1
    del groups["a"]
    assert fast() is None and not groups


def test_slots_partials_and_bound_methods():
    class Slotted:
        __slots__ = ("value",)

        def read(self):
            return getattr(self, "value", "empty")

    first, second = Slotted(), Slotted()
    second.value = "second"
    holder = types.SimpleNamespace(read=first.read, scaled=functools.partial(torch.add, alpha=2), get=[1].index)
    follows(
        lambda: (holder.read(), holder.scaled(X, X), holder.get(1)),
        lambda: setattr(first, "value", "first"),
        lambda: setattr(holder, "read", second.read),
        lambda: holder.scaled.keywords.update(alpha=3),
        lambda: setattr(holder, "get", [0, 1].index),
    )


def test_the_state_of_the_process(monkeypatch):
    variable, local = contextvars.ContextVar("variable"), threading.local()
    cached = functools.cache(lambda: random.random())

    class Sized:
        pass

    def read():
        try:
            value = variable.get()
        except LookupError:
            value = "unset"
        is_sized = isinstance(Sized(), collections.abc.Sized)
        return value, getattr(local, "depth", 0), os.environ.get("SFERIC_TEST_FLAG"), cached(), is_sized

    follows(
        read,
        lambda: variable.set("set"),
        lambda: setattr(local, "depth", 1),
        lambda: monkeypatch.setenv("SFERIC_TEST_FLAG", "1"),
        cached.cache_clear,
        lambda: collections.abc.Sized.register(Sized),
    )


def test_numpy_is_never_frozen():
    table = numpy.arange(3.0)
    follows(lambda: X * table[1] * len(table), lambda: table.fill(7))
    fast = without_kernels(lambda: X + torch.from_numpy(table * 2))
    for value in range(5):
        table.fill(value)
        assert_same(fast(), X + torch.from_numpy(table * 2))
    assert sferic.stats(fast).hits


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a is b,
        lambda a, b: len({a, b}),
        lambda a, b: [a].count(b),
        lambda a, b: id(a) == id(b),
        lambda a, b: (setattr(a, "value", 5), b.value),
        lambda a, b: (a.items.append(1), len(b.items)),
        lambda a, b: (a.items.append(1), bool(b.items)),
        lambda a, b: (a.table.update(k=1), "k" in b.table),
        lambda a, b: (setattr(a.cell, "cell_contents", 5), b.cell.cell_contents),
        lambda a, b: (len(list(a.known)), b in a.known),
    ],
)
def test_objects_that_come_to_be_one(function):
    class Thing:
        def __init__(self):
            self.value, self.items, self.table, self.cell, self.known = 0, [], {}, types.CellType(0), {self}

    fast = without_kernels(function, strict=True)
    for is_one in (False, False, False, True, True, False):
        a, b, c, d = Thing(), Thing(), Thing(), Thing()
        assert_same(fast(a, a if is_one else b), function(c, c if is_one else d))
    assert sferic.stats(fast).hits


def test_a_new_closure_on_each_call_needs_one_trace():
    fast = without_kernels(lambda function: function(), strict=True)
    for _ in range(3):
        x = torch.randn(2)
        assert_same(fast(lambda: x + 1), x + 1)  # noqa: B023
    assert sferic.stats(fast).traces == 1


def test_modules_that_are_edited():
    net = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.0), nn.Tanh())
    handles = []
    try:
        follows(
            lambda: net(X),
            lambda: handles.append(net[0].register_forward_pre_hook(lambda module, args: args[0] * 2)),
            lambda: handles.append(nn.modules.module.register_module_forward_hook(lambda module, args, y: y + 1)),
            lambda: [handle.remove() for handle in handles],
            lambda: setattr(net[0], "bias", None),
            lambda: setattr(net[0], "weight", nn.Parameter(torch.ones(2, 3))),
            lambda: net.append(nn.Sigmoid()),
            lambda: setattr(net[2], "forward", torch.relu),
            lambda: nn.utils.parametrizations.weight_norm(net[0]),
        )
    finally:
        for handle in handles:
            handle.remove()


def test_an_int_enum_works_as_a_number():
    level = enum.IntEnum("Level", "LOW HIGH")
    holder = types.SimpleNamespace(level=level.LOW)
    follows(lambda: X * holder.level, lambda: setattr(holder, "level", level.HIGH))


@pytest.mark.parametrize(
    "draw",
    [
        lambda: X * random.random() + random.randint(0, 9) + random.gauss(0, 1),
        lambda: X * 2 if random.random() < 0.5 else X + random.uniform(1, 2),
        lambda: X * random.choice([1.0, 2.0, 3.0]) + sum(random.sample(range(9), 2)),
        lambda: random.choice([torch.sin, torch.cos])(X),
        lambda: X * numpy.random.rand() + numpy.random.randint(5),
    ],
)
def test_random_numbers_follow_eagers_stream(draw):
    fast = without_kernels(draw, strict=True)
    runs = []
    for function in (fast, draw):
        random.seed(1)
        numpy.random.seed(1)
        runs.append([*(function() for _ in range(12)), random.random(), numpy.random.rand()])
    assert_same(*runs)
    assert sferic.stats(fast).hits >= 9


def test_the_clock_is_read_on_each_call():
    fast = without_kernels(lambda: time.perf_counter_ns(), strict=True)
    fast()
    before = time.perf_counter_ns()
    assert before <= served(fast) <= time.perf_counter_ns()


def test_an_input_that_comes_to_require_grad():
    def scale(x, weight):
        return x.mul_(weight) + 1

    fast, weight = without_kernels(scale, strict=True), torch.full((3,), 2.0, requires_grad=True)
    fast(X.clone(), weight)
    assert_same(served(fast, X.clone(), weight), scale(X.clone(), weight))


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
def test_torchs_modes(mode):
    weight = torch.eye(3, requires_grad=True)
    fast = without_kernels(lambda x: x @ weight, strict=True)
    for context in (torch.enable_grad, mode, torch.enable_grad):
        with context():
            fast(weight.detach())
            got, want = served(fast, weight.detach()), weight.detach() @ weight
        assert (got.dtype, got.requires_grad, got.is_inference()) == (
            want.dtype,
            want.requires_grad,
            want.is_inference(),
        )


def test_names_stay_data():
    name = "x') or print('injected') or ('\n"
    holder = types.SimpleNamespace(**{name: 1, "table": {name: 2}})
    fast = without_kernels(lambda **named: (getattr(holder, name), holder.table[name], named[name] + 1), strict=True)
    fast(**{name: X})
    assert_same(served(fast, **{name: X}), (1, 2, X + 1))


def test_keys_with_their_own_hash():
    class Key:
        def __init__(self, name):
            self.name = name

        def __hash__(self):
            return 0

        def __eq__(self, other):
            return self is other or self.name == other.name

    first, second = Key("a"), Key("b")
    table = {Key("a"): 1}
    follows(
        lambda: (len({first, second}), table.get(second)),
        lambda: setattr(second, "name", "a"),
        lambda: table.update({Key("a"): 2}),
    )
