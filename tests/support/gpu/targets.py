"""Where a GPU test runs: on the GPU if there is one, and else on the CPU, through what stands in for the launch."""

import functools
import importlib

import pytest
import torch

from sferic.registry import discovery

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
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
    entry = discovery.find(name)
    return pytest.skip(reason) if (reason := entry.unavailable()) else entry.executor
