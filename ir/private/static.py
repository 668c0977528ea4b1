"""Which tensors stay at one address from call to call."""

from __future__ import annotations

from typing import TypeVar

import torch

__all__ = ["is_static", "mark_static"]

T = TypeVar("T", bound=torch.Tensor)

# Sharing torch's own mark means that a library which marks its caches for `torch.compile` has marked them for us.
_MARK = "_dynamo_static_input_type"


def mark_static(tensor: T) -> T:
    """Say that the same tensor will be passed again and again, as a preallocated cache is. Returns the tensor.

    A CUDA graph then reads and writes it where it lies, and never copies it. Parameters and buffers need no mark.
    Mark a tensor before the first call that uses it. If it moves after all, the graph is captured again.
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"mark_static takes a tensor, not {type(tensor).__name__}")
    vars(tensor).setdefault(_MARK, "unguarded")
    return tensor


def is_static(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or getattr(tensor, _MARK, None) is not None
