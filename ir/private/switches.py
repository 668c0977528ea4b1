"""Torch's global switches that choose among its kernels, each as the function that reads it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from sferic.ir.private import find
from sferic.ir.private.torch_functions import ATTENTION_SWITCHES, existing

_C: Any = torch._C

ATTENTION_ORDER_SETTER = find("torch._C:_set_sdp_priority_order")
ATTENTION_ORDER_GETTER = find("torch._C:_get_sdp_priority_order")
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

is_deterministic: Callable[[], bool] = find("torch._C:_get_deterministic_algorithms")
has_narrow_attention: Callable[[], bool] = find("torch._C:_get_math_sdp_allow_fp16_bf16_reduction")


def attention_order() -> tuple[int, ...]:
    return tuple(ATTENTION_ORDER_GETTER())


def restricts_attention() -> bool:
    """Whether any of attention's kernels is turned off."""
    return not all(getter() for _, getter in ATTENTION_SWITCHES)


ATTENTION: list[Callable[[], Any]] = [
    *(getter for _, getter in ATTENTION_SWITCHES),
    attention_order,
    has_narrow_attention,
    is_deterministic,
    find("torch._C:_get_deterministic_algorithms_warn_only"),
]

# A program is right only where these are as they were when it was built.
READ_BY_PASSES: list[Callable[[], Any]] = [*ATTENTION, torch.get_default_dtype]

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


def lowers_precision(device: torch.device, op: str) -> bool:
    """Whether torch may do a float32 "matmul", "conv" or "rnn" in a narrower type."""
    return _C._get_fp32_precision_getter("cuda" if device.type == "cuda" else "mkldnn", op) not in ("ieee", "none")
