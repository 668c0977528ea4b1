"""What the other GPU tests rely on in CUDA itself. The stand-in must pass these as a GPU does."""

import subprocess

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from tests.support import standin
from tests.support.gpu.targets import needs_cuda

pytestmark = needs_cuda
only_on_the_standin = pytest.mark.skipif(not standin.is_active(), reason="it is about the stand-in alone")
FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]


def with_gradients(function, inputs, device, dtype):
    leaves = [x.to(device, dtype).requires_grad_() for x in inputs]
    out = function(*leaves)
    upstream = torch.linspace(-1, 1, out.numel()).view(out.shape).to(out)
    return [x.cpu().double() for x in (out, *torch.autograd.grad(out, leaves, upstream))]


def assert_like_the_cpu(function, *shapes, dtype=torch.float32, backend=SDPBackend.MATH):
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    want = with_gradients(function, inputs, "cpu", torch.float64)
    with sdpa_kernel(backend):
        got = with_gradients(function, inputs, "cuda", dtype)
    assert_close(got, want, rtol=2e-2, atol=1e-2 if dtype == torch.float32 else 0.1)


def accumulate(x):
    target, places = x.clone().T, torch.tensor([0, 0, 2], device=x.device)
    return target.index_put_((places,), x[:3].sin(), accumulate=True)


LAYERS = {
    "linear": (F.linear, (5, 8), (4, 8), (4,)),
    "convolution": (F.conv2d, (2, 3, 6, 6), (4, 3, 3, 3), (4,)),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (8,), w, b), (5, 8), (8,), (8,)),
    "rms_norm": (lambda x, w: F.rms_norm(x, (8,), w, 1e-5), (5, 8), (8,)),
    "batch_norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True), (4, 3, 2, 2), (3,), (3,)),
    "softmax": (lambda x: x.softmax(1, dtype=torch.float32), (5, 8)),
    "power_of_a_number": (lambda x: F.logsigmoid(2**x), (5, 8)),
    "mask": (lambda x: x[x > 0], (5, 8)),
    "in_place": (accumulate, (4, 4)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", LAYERS)
def test_layers_have_numbers(name, dtype):
    assert_like_the_cpu(*LAYERS[name], dtype=dtype)


@pytest.mark.parametrize("backend", FUSED, ids=lambda backend: backend.name)
def test_fused_attention_has_numbers(backend):
    def causal(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=k.shape[1] < q.shape[1])

    def masked(q, k, v):
        mask = torch.arange(24, device=q.device).expand(9, 24) % 3 > 0
        return F.scaled_dot_product_attention(q, k, v, mask, scale=0.1)

    keys = (2, 4 if backend == SDPBackend.EFFICIENT_ATTENTION else 2, 9, 64)
    assert_like_the_cpu(causal, (2, 4, 9, 64), keys, keys, dtype=torch.bfloat16, backend=backend)
    if backend != SDPBackend.FLASH_ATTENTION:
        assert_like_the_cpu(masked, (1, 2, 9, 64), *[(1, 2, 24, 64)] * 2, dtype=torch.bfloat16, backend=backend)


@pytest.mark.parametrize("backend", FUSED, ids=lambda backend: backend.name)
def test_attention_drops_the_same_weights_in_backward(backend):
    q = torch.zeros(1, 1, 64, 64, device="cuda", dtype=torch.float16)
    v = torch.eye(64).to(q)[None, None].requires_grad_()
    with sdpa_kernel(backend):
        weights = F.scaled_dot_product_attention(q, q, v, dropout_p=0.5)
    assert 0.4 < (weights == 0).float().mean() < 0.6
    assert_close(torch.autograd.grad(weights, v, v.detach())[0], weights.mT)


def test_a_number_is_added_to_bfloat16_in_float32():
    x = torch.linspace(0.5, 1.5, 99).bfloat16()
    assert torch.equal((x.cuda() - 0.9).cpu(), (x.float() - 0.9).bfloat16())


def test_a_replay_reads_the_same_addresses_and_draws_as_eager_does():
    x, graph = torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x.add_(1) + torch.rand_like(x)
    assert not x.any()
    host_state = torch.get_rng_state()
    torch.cuda.manual_seed(1)
    got = [graph.replay() or y.clone() for _ in range(2)]
    torch.cuda.manual_seed(1)
    assert_close(got, [count + torch.rand_like(x) for count in (1, 2)])
    assert not torch.allclose(got[0] + 1, got[1])
    assert torch.equal(torch.get_rng_state(), host_state)


def test_work_behind_a_sleep_is_not_done_until_it_is_waited_for():
    x, seen, side = torch.ones(4, device="cuda"), torch.zeros(4).pin_memory(), torch.cuda.Stream()
    torch.cuda._sleep(10**9)
    x.mul_(3)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        seen.copy_(x, non_blocking=True)
    assert not seen.any()
    side.synchronize()
    assert seen.tolist() == [3] * 4


@only_on_the_standin
@pytest.mark.slow
def test_a_wait_ruins_a_capture():
    program = """
import pytest, torch
x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.stream(torch.cuda.Stream()):
    graph.capture_begin()
    with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
        torch.cuda.synchronize()
    with pytest.raises(RuntimeError, match="previous error during capture"):
        graph.capture_end()
"""
    subprocess.run([*standin.COMMAND, "-c", program], check=True)  # torch doesn't recover from this


@only_on_the_standin
def test_a_kernel_that_fails_or_has_no_numbers_is_an_error():
    x = torch.ones(2, 8, device="cuda")
    x.index_select(0, torch.tensor([5], device="cuda"))
    with pytest.raises(RuntimeError, match="device-side assert triggered: index out of range"):
        torch.cuda.synchronize()
    with pytest.raises(NotImplementedError, match="no numbers for aten::_thnn_fused_lstm_cell"):
        torch.ops.aten._thnn_fused_lstm_cell(x, x, x[:, :2])


@only_on_the_standin
def test_without_numbers_a_branch_goes_one_way():
    flags = torch.tensor([False, True], device="cuda")
    with standin.without_numbers():
        assert flags[0] and flags[1]
    assert not flags[0]


@only_on_the_standin
def test_activities_are_counted_at_any_size():
    with standin.without_numbers():
        x, graph = torch.empty(2**15, 2**15, device="cuda"), torch.cuda.CUDAGraph()
        x @ x
        with torch.cuda.graph(graph):
            x.clone().sin()
        with standin.activities() as found:
            x @ x
            graph.replay()
            x[0, 0].item()
    assert "gemm" in found[0].name
    replayed = [(activity.kind, activity.bytes) for activity in found if activity.is_replayed]
    assert replayed[:2] == [("copy", 2**32), ("kernel", 0)]
    assert [activity.kind for activity in found[-2:]] == ["copy", "wait"]
    assert torch.ones(3, device="cuda").sum().item() == 3
