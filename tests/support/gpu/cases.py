"""The executor suite, with cases whose sizes reach each way in which a GPU kernel is cut into blocks."""

import torch
import torch.nn.functional as F

from benchmarks.workloads import bias_gelu, capped_cross_entropy, masked_softmax, residual_rmsnorm, rotary
from sferic.testing import CASES, Case

BF16 = torch.bfloat16


def normal(*shapes, dtype=torch.float32):
    return lambda draw: [draw.normal(*shape, dtype=dtype) for shape in shapes]


def leaves(*shapes, dtype=torch.float32):
    return lambda draw: [draw.leaf(*shape, dtype=dtype) for shape in shapes]


def extreme_rows(draw):
    """Long rows whose maximum comes late, is huge, is infinite or is missing."""
    x = draw.normal(6, 17000)
    x[0, :9000] = -torch.inf
    x[1] = x[1] - 1000
    x[2, -1], x[3, 5000], x[4, 12000] = 1e30, torch.inf, torch.nan
    x[5] = -torch.inf
    return [x]


def labels_with_ignored(draw, rows, classes):
    labels = draw.integers(0, classes, rows)
    labels[1] = -100
    return labels


def off_alignment(draw):
    """The same layout, at an address that is aligned on the second call but not on the third."""
    start = draw.size(0, 0, 1)
    return [draw.normal(4 * 64 + 1)[start : start + 4 * 64].view(4, 64)]


def in_float(function):
    """Eager rounds after each op on 16-bit floats, and its gradients do so at other places than ours."""
    return lambda *inputs: function(*(x.float() if x.is_floating_point() else x for x in inputs)).to(BF16)


def changing(*sizes):
    def inputs(draw):
        rows, columns = draw.size(*sizes)
        return [draw.normal(rows, columns), draw.normal(columns)]

    return inputs


TILING_CASES = {
    "vectors_with_a_tail": Case(lambda x, b: (x + b).relu(), normal((41, 72), (72,), dtype=BF16), exact=True),
    "vectors_of_two": Case(lambda x, b: x * b, normal((9, 130), (130,)), exact=True),
    "vectors_off_alignment": Case(lambda x: (x * 2, x.sum(1)), off_alignment),
    "odd_length": Case(lambda x, b: (x * b, x > 0), normal((9, 131), (131,), dtype=BF16), exact=True),
    "odd_short_rows": Case(lambda x, w: (x * w).softmax(1), normal((19, 77), (77,), dtype=BF16)),
    "odd_rows_of_a_slice": Case(lambda x: ((y := x[:, 3:-1]) - y.amax(1, True)).double(), normal((9, 105)), exact=True),
    "odd_rows_in_place": Case(lambda x: x.sub_(x.amax(1, True)), normal((3, 16383 + 4096)), exact=True),
    "odd_split_rows": Case(lambda x: ((y := x * 2), y.amax(1)), normal((3, 70003), dtype=BF16), exact=True),
    "bfloat16_in_pairs": Case(
        lambda a, b: (a * b + a, a - b, 0.5 * a - 1, a * 0.3 + b),
        lambda d: (d.edges(BF16)[:, None], d.edges(BF16)),
        exact=True,
    ),
    "shifts": Case(
        lambda a, b: (a >> 4, a << 3, b >> 7, b << 4, (a << 4) >> 4),
        lambda d: (d.integers(-128, 128, 99, dtype=torch.int8), d.integers(0, 256, 99, dtype=torch.uint8)),
    ),
    "vectors_across_a_cat": Case(rotary, normal((2, 9, 3, 32), (9, 32), (9, 32), dtype=BF16), exact=True),
    "vectors_of_a_lookup": Case(F.embedding, lambda d: (d.integers(0, 7, 50), d.normal(7, 32, dtype=BF16)), exact=True),
    "square_tiles": Case(lambda a, b: a + b.transpose(1, 2), normal((2, 72, 136), (2, 136, 72)), exact=True),
    "row_over_many_warps": Case(lambda x: x.softmax(1), normal((3, 4000))),
    "row_with_a_mask": Case(masked_softmax, lambda d: (d.normal(3, 16, 256, dtype=BF16), d.mask(16, 256))),
    "looped_softmax": Case(lambda x: (x.softmax(1), x.logsumexp(1)), extreme_rows),
    "looped_norm_in_place": Case(lambda x: x.copy_(F.layer_norm(x, (17000,))), normal((2, 17000))),
    "looped_columns": Case(lambda x: x.softmax(0), normal((300, 40))),
    "split_rows": Case(lambda x: (x.abs().sum(1), x.amax(1), x.var(1)), normal((2, 70000))),
    "split_total": Case(lambda x: ((y := x * x), y.mean()), normal((70001,))),
    "split_columns": Case(in_float(bias_gelu), leaves((300, 136), (136,), dtype=BF16)),
    "split_channels": Case(lambda x: torch.var_mean(x + 3, (0, 2)), normal((9, 2, 8000))),
    "crosswise": Case(in_float(residual_rmsnorm), leaves((37, 520), (37, 520), (520,), dtype=BF16)),
    "cross_entropy_long_rows": Case(
        capped_cross_entropy, lambda d: (d.leaf(3, 17001), labels_with_ignored(d, 3, 17001))
    ),
    "cross_entropy_of_halves": Case(
        lambda x, labels: (
            F.cross_entropy(x.float(), labels, reduction="sum"),
            F.cross_entropy(x.float(), labels, reduction="none"),
        ),
        lambda d: (d.leaf(5, 64, dtype=BF16), labels_with_ignored(d, 5, 64)),
    ),
    "symbolic_vectors_come_and_go": Case(lambda x, w: x * w, changing((5, 24), (7, 48), (6, 21)), dynamic=True),
    "symbolic_row_outgrows_registers": Case(
        lambda x, w: (x * w).softmax(1), changing((3, 9), (4, 200), (2, 17000)), dynamic=True
    ),
    "symbolic_odd_rows": Case(lambda x, w: (x * w).softmax(1), changing((3, 128), (4, 125), (5, 99)), dynamic=True),
    "symbolic_columns_get_split": Case(
        lambda x, w: (x * w).abs().sum(0), changing((3, 9), (4, 16), (900, 24)), dynamic=True
    ),
}
ALL_CASES = CASES | TILING_CASES
