"""A saved file holds the GPU's kernels, and `release_memory` drops CUDA graphs."""

import pytest
import torch
from torch.testing import assert_close

import sferic
from tests.support.gpu.targets import PYTHON, executor, needs_cuda
from tests.support.saving import one_warning, python, saved

pytestmark = needs_cuda

STEP = """
    def f(x):
        return (x.sin() * 2).softmax(-1)
    def check(fast, length):
        x = torch.randn(4, length, device="cuda", requires_grad=True)
        results = [(out := run(x), *torch.autograd.grad(out.square().sum(), x)) for run in (fast, f)]
        torch.testing.assert_close(*results)
"""
SAVE = """
    fast = sferic.compile(f, executors=[sys.argv[2]], cuda_graphs=True, dynamic=True)
    for length in 8, 8, 8, 2000:
        check(fast, length)
    assert sferic.save(fast, sys.argv[1]) == []
"""
LOAD = """
    import triton
    from triton.compiler import ASTSource
    from sferic.executors import cupy
    triton.knobs.cache.dir = sys.argv[3]
    ASTSource.make_ir = cupy.build_cubin = sferic.pipeline._run_passes = None
    if sys.argv[2] == "triton":  # the stand-in runs CuPy's kernels as C++, which it builds
        import os; os.environ["CC"] = "no-such-compiler"
    fast = sferic.load(sys.argv[1], f)
    for length in 8, 8, 8, 2000:
        check(fast, length)
    assert sferic.stats(fast).hits == 4 and f"{sys.argv[2]}: " in sferic.explain(fast)
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["triton", "cupy"])
def test_a_second_process_builds_no_kernel(name, tmp_path):
    executor(name)
    python(STEP + SAVE, tmp_path / "f", name, command=PYTHON)
    python(STEP + LOAD, tmp_path / "f", name, tmp_path / "triton", command=PYTHON, SFERIC_CACHE_DIR=tmp_path / "empty")


def test_another_gpu_gives_one_warning_and_a_trace(tmp_path, monkeypatch):
    x = torch.ones(4, device="cuda")
    path = saved(tmp_path / "f", torch.neg, (x,))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (99, 0))
    with one_warning("this process has a GPU of compute capability 99.0"):
        fast = sferic.load(path, torch.neg)
        assert_close(fast(x), -x)
    assert sferic.stats(fast).traces == 1


def test_released_cuda_graphs_are_captured_again():
    fast = sferic.compile(lambda x: x.sin() * 2 + 1, executors=["torch"], cuda_graphs=True)
    for _ in range(2):
        for x in torch.randn(4, 8, device="cuda"):
            assert_close(result := fast(x.clone()), x.sin() * 2 + 1)
        assert "1 captures" in sferic.explain(fast)
        sferic.release_memory()
        assert "0 captures" in sferic.explain(fast)
        assert_close(result, x.sin() * 2 + 1)
