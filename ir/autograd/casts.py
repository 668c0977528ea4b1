"""Autocast's casts of weights. Torch makes each once in a block, and goes on using it when the weight has changed."""

from __future__ import annotations

import functools

import torch
from attrs import evolve
from torch import Tensor

from sferic.ir._torch import base_of, set_grad_enabled
from sferic.ir.definitions import gradient, implementation, type_rule
from sferic.ir.operators import Op
from sferic.ir.types import TensorType
from sferic.ir.values import Value

cached_cast = Op("autograd.cached_cast")
"""`cached_cast(weight, dtype)` is what autocast would give an op for the weight. Eager code shares that cache."""


def is_cached(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether autocast keeps this cast."""
    is_weight = tensor.dtype is torch.float32 and tensor.requires_grad and base_of(tensor) is None and tensor.is_leaf
    return is_weight and not torch.is_inference_mode_enabled() and dtype is torch.get_autocast_dtype(tensor.device.type)


@type_rule(cached_cast)
def _(weight: Value, dtype: torch.dtype) -> TensorType:
    return evolve(weight.tensor, dtype=dtype)


@gradient(cached_cast)
def _(grad: Value, out: Value, weight: Value, dtype: torch.dtype) -> Value:
    return grad


@implementation(cached_cast)
def _cached_cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    cast = from_cache(weight, dtype)
    return cast if torch.is_grad_enabled() else cast.detach()


def from_cache(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Only an op can read the cache. A product with an empty tensor costs little, and saves the weight's cast."""
    device, empty = weight.device.type, _empty(weight.ndim, dtype, weight.device)
    enabled, before = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    tracking = torch.is_grad_enabled()
    saved: list[Tensor] = []
    try:
        torch.set_autocast_enabled(device, True)
        torch.set_autocast_dtype(device, dtype)
        set_grad_enabled(True)
        with torch.autograd.graph.saved_tensors_hooks(saved.append, Tensor.detach):
            torch.linalg.vecdot(weight, empty)
    finally:
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_dtype(device, before)
        set_grad_enabled(tracking)
    cast = saved[saved[0] is empty]
    return cast if cast.dtype is dtype else cast.to(dtype)


@functools.cache
def _empty(ndim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty((0, *[1] * ndim), dtype=dtype, device=device, requires_grad=True)
