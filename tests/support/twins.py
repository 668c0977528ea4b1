"""Compare a compiled function with its eager twin."""

import collections
import math

import torch

import sferic


def compiled(function, **options):
    """Compiled with no generated kernel, which tests of the frontend don't need."""
    return sferic.compile(function, executors=["torch"], **options)


def assert_same(got, want):
    """Equal in type and value, all the way down."""
    assert type(got) is type(want), f"{got!r} is not of the type of {want!r}"
    if isinstance(want, torch.Tensor):
        torch.testing.assert_close(got, want, equal_nan=True)
    elif isinstance(want, dict):
        assert list(got) == list(want)
        assert_same(list(got.values()), list(want.values()))
    elif isinstance(want, list | tuple | collections.deque):
        assert len(got) == len(want), f"{got!r} != {want!r}"
        for got_item, want_item in zip(got, want, strict=True):
            assert_same(got_item, want_item)
    elif isinstance(want, float):
        assert math.isclose(got, want, rel_tol=1e-5, abs_tol=1e-6) or got == want or (got != got and want != want)
    elif hasattr(want, "__dict__") and not callable(want) and got is not want:
        assert_same(vars(got), vars(want))
    else:
        assert got == want


def served(function, *args, **kwargs):
    """The result of a call that compiled code must serve."""
    hits = sferic.stats(function).hits
    result = function(*args, **kwargs)
    assert sferic.stats(function).hits == hits + 1, sferic.explain(function)
    return result
