"""Look-ups with a key that changes from call to call, such as `adapters[name]` or `step in milestones`.

The guards repeat the look-up with each call's key, so they cover what is found, and leave the key free.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from attrs import frozen

from sferic.frontends.bytecode.deferred import DEFERRED, DeferredCall, OutsideString, current_value
from sferic.frontends.guards.boundary import GuardKind, make_tuple
from sferic.frontends.guards.paths import MISSING, AccessPath, CallResult, Constant, Formula, Item
from sferic.frontends.recording import is_symbolic
from sferic.frontends.recording.numbers import can_be_symbolic
from sferic.ir.sizes import Size
from sferic.ir.types import ScalarType

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter


def path_to(vm: Interpreter, value: Any) -> AccessPath | None:
    """How the guards can compute a value, if it follows from constants and from outside numbers and strings."""
    cls = type(value)
    if cls in DEFERRED:
        return path_to(vm, value.recipe)
    if cls is OutsideString:
        path: AccessPath = value.path
        return path
    if cls is DeferredCall:
        return call_path(vm, value.function, *value.args)
    if is_symbolic(value):
        return _path_to_size(vm, vm.recorder.value(value))
    if vm.outside.is_constant(value):
        return Constant(value)
    return call_path(vm, make_tuple, *value) if cls is tuple else None


def call_path(vm: Interpreter, function: Callable[..., Any], *args: Any) -> AccessPath | None:
    paths: Any = tuple(path_to(vm, arg) for arg in args)
    return CallResult(function, paths) if all(paths) else None


def _path_to_size(vm: Interpreter, size: Any) -> AccessPath | None:
    if type(size) is not Size:
        return None
    paths = {
        str(value.type.size): path
        for (path, _), value in zip(vm.outside.inputs, vm.recorder.builder.inputs, strict=False)
        if type(value.type) is ScalarType
    }
    if not size.symbols <= paths.keys():
        return None
    if size.is_symbol:
        return paths[size.text]
    return CallResult(Formula(size), tuple(paths[name] for name in sorted(size.symbols)))


def read_found(vm: Interpreter, path: AccessPath, value: Any) -> Any:
    """Guard what a changing key has found. A number is symbolic at once, since the next key will find another."""
    outside = vm.outside
    if path not in outside.values:
        is_number = can_be_symbolic(value)
        outside.values[path] = outside.symbolic_number(path, value) if is_number else outside.read(path, value)
    return outside.values[path]


@frozen
class Lookup:
    """One changing key, in a container that still holds what it held when the call began."""

    vm: Interpreter
    container: Any
    key: Any  # in this call
    container_path: AccessPath
    key_path: AccessPath

    @staticmethod
    def of(vm: Interpreter, container: Any, key: Any) -> Lookup | None:
        """None if the key doesn't change, or if the guards can't repeat the look-up."""
        if (plain := current_value(key)) is key or (key_path := path_to(vm, key)) is None:
            return None
        if type(container) in (tuple, frozenset) and vm.outside.is_constant(container):
            return Lookup(vm, container, plain, Constant(container), key_path)
        shared = vm.containers.find(container)
        if shared is None or shared.before is not None:
            return None
        shared.is_probed = True
        return Lookup(vm, container, plain, shared.path, key_path)

    def has(self, base: Any) -> bool:
        """Whether the key is in a dict or a set, of the builtin class `base`."""
        found: bool = base.__contains__(self.container, self.key)
        if type(self.container) is base:
            self.vm.outside.guard(GuardKind.HAS if found else GuardKind.LACKS, self.container_path, self.key_path)
        else:
            self.vm.outside.read(CallResult(base.__contains__, (self.container_path, self.key_path)), found)
        return found

    def value(self) -> Any:
        """A dict's value, or MISSING."""
        if not self.has(dict):
            return MISSING
        path: AccessPath = Item(self.container_path, self.key_path)
        if type(self.container) is not dict:
            path = CallResult(dict.get, (self.container_path, self.key_path, Constant(MISSING)))
        return read_found(self.vm, path, dict.get(self.container, self.key))

    def item(self) -> Any:
        """An item of a list or a tuple, or MISSING if the key is no index of one."""
        sequence, index = self.container, self.key
        if type(sequence) not in (list, tuple) or not hasattr(index, "__index__"):
            return MISSING
        if not -len(sequence) <= index < len(sequence):
            return MISSING
        return read_found(self.vm, Item(self.container_path, self.key_path), sequence[index])
