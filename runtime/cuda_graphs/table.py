"""Which captures a region keeps, and whether another is worth making."""

from __future__ import annotations

from collections.abc import Hashable

from sferic.runtime.cuda_graphs.capture import Capture

MOST_CAPTURES = 8
MOST_REMEMBERED = 256  # keys that had no capture

# Capturing takes as long as several calls, so replays must pay for it. The unit is what one replay saves.
CAPTURE_COST = 4
EVICTION_COST = 8  # more, if a capture that may be wanted again has to go
MISS_CREDIT = 1 / 16  # so that a region whose captures never paid tries again now and then
MOST_CREDIT = 64


class Table:
    """A region's captures by key. A key has several if a call came while the pool of the first was busy."""

    def __init__(self) -> None:
        self.replays = 0
        self.evictions = 0
        self._by_key: dict[Hashable, list[Capture]] = {}
        self._keys: dict[Capture, Hashable] = {}
        self._used: dict[Capture, int] = {}  # times are counts of calls
        self._missed: dict[Hashable, int] = {}
        self._now = 0
        self._credit: float = MOST_CREDIT

    def __len__(self) -> int:
        return len(self._keys)

    def find(self, key: Hashable) -> Capture | None:
        self._now += 1
        for capture in self._by_key.get(key, ()):
            if not capture.pool.is_busy:
                self._use(capture)
                return capture
        return None

    def note_miss(self, key: Hashable) -> int | None:
        """When the key last missed, if it has."""
        if len(self._missed) > MOST_REMEMBERED:
            self._missed.clear()
        last, self._missed[key] = self._missed.get(key), self._now
        self._credit = min(self._credit + MISS_CREDIT, MOST_CREDIT)
        return last

    def make_room(self, last_miss: int | None) -> bool:
        """Drop the captures of freed tensors, and pay for one more capture if it is worth its cost."""
        for orphan in [capture for capture in self._keys if capture.is_orphaned]:
            self._evict(orphan)
        if len(self) < MOST_CAPTURES:
            return self._spend(CAPTURE_COST)
        # Only a capture that has been idle since the newcomer's last call gives way. Otherwise, keys that take turns
        # would each evict the one that is due next.
        oldest = min((c for c in self._keys if not c.pool.is_busy), key=self._used.__getitem__, default=None)
        if oldest is None or self._used[oldest] > (last_miss or 0) or not self._spend(CAPTURE_COST + EVICTION_COST):
            return False
        self._evict(oldest)
        return True

    def add(self, key: Hashable, capture: Capture) -> None:
        self._by_key.setdefault(key, []).append(capture)
        self._keys[capture] = key
        self._missed.pop(key, None)
        self._use(capture)

    def _use(self, capture: Capture) -> None:
        self.replays += 1
        self._used[capture] = self._now
        self._credit = min(self._credit + 1, MOST_CREDIT)

    def _spend(self, cost: int) -> bool:
        if self._credit < cost:
            return False
        self._credit -= cost
        return True

    def _evict(self, capture: Capture) -> None:
        self.evictions += 1
        del self._used[capture]
        key = self._keys.pop(capture)
        self._by_key[key].remove(capture)
        if not self._by_key[key]:
            del self._by_key[key]
