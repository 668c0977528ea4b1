"""The cases of the executor suite. They are small, and their sizes leave vectors and tiles partly filled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from attrs import frozen
from torch import Tensor

_EDGES = (0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.5, 1e-20, 88.0, -88.0, 100.0, -110.0, 3e4, 1e30, -1e30)


class Draw:
    """Makes the inputs of one call. Each `turn` has other values, and other sizes where `size` is asked."""

    def __init__(self, turn: int, device: torch.device) -> None:
        self.turn, self.device = turn, device
        self._generator = torch.Generator().manual_seed(turn)

    def size(self, *sizes: int) -> int:
        """A size that changes from call to call."""
        return sizes[self.turn % len(sizes)]

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float64).to(self.device, dtype)

    def leaf(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Normal values whose gradient is compared too."""
        return self.normal(*shape, dtype=dtype).requires_grad_()

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return torch.randint(low, high, shape, generator=self._generator).to(self.device, dtype)

    def mask(self, *shape: int) -> torch.Tensor:
        return self.integers(0, 2, *shape, dtype=torch.bool)

    def edges(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Zeros of both signs, ties, huge and tiny values, infinities and NaN, in a new order."""
        values = torch.tensor([*_EDGES, torch.inf, -torch.inf, torch.nan], dtype=torch.float64)
        return values[torch.randperm(len(values), generator=self._generator)].to(self.device, dtype)


@frozen
class Case:
    function: Callable[..., Any]
    inputs: Callable[[Draw], Sequence[Any]]
    kernels: int | None = None  # how many the `cpu` executor's planning gives, backward included
    dynamic: bool = False  # compiled for symbolic sizes
    exact: bool = False  # the very values of eager, and its signs of zero
    raises: type[Exception] | None = None  # what the inputs of the last turn make eager raise


CASES: dict[str, Case] = {}
_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def _add(name: str, function: Callable[..., Any], inputs: Callable[[Draw], Sequence[Any]], **options: Any) -> None:
    CASES[name] = Case(function, inputs, **options)


def _normal(*shapes: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Callable[[Draw], list[Tensor]]:
    return lambda draw: [draw.normal(*shape, dtype=dtype) for shape in shapes]


def _leaves(*shapes: tuple[int, ...]) -> Callable[[Draw], list[Tensor]]:
    return lambda draw: [draw.leaf(*shape) for shape in shapes]


def _short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


# Each operation, in each dtype.


def _arithmetic(a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    return a + b, a - b, a * b, a / b, -a, a.abs(), a.floor(), a.ceil(), a.trunc(), a.round(), a < b, a != b


def _functions(x: Tensor) -> tuple[Tensor, ...]:
    return x.exp(), x.expm1(), x.log(), x.log1p(), x.tanh(), x.erf(), x.sin(), x.cos(), x.sqrt(), x.rsqrt()


def _integer_arithmetic(a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    return a + b, a * b - 3, -a, a.abs(), ~a, a & b, a | b, a ^ b, a // 7, a % 7, torch.maximum(a, b), a >= b


def _casts(x: Tensor, n: Tensor) -> list[Tensor]:
    return [x.double(), x.bfloat16(), x.half(), x.long(), x.to(torch.int16), x.bool(), n.float(), n.to(torch.uint8)]


def _add_float_cases(dtype: torch.dtype) -> None:
    def pairs(draw: Draw) -> tuple[Tensor, Tensor]:
        column, row = draw.edges(dtype)[:, None], draw.edges(dtype)
        return column.expand(-1, len(row)).contiguous(), row

    name = _short(dtype)
    _add(f"arithmetic_{name}", _arithmetic, pairs, kernels=1, exact=True)
    _add(f"functions_{name}", _functions, lambda d: [torch.cat([d.edges(dtype), d.normal(50, dtype=dtype)])], kernels=1)
    _add(f"softmax_{name}", lambda x: x.softmax(-1), _normal((5, 37), dtype=dtype), kernels=1)


def _add_integer_cases(dtype: torch.dtype) -> None:
    def inputs(draw: Draw) -> list[Tensor]:
        return [draw.integers(-(2**40), 2**40, 3, 21, dtype=dtype) for _ in range(2)]

    _add(f"arithmetic_{_short(dtype)}", _integer_arithmetic, inputs, kernels=1)


for _dtype in _FLOATS:
    _add_float_cases(_dtype)
for _dtype in _INTEGERS:
    _add_integer_cases(_dtype)

_add("casts", _casts, lambda d: (d.normal(3, 23) * 100, d.integers(-999, 999, 3, 23)), exact=True)
_add(
    "logic",
    lambda a, b: (a & ~b, a | b, a ^ b, a == b, torch.where(a, b, ~b)),
    lambda d: (d.mask(35), d.mask(35)),
    kernels=1,
)
_add(
    "extremes_keep_nan",
    lambda a, b: (torch.maximum(a, b), torch.minimum(a, b), a.clamp(-1, 1), a.relu()),
    lambda d: (d.edges()[:, None].repeat(1, 20), d.edges()),
    kernels=1,
)
_add("power", lambda x, y: (x.abs() ** y, x**3, 2**x), _normal((4, 9), (4, 9)), kernels=1)
_add(
    "activations",
    lambda x: (F.gelu(x), F.silu(x), x.sigmoid(), F.gelu(x, approximate="tanh")),
    _normal((3, 50)),
    kernels=1,
)
_add("single_element", lambda x, y: (x * y).exp() + 1, _normal((), (1, 1)), kernels=1)
_add("positions", lambda x: x + torch.arange(19, device=x.device) * 2, _normal((3, 19)), kernels=1)
_add("triangle", lambda x: x.tril(1) - x.triu(), _normal((2, 21, 21)), kernels=1, exact=True)

# Broadcasts and views.


def _rotary(q: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    q = q.transpose(1, 2)
    a, b = q.chunk(2, -1)
    return q * cos + torch.cat((-b, a), -1) * sin


def _channels_last(draw: Draw, *shape: int) -> Tensor:
    return draw.normal(*shape).contiguous(memory_format=torch.channels_last)


_add("broadcasts", lambda x, r, c, s: (x + r) * c - s, _normal((2, 5, 33), (33,), (2, 5, 1), ()), kernels=1, exact=True)
_add("outer_product", lambda a, b: a[:, None] * b, _normal((7,), (18,)), kernels=1, exact=True)
_add("transposed_operand", lambda a, b: a + b.T, _normal((37, 45), (45, 37)), kernels=1, exact=True)
_add(
    "transposed_copy", lambda x: x.permute(2, 0, 1).contiguous(), _normal((3, 20, 18), dtype=torch.bfloat16), exact=True
)
_add("strided_slices", lambda x: x[1:, ::2] * x[:-1, 1::2], _normal((6, 42)), kernels=1, exact=True)
_add("unaligned_input", lambda x: x * 2, lambda d: [d.normal(4, 41)[:, 1:]], kernels=1, exact=True)
_add("expanded_input", lambda x, y: x + y, lambda d: (d.normal(1, 20).expand(6, 20), d.normal(6, 20)), kernels=1)
_add("short_last_axis", lambda x, w: x * w + x[:, :1], _normal((50, 3), (3,)), kernels=1, exact=True)
_add("reshape_of_permute", lambda x, b: x.permute(1, 0, 2).reshape(6, 20) + b, _normal((4, 6, 5), (20,)), kernels=1)
_add("reshape_across_axes", lambda x, b: x.T.reshape(10, 6) + b, _normal((4, 15), (6,)), kernels=1, exact=True)
_add(
    "repeated_heads",
    lambda k: k[:, :, None].expand(2, 2, 3, 5, 16).reshape(2, 6, 5, 16),
    _normal((2, 2, 5, 16)),
    kernels=1,
)
_add(
    "channels_last",
    lambda x, s: (x * s).relu(),
    lambda d: (_channels_last(d, 2, 20, 3, 5), d.normal(20, 1, 1)),
    kernels=1,
)
_add("view_of_result", lambda x: ((y := x.exp()), y.T, y[1]), _normal((4, 6)), kernels=1)

# Concatenation and indexing.

_add("rotary", _rotary, _normal((2, 5, 3, 32), (5, 32), (5, 32)), kernels=1, exact=True)
_add("rotary_narrow", _rotary, _normal((2, 5, 3, 10), (5, 10), (5, 10)), kernels=1, exact=True)
_add("cat_rows", lambda a, b, c: torch.cat((a, b * 2, c), 1), _normal((2, 3, 20), (2, 1, 20), (2, 4, 20)), kernels=1)
_add(
    "cat_integers",
    lambda a, b: torch.cat((a, b + 1), -1),
    lambda d: (d.integers(0, 9, 2, 19), d.integers(0, 9, 2, 1)),
    kernels=1,
)
_add("padding", lambda x: F.pad(x, (2, 3, 1, 0), value=1.5) * 2, _normal((3, 4, 17)), kernels=1, exact=True)
_add(
    "embedding",
    lambda w, ids: F.embedding(ids, w) * 2,
    lambda d: (d.normal(11, 24), d.integers(0, 11, 2, 5)),
    kernels=1,
)
_add("gather", lambda x, i: x.exp().gather(1, i), lambda d: (d.normal(4, 9), d.integers(0, 9, 4, 21)))
_add("negative_indices", lambda x, i: x[i] + 1, lambda d: (d.normal(6, 5), d.integers(-6, 6, 9)), kernels=1)
_add(
    "index_out_of_range",
    lambda w, ids: F.embedding(ids, w)[:1] + 1,
    lambda d: (d.normal(5, 8), torch.tensor([0, 3, d.size(1, 4, 10**9)], device=d.device)),
    raises=IndexError,
)

_add(
    "gathered_out_of_range",
    lambda x, i: x.gather(1, i) * 2,
    lambda d: (d.normal(2, 9), d.integers(0, 9, 2, 19) * d.size(1, 1, -1)),
    raises=RuntimeError,
)

# Reductions.


def _rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    h = x + residual
    return weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6))


def _masked_softmax(scores: Tensor, keep: Tensor) -> Tensor:
    return (scores * 0.125).masked_fill(~keep, -torch.inf).softmax(-1)


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(3 * torch.tanh(logits / 3), labels)


def _group_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.group_norm(x, 3, weight, bias))


_add("row_reductions", lambda x: (x.sum(-1), x.amax(-1), x.amin(-1)), _normal((5, 43)), kernels=1)
_add("long_rows", lambda x: x - x.mean(-1, keepdim=True), _normal((4, 2500)), kernels=1)
_add("column_reductions", lambda x: (x.sum(0), x.amax(0)), _normal((70, 21)), kernels=1)
_add("middle_axis", lambda x: x.softmax(1), _normal((3, 7, 19)), kernels=1)
_add("outer_and_inner_axes", lambda x: x.var((0, 2)), _normal((4, 5, 18)), kernels=1)
_add("total", lambda x: ((x * x).sum().sqrt(), x.amax()), _normal((20011,)), kernels=1)
_add("total_of_a_slice", lambda x: x[:, 3:].abs().mean(), _normal((70, 300)), kernels=1)
_add("divided_by_total", lambda x: x / x.abs().sum(), _normal((6, 11)), kernels=1)
_add("rows_and_columns", lambda x: (x.sum(1), (x * x).sum(0)), _normal((40, 40)), kernels=1)
_add("reduction_of_transposed", lambda x: x.T.logsumexp(-1), _normal((9, 20)), kernels=1)
_add("reduction_read_transposed", lambda x: x - x.sum(1), _normal((12, 12)), kernels=2)
_add("reduction_of_cat", lambda a, b: torch.cat((a, b), 1).sum(1), _normal((3, 5), (3, 30)), kernels=1)
_add("reductions_keep_nan", lambda x: (x.amax(1), x.amin(1)), lambda d: [d.edges().reshape(4, 5)], kernels=1)
_add(
    "integer_reductions",
    lambda n: (n.sum(1), n.amax(1), (n > 7).any(1), (n > -9).all(1)),
    lambda d: [d.integers(-9, 9, 6, 21)],
    kernels=1,
)
_add("half_precision_sum", lambda x: x.sum(-1), lambda d: [d.normal(3, 1000, dtype=torch.bfloat16) + 4], kernels=1)
_add("masked_softmax", _masked_softmax, lambda d: (d.normal(2, 6, 20), d.mask(6, 20).tril(-1)), kernels=1)
_add("layer_norm", lambda x, w, b: F.layer_norm(x, (40,), w, b), _normal((2, 3, 40), (40,), (40,)), kernels=1)
_add("layer_norm_far_from_zero", lambda x: F.layer_norm(x + 8, (64,)), _normal((3, 64)), kernels=1)
_add(
    "flat_rows",
    lambda x, y: (F.layer_norm(x, (100,)), x.std(1), y.var(1)),
    lambda d: [(d.normal(4, 1, dtype=dtype) * 1e4).repeat(1, 100) for dtype in (torch.float32, torch.float64)],
)
_add("rms_norm", lambda x, w: F.rms_norm(x, (40,), w, 1e-6), _normal((6, 40), (40,)), kernels=1)
_add("group_norm", _group_norm, _normal((2, 6, 5, 7), (6,), (6,)), kernels=1)
_add("group_norm_channels_last", _group_norm, lambda d: (_channels_last(d, 2, 18, 5, 7), d.normal(18), d.normal(18)))

# Gradients.

_add("bias_gelu_backward", lambda x, b: F.gelu(x + b), _leaves((40, 24), (24,)), kernels=2)
_add("rms_norm_backward", _rms_norm, _leaves((35, 24), (35, 24), (24,)), kernels=2)
_add("layer_norm_backward", lambda x, w, b: F.layer_norm(x, (20,), w, b), _leaves((2, 9, 20), (20,), (20,)), kernels=2)
_add("cross_entropy_backward", _cross_entropy, lambda d: (d.leaf(6, 50), d.integers(0, 50, 6)))
_add("rotary_backward", _rotary, lambda d: (d.leaf(2, 5, 3, 8), d.normal(5, 8), d.normal(5, 8)))

# Writes.


def _update(weight: Tensor, velocity: Tensor, gradient: Tensor) -> Tensor:
    velocity.mul_(0.9).add_(gradient)
    return weight.sub_(velocity * 0.1)


def _write_between_reads(x: Tensor) -> Tensor:
    before = x * 2
    x.add_(1)
    return before + x


_add("update_in_place", _update, _normal((5, 9), (5, 9), (5, 9)), exact=True)
_add("write_between_reads", _write_between_reads, _normal((3, 7)), exact=True)
_add("write_of_own_transpose", lambda x: x.copy_(x.T * 2), _normal((20, 20)), exact=True)
_add("normalized_in_place", lambda x: x.div_(x.abs().sum(-1, keepdim=True)), _normal((4, 21)))

# Symbolic sizes and run-time numbers.


def _changing(draw: Draw) -> list[Tensor]:
    rows, columns = draw.size(5, 70, 2), draw.size(21, 48, 3)
    return [draw.normal(rows, columns), draw.normal(rows, columns), draw.normal(columns)]


_add("symbolic_rows", _rms_norm, _changing, kernels=1, dynamic=True)
_add("symbolic_backward", _rms_norm, lambda d: [x.requires_grad_() for x in _changing(d)], kernels=2, dynamic=True)
_add("symbolic_reductions", lambda x, y, w: (x.sum(0), (y * w).mean()), _changing, dynamic=True)
_add("symbolic_reshape", lambda x, y, w: (x * w).T.flatten() + y.flatten(), _changing, kernels=1, dynamic=True)
_add(
    "symbolic_cat",
    lambda past, new: torch.cat((past, new * 2), 1),
    lambda d: (d.normal(2, d.size(5, 6, 19), 8), d.normal(2, 1, 8)),
    kernels=1,
    dynamic=True,
)
_add(
    "run_time_numbers",
    lambda x, a, n: x * a + n,
    lambda d: (d.normal(3, 9), d.size(3, 5, 7) / 4, d.size(2, 9, 4)),
    dynamic=True,
)
_add(
    "size_from_data", lambda x, n: (x[n > 4] * 2).sum(0), lambda d: (d.normal(9, 6), d.integers(0, d.size(9, 20, 3), 9))
)
