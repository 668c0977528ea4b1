"""Places a run's intermediates in one arena, so that those which are never alive together share memory."""

import bisect

from attrs import define, field

from sferic.ir.sizes import Dim, Size, substitute, symbol
from sferic.ir.types import typical

THREADS = symbol("t0")
_ALIGNMENT = 64
_WORST_FIT = 4  # a small tensor that lives long must not tie up a large slot


@define(eq=False)
class Slot:
    """A stretch of the arena, as long as the largest of the symbolic sizes that use it in turn."""

    sizes: set[Size] = field(factory=set)
    typical_size: int = 0

    @property
    def size_expression(self) -> str:
        return f"(max(0, {', '.join(sorted(map(str, self.sizes)))}) + {_ALIGNMENT - 1} & -{_ALIGNMENT})"


Spot = int | Slot  # a fixed offset, or a slot


class Layout:
    """A fixed size takes the first gap that fits it. Slots for symbolic sizes follow, measured on each call."""

    def __init__(self) -> None:
        self.fixed_bytes = 0
        self.slots: list[Slot] = []
        self._taken: list[tuple[int, int]] = []  # (start, end), in order
        self._free: list[Slot] = []

    def take(self, size: Dim) -> Spot:
        return self._take_slot(size) if isinstance(size, Size) else self._take_gap(max(size, 1))

    def release(self, spot: Spot) -> None:
        if isinstance(spot, Slot):
            self._free.append(spot)
        else:
            del self._taken[bisect.bisect_left(self._taken, (spot, 0))]

    def _take_gap(self, size: int) -> int:
        size, start = size + -size % _ALIGNMENT, 0
        for begin, end in self._taken:
            if start + size <= begin:
                break
            start = end
        bisect.insort(self._taken, (start, start + size))
        self.fixed_bytes = max(self.fixed_bytes, start + size)
        return start

    def _take_slot(self, size: Size) -> Slot:
        """The nearest free slot in size. Of equals, the one freed last, which is likeliest to be in the cache."""
        wanted = max(typical(substitute(size, {THREADS.text: 4})), _ALIGNMENT)
        fitting = [slot for slot in reversed(self._free) if slot.typical_size <= _WORST_FIT * wanted]
        if fitting:
            slot = min(fitting, key=lambda slot: abs(slot.typical_size - wanted))
            self._free.remove(slot)
        else:
            slot = Slot()
            self.slots.append(slot)
        slot.sizes.add(size)
        slot.typical_size = max(slot.typical_size, wanted)
        return slot
