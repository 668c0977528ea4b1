"""Ops for the writes that have no pure form of their own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sferic.ir.definitions import alias_rule, error_rule, implementation, type_rule
from sferic.ir.inference import call_overload, flatten_results
from sferic.ir.memory.paths import fill, relaid
from sferic.ir.operators import Op
from sferic.ir.raising import always

apply = Op("memory.apply")
"""`apply(name, writes, kept, *args)`: runs an op on private copies of the arguments at the positions `writes`.

It gives the op's results at the positions `kept`, and then those copies.
"""

apply_ = Op("memory.apply_")
"""`apply`, without the copies. Only re-inplacing makes it."""

overlay = Op("memory.overlay")
"""`overlay(old, new, mine, theirs)`: what input `mine`, holding `old`, holds once input `theirs` is given `new`."""

written = Op("memory.written")
"""`written(tensors)`: tells autograd that a kernel wrote to these tensors behind torch's back."""

unversioned = Op("memory.unversioned")
"""`unversioned(x)`: x's memory, in a tensor whose writes autograd doesn't count."""

_WIDEST_ELEMENT = 16

error_rule(apply, apply_)(always)


@implementation(apply)
def _apply(name: str, writes: Sequence[int], kept: Sequence[int], *args: Any) -> tuple[Any, ...]:
    private = [_copied(argument) if at in writes else argument for at, argument in enumerate(args)]
    return _apply_in_place(name, writes, kept, *private)


@implementation(apply_)
def _apply_in_place(name: str, writes: Sequence[int], kept: Sequence[int], *args: Any) -> tuple[Any, ...]:
    op = Op(name)
    results = flatten_results(call_overload(op, args))
    if op.namespace == "c10d":
        # A collective may still be writing when it returns, and whoever reads the results doesn't know.
        for result in results:
            if hasattr(result, "wait"):
                result.wait()
    targets = [target for target in flatten_results([args[at] for at in writes]) if target is not None]
    return (*[results[at] for at in kept], *targets)


def _copied(argument: Any) -> Any:
    if isinstance(argument, tuple | list):
        return [_copied(item) for item in argument]
    return None if argument is None else relaid(argument, argument.stride())


@implementation(overlay)
def _overlay(old: Tensor, new: Tensor, mine: Tensor, theirs: Tensor) -> Tensor:
    if not (mine.numel() and theirs.numel()):
        return old.detach().clone()
    start = min(mine.data_ptr(), theirs.data_ptr()) // _WIDEST_ELEMENT * _WIDEST_ELEMENT
    blocks = (max(_end(mine), _end(theirs)) - start) // _WIDEST_ELEMENT + 1
    memory = torch.empty(blocks * _WIDEST_ELEMENT, dtype=torch.uint8, device=mine.device)
    places = [
        memory.view(x.dtype).as_strided(x.shape, x.stride(), (x.data_ptr() - start) // x.itemsize)
        for x in (mine, theirs)
    ]
    fill(places[0], old.detach())
    fill(places[1], new.detach())
    return places[0].clone()


def _end(x: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr() + (last + 1) * x.itemsize


type_rule(unversioned)(lambda x: x.type)


@implementation(unversioned)
def _unversioned(x: Tensor) -> Tensor:
    return x.data


@alias_rule(unversioned)
def _(x: Any) -> int:
    return 0


@implementation(written)
def _written(tensors: Sequence[Tensor]) -> None:
    torch.autograd.graph.increment_version(tensors)
