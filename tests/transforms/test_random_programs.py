"""A small sample of the random tensor programs that `make fuzz` runs, and proof that they catch faults."""

import random

import pytest
from attrs import evolve

from sferic.executors.cpu import CpuExecutor
from sferic.ir.regions import FusionRegion
from sferic.ir.rewriting import map_nested
from sferic.transforms import pin, reinplace
from sferic.transforms.aliases import AliasTable
from tests.support.tensor_programs import FAMILIES, draw_program
from tests.transforms.fuzz import check


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("executor", "count"), [("torch", 40), ("cpu", 6)])
def test_a_sample_matches_eager(family, executor, count):
    verdicts, count = [], count // 2 if family == "steps" else count  # they are the longest
    for seed in range(count):
        program = draw_program(random.Random(seed), family)
        try:
            verdicts.append(check(program, executors=[executor]))
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}{program}") from None
    # A step may keep a leaf that it has made, or be given a tensor with a history.
    assert verdicts.count("compiled") >= (0.6 if family == "steps" else 0.8) * count


def stale_views(monkeypatch):
    monkeypatch.setattr(AliasTable, "current", lambda self, alias: alias.value)


def liveness_by_value(monkeypatch):
    monkeypatch.setattr(reinplace, "storages", lambda graph: {})


def outputs_never_copied(monkeypatch):
    def everything(graph):
        return {node.output for node in graph.nodes if node.op.name == "memory.own"}

    monkeypatch.setattr(pin, "owned_already", everything)
    monkeypatch.setattr(reinplace, "owned_already", everything)


def swapped_subtraction(monkeypatch):
    def spoiled(graph):
        nodes = [evolve(node, args=node.args[::-1]) if node.op.name == "prims.sub" else node for node in graph.nodes]
        return evolve(graph, nodes=tuple(nodes))

    fuse = CpuExecutor.fuse
    monkeypatch.setattr(CpuExecutor, "fuse", lambda self, graph: map_nested(fuse(self, graph), spoiled, FusionRegion))


@pytest.mark.parametrize(
    ("plant", "executor"),
    [
        (stale_views, "torch"),
        (liveness_by_value, "torch"),
        (outputs_never_copied, "torch"),
        (swapped_subtraction, "cpu"),
    ],
)
def test_a_planted_fault_is_caught(plant, executor, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=r"tensor|gradient|share memory"):
        for seed in range(1000):
            program = draw_program(random.Random(seed))
            if executor == "torch" or " - " in program.source:  # C builds are dear
                check(program, executors=[executor])
