"""Elementwise ops against torch: predicates, integers, promotion, strides and rounding."""

import itertools
import math

import pytest
import torch

import sferic
from tests.support.op_rules import check_gradients, check_values

FINITE = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, 3.0, -3.0, 6.0, 0.1, 1e-20, 21.0, -50.0, 200.0, -800.0]
EDGES = [*FINITE, math.inf, -math.inf, math.nan]
WHOLE = [0, 1, -1, 2, -7, 7, 100, -128, 127]

TESTS = {
    "compare": lambda x, y: (x == y, x != y, x < y, x <= y, x > y, x >= y),
    "compare_numbers": lambda x, y: (x == 0.1, x > 0.1, x <= 1, x != 2.5),
    "logic": lambda x, y: (x.logical_and(y), x.logical_or(y), x.logical_xor(y), x.logical_not()),
    "classes": lambda x, y: (x.isnan(), x.isinf(), x.isfinite(), x.isposinf(), x.isneginf()),
}


def pairs(numbers, dtype):
    return torch.tensor(list(itertools.product(numbers, numbers)), dtype=dtype).T.contiguous().unbind()


def test_tensor_bounds():
    for dtype in (torch.float32, torch.bfloat16):
        check_values(lambda x, y: (x.clamp(min=y), x.clamp(max=y), x.clamp(y, y + 1)), *pairs(EDGES, dtype))


@pytest.mark.parametrize("name", ["clamp", "clip"])
def test_tensor_bounds_give_torchs_gradient_at_ties_and_when_crossed(name):
    def function(x, low, high):
        clamp = getattr(torch, name)
        return clamp(x, low, high) + 2 * clamp(x, min=low) + 4 * x.clamp_min(low) + 8 * x.clamp_max(high)

    fast = sferic.compile(function, strict=True)
    fast(*(torch.randn(27, requires_grad=True) for _ in range(3)))
    inputs = [column.clone().requires_grad_() for column in torch.cartesian_prod(*[torch.arange(3.0)] * 3).T]
    got, want = (torch.autograd.grad(f(*inputs).sum(), inputs) for f in (fast, function))
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert sferic.stats(fast).hits == 1


@pytest.mark.parametrize("name", TESTS)
def test_predicates(name):
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        check_values(TESTS[name], *pairs(EDGES, dtype))
    for dtype in (torch.int8, torch.bool):
        check_values(TESTS[name], *pairs(WHOLE, dtype))


def test_integers_wrap_and_round_down():
    def arithmetic(x, y):
        divisor = y | 1
        return x + y, x - y, x * y, x // divisor, x % divisor, x / y, x**3, -x, abs(x), ~x, x ^ y, x.floor(), x.sign()

    for dtype in (torch.int8, torch.int64):
        check_values(arithmetic, *pairs(WHOLE, dtype))
    check_values(lambda x, y: (x + y, x * y, x.maximum(y), x & y, ~x, x + True, x * 2), *pairs([0, 1], torch.bool))


def test_a_number_that_does_not_fit_is_left_to_torch():
    check_values(lambda x: (x == 300, x < -1), torch.tensor([44, 255], dtype=torch.uint8), stays=("eq", "lt"))


def test_promotion():
    dtypes = [torch.bool, torch.uint8, torch.int8, torch.int64, torch.float16, torch.bfloat16, torch.float64]
    for left, right in itertools.product(dtypes, dtypes):
        x, y = torch.tensor([0, 1, 3]).to(left), torch.tensor([2, 1, 1]).to(right)
        check_values(lambda x, y: (x * y, x + y[0], x[2] / y, x[1] * y[0], x * 2.5, x[0] + 1, x < y), x, y)


def test_strides_follow_the_operands():
    for order in itertools.permutations(range(3)):
        x = torch.randn(4, 4, 4).permute(order)
        check_values(lambda x, y: (x + y, y + x, x[:, ::2].exp(), x[:, :1] * y, x[0] - y.mT), x, torch.randn(4, 4, 4))


def test_halves_round_as_in_eager():
    x, y = torch.randn(2, 1024).bfloat16()
    functions = lambda x, y, z: (x + y, x * y, x / y, x + 0.1, x * 0.1, x / 0.3, 0.1 - x, x * z, x + z)  # noqa: E731
    check_values(functions, x, y, torch.tensor(0.123), rtol=0, atol=0)


def test_broadcast_gradients_at_other_sizes():
    def make(rows, columns):
        shapes = (rows, columns), (columns,), (rows, 1), ()
        return [torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    dynamic = {0: [0, 1], 1: [0], 2: [0]}
    check_gradients(lambda x, y, z, w: (x * y - z) / w + y**z, *make(3, 4), dynamic=dynamic, others=make(5, 2))


def test_a_half_that_sits_on_a_rounded_bound_gets_eagers_gradient():
    check_gradients(lambda x: x.clamp(0.1, 0.7), torch.tensor([0.1, 0.5, 0.7], dtype=torch.bfloat16).requires_grad_())
