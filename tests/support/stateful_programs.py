"""Random Python programs over a small world, which also changes between their calls."""

import collections
import types

import torch
from hypothesis import strategies

import sferic
from tests.support.eager import assert_same, without_kernels

WORLD = """
import collections, contextlib, threading, types, zlib, sferic, torch

class Base:
    gain = 2
    def weigh(self, number):
        return number * self.gain

class Thing(Base):
    __slots__ = ("slot",)
    def __init__(self, start):
        self.slot, self.value, self.items, self.table = start, start + 1, [start, 1], {"a": start}
    @property
    def doubled(self):
        return self.value * 2

def _counter():
    hidden = 1
    def step(by=0):
        nonlocal hidden
        hidden += by
        return hidden
    return step

counter, level, tags, window = _counter(), 3, {1}, collections.deque([1], maxlen=3)
first, second, tensor = Thing(1), Thing(2), torch.arange(3.0)
spare, label = second, 'a'
events, lock = [], threading.RLock()

@sferic.opaque
def observe():
    events.append((level, label, first.value, second.slot, first.items[:], dict(second.table), tensor.tolist()))
    return len(events) % 3

@sferic.opaque
def meddle(thing, number):
    global level
    level, thing.value = observe(), number
    thing.items.append(level)
    tensor.mul_(-1)
    return level

@sferic.opaque
def fail_by_turns():
    if observe() == 1:
        raise KeyError(level)
    return 2

def deep(depth, x, call):
    y = x + level
    number = deep(depth - 1, y, call) if depth else call()
    counter(1)
    return number + int((y * 2).sum() > 9)

def produce(x, call):
    for step in range(2):
        yield (x + step) * (call() * 1.0)

@contextlib.contextmanager
def watching():
    try:
        yield observe()
    finally:
        observe()
"""

_THINGS = strategies.sampled_from(["first", "second", "given"])
_KEYS = strategies.sampled_from(["'a'", "'b'"])


def _fill(template, **holes):
    return strategies.fixed_dictionaries(holes).map(lambda values: template.format(**values))


def _any_of(templates, **holes):
    return strategies.sampled_from(templates).flatmap(
        lambda template: _fill(template, **{name: hole for name, hole in holes.items() if f"{{{name}}}" in template})
    )


_CONSTANTS = strategies.sampled_from(["0", "1", "2", "-3", "0.5", "True"])
_READS = [
    "len(label)", "(label == 'a')", "level", "n", "counter()", "{t}.slot", "{t}.value", "{t}.gain", "{t}.doubled",
    "{t}.weigh(2)", "{t}.items[0]", "{t}.items[-1]", "len({t}.items)", "sum({t}.items)", "{t}.table.get({k}, 7)",
    "len({t}.table)", "({k} in {t}.table)", "sum({t}.table.values())", "getattr({t}, 'extra', 5)", "({t} is {u})",
    "(2 in tags)", "window[0]", "len(window)", "x.shape[0]", "tensor[1].item()", "bool({t}.table)", "len({{{t}, {u}}})",
]  # fmt: skip
_NUMBERS = strategies.recursive(
    _CONSTANTS | _any_of(_READS, t=_THINGS, u=_THINGS, k=_KEYS),
    lambda inner: _any_of(["({a} + {b})", "({a} - {b})", "({a} if {b} > 1 else 4)", "max({a}, {b})"], a=inner, b=inner),
    max_leaves=3,
)
_WRITES = [
    "label = {k}", "label += {k}", "level = {e}", "counter({e})", "{t}.slot = {e}", "{t}.value = {e}", "{t}.gain = {e}",
    "Base.gain = {e}", "Thing.gain = {e}", "{t}.extra = {e}", "vars({t}).pop('extra', None)", "{t}.items.append({e})",
    "{t}.items[0] = {e}", "{t}.items.reverse()", "{t}.items = [{e}]", "{t}.items = {u}.items", "{t}.table[{k}] = {e}",
    "{t}.table = {u}.table", "{t}.table.pop({k}, None)", "{t}.table.setdefault({k}, {e})",
    "tags.symmetric_difference_update({{2}})", "window.append({e})", "second = first", "second = spare",
    "tensor = tensor + {e}", "tensor.add_({e} * 1.0)",
]  # fmt: skip
_OUTPUTS = [
    "results.append({e})",
    "results.append(x * ({e} * 1.0))",
    "results.append(tensor + 1)",
    "results.append(label)",
    'results.append(f"{{{e}}}")',
]

_STATEMENTS = _any_of(_WRITES + _OUTPUTS * 6, t=_THINGS, u=_THINGS, k=_KEYS, e=_NUMBERS)
_CHANGES = _any_of(_WRITES, t=_THINGS, u=_THINGS, k=_KEYS, e=_CONSTANTS)

_CALLEES = _any_of(["observe", "fail_by_turns", "(lambda: meddle({t}, {e}))"], t=_THINGS, e=_NUMBERS)
_OPAQUE_NUMBERS = _any_of(
    ["{c}()", "deep(0, x, {c})", "deep(2, x, {c})", "zlib.crc32(label.encode()) % 3", "int(tensor.numpy()[1] > 0)"],
    c=_CALLEES,
)
_OPAQUE_STATEMENTS = _any_of(_WRITES + _OUTPUTS * 6, t=_THINGS, u=_THINGS, k=_KEYS, e=_OPAQUE_NUMBERS) | _any_of(
    ["results.extend(produce(x, {c}))", "results.append([x * ({c}() * 1.0) for _ in 'ab'])"], c=_CALLEES
)
_BLOCKS = [
    "{o}", "{o}; {s}", "if {e} > 1: {o}", "if {n}: {s}", "for _ in range(2): {s}; {o}", "with lock: {s}; {o}",
    "with watching(): {s}; {o}", "with torch.no_grad(), contextlib.suppress(KeyError): {o}; {s}",
    "try: {s}; {o}\n    except KeyError: {r}", "try: {o}; {s}\n    finally: {r}",
]  # fmt: skip

Call = collections.namedtuple("Call", "changes given n rows")
bodies = strategies.lists(_STATEMENTS | _fill("if {e} > 1: {s}", e=_NUMBERS, s=_STATEMENTS), min_size=1, max_size=6)
opaque_bodies = strategies.lists(
    _STATEMENTS | _any_of(_BLOCKS, o=_OPAQUE_STATEMENTS, s=_STATEMENTS, r=_STATEMENTS, e=_NUMBERS, n=_OPAQUE_NUMBERS),
    min_size=1,
    max_size=5,
)
calls = strategies.lists(
    strategies.builds(
        Call,
        strategies.lists(_CHANGES, max_size=2),
        strategies.sampled_from(["first", "first", "second"]),
        strategies.sampled_from([1, 1, 2]),
        strategies.sampled_from([2, 2, 3]),
    ),
    min_size=4,
    max_size=7,
)


def _world(body):
    lines = ["global label, level, second, tensor", "results = []", *body, "return results"]
    module = types.ModuleType("world")
    exec(WORLD + "def program(given, n, x):\n" + "".join(f"    {line}\n" for line in lines), vars(module))
    return module


def _state(world):
    things = [(vars(thing), thing.slot, thing.gain) for thing in (world.first, world.second, world.spare)]
    shared = world.first is world.second, world.first.items is world.spare.items, world.first.table is world.spare.table
    return (
        things,
        shared,
        world.label,
        world.level,
        world.counter(),
        world.tags,
        world.window,
        world.tensor,
        world.Base.gain,
        world.events,
    )


def _outcome(function, *args):
    try:
        return function(*args)
    except KeyError as error:
        return repr(error)


def check(body, plan):
    """Run a program compiled in one world and eagerly in its twin, and give the number of calls that were hits."""
    got, want = _world(body), _world(body)
    fast = without_kernels(got.program)
    for call in plan:
        results = []
        for world, function in ((got, fast), (want, want.program)):
            world.given = getattr(world, call.given)
            exec("\n".join(call.changes), vars(world))
            results.append((_outcome(function, world.given, call.n, torch.ones(call.rows)), _state(world)))
        assert_same(*results)
    return sferic.stats(fast).hits
