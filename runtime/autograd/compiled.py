"""A compiled piece of backward, as a node of torch's autograd graph that stands for many of eager's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from attrs import frozen
from torch import Tensor

from sferic.ir._torch import (
    any_autocast,
    history_of,
    runs_every_node,
    skip_dynamo_recursively,
    version_of,
    will_run,
    without_autocast,
)
from sferic.ir.autograd.markers import make_placeholder
from sferic.ir.ops.memory import grafted
from sferic.ir.regions import Wiring
from sferic.runtime._torch import (
    has_saved_tensor_hooks,
    is_plain,
    release_saved_tensors,
    retains_graph,
    unchecked_saved_tensors,
)
from sferic.runtime.autograd.replay import Replay, already_freed, modified_in_place

_MODIFIED = -1  # a version that no tensor has


@frozen
class CompiledPiece:
    wiring: Wiring
    run: Callable[[list[Any]], tuple[Any, ...]]
    replay: Replay

    def attach(self, slots: list[Any]) -> Any:
        edges = [slots[slot] for slot in self.wiring.edges]  # type: ignore[index]
        if not edges:  # the ops read a view that was taken with grad mode off: it requires grad, and passes none on
            results = [slots[slot] for slot in self.wiring.results]  # type: ignore[index]
            return [grafted(result, make_placeholder(*_type_of(result)).requires_grad_()) for result in results]
        aliases = {slot: _alias_of(slots[slot]) for slot, is_itself in self.wiring.shared if not is_itself}
        return Compiled.apply((self, slots, aliases, [history_of(edge) for edge in edges]), *edges)


class Compiled(torch.autograd.Function):
    """Its forward has already run."""

    @staticmethod
    def forward(ctx: Any, state: Any, *edges: Tensor) -> tuple[Tensor, ...]:
        piece, slots, aliases, histories = state
        wiring: Any = piece.wiring
        for slot in wiring.results:
            slots[slot] = slots[slot].detach()  # so that it is no view
        results = tuple([slots[slot] for slot in wiring.results])
        shared = [slots[slot] if is_itself else aliases[slot] for slot, is_itself in wiring.shared]
        ctx.save_for_backward(*[slots[slot] for slot in wiring.saved], *shared)
        ctx.set_materialize_grads(False)
        ctx.call = _Call(piece, slots, shared, histories)
        if len(results) > 1:
            ctx.types = [_type_of(result) for result in results]
        return results

    @staticmethod
    @skip_dynamo_recursively
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        given = [grad for grad in grads if grad is not None]
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        call = ctx.call
        if call is None:
            raise already_freed()
        piece, inputs = call.piece, call.unpack(ctx)
        is_partial = len(given) < len(grads)
        if (
            torch.is_grad_enabled()
            or not all(map(is_plain, given))
            or (torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled())
            or (any_autocast() and piece.replay.feels_autocast())
            or (is_partial and not piece.replay.is_covered(tuple([grad is not None for grad in grads])))
            or any(_type_of(inputs[at]) != kind for at, kind in call.swappable)
        ):
            return None, *piece.replay.pull_back(inputs + call.histories, grads, _wanted_edges(ctx, piece.replay))
        del call
        release_saved_tensors(ctx)
        inputs += grads
        for at, (shape, dtype, device) in enumerate(ctx.types, start=-len(grads)) if is_partial else ():
            if inputs[at] is None:
                inputs[at] = torch.zeros(shape, dtype=dtype, device=device)
        if any_autocast():
            with without_autocast():
                found = list(piece.run(inputs))
        else:
            found = list(piece.run(inputs))
        for at in piece.wiring.unreached:
            found.insert(at, None)
        return None, *found


class _Call:
    """What one call of a piece keeps besides its saved tensors. Positions are those of its backward's inputs."""

    __slots__ = ("has_hooks", "held", "histories", "kept", "others", "piece", "spent", "swappable", "versions")

    def __init__(self, piece: CompiledPiece, slots: list[Any], shared: list[Tensor], histories: list[Tensor]) -> None:
        wiring = piece.wiring
        self.piece = piece
        self.histories = histories
        self.others = [slots[slot] for slot in wiring.others]
        self.held: list[Tensor] = []
        self.has_hooks = has_saved_tensor_hooks()  # then eager checks no version
        self.kept: Sequence[Tensor] | None = None  # the saved tensors, once torch has let go of them
        self.spent = 0  # as bits, the edges whose way has been freed
        first = len(wiring.others) + len(wiring.saved)
        self.versions = {at: version_of(tensor) for at, tensor in enumerate(shared, start=first)}
        # Kernels trust sizes, which `tensor.data = other` can change.
        self.swappable = [(first + at, _type_of(shared[at])) for at, entry in enumerate(wiring.shared) if entry[1]]
        for at, (slot, is_itself, writes) in enumerate(wiring.held, start=first + len(shared)):
            tensor = slots[slot]
            self.held.append(tensor if is_itself else tensor.detach())
            self.swappable.append((at, _type_of(tensor)))
            if writes is not None and not self.has_hooks:
                self.versions[at] = version_of(tensor) + writes

    def unpack(self, ctx: Any) -> list[Any]:
        """The backward's inputs. Raises, and frees, as the ops would that eager runs in this pass."""
        replay, tensors, is_checked = self.piece.replay, self.kept, False
        if tensors is None:
            try:
                tensors, is_checked = ctx.saved_tensors if self._has_saved() else (), True
            except RuntimeError as error:
                if runs_every_node() or "modified by an inplace operation" not in str(error):
                    raise
                tensors = unchecked_saved_tensors(ctx)
        inputs = [*self.others, *tensors, *self.held]
        modified = set()
        if self.held or not is_checked:
            first = len(inputs) - len(self.held) if is_checked else 0
            modified = {at for at, old in self.versions.items() if at >= first and version_of(inputs[at]) != old}
        if modified or self.spent or (replay.overwrites and not self.has_hooks):
            self._require_intact(_wanted_edges(ctx, replay), modified)
        if replay.saves and not retains_graph():
            self._free(ctx, tensors, inputs, modified)
        return inputs

    def _has_saved(self) -> bool:
        return bool(self.piece.wiring.saved or self.piece.wiring.shared)

    def _require_intact(self, wanted: int, modified: set[int]) -> None:
        for saver in reversed(self.piece.replay.savers):
            if not saver.edges & wanted:
                continue
            if saver.edges & self.spent:
                raise already_freed()
            if saver.overwritten and not self.has_hooks:
                raise modified_in_place(saver.overwritten)
            for at in modified.intersection(saver.shared):
                raise modified_in_place(saver.shared[at])

    def _free(self, ctx: Any, tensors: Sequence[Tensor], inputs: list[Any], modified: set[int]) -> None:
        replay = self.piece.replay
        if not runs_every_node() and replay.is_separable:
            self.spent |= _wanted_edges(ctx, replay)
            if any(not saver.edges & self.spent for saver in replay.savers):
                # A result's history is this node, which must not hold itself.
                self.kept = [tensor.detach() if tensor.grad_fn is ctx else tensor for tensor in tensors]
                self.versions = {at: _MODIFIED if at in modified else version_of(inputs[at]) for at in self.versions}
                return
        ctx.call = None


def _alias_of(tensor: Tensor) -> Tensor:
    """Saved-tensor hooks know a weight by the base of its view, as in eager."""
    return tensor.view_as(tensor) if type(tensor) is torch.nn.Parameter else tensor.detach()


def _wanted_edges(ctx: Any, replay: Replay) -> int:
    if runs_every_node():
        return replay.all_edges
    return sum(will_run(node) << bit for bit, (node, _) in enumerate(ctx.next_functions) if node is not None)


def _type_of(tensor: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return tensor.shape, tensor.dtype, tensor.device
