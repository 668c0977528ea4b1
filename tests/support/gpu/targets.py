"""Where a GPU test runs: on CUDA tensors, of a GPU or of the stand-in, or else on the CPU, with no launch."""

import functools
import importlib
import sys

import pytest
import torch

from sferic import registry
from tests.support import standin

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PYTHON = standin.COMMAND if standin.is_active() else (sys.executable,)  # starts a process with the same device
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="it needs a GPU, or the stand-in: make test-standin")
needs_gpu = pytest.mark.skipif(DEVICE != "cuda" or standin.is_active(), reason="it needs a real GPU")
_ON_HOST = {
    "triton": ("triton", "interpreter", "Interpreted"),
    "cupy": ("sferic.executors.cupy", "shim", "Shimmed"),
    "nvfuser": ("nvfuser_direct", "evaluator", "Evaluated"),
}


@functools.cache
def on_host(name):
    """The executor of this name, made to run on CPU tensors. None if its library is missing."""
    library, module, kind = _ON_HOST[name]
    if importlib.util.find_spec(library) is None:
        return None
    return getattr(importlib.import_module(f"tests.support.gpu.{module}"), kind)()


def executor(name):
    """The executor of this name for `DEVICE`. Skips the test if there is none."""
    if DEVICE == "cpu":
        return on_host(name) or pytest.skip(f"the library of {name} is not installed")
    entry = registry.find(name)
    return pytest.skip(reason) if (reason := entry.unavailable()) else entry.executor
