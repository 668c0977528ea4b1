"""The private parts of torch that the interpreter and its guards rely on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch

from sferic.ir.private import find, missing

OPERATOR_TYPES = (find("torch._ops:OpOverload"), find("torch._ops:OpOverloadPacket"))

MODULE_CALL = find("torch.nn:Module._wrapped_call_impl")
MODULE_INNER_CALL = find("torch.nn:Module._call_impl")  # `Module.compile` only puts an equivalent in its place
MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_MODULE_HOOKS = tuple(find(f"torch.nn.modules.module:_global{name}") for name in MODULE_HOOKS)

# The wrappers that hide a function from Dynamo. The first keeps it in `__wrapped__`, Dynamo's own in this attribute.
_hide = find("torch:_disable_dynamo")
HIDDEN_FROM_DYNAMO: CodeType = (_hide if missing else _hide(len)).__code__
DYNAMO_ORIGINAL = "_torchdynamo_orig_callable"

_TensorGuards = find("torch._C:_dynamo.guards.TensorGuards")

# These show in the thread's dispatch keys, which a `tensor_checker` compares.
IMPLIED_BY_TENSOR_CHECKER = (
    torch.is_inference_mode_enabled,
    find("torch._C:_len_torch_dispatch_stack"),
    find("torch._C:_are_functorch_transforms_active"),
    find("torch._C:_is_tracing"),
)


def is_dynamo_wrapper(function: Any) -> bool:
    return DYNAMO_ORIGINAL in function.__dict__ and function.__globals__.get("__name__") == "torch._dynamo.eval_frame"


def tensor_checker(
    examples: Sequence[torch.Tensor], shapes: list[list[int | None]], strides: list[list[int | None]]
) -> Callable[..., bool]:
    """A C function that tells whether its arguments are distinct tensors like the examples. None stands for any size.

    It compares the class, dtype, device, `requires_grad` and dispatch keys too, and never imports Dynamo.
    """
    checker = _TensorGuards(*examples, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides)
    check: Callable[..., bool] = checker.check
    return check
