"""Views, reductions, indexing and layers against torch: recorded with symbolic sizes, then run at other sizes."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.support.op_rules import (
    assert_values,
    check_gradients,
    check_values,
    decomposed,
    run_typed,
    seeded,
    tensors_in,
)
from tests.support.recording import record

MASK = -math.inf


class Index:
    """Stands for a tensor of indices below a size."""

    def __init__(self, shape, below):
        self.shape, self.below = shape, below


def case(function, *shapes, stays=()):
    """A shape names its axes by letters, which are symbolic, or by digits."""
    return function, shapes, stays


def attention(**options):
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, **options)


DISTANCES = ["mse_loss", "l1_loss", "huber_loss", "smooth_l1_loss", "binary_cross_entropy_with_logits"]
SDPA = ["scaled_dot_product_attention"]
CASES = {
    "reshapes": case(lambda x: (x.flatten(1), x.view(-1, 2, 2), x.unsqueeze(1).squeeze(1), x.mT.reshape(-1)), "ab4"),
    "orders": case(lambda x: (x.permute(2, 0, 1) * 2, x.transpose(0, 2) * 2, x.movedim(0, -1) * 2), "abc"),
    "parts": case(lambda x: (x[1:, :-1] * 2, x[:, ::2] * 2, x[-1] * 2, x.narrow(1, 1, 2) * 2), "ab"),
    "splits": case(lambda x: (x.chunk(2, -1)[1] * 2, x.split([1, 5], 1)[0] * 2, x.unbind(1)[2] * x[:, 0]), "a6"),
    "expand": case(lambda x, y: x.expand_as(y) * y + x[0].expand(2, 1, 1), "a1", "ab"),
    "cat": case(lambda x, y: (torch.cat([x, y, x], 1), torch.stack([x, x * 2], 1), torch.vstack([y, y])), "ab", "ac"),
    "pad": case(lambda x: (F.pad(x, (1, 2), value=3.0), F.pad(x, (-1, 1, 2, 0))), "ab"),
    "edge_pad": case(lambda x: (F.pad(x, (1, 2), "reflect"), F.pad(x, (2, 1), "replicate")), "abc", stays=["pad"]),
    "repeats": case(lambda x: (x.repeat(2, 1, 3), x.repeat_interleave(2, 1), x.tile(2)), "ab"),
    "mirrors": case(lambda x: (x.flip(0, 1), x.roll(1, 0), x.roll(-2), x.tril(), x.triu(1)), "ab"),
    "diff": case(lambda x: (x.diff(dim=0), x.diff(2, prepend=x[:, :1] * 2), (x > 0).diff()), "ab"),
    "conversions": case(lambda x: (x.mT.contiguous(), x.mT.clone(), x.type_as(x) * 2, x * x.long()), "ab"),
    "sums": case(lambda x: (x.sum(), x.sum((0, 2)), x.mean(1, keepdim=True), x.mean(), x.logsumexp(-1)), "abc"),
    "extremes": case(lambda x: (x.max(), x.amin((0, 1)), x.max(1), x.min(0, True), x.argmax(), x.argmin(1)), "ab"),
    "ties": case(lambda x: [f((x * 2).round().detach() + x - x.detach()) for f in (torch.max, torch.amin)], "ab"),
    "spreads": case(lambda x: (x.var(1), x.std(), torch.var_mean(x, 0, correction=0), x.std(0, False)), "ab"),
    "norms": case(lambda x: (x.norm(dim=1), x.norm(1), F.normalize(x), (x * 0).norm(), (x * 0).std()), "ab"),
    "distance": case(lambda x, y: (F.pairwise_distance(x, y), torch.linalg.norm(x), (x > 0).any((0, 1))), "ab", "b"),
    "truths": case(lambda x: (x * (x > 0).any(1, True), (x > -1).all(0), x.relu().count_nonzero()), "ab"),
    "scans": case(lambda x: (x.cumsum(1), x.sort(0), x.topk(2)), "ab", stays=["cumsum", "sort", "topk"]),
    "softmax": case(lambda x: (x.softmax(-1), x.log_softmax(0), (x * 1e4).softmax(1), x.tril().softmax(1)), "ab"),
    "layer_norm": case(lambda x, w, b: (F.layer_norm(x, [6], w, b), F.layer_norm(x * 0, [6])), "ab6", "6", "6"),
    "rms_norm": case(lambda x, w: (F.rms_norm(x, [6], w, 1e-3), F.rms_norm(x * 1e-8, [6])), "ab6", "6"),
    "group_norm": case(lambda x, w, b: (F.group_norm(x, 2, w, b), F.group_norm(x[..., 0], 3)), "a6bc", "6", "6"),
    "group_norm_channels_last": case(lambda x, w: F.group_norm(x.permute(0, 3, 1, 2), 2, w, w), "abc6", "6"),
    "instance_norm": case(lambda x, w, b: F.instance_norm(x, weight=w, bias=b), "a6bc", "6", "6"),
    "batch_norm": case(lambda x, w, b: F.batch_norm(x, None, None, w, b, True), "a6bc", "6", "6"),
    "batch_norm_frozen": case(lambda x, w, b: F.batch_norm(x, b.detach(), w.detach() ** 2, w, b), "a6b", "6", "6"),
    "glu": case(lambda x, w: (F.glu(x), F.prelu(x, w)), "a6", "6"),
    "embedding": case(lambda w, i: F.embedding(i, w, padding_idx=1), "5c", Index("ab", 5)),
    "gather": case(lambda x, i: (x.gather(1, i), x.index_select(1, i[0]), x.gather(1, i[:, :1])), "a5", Index("ab", 5)),
    "index": case(lambda x, i: (x[i], x[:, i - 3], x[i, :, i[:1] - 3], x[:, i[0], i]), "333", Index("ab", 3)),
    "index_put": case(
        lambda x, i, y: (
            x.index_put((i,), y, True),
            x.index_add(0, i, y, alpha=2),
            x.scatter_add(0, i[:, None], y[:, :1]),
        ),
        "5b",
        Index("a", 5),
        "ab",
        stays=["index_put", "index_add", "scatter_add"],
    ),
    "masks": case(
        lambda x, y: x.masked_scatter(x > 0, y) + x[x > 0].sum() + x.masked_select(x < 0).sum(),
        "ab",
        "ab",
        stays=["masked_scatter", "index", "masked_select"],
    ),
    "cross_entropy": case(
        lambda x, t, w: [
            F.cross_entropy(x * 30, t, weight, ignore_index=2, reduction=reduction)
            for weight in (None, w.detach().abs())
            for reduction in ("mean", "sum", "none")
        ],
        "a5b",
        Index("ab", 5),
        "5",
    ),
    "cross_entropy_forms": case(
        lambda x, t: (
            F.cross_entropy(x, t, label_smoothing=0.1, ignore_index=1),
            F.cross_entropy(x, x.softmax(1)),
            F.nll_loss(x, t, ignore_index=1),
            F.cross_entropy(x, t * 0, ignore_index=0),
            F.cross_entropy(x[0], t[0]),
        ),
        "a5",
        Index("a", 5),
    ),
    "distances": case(lambda x, y: [getattr(torch.ops.aten, loss)(x, y) for loss in DISTANCES], "ab", "ab"),
    "linear": case(lambda x, w, b: (F.linear(x, w, b), F.linear(x[0, 0], w)), "abc", "dc", "d", stays=["linear"]),
    "addmm": case(lambda x, w, b: torch.addmm(b, x, w.T, beta=2, alpha=3), "ac", "dc", "d", stays=["addmm"]),
    "matmul": case(
        lambda x, y, v: (x @ y, x @ y[0], x[0] @ y, x @ v, v @ y, v @ v, x[:1] @ y), "abc", "acd", "c", stays=["matmul"]
    ),
    "einsum": case(
        lambda x, y: (torch.einsum("...ij,...jk->...ki", x, y), torch.einsum("bij,bjk", x, y[:1])),
        "abc",
        "acd",
        stays=["einsum"],
    ),
    "conv": case(
        lambda x, w, b: (
            F.conv2d(x, w, b, 2, 1),
            F.conv2d(x[0], w, None, padding="same"),
            F.conv1d(x[..., 0], w[..., 0]),
        ),
        "a2bc",
        "4233",
        "4",
        stays=["conv2d", "conv1d"],
    ),
    "conv_groups": case(
        lambda x, w: (F.conv2d(x, w, groups=2), F.conv_transpose2d(x, w, None, 2, 1, 1, 2)),
        "a4bc",
        "4233",
        stays=["conv2d", "conv_transpose2d"],
    ),
    "pools": case(
        lambda x: (
            F.max_pool2d(x, 3, 2, 1),
            F.avg_pool2d(x, 2),
            F.adaptive_avg_pool2d(x, 1),
            F.adaptive_avg_pool2d(x, 2),
        ),
        "a2bc",
        stays=["max_pool2d", "avg_pool2d", "adaptive_avg_pool2d"],
    ),
    "nearest": case(lambda x: F.interpolate(x, scale_factor=2.0), "a2bc"),
    "bilinear": case(lambda x: F.interpolate(x, (7, 5), mode="bilinear"), "a2bc", stays=["upsample_bilinear2d"]),
    "dropout": case(lambda x: (F.dropout(x, 0.3), F.dropout(x.T, 0.5)), "ab", stays=["bernoulli", "native_dropout"]),
    "attention": case(attention(), "a2b8", "a2c8", "a2c8", stays=SDPA),
    "attention_causal_grouped": case(attention(is_causal=True, enable_gqa=True), "a4b8", "a2b8", "a2b8", stays=SDPA),
    "attention_dropout": case(
        attention(dropout_p=0.4, is_causal=True, enable_gqa=True), "a4b8", "a2b8", "a2b8", stays=SDPA
    ),
    "attention_without_heads": case(attention(), "ab8", "ac8", "ac8", stays=SDPA),
    "attention_unfused": case(attention(scale=0.3), "ab8", "ac8", "ac4", stays=SDPA),
    "attention_masks": case(
        lambda q, k, bias: [F.scaled_dot_product_attention(q, k, k, mask) for mask in (bias, bias.tril(-1) != 0)],
        "a2b8",
        "a2c8",
        "bc",
        stays=SDPA,
    ),
}


def make(shapes, sizes, dtype=torch.float64):
    def tensor(shape):
        if isinstance(shape, Index):
            return torch.randint(shape.below, tensor(shape.shape).shape)
        return torch.randn([sizes.get(axis) or int(axis) for axis in shape], dtype=dtype, requires_grad=True)

    return [tensor(shape) for shape in shapes]


def letters(shapes):
    named = [shape.shape if isinstance(shape, Index) else shape for shape in shapes]
    return {at: [axis for axis, name in enumerate(shape) if name.isalpha()] for at, shape in enumerate(named)}


FIRST, SECOND = {"a": 3, "b": 7, "c": 9, "d": 11}, {"a": 4, "b": 10, "c": 13, "d": 2}


@pytest.mark.parametrize("name", CASES)
def test_values(name):
    function, shapes, stays = CASES[name]
    check_values(function, *make(shapes, FIRST), stays=stays, strides=name != "einsum")
    check_values(function, *make(shapes, FIRST, torch.bfloat16), stays=stays, strides=False, rtol=0.03, atol=0.06)
    graph = record(function, *make(shapes, FIRST), dynamic=letters(shapes)).graph
    inputs = make(shapes, SECOND)
    assert_values(seeded(run_typed, decomposed(graph), *inputs), tensors_in(seeded(function, *inputs)))


@pytest.mark.parametrize("name", CASES)
def test_gradients(name):
    function, shapes, _ = CASES[name]
    check_gradients(function, *make(shapes, FIRST), dynamic=letters(shapes), others=make(shapes, SECOND))


def test_rows_with_nan_and_infinity():
    rows = torch.tensor([[1, math.nan, 3, math.nan], [MASK] * 4, [1, math.inf, MASK, math.inf], [2, MASK, 2, 0]])

    def reductions(x):
        extremes = x.max(1), x.min(1), x.argmax(1), x.amax(1), x.max()
        return *extremes, x.softmax(1), x.log_softmax(1), x.logsumexp(1), x.norm(dim=1), x.var(1), x.any(1)

    check_values(reductions, rows)
    check_gradients(
        lambda x: (x.max(1)[0], x.max(), x[3].softmax(0), x[3].logsumexp(0)), rows.double().requires_grad_()
    )


@pytest.mark.parametrize("rows, columns", [([0], [3]), ([1], [-4]), ([2], [0]), ([-3], [2]), ([2**62], [0])])
def test_one_index_out_of_range_raises(rows, columns):
    x, good = torch.randn(2, 3), torch.tensor([1])
    graph = decomposed(record(lambda x, i, j: x[i, j], x, good, good + 1).graph)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        run_typed(graph, x, torch.tensor(rows), torch.tensor(columns))


def test_factories():
    def factories(x):
        ranges = torch.arange(5), torch.arange(9, 2, -3), torch.arange(0, 1, 0.3), torch.arange(4, dtype=torch.float32)
        constants = torch.zeros(2, 3), torch.full((2,), 7), torch.full((), True), torch.eye(2, 3), x.new_ones(4)
        return *ranges, *constants, torch.full_like(x.T, 2.5), torch.zeros_like(x, dtype=torch.int8)

    check_values(factories, torch.randn(2, 3))


@pytest.mark.parametrize("norm_first", [False, True])
def test_fused_transformer_layers_open_up(norm_first):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=norm_first).eval()
    stays = ["linear", *SDPA]
    with torch.no_grad():
        check_values(layer, torch.randn(2, 5, 8), stays=stays)
        check_values(lambda x: layer.self_attn(x, x, x, need_weights=False)[0], torch.randn(2, 5, 8), stays=stays)


def recurrent(kind, **options):
    layer = kind(4, 3, 2, **options).double().requires_grad_(False)
    return lambda x: layer(x)[0]


TYPES_ONLY = {
    "lstm": (recurrent(torch.nn.LSTM, batch_first=True, bidirectional=True, proj_size=2), "2a4"),
    "gru": (recurrent(torch.nn.GRU), "a24"),
    "fourier": (lambda x: (torch.fft.irfft(torch.fft.rfft(x)), torch.fft.fft(x, 5, 0).imag), "ab"),
    "complex": (lambda x: torch.view_as_real(torch.polar(x, x) * torch.complex(x, x[0])).sum(-1), "ab"),
    "products": (lambda x: (torch.tensordot(x, x, ([0], [0])), torch.cdist(x, x), F.cosine_similarity(x, x[0])), "ab"),
    "diagonals": (lambda x: (x.diag_embed(1), x.diagonal(1), x.unfold(1, 3, 2)), "ab"),
    "images": (lambda x: (F.pixel_shuffle(x, 2), F.unfold(x, 2), F.max_pool1d(x[:, 0], 2, ceil_mode=True)), "a4bc"),
    "searches": (lambda x: (x.nonzero(), torch.where(x > 0), x.long().unique(), x.median(1), x.prod(0)), "ab"),
    "draws": (lambda x: (torch.randn_like(x), x.abs().multinomial(2), torch.randint_like(x, 5)), "ab"),
}


@pytest.mark.parametrize("name", TYPES_ONLY)
def test_sizes_stay_symbolic(name):
    function, *shapes = TYPES_ONLY[name]
    recording = record(function, *make(shapes, FIRST), dynamic=letters(shapes))
    assert len(recording.graph.inputs[0].type.symbols) == len(letters(shapes)[0])
    inputs = make(shapes, {"a": 6, "b": 15, "c": 13})
    got = seeded(run_typed, recording.graph, *inputs, *recording.inputs[1:])
    assert_values(got, tensors_in(seeded(function, *inputs)))
