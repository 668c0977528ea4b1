"""Rules for `DTensor` and `DeviceMesh`. Their code is partly C++ and full of caches, so it runs natively."""

import types
from typing import Any

import torch

from sferic.frontends._torch import subclasses
from sferic.frontends.bytecode.calls import DECLINE, family
from sferic.frontends.bytecode.interpreter import Interpreter
from sferic.frontends.bytecode.kinds import Kind, kind_of
from sferic.frontends.bytecode.rules.pure import call_pure, is_readable
from sferic.frontends.bytecode.rules.torch_dispatch import NATIVE, guard_native, record_call
from sferic.frontends.guards.boundary import GuardKind
from sferic.frontends.guards.paths import Attribute, CallResult, Constant
from sferic.frontends.recording.calls import OverloadInfo
from sferic.frontends.recording.wrappers import is_wrapper_subclass

_CONVERSIONS = ("from_local", "to_local", "redistribute", "full_tensor")
_OF_THE_SPEC = ("placements", "device_mesh")
_OF_A_MESH = """
    size ndim shape device_type mesh_dim_names get_group get_rank get_local_rank get_coordinate __getitem__ __eq__
"""


def _guard_dtensor(vm: Interpreter, tensor: Any, info: OverloadInfo | None) -> None:
    outside, guarded = vm.outside, vm.rule_state.setdefault(_guard_dtensor, set())
    if not guarded:
        guarded.add(None)
        vm.recorder.state.read(subclasses.replicates_implicitly, ())
        vm.recorder.state.read(subclasses.tracks_random_offsets, ())
    if info is not None:
        dispatcher, handlers = subclasses.DTENSOR_HANDLERS
        vm.containers.has(vm.getattr(vm.getattr(type(tensor), dispatcher), handlers), info.overload)
        if info.op.schema.random and (subclasses.tracks_random_offsets() or tensor.device.type != "cpu"):
            vm.refuse_opaque("it draws random numbers for a DTensor, which moves the generator")
    path, spec = outside.paths.get(id(tensor)), getattr(tensor, subclasses.SPEC)
    if path is not None and id(tensor) not in guarded:
        guarded.add(id(tensor))
        local = vm.getattr(tensor, subclasses.LOCAL_TENSOR)
        vm.recorder.value(local)
        outside.guard(GuardKind.IS, CallResult(_same_spec, (Attribute(path, subclasses.SPEC), Constant(spec))), True)
        vm.finalizers.append(lambda: _require_unchanged(vm, tensor, spec, local))
    if id(spec) not in guarded:
        guarded.add(id(spec))
        vm.finalizers.append(lambda: _require_no_mask(vm, spec))


def _same_spec(found: Any, expected: Any) -> bool:
    return found is expected or (found.mesh is expected.mesh and bool(found == expected))


def _require_unchanged(vm: Interpreter, tensor: Any, spec: Any, local: Any) -> None:
    if getattr(tensor, subclasses.SPEC) != spec or getattr(tensor, subclasses.LOCAL_TENSOR) is not local:
        vm.recorder.fail("it changes the placements of a DTensor that it didn't make")


def _require_no_mask(vm: Interpreter, spec: Any) -> None:
    if subclasses.holds_mask(spec):
        vm.recorder.fail("the result of a sharded embedding outlives the call before it is reduced")


NATIVE["DTensor"] = _guard_dtensor


def _is_mesh(value: Any) -> bool:
    return type(value).__name__ == "DeviceMesh" and type(value).__module__ == "torch.distributed.device_mesh"


def _guard_options(vm: Interpreter, options: list[Any]) -> bool:
    """Guard meshes by identity, and all else by value. False if that can't be done."""
    for mesh in filter(_is_mesh, options):
        vm.outside.guard_identity(mesh)
    return is_readable(vm, [option for option in options if not _is_mesh(option)])


def _convert(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = [*args, *kwargs.values()]
    has_mesh = function.__name__ != "from_local" or any(map(_is_mesh, given))
    if not (has_mesh and _guard_options(vm, [each for each in given if not isinstance(each, torch.Tensor)])):
        return DECLINE
    vm.recorder.specialize(given)
    return record_call(vm, function, args, kwargs)


def _read(vm: Interpreter, function: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A question whose answer follows from a DTensor's spec, or from which mesh it is."""
    if is_wrapper_subclass(owner):
        guard_native(vm, owner)
    elif not _guard_options(vm, [owner, *args, *kwargs.values()]):
        return DECLINE
    with vm.recorder.paused():
        answer = function(owner, *args, **kwargs)
    if type(answer) is list:
        return answer.copy()
    if not vm.outside.operand(answer):
        vm.outside.register(Constant(answer), answer)
    return answer


@family
def _native(function: Any) -> Any:
    if not isinstance(function, type | types.FunctionType) or not str(function.__module__).startswith("torch.dist"):
        return None
    if isinstance(function, type):
        return call_pure if kind_of(function) is Kind.VALUE else None  # a placement
    owner, _, name = function.__qualname__.partition(".")
    if owner == "DTensor":
        return _convert if name in _CONVERSIONS else _read if name in _OF_THE_SPEC else None
    return _read if owner == "DeviceMesh" and name in _OF_A_MESH.split() else None
