"""Why an entry didn't serve a call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from sferic.ir.boundary import Source, describe
from sferic.ir.types import TensorType

MISSED = 1 << 60  # the progress of a call that passed every guard, and was stopped by its data


class Failure:
    """What an entry returns in place of a result. It has changed nothing."""

    __slots__ = ("details", "error", "explain", "progress")

    def __init__(self, explain: Any, progress: int, details: tuple[Any, ...] = (), error: Exception | None = None):
        self.explain: Callable[..., str] | object = explain  # worded only if someone asks
        self.progress = progress  # how many guards had passed
        self.details = details
        self.error = error  # what an op raised

    def __str__(self) -> str:
        try:
            return self.explain(*self.details) if callable(self.explain) else f"the guard `{self.explain}` failed"
        except Exception:  # it looks at users' objects, which may raise anything
            return "a guard failed"


def explain_tensors(sources: Sequence[Source], types: Sequence[TensorType], *tensors: Any) -> str:
    for source, expected, tensor in zip(sources, types, tensors, strict=True):
        if problem := _difference(expected, tensor):
            return f"the guard `{describe(source)}{problem[0]} == {problem[1]}` failed: it is {problem[2]}"
    if len({*map(id, tensors)}) < len(tensors):
        return "the guard that the tensors are distinct failed: one is given twice"
    return "the guard on the tensors' classes, and on torch's modes, failed"


def _difference(expected: TensorType, tensor: Any) -> tuple[str, object, object] | None:
    if not isinstance(tensor, torch.Tensor):
        return ".__class__", "Tensor", type(tensor).__name__
    if tensor.layout is not torch.strided or tensor.is_nested:
        return ".layout", torch.strided, "nested" if tensor.is_nested else tensor.layout
    for name in ("dtype", "device", "requires_grad", "ndim"):
        if getattr(tensor, name) != getattr(expected, name):
            return f".{name}", getattr(expected, name), getattr(tensor, name)
    for name, wanted, found in (
        (".shape", expected.shape, tensor.shape),
        (".stride()", expected.strides, tensor.stride()),
    ):
        if any(type(a) is int and a != b for a, b in zip(wanted, found, strict=True)):
            return name, f"({', '.join(map(str, wanted))})", tuple(found)
    return None
