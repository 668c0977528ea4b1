"""The collectives of `torch.distributed`.

A node makes the very call that eager does, on copies, so ranks agree whether or not each of them runs compiled code.
"""

from typing import Any

import torch
import torch.distributed as dist
from attrs import frozen

from sferic.ir import traits
from sferic.ir._torch import process_group
from sferic.ir.definitions import effect_rule, implementation, type_rule
from sferic.ir.graph import Effect
from sferic.ir.inference import call_overload, flatten_results
from sferic.ir.operators import Op
from sferic.ir.types import ObjectType, TensorType
from sferic.ir.values import Value

collective = Op("distributed.collective")
"""`collective(name, written, keywords, *values)` gives what the named function would write to `written`."""

_REDUCTIONS = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR")

# Torch's own ops, which a program reaches if it calls a process group itself.
traits.communicates("*c10d*.*.*", "_dtensor.shard_dim_alltoall.*")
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


# Functional collectives. What is under way is an object, so that no pass can read or copy its memory.

start = Op("distributed.start")
"""`start(op, *args)` launches one of torch's functional collectives."""

wait = Op("distributed.wait")
"""`wait(started)` gives its results, once they have arrived."""

_COPYING = ("all_reduce", "all_reduce_coalesced", "broadcast")  # these work in a copy of their argument

type_rule(start)(lambda *_: ObjectType())
effect_rule(start, wait)(lambda *_: Effect.EXTERNAL)


@frozen(eq=False)
class Started:
    """A collective's results, which may not have arrived."""

    results: list[torch.Tensor]


@implementation(start)
def start_collective(op: Op, given: Any, *options: Any) -> Started:
    """The program may reuse an argument's memory at once, so the collective must read a copy."""
    dense = torch.Tensor.contiguous if op.packet.partition(".")[2] in _COPYING else torch.Tensor.clone
    tensors = [dense(x.detach(), memory_format=torch.contiguous_format) for x in flatten_results(given)]
    results = call_overload(op, [tensors[0] if isinstance(given, torch.Tensor) else tensors, *options])
    return Started(flatten_results(results))


@implementation(wait)
def wait_for(started: Started) -> tuple[torch.Tensor, ...]:
    return tuple(map(wait_tensor, started.results))


def wait_tensor(tensor: torch.Tensor) -> Any:
    return Op("_c10d_functional.wait_tensor.default").overload(tensor)
