"""The private torch names that storing compiled code needs. See `ir/_torch.py` for how they are looked up."""

import sys
from typing import Any

from sferic.frontends._torch.callables import has_python_kernel
from sferic.frontends._torch.dispatcher import COMPOSITE, has_kernel

_OF_A_CUSTOM_OP = ("_init_fn", "_setup_context_fn", "_backward_fn")


def describe_operator(operator: Any) -> tuple[list[str], list[Any]] | None:
    """An op's schemas with their tags, and a custom op's own functions. None if it is made of other ops in Python."""
    if str(operator).startswith(("aten.", "prims.")):
        return [], []
    names = operator.overloads() if hasattr(type(operator), "overloads") else ()
    overloads = [getattr(operator, name) for name in names] or [operator]
    if has_python_kernel(operator) and any(has_kernel(overload, COMPOSITE) for overload in overloads):
        return None
    custom = getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {}).get(overloads[0].name())
    schemas = [f"{overload._schema} {overload.tags}" for overload in overloads]
    return schemas, [getattr(custom, name, None) for name in _OF_A_CUSTOM_OP]
