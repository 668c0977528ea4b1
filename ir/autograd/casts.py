"""Autocast's casts of weights. Torch makes each once in a block, and goes on using it when the weight has changed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from attrs import evolve
from torch import Tensor

from sferic.ir.definitions import gradient, implementation, type_rule
from sferic.ir.operators import Op
from sferic.ir.private.autograd import base_of
from sferic.ir.private.recording import Interceptor
from sferic.ir.types import TensorType
from sferic.ir.values import Value

cached_cast = Op("autograd.cached_cast")
"""`cached_cast(weight, dtype)` is what autocast would give an op for the weight. Eager code shares that cache."""


def is_cached(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether autocast keeps this cast."""
    is_weight = tensor.dtype is torch.float32 and tensor.requires_grad and base_of(tensor) is None and tensor.is_leaf
    return is_weight and dtype is torch.get_autocast_dtype(tensor.device.type)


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
    """Only an op can read the cache, so one is called, and stopped as soon as autocast has cast its arguments."""
    device = weight.device.type
    before = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    torch.set_autocast_enabled(device, True)
    torch.set_autocast_dtype(device, dtype)
    try:
        with torch.enable_grad(), Interceptor(_first_argument):
            return torch.prelu(weight, weight)
    finally:
        torch.set_autocast_enabled(device, before[0])
        torch.set_autocast_dtype(device, before[1])


def _first_argument(overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return args[0] if overload is torch.ops.aten.prelu.default else overload(*args, **kwargs)
