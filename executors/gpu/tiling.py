"""Choosing, for real sizes, how a kernel is cut into blocks: by a heuristic, or by timing its alternatives."""

import functools
import statistics
from collections.abc import Callable, Mapping, Sequence

import torch
from attrs import evolve, frozen

from sferic.executors.fusion import loop_ir
from sferic.executors.fusion.loop_ir import Elementwise, IndexBelow, LoopKernel, Reduce
from sferic.executors.fusion.primitives import ELEMENTWISE
from sferic.executors.gpu.stages import PARTS, LaunchStage, StagedKernel, operands, split, unsplit, with_online_softmax
from sferic.ir.sizes import Dim, Size, evaluate
from sferic.runtime import cache

WARP = 32
VECTOR = 8  # elements that one thread moves at once: 16 bytes of the narrowest float
MOST_WARPS = 16  # more would leave a thread under 128 registers
REGISTERS = 80  # of those 128, what values may fill; addresses and library functions need the rest
BLOCKS = 8  # per multiprocessor: enough loads in flight to saturate memory
LONGEST_CROSSWISE = 8192  # see `Limits.crosswise_row`
REPEATS = 9  # timings of each alternative
MANY_CALLS = 8  # from this many calls of math functions on, a kernel is bound by compute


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
    long_indices: bool = False
    multiples: frozenset[Dim] = frozenset()  # the symbolic sizes and strides that VECTOR divides
    aligned: bool = True  # every tensor starts at a multiple of 16 bytes
    overwrites: bool = False  # an output has the memory of an argument

    def divides(self, width: int, dim: Dim) -> bool:
        return dim % width == 0 if isinstance(dim, int) else width == 1 or dim in self.multiples


@frozen
class Tiling:
    """A kernel's stages with a tile for each. `sizes` gives the value of every symbol, that of `PARTS` too."""

    work: StagedKernel
    tiles: tuple[Tile, ...]
    sizes: Mapping[str, int]

    def grid(self, stage: LaunchStage, tile: Tile) -> tuple[int, int]:
        parts = self.sizes[PARTS.text]
        if stage.crosswise:
            return parts // tile.rows, 1
        return _ceil_div(evaluate(stage.extent(stage.rows), self.sizes), tile.rows), parts if stage.is_split else 1


def choose(kernel: LoopKernel, sizes: Mapping[str, int], hardware: Hardware) -> Tiling:
    work = unsplit(kernel)
    stage = work.stages[0]
    rows, columns = (evaluate(stage.extent(axes), sizes) for axes in (stage.rows, stage.columns))
    enough = BLOCKS * hardware.processors
    tile = _tile(stage, sizes)
    parts = 1
    if stage.crosswise:
        # Each block leaves a row of partial sums, so there are only as many as can run at once.
        parts = max(1, min(_ceil_div(rows, tile.rows), hardware.processors * MOST_WARPS // tile.warps)) * tile.rows
    elif stage.is_split:
        parts = max(1, min(_ceil_div(columns, tile.columns), 65535))
    elif tile.looped and rows and (shared := split(kernel)) is not None:
        tile = _tile(shared.stages[0], sizes)
        parts = max(1, min(enough // _ceil_div(rows, tile.rows), columns // (4 * tile.columns)))
        work = shared if parts > 1 else work
    sizes = {**sizes, PARTS.text: parts}
    tiles = [_tile(stage, sizes) for stage in work.stages]
    stages = tuple(
        with_online_softmax(stage) if tile.looped else stage for stage, tile in zip(work.stages, tiles, strict=True)
    )
    described = tuple(_describe(stage, tile, sizes) for stage, tile in zip(stages, tiles, strict=True))
    return Tiling(StagedKernel(stages, work.scratch), described, sizes)


def alternatives(stage: LaunchStage, tile: Tile) -> list[Tile]:
    """The tile, then its neighbours that are worth timing."""
    scales: list[tuple[float, float, float]] = [(1, 1, 2), (1, 1, 0.5)]
    if not stage.crosswise:
        scales += [(2, 1, 1), (0.5, 1, 1), (2, 1, 2), (0.5, 1, 0.5), (4, 1, 2)]
    if tile.looped:
        scales += [(1, 2, 1), (1, 0.5, 1), (1, 2, 2), (1, 0.5, 0.5)]
    found = [tile]
    for rows, columns, warps in ((tile.rows * a, tile.columns * b, tile.warps * c) for a, b, c in scales):
        if min(rows, columns) >= 1 and 1 <= warps <= MOST_WARPS and VECTOR <= rows * columns / (warps * WARP) <= 64:
            found.append(evolve(tile, rows=int(rows), columns=int(columns), warps=int(warps)))
    return found


def fastest(problem: str, runs: Sequence[Callable[[], None]], device: torch.device) -> int:
    """The position of the quickest run. `problem` says all that the answer depends on."""
    key = cache.key(problem)
    known = cache.read("tuning", key, ".txt")
    if known is not None and known.isdigit() and int(known) < len(runs):
        runs[int(known)]()  # the next stage is timed on what this one writes
        return int(known)
    times = [milliseconds(run, device) for run in runs]
    best = times.index(min(times))
    cache.store("tuning", key, ".txt", str(best).encode())
    return best


def milliseconds(run: Callable[[], None], device: torch.device) -> float:
    with torch.cuda.device(device):
        run()
        # Clearing this empties the L2 cache, and keeps the GPU busy while the host prepares the launch.
        ballast = torch.empty(1 << 29, dtype=torch.uint8, device=device)
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(REPEATS)]
        for start, end in events:
            ballast.zero_()
            start.record()
            run()
            end.record()
        torch.cuda.synchronize()
    return float(statistics.median(start.elapsed_time(end) for start, end in events))


def _tile(stage: LaunchStage, sizes: Mapping[str, int]) -> Tile:
    """The heuristic's tile for a stage."""
    # Of symbolic sizes, only a reduced row's length counts, and only its power of two: so few need a new kernel.
    most_rows, most_columns = (_next_power_of_two(stage.extent(axes)) for axes in (stage.rows, stage.columns))
    per_thread = max(VECTOR, min(32, _next_power_of_two(REGISTERS // _pressure(stage) + 1) // 2))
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
    columns = max(_next_power_of_two(length), fewest_columns)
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
            held[at] = _ceil_div(stage.steps[at].dtype.itemsize, 4)
        most = max(most, sum(held.values()))
    return most + len(stage.crosswise)


def _describe(stage: LaunchStage, tile: Tile, sizes: Mapping[str, int]) -> Tile:
    """The tile, with the facts about these sizes that its source is specialized on."""
    bounds, aligning = _dims(stage)
    # The last block counts past the end, by one tile for each part.
    slack = (tile.rows + tile.columns) * 4 * sizes[PARTS.text]
    long_indices = any(abs(evaluate(dim, sizes)) + slack >= 2**31 for dim in bounds)
    multiples = frozenset(dim for dim in aligning if evaluate(dim, sizes) % VECTOR == 0)
    return evolve(tile, long_indices=long_indices, multiples=multiples)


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
    return bounds, {dim for dim in aligning if isinstance(dim, Size) and dim != PARTS}


def _next_power_of_two(dim: Dim) -> int:
    """The least power of two that is at least `dim`; a large one if `dim` is symbolic."""
    return 1 << max(dim - 1, 0).bit_length() if isinstance(dim, int) else 1 << 30


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
