"""The attributes that torch defines for tensors in C++."""

from __future__ import annotations

import math
from typing import Any

import torch

from sferic.frontends._torch import TensorBase
from sferic.frontends.bytecode.tensors.rules import give_up, performs
from sferic.frontends.recording import Recorder
from sferic.ir.ops.memory import unversioned

OUTSIDE: Any = object()  # the attribute belongs to the outside object, not to the tensor's place in the graph

_OF_THE_TYPE = ("dtype", "device", "layout", "ndim", "itemsize", "requires_grad", "names")
_OPS = ("T", "mT", "H", "mH", "real", "imag")
_OF_AUTOGRAD = ("grad", "_grad", "grad_fn", "is_leaf", "retains_grad", "grad_dtype", "_backward_hooks")


def read(recorder: Recorder, tensor: torch.Tensor, name: str) -> Any:
    if recorder.value(tensor) is None:
        return getattr(tensor, name)
    if name == "shape":
        return torch.Size(recorder.shape(tensor))
    if name == "data":
        with recorder.paused():
            data = tensor.data  # torch dispatches a `detach`, though writes to this one advance no version
        value = recorder.value(tensor)
        recorder.append(unversioned, (value,), [data], aliases=(0,), like=[value])
        return data
    if name == "nbytes":
        return math.prod(recorder.shape(tensor)) * tensor.itemsize
    if name in _OF_AUTOGRAD and recorder.is_input(tensor):
        return OUTSIDE
    value = getattr(tensor, name)
    is_known = name in _OF_THE_TYPE or name in _OPS or name.startswith("is_")
    if not is_known and not (name in _OF_AUTOGRAD and (value is None or value is False)):
        recorder.fail(f"a tensor's `{name}` is read")
    return value


def write(recorder: Recorder, tensor: torch.Tensor, name: str, value: Any) -> Any:
    if recorder.value(tensor) is not None:
        if name == "grad" and recorder.is_input(tensor):
            return OUTSIDE
        if name == "requires_grad" and _can_set_flag(recorder, tensor, value):
            return setattr(tensor, name, value)
        if name == "data" and _is_alias(recorder, tensor, value):
            return None  # the last step of `tensor.data += ...`
    return give_up(recorder, f"a tensor's `{name}` is set", setattr, tensor, name, value)


@performs(TensorBase.requires_grad_)
def _requires_grad(recorder: Recorder, function: Any, tensor: torch.Tensor, /, requires_grad: bool = True) -> Any:
    if _can_set_flag(recorder, tensor, requires_grad):
        return function(tensor, requires_grad)
    return give_up(recorder, "a tensor's `requires_grad` is changed", function, tensor, requires_grad)


def _can_set_flag(recorder: Recorder, tensor: torch.Tensor, flag: Any) -> bool:
    """The flag stays as it is, or makes a leaf of a tensor that the call has computed."""
    return flag is tensor.requires_grad or (flag is True and not recorder.is_input(tensor))


def _is_alias(recorder: Recorder, tensor: torch.Tensor, other: Any) -> bool:
    if not isinstance(other, torch.Tensor) or recorder.value(other) is None or recorder.is_input(other):
        return False
    with recorder.paused():
        return tensor.dtype == other.dtype and tensor.is_set_to(other)
