"""Taking back a compiled call that can't finish."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sferic.ir.errors import CheckFailed, SfericError, is_interruption
from sferic.ir.graph import Node
from sferic.ir.inference import flatten_results
from sferic.ir.memory.paths import Path, update_in_place, views_along
from sferic.ir.private.recording import set_version, version_of

RandomState = list[tuple[torch.Generator, Tensor]]
Undo = Callable[[], object]


class Miss(SfericError):
    """The program stopped, and left nothing changed. `error` is what an op raised, or None if a check failed."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(str(cause))
        self.error = None if isinstance(cause, CheckFailed) else cause


class Mismatch(SfericError):
    """`check=True` found a result that differs from eager's. Never taken for a miss."""


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    module = torch.get_device_module(device)
    generator: torch.Generator = module.default_generators[device.index or 0]
    return generator


def save_random_state(candidates: Sequence[object]) -> RandomState:
    return [(generator, generator.get_state()) for generator in candidates if isinstance(generator, torch.Generator)]


def restore_random_state(state: RandomState) -> None:
    for generator, saved in state:
        generator.set_state(saved)


def backup_for(node: Node) -> Callable[..., Undo]:
    """The function that takes a writing node's arguments before it runs, and gives the way to undo its write."""
    if node.op.packet in _PARTIAL:
        return _PARTIAL[node.op.packet]
    return lambda *args: _save_whole(flatten_results([args[at] for at in node.writes]))


def _undo(target: Tensor, write: Callable[[Tensor], object]) -> Undo:
    version = version_of(target)

    def undo() -> None:
        write(target.data)
        set_version(target, version)

    return undo


def _save_whole(targets: Sequence[Tensor | None]) -> Undo:
    def save(target: Tensor) -> Undo:
        if not target.ndim and target.is_cpu:  # counters, which an optimizer has by the hundred
            number = target.item()
            return _undo(target, lambda x: x.fill_(number))
        old = target.clone()
        return _undo(target, lambda x: x.copy_(old))

    steps = [save(target) for target in targets if target is not None]
    return steps[0] if len(steps) == 1 else lambda: [step() for step in steps]


def _save_rows(target: Tensor, dim: int, index: Tensor, *_: object) -> Undo:
    old = target.index_select(dim, index)
    return _undo(target, lambda x: x.index_copy_(dim, index.long(), old))


def _save_filled(target: Tensor, dim: int, index: Tensor, *_: object) -> Undo:
    """Only `index_fill` counts negative indices from the end."""
    return _save_rows(target, dim, index % target.shape[dim]) if target.numel() > 1 else _save_whole([target])


def _save_scattered(target: Tensor, dim: int, index: Tensor, *_: object) -> Undo:
    old = target.gather(dim, index)
    return _undo(target, lambda x: x.scatter_(dim, index, old))


def _save_indexed(target: Tensor, indices: Sequence[Tensor | None], *_: object) -> Undo:
    old = torch.ops.aten.index.Tensor(target, indices)
    return _undo(target, lambda x: torch.ops.aten.index_put_.default(x, indices, old))


def _save_view(target: Tensor, value: Tensor, path: Path) -> Undo:
    old = views_along(target, path)[-1].clone()
    return _undo(target, lambda x: update_in_place(x, old, path))


# The writes that touch few elements of what may be a large cache. Only those are saved.
_PARTIAL: dict[str, Callable[..., Undo]] = {
    **dict.fromkeys(("aten.index_add_", "aten.index_copy_", "aten.index_reduce_"), _save_rows),
    **dict.fromkeys(("aten.scatter_", "aten.scatter_add_", "aten.scatter_reduce_"), _save_scattered),
    "aten.index_fill_": _save_filled,
    "aten.index_put_": _save_indexed,
    "memory.update_": _save_view,
}


def take_back(error: Exception, state: RandomState, writes: Sequence[Undo] = ()) -> Exception:
    """What to raise in place of `error`, once the random state is put back and the writes are undone."""
    # A checkpoint around the call ends its recomputation by raising from a saved-tensor hook.
    if isinstance(error, Mismatch) or type(error).__module__ == "torch.utils.checkpoint":
        return error
    restore_random_state(state)
    for undo in reversed(writes):
        undo()
    if is_interruption(error):
        return error
    # The traceback would keep the program's tensors alive, in a cycle with the frame that raises.
    return Miss(error.with_traceback(None))
