"""What one real call of an op did to its arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from sferic.frontends.recording.traits import Arguments, Traits
from sferic.ir._torch import storage_of, version_of


class ObservedCall:
    """Create it before the op runs, and query it afterwards. Positions are those of the schema."""

    def __init__(self, traits: Traits, real: Sequence[Any], args: Arguments, tracking: bool) -> None:
        self.traits = traits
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
        may_resize = traits.op.schema.is_out or not traits.is_aten
        self._shapes = [tensor.shape for _, tensor in self.tensors] if may_resize else []
        # A custom op may write without saying so.
        is_trusted = traits.is_aten or traits.writes
        self._versions = [] if is_trusted else [version_of(tensor) for _, tensor in self.tensors]

    def is_argument(self, result: object) -> bool:
        return id(result) in self._positions

    def writes(self) -> tuple[int, ...]:
        """The positions of the arguments that the op wrote to."""
        if not self._versions:
            return tuple(at for at in self.traits.written(self.args) if self.args[at] is not None)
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
