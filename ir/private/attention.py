"""Which of its attention kernels torch would run, and on what."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from sferic.ir.private.recording import Interceptor

_masked_scores: dict[torch.dtype, float] = {}


def chosen_kernel(*args: Any, scale: float | None, enable_gqa: bool) -> str:
    """For the arguments of `scaled_dot_product_attention`: "flash", "efficient", "cudnn" or "math"."""
    choice = torch._fused_sdp_choice(*args, scale=scale, enable_gqa=enable_gqa)
    return {0: "math", 1: "flash", 2: "efficient", 3: "cudnn"}.get(choice, "other")


def cudnn_masked_score(query: Any, key: Any, value: Any, mask: Any, *args: Any, **kwargs: Any) -> float:
    """What torch puts for False in a mask that it gives to cuDNN, for arguments on which it chooses that kernel.

    Versions differ, and it decides the result of a row that is masked whole. So a trial run stops at the kernel.
    """

    def handle(overload: Any, args: Any, kwargs: Any) -> Any:
        if overload is not torch.ops.aten._scaled_dot_product_cudnn_attention.default:
            return overload(*args, **kwargs)
        _masked_scores[query.dtype] = args[3][(0,) * args[3].ndim].item()
        raise StopIteration

    if query.dtype not in _masked_scores:
        mask.fill_(False)
        with contextlib.suppress(StopIteration), torch.autocast("cuda", enabled=False), Interceptor(handle, False):
            torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, *args, **kwargs)
    return _masked_scores[query.dtype]
