"""How kernels are cut into stages and tiles, and that the suite's cases reach each way."""

import attrs
import pytest
import torch
import torch.nn.functional as F

import sferic
import sferic.testing
from benchmarks.workloads import capped_cross_entropy
from sferic.executors.gpu import launcher, tiling, tuning
from sferic.executors.gpu.stages import OnlineExpSum
from sferic.executors.triton import TritonExecutor
from sferic.testing import Draw
from tests.support.gpu.cases import ALL_CASES
from tests.support.gpu.planning import blank, planner, sources_of
from tests.support.gpu.targets import on_host

pytest.importorskip("triton")


def stages_of(name):
    """The stages and tiles that a case's last call launches."""
    executor, case = planner(TritonExecutor), ALL_CASES[name]
    compiled = sferic.compile(case.function, executors=[executor], strict=True, dynamic=case.dynamic)
    for turn in range(3):
        executor.launched.clear()
        result = compiled(*case.inputs(Draw(turn, torch.device("cpu"))))
        if isinstance(result, torch.Tensor) and result.requires_grad:
            result.backward(torch.empty_like(result))
    launches = [pair for pair, source in executor._sources.items() if source in executor.launched]
    return [part for stage, tile in launches for part in getattr(stage, "parts", [(stage, tile)])]


SHAPES = {
    "square_tiles": lambda stage, tile: stage.is_split and not stage.reduces,
    "row_over_many_warps": lambda stage, tile: stage.reduces and not tile.looped and tile.warps > 1,
    "looped_softmax": lambda stage, tile: any(isinstance(step, OnlineExpSum) for step in stage.steps),
    "looped_norm_in_place": lambda stage, tile: tile.looped and tile.overwrites,
    "looped_columns": lambda stage, tile: tile.looped and stage.inner in stage.rows and not stage.is_split,
    "split_rows": lambda stage, tile: stage.is_split and stage.inner in stage.columns,
    "split_total": lambda stage, tile: stage.is_split and not stage.rows,
    "split_columns": lambda stage, tile: stage.is_split and stage.inner in stage.rows,
    "split_channels": lambda stage, tile: stage.is_split and len(stage.columns) == 2,
    "crosswise": lambda stage, tile: bool(stage.crosswise),
    "vectors_off_alignment": lambda stage, tile: tile.unaligned == {0},
    "odd_length": lambda stage, tile: tile.lead is not None and not stage.columns,
    "odd_short_rows": lambda stage, tile: tile.lead is not None and tile.rows > 1,
    "odd_rows_in_place": lambda stage, tile: tile.lead is not None and tile.looped and tile.overwrites,
    "odd_split_rows": lambda stage, tile: tile.lead is not None and stage.is_split,
    "symbolic_odd_rows": lambda stage, tile: tile.lead is not None and stage.reduces,
    "symbolic_row_outgrows_registers": lambda stage, tile: tile.looped,
    "symbolic_columns_get_split": lambda stage, tile: stage.is_split,
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_case_reaches_the_shape_that_it_is_named_for(name):
    assert any(SHAPES[name](*pair) for pair in stages_of(name))


def test_indices_are_64_bits_wide_only_past_two_billion_elements():
    def is_long(rows):
        (source,) = sources_of(planner(TritonExecutor, "meta"), lambda x: x.softmax(1), blank(rows, 4096))
        return source.tile.long_indices

    assert not is_long(2**18)
    assert is_long(2**19 + 1)


@pytest.mark.parametrize("library", ["triton", "cupy"])
@pytest.mark.parametrize("name", ["vectors_of_a_lookup", "symbolic_backward"])
def test_64_bit_indices_give_the_same_numbers(library, name, monkeypatch):
    describe = tiling.describe
    monkeypatch.setattr(tiling, "describe", lambda *args: attrs.evolve(describe(*args), long_indices=True))
    executor = type(on_host(library))()
    sferic.testing.check(executor, ALL_CASES[name])
    assert all(source.tile.long_indices for source in executor.launched)


def test_a_growing_size_builds_few_kernels():
    executor = planner(TritonExecutor)
    compiled = sferic.compile(lambda past, new: torch.cat((past, new), 1) * 2, executors=[executor], dynamic=True)
    for length in range(2, 70):
        compiled(torch.empty(4, length, 64), torch.empty(4, 1, 64))
    assert sferic.stats(compiled).hits == 67
    assert len(executor.built) == 1


def test_cross_entropy_reads_the_logits_once_each_way():
    """It stores their gradient, and one tensor for backward: they are an input, which eager doesn't save."""
    logits, labels = blank(64, 32000, grad=True), blank(64, dtype=torch.int64)
    executor = planner(TritonExecutor, "meta")
    sources_of(executor, capped_cross_entropy, logits, labels)
    accesses = [access for stage, _ in executor._sources for access in stage.accesses]
    full_size = [
        access for access in accesses if access.index.largest == logits.numel() - 1 and not access.index.indirect_steps
    ]
    assert sorted(type(access).__name__ for access in full_size) == ["Load", "Load", "Store", "Store"]
    assert all(max(stage.depths.values()) <= 1 for stage, tile in executor._sources if tile.looped)


def test_cross_entropy_saves_no_probabilities():
    compiled = sferic.compile(F.cross_entropy, executors=[on_host("triton")], strict=True)
    for _ in range(2):
        logits, saved = torch.randn(6, 50, requires_grad=True), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, saved=saved: saved.append(x) or x, lambda x: x):
            compiled(logits, torch.randint(50, (6,)))
    assert sferic.stats(compiled).hits == 1
    assert [torch.equal(x, logits) for x in saved if x.numel() > 6] == [True]


@pytest.mark.parametrize("library", ["triton", "cupy"])
def test_tuning_keeps_the_quickest_tile_and_spares_what_the_kernel_overwrites(library, monkeypatch, tmp_path):
    monkeypatch.setenv("SFERIC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(launcher, "alternatives", lambda *args: tuning.alternatives(*args)[:2])
    timed = []

    def later_is_quicker(run, device):
        timed.append(run())
        return -len(timed)

    monkeypatch.setattr(tuning, "milliseconds", later_is_quicker)
    case = sferic.testing.Case(lambda x: x.div_(x.abs().sum(1, keepdim=True)), lambda draw: [draw.normal(8, 512)])
    first, second = (type(on_host(library))(tune=True) for _ in range(2))
    sferic.testing.check(first, case)
    default, other, *chosen = first.launched
    assert default != other
    assert chosen == [other, other]
    sferic.testing.check(second, case)
    assert len(timed) == 2, "the second executor should have found the answer on disk"
    assert set(second.launched) == {other}
