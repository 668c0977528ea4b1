"""Capture and replay."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import sferic
from sferic.runtime.cuda_graphs import capture
from tests.support.gpu.graphs import counts, graphed, randn
from tests.support.gpu.targets import executor, needs_cuda

pytestmark = needs_cuda


@pytest.fixture
def copied(monkeypatch):
    """The addresses that are copied into a capture or out of it."""
    addresses, real = set(), capture._copy

    def note(pairs):
        pairs = list(pairs)
        addresses.update(source.data_ptr() for _, source in pairs)
        real(pairs)

    monkeypatch.setattr(capture, "_copy", note)
    return addresses


def twins():
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4)).to("cuda")
    return model, copy.deepcopy(model)


def assert_same_gradients(model, twin):
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])


def test_outputs_that_the_user_holds_never_change(regions):
    def function(x):
        return x.sin() * 2, x.T.cos()

    compiled = graphed(function)
    inputs = [randn(3, 5) for _ in range(6)]
    results = [compiled(x) for x in inputs]
    torch.testing.assert_close(results, [function(x) for x in inputs], check_stride=True)
    assert counts(regions) == [(1, 4)]


def test_a_region_with_no_inputs(regions):
    def function():
        return torch.rand(4, device="cuda") + torch.arange(4, device="cuda")

    compiled = graphed(function)
    draws = []
    for f in (compiled, function):
        torch.manual_seed(1)
        draws.append([f() for _ in range(5)])
    torch.testing.assert_close(*draws)  # neither the warm-up nor the capture took a draw of its own
    assert counts(regions) == [(1, 3)]
    assert not sferic.graphs(compiled)["cuda_graphs"].nodes[0].args


@pytest.mark.parametrize("library", ["torch", "triton", "cupy"])
def test_parameters_are_never_copied_in_forward_or_backward_and_nor_is_what_is_saved(library, regions, copied):
    model, twin = twins()
    compiled = graphed(model, [library if library == "torch" else executor(library)])
    for _ in range(6):
        copied.clear()
        x, upstream = randn(5, 8), randn(5, 4)
        for network in (compiled, twin):
            network(x).backward(upstream)
            with torch.no_grad():
                for parameter in network.parameters():
                    parameter -= 0.01 * parameter.grad
        assert_same_gradients(model, twin)
    assert counts(regions) == [(1, 4), (1, 4)]
    assert copied.isdisjoint(parameter.data_ptr() for parameter in model.parameters())
    assert len(copied) == len({x, "the output", upstream, *model.parameters()})  # the last are the gradients


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_trains_inside_one_region_each_way(dtype, regions):
    def function(q, k):
        return nn.functional.scaled_dot_product_attention(q * 2, k, k, is_causal=True)

    compiled = graphed(function)
    for _ in range(5):
        inputs = [randn(2, 2, 16, 32, dtype=dtype, requires_grad=True) for _ in range(2)]
        got, want = (torch.autograd.grad(f(*inputs).sin().sum(), inputs) for f in (compiled, function))
        torch.testing.assert_close(got, want, rtol=0.03, atol=0.1 if dtype == torch.bfloat16 else 1e-4)
    assert [captures for captures, _ in counts(regions)] == [1, 1]


def test_static_marks_survive_every_pass_into_backward():
    model, _ = twins()
    compiled = graphed(model)
    compiled(randn(5, 8))
    stages = sferic.graphs(compiled)
    assert {"cuda_graphs", "finish.forward", "finish.backward"} <= stages.keys()
    for name, graph in stages.items():
        captured = [node.op.graph for node in graph.nodes if node.op.name == "region.cuda_graph"]
        assert len(captured) == name.startswith("finish.")
        for inputs in (inner.inputs for inner in (graph, *captured)):
            weights = [value for value in inputs if value.shape == (4, 16)]
            assert [value.tensor.static for value in weights] == [True], name
            assert not any(value.tensor.static for value in inputs if value.shape[0] == 5), name


def test_a_moved_parameter_is_captured_again(regions):
    model, twin = twins()
    compiled = graphed(model)
    old = model[0].weight.data
    with torch.no_grad():
        for call in range(8):
            if call == 4:
                model[0].weight.data = randn(16, 8)
                twin[0].weight.copy_(model[0].weight)
                old.fill_(torch.nan)
            torch.testing.assert_close(compiled(x := randn(5, 8)), twin(x))
    assert sferic.stats(compiled).traces == 1
    assert counts(regions) == [(2, 6)]


def test_two_forwards_before_one_backward(regions):
    model, twin = twins()
    compiled = graphed(model)
    for _ in range(5):
        first, second = randn(5, 8), randn(5, 8)
        for network in (compiled, twin):
            network.zero_grad()
            (network(first) * network(second).sin()).sum().backward()
        assert_same_gradients(model, twin)
    assert counts(regions) == [(2, 8), (2, 8)]


def test_a_retained_graph_keeps_its_capture_until_it_is_dropped(regions):
    model, twin = twins()
    compiled = graphed(model)
    for _ in range(3):
        compiled(randn(5, 8))
    x = randn(5, 8)
    kept = [network(x).square().sum() for network in (compiled, twin)]
    for _ in range(2):
        for loss in kept:
            loss.backward(retain_graph=True)
        compiled(randn(5, 8))
    assert_same_gradients(model, twin)
    assert len(regions[0].table) == 2


def test_a_marked_cache_is_written_in_place_once_for_each_call(regions, copied):
    def append(cache, length, new):
        cache.index_copy_(0, length, new.exp())
        length += 1
        return cache.sum(0)

    states = [(torch.zeros(6, 4, device="cuda"), torch.zeros(1, dtype=torch.long, device="cuda")) for _ in range(2)]
    cache, length = map(sferic.mark_static, states[0])
    compiled = graphed(append)
    for _ in range(6):
        new = randn(1, 4)
        torch.testing.assert_close(compiled(cache, length, new), append(*states[1], new))
        torch.testing.assert_close(*states)
        assert (cache._version, length._version) == tuple(tensor._version for tensor in states[1])
    assert counts(regions) == [(1, 4)]
    assert len(copied & {cache.data_ptr(), length.data_ptr()}) == 0
    ops = [node.op.packet for node in sferic.graphs(compiled)["finish"].walk()]
    assert "aten.index_copy_" in ops
    assert "aten.copy_" not in ops


def test_a_write_to_an_ordinary_input_stays_outside_and_the_reason_is_given(regions):
    def function(x, total):
        x.mul_(2)
        total += x.sum()

    compiled, total, expected = graphed(function), sferic.mark_static(torch.zeros((), device="cuda")), 0
    for _ in range(4):
        x = randn(5)
        doubled = x * 2
        expected += doubled.sum()
        compiled(x, total)
        torch.testing.assert_close((x, total), (doubled, expected))
    assert counts(regions) == [(1, 2)]
    assert "mark_static" in str(sferic.explain(compiled))


def test_batch_norm_updates_its_buffers_once_for_each_call(regions):
    model = nn.BatchNorm1d(4).to("cuda")
    twin, compiled = copy.deepcopy(model), graphed(model)
    for _ in range(5):
        x = randn(6, 4)
        for network in (compiled, twin):
            network(x).sin().sum().backward()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert_same_gradients(model, twin)
    assert all(replays for _, replays in counts(regions))


@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x[:, 1::2], lambda x: x[0].expand(3, -1), lambda x: x.unfold(1, 3, 1)]
)
def test_inputs_keep_their_strides_and_alignment(view, regions):
    def function(x):
        return x.cos() + x

    compiled = graphed(function)
    for _ in range(4):
        x = view(randn(4, 6))
        torch.testing.assert_close(compiled(x), function(x), check_stride=True)
    ((recorded,),) = regions[0].table._by_key.values()
    (buffer,) = recorded._buffers.values()
    assert (buffer.stride(), buffer.data_ptr() % 16) == (x.stride(), x.data_ptr() % 16)


def test_each_size_and_number_has_a_capture_of_its_own(regions):
    compiled = graphed(lambda x, scale: x * scale, dynamic=True)
    for _ in range(3):
        for length, scale in ((3, 0.5), (4, 0.5), (4, 1.5)):
            torch.testing.assert_close(compiled(x := randn(length), scale), x * scale)
    assert counts(regions) == [(3, 5)]


def test_a_lazy_conjugate_passes_from_one_region_to_the_next(regions):
    def function(x, weight):
        made, given = (x * 2).conj(), weight.conj()
        product = made @ given
        return made * given + product if x.abs().sum() > 0 else x

    compiled, weight = graphed(function), sferic.mark_static(randn(3, 3, dtype=torch.cfloat))
    for _ in range(4):
        torch.testing.assert_close(compiled(x := randn(3, 3, dtype=torch.cfloat), weight), function(x, weight))
    assert counts(regions) == [(1, 2), (1, 2)]


def test_a_check_cuts_the_graph_in_two_and_a_miss_writes_nothing(regions):
    def function(x, calls):
        y = x.exp()
        if x.sum() > 0:
            calls += 1
            return y * 2
        return -y

    compiled, calls = graphed(function), sferic.mark_static(torch.zeros(1, device="cuda"))
    for sign in (1, 1, 1, 1, -1, 1):
        x = randn(4).abs() * sign
        torch.testing.assert_close(compiled(x, calls), function(x, torch.zeros_like(calls)))
    assert calls.item() == 5
    assert all(replays >= 2 for _, replays in counts(regions[:2]))


def test_captures_keep_no_parameter_alive(regions):
    model, _ = twins()
    compiled = graphed(model)
    for _ in range(5):
        compiled(randn(5, 8)).sum().backward()
    memory = weakref.ref(model[3].weight.untyped_storage())
    del model, compiled
    gc.collect()
    assert regions[1].table.replays
    assert memory() is None


@torch.library.custom_op("sferic_tests::scale_by_first", mutates_args=())
def scale_by_first(x: torch.Tensor) -> torch.Tensor:
    return x * x[0].item()


@pytest.mark.parametrize("draws", [False, True])
def test_an_op_that_waits_for_the_gpu_unannounced_is_reported_and_leaves_torch_in_working_order(draws):
    if draws and "2.12" <= torch.__version__ < "2.14":
        pytest.skip("here a capture that draws can't refuse a wait")

    def function(x):
        return scale_by_first(x.sin() + (torch.rand_like(x).floor() if draws else 0))

    compiled, other = graphed(function, strict=False), graphed(torch.cos)
    with pytest.warns(sferic.SfericWarning, match="the capture failed") as caught:
        for _ in range(4):
            torch.testing.assert_close(other(x := randn(3)), x.cos())
            torch.testing.assert_close(compiled(x), function(x))
    assert sum(warning.category is sferic.SfericWarning for warning in caught) == 1
    assert "the capture failed" in str(sferic.explain(compiled))
    torch.cuda.empty_cache()


WAITS = {
    "searchsorted": lambda x: torch.searchsorted(x.detach(), x.detach(), sorter=x.argsort()) * x,
    "linspace": lambda x: torch.linspace(x.detach()[0], 1, 6, device="cuda") * x,
    "masked_scatter": lambda x: x.masked_scatter(x > 0, x.exp()),
    "segment_reduce": lambda x: torch.segment_reduce(x, "sum", lengths=torch.full((2,), 3, device="cuda")).sin(),
}


@pytest.mark.parametrize("name", WAITS)
def test_an_op_whose_tags_hide_that_it_waits_stays_outside(name, regions):
    compiled = graphed(WAITS[name])
    for _ in range(4):
        x = randn(6, requires_grad=True)
        got, want = ((y := f(x), *torch.autograd.grad(y.sum(), x)) for f in (compiled, WAITS[name]))
        torch.testing.assert_close(got, want)
    assert any(replays for _, replays in counts(regions))


def test_other_threads_may_wait_for_the_gpu_while_a_new_cache_is_captured(regions):
    compiled, seen = graphed(torch.sin), []
    first, second = (sferic.mark_static(randn(4)) for _ in range(2))
    for _ in range(3):
        compiled(first)
    run = regions[0]._run

    def run_while_another_waits(*args):
        with ThreadPoolExecutor(1) as other:
            seen.append(other.submit(first.tolist).result())
        return run(*args)

    regions[0]._run = run_while_another_waits
    torch.testing.assert_close(compiled(second), second.sin())
    assert seen == [first.tolist()]
    assert counts(regions) == [(2, 2)]


def test_mark_static_refuses_what_is_no_tensor():
    with pytest.raises(TypeError, match="takes a tensor"):
        sferic.mark_static([1.0])
