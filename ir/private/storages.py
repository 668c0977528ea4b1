"""The private names that quick allocation and the reuse of storages need."""

import sys
from collections.abc import Callable

import torch

from sferic.ir.private import find

Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]

# An uninitialised CPU tensor, made without the dispatcher. The binding is native: it does not import Dynamo.
empty_strided: Allocator = find("torch._C:_dynamo.guards._empty_strided_cpu")


def references(storage: torch.UntypedStorage) -> tuple[int, int]:
    """How many hold the storage in C++ (tensors do) and in Python."""
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)
