"""Users' own Triton kernels: on CUDA tensors where there are any, and else in Triton's interpreter."""

import os
import re
import subprocess
import sys
import warnings
import zlib
from pathlib import Path

import pytest
import torch

import sferic
from sferic.ir import parse
from tests.support import standin
from tests.support.eager import assert_call_matches, follow_eager, served, serves, without_kernels
from tests.support.gpu.graphs import counts, graphed, note_regions
from tests.support.gpu.targets import DEVICE, needs_cuda

triton = pytest.importorskip("triton")
tl = triton.language
jit = triton.jit if DEVICE == "cuda" else pytest.importorskip("triton.runtime.interpreter").InterpretedFunction
builds_many = pytest.mark.slow if standin.is_active() else lambda test: test


@jit
def scale(source, target, n, factor, BLOCK: tl.constexpr = 8):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, factor * tl.load(source + at, at < n), at < n)


@jit
def negate(x):
    return -x


@jit
def accumulate(source, target, bias, THEN: tl.constexpr, KIND: tl.constexpr):
    at = tl.arange(0, 4)
    value = tl.load(source + at).to(KIND).to(tl.float32)
    if bias is not None:
        value += tl.load(bias + at)
    tl.store(target + at, tl.load(target + at) + THEN(value))


@jit
def store_through(table, like):
    tl.store(tl.load(table).to(like.dtype), 7.0)


def randn(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options)


def scaled(x, factor=2.0, kernel=scale):
    out, n = torch.empty_like(x), x.numel()
    kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, out, n, factor)
    return out


def tuned(kernel, configs, **options):
    """Each round of tuning makes the next config win."""
    times = iter([0, 1, 1, 0] * 50)
    return triton.autotune(configs, ["n"], do_bench=lambda call, quantiles: call() or [next(times)], **options)(kernel)


def ops(fast):
    return [node.op.name for node in list(sferic.graphs(fast).values())[-1].walk()]


@builds_many
def test_a_launch_is_one_node_that_serves_every_size_and_number_with_no_copy():
    def function(x, factor):
        return scaled(x.sin(), factor) + 1

    fast = follow_eager(function, [(randn(n), n / 4) for n in (5, 9, 17, 30, 8)], hits=3, traces=2)
    (node,) = [node for node in next(iter(sferic.graphs(fast).values())).nodes if node.op.name == "triton.launch"]
    assert node.source.file == __file__
    assert len(node.inputs) - len(node.writes) == 2  # the factor and the source are only read
    assert "memory.apply_" in ops(fast) and "memory.apply" not in ops(fast)


def test_the_printed_graph_parses_and_runs():
    fast = serves(lambda x: scaled(x[1:]), [randn(n) for n in (5, 9, 12)], traces=2)
    graphs = list(sferic.graphs(fast).values())
    assert all(parse(str(graph)) == graph for graph in graphs)
    x = randn(20)
    torch.testing.assert_close(without_kernels(parse(str(graphs[0])))(x), 2 * x[1:])
    with pytest.raises(sferic.SfericError, match="needs Triton's elsewhere"):
        without_kernels(parse(re.sub(r'"[\w.]+\.scale"', '"elsewhere"', str(graphs[0]))))(x)


def in_place(x, y):
    before = x + 1
    scale[(2,)](x, x, 12, 3.0)
    return before, x + y


def after_a_counted_write(x, y):
    x.add_(y)
    scale[(2,)](x, x, 12, 3.0)


def into_a_view(x, y):
    out = x + y
    row = out[1].view_as(y[0])
    scale[(1,)](y[2], row, 4, 2.0)
    return out, row * 2


def past_the_end_of_views(x, y):
    out = torch.zeros_like(x)
    scale[(1,)]((x * y)[0, 1:2], out.view(-1)[2], 8, 2.0)
    return out


def between_views_of_one_tensor(x, y):
    first, _, last = (x + y).unbind()
    scale[(1,)](first, last, 4, 2.0)
    scale[(1,)](x[0], x[1], 4, 5.0)
    return last


def in_memory_order(x, y):
    out = torch.empty(12, device=x.device)
    scale[(2,)]((x.T.contiguous() + 1).T * 2, out, 12, 1.0)
    return out


def twice_on_equal_tensors(x, y):
    first, second = torch.zeros(4, device=x.device), torch.zeros(4, device=x.device)
    accumulate[(1,)](x, first, None, negate, tl.int32)
    accumulate[(1,)](x, first, y, THEN=negate, KIND=tl.float32, num_warps=2)
    return first, second


def by_run(x, y):
    scale.run(x, y, n=12, factor=2.0, BLOCK=16, grid=(1, 1), warmup=False)


@builds_many
@pytest.mark.parametrize(
    "function",
    [
        in_place,
        after_a_counted_write,
        into_a_view,
        past_the_end_of_views,
        between_views_of_one_tensor,
        in_memory_order,
        twice_on_equal_tensors,
        by_run,
    ],
)
def test_a_kernel_sees_and_changes_the_memory_that_it_does_in_eager(function):
    follow_eager(function, [(randn(3, 4), randn(3, 4)) for _ in range(3)], hits=2)


def test_an_input_is_written_where_it_lies():
    def function(cache, row):
        scale[(1,)](row, cache[2], 4, 2.0)

    fast = serves(function, [(randn(5, 4), randn(4)) for _ in range(2)], traces=1)
    assert "memory.apply_" in ops(fast) and "aten.copy_.default" not in ops(fast)


def test_a_kernel_reaches_past_an_input_that_is_part_of_a_larger_tensor():
    def function(part, count):
        part.mul_(2)
        out = torch.zeros(8, device=part.device)
        scale[(1,)](part, out, count, 1.0)
        scale[(1,)](out, part, count, 3.0)
        return out + 1

    fast = without_kernels(function, strict=True)
    for length in (4, 4, 8, 8, 8, 8, 8):
        got = randn(length)
        want = got.clone()
        torch.testing.assert_close((fast(got[:4], length), got), (function(want[:4], length), want))
    assert sferic.stats(fast).hits >= 3


def test_a_failed_check_leaves_no_write_behind():
    def function(x):
        scale[(1,)](x, x, 4, -2.0)
        return x + 1 if x.sum() > 0 else x - 1

    serves(function, [randn(4).abs() * sign for sign in (1, -1, 1, -1, -1, 1)], traces=2)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = scaled(x, 3.0)
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx, grad):
        return scaled(grad.contiguous(), 3.0) * ctx.saved_tensors[0]


@builds_many
def test_inside_a_function_with_its_own_gradient():
    calls = [(randn(n, 4), randn(4, 4, requires_grad=True)) for n in (2, 3, 5, 4)]
    follow_eager(lambda x, weight: Scale.apply((x @ weight).tanh()).sin(), calls, hits=2)


def test_autograd_sees_nothing_of_a_direct_launch():
    def function(x):
        y = x + 1
        scale[(1,)](y, y, 4, 3.0)
        return y * y, scaled(x)

    serves(function, [randn(4, requires_grad=True) for _ in range(3)], traces=1)


def test_a_write_to_what_backward_reads_changes_the_gradient_as_in_eager():
    def function(x):
        y = x.exp()
        scale[(1,)](y, y, 4, 3.0)
        return y

    with pytest.warns(sferic.SfericWarning, match="backward may read"):
        follow_eager(function, [randn(4, requires_grad=True) for _ in range(3)], hits=0)


@builds_many
def test_heuristics_follow_sizes_and_outside_state():
    extra = [1.0]
    values = {"BLOCK": lambda args: triton.next_power_of_2(args["n"]), "factor": lambda args: extra[0]}
    kernel = triton.heuristics(values)(scale)

    def function(x):
        out = torch.empty_like(x)
        kernel[(1,)](x, out, len(x))
        return out

    fast = serves(function, [randn(n) for n in (5, 6, 7, 8, 9, 16, 12)], traces=3)
    extra[0] = 4.0
    assert_call_matches(function, fast, randn(12))


@builds_many
def test_an_autotuner_tunes_for_new_sizes_with_no_new_trace():
    inner = triton.heuristics({"BLOCK": lambda args: args["num_warps"] * 4})(scale)
    plain = tuned(scale, [triton.Config({"BLOCK": 4}), triton.Config({"BLOCK": 16})])
    nested = tuned(inner, [triton.Config({"factor": 2.0}, num_warps=1), triton.Config({"factor": 2.0}, num_warps=4)])

    def function(x):
        out, n = torch.zeros_like(x), len(x)
        nested[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](scaled(x, 3.0, plain), out, n)
        return out

    fast = without_kernels(function)
    for n in (9, 10):
        fast(randn(n))
    for n in (20, 33, 20, 18):
        x = randn(n)
        torch.testing.assert_close(served(fast, x), 6 * x)
    assert len(plain.cache) == 5 and len(set(plain.cache.values())) == len(set(nested.cache.values())) == 2


@builds_many
def test_an_error_of_a_kernel_is_eagers():
    def function(x, block):
        out = torch.zeros_like(x)
        scale[(1,)](x, out, 2, 2.0, BLOCK=block)
        return out

    fast = serves(function, [(randn(4), block) for block in (2, 4, 8)], traces=2)
    with warnings.catch_warnings(action="ignore", category=sferic.SfericWarning):
        assert assert_call_matches(function, fast, randn(4), 3)


def test_launches_on_both_sides_of_an_opaque_call_stay_nodes():
    def function(x):
        y = scaled(x.sin())
        factor = zlib.crc32(b"abc") % 5 + 0.5
        scale[(1,)](y, y, 4, factor)
        return y + 1

    fast = follow_eager(function, [randn(4) for _ in range(5)], hits=2, executors=["torch"])
    assert "memory.apply" in " ".join(ops(fast)) and "Function.run" not in str(sferic.explain(fast))


def test_a_launch_that_no_node_describes_is_an_opaque_call():
    hooked = tuned(scale, [triton.Config({"BLOCK": 8}, pre_hook=lambda args: args["source"].add_(1))])
    target = torch.zeros(1, device=DEVICE)
    table = torch.tensor([target.data_ptr()], device=DEVICE)

    def through_a_table(x):
        target.fill_(1)
        store_through[(1,)](table, x)
        return x + target

    def overlapping(x, y):
        scale[(1,)](x, y, 4, 2.0)

    memory = randn(4)
    for function in (through_a_table, lambda x: scaled(x, 2.0, hooked)):
        follow_eager(function, [randn(4) for _ in range(5)], executors=["torch"])
    fast, want = without_kernels(overlapping), memory * 64
    for view in (slice(None), slice(None, None, 2)):
        for _ in range(3):
            fast(memory[:], memory[view])
    torch.testing.assert_close(memory, want)


@needs_cuda
def test_a_launch_is_captured_with_the_ops_around_it(monkeypatch):
    regions = note_regions(monkeypatch)
    kernel = tuned(scale, [triton.Config({"BLOCK": 4}), triton.Config({"BLOCK": 16})])
    total, want = sferic.mark_static(torch.zeros(4, device="cuda")), torch.zeros(4, device="cuda")

    def function(x, total):
        y = scaled(x.sin(), 2.0, kernel)
        accumulate[(1,)](y, total, None, negate, tl.float32)
        return y + total.sum()

    fast = graphed(function)
    for _ in range(6):
        x = randn(10)
        torch.testing.assert_close((fast(x, total), total), (function(x, want), want))
    assert counts(regions) == [(1, 4)] and total._version == want._version
    assert [node.op.name for node in sferic.graphs(fast)["cuda_graphs"].nodes] == ["region.cuda_graph"]


@needs_cuda
def test_a_capture_doesnt_hide_what_lies_between_an_inputs_elements():
    fast = graphed(lambda x: scaled(x) + 1)
    for _ in range(4):
        x = randn(8)
        torch.testing.assert_close(fast(x[::2]), 2 * x[:4] + 1)


@needs_cuda
def test_a_forward_with_a_launch_is_captured_in_training(monkeypatch):
    regions = note_regions(monkeypatch)
    calls = [(randn(3, 4), randn(4, 4, requires_grad=True)) for _ in range(5)]
    options = {"executors": ["torch"], "cuda_graphs": True}
    follow_eager(lambda x, weight: Scale.apply((x @ weight).tanh()).sin(), calls, hits=4, **options)
    assert any(replays for _, replays in counts(regions))


@pytest.mark.slow
def test_the_manuals_example_runs_in_tritons_interpreter(tmp_path):
    page = (Path(__file__).parents[4] / "docs" / "gpu.md").read_text()
    (tmp_path / "example.py").write_text(re.search(r"(?s)```py\n(.*?)```", page)[1])
    subprocess.run([sys.executable, "example.py"], cwd=tmp_path, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


def test_a_launch_writes_once_in_a_call_that_is_traced_for_a_users_pass():
    def function(x, total):
        accumulate[(1,)](x, total, None, negate, tl.float32)

    x, total = randn(4), torch.zeros(4, device=DEVICE)
    without_kernels(function, transforms=[lambda graph: graph])(x, total)
    assert total.equal(-x)
