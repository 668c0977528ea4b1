"""A deep model's guards are in functions that its layers share, and each still fails by itself, with its own reason."""

import types

import pytest
import torch
from torch import nn

import sferic
from sferic.frontends.guards import outlining
from tests.support.eager import assert_same, served, without_kernels
from tests.support.saving import assert_only_hits, saved

DEPTH = 30
X = torch.linspace(-1, 1, 4)
AWKWARD_KEYS = ("v_3", "it's", '"c_1": return 0', "\\", "a\nb'\"", "same", -1, 7, (1, 2))


@pytest.fixture(autouse=True)
def _outline_all(monkeypatch):
    monkeypatch.setattr(outlining, "MOST_INLINE", 0)


class Layer(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.linear = nn.Linear(4, 4).requires_grad_(False)
        self.settings = types.SimpleNamespace(v_1=0.5, args=number)
        self.table = dict.fromkeys(AWKWARD_KEYS, 1)

    def forward(self, x):
        total = sum([self.table[key] for key in AWKWARD_KEYS])
        return x + self.linear(x).tanh() * self.settings.v_1 + (total + self.settings.args) / 100


def network(depth=DEPTH):
    torch.manual_seed(0)
    return nn.Sequential(*map(Layer, range(depth)))


def traced(model):
    fast = without_kernels(lambda x: model(x), strict=True)
    fast(X)
    assert_same(served(fast, -X), model(-X))
    return fast


def entry_of(fast):
    (entry,) = fast.__sferic__.dispatchers[0]().table.entries
    return entry


def outlined(fast):
    return {each for each in entry_of(fast).__globals__.values() if getattr(each, "__name__", None) == "guards"}


def test_the_code_of_guards_does_not_grow_with_depth():
    shallow, deep = outlined(traced(network())), outlined(traced(network(3 * DEPTH)))
    assert 0 < len(deep) <= len(shallow) + 1 and deep & shallow


CHANGES = {
    "a value": (lambda layer: setattr(layer.settings, "v_1", 2.0), "settings.v_1"),
    "an index": (lambda layer: layer.table.update({7: 5}), "table[7]"),
    "a key with quotes": (lambda layer: layer.table.update({AWKWARD_KEYS[2]: 5}), "c_1"),
    "a hook": (lambda layer: layer.linear.register_forward_hook(lambda *args: -args[-1]), "linear._forward_hooks"),
    "a class": (lambda layer: setattr(layer, "linear", nn.Identity()), "linear"),
}


@pytest.mark.parametrize(("change", "words"), CHANGES.values(), ids=CHANGES)
def test_a_change_in_one_layer_is_seen_and_named(change, words):
    model = network()
    fast = traced(model)
    change(model[23])
    assert_same(fast(X), model(X))
    assert_same(served(fast, -X), model(-X))
    (reason,) = [line for line in str(sferic.explain(fast)).splitlines() if line.startswith("  call 3")]
    assert ".23." in reason and words in reason


def test_a_path_that_leads_nowhere_fails_the_guard_that_needs_it():
    model = network()
    entry = entry_of(traced(model))
    for number in 1, 23, 24, DEPTH - 1:
        table = model[number].table
        model[number].table = {key: 1 for key in table if key != 7}
        assert f".{number}.table[7] == 1" in str(entry((X,), {}))
        model[number].table = table


def test_short_stretches_give_each_guard_the_failure_that_it_has_inline(monkeypatch):
    model = network(3)
    inline = entry_of(traced(model))
    monkeypatch.setattr(outlining, "SHORTEST", 2)
    monkeypatch.setattr(outlining, "LONGEST", 5)
    fast = traced(model)
    entry = entry_of(fast)
    assert outlined(fast)
    for layer in model:
        for key in AWKWARD_KEYS:
            layer.table[key] = 2
            got, want = entry((X,), {}), inline((X,), {})
            assert (str(got), got.progress) == (str(want), want.progress) and "table" in str(got)
            layer.table[key] = 1


def test_they_are_saved_and_loaded(tmp_path):
    path, model = saved(tmp_path / "deep.sferic", network(), (X,)), network()
    fast = sferic.load(path, model)
    assert_same(fast(-X), model(-X))
    assert_only_hits(fast)
    model[23].settings.v_1 = 2.0
    assert_same(fast(X), model(X))
