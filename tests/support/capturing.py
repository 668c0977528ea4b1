"""Comparing a captured function with eager, with no kernels built: these tests are about what is recorded."""

import copy

import pytest
import torch
from torch.testing import assert_close

import sferic


def capture(function, **options):
    return sferic.compile(function, **{"executors": ["torch"], "strict": True, **options})


def agree(function, compiled, *args):
    """Call both on copies of the arguments. Results, arguments, errors and the random stream must be the same."""
    want_args, got_args, state = copy.deepcopy(args), copy.deepcopy(args), torch.get_rng_state()
    try:
        want = function(*want_args)
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        with pytest.raises(type(error)) as raised:
            compiled(*got_args)
        assert str(raised.value) == str(error)
        return
    after = torch.get_rng_state()
    torch.set_rng_state(state)
    got = compiled(*got_args)
    assert torch.equal(torch.get_rng_state(), after)
    assert_same(got, want)
    assert_same(got_args, want_args)


def assert_same(got, want):
    assert type(got) is type(want)
    if isinstance(want, tuple | list):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    elif isinstance(want, torch.Tensor):
        assert_close(got, want, equal_nan=True)
        assert got.requires_grad == want.requires_grad
    else:
        assert got == want


def serves(function, calls, traces, **options):
    """Check these calls against eager: at most `traces` of them are traced, and compiled code serves the rest."""
    compiled = capture(function, **options)
    for args in calls:
        agree(function, compiled, *(args if isinstance(args, tuple) else (args,)))
    stats = sferic.stats(compiled)
    assert stats.traces <= traces and stats.hits and not stats.fallbacks, sferic.explain(compiled)
    return compiled


def falls_back(function, reason, *args):
    compiled = capture(function, strict=False)
    with pytest.warns(sferic.SfericWarning, match=reason):
        for _ in range(2):
            agree(function, compiled, *args)
    assert not sferic.stats(compiled).hits
