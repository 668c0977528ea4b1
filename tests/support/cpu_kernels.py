"""Compile a function of tensors for the cpu executor, and see which C kernels serve it."""

import pytest
import torch
from torch.testing import assert_close

import sferic
from sferic.executors.cpu.library.sources import has_wide_vectors
from tests.support.eager import served
from tests.support.recording import record

needs_library = pytest.mark.skipif(not has_wide_vectors(), reason="on this processor torch keeps most library ops")
library_marks = [needs_library, pytest.mark.usefixtures("poisoned_arenas")]


def compiled(function, *examples, dynamic=None):
    """The function, recorded on the examples. It must close over no tensor."""
    return sferic.compile(record(function, *examples, dynamic=dynamic).graph, executors=["cpu"], strict=True)


def final_graph(fast):
    return sferic.graphs(fast)["finish"]


def library_ops(fast):
    """The ops of each library kernel of the last call, without their namespace and overload."""
    regions = [node.op for node in final_graph(fast).walk() if node.op.name == "region.library"]
    return [[node.op.name.split(".")[1] for node in region.graph.nodes] for region in regions]


def c_source(fast):
    return "\n".join(kernel.source or "" for kernel in fast.__sferic__.last.kernels.values())


def renewed(x):
    """New values in the same layout."""
    if not x.is_floating_point():
        return x
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return torch.randn(max(span, 0), dtype=x.dtype).as_strided(x.shape, x.stride()).requires_grad_(x.requires_grad)


def assert_near(got, want, tolerance=1e-5):
    """Sums differ in order, so the error is measured against the largest finite value."""
    scale = max(want.nan_to_num(0, 0, 0).abs().max().item(), 1e-3) if want.numel() else 1
    assert_close(got, want, rtol=0, atol=tolerance * scale, equal_nan=True)


def assert_matches(fast, function, *args, tolerance=1e-5):
    hits = sferic.stats(fast).hits
    got, want = fast(*args), function(*args)
    assert sferic.stats(fast).hits == hits + 1
    for mine, theirs in zip(*((x,) if isinstance(x, torch.Tensor) else x for x in (got, want)), strict=True):
        assert_near(mine, theirs, tolerance)
        assert mine.stride() == theirs.stride() or 1 in mine.shape or not mine.numel()
    return got


def checked(function, *examples, tolerance=1e-5):
    """Compile on the examples, then compare with eager on new values."""
    fast = compiled(function, *examples)
    assert_matches(fast, function, *map(renewed, examples), tolerance=tolerance)
    return fast


def trained(function, *examples, tolerance=2e-5):
    """Compile with gradients, then compare the result and the gradients with eager's, on new values."""
    fast = sferic.compile(function, executors=["cpu"], strict=True)
    fast(*examples)
    args = list(map(renewed, examples))
    got, want = served(fast, *args), function(*args)
    leaves, grad = [x for x in args if x.requires_grad], torch.randn_like(want)
    pairs = zip(*((out, *torch.autograd.grad(out, leaves, grad)) for out in (got, want)), strict=True)
    for mine, theirs in pairs:
        assert_near(mine, theirs, tolerance)
    assert got.stride() == want.stride() or 1 in got.shape
    return fast


def assert_packed_once(function, x, weight, tolerance=1e-5):
    """With `freeze=True`, `function(x, weight)` misses a write through `.data`, and sees any other."""
    weight = torch.nn.Parameter(weight)
    fast = sferic.compile(lambda x: function(x, weight), executors=["cpu"], strict=True, freeze=True)
    with torch.no_grad():
        fast(x)
        x = renewed(x)
        before = function(x, weight)
        assert_near(served(fast, x), before, tolerance)
        weight.data.mul_(2)
        assert_near(served(fast, x), before, tolerance)
        weight.neg_()
        assert_near(served(fast, x), function(x, weight), tolerance)
