"""The blocking collectives of `torch.distributed`, as nodes that keep their order.

A node makes the very call that eager does, on copies, so ranks agree whether or not each of them runs compiled code.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
import torch.distributed as dist

from sferic.frontends.bytecode.tensors.rules import performs, refused
from sferic.ir.definitions import effect_rule, implementation, type_rule
from sferic.ir.graph import Effect
from sferic.ir.inference import flatten_results
from sferic.ir.operators import Op
from sferic.ir.private.torch_functions import process_group
from sferic.ir.recording import Recorder, concrete
from sferic.ir.types import TensorType
from sferic.ir.values import Value

COLLECTIVE = Op("distributed.collective")

# Each writes to its first argument, if it has any.
_NAMES = "all_reduce broadcast reduce all_gather all_gather_into_tensor reduce_scatter_tensor all_to_all_single barrier"
_FUNCTIONS = {getattr(dist, name): name for name in _NAMES.split()} if dist.is_available() else {}
_REDUCTIONS = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR")


@implementation(COLLECTIVE)
def _run(name: str, written: tuple[torch.Tensor, ...], keywords: tuple[str, ...], *values: Any) -> Any:
    copies = [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in written]
    options = {keyword: _decode(keyword, value) for keyword, value in zip(keywords, values, strict=True)}
    getattr(dist, name)(*([copies] if name == "all_gather" else copies), **options)
    return tuple(copies)


@type_rule(COLLECTIVE)
def _types(name: str, written: tuple[Value, ...], *_: Any) -> tuple[TensorType, ...]:
    return tuple(TensorType.dense(value.dtype, value.shape, value.device) for value in written)


effect_rule(COLLECTIVE)(lambda *_: Effect.EXTERNAL)


def _encode(keyword: str, value: Any) -> Any:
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


@performs(*_FUNCTIONS)
def _collective(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = dict(inspect.signature(function).bind(*args, **kwargs).arguments)
    name = _FUNCTIONS[function]
    targets = [] if name == "barrier" else flatten_results(given.pop(next(iter(given))))
    values = [_encode(keyword, value) for keyword, value in given.items()]
    if any(value is NotImplemented for value in values) or not all(isinstance(t, torch.Tensor) for t in targets):
        return refused(recorder, function, *args, **kwargs)
    written = [target.detach() for target in targets]
    real = (name, written, tuple(given), *values)
    recorded = recorder.value(real)
    if recorded is None:
        return refused(recorder, function, *args, **kwargs)
    with recorder.paused():
        results = _run(*concrete(real))
    recorder.append(COLLECTIVE, recorded, results, Effect.EXTERNAL, like=recorded[1])
    for target, result in zip(written, results, strict=True):
        target.copy_(result)
    return None
