"""Timing a kernel's variants, and remembering the winner on disk."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence

import torch

from sferic.runtime import cache

REPEATS = 9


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
