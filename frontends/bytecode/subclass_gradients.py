"""Gradients that are wrapper subclasses, in a backward that the call itself runs.

The graph can't derive these, so every op that makes one is recorded as it runs: those of torch's formulas by
`rules/torch_dispatch.py`, and here those of the engine itself, which seeds and sums them.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from sferic.frontends._torch.subclasses import BelowAutograd
from sferic.frontends.bytecode.interpreter import Interpreter
from sferic.frontends.recording.formulas import EagerBackward
from sferic.frontends.recording.wrappers import is_wrapper_subclass, tensors_in
from sferic.ir.ops.autograd import CustomContext


class EngineWatch:
    """Records the engine's own ops on wrappers. It is off while the engine calls Python code."""

    def __init__(self, vm: Interpreter) -> None:
        self.is_on = False
        # It is one object throughout, since the engine puts it back after each node.
        self._mode = BelowAutograd(functools.partial(_record, vm))

    @contextmanager
    def switched(self, on: bool) -> Iterator[None]:
        was_on = self.is_on
        self._switch(on)
        try:
            yield
        finally:
            self._switch(was_on)

    def _switch(self, on: bool) -> None:
        if on and not self.is_on:
            self._mode.__enter__()
        elif self.is_on and not on:
            self._mode.__exit__()
        self.is_on = on


def _record(
    vm: Interpreter, overload: Any, classes: Sequence[type], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    recorder = vm.recorder
    if overload is torch.ops.aten.detach.default and not recorder.knows(args[0]):  # it unpacks a saved result
        return overload(*args, **kwargs)
    # A wrapper's gradients may be plain.
    is_sum = overload is torch.ops.aten.add.Tensor and all(map(recorder.knows, tensors_in(args)))
    return recorder.record(overload, args, kwargs) if classes or is_sum else overload(*args, **kwargs)


def saves_wrappers(context: CustomContext) -> bool:
    """Whether the graph has saved other values than the real node."""
    return context._sferic_function is EagerBackward or any(map(is_wrapper_subclass, context.saved_tensors))


def as_accumulated(vm: Interpreter, leaf: Tensor, grad: Tensor) -> Any:
    """The first gradient of a leaf, in memory of its own and with the leaf's strides."""
    strides = vm.call(Tensor.stride, (leaf,))
    if vm.call(Tensor.stride, (grad,)) == strides:
        return vm.call(Tensor.clone, (grad,))
    return vm.call(Tensor.copy_, (vm.call(Tensor.new_empty_strided, (grad, vm.getattr(leaf, "shape"), strides)), grad))
