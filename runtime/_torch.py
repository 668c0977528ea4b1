"""The private torch names that running a program needs. See `ir/_torch.py` for how they are looked up."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from sferic.ir._torch import ATTENTION, existing, find_overload, is_lazy, private, saved_tensor_hooks

_C: Any = torch._C  # some names are looked up only when called, since a build without CUDA lacks them


# --- Autograd

without_transforms: Callable[[], Any] = private("torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack")
_preserving_versions = private("torch.autograd.grad_mode:_unsafe_preserve_version_counter")
_has_storage = private("torch._C:_has_storage")


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's numbers are simply what its memory holds: it is not sparse, batched, lazy or a subclass."""
    if type(tensor) is not Tensor and type(tensor) is not torch.nn.Parameter:
        return False
    return _has_storage(tensor) and not is_lazy(tensor)


def version_after(tensor: Tensor, written: list[Tensor]) -> int:
    """The tensor's version after one write to each of these. Only trying tells which share its counter."""
    with _preserving_versions(tuple(written)):
        torch.autograd.graph.increment_version(written)
        return 0 if tensor.is_inference() else tensor._version


def unchecked_saved_tensors(ctx: Any) -> list[Tensor]:
    """What a node has saved without hooks, whether or not it has been written to."""
    return [saved.data for saved in ctx._raw_saved_tensors]


def release_saved_tensors(ctx: Any) -> None:
    """Drop a node's saved tensors before its backward returns, unless the graph is retained."""
    ctx.maybe_clear_saved_tensors()


def active_checkpoint() -> tuple[object, object | None] | None:
    """The innermost non-reentrant checkpoint that collects saved tensors now, and its recomputation if this is one."""
    hooks = saved_tensor_hooks(True)
    if hooks is None or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return None
    pack = getattr(hooks[0], "__wrapped__", hooks[0])
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents(), pack
    return (cells["frame"].cell_contents, None) if "frame" in cells else None


@contextlib.contextmanager
def postponed_early_stop(checkpoint: Any) -> Iterator[None]:
    """A recomputation ends as soon as it has saved its last tensor. If that is in this block, it ends after it."""
    stops, checkpoint.early_stop = checkpoint.early_stop, False
    try:
        yield
    finally:
        checkpoint.early_stop = stops
    if stops and checkpoint.recomp_counter[torch._C._current_graph_task_id()] >= len(checkpoint.weak_holders):
        raise private("torch.utils.checkpoint:_StopRecomputationError")


# --- Calling ops, and profiling them

profiler_state: Any = torch.autograd.profiler
PROFILER_IS_ON = "_is_profiler_enabled"  # an attribute of `profiler_state`
private(f"torch.autograd.profiler:{PROFILER_IS_ON}")
named_range: Any = private("torch._C:_profiler._RecordFunctionFast")
_boxed: dict[int, tuple[object, str]] = {}


def boxed_call(name: str) -> Any:
    """The C++ entry of an overload, without the Python frame around it."""
    overload: Any = find_overload(name)
    call = overload._op if type(overload) is torch._ops.OpOverload else overload
    _boxed[id(call)] = call, name
    return call


def boxed_name(call: object) -> str | None:
    """The name for which `boxed_call` has given this, if it has."""
    return _boxed[id(call)][1] if id(call) in _boxed else None


# --- Memory

Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]

# An uninitialised CPU tensor, made without the dispatcher. The binding is native: it does not import Dynamo.
empty_strided: Allocator = private("torch._C:_dynamo.guards._empty_strided_cpu")


def bytes_of(storage: torch.UntypedStorage, start: int, size: int) -> torch.UntypedStorage:
    """A storage over a stretch of another, which it holds."""
    part: torch.UntypedStorage = _C.StorageBase.__getitem__(storage, slice(start, start + size))
    return part


def resizable_alias(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """A storage over all of another. Like any tensor's, it can be resized: it then moves out, and drops the other."""
    alias: torch.UntypedStorage = _C.StorageBase.__getitem__(storage, slice(None))
    ctypes.c_bool.from_address(alias._cdata + _resizable_flag()).value = True
    return alias


@functools.cache
def can_watch_aliases() -> bool:
    """Whether `resizable_alias` works, and a weak reference to the storage lives just as long as a tensor uses it."""
    if not _resizable_flag():
        return False
    storage = empty_strided((8,), (1,), torch.uint8).untyped_storage()
    watcher, tensor = weakref.ref(storage), empty_strided((0,), (1,), torch.uint8).set_(resizable_alias(storage))
    del storage
    has_lived = watcher() is not None
    del tensor
    return has_lived and watcher() is None


@functools.cache
def _resizable_flag() -> int:
    """Where a C++ storage keeps `resizable`, which has no setter. It follows the size and one flag. 0 if not found."""
    size = 12345
    whole = empty_strided((size,), (1,), torch.uint8).untyped_storage()
    part = whole[:]
    offset = ctypes.string_at(part._cdata, 72).find(size.to_bytes(8, sys.byteorder)) + 9
    flag = ctypes.c_bool.from_address(part._cdata + offset)
    if offset < 9 or flag.value or not ctypes.c_bool.from_address(whole._cdata + offset).value:
        return 0
    flag.value = True
    is_found, flag.value = part.resizable(), False
    return offset if is_found else 0


def references(storage: torch.UntypedStorage) -> tuple[int, int]:
    """The storage's reference counts in C++, where each tensor holds one, and in Python."""
    return _C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


def holders(storage: torch.UntypedStorage) -> int:
    """How many tensors, views and saved variables keep this memory alive."""
    return int(_C._storage_Use_Count(storage._cdata))


_sent_storages = private("torch.multiprocessing.reductions:shared_cache")


def any_sent(storages: list[torch.UntypedStorage]) -> bool:
    """Whether one has gone through `torch.multiprocessing`, so that another process may hold it."""
    return bool(_sent_storages) and not {x._cdata for x in storages}.isdisjoint(
        sent.cdata for sent in list(_sent_storages.values())
    )


def weight_version(tensor: Tensor) -> int | None:
    """What changes when a weight is written to. An inference tensor counts no writes, so one that is merely marked
    static, as a cache is, can't pass for a weight and gives None.
    """
    if not tensor.is_inference():
        return tensor._version
    return None if hasattr(tensor, "_dynamo_static_input_type") and not isinstance(tensor, torch.nn.Parameter) else 0


def storage_at(address: int, size: int, device: torch.device) -> torch.UntypedStorage:
    """A storage over memory that it doesn't own."""
    storage: torch.UntypedStorage = _C._construct_storage_from_data_pointer(address, device, size)
    return storage


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """`target.copy_(source)` for each pair; in one launch, where they share a dtype and are dense."""
    torch._foreach_copy_(targets, sources)


# --- CUDA


# These spare the microseconds that their public forms cost. A build without CUDA lacks them.
raw_stream: Callable[[int], int] = getattr(_C, "_cuda_getCurrentRawStream", None)  # type: ignore[assignment]
current_device: Callable[[], int] = getattr(_C, "_cuda_getDevice", None)  # type: ignore[assignment]
empty_on_current_gpu: Allocator = private("torch._C:_dynamo.guards._empty_strided_cuda")


def native_launcher(function: int, warps: int, shared: int, kinds: str) -> Callable[..., None] | None:
    """`launch(x, y, z, stream, *values)` for a Triton kernel, in C. None if torch has none for so many values."""
    try:
        launch: Callable[..., None] = _C._FastCudaLauncher(function, warps, shared, kinds, 2)  # two unused scratches
    except (AttributeError, TypeError, ValueError):
        return None
    return launch


@contextlib.contextmanager
def allocating_in(pool: tuple[int, int], device: torch.device, keep: bool = False) -> Iterator[None]:
    """This thread allocates in the pool, during a capture too. With `keep`, the pool lasts until `release_pool`."""
    _C._cuda_beginAllocateCurrentThreadToPool(device.index, pool)
    try:
        yield
    finally:
        _C._cuda_endAllocateToPool(device.index, pool)
        if not keep:
            release_pool(pool, device)


def release_pool(pool: tuple[int, int], device: torch.device) -> None:
    _C._cuda_releasePool(device.index, pool)


def before_record_stream(note: Callable[[Tensor, torch.Stream], None]) -> object:
    """Tell `note` of each call of `record_stream`, for as long as the result lives."""
    key = _C.DispatchKey.BackendSelect  # every call passes it, and torch has no kernel of this op there

    def kernel(keys: Any, tensor: Tensor, stream: torch.Stream) -> None:
        note(tensor, stream)
        torch.ops.aten.record_stream.default.redispatch(keys.remove(key), tensor, stream)

    library = torch.library.Library("aten", "IMPL")
    library.impl("record_stream", kernel, key.name, with_keyset=True)
    for lazy in ("Conjugate", "Negative"):  # their fallback would record on a copy, and can't follow a Python kernel
        library.impl("record_stream", torch.library.fallthrough_kernel, lazy)
    return library


def release_blas_workspaces() -> None:
    _C._cuda_clearCublasWorkspaces()


_READ_BY_CUDA_KERNELS = ATTENTION + existing(
    _C,
    """
    _get_cudnn_enabled _get_cudnn_benchmark _get_cudnn_deterministic _get_blas_preferred_backend
    _get_cublas_allow_fp16_reduced_precision_reduction _get_cublas_allow_bf16_reduced_precision_reduction
    _get_cublas_allow_fp16_accumulation _get_deterministic_fill_uninitialized_memory
    """,
)
_PRECISE_OPS = ("matmul", "conv", "rnn")


def cuda_settings() -> Hashable:
    """All that torch's CUDA ops consult as they launch, and that a replay of those launches would ignore."""
    precisions = [_C._get_fp32_precision_getter("cuda", op) for op in _PRECISE_OPS]
    return *precisions, *[getter() for getter in _READ_BY_CUDA_KERNELS]
