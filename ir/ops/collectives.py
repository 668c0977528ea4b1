"""The blocking collectives of `torch.distributed`.

A node makes the very call that eager does, on copies, so ranks agree whether or not each of them runs compiled code.
"""

from typing import Any

import torch
import torch.distributed as dist

from sferic.ir import traits
from sferic.ir._torch import process_group
from sferic.ir.definitions import effect_rule, implementation, type_rule
from sferic.ir.graph import Effect
from sferic.ir.operators import Op
from sferic.ir.types import TensorType
from sferic.ir.values import Value

collective = Op("distributed.collective")
"""`collective(name, written, keywords, *values)` gives what the named function would write to `written`."""

_REDUCTIONS = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR")

# Torch's own ops, which a program reaches if it calls a process group itself.
traits.communicates("*c10d*.*.*")
traits.receives("c10d.recv*")


@implementation(collective)
def run_collective(name: str, written: tuple[torch.Tensor, ...], keywords: tuple[str, ...], *values: Any) -> Any:
    copies = [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in written]
    options = {keyword: _decode(keyword, value) for keyword, value in zip(keywords, values, strict=True)}
    getattr(dist, name)(*([copies] if name == "all_gather" else copies), **options)
    return tuple(copies)


@type_rule(collective)
def _types(name: str, written: tuple[Value, ...], *_: Any) -> tuple[TensorType, ...]:
    return tuple(TensorType.dense(value.dtype, value.shape, value.device) for value in written)


effect_rule(collective)(lambda *_: Effect.EXTERNAL)


def encode_option(keyword: str, value: Any) -> Any:
    """An argument of a collective as a node holds it, or NotImplemented."""
    if keyword == "op":
        return next((name for name in _REDUCTIONS if value == getattr(dist.ReduceOp, name)), NotImplemented)
    if keyword == "group" and value is not None:
        return getattr(value, "group_name", NotImplemented)
    if keyword == "async_op" and value:
        return NotImplemented
    return value.detach() if isinstance(value, torch.Tensor) else value


def _decode(keyword: str, value: Any) -> Any:
    if keyword == "op":
        return getattr(dist.ReduceOp, value)
    if keyword == "group" and value is not None:
        return process_group(value)
    if isinstance(value, torch.Tensor):
        return value.contiguous()
    return list(value) if isinstance(value, tuple) else value
