"""Rules for the native steps of `torch.func`. Its Python is interpreted, and so is the function that it transforms."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad

from sferic.frontends._torch import functorch
from sferic.frontends._torch.tensors import leaves_of
from sferic.frontends.bytecode.calls import DECLINE, call_unrecorded, rule
from sferic.frontends.bytecode.interpreter import Interpreter
from sferic.frontends.bytecode.rules.torch_bindings import call_torch, run_unrecorded, torch_rule
from sferic.frontends.recording import concrete

torch_rule(functorch.LOAD_BATCHING_RULES)(run_unrecorded)


@torch_rule(*functorch.BEGIN)
def _begin(vm: Interpreter, function: Any, /) -> Any:
    vm.recorder.transforms.begin(vm.outside.policy.has_seen_change())
    return functorch.BEGIN[function]()


@torch_rule(*functorch.BEGIN_VMAP)
def _begin_vmap(vm: Interpreter, function: Any, batch_size: Any, randomness: str, /) -> Any:
    vm.recorder.transforms.begin(vm.outside.policy.has_seen_change())
    vm.recorder.transforms.begin_vmap(batch_size, randomness)
    return functorch.BEGIN_VMAP[function](concrete(batch_size), randomness)


@torch_rule(*functorch.END)
def _end(vm: Interpreter, function: Any, /) -> Any:
    if vm.recorder.transforms.depth == 1 and _keeps_a_wrapper(vm):
        vm.refuse_opaque("a tensor from inside a torch.func transform is kept outside it")
    else:
        vm.recorder.transforms.end()
    return functorch.END[function]()


def _keeps_a_wrapper(vm: Interpreter) -> bool:
    kept = (leaf for effect in vm.containers.lasting_effects() for leaf in leaves_of(effect.args[1:]))
    return any(isinstance(leaf, Tensor) and functorch.is_wrapper(leaf) for leaf in kept)


@torch_rule(*functorch.WRAPPING, forward_ad.make_dual)
def _wrap(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if function is forward_ad.make_dual and not functorch.is_in_jvp():
        return DECLINE
    return vm.recorder.transforms.call(functorch.WRAPPING.get(function, function), args, kwargs)


@rule(forward_ad.unpack_dual)
def _unpack_dual(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return call_torch(vm, _wrap, function, *args, **kwargs) if vm.recorder.transforms.depth else DECLINE


@torch_rule(functorch.GO_BACKWARD)
def _go_backward(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What `vjp` returns calls this after its transform has ended."""
    transforms = vm.recorder.transforms
    with vm.recorder.paused():
        importlib.import_module("torch._dynamo")  # as the function is about to, which must not be recorded
    transforms.begin(vm.outside.policy.has_seen_change())
    try:
        with torch.autograd.set_multithreading_enabled(False):  # a recording belongs to one thread
            return transforms.call(function, args, kwargs)
    finally:
        vm.notice_failure()
        transforms.end()


@rule(*functorch.SWITCHES)
def _switch(vm: Interpreter, function: Any, /, *args: Any) -> Any:
    """A transform puts these back before it ends."""
    return function(*args) if vm.recorder.transforms.depth else DECLINE


@rule(*functorch.HOOK_SWITCHES)
def _switch_hooks(vm: Interpreter, function: Any, /, *args: Any) -> Any:
    return function(*vm.outside.specialize(args))


@rule(forward_ad.enter_dual_level, forward_ad.exit_dual_level)
def _dual_level(vm: Interpreter, function: Any, /) -> Any:
    """Outside `jvp`, torch would compute tangents beneath the recorder."""
    return run_unrecorded(vm, function) if functorch.is_in_jvp() else DECLINE


@rule(*torch.return_types.all_return_types)
def _rebuild_named_results(vm: Interpreter, cls: Any, items: Any, /) -> Any:
    """What `max` or `sort` returns is a pytree, so a transform takes it apart and makes another."""
    return cls(vm.items(items))


# The user's Python that torch calls back.


def interpreted(vm: Interpreter, function: Callable[..., Any]) -> Callable[..., Any]:
    """What to give torch in place of a function that it calls while this recording lasts."""
    transforms = vm.recorder.transforms
    transforms.stop_probing()  # the twins would call it a second time

    def call(*args: Any, **kwargs: Any) -> Any:
        if not vm.recording:
            return function(*args, **kwargs)
        with functorch.hiding_mode(transforms), transforms:
            result = vm.call(function, args, kwargs)
        return vm.recorder.specialize(result)

    return call


def apply_transformed(vm: Interpreter, function: Any, args: tuple[Any, ...], apply_plain: Callable[..., Any]) -> Any:
    """`function.apply(*args)` under a transform. Torch calls `apply_plain` once it has taken off every wrapper."""
    apply = vars(Function)["apply"].__get__
    tensors = [functorch.unwrap(arg)[0] for arg in args if isinstance(arg, Tensor)]
    vm.recorder.value(tensors)
    generates_rule = vm.getattr(function, "generate_vmap_rule")
    if generates_rule and functorch.is_in_vmap() and any(tensor.requires_grad for tensor in tensors):
        vm.refuse_opaque(f"autograd goes through the rule that vmap generates for {function.__qualname__}")
        return call_unrecorded(vm, apply(None, function), args, {})
    methods = {name: vm.getattr(function, name) for name in ("forward", "setup_context", "backward", "jvp", "vmap")}
    own = {name: method for name, method in methods.items() if method is not getattr(Function, name)}
    members: dict[str, Any] = {name: staticmethod(interpreted(vm, method)) for name, method in own.items()}
    members |= {"generate_vmap_rule": generates_rule, "apply": functools.partial(apply_plain, vm, function)}
    stand_in = type(function.__name__, (Function,), members)
    with functorch.hiding_mode(vm.recorder.transforms):
        return apply(None, stand_in)(*vm.recorder.specialize(args))
