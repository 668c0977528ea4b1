"""Rules for where a program speaks to autograd: custom `Function`s, and hooks on tensors and modules."""

import inspect
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from sferic.frontends._torch import functorch
from sferic.frontends._torch.callables import HOOK_TENSORS
from sferic.frontends._torch.tensors import TENSOR_HOOKS
from sferic.frontends.bytecode.backward import Backwards, TracedBackward, TracedHook, edge_of
from sferic.frontends.bytecode.calls import DECLINE, Rule, call_unrecorded, family, rule
from sferic.frontends.bytecode.interpreter import Interpreter
from sferic.frontends.bytecode.rules.torch_func import apply_transformed, interpreted
from sferic.frontends.bytecode.rules.torch_wrappers import flatten_saved, with_twins
from sferic.frontends.recording.formulas import EagerBackward
from sferic.ir.ops import autograd
from sferic.ir.ops.autograd import Custom, CustomContext, FinishedForward

# Custom `Function`s. The forward is recorded with the rest, and the backward is called as it is: a traced backward
# would freeze what it reads at the time of the forward, though it runs later.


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
        return call_unrecorded(vm, _real_apply(function), args, kwargs)
    if functorch.is_active():
        return apply_transformed(vm, function, args, apply_function)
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
        results = attach(vm, function, vars(context).copy(), inputs, results)
    else:
        results = [item.detach() if isinstance(item, Tensor) and item.requires_grad else item for item in results]
    return tuple(results) if isinstance(result, tuple) else results[0]


def attach(
    vm: Interpreter, function: Any, attributes: dict[str, Any], inputs: Sequence[Tensor | None], results: Sequence[Any]
) -> list[Any]:
    """Give the results their history, in this call and in the graph."""
    recorder = vm.recorder
    saved, dirty = attributes.pop("to_save", ()), attributes.pop("dirty_tensors", ())
    constant = {id(tensor) for tensor in attributes.pop("non_differentiable", ())}
    materialize = bool(attributes.pop("materialize_grads", True))
    for name in ("needs_input_grad", "saved_for_forward"):
        attributes.pop(name, None)
    flags = [id(item) not in constant for item in results]
    results, saved = with_twins(vm, results, saved, inputs)
    tensors = [item if isinstance(item, Tensor) else None for item in results]
    context = CustomContext()
    autograd.fill_context(context, function, attributes)
    later, values = flatten_saved(vm, context, saved)
    vm.outside.add_effect(autograd.fill_context, later, later._sferic_function, vars(later), observable=False)
    if dirty:
        vm.refuse(f"{function.__qualname__} writes to its argument")
    known = {id(tensor) for tensor in (*inputs, *(saved if function is EagerBackward else ()))}
    if any(isinstance(tensor, Tensor) and tensor.grad_fn and id(tensor) not in known for tensor in saved):
        vm.refuse(f"{function.__qualname__} saves a tensor that has a history of its own")
    traced = TracedBackward(vm)
    outcome = FinishedForward(context, tensors, flags, saved, materialize, dirty, traced)
    with recorder.paused():
        attached = type(function.__name__, (Custom,), {}).apply(outcome, *inputs)  # type: ignore[attr-defined]
    if vm.recording:
        differentiable = tuple(tensor is not None and tensor.requires_grad for tensor in attached)
        args = recorder.value((inputs, tensors, differentiable))
        if args is not None:
            args = (*args, values, materialize)
            outputs = [*(tensor for tensor in attached if tensor is not None), later]
            recorder.append(autograd.custom, args, outputs, like=[*(value for value in args[1] if value), None])
            traced.node = recorder.builder.nodes[-1]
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
    rule(Function.apply.__func__)(lambda vm, callee, /, *args, **kwargs: apply_function(vm, *args, **kwargs))


# Hooks. The tensor becomes an output of the graph, and later calls hang the hook on that. So the hook stays Python, and
# runs when eager would run it.


@rule(Tensor.register_hook)
def _register_hook(vm: Interpreter, callee: Any, tensor: Tensor, /, hook: Callable[..., Any]) -> Any:
    recorder = vm.recorder
    value = recorder.value(tensor)
    if functorch.is_wrapper(tensor):  # its backward is part of this call
        return tensor.register_hook(interpreted(vm, hook))
    is_own = value is not None and tensor.requires_grad and not recorder.is_input(tensor)
    traced = TracedHook(vm, hook, edge_of(vm, tensor)) if is_own else hook
    if recorder.is_input(tensor):
        Backwards.of(vm).had_hooks.setdefault(id(tensor), bool(getattr(tensor, TENSOR_HOOKS)))
    with recorder.paused(), torch.enable_grad():
        handle = tensor.register_hook(traced)
        alias = tensor.view_as(tensor) if is_own else None
    if vm.outside.rehearsal:
        vm.outside.rehearsal.on_undo(handle, handle.remove)
    if alias is not None:  # the hook belongs to the tensor as it is now, and it may yet be written to
        recorder.append(autograd.observe, (value,), [alias], like=[value])
    vm.outside.add_effect(Tensor.register_hook, tensor if alias is None else alias, hook, observable=False)
    if vm.recording:
        effects, hooks = vm.outside.effects, getattr(tensor, TENSOR_HOOKS)
        effect = effects[-1]

        def forget_if_removed() -> None:
            if handle.id not in hooks:
                effects[:] = [other for other in effects if other is not effect]

        vm.finalizers.append(forget_if_removed)
    return handle


@rule(Tensor.retain_grad)
def _retain_grad(vm: Interpreter, callee: Any, tensor: Tensor, /) -> None:
    vm.recorder.value(tensor)
    with vm.recorder.paused():
        tensor.retain_grad()
    if tensor.retains_grad:
        Backwards.of(vm).retained[id(tensor)] = tensor
    vm.outside.add_effect(Tensor.retain_grad, tensor, observable=False)


# A module's backward hooks. Torch hangs them on the nodes of two identities, around the module. Here each identity is a
# `Function` whose backward calls them.


class _HookedNode:
    """What torch takes for such a node."""

    def register_hook(self, hook: Callable[..., Any]) -> None:
        self.hook = hook


class _CallsModuleHooks(Function):
    @staticmethod
    def forward(ctx: Any, node: _HookedNode, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.hook, ctx.types = node.hook, [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
        ctx.mark_non_differentiable(*[tensor for tensor in tensors if not tensor.requires_grad])
        ctx.set_materialize_grads(False)
        return tensors

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        passed = [
            torch.zeros(shape, dtype=dtype, device=device) if grad is None else grad
            for grad, (shape, dtype, device) in zip(given, ctx.types, strict=True)
        ]
        return None, *(ctx.hook(tuple(passed), given) or passed)


@rule(HOOK_TENSORS)
def _hook_tensors(vm: Interpreter, callee: Any, hooks: Any, register: Any, args: tuple[Any, ...], /) -> Any:
    items = vm.items(args)
    positions = [at for at, item in enumerate(items) if isinstance(item, Tensor)]
    tensors = [items[at] for at in positions]
    vm.recorder.value(tensors)  # so that `requires_grad` is guarded
    if functorch.is_active() or not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        return DECLINE
    node = _HookedNode()
    vm.call(register, (node,))
    for at, tensor in zip(positions, apply_function(vm, _CallsModuleHooks, node, *tensors), strict=True):
        items[at] = tensor
    return tuple(items) if type(args) is tuple else vm.call(type(args), tuple(items)), positions
