"""Launches through the real libraries: arguments, streams, threads, timing, huge tensors and device-side asserts."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import sferic
import sferic.testing
from tests.support.gpu.cases import ALL_CASES
from tests.support.gpu.targets import DEVICE, PYTHON, executor, needs_cuda, needs_gpu

pytestmark = [needs_cuda, pytest.mark.parametrize("library", ["triton", "cupy"])]


def warmed(function, library, *inputs):
    compiled = sferic.compile(function, executors=[executor(library)], strict=True)
    for _ in range(2):
        compiled(*inputs)
    assert sferic.stats(compiled).hits == 1
    return compiled


def test_the_grid_the_sizes_and_a_number_reach_the_kernel(library):
    def function(x, scale):
        return (x * scale).sum(0)

    compiled = sferic.compile(function, executors=[executor(library)], dynamic=True, strict=True)
    for rows, scale in ((700, 0.5), (900, 1.5)):
        x = torch.rand(rows, 24, device=DEVICE)
        torch.testing.assert_close(compiled(x, scale), function(x, scale))
    assert sferic.stats(compiled).hits == 1


def test_a_kernel_waits_for_the_work_before_it_on_the_current_stream(library):
    x = torch.zeros(4096, device=DEVICE)
    compiled = warmed(lambda x: x * 2 + 1, library, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        x.fill_(3)
        result = compiled(x)
    torch.cuda.synchronize()
    assert result.unique().tolist() == [7]


def test_a_thread_that_has_never_called_cuda_can_launch(library):
    x = torch.randn(64, 64, device=DEVICE)
    compiled = warmed(lambda x: x.softmax(1), library, x)
    with ThreadPoolExecutor(1) as pool:
        torch.testing.assert_close(pool.submit(compiled, x).result(), x.softmax(1))
    assert sferic.stats(compiled).hits == 2


@needs_gpu
def test_more_than_two_billion_elements(library):
    x = torch.randint(100, (2**19 + 3, 4096), dtype=torch.int8, device=DEVICE)
    compiled = warmed(lambda x: x - x.amax(1, keepdim=True), library, x)
    assert torch.equal(compiled(x), x - x.amax(1, keepdim=True))


@needs_gpu
def test_a_split_sum_gives_the_same_bits_on_every_run(library):
    x = torch.randn(2**24, device=DEVICE)
    compiled = warmed(torch.sum, library, x)
    assert len({compiled(x).item() for _ in range(20)}) == 1


@pytest.mark.slow
def test_tuning(library):
    sferic.testing.check(type(executor(library))(tune=True), ALL_CASES["row_over_many_warps"], DEVICE)


@pytest.mark.slow
def test_an_index_out_of_range_is_a_device_side_assert(library):
    program = f"""
import sferic, torch
f = sferic.compile(lambda w, ids: torch.nn.functional.embedding(ids, w) + 1, executors=["{library}"], strict=True)
for last in (1, 2, 9):
    f(torch.ones(5, 8, device="cuda"), torch.tensor([0, last], device="cuda"))
    print("served", sferic.stats(f).hits, flush=True)
    torch.cuda.synchronize()
"""
    executor(library)
    done = subprocess.run([*PYTHON, "-c", program], capture_output=True, text=True)
    assert "served 1" in done.stdout, done.stderr
    assert "device-side assert" in done.stderr
