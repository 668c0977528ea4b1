"""Timing a kernel's alternatives on the GPU, and remembering the fastest."""

import statistics
from collections.abc import Callable, Sequence

import torch
from attrs import evolve

from sferic.executors.gpu.stages import LaunchStage
from sferic.executors.gpu.tiling import MOST_WARPS, VECTOR, WARP, Tile
from sferic.runtime import cache

REPEATS = 9  # timings of each alternative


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
            found.append(evolve(tile, rows=int(rows), columns=int(columns), warps=int(warps), registers=None))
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
