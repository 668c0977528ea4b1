"""One capture for many sizes."""

import pytest
import torch
import torch.nn.functional as F

import sferic
from sferic.runtime.cuda_graphs.indirect import FEW_SIZES
from tests.support.gpu.graphs import counts, graphed, randn
from tests.support.gpu.targets import executor, needs_cuda

pytestmark = needs_cuda
slow = pytest.mark.slow
UNREPLAYED = FEW_SIZES + 1  # of the calls that a symbolic variant serves: those of exact sizes, and a warm-up


def grow(past, new):
    return torch.cat([past, new * 2], 1)


@pytest.mark.parametrize("library", ["triton", pytest.param("cupy", marks=slow)])
def test_a_growing_tensor_is_neither_copied_nor_overwritten(library, regions):
    compiled, got, want = graphed(grow, [executor(library)]), [randn(2, 2, 8)], []
    for _ in range(10):
        new = randn(2, 1, 8)
        want.append(grow(got[-1], new))
        got.append(compiled(got[-1], new))
    torch.testing.assert_close(got[1:], want, check_stride=True)
    assert counts(regions)[-1] == (1, 8 - UNREPLAYED)


@slow
def test_attention_over_a_growing_cache_gets_a_capture_for_each_power_of_four(regions):
    def step(keys, new):
        keys = torch.cat([keys, new], 2)
        return keys, F.scaled_dot_product_attention(new, keys, keys)

    compiled = graphed(step, [executor("triton")])
    for length in (*range(2, 10), 63, 64, 65, 66, 255, 256, 257, 700, 1024, 3, 300):
        inputs = randn(1, 2, length, 16), randn(1, 2, 1, 16)
        torch.testing.assert_close(compiled(*inputs), step(*inputs), rtol=1e-4, atol=1e-5)
    assert counts(regions)[-1] == (3, 17 - UNREPLAYED - 2)


@slow
@pytest.mark.parametrize("library", ["triton", "cupy"])
def test_numbers_and_sums_follow_the_table(library, regions):
    def function(x, scale, shift):
        return (x * scale + shift).softmax(1), x.sum(0)

    compiled = graphed(function, [executor(library)], dynamic=True)
    for at in range(9):
        inputs = randn(60 - 5 * at, 3 + 7 * at), 0.3 * at + 0.1, at + 2
        torch.testing.assert_close(compiled(*inputs), function(*inputs))
    assert counts(regions)[-1] == (1, 8 - UNREPLAYED)


@slow
def test_a_slice_of_a_static_cache_is_written_at_each_new_position(regions):
    def step(cache, new, position):
        cache[:, :, position : position + 1] = new * 2
        filled = cache[:, :, : position + 1]
        return F.scaled_dot_product_attention(new, filled, filled)

    compiled, cache = graphed(step, [executor("triton")]), sferic.mark_static(randn(1, 2, 40, 16))
    twin = cache.clone()
    for position in range(2, 12):
        new = randn(1, 2, 1, 16)
        torch.testing.assert_close(compiled(cache, new, position), step(twin, new, position), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(cache, twin)
    assert counts(regions)[-1] == (1, 8 - UNREPLAYED)


@slow
def test_an_unaligned_tensor_is_not_replayed_with_aligned_kernels(regions):
    compiled = graphed(grow, [executor("triton")])
    for length in range(2, 10):
        compiled(randn(2, length, 8), randn(2, 1, 8))
    before, inputs = counts(regions), (randn(2 * 5 * 8 + 1)[1:].view(2, 5, 8), randn(2, 1, 8))
    torch.testing.assert_close(compiled(*inputs), grow(*inputs))
    assert counts(regions) == before


@slow
def test_replays_that_wait_on_the_stream_keep_their_own_sizes(regions):
    compiled, inputs = graphed(grow, [executor("triton")]), [(randn(2, n, 8), randn(2, 1, 8)) for n in range(2, 14)]
    results = [compiled(*each) for each in inputs[:8]]
    torch.cuda._sleep(10**7)
    results += [compiled(*each) for each in inputs[8:]]
    torch.testing.assert_close(results, [grow(*each) for each in inputs])
    assert counts(regions)[-1] == (1, 10 - UNREPLAYED)


def test_a_torch_op_on_what_varies_needs_a_capture_for_each_size(regions):
    compiled = graphed(grow)
    for length in range(2, 10):
        inputs = randn(2, length, 8), randn(2, 1, 8)
        torch.testing.assert_close(compiled(*inputs), grow(*inputs))
    assert counts(regions)[-1] == (0, 0)
