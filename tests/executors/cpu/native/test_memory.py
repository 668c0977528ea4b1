"""The pool of arenas and outputs: what it reuses, and when it gives memory back. Bytes are counted."""

import gc
import io
import threading
import weakref

import pytest
import torch
from torch import nn, randn

import sferic
from sferic.executors.cpu.native import memory as settings
from sferic.executors.cpu.native.memory import EPOCH_LAUNCHES, LARGE_BYTES, POOLED_BYTES, SPARE_BYTES, MemoryPool, pool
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
    return memory.tensor((size // 4,), (1,), torch.float32, size, {})


def test_an_output_that_was_dropped_is_reused():
    x = randn(300, 300)
    fast = checked(torch.neg, x)
    storage = weakref.ref(fast(x).untyped_storage())
    is_reused = fast(x).untyped_storage() is storage()
    assert is_reused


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
def test_a_storage_that_its_owner_changed_is_not_reused(change):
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
    assert len(addresses) == 1 and pool.kept_bytes < 2 * 4 * 300 * 300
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
    return arena


either = pytest.mark.parametrize("use", [use_arena, take])


def test_the_pool_stays_near_what_is_in_use():
    memory = MemoryPool()
    for step in range(200):
        take(memory, MB + 64 * step)
    assert MB < memory.kept_bytes < 3 * MB


def test_arenas_and_blocks_share_one_budget():
    memory = MemoryPool()
    for size in 2 * [160 * MB]:
        use_arena(memory, size)
    for size in 2 * [150 * MB]:
        take(memory, size)
    assert 150 * MB <= memory.kept_bytes <= 160 * MB + SPARE_BYTES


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
    memory, misses, admit = MemoryPool(), [], MemoryPool._admit
    monkeypatch.setattr(MemoryPool, "_admit", lambda self, buffer: misses.append(buffer.size) or admit(self, buffer))
    for _ in range(4):
        misses.clear()
        saved = []
        for _ in range(period):
            saved.append(take(memory))
            use_arena(memory, MB)
            memory.age()
        use_arena(memory, 8 * MB)
    assert not misses and memory.kept_bytes >= period * POOLED_BYTES + 8 * MB


def test_the_arenas_of_a_burst_of_threads_go():
    memory = MemoryPool()
    for arena in [memory.borrow(4 * MB) for _ in range(8)]:
        memory.give_back(arena)
    assert memory.kept_bytes == 32 * MB
    for _ in range(4):
        use_arena(memory, 4 * MB)
        memory.age()
    assert memory.kept_bytes == 4 * MB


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
