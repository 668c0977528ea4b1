"""The cpu executor's kernels on flat, offset, huge and tiny data, and on integers that overflow."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import sferic
from sferic.executors import cpu
from sferic.testing import Case, check

LOWEST = torch.finfo(torch.float32).min
FILLS = [0.1, -9999.9, 1.7e9, 1e-30, 1.3e30, LOWEST]


def served(function, *inputs):
    """The result of a call that compiled code served, after one on other values."""
    fast = sferic.compile(function, executors=[cpu], strict=True)
    fast(*(torch.randn_like(x).requires_grad_(x.requires_grad) for x in inputs))
    result = fast(*inputs)
    assert sferic.stats(fast).hits == 1
    return result


def flat(length, dtype=torch.float32):
    return torch.tensor(FILLS, dtype=dtype)[:, None].repeat(1, length)


def offset(length):
    return torch.randn(3, length) * torch.tensor([[300], [1], [1e-3]]) + torch.tensor([[1.7e9], [-1e4], [1]])


def spreads(x):
    return x.std(1), x.T.contiguous().var(0), *torch.var_mean(x, 1, correction=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("length", [100, 70_001])
def test_flat_data_has_no_spread(dtype, length):
    x = flat(length, dtype)
    *found, mean = served(spreads, x)
    assert not torch.stack(found).any() and torch.equal(mean, x[:, 0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_spreads_of_offset_huge_and_tiny_data(dtype):
    x = torch.cat([offset(100), torch.randn(3, 100) * torch.tensor([[1e20], [1e-25], [5e37]])]).to(dtype)
    assert_close(served(spreads, x), spreads(x), rtol=2 * torch.finfo(dtype).eps, atol=0)


def images(x):
    return x.unflatten(1, (4, 5, -1))


# Each normalizes the rows of a matrix.
NORMS = {
    "layer": lambda x: F.layer_norm(x, x.shape[1:]),
    "group": lambda x: F.group_norm(images(x), 1).flatten(1),
    "group, channels last": lambda x: F.group_norm(images(x).permute(0, 3, 1, 2), 1).permute(0, 2, 3, 1).flatten(1),
    "instance": lambda x: F.instance_norm(x[None])[0],
    "batch, down columns": lambda x: F.batch_norm(x.T.contiguous(), None, None, training=True).T,
}


@pytest.mark.parametrize("name", NORMS)
def test_norms_of_flat_and_offset_rows(name):
    """Most of eager's kernels lose digits here, so the measure is the exact result, and the rounding of its mean."""
    x = torch.cat([flat(1000), offset(1000)]).requires_grad_()
    got, seed, flats = served(NORMS[name], x), torch.randn_like(x), len(FILLS)
    assert not got[:flats].any()

    exact = x.detach()[flats:].double().requires_grad_()
    want = NORMS["layer"](exact)
    allowed = 1e-5 + torch.finfo(x.dtype).eps * exact.mean(1, keepdim=True).abs() / exact.std(1, keepdim=True)
    assert ((got[flats:] - want).abs() <= allowed).all()

    (by_x,), (by_exact,) = torch.autograd.grad(got, x, seed), torch.autograd.grad(want, exact, seed[flats:].double())
    assert ((by_x[flats:] - by_exact).abs() <= allowed * by_exact.std(1, keepdim=True)).all()
    assert_close(by_x[:4], (seed - seed.mean(1, keepdim=True))[:4] / 1e-5**0.5, rtol=1e-4, atol=1e-3)


def test_a_batch_norm_of_huge_transposed_data_does_not_overflow():
    def function(x):
        return F.batch_norm(x.T, None, None, training=True)

    x = torch.randn(6, 20) * 1e20
    assert_close(served(function, x), function(x))


@pytest.mark.parametrize("shape, dim", [((4, 500), 1), ((4, 1000), 1), ((1000, 8), 0)])
def test_the_mean_of_equal_numbers_is_a_few_ulps_off_at_most(shape, dim):
    fills = (torch.rand(shape) + 1).narrow(dim, 0, 1)
    mean = served(lambda x: x.mean(dim, keepdim=True), fills.expand(shape).contiguous())
    assert_close(mean, fills, rtol=8 * 2**-23, atol=0)


@pytest.mark.parametrize("momentum", [1.0, 0.1, None])
def test_running_statistics_keep_small_variances(momentum):
    norm = torch.nn.BatchNorm1d(5, momentum=momentum)
    norm.running_var.zero_()
    fast, exact = sferic.compile(copy.deepcopy(norm), executors=[cpu], strict=True), norm.double()
    for turn in range(5):
        x = torch.randn(64, 5) * torch.tensor([0, 1e-8, 1e-4, 1, 1e3]) + torch.tensor([0.1, 0, 0, 1e4, 0])
        if turn == 4:  # the calls that trace are eager's
            fast.load_state_dict(exact.state_dict())
            hits = sferic.stats(fast).hits
        fast(x), exact(x.double())
    assert sferic.stats(fast).hits == hits + 1
    assert_close(fast.running_var.double(), exact.running_var, rtol=1e-5, atol=1e-30)
    assert_close(fast.running_mean.double(), exact.running_mean, rtol=1e-4, atol=0)


def test_a_frozen_batch_norm_centres_before_it_sums_its_weights_gradient():
    def function(x, weight, mean):
        return F.batch_norm(x, mean, torch.ones_like(mean), weight)

    inputs = torch.randn(500, 3) + 1e4, torch.ones(3, requires_grad=True), torch.full((3,), 1e4)
    seed = torch.randn(500, 3)
    got, want = (torch.autograd.grad(y, inputs[1], seed) for y in (served(function, *inputs), function(*inputs)))
    assert_close(got, want, rtol=1e-4, atol=1e-4)


DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.half, torch.bfloat16]
WHOLE = [0, 1, -1, 127, -128, 257, 2049, 65520, 2**24 + 1, 2**31 - 1, -(2**31), 2**40 + 2**32 + 1, 2**63 - 1, -(2**63)]


@pytest.mark.parametrize("source", [torch.int64, torch.int16])
def test_integers_overflow_as_in_eager(source):
    def function(n):
        narrow = n.sum(0, dtype=torch.int8)
        return *(n.to(dtype) for dtype in DTYPES), n * n, -n, n.abs(), (n + 1) > n, n // 3, n % 3, n / 3, narrow

    check(cpu, Case(function, lambda draw: [torch.tensor(WHOLE).roll(draw.turn).to(source)], exact=True))


@pytest.mark.parametrize("source", [torch.float32, torch.float64])
def test_floats_are_cast_as_in_eager(source):
    numbers = torch.tensor([-0.0, 0.9, -0.9, -1.5, 200.7, 300.2, -300.2, 7e4, 1 + 2**-8 + 2**-20, 1e-8], dtype=source)
    case = Case(lambda x: [x.to(dtype) for dtype in DTYPES], lambda draw: [numbers.roll(draw.turn)], exact=True)
    check(cpu, case)
