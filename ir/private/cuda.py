"""The private torch names that launching and capturing CUDA work needs."""

from __future__ import annotations

from typing import Any

import torch

_torch: Any = torch._C  # a build without CUDA lacks most of these names, so they are looked up when called


def raw_stream(device: int) -> int:
    """The handle of torch's current stream, without the microseconds that a `torch.cuda.Stream` costs."""
    return int(_torch._cuda_getCurrentRawStream(device))


def release_blas_workspaces() -> None:
    _torch._cuda_clearCublasWorkspaces()


def holders(storage: torch.UntypedStorage) -> int:
    """How many tensors, views and saved variables keep this memory alive."""
    return int(_torch._storage_Use_Count(storage._cdata))


def storage_at(address: int, size: int, device: torch.device) -> torch.UntypedStorage:
    """A storage over memory that it doesn't own."""
    storage: torch.UntypedStorage = _torch._construct_storage_from_data_pointer(address, device, size)
    return storage


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """`target.copy_(source)` for each pair; in one launch, where they share a dtype and are dense."""
    torch._foreach_copy_(targets, sources)
