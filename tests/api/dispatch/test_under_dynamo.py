"""Compiled functions and modules that a library wraps in `torch.compile`."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import sferic
from tests.support.eager import without_kernels


class Net(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


def decorated():
    class Decorated(nn.Linear):
        @without_kernels
        def forward(self, x):
            return super().forward(x).tanh()

    return Decorated(3, 3)


def swish(x):
    return x * x.sigmoid()


@pytest.fixture
def graphs():
    """A backend, with the targets of each graph that Dynamo has given it."""

    def backend(module, examples):
        backend.seen.append([node.target for node in module.graph.nodes if node.op.startswith("call")])
        return module

    backend.seen = []
    torch.compiler.reset()
    return backend


def assert_matches(outer, eager):
    for _ in range(3):
        x = torch.randn(2, 3)
        assert_close(outer(x), eager(x))


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("form", ["function", "module", "__call__", "forward", "rebound"])
def test_wrapped_directly_it_is_served(form, fullgraph, graphs):
    eager = swish if form == "function" else Net(3, 3)
    if form == "rebound":
        eager.forward = swish
    fast = without_kernels(eager)
    target = getattr(fast, form) if form in ("__call__", "forward") else fast
    assert_matches(torch.compile(target, backend=graphs, fullgraph=fullgraph), eager)
    assert sferic.stats(fast).hits == 2 and not any(graphs.seen)


@pytest.mark.parametrize("make", [lambda: swish, lambda: Net(3, 3), lambda: nn.Sequential(nn.Linear(3, 3))])
def test_a_caller_breaks_its_graph_around_it(make, graphs):
    eager = make()
    fast = without_kernels(eager)
    assert_matches(torch.compile(lambda x: fast(x.sin()).cos(), backend=graphs), lambda x: eager(x.sin()).cos())
    assert sferic.stats(fast).hits == 2 and graphs.seen == [["sin"], ["cos"]]


@pytest.mark.parametrize("make", [lambda: without_kernels(swish), lambda: without_kernels(Net(3, 3)), decorated])
def test_a_caller_that_allows_no_break_takes_it_in_with_a_warning(make, graphs):
    fast = make()
    outer = torch.compile(lambda x: fast(x.sin()), backend=graphs, fullgraph=True)
    with pytest.warns(sferic.SfericWarning, match="fullgraph=True"):
        assert_matches(outer, lambda x: fast(x.sin()))
    assert len(graphs.seen) == 1
