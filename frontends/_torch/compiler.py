"""The private names of torch's own compiler: FX, export and Dynamo."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from sferic.ir._torch import (
    EVAL_FRAME,
    F,
    existing,
    missing_names,
    private,
    skip_dynamo,
    skip_dynamo_recursively,
)

# --- FX graphs and export

_HigherOrderOperator = private("torch._ops:HigherOrderOperator")
_flatten_by_spec = private("torch.fx._pytree:tree_flatten_spec")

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


# --- Living beside Dynamo. Only `dynamo_errors` imports it.

# True while Dynamo is offered each new frame of this thread.
dynamo_frame_callback: Callable[[], object] = private(f"{EVAL_FRAME}.get_eval_frame_callback")
_set_frame_callback = private(f"{EVAL_FRAME}.set_eval_frame")
_count_frames = getattr(private(EVAL_FRAME), "set_fullgraph_compiled_frame_count", None)

# Two wrappers hide a function from Dynamo. Torch's keeps it in `__wrapped__`, and Dynamo's own in DYNAMO_ORIGINAL.
_hide = private("torch:_disable_dynamo")
HIDDEN_FROM_DYNAMO: CodeType = (_hide if missing_names else _hide(len)).__code__

DYNAMO_ORIGINAL = "_torchdynamo_orig_callable"
_DYNAMO_WRAPPING = ("torch._dynamo.eval_frame", "torch._dynamo.external_utils")


DYNAMO_FRAMES = "torch._dynamo.eval_frame"  # the module that has its wrappers, and the stance


def is_eager_forced() -> bool:
    """Whether `torch.compiler.set_stance("force_eager")` is in effect."""
    try:
        return bool(sys.modules[DYNAMO_FRAMES]._stance.stance == "force_eager")
    except (KeyError, AttributeError):  # setting a stance would have imported it whole
        return False


def is_dynamo_wrapper(function: Any) -> bool:
    return DYNAMO_ORIGINAL in function.__dict__ and function.__globals__.get("__name__") in _DYNAMO_WRAPPING


def is_disabled_by_user(wrapper: Any) -> bool:
    """Whether `torch.compiler.disable` has made this of a function that isn't torch's own."""
    original = wrapper.__dict__.get(DYNAMO_ORIGINAL)
    is_torchs = type(original) is FunctionType and str(original.__module__).startswith("torch.")
    return bool(wrapper.__dict__.get("_torchdynamo_disable")) and not is_torchs


def set_dynamo_original(wrapper: Any, function: Callable[..., Any]) -> None:
    """Have `torch.compile(wrapper)` take the function in its place."""
    setattr(wrapper, DYNAMO_ORIGINAL, function)
    wrapper._torchdynamo_wrapper_id = id(wrapper)


def dynamo_bookkeeping() -> list[Any]:
    """The function with which Dynamo, once it has run, has `Module.__init__` note each new module in its tables."""
    tracker = getattr(sys.modules.get("torch._dynamo.mutation_guard"), "GenerationTracker", None)
    return [method.__func__ for method in existing(tracker, "tag")]


def run_at_trace_time(function: F) -> F:
    """Dynamo calls this function, and takes its result for a constant."""
    vars(function)["_dynamo_marked_constant"] = True
    return skip_dynamo_recursively(function)


def wants_whole_graph() -> bool:
    """Whether Dynamo is tracing in this thread, and would raise an error at a graph break."""
    local = getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "tls", None)
    translator = getattr(local, "current_tx", None)
    return bool(getattr(translator, "one_graph", False) or getattr(translator, "error_on_graph_break", False))


@skip_dynamo
def call_without_dynamo(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the function with Dynamo off. Dynamo breaks its graph here."""
    callback = _set_frame_callback(None)
    try:
        # `fullgraph=True` raises if no frame was compiled. A negative count means that nobody is counting.
        if _count_frames and (count := _count_frames(-1)) >= 0:
            _count_frames(count + 1)
        return function(*args, **kwargs)
    finally:
        _set_frame_callback(callback)


vars(call_without_dynamo).update(_torchdynamo_disable=True, _torchdynamo_disable_msg="Sferic has compiled it")


@skip_dynamo
def bind_method(function: Callable[..., Any], instance: object) -> Any:
    """A bound method. While Dynamo traces it is a partial, since some versions can't trace `MethodType`."""
    return functools.partial(function, instance) if is_dynamo_compiling() else MethodType(function, instance)


def dynamo_errors() -> tuple[type[Exception], type[Exception]]:
    """What Dynamo raises for code that it can't trace, and around an error of its backend."""
    from torch._dynamo import exc

    return exc.Unsupported, exc.BackendCompilerFailed


def with_own_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """A wrapper with a code object of its own, since Dynamo keeps and limits its variants by code object."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    entry.__code__ = entry.__code__.replace()
    return entry
