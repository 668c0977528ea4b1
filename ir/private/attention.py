"""Which of its attention kernels torch would run."""

from __future__ import annotations

from typing import Any

import torch


def chosen_kernel(*args: Any, scale: float | None, enable_gqa: bool) -> str:
    """For the arguments of `scaled_dot_product_attention`: "flash", "efficient", "cudnn" or "math"."""
    choice = torch._fused_sdp_choice(*args, scale=scale, enable_gqa=enable_gqa)
    return {0: "math", 1: "flash", 2: "efficient", 3: "cudnn"}.get(choice, "other")
