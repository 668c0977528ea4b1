"""Keeping Dynamo out of Sferic's frames when a caller has switched it on. Nothing here imports it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])

_frames: Any = torch._C._dynamo.eval_frame

# True while Dynamo is offered each new frame of this thread.
frame_callback: Callable[[], object] = _frames.get_eval_frame_callback
_set_frame_callback = _frames.set_eval_frame
_count_frames = getattr(_frames, "set_fullgraph_compiled_frame_count", None)


def _skip(function: F, callees: str) -> F:
    actions = _frames._FrameAction
    strategy = _frames._FrameExecStrategy(actions.SKIP, getattr(actions, callees))
    _frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def skipped(function: F) -> F:
    """Dynamo starts no trace at this function. The mark is on its code, and costs a call nothing."""
    return _skip(function, "DEFAULT")


def skipped_with_callees(function: F) -> F:
    return _skip(function, "SKIP")


def run_at_trace_time(function: F) -> F:
    """Dynamo calls this function, and takes its result for a constant."""
    vars(function)["_dynamo_marked_constant"] = True
    return skipped_with_callees(function)


def wants_whole_graph() -> bool:
    """Whether Dynamo is tracing in this thread, and would raise an error at a graph break."""
    local = getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "tls", None)
    translator = getattr(local, "current_tx", None)
    return bool(getattr(translator, "one_graph", False) or getattr(translator, "error_on_graph_break", False))


@skipped
def call_without_dynamo(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo breaks its graph at this call."""
    callback = _set_frame_callback(None)
    try:
        # `fullgraph=True` raises if no frame was compiled. A negative count means that nobody is counting.
        if _count_frames and (count := _count_frames(-1)) >= 0:
            _count_frames(count + 1)
        return function(*args, **kwargs)
    finally:
        _set_frame_callback(callback)


vars(call_without_dynamo).update(_torchdynamo_disable=True, _torchdynamo_disable_msg="Sferic has compiled it")


def unwraps_to(wrapper: Any, function: Callable[..., Any]) -> None:
    """Have `torch.compile(wrapper)` take the function in its place."""
    wrapper._torchdynamo_orig_callable, wrapper._torchdynamo_wrapper_id = function, id(wrapper)
