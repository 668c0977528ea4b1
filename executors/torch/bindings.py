"""The quickest Python function for each torch op."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

from sferic.ir.operators import Op
from sferic.ir.private.schemas import boxed_call

# A public binding costs about half as much as `torch.ops`. These take their schema's arguments, under the same names.
_PUBLIC = {
    torch: """
        abs add.Tensor addmm baddbmm bmm cat conv1d conv2d conv3d convolution cos div.Tensor embedding exp
        gather index_select log matmul mm mul.Tensor neg relu rsqrt sigmoid sin sqrt stack sub.Tensor tanh where.self
    """,
    torch.Tensor: """
        clone contiguous copy_ detach expand flatten.using_ints permute reshape select.int split.Tensor squeeze.dim
        t transpose.int unbind.int unsqueeze view
    """,
    torch.nn.functional: "gelu linear scaled_dot_product_attention",
}


def _is_unpatched(function: Any, name: str) -> bool:
    """A user's replacement is in the graph already, as the ops that it ran."""
    if inspect.isfunction(function):
        return function.__code__.co_qualname == f"Tensor.{name}"
    return inspect.isroutine(function) and getattr(function, "__name__", "") == name


_BINDINGS: dict[str, Callable[..., Any]] = {
    f"aten.{name if '.' in name else name + '.default'}": function
    for owner, names in _PUBLIC.items()
    for name in names.split()
    if _is_unpatched(function := getattr(owner, packet := name.partition(".")[0]), packet)
}


def binding(op: Op) -> Callable[..., Any]:
    return _BINDINGS.get(op.name) or boxed_call(op.name)
