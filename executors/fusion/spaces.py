"""The box of points that a kernel runs over, and where the elements of a tensor lie in it."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Set

import attrs

from sferic.executors.fusion.indices import Axis, Digit, Index, Point, cuts, flatten, reshaped
from sferic.ir.sizes import Dim

# A shape as a reduction sees it: runs of neighbouring dimensions, each with its size and whether it is reduced.
Pattern = tuple[tuple[Dim, bool], ...]


def pattern_of(shape: tuple[Dim, ...], dims: Set[int]) -> Pattern:
    runs: list[tuple[Dim, bool]] = []
    for dim, size in enumerate(shape):
        if size != 1:
            continues = runs and runs[-1][1] == (dim in dims)
            runs.append((runs.pop()[0] * size if continues else size, dim in dims))
    return tuple(runs)


@attrs.frozen
class Space:
    """A row-major shape, each of whose dimensions is one axis or is cut into several.

    A tensor with as many elements as the space lies in it in row-major order, whatever its own shape. So does a
    reduction's result, in the axes that the reduction keeps.
    """

    axes: tuple[Axis, ...]

    @staticmethod
    def of(sizes: Iterable[Dim]) -> Space:
        return Space(tuple(Axis(number, size) for number, size in enumerate(size for size in sizes if size != 1)))

    @property
    def sizes(self) -> tuple[Dim, ...]:
        return tuple(axis.size for axis in self.axes)

    def point(self, shape: tuple[Dim, ...]) -> Point:
        """The element of a tensor that fills the space."""
        return _point(self, shape)

    def reduced(self, pattern: Pattern) -> frozenset[int] | None:
        """The axes that a pattern reduces. None if an axis lies across one of its borders."""
        point = self.point(tuple(size for size, _ in pattern))
        if any(isinstance(atom, Digit) for index in point for atom, _ in index.terms):
            return None
        return frozenset().union(*(index.axes for index, (_, reduced) in zip(point, pattern, strict=True) if reduced))

    def without(self, reduced: Set[int]) -> Space:
        return Space(tuple(axis for axis in self.axes if axis.number not in reduced))

    @property
    def place(self) -> Index:
        """The row-major place of the point."""
        return flatten([Index.of(axis) for axis in self.axes], self.sizes)

    def cut_for(self, indices: Iterable[Index]) -> Space | None:
        """A finer space in which these indices have fewer digits, if there is one."""
        inner = dict(cut for index in indices for cut in cuts(index))
        if not inner:
            return None
        sizes: list[Dim] = []
        for axis in self.axes:
            sizes += [axis.size // inner[axis.number], inner[axis.number]] if axis.number in inner else [axis.size]
        return Space.of(sizes)

    def fitted(self, pattern: Pattern) -> Space | None:
        """The space with cuts at all the borders of a pattern, if they can be made."""
        space: Space | None = self
        while space is not None and space.reduced(pattern) is None:
            space = space.cut_for(space.point(tuple(size for size, _ in pattern)))
        return space


@functools.lru_cache(maxsize=1024)
def _point(space: Space, shape: tuple[Dim, ...]) -> Point:
    return reshaped(tuple(Index.of(axis) for axis in space.axes), space.sizes, shape)
