"""Deciding, call by call, whether a region warms up, is captured, is replayed or just runs."""

from __future__ import annotations

import functools
import itertools
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from sferic.ir.errors import SfericError, SfericWarning
from sferic.ir.graph import Effect, Node, Region
from sferic.ir.values import argument_key
from sferic.runtime.cuda_graphs import device as gpu
from sferic.runtime.cuda_graphs.capture import ALIGNMENT, Capture
from sferic.runtime.cuda_graphs.pool import Pool, lenders
from sferic.runtime.cuda_graphs.table import MOST_CAPTURES, MOST_REMEMBERED, Table

_numbers = itertools.count()
_lock = threading.RLock()  # regions share pools, and the stream on which they warm up and are captured


class CapturedRegion:
    """Runs a `cuda_graph` node, given `run`, which runs its graph.

    A replay runs no Python, so a capture serves only calls with the same key: the same *shape* (sizes, strides, scalars
    and stream), and the same addresses of the tensors that are not copied. The first call with a shape is the warm-up.
    It is a real call, so no write or random draw happens twice, and sizes that never come back are never captured.
    """

    def __init__(self, node: Node, run: gpu.Run, complain: Callable[[str, str], None] | None = None) -> None:
        assert isinstance(node.op, Region)
        inputs = node.op.graph.inputs
        tensors = [value for inner in node.op.graph.nodes for value in (*inner.inputs, *inner.outputs)]
        self.device = next(value.device for value in tensors if value.is_tensor)
        self.table = Table()
        self.refusal: str | None = None  # why a capture was last wanted and not made
        self._run = run
        self._number = next(_numbers)
        self._complain = complain or _warn
        self._source = node.source
        self._draws = node.effect == Effect.RANDOM
        self._lent = frozenset(node.op.option("lent", ()))
        self._scalars = [at for at, value in enumerate(inputs) if not value.is_tensor]
        self._static = [at for at, v in enumerate(inputs) if v.is_tensor and (v.tensor.static or at in node.writes)]
        self._ordinary = sorted(set(range(len(inputs))) - {*self._scalars, *self._static})
        self._warmed: set[Hashable] = set()
        self._is_capturable = True

    def report(self) -> str:
        counts = f"{len(self.table)} captures, {self.table.evictions} evicted, {self.table.replays} replays"
        return f"{counts}; {self.refusal}" if self.refusal else counts

    def __call__(self, *args: Any) -> tuple[Any, ...]:
        context = gpu.context(self.device)
        # Outside a capture, attention leaves its seed on the host, where a replay of its backward couldn't read it.
        if context is None or any(getattr(args[at], "device", None) != self.device for at in self._ordinary):
            return self._run(*args)
        borrowed = {at: address for at in self._ordinary if (address := args[at].data_ptr()) in lenders}
        shape = (
            context,
            torch.is_inference_mode_enabled(),
            argument_key(tuple([args[at] for at in self._scalars])),
            tuple([args[at].stride() for at in self._ordinary]),
        )
        key = shape, tuple([args[at].data_ptr() for at in self._static]), tuple(borrowed.items())
        with torch.no_grad():
            with _lock:
                capture = self.table.find(key)
                if capture is None and self._is_capturable:
                    if self._is_cold(shape, args):
                        return gpu.warm_up(self._run, args, self.device)
                    capture = self._capture(key, shape, args, [at for at in self._ordinary if at not in borrowed])
                if capture is not None:
                    return capture(args)
            return self._run(*args)

    def _is_cold(self, shape: Hashable, args: Sequence[Any]) -> bool:
        """Whether the call may build a kernel, or make a handle: cuBLAS and cuDNN have one for each thread."""
        if len(self._warmed) > MOST_REMEMBERED:
            self._warmed.clear()
        known = len(self._warmed)
        alignments = tuple(args[at].data_ptr() % ALIGNMENT for at in self._static + self._ordinary)
        self._warmed.add((shape, alignments, threading.get_ident()))
        return len(self._warmed) > known

    def _capture(self, key: Hashable, shape: Hashable, args: Sequence[Any], copied: Sequence[int]) -> Capture | None:
        need = self._number, shape
        pool = Pool.for_capture(self.device, need)  # before an eviction can take its last capture
        last_miss = self.table.note_miss(key)
        if not self.table.make_room(last_miss):
            if last_miss or len(self.table) < MOST_CAPTURES:  # a full table lets any newcomer wait for one call
                self._refuse(f"its sizes, scalars or static addresses vary too much for {MOST_CAPTURES} captures")
            return None
        run = self._run
        if need not in pool.shapes:  # else only addresses are new
            torch.cuda.empty_cache()  # a pool that grows can't draw on cached blocks, nor free them while it captures
            pool.shapes.add(need)
            run = functools.partial(gpu.run_refusing_waits, run, self.device, self._draws)
        record = functools.partial(gpu.record, run, self.device, pool.graph)
        try:
            capture = Capture(record, args, copied, self._lent, pool)
        except (RuntimeError, SfericError) as error:
            self._is_capturable = False
            self._refuse(f"the capture failed: {(str(error) or repr(error)).splitlines()[0]}")
            return None
        self.table.add(key, capture)
        return capture

    def _refuse(self, reason: str) -> None:
        if reason != self.refusal:
            self.refusal = reason
            where = f" that ends at {self._source}" if self._source else ""
            problem = f"a call of the region{where} gets no CUDA graph, because {reason}"
            self._complain(problem, "Its kernels are launched one by one")


def _warn(problem: str, remedy: str) -> None:
    warnings.warn(f"sferic: {problem}. {remedy}.", SfericWarning, stacklevel=2)
