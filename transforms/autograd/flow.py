"""The cheapest way to have values at hand, saving some and recomputing the others, as a minimum cut.

Each value is two vertices: having it, and computing it. Flow runs from the values that are needed towards the graph's
inputs, and drains off where a computation is paid for. Paths are short, and a vertex that is found to be cut off is
never searched again, so the time is near to linear in the size of a model.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

V = TypeVar("V", bound=Hashable)
NEVER = math.inf


class Prices(NamedTuple, Generic[V]):
    save: float
    recompute: float
    operands: Sequence[V]  # what recomputing needs at hand


def cheapest_to_save(needed: Iterable[V], prices: Callable[[V], Prices[V]]) -> set[V]:
    """The values to save. Of equally cheap choices, the one that recomputes least."""
    values = list(dict.fromkeys(needed))
    starts = range(0, 2 * len(values), 2)
    number = {value: 2 * at for at, value in enumerate(values)}
    room: list[dict[int, float]] = []  # from each vertex to its neighbours
    drain: list[float] = []
    for value in values:  # the list grows
        save, recompute, operands = prices(value)
        room += [{number[value] + 1: save}, {}]
        drain += [0, recompute]
        for operand in operands if recompute < NEVER else ():
            if operand not in number:
                number[operand] = 2 * len(values)
                values.append(operand)
            room[-1][number[operand]] = NEVER
    cut_off: set[int] = set()
    for start in starts:
        while start not in cut_off:
            _push(start, room, drain, cut_off)
    return {value for value, vertex in number.items() if vertex in cut_off and vertex + 1 not in cut_off}


def _push(start: int, room: list[dict[int, float]], drain: list[float], cut_off: set[int]) -> None:
    """Send flow along a shortest path to a drain, or else mark all that `start` reaches as cut off."""
    came_from = {start: start}
    queue = deque([start])
    while queue:
        vertex = queue.popleft()
        if drain[vertex]:
            break
        for neighbour, amount in room[vertex].items():
            if amount and neighbour not in came_from and neighbour not in cut_off:
                came_from[neighbour] = vertex
                queue.append(neighbour)
    else:
        cut_off.update(came_from)
        return
    path, end = [], vertex
    while vertex != start:
        path.append((came_from[vertex], vertex))
        vertex = came_from[vertex]
    amount = min(drain[end], *(room[tail][head] for tail, head in path))
    assert amount < NEVER, "a value can be neither saved nor recomputed"
    drain[end] -= amount
    for tail, head in path:
        room[tail][head] -= amount
        room[head][tail] = room[head].get(tail, 0) + amount
