"""The pool of memory that outlives a call, because touching fresh pages costs more than most kernels do.

It serves arenas, for the intermediates of runs, and outputs. Both come from one heap, so what one has given up serves
the other. A small call can't afford a search, so its arena is kept for the next until the epoch ends.
"""

import atexit
import ctypes
import itertools
import mmap
import os
import threading
import time
from contextlib import suppress
from typing import TypeAlias

import torch

from sferic.executors.cpu.native.heap import LONGEST_STAY, ZONE_BYTES, Heap, Part
from sferic.ir.errors import ignoring, reraise_interruption
from sferic.runtime._torch import PROFILER_IS_ON, can_watch_aliases, empty_strided, profiler_state, resizable_alias

POOLED_BYTES = 128 << 10  # the C allocator itself reuses smaller blocks
SMALL_ARENA_BYTES = ZONE_BYTES
LARGE_BYTES = 32 << 20  # the heap grows for more only if that size has been asked for before
MOST_BYTES = 1 << 30  # for outputs. Arenas have half as much again, since the user may hold on to every output
EPOCH_LAUNCHES = 32
EPOCH_SECONDS = 2.0  # while the pool is large, time ends epochs too, so that a quiet process shrinks

Dims: TypeAlias = tuple[int, ...]


class Arena:
    """Private memory for the intermediates of one call: a part of the heap, or else pages of its own."""

    __slots__ = ("_memory", "address", "is_small")

    def __init__(self, size: int, part: Part | None) -> None:
        self.is_small = size <= SMALL_ARENA_BYTES
        self._memory, self.address = _fresh_pages(size) if part is None else (part, part.data_ptr())


def _fresh_pages(size: int) -> tuple[object, int]:
    try:
        pages = mmap.mmap(-1, size + ZONE_BYTES, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        reraise_interruption(error)
        raise MemoryError(f"no room for {size} bytes of intermediate results") from error
    with ignoring(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    return pages, start + -start % ZONE_BYTES


class MemoryPool:
    """The memory that is kept between calls.

    A caller that finds the lock held does without the heap, since it may be a signal handler or a finalizer on the
    thread that holds it.
    """

    def __init__(self) -> None:
        self.epoch_ends = itertools.cycle([False] * (EPOCH_LAUNCHES - 1) + [True])  # each launch takes one
        self.reset()

    def reset(self) -> None:
        """Start afresh, as the child of a fork must: it has neither the timer nor whoever held the lock."""
        self.lock = threading.Lock()
        self._epoch = 0
        self._heap: Heap | None = None
        self._small_arenas: list[Arena] = []  # the idle ones
        self._large_sizes: set[int] = set()  # roughly, of all that have been asked for
        self._timer = threading.Thread()

    @property
    def kept_bytes(self) -> int:
        return self._heap.kept_bytes if self._heap else 0

    def borrow(self, size: int) -> Arena:
        """An arena that no other call is using: another thread, or a call made from a signal handler, gets its own."""
        if size > SMALL_ARENA_BYTES:
            self._small_arenas.clear()
        else:
            try:
                return self._small_arenas.pop()
            except IndexError:
                size = SMALL_ARENA_BYTES
        return Arena(size, self._take(size, 2 * MOST_BYTES))

    def give_back(self, arena: Arena) -> None:
        """A large one is free as soon as the caller drops it."""
        if arena.is_small:
            self._small_arenas.append(arena)

    def tensor(self, shape: Dims, strides: Dims, dtype: torch.dtype, size: int) -> torch.Tensor:
        """An ordinary dense tensor of `size` bytes, in pages that nobody holds any more."""
        if not can_watch_aliases() or (part := self._take(size, MOST_BYTES)) is None:
            return empty_strided(shape, strides, dtype)
        return empty_strided((0,), (1,), dtype).set_(resizable_alias(part), 0, shape, strides)

    def age(self, epochs: int = 1) -> None:
        """End an epoch. Memory that expires while a tensor holds it is freed with that tensor."""
        self._epoch += epochs
        self._small_arenas.clear()
        if self._heap and not self.lock.locked():
            with self.lock:
                self._heap.expire(self._epoch)

    def release(self) -> None:
        """Give everything back."""
        self.age(LONGEST_STAY + 1)

    def _take(self, size: int, limit: int) -> Part | None:
        if self.lock.locked():
            return None
        with self.lock:
            heap = self._heap = self._heap or _reserved_heap()
            return heap.take(size, self._epoch, limit, self._may_grow) if heap else None

    def _may_grow(self, size: int) -> bool:
        """Whether fresh pages for this size are worth keeping."""
        if size > LARGE_BYTES and (rough := size + -size % (1 << size.bit_length() - 3)) not in self._large_sizes:
            self._large_sizes.add(rough)
            return False
        if not self._timer.is_alive() and self.kept_bytes >= LARGE_BYTES:
            self._timer = threading.Thread(target=self._age_by_the_clock, name="sferic-memory", daemon=True)
            with suppress(RuntimeError):  # Python is shutting down
                self._timer.start()
        return True

    def _age_by_the_clock(self) -> None:
        while True:
            time.sleep(EPOCH_SECONDS)
            self.age()
            if self.kept_bytes <= LARGE_BYTES:
                return


def _reserved_heap() -> Heap | None:
    """None while torch's profiler would count the address space as memory in use, or if there is none to spare."""
    import resource  # Windows has none, nor any C kernel

    size, limit = MOST_BYTES * 3 // 2, resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit != resource.RLIM_INFINITY:
        size = min(size, limit // 16)
    while size > LARGE_BYTES and not getattr(profiler_state, PROFILER_IS_ON):
        with ignoring(RuntimeError, MemoryError):
            return Heap(size - size % ZONE_BYTES)
        size //= 2
    return None


pool = MemoryPool()
atexit.register(lambda: pool.lock.acquire(timeout=1))  # the timer must not be inside torch when Python ends
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.reset)
