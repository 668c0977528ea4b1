"""Run a function that can't be recorded, handing the modules that it calls to compiled code."""

from __future__ import annotations

from collections.abc import Callable, Collection
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch.nn import Module

from sferic.frontends._torch import MODULE_CALL, MODULE_INNER_CALL
from sferic.frontends.bytecode.interpreter import Interpreter
from sferic.frontends.bytecode.sites import is_library

_MODULE_CALL_CODES = (MODULE_CALL.__code__, MODULE_INNER_CALL.__code__)


def run_delegating(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    codes: Collection[CodeType],
    compiled_call: Callable[[Module], Callable[..., Any]],
) -> tuple[Any, bool]:
    """The result, and whether any module was called.

    The functions with these codes, and the methods of modules, are interpreted without recording. The rest is native.
    """
    has_modules = False

    def delegate(callee: Any) -> Any:
        nonlocal has_modules
        if isinstance(callee, Module):
            has_modules = True
            return compiled_call(callee)
        is_method = type(callee) is MethodType
        inner = callee.__func__ if is_method else callee
        if type(inner) is not FunctionType:
            return callee
        code = inner.__code__
        may_call_modules = code in _MODULE_CALL_CODES or "forward" in code.co_name or not is_library(code.co_filename)
        is_wanted = is_method and isinstance(callee.__self__, Module) and may_call_modules
        return None if is_wanted or code in codes or callee is function else callee

    entry = function.__call__ if isinstance(function, Module) else function
    return Interpreter.unrecorded(delegate).call(entry, args, kwargs), has_modules
