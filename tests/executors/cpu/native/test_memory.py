"""The pool of arenas and outputs: what it reuses, and when it gives memory back. Bytes are counted."""

import ctypes
import gc
import io
import mmap
import random
import sys
import threading

import pytest
import torch
from torch import nn, randn

import sferic
from sferic.executors.cpu.native import memory as settings
from sferic.executors.cpu.native.heap import ZONE_BYTES, Heap
from sferic.executors.cpu.native.memory import EPOCH_LAUNCHES, LARGE_BYTES, POOLED_BYTES, MemoryPool, pool
from tests.support.cpu_kernels import assert_matches, checked, compiled, needs_library

MB = 1 << 20
AGE_BY_THE_CLOCK = MemoryPool._age_by_the_clock


@pytest.fixture(autouse=True)
def _empty_pool_and_no_timer(monkeypatch):
    monkeypatch.setattr(MemoryPool, "_age_by_the_clock", lambda _: None)
    gc.collect()  # the end of an earlier test's function would empty the pool
    pool.reset()


@pytest.fixture(autouse=True)
def _two_threads():
    """An arena has scratch memory for each."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def take(memory, size=POOLED_BYTES):
    return memory.tensor((size // 4,), (1,), torch.float32, size)


def test_an_output_that_was_dropped_is_reused():
    x = randn(300, 300)
    fast = checked(torch.neg, x)
    assert len({fast(x).data_ptr() for _ in range(3)}) == 1 and pool.kept_bytes == ZONE_BYTES


@pytest.mark.parametrize(
    "hold", [lambda t: t, lambda t: t[1:], torch.Tensor.detach, torch.Tensor.numpy, torch.Tensor.untyped_storage,
             torch.utils.dlpack.to_dlpack]
)  # fmt: skip
def test_memory_that_is_still_held_is_not_reused(hold):
    memory = MemoryPool()
    tensor = take(memory)
    address, held = tensor.data_ptr(), hold(tensor)
    del tensor
    assert take(memory).data_ptr() != address and held is not None


@pytest.mark.parametrize(
    "change",
    [
        torch.Tensor.share_memory_,
        torch.Tensor.numpy,
        lambda t: t.resize_(10**6),
        lambda t: t.untyped_storage().resize_(0),
    ],
)
def test_what_an_owner_did_to_a_storage_does_not_reach_the_next(change):
    memory = MemoryPool()
    change(take(memory))
    storage = take(memory).untyped_storage()
    assert storage.resizable() and not storage.is_shared() and storage.nbytes() == POOLED_BYTES


def test_a_pooled_output_is_an_ordinary_tensor():
    x = randn(300, 300)
    fast = checked(torch.neg, x)
    with torch.inference_mode():
        fast(x)
    out, file = fast(x), io.BytesIO()
    assert out._base is None and not out.is_inference() and out.untyped_storage().nbytes() == out.nbytes
    torch.save(out, file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), -x)
    assert torch.equal(out.resize_(400, 300)[:300], -x)


def test_a_growing_output_reuses_memory_and_is_an_ordinary_tensor():
    fast = compiled(torch.neg, randn(300, 300), dynamic={0: [0]})
    addresses = {fast(randn(rows, 300)).data_ptr() for rows in range(300, 310)}
    assert len(addresses) == 1 and pool.kept_bytes == ZONE_BYTES
    x, file = randn(301, 300), io.BytesIO()
    out = fast(x)
    assert out._base is None and out.untyped_storage().nbytes() == out.nbytes
    torch.save(out, file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), -x)
    row = out[1]
    del out
    assert fast(x).data_ptr() not in addresses and torch.equal(row, -x[1])
    for change in (lambda t: t.resize_(900, 300), torch.Tensor.share_memory_):
        moved = change(fast(x))
        fast(x * 2)
        assert torch.equal(moved[:301], -x)


def use_arena(memory, size):
    arena = memory.borrow(size)
    memory.give_back(arena)


either = pytest.mark.parametrize("use", [use_arena, take])


def test_the_pool_stays_near_what_is_in_use():
    memory = MemoryPool()
    for step in range(200):
        take(memory, MB + 64 * step)
    assert MB < memory.kept_bytes < 3 * MB


def test_arenas_and_outputs_share_their_pages():
    memory = MemoryPool()
    for size in 2 * [160 * MB]:
        use_arena(memory, size)
    for size in 2 * [150 * MB]:
        take(memory, size)
    assert memory.kept_bytes == 160 * MB


@either
def test_a_large_buffer_is_kept_only_from_its_second_use(use):
    memory = MemoryPool()
    use(memory, 2 * LARGE_BYTES)
    assert memory.kept_bytes == 0
    use(memory, 2 * LARGE_BYTES)
    assert memory.kept_bytes == 2 * LARGE_BYTES


@either
def test_small_uses_do_not_keep_a_large_buffer(use):
    memory = MemoryPool()
    use(memory, 16 * MB)
    for _ in range(4):
        use(memory, MB)
        memory.age()
    assert MB <= memory.kept_bytes <= 2 * MB


@pytest.mark.parametrize("period", [1, 10, 100])
def test_a_step_of_any_length_comes_to_allocate_nothing(period, monkeypatch):
    memory, misses, keep = MemoryPool(), [], Heap._keep
    monkeypatch.setattr(Heap, "_keep", lambda self, zone, epoch: misses.append(zone) or keep(self, zone, epoch))
    for _ in range(4):
        misses.clear()
        saved = []
        for _ in range(period):
            saved.append(take(memory))
            use_arena(memory, MB)
            memory.age()
        use_arena(memory, 8 * MB)
    assert not misses and memory.kept_bytes >= period * POOLED_BYTES + 8 * MB


@pytest.mark.parametrize("size", [2 * MB, 4 * MB])
def test_the_arenas_of_a_burst_of_threads_go(size):
    memory = MemoryPool()
    arenas = [memory.borrow(size) for _ in range(8)]
    assert len({arena.address for arena in arenas}) == 8
    while arenas:
        memory.give_back(arenas.pop())
    assert memory.kept_bytes == 8 * size
    for _ in range(4):
        use_arena(memory, size)
        memory.age()
    assert memory.kept_bytes == size


def test_tensors_of_one_size_take_the_pages_of_another():
    memory = MemoryPool()
    for size in MB, 3 * MB, 12 * MB, MB // 4:
        held = [take(memory, size) for _ in range(24 * MB // size)]
        assert memory.kept_bytes == 24 * MB
        held.clear()


def test_no_tensor_is_disturbed_by_whatever_comes_and_goes():
    memory, held, dice = MemoryPool(), {}, random.Random(0)
    for number in range(600):
        held[number] = take(memory, 4 * dice.randrange(POOLED_BYTES // 4, MB // 2)).fill_(number)
        while len(held) > dice.randrange(24):
            assert (held.pop(dropped := dice.choice(list(held))) == dropped).all()
        if dice.random() < 0.2:
            memory.age(dice.choice([1, 1, 5, 300]))
    held.clear()
    take(memory)
    memory.release()
    assert len(memory._heap._holes) == 1 and not memory._heap._parts


def resident_pages(address, size):
    flags = ctypes.create_string_buffer(size // mmap.PAGESIZE)
    assert ctypes.CDLL(None).mincore(ctypes.c_void_p(address), ctypes.c_size_t(size), flags) == 0
    return sum(flag & 1 for flag in flags.raw)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems take pages back when they choose")
def test_expired_pages_go_back_to_the_system_even_if_a_tensor_held_them_then():
    memory = MemoryPool()
    dropped, held = (take(memory, 3 * MB).fill_(1) for _ in range(2))
    first, second = dropped.data_ptr(), held.data_ptr()
    del dropped
    memory.release()
    assert resident_pages(first, 3 * MB) == 0 and (held == 1).all()
    del held
    assert resident_pages(second, 3 * MB) == 0


def test_outputs_past_the_limit_are_plain_tensors_and_leave_room_for_arenas(monkeypatch):
    memory = MemoryPool()
    take(memory)
    monkeypatch.setattr(settings, "MOST_BYTES", 8 * MB)
    held = [take(memory, 4 * MB) for _ in range(3)]
    assert memory.kept_bytes == 8 * MB and len({tensor.data_ptr() for tensor in held}) == 3
    use_arena(memory, 4 * MB)
    assert memory.kept_bytes == 12 * MB


def test_a_system_that_refuses_the_heap_still_gets_its_memory(monkeypatch):
    def refuse(size):
        raise RuntimeError("can't allocate memory")

    monkeypatch.setattr(settings, "Heap", refuse)
    memory = MemoryPool()
    assert take(memory, 4 * MB).fill_(1).all() and memory.borrow(4 * MB).address and memory.kept_bytes == 0


def test_an_output_that_outlives_its_place_in_the_pool_is_untouched():
    memory = MemoryPool()
    held = take(memory, 8 * MB).fill_(3)
    memory.release()
    assert memory.kept_bytes == 0 and (held == 3).all()


def test_a_quiet_process_shrinks(monkeypatch):
    monkeypatch.setattr(MemoryPool, "_age_by_the_clock", AGE_BY_THE_CLOCK)
    monkeypatch.setattr(settings, "EPOCH_SECONDS", 0.01)
    memory, others = MemoryPool(), set(threading.enumerate())
    held = [take(memory, 24 * MB) for _ in range(2)]
    for thread in set(threading.enumerate()) - others:
        thread.join(60)
    assert held and memory.kept_bytes <= LARGE_BYTES


def served(*sizes):
    model = nn.Sequential(nn.Linear(4, 512), nn.ReLU(), nn.Linear(512, 64)).requires_grad_(False)
    fast = sferic.compile(model, strict=True)
    for rows in (20, 21, *sizes):
        fast(randn(rows, 4))
    assert_matches(fast, model, randn(sizes[-1], 4))
    return fast


@needs_library
def test_memory_returns_after_large_requests():
    fast = served(4000)
    assert pool.kept_bytes > 8 * MB
    for _ in range(4 * EPOCH_LAUNCHES):
        fast(randn(20, 4))
    assert pool.kept_bytes < 4000 * 512 * 4


def test_a_trace_does_not_come_on_top_of_the_pool():
    fast = sferic.compile(lambda x: -x, strict=True)
    for _ in range(2):
        fast(randn(300, 300))
    assert pool.kept_bytes
    fast(randn(3, dtype=torch.float64))
    assert sferic.stats(fast).traces == 2 and not pool.kept_bytes


@needs_library
def test_a_dropped_model_leaves_nothing_while_another_lives():
    other, fast = served(20), served(4000)
    assert pool.kept_bytes > 8 * MB
    del fast
    gc.collect()
    assert pool.kept_bytes == 0 and other(randn(20, 4)).shape == (20, 64)


@needs_library
def test_a_sum_of_many_branches_holds_few_of_them():
    def function(x, weights):
        return sum((x @ weight).relu() for weight in weights)

    fast, weights = sferic.compile(function, strict=True), list(randn(40, 4, 64))
    fast(randn(4096, 4), weights)
    assert_matches(fast, function, randn(4096, 4), weights)
    scratch = torch.get_num_threads() * MB
    assert MB < pool.kept_bytes <= (8 * MB + scratch) * 5 // 4


def test_a_sum_takes_each_term_before_the_next_is_made():
    def function(x):
        buffer = x.clone()
        return sum(buffer.add_(1) for _ in range(3))

    fast = sferic.compile(function, strict=True)
    assert fast(torch.zeros(2)).tolist() == [6, 6]
    assert_matches(fast, function, randn(2))
