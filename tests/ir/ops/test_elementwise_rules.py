"""Elementwise ops against torch, on every pair of edge values."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import sferic
from tests.support.op_rules import check_gradients, check_values

FINITE = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, 3.0, -3.0, 6.0, 0.1, 1e-20, 21.0, -50.0, 200.0, -800.0]
EDGES = [*FINITE, math.inf, -math.inf, math.nan]
WHOLE = [0, 1, -1, 2, -7, 7, 100, -128, 127]

UNARY = {
    name: getattr(torch, name)
    for name in [
        "neg",
        "abs",
        "exp",
        "expm1",
        "log",
        "log2",
        "log10",
        "log1p",
        "tanh",
        "erf",
        "sin",
        "cos",
        "sqrt",
        "rsqrt",
        "reciprocal",
        "floor",
        "ceil",
        "trunc",
        "round",
        "frac",
        "sign",
        "square",
        "sigmoid",
        "relu",
        "nan_to_num",
    ]
} | {
    name: getattr(F, name)
    for name in [
        "silu",
        "relu6",
        "hardtanh",
        "hardsigmoid",
        "hardswish",
        "leaky_relu",
        "elu",
        "selu",
        "softplus",
        "mish",
        "logsigmoid",
    ]
}
UNARY |= {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "celu": lambda x: F.celu(x, 2.0),
    "softplus_beta": lambda x: F.softplus(x, 2.0, 1.0),
    "threshold": lambda x: F.threshold(x, 0.5, -2.0),
    "clamp": lambda x: x.clamp(-1, 3),
    "clamp_crossed": lambda x: x.clamp(3, -1),
    "clamp_equal": lambda x: x.clamp(1, 1),
    "clamp_min": lambda x: x.clamp_min(0),
    "clamp_max": lambda x: x.clamp_max(0.5),
    "by_numbers": lambda x: (x + 0.1, x * 0.1, x / 3, x / 4, x / 0, 2 - x, 2 / x, x * 0, x - 0),
    "powers": lambda x: [x**exponent for exponent in (0, 1, 2, 3, 4, -1, -2, 1.5)],
    "roots": lambda x: (x**0.5, x**-0.5),
    "exponentials": lambda x: (2**x, 0**x, 1**x),
}
BINARY = {name: getattr(torch, name) for name in ["add", "sub", "mul", "div", "pow", "maximum", "minimum", "rsub"]} | {
    "alpha": lambda x, y: (torch.add(x, y, alpha=2), torch.sub(x, y, alpha=-3)),
    "lerp": lambda x, y: (x.lerp(y, 0.25), x.lerp(y, 0.75)),
    "lerp_tensor": lambda x, y: x.lerp(y, torch.linspace(-1, 2, len(x), dtype=x.dtype)),
    "addcmul": lambda x, y: torch.addcmul(x, x, y, value=0.5),
    "addcdiv": lambda x, y: torch.addcdiv(x, x, y, value=-2),
    "where": lambda x, y: (torch.where(x > y, x, y), torch.where(x > y, 1.5, y), x.masked_fill(y > 0, -math.inf)),
    "clamp_tensor": lambda x, y: (x.clamp(min=y), x.clamp(max=y), x.clamp(y, y + 1)),
}
TESTS = {
    "compare": lambda x, y: (x == y, x != y, x < y, x <= y, x > y, x >= y),
    "compare_numbers": lambda x, y: (x == 0.1, x > 0.1, x <= 1, x != 2.5),
    "logic": lambda x, y: (x.logical_and(y), x.logical_or(y), x.logical_xor(y), x.logical_not()),
    "classes": lambda x, y: (x.isnan(), x.isinf(), x.isfinite(), x.isposinf(), x.isneginf()),
}
FLOATS = [torch.float32, torch.bfloat16]
STAYS = ("linspace",)


@pytest.fixture(autouse=True)
def _without_onednn(monkeypatch):
    """Its infinities and signs of zero depend on the instruction set, so torch's own kernels are the reference."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)


def pairs(numbers, dtype):
    return torch.tensor(list(itertools.product(numbers, numbers)), dtype=dtype).T.contiguous().unbind()


def assert_same_zeros(got, want):
    for mine, theirs in zip(got, want, strict=True):
        zeros = (theirs == 0) & (mine == 0)
        assert torch.equal(mine.signbit()[zeros], theirs.signbit()[zeros])


@pytest.mark.parametrize("name", UNARY)
def test_unary_values(name):
    for dtype in FLOATS:
        got, want = check_values(UNARY[name], torch.tensor(EDGES, dtype=dtype))
        assert_same_zeros(got, want)


@pytest.mark.parametrize("name", BINARY)
def test_binary_values(name):
    for dtype in FLOATS:
        check_values(BINARY[name], *pairs(EDGES, dtype), stays=STAYS)


@pytest.mark.parametrize("name", UNARY)
def test_unary_gradients(name):
    check_gradients(UNARY[name], torch.tensor(FINITE, dtype=torch.float64, requires_grad=True))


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


@pytest.mark.parametrize("name", [name for name in BINARY if name != "clamp_tensor"])  # it has no written rule
def test_binary_gradients(name):
    check_gradients(BINARY[name], *(x.clone().requires_grad_() for x in pairs(FINITE, torch.float64)))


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
