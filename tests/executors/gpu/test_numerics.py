"""The cheaper instructions of kernels on bfloat16 change none of their results."""

import pytest
import torch

import sferic
from sferic.executors.gpu.numerics import SMALL_TANH
from tests.support.eager import served
from tests.support.gpu.targets import DEVICE, executor

EVERY_BFLOAT16 = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)


def compiled_result(function, library, *inputs):
    compiled = sferic.compile(function, executors=[executor(library)], strict=True)
    compiled(*(torch.zeros_like(x, device=DEVICE) for x in inputs))
    return served(compiled, *(x.to(DEVICE) for x in inputs)).cpu()


def assert_same_bits(got, want):
    assert torch.equal(got.isnan(), want.isnan())
    assert torch.equal(got.view(torch.int16)[~want.isnan()], want.view(torch.int16)[~want.isnan()])


@pytest.mark.parametrize("library", ["triton", pytest.param("cupy", marks=pytest.mark.slow)])
def test_tanh_is_correctly_rounded_for_every_bfloat16(library):
    assert_same_bits(compiled_result(torch.tanh, library, EVERY_BFLOAT16), EVERY_BFLOAT16.double().tanh().bfloat16())


def test_the_errors_of_a_gpus_exp2_and_reciprocal_cant_change_that():
    """PTX promises 2 ulps and 1 ulp. With the roundings around them, that moves tanh by less than this margin."""
    x = EVERY_BFLOAT16[EVERY_BFLOAT16 >= SMALL_TANH].double()
    margin = 2**-21
    assert torch.equal((x.tanh() - margin).bfloat16(), (x.tanh() + margin).bfloat16())


@pytest.mark.slow
@pytest.mark.parametrize("library", ["triton", "cupy"])
def test_arithmetic_in_pairs_has_eagers_bits(library):
    def function(a, b):
        return torch.stack([a + b, a - b, a * b, 3 - a])

    others = EVERY_BFLOAT16[torch.randperm(2**16, generator=torch.Generator().manual_seed(0))]
    assert_same_bits(compiled_result(function, library, EVERY_BFLOAT16, others), function(EVERY_BFLOAT16, others))
