"""The ops that `memory.apply`, `autograd.tape` and view paths hold as arguments."""

import pickle

import pytest
import torch
from torch.testing import assert_close

import sferic
from sferic.ir import ParseError, aten, evaluate, parse
from sferic.ir.inference import unwrapped
from tests.support.eager import served, without_kernels

FORMAT_1 = """graph f(%x: f32[2, 3]) {
  %y: f32[2, 3], %tape: object = autograd.tape("memory.apply", [False], "aten.cumsum_.default", [0], [], %x, 1, None)
  %row: f32[1, 3] = memory.view(%y, [["prims.slice", [0, 1, 1, 1]]]) aliases[0]
  return %row
}"""


def test_format_1_named_them_in_strings():
    graph, x = parse(FORMAT_1), torch.randn(2, 3)
    assert unwrapped(graph.nodes[0]) == (aten.cumsum_.default, (graph.inputs[0], 1, None))
    assert parse(str(graph)) == graph
    assert_close(evaluate(graph, x)[0], x.cumsum(1)[1:])


@pytest.mark.parametrize("name", ["aten.cumsum_", "prims.slice"])
def test_the_verifier_sees_them(name):
    with pytest.raises(ParseError, match=f"no op called {name}x"):
        parse(FORMAT_1.replace(name, f"{name}x"))


def test_they_survive_an_export_to_fx():
    def function(x):
        y = x + 1
        y[1:].renorm_(2, 0, 1.0)
        return y

    fast, x = without_kernels(function), torch.randn(3, 4)
    fast(torch.randn(3, 4))
    assert_close(served(fast, x), function(x))
    graph = sferic.graphs(fast)["functionalize"]
    assert {"memory.apply", "memory.update"} <= {node.op.name for node in graph.nodes}
    module = sferic.to_graph_module(graph)
    for run in (module, pickle.loads(pickle.dumps(module))):
        assert_close(run(x)[0], function(x))
