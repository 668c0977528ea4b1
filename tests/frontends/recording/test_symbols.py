"""Symbolic sizes and numbers: a graph serves every size that meets its conditions, and says so for the others."""

import copy
import math
import operator
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from sferic.frontends.recording import Recorder, concrete, is_symbolic, python_type
from sferic.ir import evaluate, verify
from sferic.ir.definitions import type_rule
from sferic.ir.errors import CheckFailed
from sferic.ir.reference import Environment
from tests.support.recording import record


def shapes(graph):
    return [str(list(value.shape)) for value in graph.inputs]


def test_equal_sizes_become_one_symbol():
    def function(past, fresh, mask):
        return torch.cat([past, fresh]) * mask

    graph = record(function, torch.ones(5), torch.ones(1), torch.ones(6), dynamic={0: [0], 2: [0]}).graph
    assert shapes(verify(graph)) == ["[s0]", "[1]", "[s0 + 1]"] and not graph.assumptions
    inputs = torch.randn(9), torch.randn(1), torch.randn(10)
    assert_close(evaluate(graph, *inputs)[0], function(*inputs))


def test_a_removed_symbol_keeps_its_range():
    x, y = torch.ones(6), torch.ones(3)
    with Recorder(lambda _: None) as recorder:
        recorder.add_input(x, "x", sizes={0: None})
        recorder.add_input(y, "y", sizes={0: None})
        assert recorder.shape(x)[0] + recorder.shape(y)[0] == 9
    graph = recorder.finish()
    assert shapes(graph) == ["[s0]", "[-s0 + 9]"]
    assert [all(fact.holds({"s0": size}) for fact in recorder.conditions) for size in (7, 8)] == [True, False]


def test_sizes_of_zero_and_one_stay_constant():
    graph = record(torch.relu, torch.ones(0, 1, 3), dynamic={0: [0, 1, 2]}).graph
    assert shapes(graph) == ["[0, 1, s0]"]


def test_axes_with_one_history_share_a_symbol():
    with Recorder(lambda _: None) as recorder:
        for name, key in (("a", 3), ("b", 3), ("c", 2), ("d", None), ("e", None)):
            recorder.add_input(torch.ones(4), name, sizes={0: key})
    assert shapes(recorder.finish()) == ["[s0]", "[s0]", "[s1]", "[s2]", "[s3]"]


def test_strides_follow_from_sizes_where_they_can():
    with Recorder(lambda _: None) as recorder:
        recorder.add_input(torch.ones(2, 5, 4).transpose(0, 1), "turned", sizes={0: None})
        recorder.add_input(torch.ones(2, 7)[:, -2:], "tail", strides={0})
    assert [str(value.strides) for value in recorder.finish().inputs] == ["(4, 4*s0, 1)", "(s1, 1)"]


def test_an_op_without_a_rule_gives_new_sizes():
    graph = record(
        lambda x, y: (torch.kron(x, x), y.sin()), torch.ones(3), torch.ones(4), dynamic={0: [0], 1: [0]}
    ).graph
    assert shapes(verify(graph)) == ["[s0]", "[s1]"]
    assert str(graph.outputs[0].shape) == "(u0,)"


def test_a_wrong_rule_pins(monkeypatch):
    monkeypatch.setitem(type_rule.rules, "aten.kron.default", lambda x, y: x.type)
    assert shapes(record(lambda x: torch.kron(x, x), torch.ones(3), dynamic={0: [0]}).graph) == ["[3]"]


def test_an_op_that_returned_its_argument_must_do_so_at_every_size():
    graph = record(lambda x, y: x.expand_as(y), torch.ones(3), torch.ones(3), dynamic={0: [0], 1: [0]}).graph
    assert len(set(shapes(graph))) == 1


@pytest.mark.parametrize("recorded", [0, 1, 3])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x[:, 0] > 0].sum(0),
        lambda x: x.masked_select(x > 0) * 2,
        lambda x: torch.zeros_like(x).index_add_(0, picked := torch.where(x[:, 0] > 0)[0], x[picked] @ x.t() @ x),
        lambda x: x.relu().unique() + 1,
    ],
)
def test_sizes_that_depend_on_data(function, recorded):
    def with_positive_rows(count):
        return (torch.rand(4, 2) + 1) * torch.where(torch.arange(4) < count, 1, -1)[:, None]

    graph = verify(record(function, with_positive_rows(recorded)).graph)
    for count in range(5):
        x = with_positive_rows(count)
        assert_close(evaluate(graph, x)[0], function(x))


def serves(recorder, graph, numbers):
    """The graph's outputs, or None where a guard or a check turns these inputs away."""
    environment = Environment()
    environment.bind(graph.inputs, numbers)
    for value, number in zip(graph.inputs, numbers, strict=True):
        if value.type.size is not None and environment.read(value.type.size) != number:
            return None
    if not all(fact.holds(environment.symbols) for fact in recorder.conditions):
        return None
    try:
        return evaluate(graph, *numbers)
    except (CheckFailed, ArithmeticError):
        return None


BINARY = [
    *(getattr(operator, name) for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "lt", "le", "eq", "ne"]),
    min,
    max,
    lambda a, b: abs(a) ** 2 - b,
    lambda a, b: math.ceil(a / b),
    lambda a, b: math.trunc(a / b),
    lambda a, b: round(a * 0.3) + b,
    lambda a, b: a if b else -a,
    lambda a, b: divmod(7, a)[1] + int(b),
]
NUMBERS = st.integers(-4, 4)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(BINARY), min_size=1, max_size=3), st.tuples(*[NUMBERS] * 4), st.booleans())
def test_arithmetic_is_pythons_wherever_the_graph_is_served(steps, numbers, floating):
    def function(a, b):
        for step in steps:
            a, b = b, step(a, b)
        return b

    first, later = ((a, b / 2 if floating else b) for a, b in (numbers[:2], numbers[2:]))
    with Recorder(lambda _: None) as recorder:
        try:
            result = function(*(recorder.add_number(number, "number") for number in first))
        except ZeroDivisionError:
            with pytest.raises(ZeroDivisionError):
                function(*first)
            return
        if is_symbolic(result):
            recorder.output(result)
    graph = verify(recorder.finish())
    assert serves(recorder, graph, first) is not None
    for inputs in (first, later):
        if (outputs := serves(recorder, graph, inputs)) is not None:
            got, want = outputs[0] if outputs else result, function(*inputs)
            assert (got, type(got)) == (want, type(want))


@pytest.mark.parametrize("use", [range, hash, str, float, pickle.dumps, lambda n: [0] * n, lambda n: n.bit_length()])
def test_what_needs_the_bare_value_pins(use):
    with Recorder(lambda _: None) as recorder:
        use(recorder.add_number(5, "n"))
    assert recorder.finish().inputs[0].type.size == 5


def test_a_symbolic_number_passes_for_a_plain_one():
    with Recorder(lambda _: None) as recorder:
        count, rate = recorder.add_number(5, "count"), recorder.add_number(0.5, "rate")
        assert isinstance(count, int) and isinstance(rate, float) and not isinstance(rate, int)
        assert python_type(count) is int and copy.deepcopy(count) is count and not hasattr(count, "shape")
        assert concrete({"a": [count, slice(rate)], "b": torch.Size([count])}) == {"a": [5, slice(0.5)], "b": (5,)}
        recorder.output(torch.full((count,), rate) * count + rate * torch.arange(count))
    graph = recorder.finish()
    assert_close(evaluate(graph, 3, 2.0)[0], torch.tensor([6.0, 8.0, 10.0]))
    assert type(count + 1) is int and type(rate * 2) is float
