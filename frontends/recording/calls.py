"""Observing one real call of an op: what it writes, what its results alias, and what autograd saves of it."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from sferic.frontends._torch import saves_number
from sferic.frontends.recording.overloads import Arguments, OverloadInfo
from sferic.ir._torch import base_of, storage_of, version_of
from sferic.ir.inference import call_overload, flatten_results
from sferic.ir.operators import Op
from sferic.ir.saves import RESULT, SavedTensor
from sferic.ir.types import CPU


class ObservedCall:
    """Create it before the op runs, and query it afterwards. Positions are those of the schema."""

    def __init__(self, info: OverloadInfo, real: Sequence[Any], args: Arguments, tracking: bool) -> None:
        self.info = info
        self.real = real  # the arguments themselves
        self.args = args  # what stands for them in the graph
        self.tracking = tracking  # whether grad mode is on
        self.tensors: list[tuple[int, torch.Tensor]] = []
        for position, argument in enumerate(real):
            if isinstance(argument, torch.Tensor):
                self.tensors.append((position, argument))
            elif type(argument) is list:
                self.tensors += [(position, item) for item in argument if isinstance(item, torch.Tensor)]
        self._positions = {id(tensor): at for at, tensor in reversed(self.tensors)}
        may_resize = info.op.schema.is_out or not info.is_aten
        self._shapes = [tensor.shape for _, tensor in self.tensors] if may_resize else []
        # A custom op may write without saying so.
        is_trusted = info.is_aten or info.writes
        self._versions = [] if is_trusted else [version_of(tensor) for _, tensor in self.tensors]

    def is_argument(self, result: object) -> bool:
        return id(result) in self._positions

    def writes(self) -> tuple[int, ...]:
        """The positions of the arguments that the op wrote to."""
        if not self._versions:
            return tuple(at for at in self.info.written(self.args) if self.args[at] is not None)
        pairs = zip(self.tensors, self._versions, strict=True)
        return tuple(sorted({at for (at, tensor), version in pairs if version_of(tensor) != version}))

    def resized(self) -> list[torch.Tensor]:
        return [tensor for (_, tensor), shape in zip(self.tensors, self._shapes, strict=False) if tensor.shape != shape]

    def ignores_a_gradient(self, results: Sequence[Any]) -> bool:
        """Whether autograd has linked the results to some of the arguments that require grad, but not to all."""
        tracked = [tensor for _, tensor in self.tensors if tensor.requires_grad]
        if len(tracked) < 2:
            return False
        wanted = {get_gradient_edge(tensor).node for tensor in tracked}
        pending = [item.grad_fn for item in results if isinstance(item, torch.Tensor) and item.grad_fn is not None]
        seen: set[Any] = set(pending)
        while pending:
            node = pending.pop()
            found = set() if node in wanted else {inner for inner, _ in node.next_functions if inner is not None} - seen
            seen |= found
            pending += found
        return bool(seen) and not wanted <= seen

    def aliases(self, results: Sequence[Any]) -> tuple[int | None, ...]:
        """For each result, the argument whose memory it shares. Empty if none does."""
        owners = {storage_of(tensor): at for at, tensor in reversed(self.tensors)}
        found = tuple(
            self._positions.get(id(item), owners.get(storage_of(item))) if isinstance(item, torch.Tensor) else None
            for item in results
        )
        return found if any(at is not None for at in found) else ()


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
