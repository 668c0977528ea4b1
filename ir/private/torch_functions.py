"""Torch's own callables and switches, by their private names, sorted by how a recording treats them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from sferic.ir.private import find
from sferic.ir.private.interpreter import OPERATOR_TYPES as OPERATOR_TYPES

_C: Any = torch._C
_functorch = find("torch._C:_functorch")
_DeviceContext = find("torch.utils._device:DeviceContext")
_function_modes = find("torch.overrides:_get_current_function_mode_stack")


def existing(owner: object, names: str) -> list[Any]:
    """Those of these attributes that this version of torch has."""
    return [getattr(owner, name) for name in names.split() if hasattr(owner, name)]


TensorBase: Any = find("torch._C:TensorBase")
OPERATOR_MODULES = [find(f"torch._C:_{name}") for name in ("VariableFunctions", "nn", "linalg", "special", "fft")]
LEGACY_TENSOR_TYPE: type = type(torch.FloatTensor)

HAS_TORCH_FUNCTION = existing(_C, "_has_torch_function _has_torch_function_unary _has_torch_function_variadic")
MESHGRID = find("torch._C:_VariableFunctions.meshgrid")
INFER_SIZE = find("torch._C:_infer_size")
GROUP_BY_TYPE = find("torch._C:_group_tensors_by_device_and_dtype")
SET_EVAL_FRAME = existing(find("torch._C:_dynamo.eval_frame"), "set_eval_frame")

# The result follows from the arguments' guarded types, or never changes in a process.
CONSTANT = [
    find("torch._ops:_Ops.__getattr__"),
    find("torch._ops:_OpNamespace.__getattr__"),
    find("torch._ops:OpOverloadPacket.__getattr__"),
    find("torch._C:_nn._parse_to"),
    *existing(_C, "_is_autocast_available _get_privateuse1_backend_name _get_accelerator"),
    *existing(_functorch, "is_batchedtensor is_legacy_batchedtensor is_functorch_wrapped_tensor"),
    *existing(
        find("torch._C:_functorch"), "is_gradtrackingtensor peek_interpreter_stack maybe_current_level unwrap_if_dead"
    ),
    *existing(torch, "_is_functional_tensor _is_zerotensor _use_cudnn_rnn_flatten_weight"),
]

# What these do shows in no result, so later calls leave them out.
UNOBSERVABLE = [
    *existing(_C, "_log_api_usage_once"),
    # An exported graph's assertions, whose arguments are guarded or checked already.
    *(op.default for op in existing(torch.ops.aten, "_assert_tensor_metadata _assert_scalar")),
    *(op.default for op in existing(torch.ops.aten, "sym_constrain_range sym_constrain_range_for_size")),
    *existing(torch.optim.Optimizer, "_cuda_graph_capture_health_check _accelerator_graph_capture_health_check"),
]

UNRECORDABLE = [
    *existing(TensorBase, "_is_view _make_subclass _make_wrapper_subclass _use_count _view_func _view_func_unsafe"),
    *existing(torch, "_from_blob"),
]

# Each setter, with the getter that takes all its arguments but the last.
GRAD_SWITCH = (find("torch._C:_set_grad_enabled"), torch.is_grad_enabled)
ATTENTION_SWITCHES = [
    (getattr(_C, f"_set_sdp_use_{name}"), find(f"torch._C:_get_{name}_sdp_enabled"))
    for name in ("flash", "mem_efficient", "math", "cudnn", "overrideable")
    if hasattr(_C, f"_set_sdp_use_{name}")
]

# What any graph may depend on, whether or not the function asks.
AMBIENT: list[tuple[Callable[..., Any], tuple[Any, ...]]] = [
    (torch.is_grad_enabled, ()),
    (torch.is_inference_mode_enabled, ()),
    (torch.get_default_dtype, ()),
    (find("torch._C:_is_any_autocast_enabled"), ()),
    (find("torch._C:_len_torch_dispatch_stack"), ()),
    (find("torch._C:_len_torch_function_stack"), ()),
    (find("torch._C:_are_functorch_transforms_active"), ()),
    (find("torch._C:_is_tracing"), ()),
    (getattr, (forward_ad, "_current_level")),
]
COUNT_DISPATCH_MODES: Callable[[], int] = find("torch._C:_len_torch_dispatch_stack")


def dynamo_bookkeeping() -> list[Any]:
    """The function with which Dynamo, once it has run, has `Module.__init__` note each new module in its tables."""
    tracker = getattr(sys.modules.get("torch._dynamo.mutation_guard"), "GenerationTracker", None)
    return [method.__func__ for method in existing(tracker, "tag")]


def default_devices() -> tuple[torch.device | None, ...]:
    """For each active function mode, the default device that it sets, or None if it is of another kind."""
    modes = _function_modes()
    return tuple(mode.device if type(mode) is _DeviceContext else None for mode in modes)


def active_transform() -> str | None:
    """The name of whatever is watching or rewriting ops already."""
    if _C._are_functorch_transforms_active():
        return "a torch.func transform"
    if forward_ad._current_level >= 0:
        return "forward-mode autograd"
    return "torch.jit.trace" if _C._is_tracing() else None


def process_group(name: str) -> Any:
    return _C._distributed_c10d._resolve_process_group(name)
