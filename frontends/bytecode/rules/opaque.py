"""`sferic.opaque`, and the rule for the functions that are marked so."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar, cast

from sferic.frontends.bytecode import calls
from sferic.frontends.bytecode.interpreter import Interpreter, Opacity
from sferic.frontends.guards.paths import show

F = TypeVar("F", bound=Callable[..., Any])


def opaque(function: F) -> F:
    """The function, to be called for real on every call of compiled code. The work around it stays compiled."""
    if not callable(function):
        raise TypeError(f"sferic.opaque takes a function, not a {type(function).__name__}")

    @functools.wraps(function, updated=["__dict__"] if isinstance(function, FunctionType) else [])
    def marked(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return cast(F, marked)


@calls.rule(opaque(len).__code__)
def call_marked(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    vm.refuse(f"it calls {show(function)}, which is marked to run as it is", opacity=Opacity.REQUIRED)
    return calls.call_unrecorded(vm, function, args, kwargs)
