"""Stored text keeps working. `format_1/` holds every stage of `training` and `writing`, as Sferic printed them in that
format, and `format_2/` holds samples of the current one. Add files and lines there; never change one.
"""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import sferic
from sferic.ir import Op, evaluate, parse, verify
from sferic.ir.regions import CudaGraphRegion, NamedRegion, PatternRegion
from sferic.ir.text.migration import migrate_op
from sferic.ir.verifier import require_known

HERE = Path(__file__).parent
STAGES = sorted(path.stem for path in (HERE / "format_1").iterdir())


def stored(name):
    return parse((HERE / "format_1" / f"{name}.sferic").read_text())


def training(x, w):
    return (torch.cumprod((x @ w).tanh(), 0) ** 3).t()


def writing(x, w):
    x[1:].mul_(2)
    y = torch.nn.functional.silu(x) * x
    y[:, 0].cumsum_(0)
    y[:2].renorm_(2, 0, 1.0)
    return (y @ w).relu() + 1, x[0]


@pytest.mark.parametrize("name", STAGES)
def test_every_stage_of_format_1_parses_and_prints_back(name):
    graph = verify(stored(name))
    assert parse(str(graph)) == graph


@pytest.mark.parametrize("path", sorted((HERE / "format_2").iterdir()), ids=lambda path: path.stem)
def test_format_2_prints_as_it_was_stored(path):
    assert str(verify(parse(path.read_text()))) + "\n" == path.read_text()


def test_every_form_of_format_1_means_what_it_does_in_format_2():
    old, new = HERE.parent / "every_form.sferic", HERE / "format_2" / "every_form.sferic"
    assert parse(old.read_text()) == parse(new.read_text())


@pytest.mark.parametrize("name", [name for name in STAGES if name.startswith("writing")])
def test_a_stage_that_writes_gives_eagers_results_and_writes(name):
    x, w = torch.randn(4, 3), torch.randn(3, 5)
    written = x.clone()
    assert_close(evaluate(stored(name), written, w), writing(x, w))
    assert_close(written, x)


@pytest.mark.parametrize("stage", ["captured", "functionalize", "simplify"])
def test_a_stage_that_writes_compiles(stage):
    fast = sferic.compile(stored(f"writing.{stage}"), strict=True, executors=["torch"])
    for _ in range(2):
        x, w = torch.randn(4, 3), torch.randn(3, 5)
        written = x.clone()
        assert_close(fast(written, w), writing(x, w))
        assert_close(written, x)


@pytest.mark.parametrize("stage", ["captured", "autograd", "finish"])
def test_a_training_stage_runs(stage):
    x, w = torch.randn(4, 3), torch.randn(3, 5)
    assert_close(evaluate(stored(f"training.{stage}"), x, w)[-1], training(x, w))


def test_an_autograd_region_of_format_1_keeps_its_graphs_and_options():
    region = stored("training.autograd").nodes[0].op
    assert isinstance(region, NamedRegion)
    assert [graph.name for graph in region.graphs] == ["training", "forward", "backward", "backward_1"]
    assert [piece[0] for piece in region.option("pieces")] == ["compiled", "custom", "compiled"]


def test_options_become_fields():
    (pattern,) = (node.op for node in stored("writing.finish").nodes if isinstance(node.op, PatternRegion))
    assert (pattern.claim, pattern.parameters) == (0, 2)
    inner = "graph cuda_graph(%x: f32[2] @cuda:0) { return %x }"
    node = f"%y: f32[2] @cuda:0 = region.cuda_graph(%x, lent=[0]) {{ {inner} }}"
    assert parse(f"graph f(%x: f32[2] @cuda:0) {{ {node} return %y }}").nodes[0].op == CudaGraphRegion(
        parse(inner), (0,)
    )


def test_every_op_of_format_1_is_still_known():
    for name in (HERE / "format_1_ops.txt").read_text().split():
        require_known(Op(migrate_op(name, ())[0]))
