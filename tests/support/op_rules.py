"""Compare an op's type rule, decomposition and gradient rule with torch. Nothing here needs a C compiler."""

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from sferic.ir import Op, TensorType, verify
from sferic.ir.builder import Builder
from sferic.ir.definitions import type_rule
from sferic.ir.facts import assuming
from sferic.ir.reference import Environment, run_node
from sferic.ir.rewriting import expand, rewrite
from sferic.options import Options
from sferic.pipeline import build
from tests.support.recording import record


def tensors_in(result):
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def decomposed(graph):
    """The graph with every op that has a decomposition replaced by it, to any depth."""
    while (lowered := rewrite(graph, expand)) != graph:
        graph = verify(lowered)
    return graph


def whole_ops(graph):
    return {node.op.packet for node in graph.nodes if node.op.name.startswith("aten.")}


def run_typed(graph, *inputs):
    """Evaluate a graph, and check each value against its type: fusers trust these."""
    environment = Environment()
    environment.bind(graph.inputs, inputs)
    for node in graph.nodes:
        results = run_node(node, environment.read(node.args))
        environment.bind(node.outputs, results)
        for value, result in zip(node.outputs, results, strict=True):
            if value.is_tensor:
                assert (value.dtype, environment.read(value.shape)) == (result.dtype, result.shape), node
    return [environment.read(output) for output in graph.outputs]


def assert_types(graph, strides=True):
    """Each type rule gives what was recorded."""
    for node in graph.nodes:
        rule = type_rule.find(node.op)
        if rule is None or not isinstance(node.op, Op) or node.op.is_own:
            continue
        with Builder(), assuming(graph.assumptions):
            kinds = rule(*node.args)
        if kinds is NotImplemented:
            continue
        for kind, output in zip(kinds if isinstance(kinds, tuple) else (kinds,), node.outputs, strict=True):
            assert type(kind) is type(output.type), f"{node}: the rule gives {kind}"
            if isinstance(kind, TensorType) and not any(name[0] == "u" for name in kind.symbols):
                assert (kind.dtype, kind.shape) == (output.dtype, output.shape), f"{node}: the rule gives {kind}"
                assert not strides or kind.has_strides(output.strides), f"{node}: the rule gives {kind.strides}"


def assert_values(got, want, **tolerances):
    for mine, theirs in zip(got, want, strict=True):
        assert_close(mine, theirs, equal_nan=True, **tolerances)


def seeded(function, *inputs):
    torch.manual_seed(1)
    return function(*inputs)


def check_values(function, *tensors, stays=(), strides=True, **tolerances):
    """Check the types and the decomposition, which may leave only the ops in `stays`. Gives both results."""
    recording = seeded(record, function, *tensors)
    assert_types(recording.graph, strides)
    lowered = decomposed(recording.graph)
    assert whole_ops(lowered) <= {f"aten.{name}" for name in stays}
    got, want = seeded(run_typed, lowered, *recording.inputs), tensors_in(recording.result)
    assert_values(got, want, **tolerances)
    return got, want


def differentiated(recording):
    return build(recording.graph, Options.parse({"executors": ["torch"], "strict": True}))


def gradients(outputs, inputs, **options):
    outputs = [output for output in outputs if output.requires_grad]
    generator = torch.Generator().manual_seed(2)
    seeds = [torch.randn(output.shape, generator=generator).to(output.dtype) for output in outputs]
    return torch.autograd.grad(outputs, [x for x in inputs if x.requires_grad], seeds, allow_unused=True, **options)


def uses_torchs_formula(program):
    return any(node.op.name == "autograd.tape" for node in program.stages["autograd"].walk())


def check_gradients(function, *tensors, dynamic=None, others=None, **tolerances):
    """Check the gradients that written rules give. With `dynamic` axes, run on `others` of other sizes."""
    program = differentiated(record(function, *tensors, dynamic=dynamic))
    assert any("backward" in stage for stage in program.stages) and not uses_torchs_formula(program)
    inputs = others or tensors
    got, want = seeded(program.run, *inputs), tensors_in(seeded(function, *inputs))
    assert_values(got, want, **tolerances)
    expected = gradients(want, inputs)
    # A replay gives torch's formula only what the rule reads, which must be enough.
    assert_values(gradients(got, inputs, create_graph=True), expected, **tolerances)
    assert_values(gradients(got, inputs), expected, **tolerances)
