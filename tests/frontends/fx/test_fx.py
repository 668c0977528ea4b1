"""FX graphs compile to the same IR, whether they come from Dynamo, from export or from the user."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import sferic
from sferic.backend import backend
from sferic.frontends.fx import to_graph_module
from sferic.options import OptionError

QUICK = {"executors": ["torch"], "strict": True}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(3, 4), nn.BatchNorm1d(4)
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x, scale=2.0):
        self.count.add_(1)
        hidden = F.gelu(self.norm(self.linear(x)))
        return {"flat": hidden.reshape(x.shape[0] * 2, 2) * scale, "count": self.count + 1}


def train_alike(want_net, compiled, got_net, sizes, **kwargs):
    for size in sizes:
        x = torch.randn(size, 3)
        want, got = want_net(x, **kwargs), compiled(x, **kwargs)
        assert_close(got, want)
        for out in (want, got):
            out["flat"].sin().sum().backward()
        assert_close(got_net.state_dict(), want_net.state_dict())
        assert_close(*([p.grad for p in net.parameters()] for net in (got_net, want_net)), rtol=1e-3, atol=1e-4)


def counts(compiled):
    stats = sferic.stats(compiled)
    return stats.traces, stats.hits, stats.fallbacks


@pytest.fixture
def made():
    """What the backend has made, for `torch.compile(..., backend=made.backend)`."""

    class Made(list):
        def backend(self, module, inputs, **settings):
            self.append(backend(module, inputs, **settings))
            return self[-1]

    torch.compiler.reset()
    return Made()


def test_a_graph_module_stays_one_and_trains():
    tracer = fx.Tracer()
    tracer.proxy_buffer_attributes = True
    net, twin = Net(), Net()
    twin.load_state_dict(net.state_dict())
    compiled = sferic.compile(fx.GraphModule(twin, tracer.trace(twin)), **QUICK)
    train_alike(net, compiled, twin, (5, 5, 6, 7))
    assert isinstance(compiled, fx.GraphModule) and counts(compiled) == (2, 2, 0)
    train_alike(net, compiled, twin, (5, 5), scale=3.0)


def test_an_edited_graph_module_runs_its_new_graph():
    traced = fx.symbolic_trace(lambda x: torch.sin(x))
    compiled, x = sferic.compile(traced, **QUICK), torch.randn(3)
    assert_close(compiled(x), x.sin())
    next(node for node in traced.graph.nodes if node.target is torch.sin).target = torch.cos
    traced.recompile()
    for _ in range(2):
        assert_close(compiled(x), x.cos())


def test_an_exported_program_serves_all_its_sizes_with_one_trace():
    net = Net()
    batch = {0: torch.export.Dim("batch", min=2, max=20)}
    program = torch.export.export(
        copy.deepcopy(net), (torch.randn(4, 3),), {"scale": 3.0}, dynamic_shapes=(batch, None)
    )
    compiled = sferic.compile(program, **QUICK)
    train_alike(net, compiled, compiled, (5, 6, 9), scale=3.0)
    assert counts(compiled) == (1, 2, 0)
    captured = sferic.graphs(compiled)["captured"]
    assert {node.source.file for node in captured.nodes if node.op.packet == "aten.gelu"} == {__file__}
    with pytest.raises((AssertionError, RuntimeError), match="20"):
        compiled(torch.randn(21, 3), scale=3.0)


def test_an_exported_program_with_nested_graphs():
    class Branching(nn.Module):
        def forward(self, x):
            with torch.no_grad():
                gate = x.sum() > 0
            with torch.autocast("cpu"):
                rough = x @ x
            return torch.cond(gate, torch.sin, torch.cos, (x.to(torch.float64),)), rough

    compiled = sferic.compile(torch.export.export(Branching(), (torch.randn(2, 2),)), **QUICK)
    for shift in (9, -9, 9, -9):
        x = torch.randn(2, 2) + shift
        assert_close(compiled(x), ((torch.sin if shift > 0 else torch.cos)(x.double()), x.bfloat16() @ x.bfloat16()))
    assert counts(compiled) == (2, 2, 0)


def test_the_backend_is_found_by_name_and_takes_options():
    torch.compiler.reset()
    seen = []

    def watch(graph):
        seen.append(graph)
        return graph

    compiled = torch.compile(lambda x: (x + 1).relu() * 2, backend="sferic", options={"transforms": [watch]})
    for _ in range(2):
        x = torch.randn(8)
        assert_close(compiled(x), (x + 1).relu() * 2)
    assert len(seen) == 1


@pytest.mark.parametrize("settings", [{"mode": "quick"}, {"options": {"executor": []}}])
def test_a_wrong_setting_lists_the_right_ones(settings):
    with pytest.raises(OptionError, match=r"reduce-overhead|executors"):
        backend(fx.symbolic_trace(lambda x: x), [], **settings)


def test_dynamos_symbolic_sizes_need_no_second_trace(made):
    net = Net()
    twin = copy.deepcopy(net)
    train_alike(net, torch.compile(twin, backend=made.backend, dynamic=True, options=QUICK), twin, (5, 6, 9))
    (compiled,) = made
    assert counts(compiled) == (1, 2, 0)
    stages = sferic.graphs(compiled)
    assert any("backward" in stage for stage in stages)
    assert sum(value.is_tensor and value.tensor.static for value in stages["captured"].inputs) == len(net.state_dict())


def test_a_graph_with_no_inputs(made):
    compiled = torch.compile(lambda: torch.arange(4) * 2, backend=made.backend, options=QUICK)
    for _ in range(3):
        assert compiled().add_(1).tolist() == [1, 3, 5, 7]
    assert counts(made[0]) == (1, 2, 0)


def test_custom_functions_and_checkpoints(made):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, strength):
            ctx.save_for_backward(x)
            ctx.strength = strength
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            return -ctx.strength * grad * ctx.saved_tensors[0], None

    def function(x):
        return checkpoint(lambda y: y.exp() * x, Reverse.apply(x * 2, 3.0), use_reentrant=False)

    compiled = torch.compile(function, backend=made.backend, fullgraph=True, options=QUICK)
    for _ in range(3):
        x = torch.randn(4, requires_grad=True)
        assert_close(*(torch.autograd.grad(run(x).sum(), x) for run in (compiled, function)))
    assert counts(made[0]) == (1, 2, 0) and torch.is_grad_enabled()


def test_the_fx_frontend_keeps_a_module_a_module():
    net = Net()
    compiled = sferic.compile(copy.deepcopy(net), frontend="fx", **QUICK)
    train_alike(net, compiled, compiled, (5, 5, 6, 7))
    assert isinstance(compiled, Net) and counts(compiled) == (2, 2, 0)
    assert "aten.linear" in str(sferic.graphs(compiled)["captured"])


def test_both_frontends_give_the_same_ops():
    def function(x):
        return F.softmax(x[:, 1:] @ x.t()[1:], -1).add_(1)

    ops = []
    for frontend in ("bytecode", "fx"):
        compiled = sferic.compile(function, frontend=frontend, **QUICK)
        compiled(torch.randn(3, 4))
        ops.append([node.op for node in sferic.graphs(compiled)["captured"].nodes])
    assert ops[0] == ops[1]


def test_a_graph_break_is_never_silent():
    def function(x):
        y = x.sin()
        print(end="")
        return y.cos()

    x = torch.randn(2)
    with pytest.warns(sferic.SfericWarning, match="Dynamo breaks the graph"):
        assert_close(sferic.compile(function, frontend="fx", executors=["torch"])(x), function(x))
    with pytest.raises(sferic.SfericError, match="print"):
        sferic.compile(function, frontend="fx", **QUICK)(x)


@pytest.mark.parametrize("stage", ["captured", "finish"])
def test_the_way_back(stage):
    def function(x, total):
        total += x.sum()
        values, places = (x * torch.tensor([1.0, 2.0])).relu().max(1)
        return values.view(-1, 1).expand(len(x), (len(x) + 1) // 2) / total.item(), places

    compiled = sferic.compile(function, dynamic=True, strict=True)
    compiled(torch.rand(4, 2), torch.ones(()))
    graph = sferic.graphs(compiled)[stage]
    module = to_graph_module(graph)
    module.graph.lint()
    for run in (module, pickle.loads(pickle.dumps(module))):
        want_in = {"x": torch.rand(7, 2), "total": torch.ones(())}
        got_in = copy.deepcopy(want_in)
        assert_close(run(*(got_in[value.name] for value in graph.inputs)), function(**want_in))
        assert_close(got_in, want_in)
