"""The cache of programs: a graph that has been built before skips the passes, and nothing else is taken for it."""

import gc

import pytest
import torch

import sferic
from sferic import pipeline
from sferic.ir import aten, definitions
from sferic.ir.graph import Node
from sferic.runtime import cache
from sferic.stored import programs
from tests.support.eager import assert_call_matches, assert_same, served, without_kernels


@pytest.fixture
def runs(monkeypatch, tmp_path):
    """An item for each run of the passes."""
    monkeypatch.delenv("SFERIC_VERIFY")
    monkeypatch.setenv("SFERIC_CACHE_DIR", str(tmp_path))
    for table in vars(definitions).values():  # other tests leave rules of their own
        if isinstance(table, definitions.RuleTable):
            monkeypatch.setattr(table, "rules", {op: r for op, r in table.rules.items() if definitions.is_built_in(r)})
    found, run_passes = [], pipeline._run_passes
    monkeypatch.setattr(pipeline, "_run_passes", lambda *args: found.append(None) or run_passes(*args))
    return found


def second_call(function, *args, **options):
    fast = sferic.compile(function, **{"executors": ["torch"], **options})
    fast(*args)
    return served(fast, *args)


def layer(x, weight):
    return (x @ weight).tanh() * torch.tensor([1.0, 2, 3])


def test_a_cached_program_trains_and_can_be_explained_and_profiled(runs):
    args = torch.randn(5, 4), torch.randn(4, 3, requires_grad=True)
    built, restored = sferic.compile(layer), sferic.compile(layer)
    for fast in built, restored:
        for _ in range(2):
            assert_call_matches(layer, fast, *args, tolerance=1e-4)
    assert len(runs) == 1 and sferic.stats(restored).hits == 1
    assert sferic.graphs(restored) == sferic.graphs(built)
    assert sferic.explain(restored).kernels == sferic.explain(built).kernels != {}
    assert "cpu::" in sferic.explain(restored, profile=lambda: restored(*args))


def test_a_cached_program_draws_from_torchs_generator_and_is_not_linked_again(runs, monkeypatch):
    def drop(x):
        return torch.nn.functional.dropout(x) * 2

    second_call(drop, torch.ones(50))
    monkeypatch.setattr(pipeline, "build", None)
    fast = sferic.compile(drop, executors=["torch"])
    for _ in range(3):
        assert_call_matches(drop, fast, torch.ones(50))
    assert sferic.stats(fast).hits == 2


def test_each_constant_type_and_option_has_a_program_of_its_own(runs):
    x = torch.ones(2, dtype=torch.int32)
    for number in 1, 1.0, True, 0.0, -0.0:
        got, want = second_call(lambda x, number=number: x * number, x), x * number
        assert_same([got, got.signbit()], [want, want.signbit()])
    for data in [1.0, 2.0], [1.0, 3.0]:
        assert_same(second_call(lambda x, data=tuple(data): x * torch.tensor(data), x), torch.tensor(data))
    for options in {}, {"cuda_graphs": True}, {}:
        second_call(torch.neg, x, **options)
    assert len(runs) == 9


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [(programs, "OUR_SOURCE", "edited"), (torch, "__version__", "9.9"), (programs, "cpu_description", lambda: "other")],
)
def test_another_environment_runs_the_passes_again(runs, monkeypatch, owner, name, value):
    second_call(torch.neg, torch.ones(2))
    monkeypatch.setattr(owner, name, value)
    second_call(torch.neg, torch.ones(2))
    assert len(runs) == 2


def test_a_users_rule_or_executor_is_never_bypassed(runs):
    x = torch.ones(2, requires_grad=True)
    second_call(torch.sin, x)
    for factor in 2, 3:
        mine = sferic.Executor("mine")
        mine.claims(aten.sin)(lambda x, factor=factor: x * factor)
        assert_same(second_call(torch.sin, x.detach(), executors=[mine]), x.detach() * factor)
    sferic.ir.gradient(aten.sin.default)(lambda grad, out, x: grad * 7)
    assert_same(torch.autograd.grad(second_call(torch.sin, x).sum(), x)[0], torch.full((2,), 7.0))


def live_nodes():
    gc.collect()
    return sum(type(thing) is Node for thing in gc.get_objects())


def deep(x, weight):
    for _ in range(programs.LARGE_NODES // 2):
        x = (x * weight).sin()
    return x


def test_a_large_program_keeps_its_graphs_packed_until_they_are_asked_for(runs, tmp_path):
    args = torch.rand(3), torch.rand(3, requires_grad=True)
    before, fast = live_nodes(), without_kernels(deep)
    for _ in range(2):
        assert_call_matches(deep, fast, *args, tolerance=1e-4)
    assert sferic.stats(fast).hits == 1 and live_nodes() < before + programs.LARGE_NODES // 4

    def second_derivative(run, x, weight):
        (first,) = torch.autograd.grad(run(x, weight).sum(), weight, create_graph=True)
        return torch.autograd.grad(first.sum(), weight)

    assert_call_matches(deep, fast, *args, use=second_derivative, tolerance=1e-4)
    assert len(sferic.graphs(fast)["captured"].nodes) == programs.LARGE_NODES
    assert "ms  functionalize" in sferic.explain(fast) and len(runs) == 1
    assert sferic.save(fast, tmp_path / "deep.sferic") == []
    loaded = sferic.load(tmp_path / "deep.sferic", deep)
    assert_call_matches(deep, loaded, *args, tolerance=1e-4)
    assert sferic.stats(loaded).hits == 1


def test_a_damaged_entry_is_built_again(runs):
    second_call(torch.neg, torch.ones(2))
    (entry,) = cache.entries()
    entry.path.write_bytes(entry.path.read_bytes()[:-50])
    assert_same(second_call(torch.neg, torch.ones(2)), -torch.ones(2))
    assert len(runs) == 2


def test_a_large_graph_that_waits_to_be_built_is_packed_too(runs, tmp_path):
    def fill(cache, x, weight):
        cache["result"] = cache.get("result", 0) + deep(x, weight)  # so the call fails its own guards afterwards
        return cache["result"]

    before, fast = live_nodes(), without_kernels(fill)
    fast({}, torch.rand(3), torch.rand(3))
    assert not runs and live_nodes() < before + programs.LARGE_NODES // 4
    args = torch.rand(3), torch.rand(3)
    assert_same(served(fast, {}, *args), fill({}, *args))
    assert sferic.save(fast, tmp_path / "fill.sferic") == []


def test_a_recording_is_freed_without_the_collector(runs):
    def step(x, weight):
        any(size > 0 for size in (1, 2))  # it leaves a generator to be closed
        return torch.autograd.grad(deep(x, weight).sum(), weight)

    before = live_nodes()
    gc.disable()
    try:
        fast = without_kernels(step)
        fast(torch.rand(3), torch.rand(3, requires_grad=True))
        left = sum(type(thing) is Node for thing in gc.get_objects())
    finally:
        gc.enable()
    assert sferic.graphs(fast) and left < before + programs.LARGE_NODES // 4
