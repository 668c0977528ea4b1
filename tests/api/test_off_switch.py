"""`SFERIC_DISABLE=1` and `torch.compiler.set_stance("force_eager")` make every call eager, with no warning."""

import pytest
import torch
from torch import nn

import sferic
from tests.support.eager import assert_same, served, without_kernels

X = torch.arange(3.0)


def targets():
    """Each with its eager form."""
    net, traced = nn.Linear(3, 3), without_kernels(lambda x: x.sin())
    traced(X)
    graph = sferic.graphs(traced)["captured"]
    return [(torch.sin, torch.sin), (net, net), (torch.fx.symbolic_trace(net), net), (graph, torch.sin)]


def test_the_variable(monkeypatch):
    pairs = targets()
    monkeypatch.setenv("SFERIC_DISABLE", "1")
    for target, eager in pairs:
        fast = without_kernels(target, strict=True, transforms=[lambda graph: 1 / 0])
        assert_same([fast(X), fast(X)], [eager(X)] * 2)
        assert sferic.stats(fast).calls == 0 and not sferic.graphs(fast)


@pytest.mark.parametrize("frontend", ["bytecode", "fx"])
def test_the_stance(frontend):
    for target, eager in targets()[frontend == "fx" :]:
        fast = without_kernels(target, strict=True, frontend=frontend)
        fast(X)
        with torch.compiler.set_stance("force_eager"):
            assert_same(fast(X + 1), eager(X + 1))
        assert sferic.stats(fast).calls == 1
        assert_same(served(fast, X + 2), eager(X + 2))
