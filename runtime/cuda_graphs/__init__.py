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
from sferic.ir.graph import Effect, Node
from sferic.ir.regions import CudaGraphRegion
from sferic.ir.values import argument_key
from sferic.runtime.cuda_graphs.capture import (
    ALIGNMENT,
    Capture,
    Pool,
    Run,
    launch_context,
    lenders,
    record,
    run_refusing_waits,
    warm_up,
)

_numbers = itertools.count()
_lock = threading.RLock()  # regions share pools, and the stream on which they warm up and are captured


class CapturedRegion:
    """Runs a `cuda_graph` node, given `run`, which runs its graph.

    A replay runs no Python, so a capture serves only calls with the same key: the same *shape* (sizes, strides, scalars
    and stream), and the same addresses of the tensors that are not copied. The first call with a shape is the warm-up.
    It is a real call, so no write or random draw happens twice, and sizes that never come back are never captured.
    """

    def __init__(self, node: Node, run: Run, complain: Callable[[str, str], None] | None = None) -> None:
        assert isinstance(node.op, CudaGraphRegion)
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
        self._lent = frozenset(node.op.uncopied_outputs)
        self._scalars = [at for at, value in enumerate(inputs) if not value.is_tensor]
        self._static = [at for at, v in enumerate(inputs) if v.is_tensor and (v.tensor.static or at in node.writes)]
        self._ordinary = sorted(set(range(len(inputs))) - {*self._scalars, *self._static})
        self._warmed: set[Hashable] = set()
        self._is_capturable = True

    def report(self) -> str:
        counts = f"{len(self.table)} captures, {self.table.evictions} evicted, {self.table.replays} replays"
        return f"{counts}; {self.refusal}" if self.refusal else counts

    def __call__(self, *args: Any) -> tuple[Any, ...]:
        context = launch_context(self.device)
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
                        return warm_up(self._run, args, self.device)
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
            run = functools.partial(run_refusing_waits, run, self.device, self._draws)
        recording = functools.partial(record, run, self.device, pool.graph)
        try:
            capture = Capture(recording, args, copied, self._lent, pool)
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


MOST_CAPTURES = 8
MOST_REMEMBERED = 256  # keys that had no capture

# Capturing takes as long as several calls, so replays must pay for it. The unit is what one replay saves.
CAPTURE_COST = 4
EVICTION_COST = 8  # more, if a capture that may be wanted again has to go
MISS_CREDIT = 1 / 16  # so that a region whose captures never paid tries again now and then
MOST_CREDIT = 64


class Table:
    """A region's captures by key. A key has several if a call came while the pool of the first was busy."""

    def __init__(self) -> None:
        self.replays = 0
        self.evictions = 0
        self._by_key: dict[Hashable, list[Capture]] = {}
        self._keys: dict[Capture, Hashable] = {}
        self._used: dict[Capture, int] = {}  # times are counts of calls
        self._missed: dict[Hashable, int] = {}
        self._now = 0
        self._credit: float = MOST_CREDIT

    def __len__(self) -> int:
        return len(self._keys)

    def find(self, key: Hashable) -> Capture | None:
        self._now += 1
        for capture in self._by_key.get(key, ()):
            if not capture.pool.is_busy:
                self._use(capture)
                return capture
        return None

    def note_miss(self, key: Hashable) -> int | None:
        """When the key last missed, if it has."""
        if len(self._missed) > MOST_REMEMBERED:
            self._missed.clear()
        last, self._missed[key] = self._missed.get(key), self._now
        self._credit = min(self._credit + MISS_CREDIT, MOST_CREDIT)
        return last

    def make_room(self, last_miss: int | None) -> bool:
        """Drop the captures of freed tensors, and pay for one more capture if it is worth its cost."""
        for orphan in [capture for capture in self._keys if capture.is_orphaned]:
            self._evict(orphan)
        if len(self) < MOST_CAPTURES:
            return self._spend(CAPTURE_COST)
        # Only a capture that has been idle since the newcomer's last call gives way. Otherwise, keys that take turns
        # would each evict the one that is due next.
        oldest = min((c for c in self._keys if not c.pool.is_busy), key=self._used.__getitem__, default=None)
        if oldest is None or self._used[oldest] > (last_miss or 0) or not self._spend(CAPTURE_COST + EVICTION_COST):
            return False
        self._evict(oldest)
        return True

    def add(self, key: Hashable, capture: Capture) -> None:
        self._by_key.setdefault(key, []).append(capture)
        self._keys[capture] = key
        self._missed.pop(key, None)
        self._use(capture)

    def _use(self, capture: Capture) -> None:
        self.replays += 1
        self._used[capture] = self._now
        self._credit = min(self._credit + 1, MOST_CREDIT)

    def _spend(self, cost: int) -> bool:
        if self._credit < cost:
            return False
        self._credit -= cost
        return True

    def _evict(self, capture: Capture) -> None:
        self.evictions += 1
        del self._used[capture]
        key = self._keys.pop(capture)
        self._by_key[key].remove(capture)
        if not self._by_key[key]:
            del self._by_key[key]
