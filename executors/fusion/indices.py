"""Index expressions over a kernel's iteration domain, which turn views into arithmetic.

The iteration domain is the set of loop axes. In a kernel over `(i, j)`, a contiguous `[m, n]` tensor is read at the
index `i * n + j`, and the transpose of an `[n, m]` one at `i + j * m`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence, Set

import attrs

from sferic.ir.facts import known_at_least
from sferic.ir.sizes import Dim


@attrs.frozen
class Axis:
    """The loop variable of one axis of the iteration domain."""

    number: int
    size: Dim


@attrs.frozen
class Indirect:
    """An index that comes from data: the value of a `CheckedIndex` step."""

    step: int
    size: Dim


@attrs.frozen(cache_hash=True)
class DivMod:
    """`index // divisor % size`, for a reshape that no choice of axes makes linear."""

    index: Index
    divisor: Dim
    size: Dim


Atom = Axis | Indirect | DivMod  # each lies in [0, size)


@attrs.frozen(cache_hash=True)
class Index:
    """`offset` plus the sum of `atom * stride` over the terms, which stand in a canonical order."""

    terms: tuple[tuple[Atom, Dim], ...] = ()
    offset: Dim = 0

    @staticmethod
    def of(atom: Atom) -> Index:
        return Index() if atom.size == 1 else Index(((atom, 1),))

    def shifted(self, amount: Dim) -> Index:
        return Index(self.terms, self.offset + amount)

    def atoms(self) -> Iterator[Atom]:
        """Every atom, including those inside a DivMod."""
        for atom, _ in self.terms:
            yield atom
            if isinstance(atom, DivMod):
                yield from atom.index.atoms()

    def nested(self) -> list[Index]:
        """This index, and those inside its DivMods."""
        return [self, *(atom.index for atom in self.atoms() if isinstance(atom, DivMod))]

    @property
    def axes(self) -> frozenset[int]:
        return frozenset(atom.number for atom in self.atoms() if isinstance(atom, Axis))

    @property
    def indirect_steps(self) -> tuple[int, ...]:
        return tuple(atom.step for atom in self.atoms() if isinstance(atom, Indirect))

    def stride(self, axis: int) -> Dim | None:
        """How far the index moves with one step along `axis`, indirect terms aside; None if not constant."""
        found: Dim = 0
        for atom, stride in self.terms:
            if isinstance(atom, DivMod) and axis in atom.index.axes:
                return None
            if isinstance(atom, Axis) and atom.number == axis:
                found = stride
        return found

    def other_strides(self, axis: int | None) -> list[Dim]:
        """The strides of all terms but that of `axis` itself."""
        return [stride for atom, stride in self.terms if not (isinstance(atom, Axis) and atom.number == axis)]

    @property
    def largest(self) -> Dim:
        """An upper bound. Strides are never negative, so `offset` is the lower bound."""
        return sum((stride * (atom.size - 1) for atom, stride in self.terms), self.offset)


Point = tuple[Index, ...]  # an element of a tensor: one index for each dimension


def combine(indices: Iterable[Index], strides: Iterable[Dim], offset: Dim = 0) -> Index:
    """The sum of each index times its stride."""
    terms: dict[Atom, Dim] = {}
    for index, scale in zip(indices, strides, strict=True):
        offset += index.offset * scale
        for atom, stride in index.terms:
            terms[atom] = terms.get(atom, 0) + stride * scale
    for low in [atom for atom in terms if isinstance(atom, DivMod)]:
        rejoined = _rejoin(low, terms) if low in terms else None
        if rejoined is not None:
            index, stride = rejoined
            return combine((Index(tuple(terms.items())), index), (1, stride), offset)
    return Index(tuple(sorted((term for term in terms.items() if term[1] != 0), key=_rank)), offset)


def _rejoin(low: DivMod, terms: dict[Atom, Dim]) -> tuple[Index, Dim] | None:
    """Undo a split: if `terms` has `low`, as `i % n`, and also `i // n * n`, take both out and return `i`."""
    for high, stride in terms.items():
        adjacent = isinstance(high, DivMod) and high.index == low.index and high.divisor == low.divisor * low.size
        if adjacent and stride == terms[low] * low.size:
            del terms[high]
            return _div_mod(low.index, low.divisor, low.size * high.size), terms.pop(low)
    return None


def _rank(term: tuple[Atom, Dim]) -> tuple[int, int | str]:
    atom = term[0]
    if isinstance(atom, Axis):
        return 0, atom.number
    return (1, atom.step) if isinstance(atom, Indirect) else (2, repr(atom))


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """`a / b`, if it is whole for all values of the symbols."""
    if b == 0:
        return None
    quotient = a // b
    return quotient if quotient * b == a else None


def flatten(point: Sequence[Index], shape: Sequence[Dim]) -> Index:
    """An element's flat index in row-major order."""
    strides: list[Dim] = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * shape[dim]
    return combine(point, strides)


def unflatten(index: Index, shape: Sequence[Dim]) -> Point:
    """The element whose flat index in row-major order is `index`."""
    point = [Index()] * len(shape)
    dims = [dim for dim, size in enumerate(shape) if size != 1]
    divisor: Dim = 1
    for dim in reversed(dims):
        parts = _divide(index, shape[dim]) if divisor == 1 else None
        if dim == dims[0] and divisor == 1:
            point[dim] = index
        elif parts is not None:
            index, point[dim] = parts
        else:
            point[dim] = _div_mod(index, divisor, shape[dim])
            divisor *= shape[dim]
    return tuple(point)


def reshaped(point: Point, shape: Sequence[Dim], target: Sequence[Dim]) -> Point:
    """The element of a tensor of shape `target` that stands at `point` once it is reshaped to `shape`.

    Runs of dimensions with equal products are mapped one by one, which keeps the indices of the others as they are.
    """
    result: list[Index] = []
    start = 0
    for end in range(1, len(shape)):
        product = math.prod(shape[start:end])
        stops = range(len(result) + 1, len(target))
        stop = next((stop for stop in stops if math.prod(target[len(result) : stop]) == product), None)
        if stop is not None:
            result += unflatten(flatten(point[start:end], shape[start:end]), target[len(result) : stop])
            start = end
    return (*result, *unflatten(flatten(point[start:], shape[start:]), target[len(result) :]))


def _divide(index: Index, divisor: Dim) -> tuple[Index, Index] | None:
    """Quotient and remainder, where each term falls wholly into one of them."""
    high, low = _separate(index, divisor)
    return (high, low) if known_at_least(low.offset, 0) and known_at_least(divisor - 1, low.largest) else None


def _separate(index: Index, divisor: Dim) -> tuple[Index, Index]:
    """`high` and `low` such that `index == high * divisor + low`, with as much as may be in `high`."""
    high, low = [], []
    for atom, stride in index.terms:
        quotient = exact_quotient(stride, divisor)
        if quotient is None:
            low.append((atom, stride))
        else:
            high.append((atom, quotient))
    if isinstance(index.offset, int) and isinstance(divisor, int):
        whole: Dim = index.offset // divisor
    else:
        quotient = exact_quotient(index.offset, divisor)
        whole = 0 if quotient is None else quotient
    return Index(tuple(high), whole), Index(tuple(low), index.offset - whole * divisor)


def _div_mod(index: Index, divisor: Dim, size: Dim) -> Index:
    """`index // divisor % size`, simplified."""
    if divisor == 1 and (parts := _divide(index, size)) is not None:
        return parts[1]
    return Index.of(DivMod(index, divisor, size))


def axis_splits(index: Index) -> Iterator[tuple[int, Dim]]:
    """Ways to split an axis in two that may rid `index` of a DivMod: the axis, and the size of its inner part."""
    for div_mod in index.atoms():
        if not isinstance(div_mod, DivMod):
            continue
        for boundary in (div_mod.divisor, div_mod.divisor * div_mod.size):
            for atom, stride in div_mod.index.terms:
                inner = exact_quotient(boundary, stride)
                if not isinstance(atom, Axis) or inner is None or inner in (1, atom.size):
                    continue
                if exact_quotient(atom.size, inner) is not None:
                    yield atom.number, inner


# A shape as a reduction sees it: runs of neighbouring dimensions, each with its size and whether it is reduced.
# Summing the last dimension of [2, 3, 4] gives ((6, False), (4, True)).
ReductionShape = tuple[tuple[Dim, bool], ...]


def reduction_shape(shape: tuple[Dim, ...], dims: Set[int]) -> ReductionShape:
    runs: list[tuple[Dim, bool]] = []
    for dim, size in enumerate(shape):
        if size != 1:
            continues = runs and runs[-1][1] == (dim in dims)
            runs.append((runs.pop()[0] * size if continues else size, dim in dims))
    return tuple(runs)


@attrs.frozen
class IterationDomain:
    """The axes that a kernel loops over: a row-major shape, whose dimensions may each be split into several axes.

    A tensor with as many elements as the domain maps onto it in row-major order, whatever its own shape. So does a
    reduction's result, onto the axes that the reduction keeps.
    """

    axes: tuple[Axis, ...]

    @staticmethod
    def of(sizes: Iterable[Dim]) -> IterationDomain:
        kept = (size for size in sizes if size != 1)
        return IterationDomain(tuple(Axis(number, size) for number, size in enumerate(kept)))

    @property
    def sizes(self) -> tuple[Dim, ...]:
        return tuple(axis.size for axis in self.axes)

    def point(self, shape: tuple[Dim, ...]) -> Point:
        """The current element of a tensor that has as many elements as the domain."""
        return _point(self, shape)

    def reduced(self, reduction: ReductionShape) -> frozenset[int] | None:
        """The axes that are reduced. None if an axis spans both reduced and kept dimensions."""
        point = self.point(tuple(size for size, _ in reduction))
        if any(isinstance(atom, DivMod) for index in point for atom, _ in index.terms):
            return None
        return frozenset().union(*(index.axes for index, (_, reduced) in zip(point, reduction, strict=True) if reduced))

    def without(self, reduced: Set[int]) -> IterationDomain:
        return IterationDomain(tuple(axis for axis in self.axes if axis.number not in reduced))

    @property
    def flat_index(self) -> Index:
        """The current point's flat index in row-major order."""
        return flatten([Index.of(axis) for axis in self.axes], self.sizes)

    def split_for(self, indices: Iterable[Index]) -> IterationDomain | None:
        """A domain with split axes in which these indices have fewer DivMods, if there is one."""
        inner = dict(cut for index in indices for cut in axis_splits(index))
        if not inner:
            return None
        sizes: list[Dim] = []
        for axis in self.axes:
            sizes += [axis.size // inner[axis.number], inner[axis.number]] if axis.number in inner else [axis.size]
        return IterationDomain.of(sizes)

    def split_at(self, reduction: ReductionShape) -> IterationDomain | None:
        """The domain split so that each axis is wholly reduced or wholly kept, if that is possible."""
        domain: IterationDomain | None = self
        while domain is not None and domain.reduced(reduction) is None:
            domain = domain.split_for(domain.point(tuple(size for size, _ in reduction)))
        return domain


@functools.lru_cache(maxsize=1024)
def _point(domain: IterationDomain, shape: tuple[Dim, ...]) -> Point:
    return reshaped(tuple(Index.of(axis) for axis in domain.axes), domain.sizes, shape)
