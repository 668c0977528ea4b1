"""Memory that outlives a call, because touching fresh pages costs more than most kernels do."""

import ctypes
import mmap
import os
import threading
import weakref
from contextlib import suppress

import torch

from sferic.ir.private.storages import empty_strided, references

POOLED_BYTES = 128 << 10  # the C allocator itself reuses smaller blocks
KEPT_BYTES = 1 << 30  # the most that the pool tracks, and the largest arena that is kept
_KEPT_BLOCKS = 1024
_HUGE_PAGE = 2 << 20


class Arena:
    """Private memory for the intermediates of one call. Pages that are never touched cost nothing."""

    def __init__(self, size: int) -> None:
        self.size = size + size // 4  # so that a growing sequence seldom needs a new one
        try:
            self._pages = mmap.mmap(-1, self.size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise MemoryError(f"no room for {size} bytes of intermediate results") from error
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
        self.address = start + -start % _HUGE_PAGE
        with suppress(AttributeError, OSError):  # huge pages spread evenly over the cache's sets
            self._pages.madvise(mmap.MADV_HUGEPAGE)


class _Block:
    """A storage that was handed out, with what it was like then."""

    def __init__(self, size: int) -> None:
        self.storage = empty_strided((size,), (1,), torch.uint8).untyped_storage()
        self.size, self.address = size, self.storage.data_ptr()
        self._alone = references(self.storage)

    def is_idle(self) -> bool:
        return references(self.storage) == self._alone

    def is_intact(self) -> bool:
        """Its last owner may have resized it, moved it to shared memory, or lent it to NumPy."""
        storage = self.storage
        return storage.data_ptr() == self.address and storage.nbytes() == self.size and storage.resizable()


class Memory:
    """The arenas and the pool of outputs. All kernels share one, which is freed with the last of them."""

    def __init__(self) -> None:
        self._arenas: list[Arena] = []
        self._by_size: dict[int, list[_Block]] = {}
        self._by_age: dict[_Block, None] = {}
        self._most_in_use = 0
        self._lock = threading.Lock()

    def borrow(self, size: int) -> Arena:
        """An arena that no other call is using: another thread, or a call made from a signal handler, gets its own."""
        try:
            arena = self._arenas.pop()
        except IndexError:
            return Arena(size)
        return arena if arena.size >= size else Arena(size)

    def give_back(self, arena: Arena) -> None:
        if arena.size <= KEPT_BYTES and len(self._arenas) < _CORES:
            self._arenas.append(arena)

    def tensor(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, size: int) -> torch.Tensor:
        """An ordinary dense tensor of `size` bytes, in the storage of an earlier one that nobody holds any more."""
        if not POOLED_BYTES <= size <= KEPT_BYTES or self._lock.locked():
            return empty_strided(shape, strides, dtype)
        with self._lock:
            block = self._idle_block(size) or self._new_block(size)
            self._by_age.pop(block, None)
            self._by_age[block] = None
            return empty_strided((0,), (1,), dtype).set_(block.storage, 0, shape, strides)

    @property
    def kept_bytes(self) -> int:
        return sum(block.size for block in self._by_age) + sum(arena.size for arena in self._arenas)

    def _idle_block(self, size: int) -> _Block | None:
        return next((block for block in self._by_size.get(size, ()) if block.is_idle() and block.is_intact()), None)

    def _new_block(self, size: int) -> _Block:
        """Idle blocks go, oldest first, until the pool is at most twice the most that was ever in use at once."""
        idle = [block for block in self._by_age if block.is_idle()]
        held = size + sum(block.size for block in self._by_age)
        self._most_in_use = max(self._most_in_use, held - sum(block.size for block in idle))
        for block in idle:
            if held > self._most_in_use * 2 or not block.is_intact():
                held -= self._forget(block)
        while held > KEPT_BYTES or len(self._by_age) >= _KEPT_BLOCKS:
            held -= self._forget(next(iter(self._by_age)))
        block = _Block(size)
        self._by_size.setdefault(size, []).append(block)
        return block

    def _forget(self, block: _Block) -> int:
        del self._by_age[block]
        self._by_size[block.size].remove(block)
        if not self._by_size[block.size]:
            del self._by_size[block.size]
        return block.size


_CORES = os.cpu_count() or 1
_shared: weakref.WeakSet[Memory] = weakref.WeakSet()


def shared_memory() -> Memory:
    memory = next(iter(_shared), None) or Memory()
    _shared.add(memory)
    return memory
