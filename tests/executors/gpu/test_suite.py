"""The executor suite on each GPU executor. With CUDA tensors its kernels are built for the device, and launched."""

import pytest

import sferic.testing
from tests.support import standin
from tests.support.gpu.cases import ALL_CASES
from tests.support.gpu.targets import DEVICE, executor

# All that Triton and CuPy may leave to torch: the count of a mask, and a write that can't be made in place.
LEFT_TO_TORCH = {"size_from_data", "write_of_own_transpose"}
DECLINED_BY_NVFUSER = {"arithmetic_int16", "arithmetic_int8", "arithmetic_uint8", "vectors_of_a_lookup"}

# `make test` takes one case in so many. Building CUDA C for the host is slow, and on the stand-in so is each cubin.
ONE_IN = {"triton": 24, "cupy": 48} if standin.is_active() else {"cupy": 4}
MANY_CUBINS = {"arithmetic_float32"} if standin.is_active() else set()  # its numbers are checked on the host
RUNS = [
    pytest.param(library, name, marks=[pytest.mark.slow] if at % ONE_IN.get(library, 1) or name in MANY_CUBINS else [])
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
