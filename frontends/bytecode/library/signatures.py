"""`inspect.signature`, which libraries call on every forward pass."""

from __future__ import annotations

import inspect
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from sferic.frontends.bytecode.intercepts import DECLINE, intercept
from sferic.frontends.bytecode.library.pure import is_plain
from sferic.frontends.bytecode.protocols import attributes
from sferic.frontends.guards.paths import Constant

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter


@intercept(inspect.signature)
def _signature(vm: Interpreter, /, obj: Any) -> Any:
    """Interpreting this would take thousands of instructions, and leave hundreds of guards."""
    is_method = type(obj) is MethodType
    function = vm.outside.attribute(obj, "__func__") if is_method else obj
    chain = [function]
    while type(chain[-1]) is FunctionType and (inner := vm.getattr(chain[-1], "__wrapped__", None)) is not None:
        chain.append(inner)
    if any(type(link) is not FunctionType or vm.getattr(link, "__signature__", None) for link in chain):
        return DECLINE
    parts = [attributes.builtin_field(vm, chain[-1], name) for name in ("__code__", "__defaults__", "__kwdefaults__")]
    if not is_plain(vm, parts[1:]):
        return DECLINE
    signature = inspect.signature(obj)
    vm.outside.register(Constant(signature, "a signature"), signature)
    return signature
