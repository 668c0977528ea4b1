"""The private names that the bridge to torch's autograd needs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sferic.ir.private import find

set_grad_enabled: Callable[[bool], None] = find("torch._C:_set_grad_enabled")
any_autocast: Callable[[], bool] = find("torch._C:_is_any_autocast_enabled")
without_autocast: Callable[[], Any] = find("torch._C:_DisableAutocast")

# Of the backward pass that is running: its number, and whether it has `retain_graph` set.
backward_number: Callable[[], int] = find("torch._C:_current_graph_task_id")
retains_graph: Callable[[], bool] = find("torch._C:_autograd._get_current_graph_task_keep_graph")

_top_hooks = find("torch._C:_autograd._top_saved_tensors_default_hooks")
_has_storage = find("torch._C:_has_storage")


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's numbers are simply what its memory holds: it is not sparse, batched, lazy or a subclass."""
    if type(tensor) is not Tensor and type(tensor) is not torch.nn.Parameter:
        return False
    return _has_storage(tensor) and not (tensor._is_zerotensor() or tensor.is_neg() or tensor.is_conj())


def version(tensor: Tensor) -> int:
    """A number that grows with each write. Inference tensors have none, and can't be written to here."""
    return 0 if tensor.is_inference() else tensor._version


def release_saved_tensors(ctx: Any) -> None:
    """Drop a node's saved tensors before its backward returns, unless the graph is retained."""
    ctx.maybe_clear_saved_tensors()


def active_checkpoint() -> tuple[object, object | None] | None:
    """The innermost non-reentrant checkpoint that collects saved tensors now, and its recomputation if this is one."""
    hooks = _top_hooks(True)
    if hooks is None or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return None
    pack = getattr(hooks[0], "__wrapped__", hooks[0])
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents(), pack
    return (cells["frame"].cell_contents, None) if "frame" in cells else None


def checkpoint_decorators() -> list[Any]:
    """What `checkpoint` calls as `(function, args, kwargs, **options)` when it is a decorator, if it can be one."""
    from torch.utils import checkpoint

    return [checkpoint._checkpoint_impl] if hasattr(checkpoint, "_checkpoint_impl") else []
