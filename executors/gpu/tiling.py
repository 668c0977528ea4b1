"""Choosing, for real sizes, how a kernel is cut into launches and blocks."""

import functools
import math
from collections.abc import Hashable, Mapping
from typing import Protocol

import torch
from attrs import evolve, frozen

from sferic.executors.fusion import loop_ir
from sferic.executors.fusion.indices import Axis, Index
from sferic.executors.fusion.loop_ir import Elementwise, IndexBelow, Load, LoopKernel, Reduce
from sferic.executors.fusion.primitives import ELEMENTWISE
from sferic.executors.gpu.stages import PARTS, LaunchStage, operands, split, unsplit, with_online_softmax
from sferic.ir.sizes import Apply, Dim, Size, evaluate, lower_bound

WARP = 32
VECTOR = 8  # elements that one thread moves at once: 16 bytes of the narrowest float
MOST_WARPS = 16  # more would leave a thread under 128 registers
REGISTERS = 80  # of those 128, what values may fill; addresses and library functions need the rest
BLOCKS = 8  # per multiprocessor: enough loads in flight to saturate memory
LONGEST_CROSSWISE = 8192  # see `Limits.crosswise_row`
MANY_CALLS = 8  # from this many calls of math functions on, a kernel is bound by compute
SHORTEST_LED = {"x": 1024, "r": 64}  # in less, the edges would be most of the work


@frozen
class Hardware:
    name: str
    capability: int  # 90 for sm_90
    processors: int


@frozen(cache_hash=True)
class Tile:
    """What one block works on at a time, and all else about the sizes that a stage's source depends on."""

    rows: int
    columns: int
    warps: int
    looped: bool  # False: a whole row stays in registers, and is read once however many sweeps it takes
    registers: int | None = None  # that a thread may use. Left to itself, ptxas saves them by delaying loads
    long_indices: bool = False
    multiples: frozenset[Dim] = frozenset()  # the symbolic sizes and strides that VECTOR divides
    unaligned: frozenset[int] = frozenset()  # the slots of the tensors that don't start at a multiple of 16 bytes
    overwrites: bool = False  # an output has the memory of an argument
    lead: Index | None = None  # where no vector divides the length, the index whose accesses move vectors all the same
    indirect: frozenset[int] | None = None  # see `CallFacts`

    def divides(self, width: int, dim: Dim) -> bool:
        return dim % width == 0 if isinstance(dim, int) else width == 1 or dim in self.multiples


@frozen
class CallFacts:
    """What is known of a call as its launches are planned.

    With `indirect`, the launches read those slots and all sizes from a table. `sizes` are then only upper bounds.
    """

    sizes: Mapping[str, int]
    hardware: Hardware
    unaligned: frozenset[int] = frozenset()
    overwrites: bool = False
    indirect: frozenset[int] | None = None


@frozen
class PlannedLaunch:
    """`stage` and `tile` decide the source. The stage is a `LaunchStage`, or of a kind that its executor knows."""

    stage: Hashable
    tile: Tile
    grid: tuple[int, int]


@frozen
class Tiling:
    """A kernel's launches, and the dtype and length of each scratch tensor. `sizes` has every symbol that they use."""

    launches: tuple[PlannedLaunch, ...]
    sizes: Mapping[str, int]
    scratch: tuple[tuple[torch.dtype, Dim], ...] = ()


class GpuSchedule(Protocol):
    """How a region runs. Regions that do the same to the same types have equal schedules."""

    @property
    def grows_with_sizes(self) -> bool:
        """Whether a plan for upper bounds serves all smaller sizes."""

    def plan(self, facts: CallFacts) -> Tiling: ...


@frozen
class LoopSchedule:
    """The schedule of a fusion."""

    kernel: LoopKernel

    @property
    def grows_with_sizes(self) -> bool:
        return all(map(only_grows, self.kernel.sizes))

    def plan(self, facts: CallFacts) -> Tiling:
        work, sizes, processors = unsplit(self.kernel), facts.sizes, facts.hardware.processors
        stage = work.stages[0]
        rows, columns = (evaluate(stage.extent(axes), sizes) for axes in (stage.rows, stage.columns))
        tile = tile_for(stage, sizes)
        parts = 1
        if stage.crosswise:
            # Each block leaves a row of partial sums, so there are only as many as can run at once.
            parts = max(1, min(ceil_div(rows, tile.rows), processors * MOST_WARPS // tile.warps)) * tile.rows
        elif stage.is_split:
            parts = max(1, min(ceil_div(columns, tile.columns), 65535))
        elif tile.looped and rows and (shared := split(self.kernel)) is not None:
            tile = tile_for(shared.stages[0], sizes)
            parts = max(1, min(BLOCKS * processors // ceil_div(rows, tile.rows), columns // (4 * tile.columns)))
            work = shared if parts > 1 else work
        facts = evolve(facts, sizes={**sizes, PARTS.text: parts})
        launches = []
        for stage in work.stages:
            tile = tile_for(stage, facts.sizes)
            stage = with_online_softmax(stage) if tile.looped else stage
            tile = _with_lead(stage, describe(stage, tile, facts), facts.sizes)
            launches.append(PlannedLaunch(stage, tile, grid_of(stage, tile, facts.sizes)))
        return Tiling(tuple(launches), facts.sizes, work.scratch)


def grid_of(stage: LaunchStage, tile: Tile, sizes: Mapping[str, int]) -> tuple[int, int]:
    if stage.crosswise:
        return sizes[PARTS.text] // tile.rows, 1
    return ceil_div(evaluate(stage.extent(stage.rows), sizes), tile.rows), sizes[PARTS.text] if stage.is_split else 1


def vector_of(dtype: torch.dtype) -> int:
    """The elements that one instruction moves."""
    return min(VECTOR, 16 // dtype.itemsize)


def only_grows(size: Dim) -> bool:
    """Whether a size is never zero, and never shrinks as a symbol grows."""
    if isinstance(size, int):
        return True
    rises = all(factor > 0 and all(type(atom) is str for atom in atoms) for atoms, factor in size.terms if atoms)
    return rises and (lower_bound(size) or 0) >= 1


def tile_for(stage: LaunchStage, sizes: Mapping[str, int]) -> Tile:
    """The heuristic's tile for a stage."""
    # Of symbolic sizes, only a reduced row's length counts, and only its power of two: so few need a new kernel.
    most_rows, most_columns = (next_power_of_two(stage.extent(axes)) for axes in (stage.rows, stage.columns))
    per_thread = max(VECTOR, min(32, next_power_of_two(REGISTERS // _pressure(stage) + 1) // 2))
    # A long computation hides the wait for memory behind other warps, and needs its registers for itself.
    usual = min(per_thread, VECTOR if len(stage.live) > 64 else 2 * VECTOR)
    if not stage.columns:
        # With many library functions a kernel doesn't wait for memory, and a whole vector would spill.
        costs = [ELEMENTWISE[step.op] for step in stage.steps if isinstance(step, Elementwise)]
        calls = sum(cost >= ELEMENTWISE["exp"] for cost in costs)
        usual = VECTOR if calls < MANY_CALLS else 2
        return _fitted(min(most_rows, 4 * WARP * usual), 1, usual, looped=False)
    if not stage.reduces and not stage.crosswise:
        return _fitted(min(most_rows, 64), min(most_columns, 64), usual, looped=True)
    if stage.inner in stage.rows:
        rows = min(most_rows, 128 if stage.is_split else 32)
        return _fitted(rows, min(most_columns, 4 * WARP * usual // rows), usual, looped=True)
    length = evaluate(stage.extent(stage.columns), sizes)
    fewest_columns = 1 if isinstance(stage.extent(stage.columns), int) else 64
    columns = max(next_power_of_two(length), fewest_columns)
    if stage.crosswise or (not stage.is_split and 0 < length <= MOST_WARPS * WARP * per_thread):
        rows = min(most_rows, max(1, 4 * WARP * usual // columns))
        return _fitted(rows, columns, usual, looped=False)
    return _fitted(1, min(columns, 8 * WARP * usual), usual, looped=True)


def _fitted(rows: int, columns: int, per_thread: int, looped: bool) -> Tile:
    rows = max(rows, WARP * VECTOR // columns)
    return Tile(rows, columns, max(1, min(MOST_WARPS, rows * columns // (WARP * per_thread))), looped)


@functools.lru_cache(maxsize=1024)
def _pressure(stage: LaunchStage) -> int:
    """Register pressure: how many registers each element of a tile needs at once, if nothing is read twice."""
    order = sorted(stage.live, key=lambda at: stage.depths[at] - isinstance(stage.steps[at], Reduce))
    last_read = {operand: at for at in order for operand in operands(stage.steps[at])}
    last_read.update((store.value, -1) for _, store in stage.stores)
    held: dict[int, int] = {}
    most = 1
    for at in order:
        held = {other: words for other, words in held.items() if last_read.get(other) != at}
        if stage.varies_by_column(stage.varies[at]):
            held[at] = ceil_div(stage.steps[at].dtype.itemsize, 4)
        most = max(most, sum(held.values()))
    return most + len(stage.crosswise)


def describe(stage: LaunchStage, tile: Tile, facts: CallFacts) -> Tile:
    """The tile, with the facts about the call that the stage's source is specialized on."""
    slots = {slot for slot, _ in stage.stores} | {each.parameter for each in stage.accesses if isinstance(each, Load)}
    return specialized(tile, evolve(facts, unaligned=facts.unaligned & slots), *_dims(stage))


def specialized(tile: Tile, facts: CallFacts, bounds: set[Dim], aligning: set[Dim]) -> Tile:
    """`bounds` limit the kernel's integers, and `aligning` are the sizes and strides that its vectors depend on."""
    sizes = facts.sizes
    # The last block counts past the end, by one tile for each part.
    slack = (tile.rows + tile.columns) * 4 * sizes.get(PARTS.text, 1)
    long_indices = any(_magnitude(dim, sizes) + slack >= 2**31 for dim in bounds)
    symbolic = (dim for dim in aligning if isinstance(dim, Size) and dim != PARTS)
    multiples = frozenset(d for d in symbolic if (evaluate(d, sizes) if facts.indirect is None else d) % VECTOR == 0)
    known = {"unaligned": facts.unaligned, "overwrites": facts.overwrites, "indirect": facts.indirect}
    return evolve(tile, long_indices=long_indices, multiples=multiples, **known)  # type: ignore[arg-type]


def _magnitude(dim: Dim | str | Apply, sizes: Mapping[str, int]) -> int:
    """A bound on the absolute value, which holds for all smaller sizes too."""
    if isinstance(dim, Size):
        return sum(abs(factor) * math.prod(_magnitude(atom, sizes) for atom in atoms) for atoms, factor in dim.terms)
    if isinstance(dim, Apply):
        left, right = _magnitude(dim.left, sizes), _magnitude(dim.right, sizes)
        if dim.kind != "//":
            return max(left, right)
        return left // right + 1 if isinstance(dim.right, int) else left
    return abs(sizes[dim] if isinstance(dim, str) else dim)


def _with_lead(stage: LaunchStage, tile: Tile, sizes: Mapping[str, int]) -> Tile:
    """If no vector divides the rows, or all the elements, choose the contiguous index that moves the most bytes."""
    is_row = stage.inner in stage.columns and stage.reduces and not stage.crosswise
    group, axes = ("r", stage.columns) if is_row else ("x", () if stage.columns else stage.rows)
    extent = stage.extent(axes)
    length = evaluate(extent, sizes)
    # A row begins some way into its window, which must have room for it all the same.
    is_cramped = is_row and not tile.looped and length + VECTOR - 1 > tile.columns
    if is_cramped or extent == PARTS or (isinstance(extent, int) and length < SHORTEST_LED[group]):
        return tile
    moved: dict[Index, int] = {}
    accesses: list[tuple[int, Load | loop_ir.Store]] = [(a.parameter, a) for a in stage.accesses if isinstance(a, Load)]
    accesses += stage.stores
    for slot, access in accesses:
        index = access.index
        is_dense = all(index.stride(axis) == stage.extent(axes[at + 1 :]) for at, axis in enumerate(axes))
        is_plain = all(isinstance(atom, Axis) for atom, _ in index.terms) and (is_row or index.offset == 0)
        if is_dense and is_plain and slot not in tile.unaligned and not tile.divides(vector_of(access.dtype), extent):
            moved[index] = moved.get(index, 0) + access.dtype.itemsize * 4 ** len(index.axes)
    return evolve(tile, lead=max(moved, key=moved.__getitem__, default=None))


@functools.lru_cache(maxsize=1024)
def _dims(stage: LaunchStage) -> tuple[set[Dim], set[Dim]]:
    """What bounds the stage's integers, and the symbolic sizes and strides that decide whether it can use vectors."""
    steps = [stage.steps[at] for at in stage.live]
    indices = [step.index for step in steps if isinstance(step, loop_ir.IndexedStep)]
    indices += [store.index for _, store in stage.stores]
    limits = [step.limit for step in steps if isinstance(step, IndexBelow)]
    bounds = {stage.extent(stage.rows), stage.extent(stage.columns), *limits}
    bounds.update(step.size for step in steps if isinstance(step, loop_ir.CheckedIndex))
    bounds.update(dim for index in indices for inner in index.nested() for dim in (inner.offset, inner.largest))
    if stage.crosswise:
        bounds.add(PARTS * stage.extent(stage.columns))
    aligning: set[Dim] = set()
    if stage.inner is not None:
        group = stage.rows if stage.inner in stage.rows else stage.columns
        aligning.update(stage.extent(group[start:]) for start in range(len(group)))
        for step in (*stage.accesses, *(step for step in steps if isinstance(step, IndexBelow))):
            if step.index.stride(stage.inner) == 1:
                aligning.update((step.index.offset, *(stride for _, stride in step.index.terms)))
                aligning.update([step.limit] if isinstance(step, IndexBelow) else [])
    return bounds, aligning


def next_power_of_two(dim: Dim) -> int:
    """The least power of two that is at least `dim`; a large one if `dim` is symbolic."""
    return 1 << max(dim - 1, 0).bit_length() if isinstance(dim, int) else 1 << 30


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
