"""Giving a result the flags that it has from the mode in which the function made it. No graph shows them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sferic.frontends._torch import is_untracked_view
from sferic.frontends.recording import Unrecordable
from sferic.ir._torch import base_of

if TYPE_CHECKING:
    from sferic.frontends.bytecode.outside import Outside


def flagging(outside: Outside, tensor: Tensor) -> tuple[Callable[..., Tensor], tuple[Any, ...]] | None:
    """`function(output, *args)` makes the graph's output like this tensor. None if it is so already."""
    recorder = outside.recorder
    value = recorder.value(tensor)
    if value is None:
        return None
    origin = recorder.builder.origins.get(value.name)
    if tensor.requires_grad and is_untracked_view(tensor):
        base = base_of(tensor) if origin is None else outside.inputs[origin][1]
        if base is None or not recorder.knows(base) or base.dtype != tensor.dtype:
            raise Unrecordable("a view that was taken with grad mode off outlives the call, and can't be taken again")
        return _as_untracked_view, (base,)
    if origin is not None or tensor.is_inference() == torch.is_inference_mode_enabled():
        return None
    if not tensor.is_inference():
        raise Unrecordable("the function leaves its caller's inference mode to make a tensor that outlives the call")
    return _as_inference_tensor, ()


def _as_untracked_view(output: Tensor, base: Tensor) -> Tensor:
    """Such a view requires grad as its base does, but has no history."""
    with torch.no_grad():
        return base.as_strided(output.shape, output.stride(), output.storage_offset())


def _as_inference_tensor(output: Tensor) -> Tensor:
    with torch.inference_mode():
        return output.new_empty(0).set_(
            output.untyped_storage(), output.storage_offset(), output.shape, output.stride()
        )
