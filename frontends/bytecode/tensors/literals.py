"""Tensors made from Python data. Torch reads that data unseen, so whatever varies in it is put together from ops."""

from __future__ import annotations

import numbers
from typing import Any

import torch

from sferic.frontends._torch import TensorBase
from sferic.frontends.bytecode.tensors.rules import give_up, performs
from sferic.frontends.recording import Recorder, concrete, is_symbolic
from sferic.ir.operators import aten

_DATA_KEYWORDS = ("data", "obj")


def leaves(data: Any) -> list[Any]:
    """The members of nested sequences, in order."""
    if isinstance(data, list | tuple | range):
        return [leaf for item in data for leaf in leaves(item)]
    return [data]


def is_literal(leaf: Any) -> bool:
    return isinstance(leaf, numbers.Number | torch.Tensor)


@performs(torch.tensor, torch.as_tensor, torch.asarray, TensorBase.new_tensor)
def construct(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = [*args[function is TensorBase.new_tensor :], *(kwargs[name] for name in _DATA_KEYWORDS if name in kwargs)]
    items = [] if not given or isinstance(given[0], torch.Tensor) else leaves(given[0])
    if not all(map(is_literal, items)):
        kind = next(type(item).__name__ for item in items if not is_literal(item))
        return give_up(recorder, f"a tensor is made from a {kind}", function, *args, **kwargs)
    if kwargs.get("requires_grad") or not any(is_symbolic(item) or isinstance(item, torch.Tensor) for item in items):
        if kwargs.get("pin_memory") and not kwargs.get("requires_grad"):
            # Otherwise no op would say that it is pinned.
            return aten._pin_memory.default.overload(function(*args, **kwargs | {"pin_memory": False}))
        made = function(*args, **kwargs)
        # Torch has no data to put in a meta tensor, and makes one with no op.
        return torch.empty(made.shape, dtype=made.dtype, device=made.device) if _is_hollow(recorder, made) else made
    recorder.specialize([item for item in items if isinstance(item, torch.Tensor)])
    with recorder.paused():
        model = function(*concrete(args), **concrete(kwargs))
    elements = [_element(item, model) for item in items]
    return torch.stack(elements).view(model.shape).clone() if model.ndim else elements[0]


def _is_hollow(recorder: Recorder, tensor: torch.Tensor) -> bool:
    return tensor.is_meta and not tensor.requires_grad and not recorder.knows(tensor)


def _element(item: Any, model: torch.Tensor) -> torch.Tensor:
    if isinstance(item, torch.Tensor):
        return item.detach().reshape(()).to(model.device, model.dtype)
    if is_symbolic(item) and model.is_floating_point():  # too large a number gives infinity, where `full` raises
        return torch.ones((), dtype=model.dtype, device=model.device).mul(item)
    return torch.full((), item, dtype=model.dtype, device=model.device)


@performs(torch.Tensor, TensorBase.new)
def legacy_constructor(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`torch.LongTensor(...)` and its kin, which take sizes or data."""
    items = leaves([argument for argument in args if not isinstance(argument, torch.Tensor)])
    if not all(isinstance(item, numbers.Number) for item in items):
        return give_up(recorder, "a legacy constructor gets data other than numbers", function, *args, **kwargs)
    recorder.specialize(items)
    return function(*concrete(args), **kwargs)
