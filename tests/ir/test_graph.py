import subprocess
import sys

import pytest
import torch
from attrs import evolve
from attrs.exceptions import FrozenInstanceError

from sferic.ir import IRError, TensorType, Value, aten, evaluate, parse, replace_pattern, rewrite, symbol, verify
from sferic.ir.builder import Builder
from sferic.ir.regions import FusionRegion
from sferic.ir.rewriting import outline

CHAIN = """
graph chain(%x: f32[s0, 4], %w: f32[4] static) {
  %a: f32[s0, 4] = aten.sin(%x)
  %b: f32[s0, 4] = aten.cos(%a)
  %c: f32[s0, 4] = aten.mul.Tensor(%w, %b)
  %d: f32[s0, 4] = aten.add.Tensor(%c, %a)
  return %d
}
"""


def scaled(factor):
    with Builder() as builder:
        return builder.finish([builder.input(TensorType.dense(torch.float32, (2,))) * factor])


def test_graphs_are_immutable():
    with pytest.raises(FrozenInstanceError):
        scaled(2).nodes[0].args = ()


def test_equality_tells_constants_apart_as_torch_does():
    assert len({scaled(1), scaled(1.0), scaled(True), scaled(0.0), scaled(-0.0)}) == 5
    assert scaled(float("nan")) == scaled(float("nan"))


def test_hashes_are_the_same_in_another_process():
    script = f"from sferic.ir import parse; print(hash(parse({CHAIN!r})))"
    assert int(subprocess.check_output([sys.executable, "-c", script])) == hash(parse(CHAIN))


def with_first_output(graph, kind):
    return evolve(graph, nodes=(evolve(graph.nodes[0], outputs=(Value("a", kind),)), *graph.nodes[1:]))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda g: evolve(g, nodes=g.nodes[::-1]), "used before it is defined"),
        (lambda g: evolve(g, nodes=g.nodes + g.nodes[-1:]), "defined twice"),
        (lambda g: with_first_output(g, evolve(g.inputs[0].type, static=True)), "static, but no input"),
        (lambda g: with_first_output(g, evolve(g.inputs[0].type, dtype=torch.int8)), "another type"),
        (lambda g: with_first_output(g, TensorType.dense(torch.float32, (symbol("s7") + 1,))), "nothing binds"),
        (lambda g: evolve(g, nodes=(evolve(g.nodes[0], args=([g.inputs[0]],)),)), "can't be a list"),
        (lambda g: evolve(g, nodes=(evolve(g.nodes[0], writes=(3,)),)), "no argument 3"),
    ],
)
def test_the_verifier_names_the_broken_rule(damage, message):
    with pytest.raises(IRError, match=message):
        verify(damage(parse(CHAIN)))


def test_rewrite_replaces_later_uses():
    graph = verify(rewrite(parse(CHAIN), lambda node: -node.args[0] if node.op == aten.sin.default else None))
    x, w = torch.randn(3, 4), torch.randn(4)
    torch.testing.assert_close(evaluate(graph, x, w)[0], w * (-x).cos() - x)


def test_a_region_is_closed_and_keeps_static_marks():
    graph = verify(outline(parse(CHAIN), [[1, 2]], FusionRegion))
    inner = graph.nodes[1].op.graph
    assert [value.name for value in inner.inputs] == ["a", "w", "s0"]
    assert inner.inputs[1].type.static
    x, w = torch.randn(3, 4), torch.randn(4)
    assert torch.equal(evaluate(graph, x, w)[0], evaluate(parse(CHAIN), x, w)[0])


def test_a_region_around_a_gap_is_refused():
    with pytest.raises(IRError, match="cycle"):
        outline(parse(CHAIN), [[0, 2]], FusionRegion)


def test_a_pattern_matches_either_order_of_a_product():
    graph = verify(replace_pattern(parse(CHAIN), lambda y, w: aten.cos(y) * w, lambda y, w: y - w))
    assert [str(node.op) for node in graph.nodes] == ["aten.sin", "aten.sub.Tensor", "aten.add.Tensor"]


def test_a_pattern_leaves_alone_a_step_that_others_read():
    assert replace_pattern(parse(CHAIN), lambda x: aten.cos(aten.sin(x)), lambda x: x) == parse(CHAIN)


def test_deep_graphs_need_no_recursion():
    with Builder() as builder:
        value = builder.input(TensorType.dense(torch.int64, ()))
        for _ in range(3000):
            value = value + 1
    graph = verify(builder.finish([value]))
    assert parse(str(graph)) == graph
    assert evaluate(graph, torch.tensor(1))[0] == 3001
