"""A custom op's Python body has its effects once a call, and one that only computes stays in the graph."""

import itertools
import logging
import math
import random
import types

import numpy
import pytest
import torch
from torch.testing import assert_close

import sferic
from tests.support.eager import serves, without_kernels

SCALE = 2.0
total = 0
log = []
record = {"calls": 0}
counts = torch.zeros(())
names = (f"op_bodies::op_{number}" for number in itertools.count())


class Tally:
    calls = 0

    def add(self, x):
        Tally.calls += 1
        return x + 1


def custom(body):
    op = torch.library.custom_op(next(names), body, mutates_args=(), schema="(Tensor x) -> Tensor")
    op.register_fake(torch.empty_like)
    return op


def rebinding(x):
    global total
    total += 1
    return x + 1


def appending(x):
    log.append(None)
    return x + 1


def through_a_helper(x):
    return appending(x)


def on_a_class(x):
    return Tally().add(x)


def in_an_item(x):
    record["calls"] += 1
    return x + 1


def in_a_tensor(x):
    counts.add_(1)
    return x + 1


COUNTERS = {
    rebinding: lambda: total,
    appending: lambda: len(log),
    through_a_helper: lambda: len(log),
    on_a_class: lambda: Tally.calls,
    Tally().add: lambda: Tally.calls,
    in_an_item: lambda: record["calls"],
    in_a_tensor: lambda: counts.item(),
}


@pytest.mark.parametrize("body", COUNTERS)
def test_a_body_with_effects_runs_once_although_a_later_check_misses(body):
    op, count = custom(body), COUNTERS[body]

    def function(x):
        y = op(x.sin())
        return y * 2 if y.sum() > 3 else y * 3

    fast = without_kernels(function, strict=True)
    for sign in (1, 1, 1, -1, -1, 1, -1, 1):
        x, before = sign * (torch.rand(3) + 0.1), count()
        assert_close(fast(x), (x.sin() + 1) * (2 if sign > 0 else 3))
        assert count() == before + 1
    assert sferic.stats(fast).hits >= 3


def test_a_body_with_effects_runs_once_although_an_op_raises():
    def picky(x):
        log.append(None)
        if x.sum() < 0:
            raise ValueError("negative")
        return x + 1

    op = custom(picky)
    fast = without_kernels(lambda x, index: op(x)[index])
    for value, index, error in [(-1, 0, ValueError), *[(1, 0, None)] * 4, (1, 9, IndexError), (-1, 0, ValueError)]:
        before, raised = len(log), None
        try:
            fast(torch.full((3,), float(value)), torch.tensor([index]))
        except (ValueError, IndexError) as caught:
            raised = type(caught)
        assert (raised, len(log)) == (error, before + 1)
    assert sferic.stats(fast).hits


def test_the_function_sees_what_the_body_has_written():
    op = custom(rebinding)
    fast = without_kernels(lambda x: op(x) * total)
    for _ in range(6):
        x = torch.randn(3)
        assert_close(fast(x), (x + 1) * total)
    assert sferic.stats(fast).hits


def test_a_users_pass_never_runs_it_twice():
    op, before = custom(appending), len(log)
    with pytest.raises(sferic.SfericError, match="whose body uses `log`"):
        without_kernels(lambda x: op(x) * 2, transforms=[lambda graph: graph])(torch.ones(2))
    assert len(log) == before + 1


def rarely_logging(x):
    if x.sum() > 100:
        logging.info("large")
    return x + 1


@pytest.mark.parametrize(
    "body", [rarely_logging, lambda x: x + random.random(), lambda x: x + numpy.random.rand(), lambda x: print() or -x]
)
def test_output_and_draws_make_an_opaque_call(body):
    op = custom(body)
    fast = without_kernels(lambda x: op(x.sin()) * 2)
    fast(torch.ones(2))
    assert "whose body uses" in sferic.explain(fast)


ACTIVATIONS = {"relu": torch.nn.functional.relu}
settings = types.SimpleNamespace(gain=3.0)


def halved(array):
    return [row / SCALE for row in array]


def computing(x):
    rows = halved(x.detach().numpy())
    return torch.from_numpy(numpy.array(rows)) * math.sqrt(SCALE) + with_tables(x).to(torch.float32)


def with_tables(x):
    return ACTIVATIONS["relu"](x) * settings.gain + counts


def test_a_body_that_only_computes_stays_in_the_graph():
    op = custom(computing)
    op.register_autograd(
        lambda ctx, grad: grad * ctx.factor, setup_context=lambda ctx, inputs, output: vars(ctx).update(factor=2)
    )
    calls = [torch.randn(3, requires_grad=True) for _ in range(3)]
    fast = serves(lambda x: op(x.sin()) * 2, calls, traces=1)
    assert "Opaque calls" not in sferic.explain(fast)
