"""Keep track of what a call takes from the world outside it, and of what it does to that world.

Every object that the interpreter can reach is either *outside*, with a path in this table, or *fresh*: made by
this call. To keep that true, nothing is taken out of an outside object except through `Outside.read`.
"""

import functools
from collections.abc import Callable, Iterable
from types import CellType
from typing import Any, NamedTuple, Protocol

import torch

from sferic.frontends._torch.subclasses import without_subclass_overrides
from sferic.frontends._torch.tensors import is_static, mark_static
from sferic.frontends.bytecode import deferred
from sferic.frontends.bytecode.deferred import DeferredCall, DeferredText, OutsideString
from sferic.frontends.bytecode.kinds import ATOMS, Kind, from_parts, is_free_builtin, is_numpy_number, kind_of, parts
from sferic.frontends.bytecode.rehearsal import Rehearsal
from sferic.frontends.bytecode.torch_recorder import TorchRecorder
from sferic.frontends.guards import paths
from sferic.frontends.guards.boundary import Guard, GuardKind, RandomStream
from sferic.frontends.guards.paths import AccessPath, Attribute, CallResult, Constant, Item
from sferic.frontends.recording import is_symbolic
from sferic.frontends.recording.numbers import SymbolicInt, can_be_symbolic
from sferic.frontends.recording.wrappers import as_class, is_plain_subclass, is_wrapper_subclass
from sferic.ir._torch import version_of
from sferic.ir.graph import Source

_line = functools.lru_cache(maxsize=1024)(Source)  # with no module, so that all layers' guards share one


class Policy(Protocol):
    """Decides which numbers, strings and sizes are symbolic."""

    def varies(self, path: AccessPath, value: float | str) -> bool: ...

    def has_seen_change(self) -> bool:
        """Whether any of them can have changed since an earlier trace."""

    def varying_axes(self, path: AccessPath, tensor: torch.Tensor, static: bool) -> tuple[dict[int, Any], set[int]]:
        """The symbolic axes, each with a key that equal axes share, and the axes whose stride varies by itself."""


class SideEffect(NamedTuple):
    """A call that later calls of the function make after the graph."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    observable: bool = True  # whether the program itself could notice it


def increment(old: Any, new: Any) -> int | None:
    """The constant by which one symbolic int exceeds another, if there is one.

    An effect adds that to a counter as it stands then, since other threads may have counted while the graph ran.
    """
    if type(old) is not SymbolicInt or type(new) is not SymbolicInt:
        return None
    difference = new.argument - old.argument
    return difference if type(difference) is int else None


def _add_to_field(field: Any, owner: Any, amount: int) -> None:
    if field.__name__ == "cell_contents":
        owner.cell_contents += amount
    else:
        field.__set__(owner, field.__get__(owner) + amount)


class Outside:
    """The guards, inputs and effects of one recording, with the path of each outside object by its id."""

    def __init__(self, recorder: TorchRecorder, policy: Policy) -> None:
        self.recorder = recorder
        self.policy = policy
        self.is_open = True
        self.rehearsal: Rehearsal | None = None  # if the call is to be taken back
        self.paths: dict[int, AccessPath] = {}
        self.objects: list[Any] = []  # kept alive, so that no id is used again
        self.fresh_identities: dict[int, Any] = {}  # the fresh objects of the kind IDENTITY, such as classes
        self.guards: list[Guard] = []
        self.effects: list[SideEffect] = []
        self.inputs: list[tuple[AccessPath, Any]] = []
        self.streams: dict[int, RandomStream] = {}
        self.values: dict[AccessPath, Any] = {}  # what `attribute` and `guarded_call` have read
        self.fields: dict[Any, dict[int, Any]] = {}  # for each field kept in C, its value in each owner
        self.written_fields: set[Any] = set()
        self.distinguished: dict[int, AccessPath] = {}  # the objects that the program has told apart by address
        self.shared_arrays: dict[int, Any] = {}  # the fresh arrays whose memory a tensor may share
        self.static_wrappers: set[AccessPath] = set()  # of the subclasses that are weights, as their parts then are
        self.versions: dict[int, tuple[torch.Tensor, int]] = {}  # see `watch_version`
        self.identities: set[int] = set()  # the objects whose identity is guarded

    def close(self) -> None:
        """From now on everything counts as fresh."""
        self.is_open = False
        known_objects = self.paths, self.objects, self.fresh_identities, self.shared_arrays
        for table in (*known_objects, self.values, self.fields, self.effects, self.versions):
            table.clear()

    def end_rehearsal(self) -> None:
        """Whatever hasn't been undone by now stands."""
        rehearsal, self.rehearsal, self.recorder.rehearsal = self.rehearsal, None, None
        if rehearsal:
            rehearsal.keep()

    def path_of(self, value: Any) -> AccessPath | None:
        path = self.paths.get(id(value))
        if path is None and self.is_open and kind_of(type(value)) is Kind.IDENTITY:
            return None if id(value) in self.fresh_identities else Constant(value)
        return path

    def is_constant(self, value: Any) -> bool:
        """Whether the value is the same on each call that the guards let through."""
        cls = type(value)
        if cls in ATOMS:
            return True
        kind = kind_of(cls)
        if kind is Kind.TUPLE:
            return all(map(self.is_constant, parts(value)))
        if kind is Kind.IDENTITY:
            return id(value) not in self.fresh_identities and deferred.current_value(value) is value
        return kind is Kind.VALUE or is_free_builtin(value)

    def guard(self, kind: GuardKind, path: AccessPath, expected: Any) -> None:
        if self.is_open:
            where = self.recorder.builder.locate()
            self.guards.append(Guard(kind, path, expected, where and _line(where.file, where.line)))

    def read(self, path: AccessPath, value: Any, may_vary: bool = True) -> Any:
        """Guard a value that was found at a path, and give what the interpreter should work with."""
        if not self.is_open:
            return value
        cls = type(value)
        kind = kind_of(cls)
        if kind is Kind.IDENTITY:
            self.guard(GuardKind.IS, path, value)
        elif may_vary and self._varies(path, value):
            return self.symbolic_number(path, value)
        elif may_vary and cls is str and self.policy.varies(path, value):
            self.guard(GuardKind.TYPE, path, str)
            return DeferredText(OutsideString(path, value))
        elif may_vary and is_numpy_number(cls) and self._varies(path, value.item()):
            self.guard(GuardKind.TYPE, path, cls)
            number = value.item()
            return deferred.DeferredScalar(cls, self.symbolic_number(CallResult(type(number), (path,)), number))
        elif kind is Kind.VALUE or is_free_builtin(value):
            self.guard(GuardKind.EQUALS, path, value)
        elif kind is Kind.TUPLE:
            return self._read_tuple(path, value, may_vary)
        elif id(value) in self.paths:
            self.register(path, value)
        else:
            self.guard(GuardKind.TYPE, path, cls)
            self.register(path, value)
            if is_wrapper_subclass(value) and self._is_static(path, value):
                self.static_wrappers |= {path, Attribute(path, "__dict__")}
        return value

    def _is_static(self, path: AccessPath, tensor: torch.Tensor) -> bool:
        base = path.base if isinstance(path, Item | Attribute) else None
        return (
            is_static(tensor)
            or (base is not None and paths.last_step(base) == "_buffers")
            or base in self.static_wrappers
            or (_is_optimizer_state(base) and tensor.is_cuda)
        )

    def register(self, path: AccessPath, value: Any) -> None:
        """Note an object whose type needs no guard."""
        known = self.paths.get(id(value))
        if known is None and self.is_open:
            self.paths[id(value)] = path
            self.objects.append(value)
        elif known != path:
            self.guard(GuardKind.SAME, path, known)

    def symbolic_number(self, path: AccessPath, value: float) -> Any:
        """Make a number an input of the graph."""
        self.guard(GuardKind.TYPE, path, type(value))
        self.inputs.append((path, value))
        return self.recorder.add_number(value, paths.describe(path))

    def _varies(self, path: AccessPath, value: Any) -> bool:
        return can_be_symbolic(value) and self.policy.varies(path, value)

    def _holds_varying(self, path: AccessPath, value: Any) -> bool:
        if type(value) in (tuple, torch.Size):
            varying = [self._holds_varying(Item(path, index), item) for index, item in enumerate(value)]
            return any(varying)  # of a list, so that the policy sees every item
        return self._varies(path, value.item() if is_numpy_number(type(value)) else value)

    def _read_tuple(self, path: AccessPath, value: Any, may_vary: bool) -> Any:
        cls, old = type(value), parts(value)
        if not cls.__dictoffset__ and self.is_constant(value) and not (may_vary and self._holds_varying(path, value)):
            self.guard(GuardKind.EQUALS, path, value)
            return value
        self.guard(GuardKind.TYPE, path, cls)
        items = path if cls in (tuple, torch.Size) else CallResult(parts, (path,))
        self.guard(GuardKind.LENGTH, items, len(old))
        may_vary = may_vary and not cls.__dictoffset__  # a copy would lose the attributes
        new = [self.read(Item(items, index), item, may_vary) for index, item in enumerate(old)]
        if any(a is not b for a, b in zip(old, new, strict=True)):
            return from_parts(cls, *new)
        if id(value) not in self.paths:
            self.register(path, value)
        return value

    def attribute(self, owner: Any, name: str) -> Any:
        """An attribute that C code keeps and that this call doesn't write."""
        base = self.paths.get(id(owner))
        if base is None:
            return getattr(owner, name)
        path = Attribute(base, name)
        if path not in self.values:
            self.values[path] = self.read(path, getattr(owner, name))
        return self.values[path]

    def operand(self, value: Any) -> AccessPath | None:
        """A path for an outside object or a constant; None for anything else."""
        return self.paths.get(id(value)) or (Constant(value) if self.is_constant(value) else None)

    def guarded_call(self, function: Callable[..., Any], *args: Any, may_vary: bool = False) -> Any:
        """Call a function that only looks something up, and guard its result. No argument may be fresh."""
        operands: Any = tuple(map(self.operand, args))
        if not self.is_open:
            return function(*args)
        path = CallResult(function, operands)
        if path not in self.values:
            try:
                with self.recorder.paused():
                    value = function(*args)
            except Exception as error:
                self.recorder.fail(f"a look-up that it makes raises {type(error).__name__}", transient=True)
                raise
            self.values[path] = self.read(path, value, may_vary)
        return self.values[path]

    def field(self, owner: Any, field: Any, path: AccessPath | None = None) -> Any:
        """A slot, a cell's contents or another field kept in C; MISSING if it is empty."""
        base = self.path_of(owner)
        if base is None:
            return deferred.read_field(field, owner)
        values = self.fields.setdefault(field, {})
        if id(owner) not in values:
            value = deferred.read_field(field, owner)
            if path is None or value is paths.MISSING:
                path = CallResult(deferred.read_field, (Constant(field), base))
            values[id(owner)] = self.read(path, value)
        return values[id(owner)]

    def cell_contents(self, cell: CellType) -> Any:
        path = self.paths.get(id(cell))
        return self.field(cell, deferred.CELL_CONTENTS, path and Attribute(path, "cell_contents"))

    def set_field(self, owner: Any, field: Any, value: Any) -> None:
        """Write a field, or with MISSING, empty it."""
        method, args = (field.__delete__, ()) if value is paths.MISSING else (field.__set__, (value,))
        if self.path_of(owner) is None:
            method(owner, *args)
            return
        old = deferred.read_field(field, owner)
        method(owner, *map(deferred.current_value, args))
        if self.rehearsal:
            self.rehearsal.after_field_change(owner, field, old)
        if amount := increment(self.fields.get(field, {}).get(id(owner)), value):
            self.add_effect(_add_to_field, field, owner, amount)
        else:
            self.add_effect(method, owner, *args)
        self.fields.setdefault(field, {})[id(owner)] = value
        self.written_fields.add(field)

    def add_effect(self, function: Callable[..., Any], *args: Any, observable: bool = True) -> None:
        """Have later calls make this call after the graph. Fresh arguments are rebuilt as the function left them."""
        if self.is_open:
            self.effects.append(SideEffect(function, args, observable))

    def watch_version(self, tensor: torch.Tensor) -> None:
        """An effect advances this input's version, since the graph writes to its inner tensors or to its new data."""
        self.versions.setdefault(id(tensor), (tensor, version_of(tensor)))

    def repeat_versions(self) -> None:
        with without_subclass_overrides():
            written = [tensor for tensor, version in self.versions.values() if version_of(tensor) != version]
        if written:
            self.add_effect(torch.autograd.graph.increment_version, written, observable=False)

    def guard_identity(self, value: Any) -> None:
        """Guard that an outside object is this very object."""
        path = self.paths.get(id(value))
        if path is not None and type(path) is not Constant and id(value) not in self.identities:
            self.identities.add(id(value))
            self.guard(GuardKind.IS, path, value)

    def specialize(self, value: Any) -> Any:
        """Guard or check that the symbolic numbers in a value are what they are now, and give the plain value."""
        cls = type(value)
        if cls in deferred.DEFERRED:
            self.specialize(value.recipe)
        elif cls is OutsideString:
            self.guard(GuardKind.EQUALS, value.path, value.value)
        elif cls is DeferredCall:
            self._specialize_all(value.args)
        elif is_symbolic(value):
            self.recorder.specialize(value)
        elif kind_of(cls) is Kind.TUPLE:
            for item in parts(value):
                self.specialize(item)
        return deferred.current_value(value)

    def _specialize_all(self, value: Any) -> None:
        if type(value) in (tuple, list, dict):
            for item in value.values() if type(value) is dict else value:
                self._specialize_all(item)
        elif isinstance(value, torch.Tensor) or id(value) in self.paths:
            self.recorder.fail("it computes with the printed form of a tensor or an object")
        else:
            self.specialize(value)

    def note_identity(self, value: Any) -> None:
        """The program has told this object from others by its address."""
        if kind_of(type(value)) is Kind.TUPLE:
            for part in parts(value):
                self.note_identity(part)
        elif path := self.paths.get(id(value)):
            self.distinguished[id(value)] = path

    def keep_distinct(self, objects: Iterable[AccessPath]) -> None:
        first, *others = [*objects] or [Constant(None)]
        if others and any(type(path) is not Constant for path in (first, *others)):
            self.guard(GuardKind.DISTINCT, first, tuple(others))

    def guard_aliases(self) -> None:
        """Objects that this call told apart, or wrote to apart, must be distinct on later calls too."""
        self.keep_distinct(self.distinguished.values())
        for field in self.written_fields:
            self.keep_distinct(self.paths[owner] for owner in self.fields[field] if owner in self.paths)

    def _add_through_alias(self, path: AccessPath, tensor: torch.Tensor) -> None:
        """The program gets a plain alias, so that none of its ops calls the subclass's `__torch_function__`."""
        plain = self.guarded_call(as_class, tensor)
        if self._is_static(path, tensor):
            mark_static(plain)
        self.add_input(plain)
        self.recorder.add_alias(tensor, plain)

    def add_input(self, value: Any) -> None:
        """Make an outside tensor or generator an input of the graph, now that an op needs it."""
        path = self.paths.get(id(value))
        if path is None:
            return
        if is_plain_subclass(value):
            return self._add_through_alias(path, value)
        self.inputs.append((path, value))
        if isinstance(value, torch.Tensor):
            with without_subclass_overrides():
                static = self._is_static(path, value)
                sizes, strides = self.policy.varying_axes(path, value, static)
                self.recorder.add_input(value, paths.describe(path), static, sizes, strides)
                if is_wrapper_subclass(value):
                    self.watch_version(value)
        else:
            self.recorder.add_object(value, paths.describe(path))


def _is_optimizer_state(path: AccessPath | None) -> bool:
    """Whether the path has the form of `optimizer.state[parameter]`, which is read from a `defaultdict`."""
    return isinstance(path, CallResult) and path.function is dict.get and paths.last_step(path.args[0]) == "state"
