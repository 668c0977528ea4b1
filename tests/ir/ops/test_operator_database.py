"""A seeded slice of PyTorch's operator database, through the whole compiler. `make test-operators` runs it all."""

import random

import pytest
import torch

import sferic
from sferic.ir import aten, gradient, prims
from sferic.ir.definitions import decomposition
from tests.support.operator_sweep import DTYPES, FAILURES, database, summary, sweep

SLICE = 24


def operator(name):
    return next(info for info in database().op_db if info.full_name == name)


def test_a_slice_matches_eager():
    chosen = random.Random(0).sample(sorted(database().op_db, key=lambda info: info.full_name), SLICE)
    verdicts = [v for at, info in enumerate(chosen) for v in sweep(info, DTYPES[at % 6 % 4], 1, executors=["cpu"])]
    assert [verdict for verdict in verdicts if verdict.outcome == "wrong"] == []
    assert len({verdict.operator for verdict in verdicts if verdict.outcome in FAILURES}) <= 2
    assert sum(verdict.outcome == "compiled" for verdict in verdicts) > SLICE


def test_a_sample_that_raises_is_not_counted_as_compiled():
    verdicts = sweep(operator("neg"), "float32", 1, executors=["torch"])
    refused = [verdict for verdict in verdicts if verdict.form == "error"]
    assert {verdict.outcome for verdict in refused} == {"raises"}
    assert "0 of 0 operators" in summary(refused)


@pytest.mark.parametrize(
    "table, rule, form",
    [(decomposition, lambda x: prims.cos(x), "plain"), (gradient, lambda grad, out, x: grad, "gradient")],
)
def test_a_planted_fault_is_caught(monkeypatch, table, rule, form):
    assert table.find(aten.sin.default)
    monkeypatch.setitem(table.rules, "aten.sin.default", rule)
    verdicts = sweep(operator("sin"), "float32", 1, executors=["cpu"])
    assert {verdict.outcome for verdict in verdicts if verdict.form == form} == {"wrong"}


@pytest.mark.parametrize("shapes", [((4, 3), (4, 2)), ((2, 4, 3), (2, 4)), ((2, 3, 4), (2, 3, 2))])
def test_a_least_squares_solution_keeps_the_gaps_in_its_memory(shapes):
    def solve(a, b):
        return tuple(torch.linalg.lstsq(a, b, driver="gelss"))

    compiled = sferic.compile(solve, executors=["torch"])
    for _ in range(2):
        a, b = map(torch.randn, shapes)
        torch.testing.assert_close(compiled(a, b), solve(a, b), check_stride=True)
    assert sferic.stats(compiled).hits == 1


def test_an_autograd_function_may_be_defined_and_left_unused():
    verdicts = sweep(operator("masked.sum"), "float32", 2, executors=["torch"])
    assert {verdict.outcome for verdict in verdicts} == {"compiled"}


def test_an_autograd_function_defined_in_the_call_sees_that_calls_values():
    def scaled_gradient(x, scale):
        class Scaled(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x + scale

            @staticmethod
            def backward(ctx, grad):
                return grad * scale

        return Scaled.apply(x)

    compiled = sferic.compile(scaled_gradient, executors=["torch"])
    with pytest.warns(sferic.SfericWarning, match="runs eagerly"):
        for _ in range(4):
            x, scale = torch.randn(3, requires_grad=True), torch.randn(3)
            out = compiled(x, scale)
            out.sum().backward()
            torch.testing.assert_close((out, x.grad), (x + scale, scale))
