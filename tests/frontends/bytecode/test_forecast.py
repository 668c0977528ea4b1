"""A loop that is sure to cross the limit on nodes is refused early, and no other is."""

import pytest
import torch

import sferic
from sferic.frontends.bytecode import forecast, interpreter
from sferic.frontends.recording.building import RecordingBuilder
from tests.support.eager import assert_same, served, without_kernels


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(forecast, "SPACING", 10)
    monkeypatch.setattr(interpreter, "MAX_NODES", 400)


def flat(x, rounds=500):
    for _ in range(rounds):
        x = x + 1
    return x


def nested(x):
    for _ in range(100):
        for step in range(6):
            if step == 2:
                continue
            x = flat(x, 1)
    return x


def breaking(x):
    for step in range(10**6):
        if step == 100:
            break
        x = x + 1
    return x


def returning(x):
    for _ in range(10):
        for step in range(10**6):
            x = x + 1
            if step == 100:
                return x
    return None


@pytest.mark.parametrize("function", [flat, nested])
def test_a_long_loop_is_refused_early(function, monkeypatch):
    added, add = [], RecordingBuilder.add
    monkeypatch.setattr(RecordingBuilder, "add", lambda *args, **kwargs: added.append(0) or add(*args, **kwargs))
    with pytest.warns(sferic.SfericWarning, match="400 tensor ops"):
        assert_same(without_kernels(function)(torch.zeros(())), torch.tensor(500.0))
    assert len(added) < 100


@pytest.mark.parametrize("function", [breaking, returning, lambda x: flat(x, 350)])
def test_a_loop_that_fits_is_compiled(function):
    fast, x = without_kernels(function), torch.randn(())
    fast(x)
    assert_same(served(fast, x + 1), function(x + 1))
