"""Finding the ops that have autocast act inside them, where a recorder that takes ops whole wouldn't see the casts."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from sferic.ir.inference import flatten_results
from sferic.ir.private.recording import COMPOSITE, Interceptor, backend_key, has_kernel, run_kernel
from sferic.ir.recording.draft import Unrecordable
from sferic.ir.recording.traits import traits_of

# Kernels that aren't composite, yet consist of calls to other ops.
_FUSED = frozenset(["aten._transformer_encoder_layer_fwd"])


def autocast_device(args: Sequence[Any]) -> torch.device | None:
    """The device of the first argument on which autocast is on."""
    for argument in flatten_results(args):
        if isinstance(argument, torch.Tensor):
            kind = argument.device.type
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                return argument.device
    return None


@functools.cache
def was_cast(overload: Any, device: torch.device) -> bool:
    """Whether autocast has dealt with the op before the recorder sees it. It is then off inside the op."""
    return has_kernel(overload, "Autocast" + backend_key(device))


def kernel_that_casts(
    overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any], device: torch.device
) -> str | None:
    """The dispatch key of the kernel to record in the op's place, if autocast acts inside it."""
    traits = traits_of(overload)
    if traits.ignores_autocast or "c10d" in traits.op.namespace:
        return None
    if traits.op.packet in _FUSED:
        return backend_key(device)
    if not traits.is_aten and not traits.is_composite:
        raise Unrecordable(f"the custom op {traits.op} runs under autocast, and has no autocast rule")
    if not traits.is_composite:
        return None
    can_rehearse = traits.is_aten and not traits.op.schema.random
    return COMPOSITE if not can_rehearse or _reaches_autocast(overload, args, kwargs, device) else None


def _reaches_autocast(overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any], device: torch.device) -> bool:
    reached = []

    def descend(inner: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if was_cast(inner, device):
            reached.append(inner)
        elif traits_of(inner).is_composite and not traits_of(inner).ignores_autocast:
            with Interceptor(descend):
                return run_kernel(inner, COMPOSITE, args, kwargs)
        return inner(*args, **kwargs)

    with torch.no_grad():  # a rehearsal must not reach the hooks on saved tensors
        descend(overload, args, kwargs)
    return bool(reached)
