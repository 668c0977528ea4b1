"""Recording one CUDA graph, with the fixed memory that it reads and writes."""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import torch

from sferic.ir._torch import version_of
from sferic.ir.types import element_span
from sferic.runtime import Run
from sferic.runtime._torch import copy_all, cuda_settings, holders, raw_stream, release_blas_workspaces, storage_at
from sferic.runtime.cuda_graphs.lending import LEAST_LENT, Loan, OwnMemory

_BATCHED = (torch.float32, torch.bfloat16, torch.float16, torch.int64)  # one launch copies many tensors of these
ALIGNMENT = 16  # bytes: kernels and libraries choose their loads by it
MAX_SIGNATURES_PER_POOL = 32  # each may enlarge a pool, which shrinks only when its last capture is gone

_pools: weakref.WeakValueDictionary[int, GraphPool] = weakref.WeakValueDictionary()
_numbers = itertools.count()

# The pool of each uncopied output, or the capture that lends it, by address. Passed to another region, such a tensor
# is always at that address, so it needs no copy there either.
makers_by_output: weakref.WeakValueDictionary[int, GraphPool | CapturedGraph] = weakref.WeakValueDictionary()

# Captures a run on the arguments that the given function makes. Gives the graph, and the tensors that it fills.
Record: TypeAlias = Callable[[Callable[[], Sequence[Any]]], tuple[torch.cuda.CUDAGraph, tuple[Any, ...]]]


class CapturedGraph:
    """A recorded run. Arguments at the positions `copied` pass through fixed buffers; the rest must stay as they are.

    The buffers and the outputs lie in the pool, where the next replay of any capture overwrites them. So the caller
    gets copies, except of the outputs at `uncopied`, which keep the pool busy for as long as anything holds one, and of
    the large ones that lie in the capture's `own` memory, which are lent.
    """

    def __init__(
        self,
        record: Record,
        args: Sequence[Any],
        copied: Sequence[int],
        uncopied: Collection[int],
        pool: GraphPool,
        own: OwnMemory | None = None,
    ) -> None:
        self.pool, self.own = pool, own
        self.program: Run | None = None  # what was recorded, which owns the constants that a replay reads
        buffers: dict[int, torch.Tensor] = {}

        def arguments() -> list[Any]:
            buffers.update((at, _aligned_like(args[at])) for at in copied)
            return [buffers.get(at, arg) for at, arg in enumerate(args)]

        self._in_place = [at for at, arg in enumerate(args) if isinstance(arg, torch.Tensor) and at not in copied]
        in_place = {_memory(args[at]): at for at in self._in_place}
        versions = {at: version_of(args[at]) for at in in_place.values()}
        self._graph, outputs = record(arguments)
        pool.graph = pool.graph or self._graph
        # A position for each write that autograd counted. The recording has counted those of the first replay.
        self._writes = [at for at, old in versions.items() for _ in range(version_of(args[at]) - old)]
        self._is_counted = True
        self._outputs: list[Any] = [None if isinstance(output, torch.Tensor) else output for output in outputs]
        self._views: list[tuple[int, int, torch.dtype, torch.Size, tuple[int, ...], int]] = []
        self._uncopied: list[int] = []
        self._cloned: list[int] = []
        self._conjugated = [k for k, x in enumerate(outputs) if isinstance(x, torch.Tensor) and x.is_conj()]
        lent: list[int] = []
        is_own = own.holds() if own else lambda _: False
        for k, output in enumerate(outputs):
            if not isinstance(output, torch.Tensor):
                continue
            if output.numel() and (at := in_place.get(_memory(output))) is not None:
                # Rebuilt on each call, so that the capture keeps no parameter alive.
                self._views.append((k, at, output.dtype, output.shape, output.stride(), output.data_ptr()))
            elif is_own(output) and (k in uncopied or output.untyped_storage().nbytes() >= LEAST_LENT):
                lent.append(k)
                self._outputs[k] = output
            else:
                (self._uncopied if k in uncopied and output.numel() else self._cloned).append(k)
        made = self._uncopied + self._cloned
        released = pool.release([*buffers.values(), *(outputs[k] for k in made)])
        self._buffers = dict(zip(buffers, released, strict=False))
        for k, output in zip(made, released[len(buffers) :], strict=True):
            self._outputs[k] = output
        handed_out = [self._outputs[k] for k in self._uncopied]
        self._handed_out = UncopiedOutputs(handed_out, released) if handed_out else None
        self._uncopied += lent
        self._loan = Loan([outputs[k] for k in lent]) if lent else None
        makers_by_output.update((self._outputs[k].data_ptr(), self if k in lent else pool) for k in self._uncopied)
        self._watch(args)

    @property
    def is_free(self) -> bool:
        """Whether a replay would overwrite nothing that is held."""
        return not (self.pool.is_busy or (self._loan and self._loan.is_out))

    @property
    def is_stale(self) -> bool:
        """Whether a tensor that it uses in place has been freed, or one that it lent will never come back."""
        return bool(self._freed or (self._loan and self._loan.is_lost))

    def __call__(self, args: Sequence[Any]) -> tuple[Any, ...]:
        if self._freed:  # other tensors have come to lie at the same addresses
            self._watch(args)
        if self._loan:
            self._loan.wait_for_readers()
        _copy((buffer, args[at]) for at, buffer in self._buffers.items())
        self._graph.replay()
        self.pool.handed_out = self._handed_out
        if self._writes and not self._is_counted:
            torch.autograd.graph.increment_version([args[at] for at in self._writes])
        self._is_counted = False
        results = self._outputs.copy()
        for k in self._uncopied:
            results[k] = results[k].detach()
        for k in self._cloned:
            results[k] = results[k].new_empty_strided(results[k].shape, results[k].stride())
        _copy((results[k], self._outputs[k]) for k in self._cloned)
        for k, at, dtype, shape, strides, address in self._views:
            offset = (address - _memory(args[at])) // dtype.itemsize
            results[k] = args[at].new_empty(0, dtype=dtype).set_(args[at].untyped_storage(), offset, shape, strides)
        for k in self._conjugated:  # that is a flag of the tensor, which its memory doesn't show
            results[k] = results[k].conj()
        return tuple(results)

    def _watch(self, args: Sequence[Any]) -> None:
        self._freed: list[object] = []
        self._watched = [weakref.ref(args[at].untyped_storage(), self._freed.append) for at in self._in_place]


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _aligned_like(tensor: torch.Tensor) -> torch.Tensor:
    """Fresh memory with the tensor's strides, expanded axes included, and as far from an aligned address as it is."""
    offset = tensor.data_ptr() % ALIGNMENT // tensor.element_size()
    span = element_span(tensor.shape, tensor.stride())
    return tensor.new_empty(offset + max(span, 0)).as_strided(tensor.shape, tensor.stride(), offset)


def _copy(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Copy each source to its target, which has the same strides."""
    batches: dict[torch.dtype, tuple[list[torch.Tensor], list[torch.Tensor]]] = defaultdict(lambda: ([], []))
    for target, source in pairs:
        if target.is_contiguous() and target.dtype in _BATCHED:
            batches[target.dtype][0].append(target)
            batches[target.dtype][1].append(source)
        else:  # an expanded axis holds one element, and torch refuses to write it many times
            shape = [
                size if stride else min(size, 1) for size, stride in zip(target.shape, target.stride(), strict=True)
            ]
            target.as_strided(shape, target.stride()).copy_(source.as_strided(shape, source.stride()))
    for targets, sources in batches.values():
        copy_all(targets, sources)


class UncopiedOutputs:
    """Outputs that the caller gets without a copy. Reference counts tell whether it still holds one."""

    def __init__(self, uncopied: Sequence[torch.Tensor], own: Sequence[torch.Tensor]) -> None:
        self._own = own  # the capture's tensors are counted as holders, so they must live as long as this
        self._storages = [tensor.untyped_storage() for tensor in uncopied]
        self._idle = list(map(holders, self._storages))

    @property
    def is_held(self) -> bool:
        return list(map(holders, self._storages)) != self._idle


class GraphPool:
    """Memory shared by captures that replay on one stream. Each may overwrite all of it, and keeps nothing there.

    So they may replay in any order, except that none may while an uncopied output of the last replay is held.
    """

    def __init__(self, stream: tuple[torch.device, int]) -> None:
        self.stream = stream
        self.graph: torch.cuda.CUDAGraph | None = None  # torch keeps a pool for as long as one of its graphs
        self.signatures: set[Hashable] = set()
        self.handed_out: UncopiedOutputs | None = None

    @classmethod
    def for_capture(cls, device: torch.device, signature: Hashable) -> GraphPool:
        """The oldest pool that is free on the current stream, or a new one."""
        stream = device, raw_stream(device.index)
        for pool in _pools.values():
            has_room = signature in pool.signatures or len(pool.signatures) < MAX_SIGNATURES_PER_POOL
            if pool.stream == stream and has_room and not pool.is_busy:
                return pool
        pool = _pools[next(_numbers)] = cls(stream)
        return pool

    @property
    def is_busy(self) -> bool:
        return self.handed_out is not None and self.handed_out.is_held

    def release(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Tensors at the same addresses that don't own them, so that later captures can use this memory too."""
        storages: dict[int, torch.UntypedStorage] = {}
        released = []
        for tensor in tensors:
            owner = tensor.untyped_storage()
            if (storage := storages.get(owner.data_ptr())) is None:
                storage = storages[owner.data_ptr()] = storage_at(owner.data_ptr(), owner.nbytes(), owner.device)
                vars(storage)["graph"] = self.graph  # an uncopied output may outlive every capture
            released.append(tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride()))
        return released


# Warming up and recording, on a side stream. The caller holds the lock that keeps other threads off that stream.


def launch_context(device: torch.device) -> Hashable | None:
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
