"""One stretch of address space, whose parts serve tensors and arenas of any size, and whose pages stay for reuse.

A part takes the first hole that fits it, so the pages in use are little more than the most that was alive at once.
They are kept by the *zone*. One that goes unused for some epochs expires. If it is then needed again, that was too
soon, and it is next kept for twice the interval.
"""

import bisect
import ctypes
import functools
import mmap
import weakref
from collections.abc import Callable
from typing import TypeAlias

import torch

from sferic.runtime._torch import bytes_of, empty_strided

ZONE_BYTES = 2 << 20  # a huge page
SHORTEST_STAY, LONGEST_STAY = 2, 256  # epochs
_FEW_ZONES = 4  # among these, a huge page that is mostly empty would be much of the heap
_NEVER = -2 * LONGEST_STAY

Part: TypeAlias = torch.UntypedStorage
Span: TypeAlias = tuple[int, int]  # start and end


class Heap:
    """Not for two threads at once, though any thread may drop a part at any time. Untouched pages cost nothing."""

    def __init__(self, size: int) -> None:
        self._storage = empty_strided((size + ZONE_BYTES,), (1,), torch.uint8).untyped_storage()
        self._skipped = -self._storage.data_ptr() % ZONE_BYTES
        self._holes = [(0, size)]  # in order
        self._parts: dict[weakref.ref[Part], Span] = {}  # those that lie in kept zones
        self._dropped: list[weakref.ref[Part] | Span] = []
        self._used = [_NEVER] * (size // ZONE_BYTES)  # for each zone, the epoch of its last use
        self._stays: dict[int, int] = {}  # for each zone that is kept, for how many epochs after that
        self._advise(0, size, "MADV_NOHUGEPAGE")

    @property
    def kept_bytes(self) -> int:
        return len(self._stays) * ZONE_BYTES

    def take(self, size: int, epoch: int, limit: int, may_grow: Callable[[int], bool]) -> Part | None:
        """A part of `size` bytes that ends below `limit`, if there is room. It is free again once nothing holds it."""
        self._reclaim()
        holes, length = self._holes, size + -size % mmap.PAGESIZE
        for at, (start, hole_end) in enumerate(holes):  # noqa: B007
            if hole_end - start >= length:
                break
        else:
            return None
        if (end := start + length) > limit:
            return None
        for zone in _zones(start, end):
            if zone not in self._stays:
                if not may_grow(size):
                    return None
                self._keep(zone, epoch)
                # Huge pages are several times quicker to touch first, and spread evenly over the cache's sets.
                if zone >= _FEW_ZONES or end - zone * ZONE_BYTES >= ZONE_BYTES // 2:
                    self._advise(zone * ZONE_BYTES, (zone + 1) * ZONE_BYTES, "MADV_HUGEPAGE")
            self._used[zone] = epoch
        part = bytes_of(self._storage, self._skipped + start, size)
        holes[at : at + 1] = [(end, hole_end)] if end < hole_end else []
        # The callback is native, since Python would swallow a Ctrl-C that came during one of its own.
        self._parts[weakref.ref(part, self._dropped.append)] = start, end
        return part

    def expire(self, epoch: int) -> None:
        """Give back the free pages of the zones that have gone unused. Their parts' pages go when those are dropped."""
        expired = [zone for zone, stay in self._stays.items() if epoch - self._used[zone] > stay]
        if not expired:
            return
        for zone in expired:
            del self._stays[zone]
            self._advise(zone * ZONE_BYTES, (zone + 1) * ZONE_BYTES, "MADV_NOHUGEPAGE")  # or the system refills it
        for watcher, (start, end) in self._parts.copy().items():
            if any(zone not in self._stays for zone in _zones(start, end)) and (part := watcher()) is not None:
                del self._parts[watcher]
                weakref.finalize(part, self._clear_dropped, start, end).atexit = False
        self._reclaim()
        for start, end in self._holes:
            self._clear(start, end)

    def _keep(self, zone: int, epoch: int) -> None:
        if len(self._stays).bit_count() == 1 and hasattr(_libc(), "malloc_trim"):
            _libc().malloc_trim(
                0
            )  # each time that the heap doubles: malloc keeps what eager calls and traces have freed
        interval = epoch - self._used[zone]
        self._stays[zone] = min(2 * interval, LONGEST_STAY) if interval <= LONGEST_STAY else SHORTEST_STAY

    def _reclaim(self) -> None:
        """Make holes of the parts that have been dropped."""
        holes = self._holes
        while self._dropped:
            dropped = self._dropped.pop()
            if (span := dropped if isinstance(dropped, tuple) else self._parts.pop(dropped, None)) is None:
                continue  # it was dropped just as it expired, and so is listed twice
            start, end = span
            first = last = bisect.bisect(holes, span)
            if first and holes[first - 1][1] == start:
                first, start = first - 1, holes[first - 1][0]
            if last < len(holes) and holes[last][0] == end:
                last, end = last + 1, holes[last][1]
            holes[first:last] = [(start, end)]

    def _clear_dropped(self, start: int, end: int) -> None:
        """The pages go first, since another thread may take the part as soon as it is listed."""
        self._clear(start, end)
        self._dropped.append((start, end))

    def _clear(self, start: int, end: int) -> None:
        """Give back those of these free pages that lie in no kept zone."""
        for zone in _zones(start, end):
            if zone not in self._stays and self._used[zone] != _NEVER:
                self._advise(max(start, zone * ZONE_BYTES), min(end, (zone + 1) * ZONE_BYTES), "MADV_DONTNEED")

    def _advise(self, start: int, end: int, advice: str) -> None:
        """Tell the system something about these pages, if it knows of that advice."""
        if hasattr(mmap, advice):
            address = self._storage.data_ptr() + self._skipped + start
            _libc().madvise(ctypes.c_void_p(address), ctypes.c_size_t(end - start), getattr(mmap, advice))


def _zones(start: int, end: int) -> range:
    return range(start // ZONE_BYTES, (end - 1) // ZONE_BYTES + 1)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
