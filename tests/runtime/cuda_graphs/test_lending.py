"""Large outputs and gradients are lent, not copied, and still never change under whoever holds them."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.multiprocessing import reductions
from torch.testing import assert_close

from sferic.runtime.cuda_graphs import capture, lending
from tests.support.gpu.graphs import graphed, randn
from tests.support.gpu.targets import needs_cuda

pytestmark = needs_cuda
WIDTH = 512  # a square of this side is large enough to be lent


@pytest.fixture
def copied(monkeypatch):
    """The bytes of each tensor that is copied into a capture or out of it."""
    sizes, real = [], capture._copy

    def note(pairs):
        pairs = list(pairs)
        sizes.extend(source.nbytes for _, source in pairs)
        real(pairs)

    monkeypatch.setattr(capture, "_copy", note)
    return sizes


def table(x):
    square = x[:, None] * x.cos()
    return square + torch.tensor([1.0, 2.0] * (WIDTH // 2), device="cuda"), square.sum()


def captured():
    compiled = graphed(table)
    for _ in range(3):
        compiled(randn(WIDTH))
    return compiled


def test_a_loop_that_holds_its_last_result_takes_turns_between_two_captures(regions, copied):
    compiled, totals = captured(), []
    for _ in range(6):
        x = randn(WIDTH)
        square, total = compiled(x)
        assert_close(square, table(x)[0])
        totals.append((total, table(x)[1]))
    assert_close(*zip(*totals, strict=True))
    assert max(copied) < lending.LEAST_LENT
    assert len(regions[0].table) == 2


@pytest.mark.parametrize("hold", [lambda x: x, lambda x: x[3:, 1], torch.Tensor.untyped_storage, torch.from_dlpack])
def test_what_is_held_in_any_way_never_changes(hold, regions):
    def contents(held):
        return held if isinstance(held, torch.Tensor) else torch.empty(0, device="cuda").set_(held)

    compiled, other, inputs = captured(), captured(), [randn(WIDTH) for _ in range(5)]
    held = []
    for x in inputs:
        held.append(hold(compiled(x)[0]))
        other(randn(WIDTH))
    assert len(regions[0].table) == lending.MOST_LENDERS + 1
    del compiled, other
    regions.clear()
    gc.collect()
    torch.cuda.empty_cache()
    assert_close([contents(each) for each in held], [contents(hold(table(x)[0])) for x in inputs])


def test_a_lent_tensor_can_be_resized_and_written_to():
    compiled = captured()
    for change in (torch.Tensor.zero_, lambda x: x.resize_(2 * WIDTH, WIDTH), lambda x: x.untyped_storage().resize_(0)):
        change(compiled(randn(WIDTH))[0])
        assert_close(compiled(x := randn(WIDTH)), table(x))


def test_what_was_sent_to_another_process_is_never_written_again(request):
    compiled, x = captured(), randn(WIDTH)
    square = compiled(x)[0]
    address = square.data_ptr()
    reductions.shared_cache[b"handle"] = reductions.StorageWeakRef(square.untyped_storage())  # as pickling it does
    request.addfinalizer(lambda: reductions.shared_cache.pop(b"handle", None))
    loan = lending._loans[address]
    del square
    assert loan.is_out
    assert_close(result := compiled(x), table(x))
    assert result[0].data_ptr() != address


def test_a_replay_waits_for_a_stream_that_is_recorded_on_what_it_lent():
    compiled, x, side = captured(), randn(WIDTH), torch.cuda.Stream()
    square = compiled(x)[0]
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**7)
        row = square[1].clone()
    square[1].record_stream(side)
    randn(2, dtype=torch.cfloat).conj().record_stream(side)  # other tensors are served as before
    del square
    compiled(randn(WIDTH))[1].item()
    side.synchronize()
    assert_close(row, table(x)[0][1])


@pytest.mark.parametrize("accumulated", [1, 4])
def test_gradients_are_lent_and_can_be_accumulated(accumulated, copied):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH)).cuda()
    twin, compiled = copy.deepcopy(model), graphed(model)
    for step in range(8):
        x = randn(2, WIDTH)
        for run, owner in ((compiled, model), (twin, twin)):
            loss = run(x).square().sum()
            if step % accumulated == 0:
                owner.zero_grad()
            loss.backward()
        assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()], rtol=1e-4, atol=1e-4)
    assert max(copied) < lending.LEAST_LENT
