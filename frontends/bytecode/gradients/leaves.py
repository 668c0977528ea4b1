"""Tensors that are made to require grad inside the function, as a frozen embedding is before a checkpoint."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from sferic.frontends.bytecode.intercepts import DECLINE, intercept
from sferic.ir.autograd import leaf

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter


@intercept(Tensor.requires_grad_)
def _require_grad(vm: Interpreter, tensor: Tensor, /, requires_grad: bool = True) -> Any:
    recorder = vm.recorder
    value = recorder.value(tensor)
    if value is None or requires_grad is not True or tensor.requires_grad or recorder.is_input(tensor):
        return DECLINE
    with recorder.paused():
        tensor.requires_grad_()
    recorder.append(leaf, (value,), [tensor], like=[value])
    return tensor
