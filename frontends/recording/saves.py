"""Finding out which tensors eager saves for an op's backward."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sferic.ir._torch import base_of, saves_number, storage_of
from sferic.ir.inference import call_overload, flatten_results
from sferic.ir.operators import Op
from sferic.ir.saves import RESULT, SavedTensor
from sferic.ir.types import CPU


class _Operand(NamedTuple):
    argument: int  # or RESULT
    item: int
    tensor: Tensor


def observe_saves(op: Op, args: Sequence[Any], writes: Collection[int]) -> tuple[SavedTensor, ...]:
    """Run an op once more under a saved-tensor hook. It gets the real tensors, since their layouts matter."""
    arguments: list[_Operand] = []

    def without_history(argument: Any, at: int, item: int = 0) -> Any:
        if type(argument) in (list, tuple):
            return [without_history(each, at, item) for item, each in enumerate(argument)]
        if not isinstance(argument, Tensor):
            return None if isinstance(argument, torch.Generator) else argument
        leaf = argument.detach().requires_grad_() if argument.requires_grad else argument.detach()
        arguments.append(_Operand(at, item, leaf.clone() if at in writes else leaf))
        return arguments[-1].tensor

    args = [without_history(argument, at) for at, argument in enumerate(args)]
    device = next((tensor.device for *_, tensor in arguments if tensor.device.type not in ("cpu", "meta")), None)
    draws = torch.random.fork_rng([device] if device else [], op.schema.random, device_type=(device or CPU).type)
    packed: list[Tensor] = []
    with draws, torch.autograd.graph.saved_tensors_hooks(packed.append, _never_unpacked):
        results = flatten_results(call_overload(op, args))
    outputs = [_Operand(RESULT, item, result) for item, result in enumerate(results) if isinstance(result, Tensor)]
    saves = [_identify(tensor, outputs + arguments) for tensor in packed]
    packed.clear()  # a result's history holds the hook, and so this list
    if not saves and any(saves_number(output.tensor) for output in outputs):
        return (SavedTensor(None),)
    return tuple(dict.fromkeys(saves))


def _never_unpacked(packed: None) -> Tensor:
    raise AssertionError("nothing goes backward through an op that was only run to be observed")


def _identify(saved: Tensor, operands: list[_Operand]) -> SavedTensor:
    for at, item, tensor in operands:
        if tensor is saved or tensor is base_of(saved):
            return SavedTensor(at, item, is_itself=tensor is saved and at != RESULT)
    aliases = (SavedTensor(at, item) for at, item, tensor in operands if storage_of(tensor) == storage_of(saved))
    return next(aliases, SavedTensor(None))
