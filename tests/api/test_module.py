import copy
import gc
import inspect
import io
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close

import sferic

pytestmark = pytest.mark.filterwarnings("error::sferic.SfericWarning")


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
    assert seen == [fast, model, fast, model]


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


def test_a_pickle_of_the_first_format_still_loads():
    fast = pickle.loads(Path(__file__).with_name("module_format_1.pickle").read_bytes())
    assert_serves(fast, lambda x: x.sum(-1, keepdim=True).relu())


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


def test_dropping_it_frees_the_weights_without_the_collector():
    fast = sferic.compile(Scaled(3, 4))
    for _ in range(3):
        fast(torch.randn(2, 3)).sum().backward()
    weight = weakref.ref(fast.weight)
    gc.disable()
    try:
        del fast
        assert weight() is None
    finally:
        gc.enable()
