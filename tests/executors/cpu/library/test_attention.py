"""The attention kernels of the cpu executor's library."""

import functools

import pytest
import torch
from torch import randn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attend

from tests.support.cpu_kernels import (
    assert_matches,
    assert_near,
    checked,
    compiled,
    library_marks,
    library_ops,
    renewed,
)

pytestmark = library_marks

# Queries, keys, features, heads, and heads with keys of their own.
SIZES = [
    (1, 37, 64, 6, 2),
    (3, 5, 7, 2, 2),
    (5, 1, 8, 2, 1),
    (77, 77, 20, 2, 2),
    (70, 200, 72, 4, 2),
    (130, 33, 8, 1, 1),
]


def operands(queries, keys, features, heads, key_heads, batch=2):
    shapes = (queries, heads), (keys, key_heads), (keys, key_heads)
    return [randn(batch, length, count, features).transpose(1, 2) for length, count in shapes]


def mask_of(kind, queries, keys):
    if kind == "bool":
        keep = torch.rand(2, 1, queries, keys) > 0.3
        keep[0, 0, -1] = False  # a query that sees nothing
        return keep
    if kind == "padding":
        return (torch.arange(keys) < torch.tensor([[keys], [keys // 2 + 1]])).view(2, 1, 1, keys)
    return randn(queries, keys) if kind == "float" else randn(keys, queries).T


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("kind", [None, "causal", "bool", "padding", "float", "transposed"])
def test_forward(sizes, kind):
    function = functools.partial(attend, is_causal=kind == "causal", enable_gqa=True)
    masks = [] if kind in (None, "causal") else [mask_of(kind, *sizes[:2])]
    assert library_ops(checked(function, *operands(*sizes), *masks)) == [["scaled_dot_product_attention"]]


@pytest.mark.parametrize("sizes", SIZES[1:])
@pytest.mark.parametrize("kind", [None, "causal", "bool"])
def test_gradients(sizes, kind):
    function = functools.partial(attend, is_causal=kind == "causal", enable_gqa=True, scale=0.2)
    masks = [mask_of(kind, *sizes[:2])] if kind == "bool" else []
    examples = [x.requires_grad_() for x in operands(*sizes)]
    fast, leaves = compiled(function, *examples, *masks), [renewed(x) for x in examples]
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        got, want = fast(*leaves, *masks), function(*leaves, *masks)
    finally:
        torch.set_num_threads(before)
    seed = torch.randn_like(want)
    assert_near(got, want)
    assert_near(*(torch.cat([g.flatten() for g in torch.autograd.grad(y, leaves, seed)]) for y in (got, want)))
    assert any(ops[0].endswith("backward") for ops in library_ops(fast))


@pytest.mark.usefixtures("no_matrix_instructions")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["causal", "bool", "float", "transposed"])
def test_narrow_floats(kind, dtype):
    function = functools.partial(attend, is_causal=kind == "causal", enable_gqa=True)
    masks = [] if kind == "causal" else [mask_of(kind, 150, 140)]
    masks = [mask if mask.dtype == torch.bool else mask.to(dtype) for mask in masks]
    examples = [x.to(dtype).requires_grad_() for x in operands(150, 140, 20, 2, 2)]
    fast, leaves = compiled(function, *examples, *masks), [renewed(x) for x in examples]
    got = fast(*leaves, *masks)
    exact = function(*(x.double() if x.is_floating_point() else x for x in (*leaves, *masks)))
    seed, step = torch.randn_like(got), torch.finfo(dtype).eps
    assert_near(got.double(), exact, step * 0.51)
    for pair in zip(*(torch.autograd.grad(y, leaves, seed) for y in (got, exact)), strict=True):
        assert_near(*pair, 2 * step)
    assert len(library_ops(fast)) == 2


@pytest.mark.parametrize("is_causal", [False, True])
def test_many_queries_share_each_block_of_keys(is_causal):
    assert library_ops(checked(functools.partial(attend, is_causal=is_causal), *operands(300, 250, 8, 16, 16)))


@pytest.mark.parametrize("queries", [1, 20])
def test_extreme_scores(queries):
    q, k, v = operands(queries, 120, 16, 2, 2)
    mask = torch.zeros(2, 1, queries, 120)
    mask[0, :, :, :100] = float("-inf")  # a whole block of keys
    mask[1, :, :, 50:] = torch.finfo().min
    fast = compiled(attend, q, k, v, mask)
    assert_matches(fast, attend, q.mul_(30), k, v, mask, tolerance=1e-4)
    k[1, 0, 3, 0] = float("nan")
    assert fast(q, k, v, mask).isnan().all(-1).all(-1).tolist() == [[False, False], [True, False]]


def spoil(x, number):
    x[0, 0, 2, 1] = number


SPOILERS = {
    "huge scores": lambda q, k, v, mask: q.mul_(1e8),
    "a NaN query": lambda q, k, v, mask: spoil(q, torch.nan),
    "an infinite query": lambda q, k, v, mask: spoil(q, torch.inf),
    "an infinite key": lambda q, k, v, mask: spoil(k, -torch.inf),
    "an infinite value": lambda q, k, v, mask: spoil(v, torch.inf),
    "a masked NaN": lambda q, k, v, mask: (spoil(v, torch.nan), mask[..., 2].fill_(-torch.inf)),
    "a NaN in the mask": lambda q, k, v, mask: spoil(mask, torch.nan),
    "infinity in the mask": lambda q, k, v, mask: spoil(mask, torch.inf),
    "a query that sees nothing": lambda q, k, v, mask: mask[0, 0, 2].fill_(-torch.inf),
    "a query masked by the lowest float": lambda q, k, v, mask: mask[0, 0, 2].fill_(torch.finfo().min),
}


@pytest.mark.parametrize("name", SPOILERS)
@pytest.mark.parametrize(("queries", "trains"), [(3, False), (20, False), (20, True)])
def test_special_values(name, queries, trains):
    inputs = [*operands(queries, 128, 16, 2, 2), torch.zeros(2, 1, queries, 128)]
    leaves = [x.requires_grad_(trains) for x in inputs[:3]]
    fast = compiled(attend, *inputs)
    with torch.no_grad():
        SPOILERS[name](*inputs)
    got = fast(*inputs)
    # Eager's back ends differ in how far an infinite score spreads, and in the gradient of a row of lowest floats.
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION if "lowest" in name else SDPBackend.MATH):
        want = attend(*inputs)
    assert library_ops(fast)
    assert_near(got, want)
    if trains:
        seed = torch.randn_like(want)
        # With huge scores, the gradients of the queries and keys are all rounding error.
        wanted = leaves[2:] if name == "huge scores" else leaves
        for pair in zip(*(torch.autograd.grad(y, wanted, seed) for y in (got, want)), strict=True):
            assert_near(*pair)


def test_values_may_be_wider_than_keys():
    assert library_ops(checked(attend, randn(2, 2, 9, 8), randn(2, 2, 11, 8), randn(2, 2, 11, 70)))


def test_one_program_serves_a_growing_cache():
    fast = compiled(attend, *operands(1, 9, 16, 2, 2), dynamic={1: [2], 2: [2]})
    for keys in (2, 16, 17, 300):
        assert_matches(fast, attend, *operands(1, keys, 16, 2, 2))
    assert library_ops(fast)


def test_dropout_stays_with_torch():
    function, examples = functools.partial(attend, dropout_p=0.5), operands(6, 6, 8, 2, 2)
    fast, results = compiled(function, *examples), []
    for run in (fast, function):
        torch.manual_seed(1)
        results.append(run(*examples))
    assert_near(*results)
    assert ["scaled_dot_product_attention"] not in library_ops(fast)
