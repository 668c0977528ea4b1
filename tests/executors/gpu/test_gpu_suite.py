"""The executor suite on each GPU executor. With a GPU it launches for real."""

import pytest

import sferic.testing
from tests.support.gpu.cases import ALL_CASES
from tests.support.gpu.targets import DEVICE, executor

# All that Triton and CuPy may leave to torch: the count of a mask, and a write that can't be made in place.
LEFT_TO_TORCH = {"size_from_data", "write_of_own_transpose"}
DECLINED_BY_NVFUSER = {"arithmetic_int16", "arithmetic_int8", "arithmetic_uint8", "vectors_of_a_lookup"}


# Building CUDA C for the host is slow, so `make test` takes a quarter of the cases, and `make test-slow` the rest.
RUNS = [
    pytest.param(library, name, marks=[pytest.mark.slow] if library == "cupy" and at % 4 else [])
    for library in ("triton", "cupy", "nvfuser")
    for at, name in enumerate(ALL_CASES)
]


@pytest.mark.parametrize(("library", "name"), RUNS)
def test_against_eager(library, name):
    if DEVICE == "cuda" and ALL_CASES[name].raises:
        pytest.skip("on a GPU this is a device-side assert, as in eager, and it would end every later test")
    outcome = sferic.testing.check(executor(library), ALL_CASES[name], DEVICE)
    if library == "nvfuser":
        assert bool(outcome.claimed) == (name not in DECLINED_BY_NVFUSER)
    else:
        assert outcome.claimed
        left = [node for node in outcome.left if node.op.name != "autograd.placeholder"]
        assert bool(left) == (name in LEFT_TO_TORCH), left
