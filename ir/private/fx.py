"""What torch's FX graphs, Dynamo and export keep under private names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from sferic.ir.private import find

_HigherOrderOperator = find("torch._ops:HigherOrderOperator")
_flatten_by_spec = find("torch.fx._pytree:tree_flatten_spec")

INPUT_CHECKER = "_guards_fn"  # the submodule with which an exported program checks its inputs


def is_generated_forward(function: Any) -> bool:
    """Whether FX wrote this function, as the `forward` of a GraphModule."""
    return getattr(function, "__name__", "") == "forward" and "fx_pytree" in getattr(function, "__globals__", ())


def higher_order_name(target: object) -> str | None:
    return target.name() if isinstance(target, _HigherOrderOperator) else None


def flatten_arguments(module: torch.fx.GraphModule, arguments: Sequence[Any]) -> list[Any]:
    """The placeholders' values, from those of `forward`'s parameters."""
    info = getattr(module.graph._codegen, "pytree_info", None)
    if info is None:
        return list(arguments)
    spec = info.in_spec
    parts = spec.children() if spec.type is tuple else []
    if [part.type for part in parts] != [tuple, dict]:
        return list(_flatten_by_spec(list(arguments), spec))
    count = parts[0].num_children
    keywords = dict(zip(parts[1].context, arguments[count:], strict=True))
    return list(_flatten_by_spec((list(arguments[:count]), keywords), spec))


def example_of(node: torch.fx.Node) -> Any:
    """The fake tensor or symbolic number that Dynamo or export has noted for a node."""
    return node.meta.get("example_value", node.meta.get("val"))


def graph_break(module: torch.fx.GraphModule) -> tuple[str, Sequence[Any]] | None:
    """Why Dynamo ended this graph before the function's end, and the user's frames at that point."""
    cause: Any = getattr(module, "compile_subgraph_reason", None)
    return (str(cause.reason), cause.user_stack) if cause is not None and cause.graph_break else None


def dynamo_errors() -> tuple[type[Exception], type[Exception]]:
    """What Dynamo raises for code that it can't trace, and around an error of its backend."""
    from torch._dynamo import exc

    return exc.Unsupported, exc.BackendCompilerFailed


def with_own_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps variants, and counts them against its limit, by code object: this gives one that nobody shares."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    entry.__code__ = entry.__code__.replace()
    return entry
