"""Set-up for every test: a private kernel cache, the verifier after each pass, two threads and a fixed seed."""

import gc
import os
import tempfile

import pytest

_cache = tempfile.TemporaryDirectory(prefix="sferic-tests-")
os.environ.setdefault("SFERIC_CACHE_DIR", _cache.name)
os.environ["SFERIC_VERIFY"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "2")  # claims and scratch memory depend on it
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # test workers share their cores


@pytest.fixture(autouse=True)
def _seed():
    import torch

    torch.manual_seed(0)


@pytest.fixture
def no_collector():
    """Python's cycle collector is off, so that whatever dies has been freed by its reference count."""
    gc.disable()
    yield
    gc.enable()
