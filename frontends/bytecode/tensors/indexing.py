"""Indexing, lowered to ops by us.

Torch's own lowering looks at the real sizes (it skips a slice that covers its axis) and reads a tensor that stands for
an int, and it would leave no trace of either. Whatever is unusual or wrong is left to torch, with its sizes pinned.
Methods are taken from `TensorBase`, since eager's indexing wouldn't call a user's replacement.
"""

from __future__ import annotations

import numbers
import operator
from typing import Any

import torch

from sferic.frontends._torch import TensorBase
from sferic.frontends.bytecode.tensors.literals import construct, leaves
from sferic.frontends.bytecode.tensors.rules import give_up, performs, performs_on_tensors
from sferic.frontends.recording import Recorder, concrete, is_symbolic

aten = torch.ops.aten

_MASKS = (torch.bool, torch.uint8)
_INDICES = (torch.int64, torch.int32)


@performs_on_tensors(operator.getitem)
@performs(TensorBase.__getitem__)
def _get(recorder: Recorder, function: Any, tensor: torch.Tensor, index: Any, /) -> Any:
    lowered = _lower(recorder, tensor, index)
    if lowered is None:
        return _leave_to_torch(recorder, function, tensor, index)
    view, indices = lowered
    if indices:
        return aten.index.Tensor(view, indices)
    return aten.alias.default(view) if view is tensor else view


@performs_on_tensors(operator.setitem)
@performs(TensorBase.__setitem__)
def _set(recorder: Recorder, function: Any, tensor: torch.Tensor, index: Any, value: Any, /) -> Any:
    is_number = is_symbolic(value) or type(value) in (int, float, bool)
    lowered = _lower(recorder, tensor, index) if is_number or isinstance(value, torch.Tensor) else None
    if lowered is None:
        return _leave_to_torch(recorder, function, tensor, index, value)
    view, indices = lowered
    if is_number:
        if indices:
            aten.index_put_.default(view, indices, torch.full((), value, dtype=view.dtype, device=view.device))
        else:
            TensorBase.fill_(view, value)
        return None
    # The value may have more axes than its place, if the extra ones are leading and of size 1.
    while value.ndim > (0 if indices else view.ndim) and _is_one(recorder.shape(value)[0]):
        value = TensorBase.squeeze(value, 0)
    if indices:
        aten.index_put_.default(view, indices, value)
    elif value.ndim <= view.ndim and all(map(_fills, reversed(concrete(value.shape)), reversed(view.shape))):
        TensorBase.copy_(view, value)
    else:
        _leave_to_torch(recorder, function, tensor, index, value)
    return None


def _is_one(size: Any) -> bool:
    return type(size) is int and size == 1


def _fills(size: int, place: int) -> bool:
    return size in (1, place)


def _leave_to_torch(recorder: Recorder, function: Any, tensor: torch.Tensor, index: Any, *value: Any) -> Any:
    items = index if isinstance(index, tuple) else (index,)
    for item in (*items, *value):
        plain = item is None or item is Ellipsis or isinstance(item, slice | torch.Tensor)
        if not plain and not all(isinstance(leaf, numbers.Number) for leaf in leaves(item)):
            reason = f"a tensor is indexed with, or assigned, this {type(item).__name__}"
            return give_up(recorder, reason, function, tensor, index, *value)
    try:
        return function(*recorder.specialize((tensor, index, *value)))
    except IndexError:
        if any(isinstance(item, torch.Tensor) for item in items):
            recorder.fail("an index is out of range", transient=True)
        raise


def _lower(recorder: Recorder, tensor: torch.Tensor, index: Any) -> tuple[torch.Tensor, list[Any]] | None:
    """The view that ints, slices and None select, and the tensors that then index it. None: leave it to torch."""
    if type(index) is list and not all(isinstance(item, int) for item in index):
        return None  # torch may take it for a tuple
    items = [_normalize(recorder, item, tensor) for item in (index if type(index) is tuple else (index,))]
    if any(item is NotImplemented for item in items) or sum(item is Ellipsis for item in items) > 1:
        return None
    skipped = tensor.ndim - sum(map(_axes_taken, items))
    if skipped < 0:
        return None
    view, axis, covered = tensor, 0, 0
    indices: list[Any] = []
    for item in items:
        if item is Ellipsis:
            axis += skipped
        elif item is None:
            view, axis = TensorBase.unsqueeze(view, axis), axis + 1
        elif type(item) is slice:
            if item.start is not None or item.stop is not None or item.step != 1:
                view = aten.slice.Tensor(view, axis, item.start, item.stop, item.step)
            axis += 1
        elif isinstance(item, torch.Tensor):
            indices += [None] * (axis - covered) + [item]
            axis = covered = axis + _axes_taken(item)
        else:
            size = recorder.shape(view)[axis]
            if not (item < size if item >= 0 else item >= -size):
                return None
            view = TensorBase.select(view, axis, item)
    return view, indices


def _axes_taken(item: Any) -> int:
    if isinstance(item, torch.Tensor) and item.dtype in _MASKS:
        return item.ndim
    return 0 if item is None or item is Ellipsis else 1


def _normalize(recorder: Recorder, item: Any, tensor: torch.Tensor) -> Any:
    """One of None, ..., an int, a slice of ints with a positive step, a tensor with axes, or NotImplemented."""
    if item is None or item is Ellipsis:
        return item
    if type(item) is slice:
        start, stop, step = (
            None if end is None else _integer(recorder, end) for end in (item.start, item.stop, item.step)
        )
        if any(end is NotImplemented for end in (start, stop, step)):
            return NotImplemented
        step = 1 if step is None else recorder.specialize(step)
        return slice(start, stop, step) if step > 0 else NotImplemented
    if type(item) in (list, tuple, range) and all(map(_can_index, members := leaves(item))) and members:
        item = construct(recorder, torch.tensor, item, device=tensor.device)
    if isinstance(item, torch.Tensor) and recorder.value(item) is not None and item.ndim:
        return item if item.dtype in _MASKS or item.dtype in _INDICES else NotImplemented
    return _integer(recorder, item)


def _can_index(leaf: Any) -> bool:
    return isinstance(leaf, int) or (isinstance(leaf, torch.Tensor) and not leaf.ndim and leaf.dtype in _INDICES)


def _integer(recorder: Recorder, item: Any) -> Any:
    if isinstance(item, torch.Tensor):
        is_integer = recorder.value(item) is not None and not item.ndim and item.dtype in _INDICES
        return recorder.item(item) if is_integer else NotImplemented
    if is_symbolic(item):
        return item if isinstance(item, int) else NotImplemented
    fits = type(item) is not bool and isinstance(item, numbers.Integral) and abs(int(item)) < 2**63
    return int(item) if fits else NotImplemented
