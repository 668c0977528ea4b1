"""Simplification changes no result, and does the work that it promises."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import sferic
from sferic.ir import evaluate
from sferic.transforms import constant_folding
from tests.support.lowering import op_names, simplified
from tests.support.recording import record, trace

EDGES = torch.tensor([[0.0, -0.0, float("nan")], [float("inf"), 1.00001, -3.0]])


@pytest.mark.parametrize(
    ("function", "remaining"),
    [
        (lambda x: (x * 1 / 1 - 0) ** 1, 0),
        (lambda x: x.clone().double().float(), 0),
        (lambda x: x.t().t().view(6).view(3, 2).view(2, 3)[:].expand(2, 3), 0),
        (lambda x: x + 0, 1),
        (lambda x: x - -0.0, 1),
        (lambda x: x.half().float(), 2),
        (lambda x: x.div(1, rounding_mode="floor"), 1),
        (lambda x: x.view(torch.int32).view(6).view(2, 3).view(torch.float32), 2),
        (lambda x: x.t().contiguous(), 2),
        (lambda x: x * 0.0 + x * -0.0 + x * 0.0, 4),
    ],
)
def test_identities_hold_bit_for_bit(function, remaining):
    graph = simplified(trace(lambda x: function(x).neg(), torch.ones(2, 3)))
    assert len(graph.nodes) - len(["neg", "own"]) == remaining
    assert torch.equal(evaluate(graph, EDGES)[0].view(torch.int32), function(EDGES).neg().view(torch.int32))


def test_square_transposes_that_dont_cancel_stay():
    def function(x):
        return x.permute(1, 2, 0).permute(1, 2, 0) + 1

    x = torch.ones(1).expand(2, 2, 2)
    assert op_names(simplified(trace(function, x))).count("aten.permute") == 2


@pytest.mark.parametrize(("rows", "terms", "exponentials"), [(4, 12, 12), (1 << 18, 2, 2), (1 << 18, 12, 24)])
def test_equal_results_are_merged_unless_many_large_ones_would_have_to_be_kept(rows, terms, exponentials):
    def function(x):
        total = sum((x + step).exp().sum() for step in range(terms))
        return sum(((x + step).exp() / total).amax() for step in range(terms))

    x = torch.randn(rows, 2)
    graph = simplified(trace(function, x))
    assert op_names(graph).count("aten.exp") == exponentials
    assert torch.equal(evaluate(graph, x)[0], function(x))


def test_folding_is_bounded(monkeypatch):
    def function(x):
        return x + torch.arange(64.0).cos(), x + torch.arange(64.0).sin()

    def computed():
        return {"aten.cos", "aten.sin"} & set(op_names(simplified(trace(function, torch.ones(64)))))

    assert computed() == set()
    monkeypatch.setattr(constant_folding, "LARGEST_TOTAL", 2 * 64 * 4)
    assert computed() == {"aten.sin"}
    monkeypatch.setattr(constant_folding, "LARGEST_CONSTANT", 63 * 4)
    assert computed() == {"aten.cos", "aten.sin"}


def test_a_branch_on_constants_needs_no_check():
    graph = simplified(trace(lambda x: x + 1 if (torch.arange(4) >= 0).all() else x, torch.ones(2)))
    assert op_names(graph) == ["aten.add.Tensor", "memory.own"]


@pytest.mark.parametrize("executors", [["torch"], ["cpu"]])
def test_an_unused_lookup_still_raises(executors):
    fast = sferic.compile(lambda x, at: (x[at], x + 1)[1], executors=executors)
    for at in (0, 1):
        fast(torch.ones(3), torch.tensor([at]))
    assert sferic.stats(fast).hits == 1
    with pytest.raises(IndexError):
        fast(torch.ones(3), torch.tensor([7]))


def lower_triangle():
    return torch.ones(5, 5, dtype=torch.bool).tril()


def additive(allowed, blocked):
    return torch.zeros(allowed.shape).masked_fill(~allowed, blocked)


@pytest.mark.parametrize(
    ("make_mask", "has_mask"),
    [
        (lambda: torch.ones(2, 1, 5, 5, dtype=torch.bool), False),
        (lambda: torch.zeros(1, 5).expand(2, 4, 5, 5), False),
        (lower_triangle, True),
        (lambda: additive(lower_triangle(), -torch.inf)[None, None].expand(2, 1, 5, 5), True),
        (lambda: additive(lower_triangle(), torch.finfo(torch.float32).min), True),
        (lambda: torch.ones(5, 5), True),
    ],
)
def test_constant_masks(make_mask, has_mask):
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, make_mask())

    graph = simplified(trace(function, *torch.randn(3, 2, 4, 5, 8)))
    (node,) = [node for node in graph.nodes if "attention" in node.op.name]
    assert (node.argument("attn_mask") is not None) == has_mask
    fresh = torch.randn(3, 2, 4, 5, 8)
    fresh[1, 0, 0, 4, 0] = torch.nan  # in the last key of one head
    assert_close(evaluate(graph, *fresh)[0], function(*fresh), equal_nan=True)


@pytest.mark.parametrize(
    ("repeat", "is_grouped"),
    [
        (lambda x: x[:, :, None, :, :].expand(-1, -1, 3, -1, -1).flatten(1, 2), True),
        (lambda x: x.repeat_interleave(3, dim=1), True),
        (lambda x: x[:, None].expand(-1, 3, -1, -1, -1).flatten(1, 2), False),
        (lambda x: x.repeat(1, 3, 1, 1), False),
    ],
)
def test_grouped_keys_are_not_copied(repeat, is_grouped):
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, repeat(k), repeat(v))

    def inputs(length):
        return torch.randn(2, 6, 3, 8), torch.randn(2, 2, length, 8), torch.randn(2, 2, length, 8)

    graph = simplified(record(function, *inputs(5), dynamic={1: [2], 2: [2]}).graph)
    assert (op_names(graph) == ["aten.scaled_dot_product_attention", "memory.own"]) == is_grouped
    fresh = inputs(9)
    assert_close(evaluate(graph, *fresh)[0], function(*fresh))
