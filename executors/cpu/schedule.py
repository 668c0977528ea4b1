"""Scheduling a kernel on a CPU: which axis is vectorized, what threads share out, and what is kept between sweeps.

The work is a list of tasks, which threads take in chunks. A task is one of:

- a row, with all its sweeps (passes over the reduced axes);
- one vector of rows, where neighbouring rows are adjacent in memory;
- a block of the vectorized axis, where no reduction's result is needed within the task.

A reduction across tasks is split: each chunk gives a partial result, and those are combined at the end.
"""

import math
from collections.abc import Iterable

import attrs

from sferic.executors.cpu.native import constant
from sferic.executors.fusion import loop_ir
from sferic.executors.fusion.loop_ir import Elementwise, IndexValue, Load, LoopKernel, Reduce, Store, operands
from sferic.executors.fusion.primitives import ELEMENTWISE
from sferic.ir.sizes import Dim
from sferic.ir.types import size_hint

WIDEST = constant("abi.h", "MOST_LANES")
BLOCK = 2048  # elements of the vector axis in one task
TILE = 128  # the same where some tensor is transposed, so that the lines of a tile stay in the L1 cache
COLLIDING_STRIDE = 256  # lines this many elements apart fall into a few sets of that cache
SHORTEST_VECTOR = 4
ACCESS_COST = 4  # of a load or store, in simple instructions
WORTH_KEEPING = 4  # a step that costs this much is kept between sweeps, not computed again
LIGHT = 40  # in a sweep that costs less, testing each vector for the end of the row would show
WORK_PER_THREAD = 200_000  # about five microseconds


@attrs.frozen
class Sweep:
    """One pass over a task's points."""

    reductions: tuple[int, ...]
    stores: tuple[int, ...]
    kept: tuple[int, ...] = ()  # steps whose values later sweeps read back
    prefetches: bool = False  # it does the most arithmetic, and so can hide the wait for later memory
    is_light: bool = False


@attrs.frozen
class Schedule:
    vector: int
    tasks: tuple[int, ...]  # the axes that tell tasks apart, outermost first
    loops: tuple[int, ...]  # the axes that a sweep runs over, outermost first
    block: int | None  # how much of the vector axis a task has, if that axis is in both
    sweeps: tuple[Sweep, ...]
    row_stores: tuple[int, ...]  # done once in each task
    split: tuple[int, ...]  # the split reductions, which run across tasks
    final_stores: tuple[int, ...]  # those that wait for them
    threads: Dim  # the most that are worth starting


def schedule(kernel: LoopKernel) -> Schedule:
    axes, depth = range(len(kernel.sizes)), loop_ir.depths(kernel)
    reductions = {at: step for at, step in enumerate(kernel.steps) if isinstance(step, Reduce)}
    split = [at for at, step in reductions.items() if step.axes != kernel.reduced]
    vector = _vector_axis(kernel, sorted(kernel.reduced) if split else axes)
    if not split and _is_better_split(kernel, vector, depth):
        split = list(reductions)
    if len(split) < len(reductions):
        tasks, block = [axis for axis in axes if axis not in kernel.reduced], None
        loops = sorted(kernel.reduced, key=lambda axis: (axis == vector, axis))
    else:
        tasks, block = _blocks(kernel, vector, whole_rows=bool(split) and vector not in kernel.reduced)
        loops = [vector]

    waits = set(split)
    for at, step in enumerate(kernel.steps):
        if not waits.isdisjoint(operands(step)):
            waits.add(at)
    final = [number for number, store in enumerate(kernel.stores) if store.value in waits]
    stores = {number: store for number, store in enumerate(kernel.stores) if number not in final}
    swept = {number: depth[store.value] for number, store in stores.items() if not store.index.axes.isdisjoint(loops)}
    sweeps = [
        Sweep(tuple(at for at in reductions if depth[at] == turn + 1), tuple(n for n in swept if swept[n] == turn))
        for turn in range(max(depth) + 1)
    ]
    sweeps = [sweep for sweep in sweeps if sweep.reductions or sweep.stores]
    sweeps = _with_kept_values(kernel, sweeps, loops[-1], vector)
    costs = [_cost(kernel, at) for at, along in enumerate(loop_ir.varies(kernel)) if vector in along]
    threads = size_of(kernel, axes) * (1 + sum(costs) + ACCESS_COST * len(swept)) // WORK_PER_THREAD
    rows = tuple(number for number in stores if number not in swept)
    return Schedule(vector, tuple(tasks), tuple(loops), block, tuple(sweeps), rows, tuple(split), tuple(final), threads)


def size_of(kernel: LoopKernel, axes: Iterable[int]) -> Dim:
    return math.prod(kernel.sizes[axis] for axis in axes)


def trip_count(kernel: LoopKernel, axes: Iterable[int], vector: int) -> Dim:
    """How often the body of loops over these axes runs, with the widest vectors."""
    turns: Dim = 1
    for axis in axes:
        turns *= (kernel.sizes[axis] + WIDEST - 1) // WIDEST if axis == vector else kernel.sizes[axis]
    return turns


def _vector_axis(kernel: LoopKernel, choices: Iterable[int]) -> int:
    """The last axis, unless it would leave most lanes idle and another would not."""
    *others, last = choices
    long = [axis for axis in others if size_hint(kernel.sizes[axis]) >= 2 * SHORTEST_VECTOR]
    return long[-1] if long and size_hint(kernel.sizes[last]) < SHORTEST_VECTOR else last


def _is_better_split(kernel: LoopKernel, vector: int, depth: list[int]) -> bool:
    """Whether the reductions are totals or long column sums that take one sweep, which then follows memory."""
    is_reused = any(depth[store.value] and not store.index.axes.isdisjoint(kernel.reduced) for store in kernel.stores)
    if is_reused or max(depth) != 1 or kernel.reduced != set(range(len(kernel.reduced))):
        return False
    length = size_hint(size_of(kernel, kernel.reduced))
    if len(kernel.reduced) == len(kernel.sizes):
        return length > 8 * BLOCK or not isinstance(size_of(kernel, kernel.reduced), int)
    return vector not in kernel.reduced and length >= 32


def _blocks(kernel: LoopKernel, vector: int, whole_rows: bool) -> tuple[list[int], int | None]:
    """The task axes and block length of a kernel that needs no reduction within a task."""
    others = [axis for axis in range(len(kernel.sizes)) if axis != vector]
    size = kernel.sizes[vector]
    if whole_rows:
        return others, None
    strided = [access.index for access in kernel.accesses if access.index.stride(vector) not in (0, 1)]
    across = next((axis for axis in others for index in strided if index.stride(axis) == 1), None)
    if across is not None:
        strides = [index.stride(vector) for index in strided]
        collides = any(stride is not None and size_hint(stride) % COLLIDING_STRIDE == 0 for stride in strides)
        block = TILE // 4 if collides else TILE
        return [*(axis for axis in others if axis != across), vector, across], block
    return (others, None) if isinstance(size, int) and size <= BLOCK and others else ([*others, vector], BLOCK)


def _cost(kernel: LoopKernel, at: int) -> int:
    step = kernel.steps[at]
    return ELEMENTWISE[step.op] if isinstance(step, Elementwise) else ACCESS_COST if isinstance(step, Load) else 1


def _with_kept_values(kernel: LoopKernel, sweeps: list[Sweep], innermost: int, vector: int) -> list[Sweep]:
    """Have each sweep keep the costly values that it computes and that a later one would compute again."""
    along = loop_ir.varies(kernel)
    inner = [innermost in axes and vector in axes for axes in along]
    first: dict[int, int] = {}  # the sweep that first computes each step
    for turn, sweep in enumerate(sweeps):
        pending = targets(kernel, sweep)
        while pending:
            at = pending.pop()
            if inner[at] and at not in first:
                first[at] = turn
                pending += operands(kernel.steps[at])
    wanted = {at for turn, sweep in enumerate(sweeps) for at in targets(kernel, sweep) if first.get(at, turn) < turn}
    wanted.update(o for at in first for o in operands(kernel.steps[at]) if first.get(o, first[at]) < first[at])
    costs: dict[int, int] = {}
    kept = []
    for at in sorted(first):
        step = kernel.steps[at]
        is_plain_load = isinstance(step, Load) and step.index.stride(vector) == 1
        costs[at] = (1 if is_plain_load else _cost(kernel, at)) + sum(costs.get(o, 0) for o in operands(step))
        if at in wanted and costs[at] >= WORTH_KEEPING and step.dtype.is_floating_point:
            kept.append(at)
            costs[at] = 1
    work = [sum(_cost(kernel, at) for at in first if first[at] == turn) for turn in range(len(sweeps))]
    busiest = work.index(max(work)) if work else None
    kept_in = [tuple(at for at in kept if first[at] == turn) for turn in range(len(sweeps))]
    return [
        attrs.evolve(sweep, kept=kept_in[turn], prefetches=turn == busiest, is_light=work[turn] < LIGHT)
        for turn, sweep in enumerate(sweeps)
    ]


def has_64_bit_lanes(kernel: LoopKernel, vector: int) -> bool:
    """Whether the kernel computes with vectors of 64-bit lanes, rather than only storing, casting or counting them."""
    along = loop_ir.varies(kernel)
    used = (step for step in kernel.steps if not (isinstance(step, Elementwise) and step.op == "cast"))
    return any(
        vector in along[at] and kernel.steps[at].dtype.itemsize == 8 and not isinstance(kernel.steps[at], IndexValue)
        for step in used
        for at in operands(step)
    )


def sequential_accesses(kernel: LoopKernel, vector: int) -> list[tuple[int, Load | Store]]:
    """The position of each input or output that is accessed once and sequentially, with one of its accesses."""
    loads = {step.parameter: step for step in reversed(kernel.steps) if isinstance(step, Load)}
    accesses: list[tuple[int, Load | Store]] = [*loads.items(), *enumerate(kernel.stores)]
    whole = [(at, access) for at, access in accesses if len(access.index.axes) == len(kernel.sizes)]
    return [(at, each) for at, each in whole if each.index.stride(vector) == 1 and not each.index.indirect_steps]


def targets(kernel: LoopKernel, sweep: Sweep) -> list[int]:
    """The steps whose values a sweep reduces or stores."""
    reduced = [operand for at in sweep.reductions for operand in operands(kernel.steps[at])]
    return reduced + [kernel.stores[number].value for number in sweep.stores]
