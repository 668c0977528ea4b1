"""Outside lists of numbers that become tensors, such as the tokens of a prompt.

Once such a list is seen to change, the guards make the tensor, and it is an input of the graph like any other. So
neither the list's length nor its numbers are guarded.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from attrs import frozen

from sferic.frontends.bytecode.deferred import current_value, visible_type
from sferic.frontends.bytecode.kinds import parts
from sferic.frontends.bytecode.lookups import call_path, path_to
from sferic.frontends.guards.boundary import make_list
from sferic.frontends.guards.paths import AccessPath, CallResult
from sferic.frontends.recording import is_symbolic

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter

_NUMBERS = frozenset({int, float, bool})
_DEEPEST = 8


@frozen(repr=False)
class _Converter:
    """Guards call it, so it must run no code of the user's, and depend on no state that the call may switch."""

    dtype: torch.dtype | None
    default: torch.dtype

    def __repr__(self) -> str:
        return "torch.tensor"

    shown_as = "torch.tensor"

    def __call__(self, data: list[Any]) -> torch.Tensor:
        classes = _classes_in(data, _DEEPEST)
        if type(data) is not list or not classes <= _NUMBERS:
            raise TypeError("not a list of numbers")
        dtype = self.dtype or (self.default if float in classes or not classes else None)
        if not torch.is_inference_mode_enabled():
            return torch.tensor(data, dtype=dtype, device="cpu")
        with torch.inference_mode(False):
            return torch.tensor(data, dtype=dtype, device="cpu")


def _classes_in(data: Any, depth: int) -> set[type]:
    if type(data) is not list or not depth:
        return {type(data)}
    classes = set(map(type, data))
    return set().union(*(_classes_in(item, depth - 1) for item in data)) if list in classes else classes


def as_input(vm: Interpreter, data: list[Any], dtype: torch.dtype | None) -> torch.Tensor | None:
    """A CPU tensor with the list's numbers, which must not be written to. None: the list is to be read item by item."""
    shared = vm.containers.find(data)
    if shared is not None and shared.appended and shared.view is None and not shared.popped:
        return _with_appended(vm, shared.path, list(shared.before or ()), shared.appended, dtype)
    # Guards see each list as it was at entry, and any list inside an outside one may be one that the call has changed.
    changed = [other for other in vm.containers.shared.values() if other.before is not None and other.base is list]
    if changed and (shared is None or shared in changed or list in map(type, data)):
        return None
    path = _path_to(vm, data, _DEEPEST)
    return None if path is None else _convert(vm, path, data, dtype)


def _path_to(vm: Interpreter, data: Any, depth: int) -> AccessPath | None:
    """The path to an outside list, or to a fresh list of those, as in `torch.tensor([tokens])`."""
    if type(data) is not list or not depth:
        return None
    if id(data) in vm.outside.paths or not data or type(data[0]) is not list:
        return vm.outside.paths.get(id(data))
    paths: Any = tuple(_path_to(vm, item, depth - 1) for item in data)
    return CallResult(make_list, paths) if all(paths) else None


def _convert(vm: Interpreter, source: AccessPath, data: list[Any], dtype: torch.dtype | None) -> torch.Tensor | None:
    outside, converter = vm.outside, _Converter(dtype, torch.get_default_dtype())
    path = CallResult(converter, (source,))
    if path not in outside.values:
        try:
            with vm.recorder.paused():
                tensor = converter(data)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            return None
        if not outside.policy.varies(source, repr(data)):
            # The policy takes note, so that the next trace knows which sizes have changed.
            outside.policy.varying_axes(path, tensor, False)
            outside.policy.varies(CallResult(len, (source,)), len(data))
            return None
        outside.values[path] = outside.read(path, tensor)
    found: torch.Tensor = outside.values[path]
    return found


def _with_appended(
    vm: Interpreter, source: AccessPath, before: list[Any], appended: list[Any], dtype: torch.dtype | None
) -> torch.Tensor | None:
    classes = {*map(type, before)}
    if len(classes) != 1 or not classes <= _NUMBERS or classes != {*map(visible_type, appended)}:
        return None
    if (start := _convert(vm, source, before, dtype)) is None:
        return None
    return torch.cat([start, vm.call(torch.tensor, (tuple(appended),), {"dtype": start.dtype, "device": "cpu"})])


def derived(vm: Interpreter, method: Any, *operands: Any) -> list[Any] | None:
    """A slice, copy, sum or repetition of lists of numbers. If the guards can make it anew, it is an outside list."""
    lists = [operand for operand in operands if type(operand) is list]
    sources = [shared for shared in map(vm.containers.find, lists) if shared]
    may_change = any(shared.real for shared in sources) or any(map(is_symbolic, operands))
    if not may_change or any(shared.before is not None for shared in sources):
        return None
    if not all({*map(visible_type, each)} <= _NUMBERS for each in lists):
        return None
    paths: Any = tuple(_operand_path(vm, operand) for operand in operands)
    if not all(paths):
        return None
    result: list[Any] = method(*current_value(operands, copy=True))
    serial = vm.rule_state[derived] = vm.rule_state.get(derived, 0) + 1  # two equal slices are two lists
    vm.outside.register(CallResult(method, paths, serial), result)
    return result


def _operand_path(vm: Interpreter, operand: Any) -> AccessPath | None:
    if type(operand) is slice:
        return call_path(vm, slice, *parts(operand))
    if type(operand) is list:
        return vm.outside.paths.get(id(operand)) or call_path(vm, make_list, *operand)
    return path_to(vm, operand) if visible_type(operand) is int else None
