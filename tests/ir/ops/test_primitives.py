"""The primitives and scalar ops, and what type rules do with symbolic sizes."""

import pytest
import torch

from sferic.ir import IRError, ScalarType, TensorType, aten, evaluate, gradient, prims, symbol
from sferic.ir.builder import Builder
from sferic.ir.errors import CheckFailed, Undecided
from sferic.ir.facts import Condition, consulting
from sferic.ir.operators import scalar
from sferic.ir.reference import Environment, run_node

S0, S1 = symbol("s0"), symbol("s1")


def tensor(builder, *shape, dtype=torch.float32, device="cpu"):
    return builder.input(TensorType.dense(dtype, shape, torch.device(device)))


def test_primitives_refuse_to_promote():
    with Builder() as builder, pytest.raises(IRError, match="don't promote"):
        prims.add(tensor(builder, 3), tensor(builder, 3, dtype=torch.float64))


def test_a_check_raises_only_when_false():
    with Builder() as builder:
        prims.check(scalar.gt(scalar.sqrt(builder.input(ScalarType(float))), 2), "too small")
    graph = builder.finish([])
    evaluate(graph, 9.0)
    with pytest.raises(CheckFailed, match="too small"):
        evaluate(graph, 1.0)


def test_arithmetic_on_sizes_stays_symbolic():
    with Builder():
        assert scalar.floordiv(scalar.mul(S0, 6), 3).type == ScalarType(int, 2 * S0)
        assert scalar.truediv(S0, 2).type == scalar.pow(S0, -1).type == ScalarType(float)


def test_unknown_sizes_are_never_assumed_to_agree():
    with Builder() as builder, pytest.raises(Undecided):
        tensor(builder, S0) + tensor(builder, S1)


@pytest.mark.parametrize(
    "apply, condition",
    [
        (lambda x: aten.view(x, [4, -1]), Condition(4 * (3 * S0 // 4) - 3 * S0, "==")),
        (lambda x: aten.select(x, 0, 6), Condition(S0 - 7, ">=")),
        (lambda x: aten.slice(x, 0, 0, 5), Condition(S0 - 5, ">=")),
        (lambda x: aten.layer_norm(x, [8, 3]), Condition(S0 - 8, "==")),
    ],
)
def test_a_rule_asks_for_what_its_decomposition_relies_on(apply, condition):
    asked = []
    with Builder() as builder, consulting(lambda question: asked.append(question) or question.holds({"s0": 8})):
        apply(tensor(builder, S0, 3))
    assert condition in asked


@pytest.mark.parametrize(
    "name, settings", [("flash", ()), ("efficient", (None, True)), ("cudnn", (None, True))], ids=str
)
def test_cuda_attention_has_the_types_of_torchs_meta_kernels(name, settings):
    with Builder() as builder:
        inputs = [tensor(builder, 2, 3, length, 16, dtype=torch.float16, device="meta") for length in (40, 24, 24)]
        outs = getattr(aten, f"_scaled_dot_product_{name}_attention").default(*inputs, *settings)
        forward = builder.nodes[-1]
        grads = gradient.find(forward.op)(outs, outs, *forward.args)
    assert [grad.shape for grad in grads[:3]] == [x.shape for x in inputs]
    environment = Environment()
    environment.bind(inputs, [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in inputs])
    for node in builder.nodes:
        results = run_node(node, environment.read(node.args))
        environment.bind(node.outputs, results)
        for output, result in zip(node.outputs, results, strict=True):
            assert not output.is_tensor or (output.dtype, output.shape) == (result.dtype, result.shape), output
