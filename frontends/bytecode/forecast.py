"""Foreseeing how large a graph will grow, since recording as many nodes as the limit allows takes half a minute."""

from collections.abc import Iterator, Sequence
from operator import length_hint

from sferic.frontends.bytecode.decoder import JUMPS
from sferic.frontends.bytecode.frames import Frame

SPACING = 2_000  # nodes between two looks at the loops. A smaller graph costs nothing here
_FEWEST_ROUNDS = 4  # from which a loop's pace is judged
_RANGE_ITERATOR = type(iter(range(0)))
_LEAVING = ("return_value", "yield_value")


class Forecast:
    """Extrapolates the loops over a `range` that are sure to run to their end."""

    def __init__(self) -> None:
        self.nodes = 0  # that the graph is expected to reach
        self._next_look = SPACING
        self._seen: dict[Iterator[int], tuple[int, int]] = {}  # the rounds left and the nodes, at the first look

    def update(self, frames: Sequence[Frame], nodes: int) -> None:
        if nodes < self._next_look:
            return
        self._next_look = nodes + SPACING
        loops = [
            item for frame in frames if _runs_to_end(frame) for item in frame.stack if type(item) is _RANGE_ITERATOR
        ]
        self._seen = {loop: self._seen.get(loop, (length_hint(loop), nodes)) for loop in loops}
        for loop, (left_before, nodes_before) in self._seen.items():
            left = length_hint(loop)
            if (rounds := left_before - left) >= _FEWEST_ROUNDS:
                self.nodes = max(self.nodes, nodes + (nodes - nodes_before) * left // rounds)


def _runs_to_end(frame: Frame) -> bool:
    """Whether no `break`, `return` or `yield` leaves the loops that the frame is in."""
    instructions = frame.code.decoded.instructions
    loops = [(at, end) for at, (name, end) in enumerate(instructions) if name == "for_iter" and at <= frame.next < end]
    return bool(loops) and not any(
        name in _LEAVING or (name in JUMPS and not start <= target < end)
        for start, end in loops
        for name, target in instructions[start + 1 : end]
    )
