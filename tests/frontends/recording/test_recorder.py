"""A recording says what each op did: replayed on new values, it gives what eager gives."""

import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from sferic.frontends.recording import Recorder, Unrecordable
from sferic.ir import Effect, evaluate, verify
from sferic.ir.errors import CheckFailed
from tests.support.recording import record, trace


def packets(graph):
    return [node.op.packet.removeprefix("aten.") for node in graph.nodes]


def replay(function, *shapes, **options):
    """Record, then compare the graph with eager on other values, the inputs' final contents included."""
    recording = record(function, *map(torch.randn, shapes), **options)
    want_in = [torch.randn(shape) for shape in shapes]
    got_in = [tensor.clone() for tensor in want_in]
    want = function(*want_in)
    got = evaluate(verify(recording.graph), *got_in, *recording.inputs[len(shapes) :])
    assert_close(list(got), [want] if isinstance(want, torch.Tensor) else list(want), check_stride=True)
    assert_close(got_in, want_in)
    return recording.graph


def test_composite_ops_arrive_whole_and_gradients_are_eagers():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0), torch.randn(3, 2, 8)
    want = torch.autograd.grad(layer(x).square().sum(), list(layer.parameters()))
    recording = record(layer, x)
    got = torch.autograd.grad(recording.result.square().sum(), list(layer.parameters()))
    assert all(map(torch.equal, got, want))
    assert {"linear", "layer_norm", "scaled_dot_product_attention"} <= set(packets(recording.graph))
    assert all(value.tensor.static for value in recording.graph.inputs[1:])


def test_recording_imports_neither_dynamo_nor_sympy():
    program = (
        "import sys, torch; from tests.support.recording import record; "
        "record(torch.nn.Linear(3, 3), torch.ones(4, 3), dynamic={0: [0]}); "
        "sys.exit('torch._dynamo' in sys.modules or 'sympy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[3]).returncode == 0


def test_an_op_that_returns_its_argument_leaves_no_node():
    graph = replay(lambda x: F.dropout(x, training=False).float().flatten().sin(), (3,))
    assert packets(graph) == ["sin"]


def test_aliasing_is_observed_rather_than_read_from_the_schema():
    graph = replay(lambda x: (x.reshape(6), x.t().reshape(6)), (2, 3))
    assert [node.aliases for node in graph.nodes] == [(0,), (0,), ()]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("norm", [F.batch_norm, F.instance_norm])
def test_running_statistics_are_written_only_in_training(norm, training):
    graph = replay(lambda x, mean, var: norm(x, mean, var.abs_(), None, None, training), (4, 3, 2), (3,), (3,))
    assert graph.nodes[-1].writes == ((3, 4) if training else ())


def test_a_literal_is_fresh_on_each_call():
    graph = replay(lambda x: torch.tensor([1.0, 2.0]).add_(x), (2,))
    assert_close(evaluate(graph, torch.zeros(2))[0], torch.tensor([1.0, 2.0]))


def test_views_of_listed_tensors_are_taken_apart():
    graph = replay(lambda x, y: (*torch.meshgrid(x, y, indexing="ij"), torch.einsum("i->i", x)), (2,), (3,))
    assert all(type(node.args[at]) is not tuple for node in graph.nodes for at in node.aliases)


def test_metadata_ops_become_views():
    graph = replay(lambda x: (x * 2).unsqueeze_(0).transpose_(0, 2).squeeze_(2).t_().detach_(), (2, 3))
    assert not any(node.writes for node in graph.nodes)


def test_out_may_resize_a_fresh_tensor():
    replay(lambda x: torch.add(x, 1, out=torch.empty(0)) * 2, (2, 3))


def test_grad_mode_becomes_detach():
    weight = torch.randn(3, requires_grad=True)

    def function(x):
        with torch.no_grad():
            target = x * weight
            weight.mul_(1.0)
        return x * weight - target.exp()

    recording = record(function, torch.randn(3))
    x = torch.randn(3)
    (got,) = evaluate(recording.graph, x, weight)
    assert_close(torch.autograd.grad(got.sum(), weight)[0], x)
    assert packets(recording.graph).count("detach") == 1


@pytest.mark.parametrize("inference", [False, True])
def test_autocast_becomes_casts_even_inside_composite_ops(inference):
    weight, gru = torch.randn(4, 4, requires_grad=True), nn.GRU(4, 2)

    def function(x):
        return x @ weight, (x @ weight).softmax(0), torch.einsum("ij,jk->ik", x, weight), gru(x)[0]

    x = torch.randn(3, 4)
    with torch.inference_mode(inference):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            want = function(x)  # fills autocast's cache, which must hide no cast
            recording = record(function, x)
            assert torch.is_autocast_cache_enabled()
        assert_close(recording.result, want)
        assert_close(evaluate(recording.graph, *recording.inputs), want)
    assert "softmax" in packets(recording.graph)


def test_the_encoder_fast_path_under_autocast():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 3, 8)
    with torch.no_grad():
        with torch.autocast("cpu", dtype=torch.bfloat16):
            want, recording = layer(x), record(layer, x)
        assert_close(evaluate(recording.graph, *recording.inputs)[0], want)


def test_conjugation_inside_a_composite_op_is_honoured():
    x = torch.randn(3, dtype=torch.complex64)
    assert_close(record(lambda x: torch.linalg.vecdot(x, x * 1j), x).result, torch.linalg.vecdot(x, x * 1j))


def test_a_branch_on_data_becomes_a_check():
    graph = trace(lambda x: x + 1 if x.sum() > 0 else x - 1, torch.ones(2))
    assert_close(evaluate(graph, torch.full((2,), 3.0))[0], torch.full((2,), 4.0))
    with pytest.raises(CheckFailed):
        evaluate(graph, -torch.ones(2))


def test_a_number_that_torch_reads_itself_becomes_a_check():
    graph = trace(lambda x: x[x.argmax()], torch.tensor([1.0, 5.0]))
    assert evaluate(graph, torch.tensor([2.0, 7.0]))[0] == 7
    with pytest.raises(CheckFailed):
        evaluate(graph, torch.tensor([9.0, 7.0]))


def test_a_generator_is_an_input():
    generator = torch.Generator()
    recording = record(lambda x: x + torch.randn(3, generator=generator), torch.zeros(3))
    assert isinstance(recording.inputs[1], torch.Generator) and recording.graph.nodes[0].effect is Effect.RANDOM
    (got,) = evaluate(recording.graph, torch.zeros(3), torch.Generator().manual_seed(1))
    assert_close(got, torch.randn(3, generator=torch.Generator().manual_seed(1)))


def test_a_custom_op_is_never_merged_and_its_hidden_write_is_seen():
    with torch.library._scoped_library("sferic_recording", "DEF") as library:
        library.define("bump(Tensor x) -> Tensor")
        library.impl("bump", lambda x: x.add_(1) * 2, "CPU")
        (node,) = replay(lambda x: torch.ops.sferic_recording.bump(x), (3,)).nodes
    assert node.effect and node.writes == (0,)


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.to_sparse().to_dense(), "sparse_coo"),
        (lambda x: (x.as_subclass(Tagged) + 1).as_subclass(torch.Tensor), "Tagged"),
        (lambda x: torch.from_numpy(x.numpy()) + 1, "NumPy"),
        (lambda x: x.unsqueeze_(0) + 1, "input's shape"),
        (lambda x: (x + 1).resize_(1), "memory"),
        (lambda x: x.requires_grad_() * 2, "require grad"),
    ],
)
def test_what_cannot_be_recorded_still_runs(function, reason):
    results = []
    with pytest.raises(Unrecordable, match=reason):
        trace(lambda x: results.append(function(x)) or results, torch.ones(2))
    assert_close(results[0], function(torch.ones(2)))


def test_a_tensor_of_unknown_origin_is_never_baked_in():
    stranger = torch.ones(2)
    with Recorder(lambda _: None) as recorder:
        assert_close((stranger + 1).tolist(), [2.0, 2.0])
    with pytest.raises(Unrecordable, match="unknown origin"):
        recorder.finish()


def test_after_stop_anything_can_run():
    x = torch.ones(2, requires_grad=True)
    with Recorder(lambda _: None) as recorder:
        recorder.add_input(x, "x", sizes={0: None})
        (size,) = recorder.shape(x)
        y = x * 3
        recorder.stop()
        (y[: size - 1].expand(size, 1) * size).sum().backward()
    assert x.grad.tolist() == [12.0, 0.0]


def test_torch_is_left_as_it_was_when_the_function_raises():
    with pytest.raises(RuntimeError, match="must match the size"):
        trace(lambda x: x + torch.ones(3), torch.ones(2))
    assert (torch.ones(1, requires_grad=True) * 2).grad_fn is not None
    assert not Recorder.is_listening() and torch.is_autocast_cache_enabled()


def test_an_error_on_data_fails_only_this_recording():
    def function(x):
        try:
            return torch.linalg.cholesky(x)
        except RuntimeError:
            return x

    with pytest.raises(Unrecordable) as raised:
        trace(function, -torch.eye(2))
    assert raised.value.transient


@pytest.mark.usefixtures("no_collector")
def test_tensors_are_held_weakly():
    x = torch.ones(2)
    with Recorder(lambda _: None) as recorder:
        recorder.add_input(x, "x")
        watched = weakref.ref(x + 1), weakref.ref(x)
        del x
        assert [ref() for ref in watched] == [None, None]


def test_a_recording_inside_another_keeps_its_ops_to_itself():
    def function(x, y):
        return (F.gelu(x).tanh() * y,)

    inner = []
    x = torch.randn(3, requires_grad=True)
    outer = trace(lambda y: inner.append(record(function, x, y)) or y.cos(), torch.randn(3))
    assert packets(outer) == ["cos"]
    assert packets(inner[0].graph) == ["gelu", "tanh", "mul"]
    x, y = torch.randn(3, requires_grad=True), torch.randn(3)
    assert len(inner[0].inputs) == 2
    assert_close(evaluate(inner[0].graph, x, y), function(x, y))
