"""The private torch names that guards read: global state, and the kind of each tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from sferic.frontends._torch.dispatcher import excluded_keys, included_keys
from sferic.ir._torch import (
    ATTENTION,
    any_autocast,
    count_dispatch_modes,
    existing,
    private,
    set_grad_enabled,
)

_C: Any = torch._C  # some names are looked up only when called, since a build without CUDA lacks them


# --- Torch's global state

_DeviceContext = private("torch.utils._device:DeviceContext")
function_modes = private("torch.overrides:_get_current_function_mode_stack")
_in_transform = private("torch._C:_are_functorch_transforms_active")
_in_jit_trace = private("torch._C:_is_tracing")

# Each setter, with the getter that takes all its arguments but the last.
GRAD_SWITCH = (set_grad_enabled, torch.is_grad_enabled)

ATTENTION_ORDER_SETTER = private("torch._C:_set_sdp_priority_order")
# The current GPU. A build without CUDA lacks the first names; with it, the accelerator is CUDA.
DEVICE_GETTERS = existing(_C, "_cuda_getDevice") and existing(_C, "_cuda_getDevice _accelerator_getDeviceIndex")
DEVICE_SETTERS = DEVICE_GETTERS and existing(
    _C,
    """
    _cuda_setDevice _cuda_exchangeDevice _cuda_maybeExchangeDevice
    _accelerator_setDeviceIndex _accelerator_exchangeDevice _accelerator_maybeExchangeDevice
    """,
)
DEVICE_PROPERTIES = [
    member.fget
    for owner in existing(_C, "_CudaDeviceProperties")
    for member in vars(owner).values()
    if isinstance(member, property)
]

# The passes read these, so a program is valid only while they have the values that it was built with.
READ_BY_PASSES: list[Callable[[], Any]] = [*ATTENTION, torch.get_default_dtype]

# Getters, with their arguments, of the state that every graph depends on even if the function never reads it.
AMBIENT: list[tuple[Callable[..., Any], tuple[Any, ...]]] = [
    (torch.is_grad_enabled, ()),
    (torch.is_inference_mode_enabled, ()),
    (torch.get_default_dtype, ()),
    (any_autocast, ()),
    (count_dispatch_modes, ()),
    (private("torch._C:_len_torch_function_stack"), ()),
    (_in_transform, ()),
    (_in_jit_trace, ()),
    (getattr, (forward_ad, "_current_level")),
]


def default_devices() -> tuple[torch.device | None, ...]:
    """For each active function mode, the default device that it sets, or None if it is of another kind."""
    modes = function_modes()
    return tuple(mode.device if type(mode) is _DeviceContext else None for mode in modes)


def active_transform() -> str | None:
    """The name of the torch feature that is already tracing or transforming ops, if any."""
    if _C._are_functorch_transforms_active():
        return "a torch.func transform"
    if forward_ad._current_level >= 0:
        return "forward-mode autograd"
    return "torch.jit.trace" if _C._is_tracing() else None


# --- Guards on tensors

_TensorGuards = private("torch._C:_dynamo.guards.TensorGuards")
_dispatch_keys = private("torch._C:_dispatch_keys")

# These show in the thread's dispatch keys, which a `tensor_checker` compares.
IMPLIED_BY_TENSOR_CHECKER = (torch.is_inference_mode_enabled, count_dispatch_modes, _in_transform, _in_jit_trace)


def tensor_checker(
    examples: Sequence[torch.Tensor], shapes: list[list[int | None]], strides: list[list[int | None]]
) -> Callable[..., bool]:
    """A C function that tells whether its arguments are distinct tensors like the examples. None stands for any size.

    It compares the class, dtype, device, `requires_grad` and dispatch keys too, and never imports Dynamo.
    """
    checker = _TensorGuards(*examples, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides)
    check: Callable[..., bool] = checker.check
    return check


def kinds_of(tensors: Sequence[torch.Tensor]) -> tuple[Any, ...]:
    """What a `tensor_checker` compares besides sizes and strides, as plain data."""
    included, excluded = included_keys(), excluded_keys()
    keys = [((_dispatch_keys(tensor) | included) - excluded).raw_repr() for tensor in tensors]
    return tuple((type(t), t.dtype, t.device, t.requires_grad, t.ndim, k) for t, k in zip(tensors, keys, strict=True))
