"""Undoing a compiled call that can't finish, so that another variant, or eager, can run it from the start.

That is a *miss*: a check on data has failed, or an op has raised.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from sferic.ir._torch import set_version, version_of
from sferic.ir.errors import Miss, SfericError, is_interruption
from sferic.ir.graph import Node
from sferic.ir.inference import flatten_results
from sferic.ir.ops.memory import ViewPath, update_in_place, views_along
from sferic.ir.values import Value

RandomState = list[tuple[torch.Generator, Tensor]]
# For each write: (tensor, its version, restore, *saved), where `restore(tensor, *saved)` puts the old values back.
# Plain tuples, since every call of such a program makes them.
Backup = list[tuple[Any, ...]]


class Mismatch(SfericError):
    """`check=True` found a result that differs from eager's. Never taken for a miss."""


def default_generators(devices: Iterable[torch.device]) -> list[torch.Generator]:
    """Those of the CPU and of these devices."""
    others = [device for device in set(devices) if device.type not in ("cpu", "meta")]
    return [torch.default_generator, *(torch.get_device_module(d).default_generators[d.index or 0] for d in others)]


def save_random_state(candidates: Sequence[object]) -> RandomState:
    return [(generator, generator.get_state()) for generator in candidates if isinstance(generator, torch.Generator)]


def restore_random_state(state: RandomState) -> None:
    for generator, saved in state:
        generator.set_state(saved)


def backup_for(node: Node) -> Callable[..., Backup]:
    """The function that saves what a writing node will overwrite, given the node's arguments."""
    if node.op.packet in _PARTIAL:
        return _PARTIAL[node.op.packet]
    if len(node.writes) > 1:
        return lambda *args: [saved for at in node.writes for saved in _save_whole(args[at])]
    (at,) = node.writes
    target = node.args[at]
    if type(target) is Value and not target.ndim and target.device.type == "cpu":
        # `item` is cheaper than `clone`, and an optimizer has hundreds of such step counters.
        return lambda *args: [(args[at], version_of(args[at]), Tensor.fill_, args[at].item())]
    return lambda *args: _save_whole(args[at])


def _save_whole(targets: Tensor | Sequence[Tensor] | None) -> Backup:
    return [(x, version_of(x), Tensor.copy_, x.clone()) for x in flatten_results(targets) if x is not None]


def _save_rows(x: Tensor, dim: int, index: Tensor, *_: object) -> Backup:
    return [(x, version_of(x), Tensor.index_copy_, dim, index.long(), x.index_select(dim, index))]


def _save_filled(x: Tensor, dim: int, index: Tensor, *_: object) -> Backup:
    """Only `index_fill` counts negative indices from the end."""
    return _save_rows(x, dim, index % x.shape[dim]) if x.numel() > 1 else _save_whole(x)


def _save_scattered(x: Tensor, dim: int, index: Tensor, *_: object) -> Backup:
    return [(x, version_of(x), Tensor.scatter_, dim, index, x.gather(dim, index))]


def _save_indexed(x: Tensor, indices: Sequence[Tensor | None], *_: object) -> Backup:
    return [(x, version_of(x), torch.ops.aten.index_put_.default, indices, torch.ops.aten.index.Tensor(x, indices))]


def _save_view(x: Tensor, value: Tensor, path: ViewPath) -> Backup:
    return [(x, version_of(x), update_in_place, views_along(x, path)[-1].clone(), path)]


# The writes that touch few elements of what may be a large cache. Only those are saved.
_PARTIAL: dict[str, Callable[..., Backup]] = {
    "aten.index_add_": _save_rows,
    "aten.index_copy_": _save_rows,
    "aten.index_reduce_": _save_rows,
    "aten.scatter_": _save_scattered,
    "aten.scatter_add_": _save_scattered,
    "aten.scatter_reduce_": _save_scattered,
    "aten.index_fill_": _save_filled,
    "aten.index_put_": _save_indexed,
    "memory.update_": _save_view,
}


def take_back(error: Exception, state: RandomState, writes: Sequence[tuple[Any, ...]] = ()) -> Exception:
    """What to raise in place of `error`, once the random state is put back and the writes are undone."""
    # A checkpoint around the call ends its recomputation by raising from a saved-tensor hook.
    if isinstance(error, Mismatch) or type(error).__module__ == "torch.utils.checkpoint":
        return error
    restore_random_state(state)
    for target, version, restore, *saved in reversed(writes):
        restore(target.data, *saved)
        set_version(target, version)
    if is_interruption(error):
        return error
    # The traceback would keep the program's tensors alive, in a cycle with the frame that raises.
    return Miss(error.with_traceback(None))
