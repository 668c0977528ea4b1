"""A large layer and its cross-entropy on a GPU: a block of rows at a time, inside a CUDA graph too."""

import pytest
import torch

import sferic
from tests.support.eager import backward_of_sum, follow_eager, gradients
from tests.support.gpu.graphs import counts, graphed, note_regions
from tests.support.gpu.targets import executor, needs_cuda
from tests.support.logits import arguments, as_step, count_as_large, products, shifted

pytestmark = [needs_cuda, pytest.mark.slow]


@pytest.fixture(autouse=True)
def small(monkeypatch):
    count_as_large(monkeypatch)


@pytest.mark.parametrize("function", [shifted, as_step(shifted)])
def test_the_peak_is_below_the_logits(function):
    calls = [arguments(seed, 4, 32, 4, 512, "cuda") for seed in range(3)]
    fast = follow_eager(function, calls[:2], executors=[executor("triton")])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    backward_of_sum(fast, *calls[2])
    assert torch.cuda.max_memory_allocated() - before < 4 * 32 * 512 * 4
    assert products(fast) == 3 and sferic.stats(fast).hits == 2


@pytest.mark.parametrize("is_whole_step", [False, True])
def test_the_loop_is_replayed(is_whole_step, monkeypatch):
    def step(*args):
        loss = shifted(*args)
        return loss.detach(), torch.autograd.grad(loss, args[:2])

    made, function = note_regions(monkeypatch), step if is_whole_step else shifted
    fast = graphed(function, [executor("triton")])
    for seed in range(5):
        ours, eagers = (arguments(seed, device="cuda") for _ in range(2))
        torch.testing.assert_close(backward_of_sum(fast, *ours), backward_of_sum(function, *eagers))
        torch.testing.assert_close(gradients(ours), gradients(eagers))
    assert products(fast) == 3 and all(replays for _, replays in counts(made))
    assert len(made) == 1 or not is_whole_step
