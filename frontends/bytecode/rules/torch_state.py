"""Rules for torch's global state: its switches, the current device, generators and process groups."""

import inspect
from typing import Any

import torch
import torch.distributed as dist

from sferic.frontends._torch.callables import HAS_TORCH_FUNCTION, SET_EVAL_FRAME
from sferic.frontends._torch.functorch import hiding_mode
from sferic.frontends._torch.state import (
    ATTENTION_ORDER_SETTER,
    DEVICE_GETTERS,
    DEVICE_PROPERTIES,
    DEVICE_SETTERS,
    GRAD_SWITCH,
)
from sferic.frontends._torch.tensors import TensorBase
from sferic.frontends.bytecode.interpreter import Interpreter
from sferic.frontends.bytecode.rules.torch_bindings import read_state, run_refused, run_unrecorded, torch_rule
from sferic.frontends.recording import concrete
from sferic.ir._torch import ATTENTION, ATTENTION_ORDER_GETTER, ATTENTION_SWITCHES, attention_order, existing
from sferic.ir.graph import Effect
from sferic.ir.inference import flatten_results
from sferic.ir.ops.collectives import collective, encode_option, run_collective
from sferic.ir.ops.randomness import GENERATOR_OPS

_ATTENTION = "aten.scaled_dot_product_attention"
_SWITCHES = dict(
    [
        GRAD_SWITCH,
        *ATTENTION_SWITCHES,
        (ATTENTION_ORDER_SETTER, attention_order),
        (torch.set_autocast_enabled, torch.is_autocast_enabled),
        (torch.set_autocast_dtype, torch.get_autocast_dtype),
    ]
)
# Each writes to its first argument, if it has any.
_COLLECTIVE_NAMES = (
    "all_reduce broadcast reduce all_gather all_gather_into_tensor reduce_scatter_tensor all_to_all_single barrier"
)
_COLLECTIVES = {getattr(dist, name): name for name in _COLLECTIVE_NAMES.split()} if dist.is_available() else {}


torch_rule(
    torch.get_default_device,
    *existing(torch.cuda, "is_initialized is_current_stream_capturing"),
    *existing(torch.distributed, "is_available is_initialized get_rank get_world_size get_backend"),
)(read_state)


@torch_rule(*_SWITCHES)
def _switch(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or not args:
        return run_refused(vm, function, *args, **kwargs)
    key = (_SWITCHES[function], args[:-1] or (("cuda",) if function is torch.set_autocast_enabled else ()))
    vm.recorder.state.read(*key)
    vm.recorder.state.switched[key] = function
    function(*args)
    # The node wouldn't say which kernels the caller allows, so the chosen one is recorded in its place.
    restricted = any(_SWITCHES.get(setter) in ATTENTION for setter, _ in vm.recorder.state.changes())
    vm.recorder.divided = frozenset([_ATTENTION] if restricted else [])
    return None


@torch_rule(ATTENTION_ORDER_GETTER)
def _attention_order(vm: Interpreter, function: Any, /) -> list[int]:
    return list(vm.recorder.state.read(attention_order, ()))


@torch_rule(
    *DEVICE_GETTERS,
    *existing(torch.cuda, "current_device is_bf16_supported get_device_capability get_device_properties"),
)
def _about_device(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.cuda.is_available():
        vm.recorder.state.first_device()
    return run_unrecorded(vm, function, *vm.recorder.specialize(args), **kwargs)


torch_rule(*DEVICE_PROPERTIES)(run_unrecorded)


@torch_rule(*DEVICE_SETTERS)
def _set_device(vm: Interpreter, function: Any, index: Any, /) -> Any:
    """Each op of torch's runs on its tensors' GPU, whichever is current, so no node is needed."""
    if not torch.cuda.is_available():
        return run_refused(vm, function, index)
    state = vm.recorder.state
    first = state.first_device()
    state.switched[DEVICE_GETTERS[0], ()] = torch.cuda.set_device
    result = function(vm.recorder.specialize(index))
    state.has_left_device |= torch.cuda.current_device() != first
    return result


torch_rule(*existing(torch.inference_mode, "__enter__ __exit__"))(run_unrecorded)


@torch_rule(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled)
def _autocast_cache(vm: Interpreter, function: Any, /, *enabled: bool) -> bool | None:
    if not enabled:
        return vm.recorder.autocast_cache
    (vm.recorder.autocast_cache,) = enabled
    return None


@torch_rule(*existing(TensorBase, "to type half bfloat16"))
def _cast(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    vm.recorder.casts_by_name = True
    try:
        return function(*args, **kwargs)
    finally:
        vm.recorder.casts_by_name = False


@torch_rule(*HAS_TORCH_FUNCTION)
def _has_torch_function(vm: Interpreter, function: Any, /, *args: Any) -> bool:
    # The mode that sets a default device only fills in an argument, which it does again for the C++ binding.
    with hiding_mode(vm.recorder.transforms):
        return bool(function(*args)) and not vm.recorder.state.has_default_device


@torch_rule(torch.backends.mha.get_fastpath_enabled)
def _has_fast_path(vm: Interpreter, function: Any, /) -> bool:
    """Under a default device, eager leaves attention's fast path because of `has_torch_function`."""
    return bool(vm.recorder.state.read(function, ())) and not vm.recorder.state.has_default_device


@torch_rule(*SET_EVAL_FRAME)
def _set_eval_frame(vm: Interpreter, function: Any, callback: Any, /) -> Any:
    """`torch.compiler.disable` turns Dynamo off, which changes nothing here."""
    if callback is None or callback is False:
        return function(callback)
    return vm.recorder.give_up("the function calls one that `torch.compile` has wrapped", function, callback)


# Calls that become nodes, which keep their order.


@torch_rule(*GENERATOR_OPS)
def _make_or_seed_generator(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.keys() - {"seed", "device"} or any(isinstance(argument, torch.Tensor) for argument in args):
        return run_refused(vm, function, *args, **kwargs)
    args = (*args, *kwargs.values())
    with vm.recorder.paused():
        generator = function(*concrete(args))
    values = vm.recorder.value(args)
    if values is not None:
        vm.recorder.append(GENERATOR_OPS[function], values, [generator], Effect.RANDOM)
    return generator


@torch_rule(*_COLLECTIVES)
def _collective(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = dict(inspect.signature(function).bind(*args, **kwargs).arguments)
    name = _COLLECTIVES[function]
    targets = [] if name == "barrier" else flatten_results(given.pop(next(iter(given))))
    values = [encode_option(keyword, value) for keyword, value in given.items()]
    if any(value is NotImplemented for value in values) or not all(isinstance(t, torch.Tensor) for t in targets):
        return run_refused(vm, function, *args, **kwargs)
    written = [target.detach() for target in targets]
    real = (name, written, tuple(given), *values)
    recorded = vm.recorder.value(real)
    if recorded is None:
        return run_refused(vm, function, *args, **kwargs)
    with vm.recorder.paused():
        results = run_collective(*concrete(real))
    vm.recorder.append(collective, recorded, results, Effect.EXTERNAL, like=recorded[1])
    for target, result in zip(written, results, strict=True):
        vm.recorder.attribute(target, "data").copy_(result)  # a collective advances no version counter
    return None
