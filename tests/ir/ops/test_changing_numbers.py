"""Sizes and numbers that are symbolic, as they cross 0, 1, a full width, a sign and a dtype's range."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F

import sferic
from tests.support.eager import follow_eager, served

TRACKED = pytest.param(True, marks=pytest.mark.slow)


def written_through(view):
    def function(x, n):
        hidden = x * 2
        view(hidden, n).add_(1)
        return hidden

    return function


VIEWS = {
    "reshape": lambda x, n: x[:, :n].reshape(-1),
    "view": lambda x, n: x[:, :n].view(-1),
    "flatten": lambda x, n: x[:n].t().flatten(),
    "ravel": lambda x, n: x[:n, ::2].ravel(),
    "contiguous": lambda x, n: x[:n, :3].contiguous(),
    "expand": lambda x, n: x[:1].expand(n, 6).reshape(-1),
    "transposed": lambda x, n: x[:n].t().reshape(n, 6),
    "to": lambda x, n: x.view(1, 6, 2, 3)[:, :n].to(memory_format=torch.channels_last),
    "masked": lambda x, n: x[: int((torch.arange(9) < n).sum())].t().reshape(-1),
}


@pytest.mark.parametrize("counts", [(2, 3, 4, 6, 1, 0, 5), (2, 6, 6, 3, 4), (2, 1, 1, 3), (2, 0, 0, 3)])
@pytest.mark.parametrize("name", VIEWS)
def test_a_view_becomes_a_copy(name, counts):
    calls = [(torch.randn(6, 6), n) for n in counts]
    follow_eager(written_through(VIEWS[name]), calls, hits=0, executors=["torch"])


def test_a_reshape_that_copies_serves_every_narrower_width():
    fast = follow_eager(VIEWS["reshape"], [(torch.randn(3, 9), n) for n in (2, 3, 4, 8, 9)], hits=2)
    assert sferic.stats(fast).traces == 3


def images(x):
    return x.expand(1, 8, 6, 6).contiguous(memory_format=torch.channels_last)


def attend(x, queries, keys, mask=None):
    return F.scaled_dot_product_attention(x[None, None, :queries], *[x[None, None, :keys]] * 2, mask)


def first(x, n):
    """As `x[:n]`, with a size that depends on data."""
    return x[torch.arange(len(x)) < n]


SIZED = {
    "padding": lambda x, n: F.conv2d(images(x), torch.ones(8, 8, 3, 3), padding=n),
    "depthwise padding": lambda x, n: F.conv2d(images(x), torch.ones(8, 1, 3, 3), padding=n, groups=8),
    "stride": lambda x, n: F.conv2d(images(x), torch.ones(8, 8, 3, 3), stride=n),
    "dilation": lambda x, n: F.conv2d(images(x), torch.ones(8, 8, 2, 2), dilation=n),
    "transposed": lambda x, n: F.conv_transpose2d(images(x), torch.ones(8, 8, 3, 3), padding=n),
    "image": lambda x, n: F.conv2d(images(x)[:, :, :n], torch.ones(8, 8, 3, 3), padding=2),
    "pool": lambda x, n: F.max_pool2d(images(x)[:, :, :n], 2, padding=1),
    "global pool": lambda x, n: F.adaptive_avg_pool2d(images(x)[:, :, :n], 1),
    "adaptive pool": lambda x, n: F.adaptive_avg_pool2d(images(x), n),
    "upsample": lambda x, n: F.interpolate(images(x)[:, :, :n], scale_factor=2.0),
    "product": lambda x, n: x[:n, :n] @ x[:n] + x[:, :n].T @ x,
    "batches": lambda x, n: first(x, n)[:, None] @ x.expand(3, 6, 6),
    "addend": lambda x, n: torch.addmm(first(x, n), x[:3], x),
    "queries": lambda x, n: attend(x, n, 6),
    "keys": lambda x, n: attend(x, 6, n),
    "mask": lambda x, n: attend(x, 3, 6, first(x.detach(), n)),
    "pad": lambda x, n: F.pad(x, (n, -n)) * 2,
    "reflect": lambda x, n: F.pad(x, (n, 1), "reflect") * 2,
    "roll": lambda x, n: x.roll(n, 1) + x[:n].roll(1, 0).sum(),
    "interleave": lambda x, n: x.repeat_interleave(2, 0, output_size=4 * n),
    "one_hot": lambda x, n: F.one_hot((x > 0).long(), n) * 2,
    "arange": lambda x, n: torch.arange(n, 6) + torch.arange(0, 12, n).sum(),
    "reductions": lambda x, n: x[:n].softmax(0).sum() + x[:n].mean(0) + x[:n].logsumexp(0),
    "extremes": lambda x, n: first(x, n).amax(0) + first(x, n).argmin(),
    "norms": lambda x, n: F.layer_norm(x[:, :n], (max(n, 0),)),
    "groups": lambda x, n: F.group_norm(x[None, :, :n], 2),
    "broadcast loss": lambda x, n: F.mse_loss(*torch.broadcast_tensors(first(x, n), x[:3])),
    "empty part": lambda x, n: torch.cat([first(x[0], n), x]) * 2,
    "statistics": lambda x, n: (F.batch_norm(first(x, n), mean := torch.ones(6), torch.ones(6), training=True), mean),
    "loss": lambda x, n: F.cross_entropy(first(x, n), first(torch.arange(6), n), ignore_index=n - 1),
    "split": lambda x, n: x[:n].split(n)[0] * 2 if n >= 0 else x[:0].split(n),
    "unused topk": lambda x, n: (x.topk(n), x * 2)[1],
    "integer power": lambda x, n: (x.long() ** n, x * 2**n),
    "overlap": lambda x, n: (y := x * 2)[3:5].add_(y[n : n + 2]),
}


@pytest.mark.parametrize("tracked", [False, TRACKED])
@pytest.mark.parametrize("name", SIZED)
def test_a_size_crosses_its_bounds(name, tracked):
    counts = (1, 0, 1, 1, 2, 4) if name == "overlap" else (2, 3, 3, 1, 1, 0, 0, -1, 6, 7)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=UserWarning, module="torch|tests")
        follow_eager(SIZED[name], [(torch.randn(6, 6, requires_grad=tracked), n) for n in counts])


INTEGERS = {
    "clamp": lambda x, n: x.clamp(max=n),
    "in place": lambda x, n: x.clamp_(min=n),
    "add": lambda x, n: x + n,
    "alpha": lambda x, n: x.add(x, alpha=n),
    "compare": lambda x, n: x < n,
    "fill": lambda x, n: x.masked_fill(x > 0, n) + torch.full_like(x, n),
    "where": lambda x, n: torch.where(x > 0, x, n),
    "assign": lambda x, n: (x.__setitem__(0, n), x)[1],
    "unused": lambda x, n: (x.clamp(max=n), x + 1)[1],
    "from data": lambda x, n: x.clamp(max=torch.tensor(n).item()),
    "product": lambda x, n: x.float() * (n * n * n),
}


@pytest.mark.parametrize("dtype", [torch.int32, pytest.param(torch.uint8, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", INTEGERS)
def test_an_int_leaves_its_dtype(name, dtype):
    numbers = (3, 4, 5, 2**31 + 5, -(2**31) - 1, 256, -1, 2**31 - 1)
    follow_eager(INTEGERS[name], [(torch.arange(-2, 3).to(dtype), n) for n in numbers])


FLOATS = {
    "clamp": lambda x, f: x.clamp(min=f),
    "fill": lambda x, f: x.masked_fill(x > 0, f),
    "alpha": lambda x, f: x.add(x, alpha=f),
    "scale": lambda x, f: x * f,
    "power": lambda x, f: x**f,
    "setting": lambda x, f: F.celu(x, f),
    "root": lambda x, f: x * abs(f**0.5),
    "literal": lambda x, f: x + torch.tensor([f]),
    "assign": lambda x, f: (x.__setitem__(0, f), x.half().masked_fill(x > 0, f))[1],
    "to int": lambda x, f: x * int(f),
}


@pytest.mark.parametrize("name", FLOATS)
def test_a_float_takes_special_values(name):
    x = torch.tensor([-math.inf, -2.0, -0.0, 0.0, 3.0])
    numbers = (1.5, 2.5, 3.5, 0.5, 0.0, -0.0, -1.0, 1e39, math.inf, math.nan)
    follow_eager(FLOATS[name], [(x, number) for number in numbers])


def test_a_pinned_zero_keeps_its_sign():
    follow_eager(lambda x, f: x * math.copysign(1, f), [(torch.ones(2), f) for f in (1.0, 0.0, 0.0, -0.0, -0.0)])


@pytest.mark.parametrize("search", [lambda x: x.nonzero() * 2, lambda x: torch.where(x)[1]])
def test_a_search_that_first_found_one_element_has_eagers_strides(search):
    fast = sferic.compile(search, executors=["torch"])
    fast(torch.eye(1, 6).view(2, 3))
    torch.testing.assert_close(served(fast, torch.ones(2, 3)), search(torch.ones(2, 3)), check_stride=True)
