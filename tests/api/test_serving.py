"""A second process with no compiler, forked workers, `seal` and `release_memory`."""

import zlib

import pytest
import torch

import sferic
from sferic.executors.cpu.native.memory import pool
from tests.support.eager import assert_same, served, without_kernels
from tests.support.saving import one_warning, python, saved

X = torch.ones(3)
MODEL = """
    from torch import nn
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(8, 16), nn.Linear(16, 4)
        def forward(self, x):
            return self.second(self.first(x).tanh()) * torch.tensor([1.0, 2, 3, 4])
    def step(run, rows):
        out = run(torch.linspace(-1, 1, rows * 8).view(rows, 8))
        return out, torch.autograd.grad(out.sum(), list(model.parameters()))
    def check(fast, rows):
        torch.testing.assert_close(step(fast, rows), step(model, rows), atol=1e-3, rtol=1e-3)
    torch.manual_seed(int(sys.argv[2]))
    model = Model()
"""
WARM_UP = """
    fast = sferic.compile(model, strict=True)
    for rows in 20, 21, 22:
        check(fast, rows)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has the saved file and the cache of a process that has ended."""
    folder = tmp_path_factory.mktemp("serving")
    code = MODEL + WARM_UP + "    assert sferic.save(fast, sys.argv[1]) == []"
    python(code, folder / "model.sferic", 0, SFERIC_CACHE_DIR=folder / "cache", PYTHONHASHSEED=1)
    return folder


def test_forked_workers_train_from_the_file_with_no_compiler_and_all_their_threads(folder):
    code = """
    import os, signal
    from sferic import pipeline
    from sferic.runtime import threads
    pipeline.build = None
    torch.set_num_threads(2)
    torch.ones(1 << 20).add(1)
    fast = sferic.load(sys.argv[1], model)
    if not (child := os.fork()):
        signal.alarm(100)
    check(fast, 300)
    assert sferic.stats(fast).hits == sferic.stats(fast).calls == 1 and sferic.explain(fast).kernels
    assert threads.count() == 2
    if not child:
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    """
    python(MODEL + code, folder / "model.sferic", 1, SFERIC_CACHE_DIR=folder / "empty", PATH="", PYTHONHASHSEED=2)


def test_a_warm_cache_needs_neither_the_passes_nor_a_compiler(folder):
    code = (
        "    from sferic import pipeline; pipeline.build = None" + WARM_UP + "    assert sferic.explain(fast).kernels"
    )
    python(MODEL + code, "", 1, SFERIC_CACHE_DIR=folder / "cache", PATH="", PYTHONHASHSEED=2)


def counts(fast):
    stats = sferic.stats(fast)
    return stats.hits, stats.traces, stats.fallbacks


def test_a_sealed_function_runs_other_calls_eagerly_and_counts_them():
    fast = without_kernels(lambda x: x * 2)
    fast(X)
    assert sferic.seal(fast) is fast
    with one_warning("it is sealed, and no variant fits the call: the guard `x.shape == (3)` failed"):
        for size in range(4, 44):
            assert_same(fast(torch.ones(size)), torch.full((size,), 2.0))
    assert_same(served(fast, X), X * 2)
    assert counts(fast) == (1, 1, 40)


def test_a_sealed_module_compiles_no_children_and_strict_raises():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.ReLU())
    fast = sferic.seal(without_kernels(model))
    with one_warning("sealed"):
        assert_same([fast(X), fast(X)], [model(X)] * 2)
    assert counts(fast) == (0, 0, 2)
    with pytest.raises(sferic.SfericError, match="sealed"):
        sferic.seal(without_kernels(model, strict=True))(X)


def test_sealing_covers_segments():
    def function(x):
        return (x.sin() * (zlib.crc32(b"key") % 3)).cos()

    fast = without_kernels(function)
    for _ in range(4):
        fast(X)
    traces = sferic.stats(sferic.seal(fast)).traces
    with one_warning("sealed"):
        assert_same(fast(X.double()), function(X.double()))
    assert_same(served(fast, X), function(X))
    assert counts(fast)[1:] == (traces, 1)


def test_sealing_builds_what_was_only_recorded(monkeypatch):
    def function(x, state):
        state["first"] = False if state["first"] else None
        return x * 2

    fast = without_kernels(function)
    fast(X, {"first": True})
    sferic.seal(fast)
    monkeypatch.setattr(sferic.pipeline, "build", None)
    assert_same(served(fast, X, {"first": True}), X * 2)


def test_a_sealed_function_still_loads_its_saved_variants(tmp_path):
    fast = sferic.seal(sferic.load(saved(tmp_path / "f", torch.neg, (X,)), torch.neg))
    assert_same(served(fast, X), -X)


def test_a_graph_is_saved_and_sealed(tmp_path):
    graph = sferic.ir.parse("graph g(%x: f32[s0]) {\n %y: f32[s0] = aten.neg(%x)\n return %y\n}")
    fast = sferic.load(saved(tmp_path / "g", graph, (X,), executors=None), graph)
    assert_same(served(fast, X), -X)
    with one_warning("sealed"):
        assert_same(sferic.seal(fast)(X[:1]), -X[:1])


def test_released_memory_is_taken_again():
    fast, x = sferic.compile(lambda x: x * 2 + 1), torch.ones(1 << 18)
    kept = [fast(x) for _ in range(3)]
    assert pool.kept_bytes
    sferic.release_memory()
    assert not pool.kept_bytes
    assert_same([served(fast, x * 2), kept[-1]], [x * 5, x * 3])
