"""Gradient hooks on tensors.

The tensor becomes an output of the graph, and later calls hang the hook on that. So the hook stays Python, and runs
when eager would run it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sferic.frontends.bytecode.intercepts import intercept
from sferic.ir.autograd import observe

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter


@intercept(Tensor.register_hook)
def _register_hook(vm: Interpreter, tensor: Tensor, /, hook: Callable[..., Any]) -> Any:
    recorder = vm.recorder
    value = recorder.value(tensor)
    with recorder.paused(), torch.enable_grad():
        handle = tensor.register_hook(hook)
        alias = tensor.view_as(tensor) if value is not None and not recorder.is_input(tensor) else None
    if alias is not None:  # the hook belongs to the tensor as it is now, and it may yet be written to
        recorder.append(observe, (value,), [alias], like=[value])
    vm.defer(Tensor.register_hook, tensor if alias is None else alias, hook, counted=False)
    return handle


@intercept(Tensor.retain_grad)
def _retain_grad(vm: Interpreter, tensor: Tensor, /) -> None:
    vm.recorder.value(tensor)
    with vm.recorder.paused():
        tensor.retain_grad()
    vm.defer(Tensor.retain_grad, tensor, counted=False)
