"""Why an entry couldn't serve a call. The reason is put into words only when someone asks for it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from sferic.frontends.guards.outlining import failed_line
from sferic.frontends.guards.paths import (
    AccessPath,
    describe,
)
from sferic.ir.errors import Miss, reraise_interruption
from sferic.ir.types import TensorType

MISSED = 1 << 60  # the `progress` of a call that passed every guard, but whose program missed


class Failure:
    """What an entry returns when it can't serve a call. The call has then changed nothing."""

    __slots__ = ("details", "error", "explain", "progress")

    def __init__(self, explain: Any, progress: int, details: tuple[Any, ...] = (), error: Exception | None = None):
        self.explain: Callable[..., str] | object = explain  # a guard, or a function that words the reason
        self.progress = progress  # the line of the guard that failed: higher means that more had passed
        self.details = details
        self.error = error  # what an op raised

    def __str__(self) -> str:
        try:
            return self.explain(*self.details) if callable(self.explain) else f"the guard `{self.explain}` failed"
        except Exception as error:  # it looks at users' objects, which may raise anything
            reraise_interruption(error)
            return "a guard failed"


class Failures(dict[int, Failure]):
    """The failure of each guard, by its line. Few guards ever fail, so each is made when it is first needed."""

    def __init__(self) -> None:
        self.guard_at_line: list[object] = []  # None where a line has none

    def __missing__(self, line: int) -> Failure:
        return self.setdefault(line, Failure(self.guard_at_line[line], line))


def failure_of_error(guard_at_line: list[object], error: Exception) -> Failure:
    """A path that can't be followed fails the next guard, which is the one that needs it."""
    reraise_interruption(error)
    line = failed_line(error.__traceback__) if error.__traceback__ else 0
    last = len(guard_at_line) - 1
    at = next((at for at in range(line, last) if guard_at_line[at] is not None), last)
    return Failure(guard_at_line[at], at)


def failure_of_miss(causes: Mapping[Any, str], miss: Miss) -> Failure:
    return Failure(_explain_check, MISSED, (str(miss), causes), miss.error)


def _explain_check(message: str, causes: Mapping[Any, str]) -> str:
    if message in causes:
        return f"the check `{message}` failed. {causes[message]}"
    cause = causes.get(message.partition(" returned ")[0])
    return f"{message}. {cause}" if cause else message


def explain_size(wanted: str, names: Sequence[str], cause: str | None, *values: int) -> str:
    found = ", ".join(f"`{name}` is {value}" for name, value in zip(names, values, strict=True))
    return f"the guard `{wanted}` failed: {found}" + (f". {cause}" if cause else "")


def explain_tensors(
    paths: Sequence[AccessPath], types: Sequence[TensorType], causes: Mapping[Any, str], *tensors: Any
) -> str:
    for path, expected, tensor in zip(paths, types, tensors, strict=True):
        if difference := _difference(expected, tensor):
            attribute, wanted, found = difference
            subject = describe(path) + attribute
            sizes = zip(expected.shape, tensor.shape, strict=True) if attribute == ".shape" else ()
            changed = [f"{subject}[{axis}]" for axis, (a, b) in enumerate(sizes) if type(a) is int and a != b]
            cause = next((f". {causes[place]}" for place in changed if place in causes), "")
            return f"the guard `{subject} == {wanted}` failed: it is {found}{cause}"
    if len({*map(id, tensors)}) < len(tensors):
        return "the guard that the tensors are distinct failed: one is given twice"
    return "the guard on the tensors' classes, and on torch's modes, failed"


def _difference(expected: TensorType, tensor: Any) -> tuple[str, object, object] | None:
    """The first attribute that differs, with the expected and the actual value."""
    if not isinstance(tensor, torch.Tensor):
        return ".__class__", "Tensor", type(tensor).__name__
    if tensor.layout is not torch.strided or tensor.is_nested:
        return ".layout", torch.strided, "nested" if tensor.is_nested else tensor.layout
    for name in ("dtype", "device", "requires_grad", "ndim"):
        if getattr(tensor, name) != getattr(expected, name):
            return f".{name}", getattr(expected, name), getattr(tensor, name)
    layout = (".shape", expected.shape, tensor.shape), (".stride()", expected.strides, tensor.stride())
    for name, wanted, found in layout:
        if any(type(a) is int and a != b for a, b in zip(wanted, found, strict=True)):
            return name, f"({', '.join(str(a) if type(a) is int else 'any' for a in wanted)})", tuple(found)
    return None
