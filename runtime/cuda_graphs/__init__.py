"""CUDA graphs: deciding, call by call, whether a region warms up, is captured, is replayed or just runs."""

import functools
import itertools
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from sferic.ir.errors import SfericError, reraise_interruption, warn_or_raise
from sferic.ir.graph import Effect, Node
from sferic.ir.regions import CudaGraphRegion
from sferic.ir.values import argument_key
from sferic.registry.executor import Kernel
from sferic.runtime import Run
from sferic.runtime.cuda_graphs.capture import (
    ALIGNMENT,
    CapturedGraph,
    GraphPool,
    launch_context,
    makers_by_output,
    record,
    run_refusing_waits,
    warm_up,
)
from sferic.runtime.cuda_graphs.indirect import IndirectGraph, SizeTable, VaryingSizes
from sferic.runtime.cuda_graphs.lending import MOST_LENDERS, OwnMemory, makers_of
from sferic.runtime.program import Convention, generate

MAX_CAPTURES = 8
MAX_REMEMBERED = 256  # keys that had no capture

# Capturing takes as long as several calls, so replays must pay for it. The unit is what one replay saves.
CAPTURE_COST = 4
EVICTION_COST = 8  # more, if a capture that may be wanted again has to go
MISS_CREDIT = 1 / 16  # so that a region whose captures never paid tries again now and then
MAX_CREDIT = 64

_numbers = itertools.count()
_lock = threading.RLock()  # regions share pools, and the stream on which they warm up and are captured
_tables: "weakref.WeakSet[CaptureTable]" = weakref.WeakSet()


def release() -> None:
    """Drop every capture, and with them their pools. Later calls capture again."""
    with _lock:
        for table in list(_tables):
            table.clear()
    torch.cuda.empty_cache()


class CapturedRegion:
    """Runs a `cuda_graph` node, given a kernel for each node of its graph.

    A replay runs no Python, so a capture serves only calls with the same key: the same *signature* (sizes, strides,
    scalars and stream), and the same addresses of the tensors that are not copied. The first call with a signature
    warms up. It is a real call, so no write or draw happens twice, and sizes that never come back are never captured.

    Where sizes keep changing and the kernels allow it, the signature has only bounds on them: see `indirect.py`.
    """

    def __init__(self, node: Node, kernels: Sequence[Kernel], strict: bool) -> None:
        assert isinstance(node.op, CudaGraphRegion)
        inputs = node.op.graph.inputs
        tensors = [value for inner in node.op.graph.nodes for value in (*inner.inputs, *inner.outputs)]
        self.device = next(value.device for value in tensors if value.is_tensor)
        self.table = CaptureTable()
        self.refusal: str | None = None  # why a capture was last wanted and not made
        self._run = generate(node.op.graph, kernels, Convention.NESTED)[0]
        self._graph, self._kernels = node.op.graph, kernels
        self._varying = VaryingSizes.of(node.op.graph, kernels)
        self._number = next(_numbers)
        self._strict = strict
        self._source = node.source
        self._draws = node.effect == Effect.RANDOM
        self._uncopied = frozenset(node.op.uncopied_outputs)
        self._scalars = [at for at, value in enumerate(inputs) if not value.is_tensor]
        # Static tensors are used where they lie. Movable ones may come at any address, and are copied to a buffer.
        self._static = [at for at, v in enumerate(inputs) if v.is_tensor and (v.tensor.static or at in node.writes)]
        self._movable = sorted(set(range(len(inputs))) - {*self._scalars, *self._static})
        self._fixed = [at for at in self._movable if not (self._varying and self._varying.varies(inputs[at]))]
        self._warmed: set[Hashable] = set()
        self._size_tables: dict[Hashable, SizeTable] = {}
        self._is_capturable = True

    def report(self) -> str:
        counts = f"{len(self.table)} captures, {self.table.evictions} evicted, {self.table.replays} replays"
        return f"{counts}; {self.refusal}" if self.refusal else counts

    def __call__(self, *args: Any) -> tuple[Any, ...]:
        context = launch_context(self.device)
        # Outside a capture, attention leaves its seed on the host, where a replay of its backward couldn't read it.
        if context is None or any(getattr(args[at], "device", None) != self.device for at in self._movable):
            return self._run(*args)
        scalars = argument_key(tuple([args[at] for at in self._scalars]))
        bounds = self._varying.bounds(scalars, args) if self._varying else None
        movable = self._movable if bounds is None else self._fixed
        in_pool = {at: address for at in movable if (address := args[at].data_ptr()) in makers_by_output}
        signature = (
            context,
            torch.is_inference_mode_enabled(),
            scalars if bounds is None else None,
            bounds,
            tuple([args[at].stride() for at in movable]),
        )
        key = signature, tuple([args[at].data_ptr() for at in self._static]), tuple(in_pool.items())
        with torch.no_grad():
            with _lock:
                capture = self.table.find(key)
                if capture is None and self._is_capturable:
                    layout = signature, tuple(args[at].data_ptr() % ALIGNMENT for at in self._static + movable)
                    is_cold = self._is_cold(layout)
                    sizes = None if bounds is None else self._size_table(layout, bounds)
                    if is_cold:
                        return warm_up(sizes.warm_up if sizes else self._run, args, self.device)
                    capture = self._capture(key, signature, args, [at for at in movable if at not in in_pool], sizes)
                if capture is not None:
                    return capture(args)
            return self._run(*args)

    def _is_cold(self, layout: Hashable) -> bool:
        """Whether the call may build a kernel, or make a handle: cuBLAS and cuDNN have one for each thread."""
        if len(self._warmed) > MAX_REMEMBERED:
            self._warmed.clear()
            self._size_tables.clear()
        known = len(self._warmed)
        self._warmed.add((layout, threading.get_ident()))
        return len(self._warmed) > known

    def _size_table(self, layout: Hashable, bounds: Sequence[int]) -> SizeTable:
        assert self._varying is not None
        if layout not in self._size_tables:
            self._size_tables[layout] = SizeTable(self._varying, bounds, self.device)
        return self._size_tables[layout]

    def _capture(
        self, key: Hashable, signature: Hashable, args: Sequence[Any], copied: Sequence[int], sizes: SizeTable | None
    ) -> CapturedGraph | None:
        region_signature = self._number, signature
        pool = GraphPool.for_capture(self.device, region_signature)  # before an eviction can take its last capture
        last_miss = self.table.note_miss(key)
        if not self.table.make_room(last_miss):
            if last_miss or len(self.table) < MAX_CAPTURES:  # a full table lets any newcomer wait for one call
                self._refuse(f"its sizes, scalars or static addresses vary too much for {MAX_CAPTURES} captures")
            return None
        own = self._own_memory(args, sizes) if self.table.lenders < MOST_LENDERS else None
        try:
            run = program = self._program(sizes, own)
            if region_signature not in pool.signatures:  # else only addresses are new
                torch.cuda.empty_cache()  # a pool that grows can't draw on cached blocks, nor free them in a capture
                pool.signatures.add(region_signature)
                run = functools.partial(run_refusing_waits, run, self.device, self._draws)
            recording = functools.partial(record, run, self.device, pool.graph)
            kind = functools.partial(IndirectGraph, sizes) if sizes else CapturedGraph
            capture = kind(recording, args, copied, self._uncopied, pool, own)
            capture.program = program
        except (RuntimeError, SfericError) as error:
            reraise_interruption(error)
            self._is_capturable = False
            self._refuse(f"the capture failed: {(str(error) or repr(error)).splitlines()[0]}")
            return None
        self.table.add(key, capture)
        return capture

    def _own_memory(self, args: Sequence[Any], sizes: SizeTable | None) -> OwnMemory | None:
        """For the large outputs that would be copied, if there are any."""
        copied = (x for k, x in enumerate(self._graph.outputs) if k not in self._uncopied)
        makers = makers_of(self._graph, (x for x in copied if not (sizes and sizes.sizes.varies(x))), args)
        return OwnMemory(self._graph, makers, self.device) if makers else None

    def _program(self, sizes: SizeTable | None, own: OwnMemory | None) -> Run:
        if sizes:
            return sizes.program(own.adapt if own else list)
        return generate(self._graph, own.adapt(self._kernels), Convention.NESTED)[0] if own else self._run

    def _refuse(self, reason: str) -> None:
        if reason != self.refusal:
            self.refusal = reason
            where = f" that ends at {self._source}" if self._source else ""
            problem = f"a call of the region{where} gets no CUDA graph, because {reason}"
            warn_or_raise(problem, "Its kernels are launched one by one", self._strict)


class CaptureTable:
    """A region's captures by key. A key has several if a call came while the first was not free."""

    def __init__(self) -> None:
        self.replays = 0
        self.evictions = 0
        self._by_key: dict[Hashable, list[CapturedGraph]] = {}
        self._keys: dict[CapturedGraph, Hashable] = {}
        self._used: dict[CapturedGraph, int] = {}  # times are counts of calls
        self._missed: dict[Hashable, int] = {}
        self._now = 0
        self._credit: float = MAX_CREDIT
        _tables.add(self)

    def __len__(self) -> int:
        return len(self._keys)

    @property
    def lenders(self) -> int:
        return sum(capture.own is not None for capture in self._keys)

    def find(self, key: Hashable) -> CapturedGraph | None:
        self._now += 1
        for capture in self._by_key.get(key, ()):
            if capture.is_free:
                self._use(capture)
                return capture
        return None

    def note_miss(self, key: Hashable) -> int | None:
        """When the key last missed, if it has."""
        if len(self._missed) > MAX_REMEMBERED:
            self._missed.clear()
        last, self._missed[key] = self._missed.get(key), self._now
        self._credit = min(self._credit + MISS_CREDIT, MAX_CREDIT)
        return last

    def make_room(self, last_miss: int | None) -> bool:
        """Drop the captures of freed tensors, and pay for one more capture if it is worth its cost."""
        for stale in [capture for capture in self._keys if capture.is_stale]:
            self._evict(stale)
        if len(self) < MAX_CAPTURES:
            return self._spend(CAPTURE_COST)
        # Only a capture that has been idle since the newcomer's last call gives way. Otherwise, keys that take turns
        # would each evict the one that is due next.
        oldest = min((c for c in self._keys if not c.pool.is_busy), key=self._used.__getitem__, default=None)
        if oldest is None or self._used[oldest] > (last_miss or 0) or not self._spend(CAPTURE_COST + EVICTION_COST):
            return False
        self._evict(oldest)
        return True

    def add(self, key: Hashable, capture: CapturedGraph) -> None:
        self._by_key.setdefault(key, []).append(capture)
        self._keys[capture] = key
        self._missed.pop(key, None)
        self._use(capture)

    def clear(self) -> None:
        for capture in list(self._keys):
            self._evict(capture)
        self._credit = MAX_CREDIT

    def _use(self, capture: CapturedGraph) -> None:
        self.replays += 1
        self._used[capture] = self._now
        self._credit = min(self._credit + 1, MAX_CREDIT)

    def _spend(self, cost: int) -> bool:
        if self._credit < cost:
            return False
        self._credit -= cost
        return True

    def _evict(self, capture: CapturedGraph) -> None:
        self.evictions += 1
        del self._used[capture]
        key = self._keys.pop(capture)
        self._by_key[key].remove(capture)
        if not self._by_key[key]:
            del self._by_key[key]
