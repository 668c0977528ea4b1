"""Custom `autograd.Function`s: the forward is recorded with the rest, and the backward is called as it is.

A traced backward would freeze what it reads at the time of the forward, though it runs later.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from types import BuiltinFunctionType, MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd import Function

from sferic.frontends.bytecode.calls import natively
from sferic.frontends.bytecode.intercepts import Rule, family, intercept
from sferic.ir.autograd import custom
from sferic.ir.autograd.functions import Context, Custom, Outcome, bind

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter


class ForwardContext(torch.autograd.function.FunctionCtx):
    """What the user's forward gets as `ctx`. Unlike torch's own, it can be read back."""


def apply_function(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    forward, setup = vm.getattr(function, "forward"), vm.getattr(function, "setup_context")
    has_setup = setup is not Function.setup_context
    if has_setup:
        bound = inspect.signature(forward).bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, bound.kwargs
    if kwargs:
        vm.refuse(f"it passes {function.__qualname__}.apply an argument by keyword")
        return natively(vm, _real_apply(function), args, kwargs)
    inputs = [arg if isinstance(arg, Tensor) else None for arg in args]
    vm.recorder.value(inputs)  # so that `requires_grad` is guarded
    needed = tuple(tensor is not None and tensor.requires_grad for tensor in inputs)
    context: Any = ForwardContext()
    context.needs_input_grad = needed
    with torch.no_grad():
        result = vm.call(forward, args if has_setup else (context, *args))
        if has_setup:
            vm.call(setup, (context, args, result))
    results = vm.items(result) if isinstance(result, tuple) else [result]
    if any(needed) and torch.is_grad_enabled():
        results = _attach(vm, function, vars(context).copy(), inputs, results)
    else:
        results = [item.detach() if isinstance(item, Tensor) and item.requires_grad else item for item in results]
    return tuple(results) if isinstance(result, tuple) else results[0]


def _attach(
    vm: Interpreter, function: Any, attributes: dict[str, Any], inputs: Sequence[Tensor | None], results: Sequence[Any]
) -> list[Any]:
    """Give the results their history, in this call and in the graph."""
    recorder = vm.recorder
    saved, dirty = attributes.pop("to_save", ()), attributes.pop("dirty_tensors", ())
    constant = {id(tensor) for tensor in attributes.pop("non_differentiable", ())}
    materialize = bool(attributes.pop("materialize_grads", True))
    for name in ("needs_input_grad", "saved_for_forward"):
        attributes.pop(name, None)
    tensors = [item if isinstance(item, Tensor) else None for item in results]
    context = Context()
    bind(context, function, attributes)
    vm.defer(bind, context, function, attributes, counted=False)
    if dirty:
        vm.refuse(f"{function.__qualname__} writes to its argument")
    known = {id(tensor) for tensor in inputs}
    if any(isinstance(tensor, Tensor) and tensor.grad_fn and id(tensor) not in known for tensor in saved):
        vm.refuse(f"{function.__qualname__} saves a tensor that has a history of its own")
    outcome = Outcome(context, tensors, [id(item) not in constant for item in results], saved, materialize, dirty)
    with recorder.paused():
        attached = type(function.__name__, (Custom,), {}).apply(outcome, *inputs)  # type: ignore[attr-defined]
    if vm.recording:
        differentiable = tuple(tensor is not None and tensor.requires_grad for tensor in attached)
        args = recorder.value((inputs, tensors, differentiable, saved, materialize))
        if args is not None:
            outputs = [*(tensor for tensor in attached if tensor is not None), context]
            recorder.append(custom, args, outputs, like=[*(value for value in args[1] if value), None])
    return [item if tensor is None else tensor for item, tensor in zip(results, attached, strict=True)]


def _real_apply(function: type) -> Any:
    return vars(Function)["apply"].__get__(None, function)


def _apply_bound(vm: Interpreter, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    return apply_function(vm, vm.outside.attribute(method, "__self__"), *args, **kwargs)


@family
def _find_native_apply(method: Any) -> Rule | None:
    """Newer versions of torch define `apply` in C++."""
    owner = method.__self__ if type(method) is BuiltinFunctionType else None
    is_apply = isinstance(owner, type) and issubclass(owner, Function) and method.__name__ == "apply"
    return _apply_bound if is_apply else None


if isinstance(Function.apply, MethodType):
    intercept(Function.apply.__func__)(apply_function)
