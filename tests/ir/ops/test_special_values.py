"""Every formula and its gradient against eager, at NaN, infinity, zeros, subnormals, huge values, kinks and ties."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F

from sferic.options import Options
from sferic.pipeline import build
from tests.support.op_rules import decomposed, differentiated, run_typed, uses_torchs_formula
from tests.support.recording import record

INF, NAN = math.inf, math.nan
TOLERANCES = {torch.float32: 2e-5, torch.float64: 1e-11, torch.bfloat16: 2e-2, torch.float16: 3e-3}
LONGEST_STEP = 64  # some of eager's kernels treat NaN otherwise in the scalar loop after their last whole step


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


def each(name, function, numbers):
    return {f"{name} {number}": lambda *args, number=number: function(*args, number) for number in numbers}


UNARY = {
    **named(torch, "neg abs exp expm1 log log2 log10 log1p tanh erf sin cos sqrt rsqrt reciprocal floor ceil trunc"),
    **named(torch, "round frac sign sgn square sigmoid relu nan_to_num"),
    **named(F, "silu gelu relu6 hardtanh hardsigmoid hardswish leaky_relu elu selu celu softplus mish"),
    "logsigmoid": lambda x: F.logsigmoid(x.clone()),  # of an input itself, it takes torch's formula
    "gelu tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softplus beta": lambda x: F.softplus(x, 2.0, 1.0),
    "softplus falling": lambda x: F.softplus(x, -1.0),
    "hardtanh bounds": lambda x: F.hardtanh(x, -0.1, 0.1),
    "threshold": lambda x: F.threshold(x, 0.1, -2.0),
    "nan_to_num numbers": lambda x: x.nan_to_num(1.0, 2.0, -0.0),
    "masked_fill": lambda x: x.masked_fill(x > 0, -INF),
    **each("leaky_relu", F.leaky_relu, [0.0, -2.0]),
    **each("elu", F.elu, [0.0, -0.5]),
    **each("celu", F.celu, [2.0, -0.5]),
    **each("clamp", lambda x, bounds: x.clamp(*bounds), [(-1, 3), (3, -1), (1, 1), (0.1, INF), (NAN, 1)]),
    **each("clamp_min", torch.clamp_min, [0, -INF]),
    **each("clamp_max", torch.clamp_max, [0.5, NAN]),
    **each("add", torch.add, [0, 0.1]),
    **each("sub", torch.sub, [0, 0.1]),
    **each("rsub", torch.rsub, [0, 2]),
    **each("mul", torch.mul, [0, 0.1, INF]),
    **each("div", torch.div, [0, 3, 4, 1e-40]),
    **each("pow", torch.pow, [0, 1, 2, 3, 4, -1, -2, -3, 0.5, -0.5, 1.5]),
    **each("base", lambda x, base: base**x, [0, 1, 2, -2, 0.1]),
}
UNREDUCED = {"reduction": "none"}
BINARY = {
    **named(torch, "add sub mul div pow maximum minimum rsub"),
    **each("add", lambda x, y, alpha: torch.add(x, y, alpha=alpha), [0, -1, 0.5]),
    **each("lerp", torch.lerp, [0.0, 0.25, 0.75, 1.0]),
    "lerp weight": lambda x, y: torch.lerp(x, x.detach() * 0.5, y),
    "addcmul": lambda x, y: torch.addcmul(torch.ones_like(x), x, y, value=0.5),
    "addcdiv": lambda x, y: torch.addcdiv(torch.ones_like(x), x, y, value=-2),
    "where": lambda x, y: torch.where(x > y, x, y),
    "prelu": lambda x, y: F.prelu(x[None], y)[0],
    "glu": lambda x, y: F.glu(torch.cat([x, y])),
    **{
        name: functools.partial(loss, **UNREDUCED)
        for name, loss in named(F, "mse_loss l1_loss huber_loss smooth_l1_loss").items()
    },
    "huber_loss delta": lambda x, y: F.huber_loss(x, y, delta=0.5, **UNREDUCED),
    "smooth_l1_loss beta": lambda x, y: F.smooth_l1_loss(x, y, beta=2.0, **UNREDUCED),
    "logits": lambda x, y: F.binary_cross_entropy_with_logits(x, y.clamp(0, 1), **UNREDUCED),
    "logits weighted": lambda x, y: F.binary_cross_entropy_with_logits(
        x, y.clamp(0, 1), torch.full_like(x, 0.5), pos_weight=torch.full_like(x, 3), **UNREDUCED
    ),
}


def labels(x):
    return torch.arange(len(x)) % 3


ROWS = {
    **{name: functools.partial(f, dim=1) for name, f in named(torch, "sum mean amax amin var std logsumexp").items()},
    **{name: functools.partial(f, dim=1) for name, f in named(F, "softmax log_softmax normalize").items()},
    **each("norm", lambda x, order: x.norm(order, 1), [1, 2]),
    "norm of one": lambda x: x[:, :1].norm(dim=1),
    "sum of one": lambda x: x[:, :1].sum(1),
    "max": lambda x: x.max(1)[0],
    "min": lambda x: x.min(1)[0],
    "cumsum": lambda x: x.cumsum(1),
    "sort": lambda x: x.sort(dim=1, stable=True)[0],
    "safe_softmax": lambda x: torch.ops.aten._safe_softmax(x, 1),
    "var_mean": lambda x: torch.stack(torch.var_mean(x, 1), 1),
    "pooling": lambda x: F.adaptive_avg_pool1d(x, 1),
    "nll_loss": lambda x: F.nll_loss(x, labels(x), ignore_index=2, **UNREDUCED),
    "cross_entropy": lambda x: F.cross_entropy(x, labels(x), ignore_index=2, **UNREDUCED),
    "cross_entropy weighted": lambda x: F.cross_entropy(x, labels(x), torch.arange(x.shape[1]).to(x), **UNREDUCED),
    "cross_entropy smoothed": lambda x: F.cross_entropy(x, labels(x), ignore_index=2, label_smoothing=0.1, **UNREDUCED),
    "cross_entropy soft": lambda x: F.cross_entropy(x, F.one_hot(labels(x), x.shape[1]).to(x), **UNREDUCED),
}

NORMS = {
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[1:], eps=1e-6),
    "group_norm": lambda x: F.group_norm(x.unflatten(1, (2, -1)), 1).flatten(1),
    "instance_norm": lambda x: F.instance_norm(x[:, None])[:, 0],
    "batch_norm": lambda x: F.batch_norm(x[None], None, None, training=True)[0],
}


@pytest.fixture(autouse=True)
def _without_onednn():
    """Its infinities and signs of zero depend on the instruction set, so torch's own kernels are the reference."""
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        yield


@pytest.fixture(params=["rules", pytest.param("cpu", marks=pytest.mark.slow)])
def executor(request):
    """With "rules", torch runs each primitive."""
    return request.param


def extremes(dtype):
    """The smallest and the largest number, and a pair whose squares vanish and overflow."""
    limits = torch.finfo(dtype)
    return limits.tiny * limits.eps, limits.max, limits.tiny**0.7, limits.max**0.6


def incoming(dtype):
    return [1.0, -2.5, 0.0, INF, NAN]


def grid(dtype, arity):
    """Every combination of the operands and the incoming gradient."""
    sizes = [
        0.0,
        0.5,
        1.0,
        3.0,
        INF,
        *extremes(dtype),
        *([0.1, 1.5, 2.5, 6.0, 21.0, 50.0, 200.0, 800.0] * (arity == 1)),
    ]
    numbers = torch.tensor([*sizes, *(-size for size in sizes), NAN], dtype=torch.float64)
    columns = torch.cartesian_prod(*[numbers] * arity, torch.tensor(incoming(dtype), dtype=torch.float64))
    return F.pad(columns.T, (0, -len(columns) % LONGEST_STEP), value=1.0).to(dtype).contiguous().unbind()


def rows(dtype):
    """Rows of ordinary numbers with special ones among them, and incoming gradients that start with a special one."""
    _, largest, small, huge = extremes(dtype)
    plain = torch.linspace(-2, 3, LONGEST_STEP, dtype=torch.float64).roll(7)
    starts = [[], [NAN], [INF], [-INF], [INF, -INF], [1, NAN, NAN], [INF, INF], [3, 3], [-largest], [huge], [200, 0]]
    found = [torch.cat([plain.new_tensor(start), plain[len(start) :]]) for start in starts]
    found += [plain * small, plain * huge, *(torch.full_like(plain, number) for number in (0, -0.0, 2, INF, -INF, NAN))]
    firsts = plain.new_tensor(incoming(dtype)).repeat(len(found))
    grads = torch.cat([firsts[:, None], plain[1:].cos() * firsts[:, None].ne(0)], 1)
    return torch.stack(found).repeat_interleave(len(incoming(dtype)), 0).to(dtype), grads.to(dtype)


def observe(function, inputs, grad):
    leaves = [x.clone().requires_grad_() for x in inputs]
    out = function(*leaves)
    grad = grad if grad.ndim == 1 else grad[:, 0] if out.ndim == 1 else grad[:, : out.shape[1]]
    return [out.detach(), *torch.autograd.grad(out, leaves, grad.contiguous())]


def agrees(got, want):
    """Terms may cancel, so a small result is measured against the largest in its row, or else against 0.1."""
    tiny, tolerance, got, want = torch.finfo(got.dtype).tiny, TOLERANCES[got.dtype], got.double(), want.double()
    scale = want.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True) if want.ndim > 1 else 0.1
    is_near = (got - want).abs() <= tolerance * (want.abs() + scale) + tiny
    return (is_near & want.isfinite()) | (got == want) | (got.isnan() & want.isnan())


def observe_compiled(function, inputs, grad, executor):
    recording = record(function, *(x.clone().requires_grad_() for x in inputs))
    if executor == "rules":
        program = differentiated(recording)
        assert not uses_torchs_formula(program)
    else:
        program = build(recording.graph, Options.parse({"executors": [executor], "strict": True}))
    value, *grads = observe(lambda *leaves: program.run(*leaves)[0], inputs, grad)
    return [run_typed(decomposed(recording.graph), *inputs)[0] if executor == "rules" else value, *grads]


def check(function, *tensors, executor, signs=False):
    """Eager rounds 16-bit floats between the steps of a formula, so its answer from float32 is right too."""
    *inputs, grad = tensors
    answers = [observe(function, inputs, grad)]
    if grad.itemsize == 2:
        answers.append([x.to(grad.dtype) for x in observe(function, [x.float() for x in inputs], grad.float())])
    for at, (got, *wanted) in enumerate(zip(observe_compiled(function, inputs, grad, executor), *answers, strict=True)):
        verdicts = [agrees(got, want) for want in wanted]
        if signs and at == 0:
            signed = [(got != 0) | (want != 0) | (got.signbit() == want.signbit()) for want in wanted]
            verdicts = map(torch.logical_and, verdicts, signed)
        for place in map(tuple, (~functools.reduce(torch.logical_or, verdicts)).nonzero()[:1].tolist()):
            what = f"gradient {at}" if at else "the value"
            given = [x[place[0]].flatten()[:3].tolist() for x in tensors]
            pytest.fail(f"{what} is {got[place]}, not {wanted[0][place]}, in {grad.dtype} at {given}")


@pytest.mark.parametrize("name", UNARY)
def test_unary(name, executor):
    for dtype in TOLERANCES:
        check(UNARY[name], *grid(dtype, 1), executor=executor, signs=True)


@pytest.mark.parametrize("name", BINARY)
def test_binary(name, executor):
    for dtype in TOLERANCES:
        check(BINARY[name], *grid(dtype, 2), executor=executor)


@pytest.mark.parametrize("name", ROWS)
def test_rows(name, executor):
    for dtype in TOLERANCES:
        check(ROWS[name], *rows(dtype), executor=executor, signs=name == "sum of one")


@pytest.mark.parametrize("name", NORMS)
def test_norms(name, executor):
    """Eager's kernels disagree on NaN, infinity or 0 where squares overflow or a gradient comes in infinite."""
    for dtype in TOLERANCES:
        x, grad = rows(dtype)
        kept = (x.double().nan_to_num(0, 0, 0).abs() < extremes(dtype)[3] / 2).all(1) & ~grad.isinf().any(1)
        check(NORMS[name], x[kept], grad[kept], executor=executor)


@pytest.mark.parametrize("name", ["elu", "hardtanh", "hardswish"])
def test_a_tensor_too_small_for_eagers_vectors(name):
    check(UNARY[name], torch.tensor([NAN, INF, -INF, 0.5]), torch.ones(4), executor="rules")
