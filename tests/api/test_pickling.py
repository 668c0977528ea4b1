"""Stored pickles load, and new ones name only what stays importable."""

import io
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import sferic
from sferic.ir import aten
from sferic.transforms import after, eliminate_dead_code, simplify

GRAPH = """
graph squash(%x: f32[s0, 3]) {
  %y: f32[s0, 3] = aten.tanh(%x)
  return %y
}
"""


def stored(name):
    return Path(__file__).with_name(f"module_format_{name}.pickle").read_bytes()


def load_and_list_our_names(data):
    names = set()

    class Listing(pickle.Unpickler):
        def find_class(self, module, name):
            if module.partition(".")[0] == "sferic":
                names.add(f"{module}.{name}")
            return super().find_class(module, name)

    return Listing(io.BytesIO(data)).load(), names


@torch.no_grad()
def assert_serves(fast, eager):
    for _ in range(2):
        x = torch.randn(2, 3)
        assert_close(fast(x), eager(x))
    assert sferic.stats(fast).hits


@pytest.mark.parametrize("version", [1, 2])
def test_a_pickle_of_each_format_loads(version):
    assert_serves(pickle.loads(stored(version)), lambda x: x.sum(-1, keepdim=True).relu())


def test_a_stored_pickle_keeps_its_own_executor_and_its_passes():
    fast = pickle.loads(stored("1_options"))
    assert_serves(fast, torch.tanh)
    assert "stored: 1 calls" in sferic.explain(fast)
    assert {"eliminate_dead_code", "simplify_2"} <= sferic.graphs(fast).keys()


@pytest.mark.parametrize("make", [nn.Tanh, lambda: torch.tanh, lambda: sferic.ir.parse(GRAPH)])
def test_a_pickle_names_one_function_of_ours(make):
    fast, names = load_and_list_our_names(pickle.dumps(sferic.compile(make(), executors=["cpu"])))
    assert names == {"sferic.pickling.load"}
    assert_serves(fast, torch.tanh)


def test_the_names_that_options_add_to_a_pickle_stay_where_they_are():
    executor = sferic.Executor("mine")
    executor.claims(aten.tanh)(torch.tanh)
    fast = sferic.compile(nn.Tanh(), executors=[executor], transforms=[after("pin", eliminate_dead_code), simplify])
    assert load_and_list_our_names(pickle.dumps(fast))[1] == {
        "sferic.pickling.load",
        "sferic.registry.executor.Executor",
        "sferic.registry.executor.Claim",
        "sferic.transforms.placement.Placed",
        "sferic.transforms.simplification.simplify",
        "sferic.ir.rewriting.eliminate_dead_code",
    }
