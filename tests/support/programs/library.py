"""Programs that use the builtins and the standard library, on their own objects and on the caller's `state`."""
# ruff: noqa

import abc
import bisect
import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import heapq
import inspect
import itertools
import json
import math
import operator
import os
import re
import threading
import types
import typing
import weakref
from fractions import Fraction

import numpy
import torch
from torch.utils import _pytree as pytree

Pair = collections.namedtuple("Pair", "left right")


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


class Mode(str, enum.Enum):
    FAST = "fast"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass(order=True)
class Settings:
    depth: int = 2
    names: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    width: int


class Shape(abc.ABC):
    count = 0

    @functools.cached_property
    def area(self):
        return 6

    def __eq__(self, other):
        return vars(self) == vars(other)


class Table(collections.UserDict):
    pass


class AttributeDict(dict):
    __getattr__ = dict.__getitem__
    __setattr__ = dict.__setitem__


class State(types.SimpleNamespace):
    def __init__(self):
        self.numbers, self.words, self.tags = [3, 1, 2], {"a": 1, "b": 2}, {"x", "y"}
        self.ordered = collections.OrderedDict(p=1, q=2)
        self.groups, self.window = collections.defaultdict(list), collections.deque([1], maxlen=2)
        self.settings, self.pair, self.frozen, self.shape = Settings(), Pair(1, [2]), Frozen(4), Shape()
        self.colour, self.table, self.options = Colour.RED, Table(k=1), AttributeDict(rate=0.5)
        self.tensor, self.total = torch.arange(4.0), 0


@functools.lru_cache
def _cached(n, scale=1):
    return [n * scale]


@functools.singledispatch
def _dispatched(value):
    return "anything"


@_dispatched.register
def _(value: int):
    return "int"


_LOCAL = threading.local()
_REGISTRY = weakref.WeakKeyDictionary({Shape: "registered"})
_SCALED = functools.partial(pow, exp=2)
_PATTERN = re.compile(r"(\d+)-(\w+)")


def reads_lists(state):
    numbers = state.numbers
    found = numbers[0], numbers[-1], numbers[1:], len(numbers), numbers.index(1), numbers.count(2), numbers + [4]
    return found, numbers * 2, numbers == [3, 1, 2], numbers < [4], sorted(numbers, key=lambda n: -n), numbers.copy()


def changes_lists(state):
    numbers = state.numbers
    numbers.append(5)
    numbers.extend(n + 1 for n in (7, 8))
    numbers.insert(0, numbers.pop())
    numbers.remove(8)
    numbers[1:3] = reversed(numbers[1:3])
    numbers.sort(reverse=True)
    del numbers[:2]
    numbers += []
    return numbers.reverse(), numbers


def reads_dicts(state):
    words = state.words
    views = list(words), list(words.items()), sum(words.values()), words.keys() & {"a"}, "a" in words.keys()
    return (
        views,
        words.get("z", 0),
        words | {"c": 3},
        dict(words, b=0),
        words == {"a": 1},
        dict.fromkeys(words),
        {**words},
    )


def changes_dicts(state):
    words = state.words
    words["c"] = words.pop("a")
    words.setdefault("a", words["c"])
    words.update([("d", 4)], e=5)
    words |= {"f": 6}
    del words["c"], words["d"]
    state.ordered.move_to_end(next(iter(state.ordered)))
    state.groups["seen"].append(1)
    return words.popitem(), words, list(state.ordered.items())


def sets_and_deques(state):
    state.tags.add("z")
    state.tags -= {"x"}
    state.tags.discard("nothing")
    state.window.append(state.window[-1] + 1)
    return "y" in state.tags, sorted(state.tags | {"w"}), frozenset(state.tags) >= {"y"}, list(state.window), state.tags


def counters(state):
    counts = collections.Counter("abca")
    counts.update(state.words)
    chained = collections.ChainMap({"z": 0}, state.words)
    return counts["a"], sorted(counts.items()), chained["b"], state.table["k"], dict(state.table), counts


def attribute_dict(state):
    state.options.rate = state.options.rate / 2
    return state.options.rate, AttributeDict(state.options), types.MappingProxyType(state.words)["a"]


def named_tuples(state):
    left, right = state.pair
    made = Pair(left, right=right)._replace(left=5)
    return made, made._asdict(), state.pair.right is right, Pair._make([1, 2]), made._fields, isinstance(made, tuple)


def data_classes(state):
    settings = dataclasses.replace(state.settings, depth=state.settings.depth + 1)
    names = [field.name for field in dataclasses.fields(settings)]
    keyed = {state.frozen: 1, Frozen(5): 2}
    return (
        settings,
        names,
        dataclasses.asdict(settings),
        settings > state.settings,
        repr(settings),
        keyed[Frozen(4)],
        Frozen(1),
    )


def enums(state):
    lookups = (
        Colour(2),
        Colour["RED"],
        Mode("fast"),
        list(Colour),
        {Colour.RED: 1}[state.colour],
        Access.READ | Access.WRITE,
    )
    return (
        lookups,
        state.colour is Colour.RED,
        state.colour.value,
        Mode.FAST == "fast",
        f"{state.colour}",
        Mode.FAST.upper(),
    )


def copies(state):
    deep = copy.deepcopy(
        [state.settings, state.words, state.pair, state.ordered, state.tags, state.groups, state.window]
    )
    shallow = copy.copy(state.settings)
    return (
        deep,
        shallow,
        shallow.names is state.settings.names,
        deep[0].names is state.settings.names,
        copy.copy(state.frozen),
    )


def iterator_tools(state):
    numbers = state.numbers
    made = [
        itertools.chain(numbers, "ab"), itertools.chain.from_iterable([numbers]), itertools.islice(itertools.cycle(numbers), 5),
        itertools.accumulate(numbers), itertools.accumulate(numbers, max), itertools.product(numbers, repeat=2),
        itertools.zip_longest(numbers, "a"), itertools.starmap(pow, [(2, 3)]), itertools.pairwise(numbers),
        itertools.takewhile(lambda n: n < 3, itertools.count()), itertools.combinations(numbers, 2), itertools.repeat(1, 2),
        itertools.compress(numbers, [1, 0, 1]), enumerate(numbers, start=1), zip(numbers, numbers, strict=True),
        map(abs, numbers), filter(None, [0, 1]), reversed(numbers), iter([1, 2, 0].pop, 1), *itertools.tee(numbers),
    ]  # fmt: skip
    return [list(iterator) for iterator in made], [
        (k, len(list(g))) for k, g in itertools.groupby(numbers, lambda n: n > 1)
    ]


def reductions(state):
    numbers = state.numbers
    folded = functools.reduce(operator.mul, numbers, 1), sum([[1], [2]], []), math.prod(numbers), sum([0.1] * 10)
    return (
        folded,
        min(numbers),
        max(numbers, key=lambda n: -n),
        max([], default=0),
        any(n > 2 for n in numbers),
        all([]),
    )


def ordering(state):
    heap = list(state.numbers)
    heapq.heapify(heap)
    heapq.heappush(heap, 0)
    by_compare = sorted(state.numbers, key=functools.cmp_to_key(lambda a, b: b - a))
    return heapq.heappop(heap), heapq.nlargest(2, heap), bisect.bisect([1, 2, 3], 2), by_compare


def operators(state):
    getters = operator.itemgetter(0, 1)(state.numbers), operator.attrgetter("settings.depth")(state)
    return getters, operator.methodcaller("get", "a")(state.words), operator.add(1, 2), operator.index(3), divmod(7, 2)


def function_tools(state):
    @functools.wraps(_dispatched)
    def wrapper():
        pass

    partials = _SCALED(3), functools.partial(_SCALED, exp=3)(2)
    return (
        _cached(2),
        _cached(2, scale=3) is _cached(2, scale=3),
        partials,
        wrapper.__name__,
        _dispatched(1),
        state.shape.area,
    )


def numbers_and_text(state):
    maths = (
        math.sqrt(2),
        math.ceil(2.5),
        round(2.567, 1),
        int("12"),
        float("inf"),
        pow(2, 5, 7),
        abs(-1),
        Fraction(1, 3) * 2,
    )
    text = "a,b".split(","), "-".join(map(str, state.numbers)), "Ab".lower().startswith(("a", "b")), str(state.words)
    return (
        maths,
        text,
        "é".encode().decode(),
        chr(ord("a") + 1),
        hash("a") == hash("a"),
        (5).bit_length(),
        repr(state.pair),
    )


def regular_expressions(state):
    match = _PATTERN.match("12-ab")
    doubled = re.sub("a", lambda found: found[0] * state.numbers[0], "ab")
    return (
        doubled,
        match.group(1),
        match[2],
        re.sub(r"\d", "#", "a1"),
        re.split("-", "a-b"),
        bool(re.search("z", "a", re.I)),
    )


def introspection(state):
    def local(a, b=2, *, c=3):
        pass

    bound = inspect.signature(local).bind(1)
    bound.apply_defaults()
    kinds = (
        inspect.isfunction(local),
        inspect.isclass(Shape),
        callable(state),
        type(state).__name__,
        "area" in dir(state.shape),
    )
    return list(inspect.signature(_raises_nothing).parameters), dict(bound.arguments), kinds, vars(state.settings)


def _raises_nothing(first, second=None):
    pass


def instance_checks(state):
    abstract = isinstance(state.words, collections.abc.Mapping), isinstance(state.numbers, typing.Sequence)
    unions = (
        isinstance(1, int | str),
        isinstance(state.shape, (Shape, int)),
        issubclass(bool, int),
        isinstance(3, Shape),
    )
    return abstract, unions, typing.cast(typing.Optional[list[int]], 1), isinstance(state.tensor, torch.FloatTensor)


def exit_stacks(state):
    with contextlib.ExitStack() as stack, contextlib.nullcontext(1) as one, contextlib.suppress(KeyError):
        stack.callback(state.numbers.append, one)
        state.words["absent"]


def process_state(state):
    _LOCAL.depth = getattr(_LOCAL, "depth", 0) * 0 + 1
    settings = os.environ.get("SFERIC_NO_SUCH_VARIABLE", "unset"), os.getenv("SFERIC_NO_SUCH_VARIABLE")
    return settings, _LOCAL.depth, _REGISTRY.get(Shape), weakref.ref(state.shape)() is state.shape


def numpy_on_constants(state):
    table = numpy.arange(4) * numpy.sqrt(2.0)
    return (
        int(numpy.prod(state.tensor.shape)),
        float(table[1]),
        table.tolist(),
        state.tensor * numpy.float32(2),
        numpy.pi,
    )


def serialisation(state):
    return json.dumps(state.words, sort_keys=True), json.loads('{"a": [1]}')


def trees(state):
    return pytree.tree_map(lambda leaf: leaf * 2, {"a": [state.tensor], "b": (1, state.pair)})


def tensors_in_containers(state):
    parts = list(state.tensor.split(2))
    state.total += 1
    ranked = max(parts, key=lambda part: part.sum())
    return (
        sum(parts),
        2 * (ranked,),
        [len(part) for part in parts],
        state.tensor.max(0),
        torch.Size([1]) + state.tensor.shape,
    )


def shared_and_cyclic_results(state):
    inner = []
    outer = {"first": inner, "second": inner, "shape": Shape()}
    inner.append(len(inner))
    loop = [state.total]
    loop.append(loop)
    state.pair.right[:] = [inner]
    return (
        outer,
        loop[1] is loop,
        collections.deque([1], 3),
        collections.defaultdict(list, a=[1]),
        types.SimpleNamespace(a=1),
    )


def tensors_from_numpy(state):
    angles = numpy.outer(numpy.arange(2), 1.0 / 10 ** numpy.linspace(0, 1, 4))
    angles[:, ::2] = numpy.sin(angles[:, ::2])
    copied = torch.tensor(angles, dtype=torch.float32)
    return (
        state.tensor + torch.from_numpy(angles).float() + copied.mul_(2),
        state.tensor[numpy.arange(2)],
        math.fsum(n for n in state.numbers),
    )
