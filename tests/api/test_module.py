import abc
import copy
import functools
import inspect
import io
import pickle
import types
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close

import sferic


class Scaled(nn.Linear):
    def forward(self, x, *, scale=2.0):
        return super().forward(x).tanh() * scale


@torch.no_grad()
def assert_serves(fast, eager, width=3):
    hits = sferic.stats(fast).hits
    for _ in range(2):
        x = torch.randn(2, width)
        assert_close(fast(x), eager(x))
    assert sferic.stats(fast).hits > hits


def test_it_is_still_that_module_and_the_original_stays_eager():
    model = Scaled(3, 4)
    fast = sferic.compile(model)
    assert isinstance(fast, Scaled) and type(model) is Scaled and repr(fast) == repr(model)
    assert str(type(fast)) == str(Scaled)
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert list(fast.state_dict()) == ["weight", "bias"]
    fast.eval().to(torch.float64).float()
    fast.bias = None
    assert not model.training and model.bias is None
    assert_serves(fast, model)
    assert sferic.stats(fast).calls == 2


def test_hooks_on_the_module_run_once_a_call():
    model, seen = Scaled(3, 4), []
    fast = sferic.compile(model)
    fast.register_forward_hook(lambda module, args, out: seen.append(module) or out + 1)
    assert_serves(fast, model)
    assert [*map(id, seen)] == [id(fast), id(model)] * 2


def through_torch_save(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save])
def test_a_copy_is_compiled_independent_and_keeps_its_options(duplicate):
    fast = sferic.compile(Scaled(3, 4), executors=["torch"])
    fast.friends = [fast]
    twin = duplicate(fast)
    assert twin.friends[0] is twin
    nn.init.normal_(twin.weight)
    assert not torch.equal(twin.weight, fast.weight)
    assert_serves(twin, lambda x: Scaled.forward(twin, x))
    assert {node.executor for node in sferic.graphs(twin)["finish"].nodes} == {"torch"}
    assert sferic.stats(fast).calls == 0


@pytest.mark.parametrize("before", [True, False])
def test_an_instance_level_forward_is_compiled(before):
    model = Scaled(3, 4)
    fast = None if before else sferic.compile(model)
    plain = model.forward
    model.forward = lambda x: plain(x) - 5
    fast = fast or sferic.compile(model)
    assert_serves(fast, lambda x: plain(x) - 5)
    del fast.forward
    assert_serves(fast, plain)


def test_wrapping_and_restoring_the_compiled_forward():
    model = Scaled(3, 4)
    fast, eager = sferic.compile(model), model.forward
    saved = fast.forward
    fast.forward = lambda x: saved(x) * 3
    assert_serves(fast, lambda x: eager(x) * 3)
    fast.forward = saved
    assert "forward" not in vars(model)
    assert_serves(fast, model)


@pytest.mark.parametrize("on_compiled", [True, False])
def test_weight_norm_applied_afterwards_serves_both(on_compiled):
    model = Scaled(3, 4)
    fast, want = sferic.compile(model), parametrizations.weight_norm(copy.deepcopy(model))
    assert_serves(fast, model)
    target = parametrizations.weight_norm(fast if on_compiled else model)
    for module in (target, want):
        nn.init.constant_(module.parametrizations.weight.original0, 3.0)
    assert_serves(fast, want)
    assert_serves(fast, model)
    parametrize.remove_parametrizations(target, "weight")
    assert type(model) is Scaled
    assert_serves(fast, want)


def test_a_lazy_module_stays_compiled():
    model = nn.LazyLinear(4)
    fast = sferic.compile(model)
    fast(torch.randn(2, 3))
    assert type(model) is nn.Linear
    assert_serves(fast, model)


def test_compiling_twice_takes_the_new_options():
    once = sferic.compile(Scaled(3, 4))
    twice = sferic.compile(once, executors=["torch"])
    assert_serves(twice, lambda x: Scaled.forward(once, x))
    assert sferic.stats(once).calls == 0


@pytest.mark.usefixtures("no_collector")
def test_dropping_it_frees_the_weights_without_the_collector():
    fast = sferic.compile(Scaled(3, 4))
    for _ in range(3):
        fast(torch.randn(2, 3)).sum().backward()
    weight = weakref.ref(fast.weight)
    del fast
    assert weight() is None


def test_no_hook_for_new_classes_runs():
    made = []

    class Counting(abc.ABCMeta):
        def __init__(cls, name, *args, **keywords):
            made.append(name)

    class Block(nn.Module, metaclass=Counting):
        def __init_subclass__(cls, *, gain):
            cls.gain = gain

        def forward(self, x):
            return x * self.gain

    class Loud(Block, gain=3.0):
        pass

    fast = sferic.compile(Loud())
    assert_serves(fast, lambda x: x * 3)
    assert made == ["Block", "Loud"] and isinstance(fast, Block) and not isinstance(fast, Scaled)


def test_its_class_passes_for_the_real_one():
    class Gain(nn.Module):
        made = 0

        def forward(self, x):
            return x * (2 if type(self) is Gain else 0)

        def sibling(self):
            type(self).made += gains[type(self)]
            return type(self)()

        def extra_repr(self):
            return super().extra_repr() + "gain"

    model, gains = Gain(), {Gain: 5}
    fast = sferic.compile(model)
    assert_serves(fast, lambda x: x * 2)
    assert type(fast.sibling()) is Gain and Gain.made == 5 and fast.__class__ is Gain
    assert type("Mixed", (type(fast),), {}).__bases__[0] is Gain
    assert {model: 1}[fast] == 1 and fast != Gain()
    outer = sferic.compile(lambda x: fast(x) * len(fast.extra_repr()) * len([*fast.modules()]), strict=True)
    assert_serves(outer, lambda x: x * 8)


def test_the_finalizer_runs_once_when_both_are_gone():
    class Tapped(Scaled):
        def __del__(self):
            log.append(type(self))

    log = []
    fast = sferic.compile(Tapped(3, 4))
    copy_of_it = sferic.compile(fast)
    del fast
    assert not log
    del copy_of_it
    assert len(log) == 1 and log[0] is Tapped


class Slotted(nn.Linear):
    __slots__ = ("gain",)

    def forward(self, x):
        return super().forward(x) * self.gain


class Table(nn.Module, dict):
    __hash__ = object.__hash__

    def forward(self, x):
        return x * self["gain"]


def test_slots_and_the_items_of_a_builtin_base_are_shared():
    model, table = Slotted(3, 4), Table()
    fast, fast_table = sferic.compile(model), sferic.compile(table)
    assert not hasattr(fast, "gain")
    for gain in (2, 3):
        fast.gain = fast_table["gain"] = gain
        assert model.gain == fast.gain == table["gain"] == gain
        assert_serves(fast, model)
        assert_serves(fast_table, table)
    assert_serves(parametrizations.weight_norm(fast), model)


def test_parametrized_before_or_after_it_can_be_copied_and_undone():
    for fast in (
        sferic.compile(parametrizations.weight_norm(Scaled(3, 4))),
        parametrizations.weight_norm(sferic.compile(Scaled(3, 4))),
    ):
        twin = copy.deepcopy(fast)
        assert_serves(twin, fast)
        parametrize.remove_parametrizations(fast, "weight")
        assert fast.__class__ is Scaled
        assert_serves(fast, lambda x, fast=fast: Scaled.forward(fast, x))


def test_a_new_class_with_its_own_forward_is_compiled():
    class Negated(Scaled):
        def forward(self, x):
            return -super().forward(x)

    model = Scaled(3, 4)
    fast = sferic.compile(model)
    model.__class__ = Negated
    assert_serves(fast, model)
    assert isinstance(fast, Negated)


def test_forward_is_wrapped_twice_through_its_function_and_unwrapped():
    def shifted(function):
        return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs) + 1)

    model = Scaled(3, 4)
    fast, eager = sferic.compile(model), model.forward
    for _ in range(2):
        fast.forward = types.MethodType(shifted(fast.forward.__func__), fast)
    assert inspect.signature(fast.forward) == inspect.signature(eager)
    assert_serves(fast, lambda x: eager(x) + 2)
    assert sferic.stats(fast).calls == 2
    fast.forward = types.MethodType(inspect.unwrap(fast.forward), fast)
    assert_serves(fast, eager)


def test_a_graph_module_can_be_edited():
    module = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(3, 3), nn.Tanh()))
    fast = sferic.compile(module)
    assert_serves(fast, module)
    *_, last, output = fast.graph.nodes
    output.args = last.args
    fast.recompile()
    assert_serves(fast, lambda x: module.get_submodule("0")(x))
    assert_serves(copy.deepcopy(fast), module)


def test_it_loads_under_weights_only():
    model, file = Scaled(3, 4), io.BytesIO()
    torch.save({"model": sferic.compile(model, executors=["torch"])}, file)
    with torch.serialization.safe_globals([Scaled]):
        assert_serves(torch.load(io.BytesIO(file.getvalue()))["model"], model)


def nested(model):
    return functools.reduce(lambda inner, _: nn.Sequential(inner), range(180), model)


def test_modules_nested_as_deep_as_eager_allows():
    model = nested(nn.Linear(3, 3))
    fast = sferic.compile(model, executors=["torch"])
    assert_serves(fast, model)
    assert_serves(fast.double().float().requires_grad_(False), model)


def test_deeply_nested_modules_that_fall_back():
    class Native(nn.Module):
        def forward(self, x):
            return x * eval("2")

    fast = sferic.compile(nested(Native()), executors=["torch"])
    with pytest.warns(sferic.SfericWarning, match="eval"):
        for _ in range(13):
            assert_close(fast(torch.ones(3)), torch.full((3,), 2.0))


# Compiled functions.


def swish(x):
    return x * x.sigmoid()


@sferic.compile
def decorated(x):
    """Twice."""
    return x * 2


class Holder(Scaled):
    def __init__(self):
        super().__init__(3, 3)
        self.function = sferic.compile(swish)
        self.partial = sferic.compile(functools.partial(nn.Linear.forward, self))
        self.method = sferic.compile(self.forward)

    @sferic.compile
    def in_class(self, x):
        return x + self.bias


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_compiled_callables_are_copied_with_their_owner(duplicate):
    model = Holder()
    twin = duplicate(model)
    nn.init.normal_(twin.bias)
    assert_serves(twin.function, swish)
    assert_serves(twin.partial, functools.partial(nn.Linear.forward, twin))
    assert_serves(twin.method, twin.forward)
    assert_serves(twin.in_class, lambda x: x + twin.bias)
    assert_serves(duplicate(model.partial), model.partial)
    assert duplicate(decorated) is decorated and duplicate(Holder.in_class) is Holder.in_class


def test_a_compiled_function_looks_like_its_target():
    assert (decorated.__name__, decorated.__doc__, decorated.__module__) == ("decorated", "Twice.", __name__)
    assert list(inspect.signature(decorated).parameters) == list(inspect.signature(Holder().method).parameters)[:1]

    class Owner:
        unbound = sferic.compile(functools.partial(torch.mul, 2))

    assert_serves(Owner().unbound, lambda x: x * 2)


def test_a_callable_object_shows_its_present_state():
    class Counter:
        def __init__(self):
            self.calls = 0

        def __call__(self, x):
            self.calls += 1
            return x + 1

    fast = sferic.compile(Counter())
    for _ in range(3):
        fast(torch.ones(2))
    twin = copy.deepcopy(fast)
    twin(torch.ones(2))
    assert (fast.calls, twin.calls, sferic.stats(fast).hits) == (3, 4, 1)
