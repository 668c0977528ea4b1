"""The private torch names that tell what a tensor is, or what its history holds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

from sferic.ir._torch import private, retains_graph
from sferic.ir.errors import ALREADY_FREED

T = TypeVar("T", bound=torch.Tensor)


TensorBase: Any = private("torch._C:TensorBase")
LEGACY_TENSOR_TYPE: type = type(torch.FloatTensor)
leaves_of: Callable[[Any], list[Any]] = private("torch.utils._pytree:tree_leaves")

_creation_meta = private("torch._C:_autograd._get_creation_meta")
_set_creation_meta = private("torch._C:_autograd._set_creation_meta")
_CreationMeta = private("torch._C:_autograd.CreationMeta")

# Sharing torch's own mark means that a library which marks its caches for `torch.compile` has marked them for us.
_MARK = "_dynamo_static_input_type"


def mark_static(tensor: T) -> T:
    """Say that the same tensor will be passed again and again, as a preallocated cache is. Returns the tensor.

    A CUDA graph then reads and writes it where it lies, and never copies it. Parameters and buffers need no mark.
    Mark a tensor before the first call that uses it. If it moves after all, the graph is captured again.
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"mark_static takes a tensor, not {type(tensor).__name__}")
    vars(tensor).setdefault(_MARK, "unguarded")
    return tensor


def is_static(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or getattr(tensor, _MARK, None) is not None


_PACKED_WEIGHTS = ("__torch__.torch.classes.quantized.", "__torch__.torch.classes.rnn.")


def is_graph_object(thing: Any) -> bool:
    """Whether it is a generator, or a quantised layer's packed weight. An op may change any other `ScriptObject`."""
    if type(thing) is torch.ScriptObject:
        return bool(thing._type().qualified_name().startswith(_PACKED_WEIGHTS))  # type: ignore[attr-defined,unused-ignore]
    return type(thing) is torch.Generator


def identity_of(thing: object) -> int:
    """As `id`, but the same for all wrappers of one such object: the dispatcher makes a new one for each op."""
    if type(thing) is torch.ScriptObject and is_graph_object(thing):
        return hash(thing)
    return int(thing._cdata) if type(thing) is torch.Generator else id(thing)  # type: ignore[attr-defined]


def is_own_leaf(tensor: torch.Tensor) -> bool:
    """`is_leaf`, but false for a view that was taken with grad mode off from a tensor that requires grad."""
    return not (tensor._base is not None and tensor._base.requires_grad) and tensor.is_leaf


def view_origin(tensor: torch.Tensor) -> str | None:
    """How a view was taken, which decides whether autograd allows a write to it. None for any other tensor."""
    return None if tensor._base is None else str(_creation_meta(tensor).name)


def with_view_origin(tensor: torch.Tensor, origin: str) -> torch.Tensor:
    """The tensor, or a view of it, to which autograd allows the writes that it allows to a view of this origin."""
    if tensor._base is None and origin != "DEFAULT":
        tensor = tensor.view_as(tensor)
    if tensor._base is not None:
        _set_creation_meta(tensor, getattr(_CreationMeta, origin))
    return tensor


def is_untracked_view(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a view that was taken with grad mode off."""
    return view_origin(tensor) in ("NO_GRAD_MODE", "INFERENCE_MODE")


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    return tensor._is_zerotensor()


# --- Autograd's nodes


def nodes_since(mark: torch.Tensor, results: list[torch.Tensor]) -> set[Any]:
    """The autograd nodes in the results' history that are newer than that of `mark`."""
    start, found = mark.grad_fn._sequence_nr(), set()  # type: ignore[union-attr]
    pending: list[Any] = [result.grad_fn for result in results]
    while pending:
        node = pending.pop()
        if node is not None and node not in found and node.next_functions and node._sequence_nr() > start:
            found.add(node)
            pending += [following for following, _ in node.next_functions]
    return found


def saves_number(result: torch.Tensor) -> bool:
    """Whether the result's op has saved a Python number as a tensor, which saved-tensor hooks never see."""
    saved = getattr(result.grad_fn, "_raw_saved_other", None)
    return saved is not None and saved.data is not None


TENSOR_HOOKS, ACCUMULATION_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"
_Accumulator = private("torch._C:_functions.AccumulateGrad")
_unhooked: dict[int, set[int]] = {}  # the ids of the leaves that had no such hook, by the number of hooks ever hung


def leaf_of(node: Any) -> torch.Tensor | None:
    """The leaf whose gradient an autograd node accumulates, if it is such a node."""
    return node.variable if type(node) is _Accumulator else None


def has_accumulator_hooks(*leaves: torch.Tensor) -> bool:
    """Whether Python code has hung a hook on the node of any of these leaves. Only hanging another tells."""
    known = _unhooked.get(RemovableHandle.next_id, set())
    if known.issuperset(map(id, leaves)):
        return False
    with torch.enable_grad():
        nodes = [get_gradient_edge(leaf).node for leaf in leaves if leaf.requires_grad and id(leaf) not in known]
    for register in (register for node in nodes for register in (node.register_hook, node.register_prehook)):
        with register(len) as handle:
            if len(handle.hooks_dict_ref() or ()) > 1:
                return True
    _unhooked.clear()
    _unhooked[RemovableHandle.next_id] = known.union(map(id, leaves))
    return False


_VIEW_WRITE = "torch::autograd::CopySlices"


def watch_release(node: Any) -> None:
    """The node of a write to a view doesn't show that a backward has freed it, so have it leave a note."""
    if node.name() == _VIEW_WRITE:
        notes = node.metadata
        node.register_prehook(lambda _: None if retains_graph() else notes.update(is_freed=True))


def why_node_raises(node: Any) -> str | None:
    """The error of an autograd node whose saved tensors are freed or overwritten."""
    if node.name() == _VIEW_WRITE and node.metadata.get("is_freed"):
        return ALREADY_FREED
    try:
        for name in (name for name in dir(type(node)) if name.startswith("_raw_saved_")):
            saved = getattr(node, name)
            if type(saved) is not tuple and (saved.data is None or saved.unpack_hook is None):
                getattr(node, name.removeprefix("_raw"))
    except RuntimeError as error:
        return str(error)
    return None


SELECTIVE_CONTEXTS = [private(f"torch.utils.checkpoint:_{name}TorchDispatchMode") for name in ("Caching", "Cached")]
EARLY_STOP = "_enable_checkpoint_early_stop"  # in `torch.utils.checkpoint`: None, or what overrides each `early_stop`


def checkpoint_decorators() -> list[Any]:
    """What `checkpoint` calls as `(function, args, kwargs, **options)` when it is a decorator, if it can be one."""
    from torch.utils import checkpoint

    return [checkpoint._checkpoint_impl] if hasattr(checkpoint, "_checkpoint_impl") else []
