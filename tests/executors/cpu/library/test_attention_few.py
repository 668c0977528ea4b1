"""Attention for a few queries, as in decoding."""

import functools

import pytest
import torch
from torch import randn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

from tests.support.cpu_kernels import assert_matches, assert_near, compiled, library_marks, library_ops, renewed
from tests.support.eager import served

pytestmark = library_marks

attend = functools.partial(scaled_dot_product_attention, enable_gqa=True)
DTYPES = [torch.float32, torch.bfloat16, torch.float16]

# Queries, keys, features, features of values, heads, and heads with keys of their own.
SIZES = [(1, 1, 2, 3, 1, 1), (1, 129, 64, 64, 6, 2), (4, 37, 80, 130, 3, 1), (2, 700, 20, 7, 2, 2)]


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_result_is_rounded_once(dtype):
    for queries, keys, features, value_features, heads, key_heads in SIZES:
        shapes = (queries, heads, features), (keys, key_heads, features), (keys, key_heads, value_features)
        operands = [randn(2, *shape, dtype=dtype).transpose(1, 2) for shape in shapes]
        keep = torch.rand(2, 1, queries, keys) > 0.3
        keep[0, ..., :300] = False  # whole chunks, or all the keys
        for mask in ([], [keep], [randn(heads, keys, queries, dtype=dtype).mT], [randn(queries, keys)]):
            fast, args = compiled(attend, *operands, *mask), [renewed(x) for x in (*operands, *mask)]
            exact = attend(*(x.double() if x.is_floating_point() else x for x in args))
            assert_close(served(fast, *args).double(), exact, rtol=torch.finfo(dtype).eps * 0.51, atol=1e-5)
            assert library_ops(fast)


@pytest.mark.parametrize("number", [torch.nan, torch.inf, -torch.inf, 1e4])
def test_a_special_value_in_one_chunk(number):
    args = [randn(1, 2, 1, 16), randn(1, 2, 400, 16), randn(1, 2, 400, 16), torch.zeros(1, 2, 1, 400)]
    fast = compiled(attend, *args)
    for spoilt, place in ((1, (0, 0, 200, 0)), (2, (0, 0, 200, 0)), (3, (0, 0, 0, 200))):
        copies = [x.clone() for x in args]
        copies[spoilt][place] = number
        with sdpa_kernel(SDPBackend.MATH):
            want = attend(*copies)
        assert_near(served(fast, *copies), want)


def test_the_bits_do_not_depend_on_the_threads():
    args = randn(1, 6, 1, 32), randn(1, 3, 500, 32), randn(1, 3, 500, 32)
    fast, before, results = compiled(attend, *args), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(assert_matches(fast, attend, *args))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


def grow(query, keys, values, key, value):
    keys, values = torch.cat([keys, key * 2], 2), torch.cat([values, value], 2)
    return attend(query, keys, values), keys, values


def slide(query, keys, values, key, value):
    keys, values = torch.cat([keys, key], 2), torch.cat([values, value], 2)
    window = keys[:, :, 1:], values[:, :, 1:]
    return attend(query, keys, values), *window


def read_first(query, keys, values, key, value):
    keys, values = torch.cat([keys, key], 2), torch.cat([values, value], 2)
    return attend(query + keys.mean(), keys, values), keys, values


def query_the_cache(query, keys, values, key, value):
    keys, values = torch.cat([keys, key], 2), torch.cat([values, value], 2)
    return attend(keys[:, :, :1], keys, values), keys, values


def read_twice(query, keys, values, key, value):
    out, keys, values = grow(query, keys, values, key, value)
    return (attend(out, keys, values),)


def step_inputs(length, features, dtype=None):
    old = [randn(2, 2, length + 1, features, dtype=dtype)[:, :, 1:] for _ in range(2)]
    new = [randn(2, 2, 2, features, dtype=dtype).transpose(1, 2) for _ in range(2)]
    return randn(2, 4, 2, features, dtype=dtype), *old, *new


@pytest.mark.parametrize("features", [20, 64])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_a_cache_grows_inside_the_kernel(dtype, features):
    def inputs(length):
        return [x.contiguous() for x in step_inputs(length, features, dtype)]

    fast = compiled(grow, *inputs(9), dynamic={1: [2], 2: [2]})
    for length in (3, 127, 300):
        args = inputs(length)
        _, *caches = assert_matches(fast, grow, *args, tolerance=max(1e-5, 2 * torch.finfo(dtype).eps))
        assert all(map(torch.equal, caches, grow(*args)[1:]))
    assert library_ops(fast) == [["cat", "cat", "scaled_dot_product_attention"]]


@pytest.mark.parametrize(
    ("function", "joined"),
    [(slide, 2), (read_first, 1), (query_the_cache, 1), (read_twice, 2), (lambda *args: grow(*args)[:1], 2)],
)
def test_other_uses_of_a_cache(function, joined):
    fast = compiled(function, *step_inputs(9, 16))
    assert_matches(fast, function, *step_inputs(9, 16))
    assert library_ops(fast)[0].count("cat") == joined
