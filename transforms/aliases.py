"""The table of aliases with which functionalization turns reads and writes of shared memory into pure ops.

Each captured tensor is a root, which owns a storage, or is made from one by a path of views. A write gives the root a
new value. The other views of that root are then out of date, and each is made again when it is next read.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NoReturn

from attrs import define, evolve, field

from sferic.ir.builder import Builder
from sferic.ir.errors import IRError, SfericError
from sferic.ir.graph import Effect, Node
from sferic.ir.operators import aten, prims
from sferic.ir.ops import memory
from sferic.ir.ops.memory import ViewPath
from sferic.ir.saves import SavedTensor
from sferic.ir.types import TensorType
from sferic.ir.values import Value

FREED_WITH_WRITE = (SavedTensor(None),)  # a backward frees torch's node for a write to a view, as if it saved a tensor


@define(eq=False)
class Storage:
    """One block of memory in the captured program."""

    input: Value | None = None  # the graph input that lies in it
    version: int = 0  # goes up whenever the contents change
    counted_version: int = 0  # that of the last write after which torch gives the older views a new history
    written: bool = False
    bumps_version: bool = False  # whether a write advanced torch's version counter
    saved: bool = False  # whether an op that may save it for backward has read it
    tracked: bool = False  # whether autograd saw a write
    overlaps: list[Alias] = field(factory=list)  # the other inputs that lie in this memory


@define(eq=False)
class Alias:
    """A captured tensor, and how it is made from its parent.

    A root or a detached tensor has no `view_node`. It is a *base*: it has its own autograd history, which views share.
    """

    storage: Storage
    recorded: Value  # the tensor in the captured graph
    value: Value  # its contents in the functional graph, as of `version`
    parent: Alias | None = None
    view_node: Node | None = None
    version: int = 0
    history: Value | None = None  # for a detached base that was written to, the value that its gradient flows into
    made_at: int = 0  # the storage's version when the tensor was made
    is_data: bool = False  # a `.data`: detached, and with a version counter of its own

    def ancestry(self) -> Iterator[Alias]:
        """This alias, its parent, and so on up to the root."""
        alias: Alias | None = self
        while alias is not None:
            yield alias
            alias = alias.parent

    @property
    def is_strided(self) -> bool:
        return self.view_node is not None and self.view_node.op.packet == "aten.as_strided"


class AliasTable:
    """Emits the pure ops that read and write captured values."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.aliases: dict[Value, Alias] = {}
        self._paths: dict[Value, ViewPath] = {}
        self._untracked: dict[Value, Value] = {}

    def refuse(self, what: str) -> NoReturn:
        place = f" at {self.builder.source}" if self.builder.source else ""
        raise SfericError(f"can't compile {what}{place}")

    def alias(self, value: Value) -> Alias:
        return self.aliases.get(value) or self.define(value, value)

    def define(self, recorded: Value, value: Value) -> Alias:
        """Make `recorded` the root of a new storage."""
        alias = self.aliases[recorded] = Alias(Storage(), recorded, value)
        return alias

    def derive(self, recorded: Value, value: Value, parent: Alias, view_node: Node | None) -> Alias:
        version = parent.storage.version
        alias = Alias(parent.storage, recorded, value, parent, view_node, version, made_at=version)
        self.aliases[recorded] = alias
        return alias

    def read(self, value: Value) -> Value:
        alias = self.aliases.get(value)
        return value if alias is None else self.current(alias)

    def current(self, alias: Alias) -> Value:
        version = alias.storage.version
        if alias.version != version:
            stale = []
            for member in alias.ancestry():
                if member.version == version:
                    break
                stale.append(member)
            for member in reversed(stale):
                member.value, member.version = self._refreshed(member), version
        return alias.value

    def _refreshed(self, alias: Alias) -> Value:
        """The alias with its parent's new contents. A view keeps its history through a write that isn't counted."""
        new, old = self.regenerate(alias), alias.value
        is_kept = alias.view_node and old.requires_grad and alias.version >= alias.storage.counted_version
        return self.with_history(self.untracked(new), old) if is_kept else new

    def regenerate(self, alias: Alias) -> Value:
        """Make the alias again from its parent, which must be up to date."""
        assert alias.parent is not None
        source = alias.parent.value
        if alias.view_node is None:
            return self.with_history(self.untracked(source), alias.history)
        if alias.is_strided:
            return self._strided(alias)
        path, start = self._path(alias), len(self.builder.nodes)
        if memory.is_primitive(path):
            try:
                return memory.follow(source, path)
            except IRError:
                del self.builder.nodes[start:]
        return self.replay(alias, self.in_eager_layout(source, alias.parent.recorded))

    def replay(self, alias: Alias, source: Value) -> Value:
        """Apply the op that made a view to another source."""
        node = alias.view_node
        assert node is not None
        kinds = [evolve(output.tensor, requires_grad=_requires_grad_from(output, source)) for output in node.outputs]
        outputs = tuple([self.builder.value(kind, alias.recorded.name) for kind in kinds])
        self.builder.append(evolve(node, args=(source, *node.args[1:]), outputs=outputs))
        return outputs[node.outputs.index(alias.recorded)]

    def in_eager_layout(self, value: Value, recorded: Value) -> Value:
        if not value.is_tensor or value.strides == recorded.strides:
            return value
        return memory.conform(value, recorded.strides)  # type: ignore[no-any-return]

    def untracked(self, value: Value) -> Value:
        if value.requires_grad and value not in self._untracked:
            self._untracked[value] = aten.detach.default(value)
        return self._untracked.get(value, value)

    def write(self, alias: Alias, value: Value, bumps_version: bool = True) -> None:
        """Give an alias new contents. Autograd sees the write up to the nearest base, as in eager."""
        storage = alias.storage
        self._require_writable(alias)
        self.current(alias)
        is_tracked = value.requires_grad
        bases: list[tuple[Alias, Value]] = []
        member: Alias | None = alias
        while member is not None:
            base, path = self._from_base(member)
            if bases:
                value = self._write_into(base, self.untracked(base.value), self.untracked(value), path)
                value = self.with_history(value, base.value if base.value.requires_grad else None)
            else:
                value = self._write_into(base, base.value, value, path)
                storage.tracked |= value.requires_grad and base.parent is None
            bases.append((base, value))
            member = base.parent
        storage.version += 1
        storage.written = True
        is_counted = bumps_version and not any(base.is_data for base, _ in bases)
        storage.bumps_version |= is_counted
        if is_counted or is_tracked:
            storage.counted_version = storage.version
        for base, new in bases:
            base.value, base.version, base.history = new, storage.version, new if new.requires_grad else None
        for other in storage.overlaps:
            self._update_overlapping(other, storage, value)

    def is_same_view(self, left: Alias, right: Alias) -> bool:
        return left.storage is right.storage and self._from_base(left) == self._from_base(right)

    def _from_base(self, alias: Alias) -> tuple[Alias, ViewPath]:
        path: ViewPath = ()
        while alias.view_node is not None and alias.parent is not None:
            alias, path = alias.parent, self._path(alias) + path
        return alias, path

    def _require_writable(self, alias: Alias) -> None:
        storage, chain = alias.storage, list(alias.ancestry())
        bases = [member for member in chain if member.view_node is None]
        if any(member.recorded.tensor.overlaps_itself for member in (alias, *bases)):
            self.refuse("a write to a tensor whose elements share memory")
        is_saved = storage.saved or any(other.storage.saved for other in storage.overlaps)
        if is_saved and any(member.is_data for member in chain):
            self.refuse("a write through `.data` to a tensor that backward may read")  # eager's would see the write
        strided = [member.is_strided for member in chain if member.view_node is not None]
        if any(strided) and (storage.input is not None or not strided[-1]):
            self.refuse("a write through `as_strided` of an input or of a view")

    def _write_into(self, base: Alias, root: Value, value: Value, path: ViewPath) -> Value:
        if not path:
            return value
        # An input keeps its `update`, which re-inplacing turns into a write of the view alone.
        if base.storage.input is None and all(op in (prims.permute, prims.reshape) for op, *_ in path):
            return _invert_views(root, value, path)
        if not memory.is_plain(path):
            root = self.in_eager_layout(root, base.recorded)
        updated: Value = memory.update(root, value, path)
        if updated.requires_grad:
            self.builder.nodes[-1] = evolve(self.builder.nodes[-1], saves=FREED_WITH_WRITE)
        return updated

    def _strided(self, alias: Alias) -> Value:
        """`as_strided` may reach outside its argument, so it is applied to the root."""
        *views, root = alias.ancestry()
        source = root.value
        if root.storage.input is None:
            source = memory.own(source, root.recorded.strides)
        elif source is not root.storage.input:
            self.refuse("`as_strided` of an input that is written to")
        if any(member.view_node is None and member.history for member in views):
            self.refuse("`as_strided` of a detached tensor that needs gradients again")
        tracked = all(member.view_node is not None for member in views) and source.requires_grad
        path = tuple(step for member in reversed(views) if member.view_node is not None for step in self._path(member))
        kind = evolve(alias.recorded.tensor, requires_grad=tracked)
        return self.builder.emit_typed(
            memory.view, (source if tracked else self.untracked(source), path), (kind,)
        ).output

    def _update_overlapping(self, other: Alias, storage: Storage, new: Value) -> None:
        """Let an input see a write to another one that overlaps it."""
        if storage.tracked:
            self.refuse("a write that needs gradients to an input that overlaps another")
        old = other.value
        args = (self.untracked(old), self.untracked(new), other.storage.input, storage.input)
        seen = self.builder.value(TensorType.dense(old.dtype, old.shape, old.device, old.tensor.order), old.name)
        # It reads real addresses. As a check, it stays ahead of writes to inputs, and outside CUDA graphs.
        self.builder.append(Node(memory.overlay, args, (seen,), self.builder.source, Effect.CHECK))
        other.storage.version += 1
        if storage.counted_version == storage.version:
            other.storage.counted_version = other.storage.version
        other.value = self.with_history(seen, old if old.requires_grad else None)
        other.version = other.storage.version

    def with_history(self, value: Value, history: Value | None) -> Value:
        if history is None:
            return value
        grafted: Value = memory.graft(value, history)
        self._untracked[grafted] = value
        return grafted

    def _path(self, alias: Alias) -> ViewPath:
        assert alias.view_node is not None
        if alias.recorded not in self._paths:
            self._paths.update(zip(alias.view_node.outputs, memory.paths_of(alias.view_node), strict=True))
        return self._paths[alias.recorded]


def _requires_grad_from(output: Value, source: Value) -> bool:
    return source.requires_grad and (output.dtype.is_floating_point or output.dtype.is_complex)


def _invert_views(root: Value, value: Value, path: ViewPath) -> Value:
    """The new root, from the new value of a view that only permutes and reshapes it."""
    shapes = [root.shape]
    for op, (argument,) in path[:-1]:
        shapes.append(argument if op == prims.reshape else tuple(shapes[-1][axis] for axis in argument))
    for (op, (argument,)), shape in zip(reversed(path), reversed(shapes), strict=True):
        if op == prims.reshape:
            value = prims.reshape(value, shape)
        else:
            value = prims.permute(value, sorted(range(len(shape)), key=argument.__getitem__))
    return value
