"""Warming up and recording on a side stream. The caller holds the lock that keeps other threads off that stream."""

from __future__ import annotations

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias

import torch

from sferic.ir.private.cuda import raw_stream, release_blas_workspaces
from sferic.ir.private.switches import cuda_settings

Run: TypeAlias = Callable[..., tuple[Any, ...]]
# Captures a run on the arguments that the given function makes. Gives the graph, and the tensors that it fills.
Record: TypeAlias = Callable[[Callable[[], Sequence[Any]]], tuple[torch.cuda.CUDAGraph, tuple[Any, ...]]]


def context(device: torch.device) -> Hashable | None:
    """What a capture bakes in besides its arguments. None inside the caller's own capture, which takes our launches."""
    if torch.cuda.is_current_stream_capturing():
        return None
    return raw_stream(device.index), cuda_settings()


def warm_up(run: Run, args: Sequence[Any], device: torch.device) -> tuple[Any, ...]:
    """Run for real on the stream of the capture to come, so that libraries load, tune and make their handles now."""
    caller = torch.cuda.current_stream(device)
    with _aside(device):
        outputs = run(*args)
    for output in outputs:
        if isinstance(output, torch.Tensor) and output.is_cuda:
            output.record_stream(caller)
    return outputs


def record(
    run: Run, device: torch.device, beside: torch.cuda.CUDAGraph | None, arguments: Callable[[], Sequence[Any]]
) -> tuple[torch.cuda.CUDAGraph, tuple[Any, ...]]:
    """Capture a run, which executes nothing and draws nothing, in the pool of the graph `beside` or a new one."""
    graph = torch.cuda.CUDAGraph()
    with _aside(device), contextlib.ExitStack() as afterwards:
        # A workspace from before could be freed under the graph; one made during the capture lives in its pool.
        release_blas_workspaces()
        afterwards.callback(release_blas_workspaces)
        if gc.isenabled():  # collecting an old graph in the middle of a capture ruins it
            gc.disable()
            afterwards.callback(gc.enable)
        with torch.inference_mode(False):  # this makes the generator's state, which later captures write to
            graph.capture_begin(pool=beside.pool() if beside else None, capture_error_mode="thread_local")
        afterwards.callback(graph.capture_end)
        return graph, run(*arguments())


def run_refusing_waits(run: Run, device: torch.device, draws: bool, *args: Any) -> tuple[Any, ...]:
    """In a capture, have torch refuse an op that waits for the GPU. This holds for every thread.

    CUDA would refuse too, but only by ruining the capture, and torch's generator and allocator don't recover from that.
    """
    if draws and torch.__version__ >= "2.12":  # a capture's first draw waits for another stream, which is harmless
        generator = torch.cuda.default_generators[device.index]
        if not hasattr(generator, "philox_state"):
            return run(*args)
        generator.philox_state(0)
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch announces this mode as a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        return run(*args)
    finally:
        torch.cuda.set_sync_debug_mode(mode)


@contextlib.contextmanager
def _aside(device: torch.device) -> Iterator[None]:
    """Make the side stream current, ordered after the caller's work and before its later work."""
    with torch.cuda.device(device):
        caller, side = torch.cuda.current_stream(), _side_stream(device)
        side.wait_stream(caller)
        try:
            with torch.cuda.stream(side):
                yield
        finally:
            caller.wait_stream(side)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
