"""Putting a kernel's axes into the order of memory, and merging those that always move together."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping

from attrs import evolve

from sferic.executors.fusion.form import Below, Load, LoopKernel, Position, Reduce, Step, Store
from sferic.executors.fusion.indices import Atom, Axis, Digit, Index, combine
from sferic.ir.sizes import Dim
from sferic.ir.types import typical


def arrange(kernel: LoopKernel) -> LoopKernel:
    strides = [_strides(index) for index in _linear_parts(kernel)]
    runs: list[list[int]] = []
    for axis in _memory_order(kernel):
        outer = runs[-1][-1] if runs else None
        alike = outer is not None and (outer in kernel.reduced) == (axis in kernel.reduced)
        if alike and all(each.get(outer, 0) == each.get(axis, 0) * kernel.sizes[axis] for each in strides):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    sizes: list[Dim] = [math.prod(kernel.sizes[axis] for axis in run) for run in runs]
    # A run moves at the stride of its innermost axis, and the others drop out.
    renamed = {run[-1]: Axis(number, sizes[number]) for number, run in enumerate(runs)}

    def rename_axes(axes: frozenset[int]) -> frozenset[int]:
        return frozenset(renamed[axis].number for axis in axes if axis in renamed)

    def rename_step(step: Step) -> Step:
        if isinstance(step, Load | Position | Below):
            return evolve(step, index=_rename(step.index, renamed))
        return evolve(step, axes=rename_axes(step.axes)) if isinstance(step, Reduce) else step

    stores = tuple(evolve(store, index=_rename(store.index, renamed)) for store in kernel.stores)
    steps = tuple(map(rename_step, kernel.steps))
    return LoopKernel(tuple(sizes), rename_axes(kernel.reduced), kernel.parameters, steps, stores)


def _memory_order(kernel: LoopKernel) -> list[int]:
    """Each access votes on each pair of axes, with the weight of the bytes that it moves. A store counts double."""
    accesses: list[Load | Store] = [*(step for step in kernel.steps if isinstance(step, Load)), *kernel.stores]
    votes = []
    for access in accesses:
        count = math.prod([typical(kernel.sizes[axis]) for axis in access.index.axes])
        weight = 2.1 if isinstance(access, Store) else 1.0
        strides = {axis: typical(stride) for axis, stride in _strides(access.index).items()}
        votes.append((strides, weight * count * access.dtype.itemsize))
    is_crosswise = any(isinstance(step, Reduce) and step.axes != kernel.reduced for step in kernel.steps)

    def compare(a: int | None, b: int | None) -> float:
        if is_crosswise and (a in kernel.reduced) != (b in kernel.reduced):
            return 1 if a in kernel.reduced else -1
        shared = ((strides[b] - strides[a], weight) for strides, weight in votes if a in strides and b in strides)
        return sum(math.copysign(weight, difference) for difference, weight in shared if difference)

    return sorted(range(len(kernel.sizes)), key=functools.cmp_to_key(compare))  # type: ignore[arg-type]


def _linear_parts(kernel: LoopKernel) -> Iterator[Index]:
    for item in (*kernel.steps, *kernel.stores):
        index = getattr(item, "index", None)
        if index is not None:
            yield index
            yield from (atom.index for atom in index.atoms() if isinstance(atom, Digit))


def _strides(index: Index) -> dict[int | None, Dim]:
    return {atom.number: stride for atom, stride in index.terms if isinstance(atom, Axis)}


def _rename(index: Index, renamed: Mapping[int, Axis]) -> Index:
    terms: list[tuple[Atom, Dim]] = []
    for atom, stride in index.terms:
        if isinstance(atom, Digit):
            terms.append((evolve(atom, index=_rename(atom.index, renamed)), stride))
        elif not isinstance(atom, Axis):
            terms.append((atom, stride))
        elif atom.number in renamed:
            terms.append((renamed[atom.number], stride))
    return combine((Index(tuple(terms), index.offset),), (1,))
