"""The pool of memory that outlives a call, because touching fresh pages costs more than most kernels do.

It holds arenas, for the intermediates of runs, and blocks, for outputs. One budget covers both: a little more than the
most that was lately in use at once. A buffer that goes unused for some epochs expires. If its size is asked for again,
that was too soon, and buffers of that size are then kept for twice the interval.
"""

import atexit
import ctypes
import itertools
import mmap
import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TypeAlias

import torch
from attrs import define

from sferic.ir.errors import ignoring, reraise_interruption
from sferic.runtime._torch import empty_strided, first_bytes, references, resizable_flag

POOLED_BYTES = 128 << 10  # the C allocator itself reuses smaller blocks
LARGE_BYTES = 32 << 20  # a larger buffer is kept only if its size has been asked for before
SPARE_BYTES = 64 << 20  # what the budget adds to the peak, unless the peak is less, or a quarter of it is more
MOST_BYTES = 1 << 30
EPOCH_LAUNCHES = 32
EPOCH_SECONDS = 2.0  # while the pool is large, time ends epochs too, so that a quiet process shrinks
_SHORTEST_STAY, _LONGEST_STAY = 2, 256  # epochs
_MOST_BUFFERS = 1024
_HUGE_PAGE = 2 << 20


@define
class _Demand:
    """How long buffers of one size are kept, as learned from how often that size comes back."""

    stay: int = _SHORTEST_STAY  # for how many epochs an unused buffer is kept
    expired: int | None = None  # when a buffer that has since expired was last used


class _Buffer:
    size: int
    address: int
    demand: _Demand
    used = 0  # the epoch of its last use

    def is_idle(self) -> bool:
        raise NotImplementedError

    def advise(self, advice: str) -> None:
        """Tell the system something about the pages that lie wholly inside, if it knows of that advice."""
        start = self.address + -self.address % mmap.PAGESIZE
        length = (self.address + self.size - start) // mmap.PAGESIZE * mmap.PAGESIZE
        if hasattr(mmap, advice) and length > 0:
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), getattr(mmap, advice))


class Arena(_Buffer):
    """Private memory for the intermediates of one call, which holds `lock`. Untouched pages cost nothing."""

    def __init__(self, size: int) -> None:
        try:
            self._pages = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            reraise_interruption(error)
            raise MemoryError(f"no room for {size} bytes of intermediate results") from error
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
        self.size, self.address = size, start + -start % _HUGE_PAGE
        with ignoring(AttributeError, OSError):  # huge pages spread evenly over the cache's sets
            self._pages.madvise(mmap.MADV_HUGEPAGE)
        self.lock = threading.Lock()
        self.lock.acquire()

    def is_idle(self) -> bool:
        return not self.lock.locked()


class _OutputBlock(_Buffer):
    """The storage of an output, with what it was like when it was handed out."""

    def __init__(self, size: int) -> None:
        self.storage = empty_strided((size,), (1,), torch.uint8).untyped_storage()
        self.size, self.address = size, self.storage.data_ptr()
        self._alone = references(self.storage)
        if size >= 2 * _HUGE_PAGE:  # which are several times quicker to touch first
            self.advise("MADV_HUGEPAGE")

    def is_idle(self) -> bool:
        return references(self.storage) == self._alone

    def is_reusable(self) -> bool:
        """Its last owner may have resized it, moved it to shared memory, or shared it with NumPy."""
        if not self.is_idle():
            return False
        storage = self.storage
        return storage.data_ptr() == self.address and storage.nbytes() == self.size and storage.resizable()


Dims: TypeAlias = tuple[int, ...]
Search: TypeAlias = dict[int, Iterator[_OutputBlock]]  # for each size, the idle blocks that are still to be found


def _with_room(size: int) -> int:
    """Up to a quarter more, so that a growing sequence seldom needs new memory."""
    return size + -size % max(1 << size.bit_length() >> 3, mmap.PAGESIZE)


class MemoryPool:
    """The arenas and output blocks that are kept between calls.

    A caller that finds the lock held does without the pool, since it may be a signal handler or a finalizer on the
    thread that holds it.
    """

    def __init__(self) -> None:
        self.epoch_ends = itertools.cycle([False] * (EPOCH_LAUNCHES - 1) + [True])  # each launch takes one
        self.reset()

    def reset(self) -> None:
        """Start afresh, as the child of a fork must: it has neither the timer nor whoever held the lock."""
        self.lock = threading.Lock()
        self._peak = self._epoch = 0
        self._buffers: dict[_Buffer, None] = {}
        self._arenas: tuple[Arena, ...] = ()
        self._blocks: dict[int, list[_OutputBlock]] = {}
        self._demands: dict[int, _Demand] = {}
        self._timer = threading.Thread()

    @property
    def kept_bytes(self) -> int:
        return sum(buffer.size for buffer in list(self._buffers))

    def borrow(self, size: int) -> Arena:
        """An arena that no other call is using: another thread, or a call made from a signal handler, gets its own."""
        for arena in self._arenas:
            if arena.size >= size and arena.lock.acquire(False):
                if 2 * size >= arena.size or arena.size <= _HUGE_PAGE:  # small calls don't keep a large arena
                    arena.used = self._epoch
                return arena
        arena = Arena(max(_with_room(size), _HUGE_PAGE))
        if not self.lock.locked():
            with self.lock:
                for outgrown in filter(Arena.is_idle, self._arenas):
                    self._forget(outgrown)
                self._admit(arena)
        return arena

    def give_back(self, arena: Arena) -> None:
        arena.lock.release()

    def tensor(
        self, shape: Dims, strides: Dims, dtype: torch.dtype, size: int, search: Search, varies: bool = False
    ) -> torch.Tensor:
        """An ordinary dense tensor of `size` bytes, in the storage of an earlier one that nobody holds any more.

        The outputs of one call share a `search`, so that each goes on from the block where the last stopped. A size
        that `varies`, as a growing cache's does, is served by blocks with room to spare.
        """
        if size > MOST_BYTES or self.lock.locked():
            return empty_strided(shape, strides, dtype)
        room = _with_room(size) if varies and resizable_flag() else size
        with self.lock:
            if room not in search:
                search[room] = filter(_OutputBlock.is_reusable, self._blocks.get(room, ()))
            block = next(search[room], None)
            if block is None:
                self._admit(block := _OutputBlock(room))
            block.used = self._epoch
            storage = block.storage if room == size else first_bytes(block.storage, size)
            return empty_strided((0,), (1,), dtype).set_(storage, 0, shape, strides)

    def age(self, epochs: int = 1) -> None:
        """End an epoch. A buffer that expires while a tensor holds it is freed with that tensor."""
        self._epoch += epochs
        if self._buffers and not self.lock.locked():
            with self.lock:
                for buffer in [old for old in self._buffers if self._epoch - old.used > old.demand.stay]:
                    buffer.demand.expired = buffer.used
                    self._forget(buffer)
                    if isinstance(buffer, _OutputBlock) and buffer.is_reusable():
                        buffer.advise("MADV_DONTNEED")  # or the C allocator might keep the pages
                self._peak = min(self._peak, self.kept_bytes)

    def release(self) -> None:
        """Give everything back."""
        self.age(_LONGEST_STAY + 1)

    def _admit(self, buffer: Arena | _OutputBlock) -> None:
        """Make room for a new buffer, whose pages are still untouched, and keep it if that may pay."""
        is_worth_keeping = buffer.size <= LARGE_BYTES or buffer.size in self._demands
        buffer.demand, buffer.used = self._note_miss(buffer.size), self._epoch
        if not self._make_room(buffer.size) or not is_worth_keeping:
            return
        if isinstance(buffer, Arena):
            self._arenas += (buffer,)
        else:
            self._blocks.setdefault(buffer.size, []).append(buffer)
        self._buffers[buffer] = None
        if not self._timer.is_alive() and self.kept_bytes > LARGE_BYTES:
            self._timer = threading.Thread(target=self._age_by_the_clock, name="sferic-memory", daemon=True)
            with suppress(RuntimeError):  # Python is shutting down
                self._timer.start()

    def _note_miss(self, size: int) -> _Demand:
        demand = self._demands[size] = self._demands.pop(size, _Demand())
        if len(self._demands) > _MOST_BUFFERS:
            del self._demands[next(iter(self._demands))]
        if demand.expired is not None:
            interval = self._epoch - demand.expired
            demand.stay = min(2 * interval, _LONGEST_STAY) if interval <= _LONGEST_STAY else _SHORTEST_STAY
            demand.expired = None
        return demand

    def _make_room(self, size: int) -> bool:
        """Idle buffers go, the least recently used first, until `size` more bytes fit the budget, if they can."""
        if not self._fits(size):
            idle = sorted((buffer for buffer in self._buffers if buffer.is_idle()), key=lambda buffer: buffer.used)
            self._peak = max(self._peak, self.kept_bytes - sum(buffer.size for buffer in idle) + size)
            for buffer in itertools.takewhile(lambda _: not self._fits(size), idle):
                self._forget(buffer)
        return self._fits(size)

    def _fits(self, size: int) -> bool:
        budget = self._peak + min(self._peak, max(SPARE_BYTES, self._peak // 4))
        return self.kept_bytes + size <= min(budget, MOST_BYTES) and len(self._buffers) < _MOST_BUFFERS

    def _forget(self, buffer: _Buffer) -> None:
        self._buffers.pop(buffer, None)
        if isinstance(buffer, _OutputBlock):
            self._blocks[buffer.size].remove(buffer)
            if not self._blocks[buffer.size]:
                del self._blocks[buffer.size]
        else:
            self._arenas = tuple(arena for arena in self._arenas if arena is not buffer)

    def _age_by_the_clock(self) -> None:
        while self.kept_bytes > LARGE_BYTES:
            time.sleep(EPOCH_SECONDS)
            self.age()


pool = MemoryPool()
atexit.register(lambda: pool.lock.acquire(timeout=1))  # the timer must not be inside torch when Python ends
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.reset)
