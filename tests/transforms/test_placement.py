"""Users' own passes: where they run, and what they are told when they go wrong."""

import runpy
from pathlib import Path

import attrs
import pytest
import torch
from torch.testing import assert_close

import sferic
from sferic.ir import aten, rewrite
from sferic.transforms import after, before
from tests.support.eager import served
from tests.support.lowering import op_names


def sine_to_cosine(graph):
    return rewrite(graph, lambda node: aten.cos(*node.args) if node.op.packet == "aten.sin" else None)


def nothing(graph):
    return graph


def test_a_pass_just_before_finish_applies_under_a_profiler_too():
    def swap(graph):
        nodes = [attrs.evolve(n, op=aten.cos.default) if n.op == aten.sin.default else n for n in graph.nodes]
        return attrs.evolve(graph, nodes=tuple(nodes))

    compiled = sferic.compile(lambda x: x.sin(), transforms=[before("finish", swap)], executors=["torch"])
    compiled(torch.zeros(2))
    with torch.profiler.profile():
        assert_close(served(compiled, torch.ones(2)), torch.ones(2).cos())


def test_passes_run_at_their_places():
    transforms = [
        before("claim", nothing),
        sine_to_cosine,
        after("simplify", nothing),
        before("functionalize", nothing),
    ]
    compiled = sferic.compile(lambda x: x.sin(), transforms=transforms, executors=["torch"])
    compiled(torch.randn(3))
    x = torch.randn(3)
    assert_close(compiled(x), x.cos())
    assert list(sferic.graphs(compiled)) == [
        "captured", "nothing", "functionalize", "simplify", "sine_to_cosine", "nothing_2", "autograd", "pin",
        "nothing_3", "claim", "reinplace", "finish",
    ]  # fmt: skip


def test_a_pass_after_autograd_sees_the_backward_graph():
    seen = []
    spy = after("autograd", lambda graph: seen.append(graph.name) or graph)
    sferic.compile(lambda x: x.sin(), transforms=[spy], executors=["torch"])(torch.randn(3, requires_grad=True))
    assert {"forward", "backward"} <= set(seen)


@pytest.mark.parametrize(
    ("transform", "error", "message"),
    [
        (
            after("fuse", nothing),
            ValueError,
            "no pass called 'fuse'. The passes are: functionalize, simplify, autograd",
        ),
        (after("finish", nothing), ValueError, "after 'finish'"),
        ("simplify", TypeError, "takes functions from a Graph to a Graph, not 'simplify'"),
        (before(nothing, "claim"), TypeError, "not 'claim'"),
    ],
)
def test_a_bad_transform_is_refused_at_once(transform, error, message):
    with pytest.raises(error, match=message):
        sferic.compile(torch.sin, transforms=[transform])


def in_place(graph):
    return rewrite(graph, lambda node: aten.sin_(*node.args) if node.op.packet == "aten.sin" else None)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda graph: None, "returned a NoneType, not a Graph"),
        (lambda graph: 1 / 0, "raised ZeroDivisionError"),
        (lambda graph: attrs.evolve(graph, nodes=graph.nodes[1:]), "used before it is defined"),
        (lambda graph: attrs.evolve(graph, outputs=()), "changed the number, dtype or shape"),
        (
            lambda graph: attrs.evolve(graph, inputs=graph.inputs[:1], nodes=(), outputs=()),
            "changed the graph's inputs",
        ),
        (in_place, "'in_place' added an in-place op"),
    ],
)
def test_a_faulty_pass_is_named(transform, message):
    with pytest.raises(sferic.SfericError, match=f"the pass.*{message}"):
        sferic.compile(lambda x, y: x.sin() + y, transforms=[transform], strict=True)(torch.ones(2), torch.ones(2))


def test_the_quantisation_example():
    quantize = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "quantize.py"))["quantize"]
    model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.Tanh(), torch.nn.Linear(32, 16, bias=False))
    compiled = sferic.compile(model, transforms=[quantize], executors=["torch"], strict=True, dynamic=True)
    with torch.no_grad():
        compiled(torch.randn(2, 3, 64))
        for rows in (5, 7):
            model[0].weight.neg_()
            x = torch.randn(2, rows, 64)
            assert 1e-4 < (compiled(x) - model(x)).norm() / model(x).norm() < 2e-2
    assert sferic.stats(compiled).hits == 2
    assert op_names(sferic.graphs(compiled)["quantize"]).count("quantize.int8_matmul.default") == 2
