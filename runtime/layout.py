"""Giving a tensor the layout that a kernel was built for."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import torch

from sferic.ir.errors import SfericError

_log = logging.getLogger("sferic")


def has_strides(tensor: torch.Tensor, strides: Sequence[int]) -> bool:
    """Whether the layouts agree wherever a stride matters."""
    pairs = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return all(size == 1 or actual == wanted for size, actual, wanted in pairs) or not tensor.numel()


def conform(tensor: torch.Tensor, strides: Sequence[int], must_share: bool = False) -> torch.Tensor:
    """The tensor itself if it has these strides, else a copy that has."""
    if has_strides(tensor, strides):
        return tensor
    if must_share:
        raise SfericError(f"a tensor that is written in place has strides {tensor.stride()}, not {tuple(strides)}")
    _log.debug("copying a %s tensor from strides %s to %s", list(tensor.shape), tensor.stride(), strides)
    shape = tensor.shape
    for axis, stride in enumerate(strides):
        if stride == 0:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor).expand(shape)
