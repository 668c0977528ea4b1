"""Rules for `torch.distributed`'s process groups and collectives, which become nodes that keep their order."""

import types
from typing import Any

import torch
import torch.distributed as dist
from attrs import evolve

from sferic.frontends._torch import subclasses
from sferic.frontends.bytecode.calls import DECLINE, family, rule
from sferic.frontends.bytecode.interpreter import Interpreter
from sferic.frontends.bytecode.rules.torch_bindings import run_unrecorded
from sferic.frontends.bytecode.rules.torch_dispatch import NATIVE, OPS, Args, Kwargs, record_call
from sferic.frontends.recording import concrete
from sferic.frontends.recording.calls import OverloadInfo
from sferic.frontends.recording.wrappers import tensors_in
from sferic.ir.builder import bind
from sferic.ir.graph import Effect
from sferic.ir.ops import collectives
from sferic.ir.types import TensorType
from sferic.ir.values import Value, values_in

# Process groups.


def _look_up(vm: Interpreter, function: Any, /, *args: Any) -> Any:
    return vm.outside.guarded_call(function, *args) if all(map(vm.outside.operand, args)) else DECLINE


if dist.is_available():
    _GROUP = vars(dist.ProcessGroup)
    rule(_GROUP["size"].__func__, _GROUP["rank"].__func__, _GROUP["group_name"].fget)(_look_up)


@family
def _helpers(function: Any) -> Any:
    if type(function) is not types.FunctionType or not str(function.__module__).startswith("torch.distributed."):
        return None
    if function.__name__ == subclasses.ASKS_FOR_TRACING:
        return run_unrecorded
    return _look_up if function.__name__ in subclasses.GROUP_LOOKUPS else None


# Functional collectives. Each gets its wait at once, and `transforms/collectives.py` moves that down.

# The length of a result's first axis, from that of the argument and the further arguments.
_LENGTHS: dict[str, Any] = {
    "all_reduce": lambda length, *_: length,
    "broadcast": lambda length, *_: length,
    "all_gather_into_tensor": lambda length, ranks, _: length * ranks,
    "reduce_scatter_tensor": lambda length, _, ranks, __: length // ranks,
    "all_to_all_single": lambda length, received, *_: sum(received),
}


def _functional(vm: Interpreter, info: OverloadInfo, args: Args, kwargs: Kwargs) -> Any:
    name, recorder = info.op.packet.partition(".")[2], vm.recorder
    if name == "wait_tensor":
        return _wait(vm, *args, *kwargs.values())
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(args, kwargs)):
        return record_call(vm, info.overload, args, kwargs, info)
    if name.startswith("_wrap"):  # it only puts its argument in an AsyncCollectiveTensor
        return info.overload(*args, **kwargs)
    length = _LENGTHS.get(name.removesuffix("_coalesced"))
    if length is None:
        recorder.has_met_native_code = True
        return _declined(vm, f"{info.op} can't be recorded")
    given, *options, group = bind(info.op, args, kwargs)
    real = (given, *options, group if isinstance(group, str) else group.group_name)
    if recorder.value(real) is None:
        return NotImplemented
    values = recorder.argument(real, detach=True)
    started = collectives.start_collective(info.op, *concrete(real))
    results = list(collectives.wait_for(started))
    (pending,) = recorder.append(collectives.start, (info.op, *values), [started], Effect.EXTERNAL)
    like = []
    for value in values_in(values[:1]):
        shape = (length(value.shape[0], *values[1:]), *value.shape[1:]) if value.ndim else ()
        like.append(evolve(value, type=TensorType.dense(value.dtype, shape, value.device)))
    recorder.append(collectives.wait, (pending,), results, Effect.EXTERNAL, like=like)
    return results[0] if isinstance(given, torch.Tensor) else results


def _declined(vm: Interpreter, reason: str) -> Any:
    vm.recorder.fail(reason)
    return NotImplemented


def _wait(vm: Interpreter, tensor: torch.Tensor) -> torch.Tensor:
    """Only an input can still be under way. The guards wait for it, since any node might read it."""
    value = vm.recorder.value(tensor)
    if type(value) is Value and (origin := vm.recorder.builder.origins.get(value.name)) is not None:
        vm.outside.guarded_call(_await, vm.outside.inputs[origin][1])
    return tensor


def _await(tensor: torch.Tensor) -> None:
    collectives.wait_tensor(tensor.detach())


def _guard_pending(vm: Interpreter, wrapper: Any, info: OverloadInfo | None) -> None:
    """Whether it has been waited for changes no result."""
    if id(wrapper) in vm.outside.paths:
        _wait(vm, vm.getattr(wrapper, "elem"))


OPS["_c10d_functional"] = _functional
OPS["_c10d_functional_autograd"] = lambda vm, info, args, kwargs: record_call(vm, info.overload, args, kwargs, info)
NATIVE["AsyncCollectiveTensor"] = _guard_pending
