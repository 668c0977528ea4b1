"""The functions that read a tensor's sizes or strides, which they must give as symbolic numbers."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from sferic.frontends._torch import GROUP_BY_TYPE, INFER_SIZE, MESHGRID, TensorBase
from sferic.frontends.bytecode.tensors.rules import natively, performs, performs_on_tensors, pinned
from sferic.frontends.recording import Recorder
from sferic.ir._torch import existing

aten = torch.ops.aten

_ORDERS = {torch.channels_last: (0, 2, 3, 1), torch.channels_last_3d: (0, 2, 3, 4, 1)}


@performs(TensorBase.size, aten.sym_size.int, aten.size.int)
def _size(recorder: Recorder, function: Any, tensor: torch.Tensor, /, dim: Any = None) -> Any:
    dim = recorder.specialize(dim)
    if dim is None:
        return torch.Size(recorder.shape(tensor))
    tensor.size(dim)  # for eager's error
    return recorder.shape(tensor)[dim]


@performs(TensorBase.stride, aten.sym_stride.int, aten.stride.int)
def _stride(recorder: Recorder, function: Any, tensor: torch.Tensor, /, dim: Any = None) -> Any:
    dim = recorder.specialize(dim)
    if dim is None:
        return recorder.strides(tensor)
    tensor.stride(dim)
    return recorder.strides(tensor)[dim]


@performs(TensorBase.numel, TensorBase.nelement, torch.numel, aten.sym_numel.default)
def _numel(recorder: Recorder, function: Any, /, input: torch.Tensor) -> Any:
    return math.prod(recorder.shape(input))


@performs(torch.Size.numel)
def _product(recorder: Recorder, function: Any, size: torch.Size, /) -> Any:
    return math.prod(size)


@performs_on_tensors(len)
@performs(torch.Tensor.__len__, TensorBase.__len__)
def _length(recorder: Recorder, function: Any, tensor: torch.Tensor, /) -> Any:
    function(tensor)
    return recorder.shape(tensor)[0]


@performs_on_tensors(iter)
@performs(torch.Tensor.__iter__)
def _iterate(recorder: Recorder, function: Any, tensor: torch.Tensor, /) -> Any:
    recorder.specialize(recorder.shape(tensor)[:1])
    return function(tensor)


@performs(TensorBase.is_contiguous, TensorBase.contiguous)
def _contiguous(recorder: Recorder, function: Any, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """These answer, or return their argument, from the strides alone: later calls must have the same answer."""
    result = function(tensor, *args, **kwargs)
    if recorder.value(tensor) is not None and recorder.value(tensor).type.symbols:
        order = _ORDERS.get(kwargs.get("memory_format"), range(tensor.ndim))  # type: ignore[arg-type]
        is_dense = len(order) == tensor.ndim and _is_dense(recorder.shape(tensor), recorder.strides(tensor), order)
        if not is_dense and (result is True or result is tensor):
            recorder.specialize(tensor)  # the strides in its type are not quite the real ones
    return result


def _is_dense(shape: Sequence[Any], strides: Sequence[Any], order: Sequence[int]) -> bool:
    expected = 1
    for axis in reversed(order):
        size = shape[axis]
        if (type(size) is not int or size != 1) and strides[axis] != expected and size != 1:
            return 0 in shape
        expected = expected * shape[axis]
    return True


@performs(*existing(TensorBase, "is_same_size"), torch.is_same_size)
def _same_size(recorder: Recorder, function: Any, /, input: torch.Tensor, other: torch.Tensor) -> bool:
    return recorder.shape(input) == recorder.shape(other)


@performs(GROUP_BY_TYPE)
def _group_by_type(recorder: Recorder, function: Any, lists: Any, /, *args: Any) -> Any:
    recorder.value(lists)
    return function(lists, *args)


@performs(torch.broadcast_tensors)
def _broadcast(recorder: Recorder, function: Any, /, *tensors: Any) -> Any:
    """The op's results are views of the members of a list, which no one node can say."""
    if not all(isinstance(tensor, torch.Tensor) for tensor in tensors) or not tensors:
        return pinned(recorder, function, *tensors)
    shapes = [recorder.shape(tensor) for tensor in tensors]
    common = _broadcast_shapes(recorder, None, *shapes)
    if common is None:
        return pinned(recorder, function, *tensors)
    return tuple(t if shape == common else t.expand(common) for t, shape in zip(tensors, shapes, strict=True))


@performs(MESHGRID)
def _meshgrid(recorder: Recorder, function: Any, tensors: Any, /, **options: Any) -> Any:
    with recorder.paused():
        function(tensors, **options)  # for eager's errors and warnings
    axes = list(range(len(tensors)))
    if options.get("indexing") == "xy":
        axes[:2] = axes[1::-1]
    shape = [math.prod(recorder.shape(tensors[axis])) for axis in axes]
    lines = [
        tensor.view([shape[at] if at == axis else 1 for at in range(len(axes))])
        for tensor, axis in zip(tensors, axes, strict=True)
    ]
    return tuple(line.expand(shape) for line in lines)


@performs(torch.broadcast_shapes, INFER_SIZE)
def _broadcast_shapes(recorder: Recorder, function: Any, /, *shapes: Any) -> Any:
    """Torch's own imports sympy. If the shapes don't agree, `function` raises eager's error, or else this is None."""
    listed = [tuple(shape) if isinstance(shape, tuple | list) else (shape,) for shape in shapes]
    common = [1] * max(map(len, listed), default=0)
    for shape in listed:
        for axis, size in enumerate(shape, len(common) - len(shape)):
            if type(common[axis]) is int and common[axis] == 1 and size >= 0:
                common[axis] = size
            elif (type(size) is not int or size != 1) and size != common[axis] and size != 1:
                if common[axis] != 1 or size < 0:
                    return function and pinned(recorder, function, *shapes)
                common[axis] = size
    return torch.Size(common)


performs_on_tensors(operator.contains)(natively)

# These are written in Python, and read nothing that isn't guarded.
performs(
    *existing(torch.Tensor, "__rsub__ __rtruediv__ __pow__ __rpow__ __floordiv__ __rfloordiv__ __rmod__ __contains__")
)(natively)
