"""The private parts of torch that the interpreter and its guards rely on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules import module as module_globals

OPERATOR_TYPES = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)

MODULE_CALL = Module._wrapped_call_impl
MODULE_INNER_CALL = Module._call_impl  # `Module.compile` only puts an equivalent in its place
MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_MODULE_HOOKS = tuple(getattr(module_globals, f"_global{name}") for name in MODULE_HOOKS)

# The wrappers that hide a function from Dynamo. The first keeps it in `__wrapped__`, Dynamo's own in this attribute.
HIDDEN_FROM_DYNAMO: CodeType = vars(torch)["_disable_dynamo"](len).__code__
DYNAMO_ORIGINAL = "_torchdynamo_orig_callable"


# These show in the thread's dispatch keys, which a `tensor_checker` compares.
IMPLIED_BY_TENSOR_CHECKER = (
    torch.is_inference_mode_enabled,
    torch._C._len_torch_dispatch_stack,
    torch._C._are_functorch_transforms_active,
    torch._C._is_tracing,
)


def is_dynamo_wrapper(function: Any) -> bool:
    return DYNAMO_ORIGINAL in function.__dict__ and function.__globals__.get("__name__") == "torch._dynamo.eval_frame"


def tensor_checker(
    examples: Sequence[torch.Tensor], shapes: list[list[int | None]], strides: list[list[int | None]]
) -> Callable[..., bool]:
    """A C function that tells whether its arguments are distinct tensors like the examples. None stands for any size.

    It compares the class, dtype, device, `requires_grad` and dispatch keys too, and never imports Dynamo.
    """
    make: Any = torch._C._dynamo.guards.TensorGuards
    check: Callable[..., bool] = make(*examples, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides).check
    return check
