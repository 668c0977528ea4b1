"""Torch's private callables, grouped by how a recording treats them."""

from __future__ import annotations

from typing import Any

import torch

from sferic.frontends._torch.tensors import TensorBase
from sferic.ir._torch import (
    existing,
    private,
)

_C: Any = torch._C  # some names are looked up only when called, since a build without CUDA lacks them


# --- Modules

MODULE_CALL = private("torch.nn:Module._wrapped_call_impl")
MODULE_INNER_CALL = private("torch.nn:Module._call_impl")  # `Module.compile` only puts an equivalent in its place
HOOK_TENSORS = private("torch.utils.hooks:BackwardHook._apply_on_tensors")
MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_MODULE_HOOKS = tuple(private(f"torch.nn.modules.module:_global{name}") for name in MODULE_HOOKS)
CALL_OVERRIDE = "_compiled_call_impl"  # the attribute in which `Module.compile` puts what takes a module's calls


def call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Run a module's hooks and its forward, whatever is in its CALL_OVERRIDE."""
    return module._call_impl(*args, **kwargs)


# --- Operators and other functions

_functorch = private("torch._C:_functorch")

OPERATOR_TYPES = (private("torch._ops:OpOverload"), private("torch._ops:OpOverloadPacket"))
OPERATOR_MODULES = [private(f"torch._C:_{name}") for name in ("VariableFunctions", "nn", "linalg", "special", "fft")]


def has_python_kernel(operator: Any) -> bool:
    """Whether a custom op has a body that `torch.library` has registered, for a device or for all."""
    namespace, _, name = str(operator).partition(".")
    prefix = f"{namespace}/{name.partition('.')[0]}"
    if namespace in ("aten", "prims", "_c10d_functional"):
        return False
    kernels = (key for key in list(private("torch.library:_impls")) if key.startswith((f"{prefix}/", f"{prefix}.")))
    return any(not key.endswith(("/Meta", "/Autograd")) for key in kernels)


HAS_TORCH_FUNCTION = existing(_C, "_has_torch_function _has_torch_function_unary _has_torch_function_variadic")
MESHGRID = private("torch._C:_VariableFunctions.meshgrid")
INFER_SIZE = private("torch._C:_infer_size")
GROUP_BY_TYPE = private("torch._C:_group_tensors_by_device_and_dtype")
SET_EVAL_FRAME = existing(private("torch._C:_dynamo.eval_frame"), "set_eval_frame")

# Their result follows from the arguments' guarded types, or never changes in a process.
CONSTANT = [
    private("torch._ops:_Ops.__getattr__"),
    private("torch._ops:_OpNamespace.__getattr__"),
    private("torch._ops:OpOverloadPacket.__getattr__"),
    private("torch._C:_nn._parse_to"),
    *existing(_C, "_is_autocast_available _get_privateuse1_backend_name _get_accelerator"),
    *existing(_functorch, "is_batchedtensor is_legacy_batchedtensor is_functorch_wrapped_tensor"),
    *existing(_functorch, "is_gradtrackingtensor peek_interpreter_stack maybe_current_level unwrap_if_dead"),
    *existing(torch, "_is_functional_tensor _is_zerotensor _use_cudnn_rnn_flatten_weight"),
]

# These affect no result, so later calls skip them.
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
