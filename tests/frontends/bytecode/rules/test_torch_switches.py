"""A program follows the switches by which torch chooses its kernels, though the function never reads them."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import sferic
from tests.support.gpu.graphs import counts, graphed, note_regions, randn
from tests.support.gpu.targets import needs_cuda

FLASH, EFFICIENT = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
CUDNN, MATH = SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH


@contextlib.contextmanager
def switched(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


def deterministic():
    return switched(torch.use_deterministic_algorithms, True, False)


def attend(q, mask=None):
    return F.scaled_dot_product_attention(q, q, q, mask)


class Kernels(TorchDispatchMode):
    """Notes the arguments of each fused attention kernel."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "_scaled_dot_product" in op.name():
            self.calls[op.name().partition("::")[2]] = args
        return op(*args, **kwargs or {})


def kernels_of(function, *args):
    with Kernels() as kernels:
        function(*args)
    return kernels.calls


def compiled_kernels(fast):
    nodes = sferic.graphs(fast)["autograd.forward"].walk()
    return {node.op.name.split(".")[1] for node in nodes if "_scaled_dot_product" in node.op.name}


def follows_each(contexts, q):
    fast, chosen = sferic.compile(attend, executors=["torch"], strict=True), set()
    for context in contexts * 2:
        with context():
            expected = set(kernels_of(attend, q))
            fast(q)
            assert compiled_kernels(fast) == expected
            chosen.add(frozenset(expected))
    assert sferic.stats(fast).hits >= len(contexts)
    return chosen


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("function", [lambda x: x @ x, lambda _: torch.ones(2, 2) @ torch.ones(2, 2)])
def test_a_later_autocast_is_noticed(function, mode):
    fast = sferic.compile(function, executors=["torch"])
    with mode():
        for enabled in (False, False, True, True, False):
            x = torch.randn(2, 2)
            with torch.autocast("cpu", enabled=enabled):
                assert_close(fast(x), function(x))
    assert sferic.stats(fast).hits == 3


def test_training_on_the_cpu_follows_a_later_choice_of_kernel():
    contexts = [contextlib.nullcontext, lambda: sdpa_kernel(MATH)]
    assert len(follows_each(contexts, torch.randn(1, 2, 8, 8, requires_grad=True))) == 2


@needs_cuda
def test_training_on_cuda_follows_a_later_choice_order_or_deterministic_mode():
    contexts = [
        contextlib.nullcontext,
        *(lambda backend=backend: sdpa_kernel(backend) for backend in (FLASH, EFFICIENT, CUDNN, MATH)),
        lambda: sdpa_kernel([EFFICIENT, FLASH, CUDNN, MATH], set_priority=True),
        lambda: sdpa_kernel([FLASH, EFFICIENT, CUDNN, MATH], set_priority=True),
        deterministic,
    ]
    assert len(follows_each(contexts, randn(1, 2, 16, 64, dtype=torch.bfloat16, requires_grad=True))) == 4


def test_a_choice_that_leaves_no_kernel_raises_as_in_eager():
    fast, q = sferic.compile(attend), torch.randn(1, 2, 8, 8)
    fast(q)
    with sdpa_kernel(EFFICIENT), pytest.raises(RuntimeError, match="No viable backend"):
        fast(q)


def test_the_function_may_set_the_order_itself():
    def function(q):
        with sdpa_kernel([MATH, FLASH], set_priority=True):
            return attend(q)

    fast = sferic.compile(function, strict=True)
    for q in torch.randn(2, 1, 2, 8, 8):
        assert_close(fast(q), function(q))
    assert sferic.stats(fast).hits == 1


def test_a_second_derivative_of_the_kernel_that_the_caller_chose():
    fast, found = sferic.compile(attend, strict=True), []
    q = torch.randn(1, 2, 4, 8, requires_grad=True)
    for function in (attend, fast, fast):
        with sdpa_kernel(MATH):
            y = function(q)
        (grad,) = torch.autograd.grad(y.square().sum(), q, create_graph=True)
        found += torch.autograd.grad(grad.square().sum(), q)
    assert_close(found[2], found[0], rtol=1e-4, atol=1e-3)
    assert sferic.stats(fast).hits == 1


def test_nothing_is_built_under_switches_that_the_function_has_left_changed():
    def function(q):
        y = attend(q)
        torch.backends.cuda.enable_flash_sdp(False)
        return y

    fast, q = sferic.compile(function, executors=["torch"], strict=True), torch.randn(1, 2, 8, 8, requires_grad=True)
    for _ in range(2):
        with switched(torch.backends.cuda.enable_flash_sdp, True, True):
            fast(q)
    assert compiled_kernels(fast) == set(kernels_of(attend, q)) and sferic.stats(fast).hits == 1


def test_a_graph_that_is_called_directly_follows_the_choice_too():
    traced, q = sferic.compile(lambda q: attend(q)), torch.randn(1, 2, 8, 8, requires_grad=True)
    traced(q)
    fast = sferic.compile(sferic.graphs(traced)["captured"])
    fast(q)
    with sdpa_kernel(MATH):
        fast(q)
    assert not compiled_kernels(fast)


def test_the_math_kernel_keeps_to_16_bits_where_it_is_allowed_to():
    fast, q = sferic.compile(attend, strict=True), torch.randn(1, 2, 8, 8, dtype=torch.bfloat16, requires_grad=True)
    with sdpa_kernel(MATH):
        fast(q)
        with switched(torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp, True, False):
            assert all(torch.equal(fast(q), attend(q)) for _ in range(2))
    assert sferic.stats(fast).hits == 1


def test_a_product_in_reduced_precision_is_not_folded():
    def function(x):
        return x + torch.arange(4.0).view(2, 2) @ torch.ones(2, 2)

    for precision, is_folded in (("medium", False), ("highest", True)):
        with switched(torch.set_float32_matmul_precision, precision, "highest"):
            fast = sferic.compile(function, executors=["torch"])
            fast(torch.ones(2))
        assert ("aten.matmul" not in str(sferic.graphs(fast)["simplify"])) == is_folded


def with_lowest_value(q, k, v, mask, *args, **kwargs):
    bias = torch.where(mask, 0, torch.finfo(q.dtype).min).to(q.dtype)
    return torch.ops.aten.scaled_dot_product_attention(q, k, v, bias, *args, **kwargs)


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_cudnn_gets_the_mask_that_eager_gives_it(dtype, monkeypatch):
    if dtype is torch.float16:  # as in the versions of torch that keep infinity from cuDNN
        monkeypatch.setattr(F, "scaled_dot_product_attention", with_lowest_value)
    monkeypatch.setattr("sferic.ir._torch._masked_scores", {})
    q, mask = randn(1, 2, 16, 64, dtype=dtype, requires_grad=True), randn(1, 1, 16, 16) > 0
    whole = torch.ops.aten.scaled_dot_product_attention
    fast = sferic.compile(lambda q, mask: whole(q, q, q, mask), executors=["torch"], strict=True)
    with sdpa_kernel(CUDNN):
        (eager,) = kernels_of(attend, q, mask).values()
        fast(q, mask)
    (where,) = (node for node in sferic.graphs(fast)["autograd.forward"].nodes if node.op.name == "prims.where")
    assert where.args[2] == eager[3].min().item()


@needs_cuda
def test_grouped_keys_are_left_repeated_for_a_kernel_that_needs_it():
    def function(q, k):
        k = k.repeat_interleave(2, 1)
        return F.scaled_dot_product_attention(q, k, k)

    fast = sferic.compile(function, executors=["torch"], strict=True)
    with sdpa_kernel(EFFICIENT):
        for _ in range(2):
            q, k = randn(1, 4, 16, 64, dtype=torch.half), randn(1, 2, 16, 64, dtype=torch.half)
            assert_close(fast(q, k), function(q, k))
    assert sferic.stats(fast).hits == 1


@needs_cuda
@pytest.mark.parametrize(
    "context",
    [
        lambda: torch.backends.cudnn.flags(enabled=True, deterministic=True),
        lambda: switched(torch.set_float32_matmul_precision, "high", "highest"),
        lambda: switched(
            lambda value: setattr(torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", value),
            False,
            True,
        ),
    ],
)
def test_a_cuda_graph_is_not_replayed_under_other_switches(context, monkeypatch):
    regions, fast, x = note_regions(monkeypatch), graphed(lambda x: x @ x), randn(4, 4)
    for _ in range(3):
        fast(x)
    ((_, replays),) = counts(regions)
    with context():
        fast(x)
    assert counts(regions)[0][1] == replays > 0
