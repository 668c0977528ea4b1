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

# Of the backward pass that is running: whether it has `retain_graph` set, and whether it has no `inputs`.
retains_graph: Callable[[], bool] = find("torch._C:_autograd._get_current_graph_task_keep_graph")
runs_every_node: Callable[[], bool] = find("torch.autograd:_is_checkpoint_valid")

without_transforms: Callable[[], Any] = find("torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack")

_creation_meta = find("torch._C:_autograd._get_creation_meta")
_will_execute = find("torch._C:_will_engine_execute_node")
_unsafe_view = find("torch:ops.aten._unsafe_view.default")
_top_hooks = find("torch._C:_autograd._top_saved_tensors_default_hooks")
_has_storage = find("torch._C:_has_storage")


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's numbers are simply what its memory holds: it is not sparse, batched, lazy or a subclass."""
    if type(tensor) is not Tensor and type(tensor) is not torch.nn.Parameter:
        return False
    return _has_storage(tensor) and not is_lazy(tensor)


def is_lazy(tensor: Tensor) -> bool:
    return tensor._is_zerotensor() or tensor.is_neg() or tensor.is_conj()


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def is_untracked_view(tensor: Tensor) -> bool:
    """Whether the tensor is a view that was taken with grad mode off."""
    return tensor._base is not None and _creation_meta(tensor).name in ("NO_GRAD_MODE", "INFERENCE_MODE")


def history_of(tensor: Tensor) -> Tensor:
    """A tensor whose gradient goes to this one, and which keeps no memory alive that its history doesn't."""
    if tensor.is_leaf:
        return tensor
    handle: Tensor = _unsafe_view(tensor, tensor.shape)  # autograd takes it for no view, so it has no base to hold
    handle.data = torch.empty_strided(tensor.shape, (0,) * tensor.ndim, dtype=tensor.dtype, device=tensor.device)
    return handle


def will_run(node: Any) -> bool:
    """Whether the backward pass that is running needs a gradient for this node."""
    try:
        return bool(_will_execute(node))
    except RuntimeError:  # it refuses to speak of a leaf that `autograd.grad` asks for
        return True


def has_saved_tensor_hooks() -> bool:
    return _top_hooks(True) is not None


def saves_number(result: Tensor) -> bool:
    """Whether the result's op has saved a Python number as a tensor, which no saved-tensor hook is shown."""
    saved = getattr(result.grad_fn, "_raw_saved_other", None)
    return saved is not None and saved.data is not None


def unchecked_saved_tensors(ctx: Any) -> list[Tensor]:
    """What a node has saved without hooks, whether or not it has been written to."""
    return [saved.data for saved in ctx._raw_saved_tensors]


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
