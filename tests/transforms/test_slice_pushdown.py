import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sferic
from tests.support.eager import follow_eager

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def follow(function, shapes=((2, 6, 8),) * 2, **options):
    """The shapes of the products' results, in a function whose later calls match eager."""
    fast = follow_eager(function, [torch.randn(shape) for shape in shapes], **{"executors": ["torch"], **options})
    products = [node for node in sferic.graphs(fast)["autograd"].walk() if node.op.packet == "aten.linear"]
    return [node.output.shape for node in products]


def layer(features=8):
    return nn.Linear(8, features)


@pytest.mark.parametrize("executor", ["torch", "cpu"])
@pytest.mark.parametrize(("row", "rows"), [(0, 1), (-1, 1), (slice(-1, None), 1), (slice(1, 4), 3)])
def test_a_residual_block_computes_the_rows_that_are_read(row, rows, executor):
    up, down = layer(16), nn.Linear(16, 8)

    def block(x):
        return F.layer_norm(x + down(F.gelu(up(F.rms_norm(x, (8,))))), (8,))[:, row] * 2

    assert follow(block, executors=[executor]) == [(2, rows, 16), (2, rows, 8)]


def test_the_last_row_of_any_length():
    head = layer(20)
    shapes = [(1, length, 8) for length in (5, 6, 9, 2, 30)]
    assert follow(lambda x: head(x).log_softmax(-1)[:, -1] + 1, shapes, hits=3, executors=["cpu"]) == [(1, 1, 20)]


@pytest.mark.parametrize(
    ("options", "rows"),
    [({}, 1), ({"attn_mask": torch.ones(6, 6, dtype=torch.bool).triu()}, 1), ({"is_causal": True}, 6)],
    ids=["plain", "masked", "causal"],
)
def test_attention_needs_every_key_but_one_query(options, rows):
    query, key, out = layer(), layer(), layer()

    def attend(x):
        q, k = (each(x).view(2, 6, 2, 4).transpose(1, 2) for each in (query, key))
        return out(F.scaled_dot_product_attention(q, k, k, **options).transpose(1, 2).flatten(2))[:, 2] + 1

    assert follow(attend, executors=["cpu"]) == [(2, rows, 8), (2, 6, 8), (2, 1, 8)]


def test_an_encoder_layer_is_opened_up():
    encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    assert follow(lambda x: encoder(x)[:, 0] + 1, executors=["cpu"]) == [(2, 6, 24), (2, 1, 8), (2, 1, 16), (2, 1, 8)]


@pytest.mark.parametrize(
    "tail",
    [
        lambda y: y[:, 0],  # a view, through which the caller can reach the other rows
        lambda y: (y[:, 0] + 1, y),
        lambda y: y[:, 0] + y[:, 1],
        lambda y: y[:, :-1] + 1,
        lambda y: y[:, ::3] + 1,
        lambda y: y.softmax(1)[:, 0] + 1,
        lambda y: (y - y.mean(1, keepdim=True))[:, 0] + 1,
        lambda y: F.layer_norm(y, (6, 8))[:, 0] + 1,
        lambda y: y.reshape(2, 8, 6)[:, 0] + 1,
        lambda y: y.cumsum(1)[:, 0] + 1,
        lambda y: y[:, 0].as_strided((3,), (9,)) + 1,
        lambda y: torch.rand_like(y[:, 0]) + y[:, 0],
        lambda y: F.dropout(y, 0.5)[:, 0] + 1,
        lambda y: y.view(torch.int16)[:, 0] * 0,
    ],
)
def test_what_needs_other_rows_stays_whole(tail):
    linear = layer()
    assert follow(lambda x: tail(linear(x))) == [(2, 6, 8)]


def test_an_error_in_an_unread_row_is_still_raised():
    def quotients(x):
        return (7 // F.linear(x, torch.eye(8)).long())[:, 0] + 1

    broken = torch.full((2, 6, 8), 2.0)
    broken[1, 5, 3] = 0
    fast = follow_eager(quotients, [torch.full((2, 6, 8), 3.0), torch.full((2, 6, 8), 4.0), broken])
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fast(broken)


def test_a_row_that_is_chosen_later_from_data():
    linear = layer()

    def chosen(x):
        y = linear(x)
        return y[:, int(x.sum(-1)[0].argmax())] + 1

    follow(chosen, [(2, 6, 8)] * 12)


def test_a_nan_in_an_unread_row_still_reaches_the_weights_gradient():
    linear, x = layer(), torch.randn(2, 6, 8)
    x[0, 3, 1] = torch.nan
    with torch.enable_grad():
        follow_eager(lambda x, linear: linear(x)[:, 0] + 1, [(x, linear)] * 2)


STEPS = [
    lambda y: y.tanh(),
    lambda y: y * y.sigmoid(),
    lambda y: y + torch.arange(y.shape[-2])[:, None],
    lambda y: y.transpose(0, 1),
    lambda y: y.transpose(-1, -2).contiguous(),
    lambda y: y.unsqueeze(1).sum(1),
    lambda y: y.flatten(0, 1).unflatten(0, y.shape[:2]),
    lambda y: y.softmax(-1),
    lambda y: y - y.amax(0),
    lambda y: y / (1 + y.std(-1, keepdim=True)),
    lambda y: F.layer_norm(y, y.shape[-1:]),
    lambda y: y.double().float(),
    lambda y: y @ torch.ones(y.shape[-1], 6).tril(),
    lambda y: y + F.linear(y, torch.ones(y.shape[-1], y.shape[-1]).triu()),
]


@pytest.mark.parametrize("executor", ["torch", pytest.param("cpu", marks=pytest.mark.slow)])
def test_random_chains_match_eager(executor):
    narrowed = 0
    for seed in range(60):
        rng, linear = random.Random(seed), layer(6)
        steps, axis, index = rng.choices(STEPS, k=3), rng.randrange(2), rng.randrange(-4, 4)

        def chain(x, steps=steps, axis=axis, index=index, linear=linear):
            y = linear(x)
            for step in steps:
                y = step(y)
            return y.select(axis, index).t() * 2

        narrowed += follow(chain, [(4, 6, 8)] * 2, executors=[executor])[0] != (4, 6, 6)
    assert narrowed >= 15
