"""An optimizer's step needs no variant for each set of parameters that have a gradient."""

import pytest
import torch

import sferic
from tests.support.eager import assert_same, without_kernels

SHAPES = [(4,), (4,), (3, 4), (3, 4), (4,), (2,)]
OPTIMIZERS = {
    "AdamW": lambda groups: torch.optim.AdamW(groups, 0.1),
    "SGD": lambda groups: torch.optim.SGD(groups, 0.1, momentum=0.9),
}


def train(make, wrap, patterns):
    torch.manual_seed(0)
    weights = [torch.nn.Parameter(torch.randn(shape)) for shape in SHAPES]
    optimizer, steps = make([{"params": weights[:4]}, {"params": weights[4:], "lr": 0.3}]), []
    optimizer.register_step_post_hook(lambda *_: steps.append(None))
    step = wrap(optimizer)
    for used in patterns:
        for at, weight in enumerate(weights):
            weight.grad = torch.randn_like(weight) if used >> at & 1 else None
        step()
    return step, [weights, [weight.grad for weight in weights], optimizer.state_dict(), len(steps)]


def and_zero_grad(optimizer):
    def step():
        optimizer.step()
        optimizer.zero_grad()

    return step


@pytest.mark.parametrize("target", [lambda optimizer: optimizer.step, and_zero_grad])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_gradients_that_come_and_go(name, target):
    patterns = [*range(31, 0, -2), *range(63, 40, -1)]
    _, want = train(OPTIMIZERS[name], target, patterns)
    fast, got = train(OPTIMIZERS[name], lambda optimizer: without_kernels(target(optimizer), strict=True), patterns)
    assert_same(got, want)
    stats = sferic.stats(fast)
    assert stats.traces <= 8 and not stats.fallbacks, sferic.explain(fast)
    assert "one parameter at a time" in sferic.explain(fast) and sferic.graphs(fast)


def test_two_patterns_keep_the_whole_step_in_one_graph():
    fast, _ = train(OPTIMIZERS["AdamW"], lambda optimizer: without_kernels(optimizer.step), [63, 7] * 4)
    assert sferic.stats(fast).hits == 5 and "Opaque calls" not in sferic.explain(fast)
