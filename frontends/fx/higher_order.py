"""The ops that take FX graphs as arguments, written as the plain PyTorch that they stand for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

from sferic.frontends.fx.walking import run_graph
from sferic.ir.inference import flatten_results


def _call(graph: fx.GraphModule, *args: Any) -> Any:
    return run_graph(graph, list(args))


def _cond(condition: Any, if_true: fx.GraphModule, if_false: fx.GraphModule, operands: Sequence[Any]) -> Any:
    return _call(if_true if condition else if_false, *operands)


def _while_loop(test: fx.GraphModule, body: fx.GraphModule, carried: Sequence[Any], others: Sequence[Any]) -> Any:
    while _call(test, *carried, *others):
        carried = _call(body, *carried, *others)
    return tuple(carried)


def _with_grad_mode(enabled: bool, graph: fx.GraphModule, *args: Any) -> Any:
    with torch.set_grad_enabled(enabled):
        return _call(graph, *args)


def _with_autocast(device: str, dtype: Any, enabled: bool, cache: Any, graph: fx.GraphModule, *args: Any) -> Any:
    with torch.autocast(device, dtype, enabled, cache):
        return _call(graph, *args)


def _checkpoint(graph: fx.GraphModule, *args: Any, **options: Any) -> Any:
    # Dynamo passes the tensors that the function closed over as arguments too, so either kind gives one result.
    return checkpoint(_call, graph, *args, use_reentrant=False)


class _Function(torch.autograd.Function):
    """A custom function whose two halves Dynamo has made into graphs."""

    @staticmethod
    def forward(ctx: Any, forward: fx.GraphModule, backward: fx.GraphModule, marks: Any, *args: Any) -> Any:
        ctx.leading = [None] if "args_tensor_mask" in marks else []  # torch 2.10's graphs have a place for `ctx`
        with torch.no_grad():  # the graph ends by turning grad mode on
            outputs, kept = _call(forward, *ctx.leading, *args)
        listed = outputs if isinstance(outputs, tuple | list) else (outputs,)
        ctx.mark_dirty(*[listed[at] for at in marks.get("dirty_idx", ())])
        ctx.mark_non_differentiable(*[listed[at] for at in marks["non_differentiable_idx"]])
        ctx.graph = backward
        saved = marks.get("saved_for_backward_idx", range(len(kept)))
        ctx.saved_at = [at for at in saved if isinstance(kept[at], torch.Tensor)]
        ctx.save_for_backward(*[kept[at] for at in ctx.saved_at])
        ctx.kept = [None if at in ctx.saved_at else value for at, value in enumerate(kept)]
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        kept = list(ctx.kept)
        for at, tensor in zip(ctx.saved_at, ctx.saved_tensors, strict=True):
            kept[at] = tensor
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            found = None, None, None, *flatten_results(_call(ctx.graph, *ctx.leading, *grads, *kept))
        return *found, *[None] * (len(ctx.needs_input_grad) - len(found))


def _custom_function(forward: fx.GraphModule, backward: fx.GraphModule, *args: Any, **marks: Any) -> Any:
    return _Function.apply(forward, backward, marks, *args)


LOWERINGS: dict[str, Callable[..., Any]] = {
    "wrap": _call,
    "invoke_subgraph": lambda graph, name, *args: _call(graph, *args),
    "cond": _cond,
    "while_loop": _while_loop,
    "wrap_with_set_grad_enabled": _with_grad_mode,
    "wrap_with_autocast": _with_autocast,
    "tag_activation_checkpoint": _checkpoint,
    "autograd_function_apply": _custom_function,
}
