"""The executor suite on each GPU executor. With a GPU it launches for real."""

import pytest

import sferic.testing
from tests.support.gpu.cases import ALL_CASES
from tests.support.gpu.targets import DEVICE, executor

# All that Triton and CuPy may leave to torch: the count of a mask, and a write that can't be made in place.
LEFT_TO_TORCH = {"size_from_data", "write_of_own_transpose"}
DECLINED_BY_NVFUSER = {"arithmetic_int16", "arithmetic_int8", "arithmetic_uint8", "vectors_of_a_lookup"}


@pytest.mark.parametrize("name", ALL_CASES)
@pytest.mark.parametrize("library", ["triton", "cupy", "nvfuser"])
def test_against_eager(library, name):
    if DEVICE == "cuda" and ALL_CASES[name].raises:
        pytest.skip("on a GPU this is a device-side assert, as in eager, and it would end every later test")
    outcome = sferic.testing.check(executor(library), ALL_CASES[name], DEVICE)
    if library == "nvfuser":
        assert bool(outcome.claimed) == (name not in DECLINED_BY_NVFUSER)
    else:
        assert outcome.claimed
        assert bool(outcome.left) == (name in LEFT_TO_TORCH), outcome.left
