"""Assign a tensor's `data` or `requires_grad`. Either makes the tensor stand for another value of the graph."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from torch import Tensor

from sferic.frontends._torch.functorch import is_wrapper
from sferic.frontends._torch.tensors import TensorBase
from sferic.frontends.bytecode.kinds import TENSORS
from sferic.ir.ops.autograd import with_data

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter

_SET_DATA, _SET_FLAG = (vars(TensorBase)[name].__set__ for name in ("data", "requires_grad"))


def set_data(vm: Interpreter, tensor: Tensor, new: Any) -> None:
    """`tensor.data = new`. Later calls do that after the graph, so whoever else holds the old memory keeps it."""
    recorder = vm.recorder
    is_plain = all(type(each) in TENSORS and not is_wrapper(each) for each in (tensor, new))
    values = recorder.value((tensor, new)) if is_plain and not recorder.transforms.depth else None
    if values is None or not _can_take_data(vm, tensor, new):
        recorder.give_up("a tensor's `data` is set", _SET_DATA, tensor, new)
        return
    with recorder.paused():
        is_same = tensor.dtype == new.dtype and tensor.is_set_to(new)
    if is_same and recorder.root_of(values[0]) == recorder.root_of(values[1]):
        return  # the last step of `tensor.data += ...`
    data = recorder.attribute(new, "data")
    with recorder.paused():
        old = tensor.data
        _SET_DATA(tensor, new)
    contents = recorder.value(data)
    recorder.append(with_data, (contents, values[0]), [tensor], aliases=(0,), like=[contents])
    if recorder.is_input(tensor):
        vm.outside.add_effect(_SET_DATA, tensor, data)
        vm.outside.watch_version(tensor)
        if vm.outside.rehearsal:
            vm.outside.rehearsal.on_undo(("data", id(tensor)), _SET_DATA, tensor, old)


def _can_take_data(vm: Interpreter, tensor: Tensor, new: Tensor) -> bool:
    """The tensor keeps its history, which must still fit it, and through which all its gradient must still pass."""
    recorder = vm.recorder
    if _kind(tensor) != _kind(new):  # the guards are written from the inputs as the call leaves them
        return False
    if not tensor.requires_grad:
        return True
    if recorder.shape(tensor) != recorder.shape(new):
        return False
    if recorder.is_input(tensor) or tensor.is_leaf:
        return True
    value = recorder.value(tensor)
    readers = (node for node in recorder.builder.nodes if value in node.inputs)
    return not any(output.requires_grad for node in readers for output in node.outputs)


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.device, tensor.ndim, tensor.is_inference(), tensor.is_conj()


def set_requires_grad(vm: Interpreter, tensor: Tensor, flag: Any, setter: Any = _SET_FLAG) -> None:
    """`tensor.requires_grad = flag`, or whichever other `setter` the program has called."""
    recorder = vm.recorder
    before, flag = recorder.value(tensor), vm.outside.specialize(flag)
    was_tracked, is_input = tensor.requires_grad, recorder.is_input(tensor)
    if type(tensor) not in TENSORS and flag is not was_tracked and (is_input or was_tracked):
        recorder.give_up("the `requires_grad` of a tensor subclass is changed", setter, tensor, flag)
        return
    if is_input and flag is not was_tracked:
        vm.outside.attribute(tensor, "is_leaf")  # or torch raises
    setter(tensor, flag)
    if before is None or tensor.requires_grad is was_tracked or is_wrapper(tensor):
        return
    recorder.note_requires_grad(tensor, before)
    if is_input:
        if not (changed := vm.rule_state.setdefault(set_requires_grad, {})):
            vm.finalizers.append(functools.partial(_keep_last_flags, vm, changed))
        changed[id(tensor)] = tensor
        vm.outside.add_effect(_SET_FLAG, tensor, flag)
        if vm.outside.rehearsal:
            vm.outside.rehearsal.on_undo(("requires_grad", id(tensor)), _SET_FLAG, tensor, was_tracked)


def _keep_last_flags(vm: Interpreter, changed: dict[int, Tensor]) -> None:
    """The graph runs with each of these inputs requiring grad, so only those that end up frozen need an effect."""
    outside = vm.outside
    outside.effects[:] = [effect for effect in outside.effects if effect.function is not _SET_FLAG]
    for tensor in changed.values():
        if not tensor.is_leaf:
            vm.recorder.fail("an input is frozen, and then a write gives it a history")
        elif not tensor.requires_grad:
            outside.add_effect(_SET_FLAG, tensor, False)
