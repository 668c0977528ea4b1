"""Keeping Dynamo out of Sferic's frames when a caller has switched it on. Nothing here imports it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling

from sferic.ir.private import find, missing

F = TypeVar("F", bound=Callable[..., Any])

UNWRAPPED = "_torchdynamo_orig_callable"

_FRAMES = "torch._C:_dynamo.eval_frame"

# True while Dynamo is offered each new frame of this thread.
frame_callback: Callable[[], object] = find(f"{_FRAMES}.get_eval_frame_callback")
_set_frame_callback = find(f"{_FRAMES}.set_eval_frame")
_set_strategy, _Strategy = find(f"{_FRAMES}.set_code_exec_strategy"), find(f"{_FRAMES}._FrameExecStrategy")
_SKIP, _DEFAULT = find(f"{_FRAMES}._FrameAction.SKIP"), find(f"{_FRAMES}._FrameAction.DEFAULT")
_count_frames = getattr(find(_FRAMES), "set_fullgraph_compiled_frame_count", None)


def _skip(function: F, callees: object) -> F:
    if not missing:
        _set_strategy(function.__code__, _Strategy(_SKIP, callees))
    return function


def skipped(function: F) -> F:
    """Dynamo starts no trace at this function. The mark is on its code, and costs a call nothing."""
    return _skip(function, _DEFAULT)


def skipped_with_callees(function: F) -> F:
    return _skip(function, _SKIP)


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


@skipped
def bind(function: Callable[..., Any], instance: object) -> Any:
    """A method, or what stands for one while Dynamo traces, since not every Dynamo can make one."""
    return functools.partial(function, instance) if is_dynamo_compiling() else MethodType(function, instance)


def unwraps_to(wrapper: Any, function: Callable[..., Any]) -> None:
    """Have `torch.compile(wrapper)` take the function in its place."""
    setattr(wrapper, UNWRAPPED, function)
    wrapper._torchdynamo_wrapper_id = id(wrapper)
