"""Finding which tensors are exposed: those that lie in an input or an output, where users can write before backward."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from attrs import evolve

from sferic.ir import traits
from sferic.ir.builder import Builder, as_computed
from sferic.ir.errors import IRError, SfericError, Undecided
from sferic.ir.facts import assuming
from sferic.ir.graph import Graph, Node, producer_positions
from sferic.ir.inference import writes_of
from sferic.ir.operators import Op, active_builder, aten
from sferic.ir.ops.autograd import (
    begin_checkpoint,
    custom,
    end_checkpoint,
    frozen_alias,
    grad_via,
    leaf,
    reread,
    with_data,
)
from sferic.ir.ops.backward import send
from sferic.ir.ops.memory import ViewPath, follow, is_primitive, own, paths_of, unversioned, view
from sferic.ir.rewriting import replace_inputs
from sferic.ir.saves import RESULT, ExposedTensor, SavedTensor
from sferic.ir.storage import storages
from sferic.ir.values import Value, values_in
from sferic.transforms.autograd.pieces import checkpoints

_SAME_ELEMENTS = (aten.detach.default, unversioned, leaf, grad_via, custom, frozen_alias, with_data)


def locate_saves(graph: Graph, overlaps: Collection[Sequence[int]] = ()) -> Graph:
    """Note in each node's `saves` which tensors are exposed, and make checkpoints read such tensors through `reread`.

    This runs on the captured graph. Later passes merge a copy with its source, and separate a write from its target.
    """
    if not any(output.requires_grad for node in graph.nodes for output in node.outputs):
        return graph
    locator = _Locator(graph, overlaps)
    for output in graph.outputs:
        locator.require_rebuildable(output)
    open_at: list[int] = []  # where each enclosing checkpoint begins
    rereads: dict[Value, Value] = {}
    with Builder.like(graph) as builder, assuming(graph.assumptions):
        for position, node in enumerate(graph.nodes):
            if node.op == begin_checkpoint:
                locator.require_unchanged_arguments(position)
                open_at.append(position)
                builder.append(evolve(node, args=()))
            elif node.op == end_checkpoint:
                open_at.pop()
                rereads = rereads if open_at else {}
                builder.append(node)
            else:
                for value in node.inputs if open_at else ():
                    if value not in rereads:
                        rereads[value] = _read_by_checkpoint(value, open_at[0], locator, builder)
                saves = tuple(locator.locate(saved, node, position, bool(open_at)) for saved in _saves_of(node))
                builder.append(replace_inputs(evolve(node, saves=saves) if saves else node, rereads))
    return builder.finish(graph.outputs)


def without_stale_saves(before: Graph, after: Graph) -> Graph:
    """Forget the saves that a user's pass has outdated, by changing a node's arguments or the graph's outputs."""
    old = {node.outputs: node for node in before.nodes}
    if not any(node.saves for node in after.nodes):
        return after
    is_same_end = all(old.get(node.outputs) == node for node in after.nodes if node.op == own or node.executor)

    def revised(saved: SavedTensor, node: Node) -> SavedTensor:
        was = old.get(node.outputs)
        if was is None or was.op != node.op or len(was.args) != len(node.args):
            return SavedTensor(None)
        is_moved = saved.exposed and saved.exposed.is_output and not (is_same_end and before.outputs == after.outputs)
        return SavedTensor(None) if is_moved or saved.value_in(was) != saved.value_in(node) else saved

    nodes = [evolve(n, saves=tuple(revised(saved, n) for saved in n.saves)) if n.saves else n for n in after.nodes]
    return evolve(after, nodes=tuple(nodes))


def inheriting_saves(parts: Iterable[Node], *savers: Node) -> Iterator[Node]:
    """The nodes that stand for an op, or for its gradient. Each may save what it reads of the op's exposed tensors."""
    exposed = {saved.value_in(saver): saved for saver in savers for saved in saver.saves or () if saved.exposed}
    for part in parts:
        is_plain = isinstance(part.op, Op) and part.op.namespace in ("aten", "prims") and part.saves is None
        if not is_plain or exposed.keys().isdisjoint(part.inputs):
            yield part
        elif part.aliases:
            base = exposed.get(part.args[0])
            for output, path in zip(part.outputs, paths_of(part), strict=True):
                if base and base.exposed and not values_in(path):
                    tensor = evolve(base.exposed, is_itself=False)
                    exposed[output] = evolve(base, exposed=tensor, path=base.path + path, view_type=output.tensor)
            yield part
        else:
            pairs = [(saved, exposed.get(saved.value_in(part), saved)) for saved in _saves_of(part)]
            saves = [evolve(saved, exposed=old.exposed, path=old.path, view_type=old.view_type) for saved, old in pairs]
            yield evolve(part, saves=tuple(saves) or None)


def exposure_test(graph: Graph, inputs: Iterable[Value], returned: Iterable[Value]) -> Callable[[Value], bool]:
    """A function that tells whether a value may lie in an input, or in memory that an output takes over."""
    roots, outputs = storages(graph), set(returned)
    taken = [node.args[0] for node in graph.nodes if node.op == own and node.output in outputs]
    exposed = {roots.get(value, value) for value in (*inputs, *outputs, *taken) if value.is_tensor}
    return lambda value: roots.get(value, value) in exposed


def bases_of(nodes: Iterable[Node]) -> dict[Value, Value]:
    """For each view, the value whose memory it shares. Unlike `storages`, it leaves out what only might be a view."""
    bases: dict[Value, Value] = {}
    for node in nodes:
        for output, at in zip(node.outputs, node.aliases, strict=False):
            if at is not None and type(base := node.args[at]) is Value:
                bases[output] = bases.get(base, base)
    return bases


def saved_view(exposed: Value, saved: SavedTensor) -> Value:
    """Emit the views that lead from an exposed tensor to the one that is saved."""
    assert saved.view_type is not None
    if is_primitive(saved.path):
        try:
            return follow(exposed, saved.path)
        except (IRError, Undecided):
            pass
    return active_builder().emit_typed(view, (exposed, saved.path), (as_computed(saved.view_type),)).output


def data_of(value: Value) -> Value:
    """Emit `value.data`: the same memory, with no history and a version counter of its own."""
    kind = evolve(value.tensor, requires_grad=False, static=False)
    return active_builder().emit_typed(unversioned, (value,), (kind,)).output


def _saves_of(node: Node) -> Sequence[SavedTensor]:
    if node.saves is not None:
        return node.saves
    if node.op == custom:
        return [SavedTensor(3, item, is_itself=True) for item, value in enumerate(node.args[3]) if value]
    if node.op == send and node.args[2]:  # with `create_graph`, the history of a gradient holds its seed
        return [SavedTensor(2, is_itself=True, is_certain=False)]
    is_view = (node.aliases and not node.writes) or node.op in _SAME_ELEMENTS
    if is_view or not any(output.requires_grad for output in node.outputs):
        return ()
    # The recorder didn't see what this op saves, so it may be any of its tensors.
    places = [(RESULT, node.outputs), *enumerate(node.args)]
    items = [(at, item) for at, found in places for item in range(len(found) if type(found) is tuple else 1)]
    saves = [SavedTensor(at, item, is_itself=at != RESULT, is_certain=False) for at, item in items]
    return [saved for saved in saves if saved.value_in(node)]


def _read_by_checkpoint(value: Value, start: int, locator: _Locator, builder: Builder) -> Value:
    """Eager recomputes a checkpoint from the tensors as they are by then, and checks only its arguments for writes."""
    if not value.is_tensor or locator.defined_at.get(value, -1) > start:
        return value
    is_argument = value in locator.graph.nodes[start].inputs
    writes = [
        write for write in locator.writes.get(locator.root(value), ()) if write.position > start and write.counter
    ]
    if writes and not is_argument and writes[0].position > locator.checkpoint_ends[start]:
        source = locator.graph.nodes[writes[0].position].source
        raise SfericError(f"can't compile a write to a tensor that a checkpoint will read again, at {source}")
    saved = SavedTensor(0, is_itself=True)
    reassigned = locator.with_other_data(saved, value, start, checks_version=is_argument)
    saved = reassigned or locator.with_exposure(saved, value, start, checks_version=is_argument)
    if saved.exposed is None:
        return value
    output = builder.value(as_computed(value.type), value.name)
    return builder.append(Node(reread, (value,), (output,), aliases=(0,), saves=(saved,))).output


class _Write(NamedTuple):
    position: int
    counter: Value | None  # the tensor whose version it advances, if it surely does


class _Locator:
    """Where each tensor of a captured graph lies, and when that memory is written to."""

    def __init__(self, graph: Graph, overlaps: Collection[Sequence[int]]) -> None:
        self.graph = graph
        self.defined_at = producer_positions(graph)
        self.checkpoint_ends = {each.start: each.stop for each in checkpoints(graph)}
        self.parents: dict[Value, Value] = {}  # what each view or alias was taken from
        self.roots: dict[Value, Value] = {}
        self.counters: dict[Value, Value] = {}  # the root, or the `.data` of it, whose version counter a view shares
        self.siblings: dict[Value, set[Value]] = {}  # for a part with a counter of its own, the others
        self.writes: dict[Value, list[_Write]] = defaultdict(list)  # by root
        for position, node in enumerate(graph.nodes):
            for output, parent in self._parents_in(node):
                self.parents[output], self.roots[output] = parent, self.root(parent)
                is_part = node.op in traits.splits_versions
                self.counters[output] = output if node.op == unversioned or is_part else self.counter(parent)
                self.siblings[output] = set(node.outputs) - {output} if is_part else set()
            for value in values_in(node.args[at] for at in node.writes):
                counter = self.counter(value) if _advances_version(node) else None
                self.writes[self.root(value)].append(_Write(position, counter))
        # Where each tensor is last given other data.
        self.reassigned = {self._object(n.output)[0]: at for at, n in enumerate(graph.nodes) if n.op == with_data}
        # For each exposed root, its position and whether that is among the outputs.
        outputs = {self.root(output): (at, True) for at, output in enumerate(graph.outputs)}
        self.exposed = outputs | {value: (at, False) for at, value in enumerate(graph.inputs)}
        self.returned = {self._object(output)[0]: at for at, output in enumerate(graph.outputs)}
        self.overlaps = {graph.inputs[at]: tuple(k for k in group if k != at) for group in overlaps for at in group}

    def _parents_in(self, node: Node) -> Iterator[tuple[Value, Value]]:
        if node.op in (grad_via, leaf):
            yield node.output, node.args[0]
        elif node.op == custom:
            for output, result in zip(node.outputs, values_in(node.args[1]), strict=False):
                if result not in self.parents or self.root(result) not in self.defined_at:
                    yield output, result
        else:
            for output, at in zip(node.outputs, node.aliases, strict=False):
                if at is not None and type(node.args[at]) is Value:
                    yield output, node.args[at]

    def root(self, value: Value) -> Value:
        return self.roots.get(value, value)

    def counter(self, value: Value) -> Value:
        return self.counters.get(value, value)

    def _object(self, value: Value) -> tuple[Value, bool]:
        """The first value of this very tensor object, and whether it has been given other data since."""
        has_other_data = False
        while value in self.parents:
            node = self.graph.nodes[self.defined_at[value]]
            if not (node.writes or node.op in (grad_via, frozen_alias, with_data)):
                break
            has_other_data |= node.op == with_data
            value = node.args[1] if node.op == with_data else self.parents[value]
        return value, has_other_data

    def with_other_data(
        self, saved: SavedTensor, value: Value, position: int, checks_version: bool
    ) -> SavedTensor | None:
        """Eager's backward sees the last data of a tensor that it has saved itself. None if the usual rules say so."""
        tensor, has_other_data = self._object(value) if saved.is_itself and self.reassigned else (value, False)
        is_input = tensor not in self.defined_at
        if (
            is_input
            and has_other_data
            and tensor.tensor == evolve(value.tensor, requires_grad=tensor.requires_grad, static=tensor.tensor.static)
        ):
            writes = self._writes_to_other_data(tensor)
            if checks_version and any(at > position for at in writes):
                return evolve(saved, is_overwritten=saved.is_certain)
            exposed = ExposedTensor(self.exposed[tensor][0], False, True, checks_version, True, (), bool(writes))
            return evolve(saved, exposed=exposed, view_type=value.tensor)
        if has_other_data if is_input else saved.is_itself and self.reassigned.get(tensor, -1) > position:
            source = self.graph.nodes[self.reassigned[tensor]].source
            raise SfericError(f"can't compile the assignment to `.data` at {source}, since backward would see it")
        return None

    def _writes_to_other_data(self, tensor: Value) -> list[int]:
        """The positions of the writes that advance a tensor's version once it has been given other data."""
        nodes = self.graph.nodes
        counters = {self.counter(n.output) for n in nodes if n.op == with_data and self._object(n.output)[0] == tensor}
        return [
            position
            for position, node in enumerate(nodes)
            if node.writes and node.op not in traits.skips_version
            if not counters.isdisjoint(map(self.counter, values_in(node.args[at] for at in node.writes)))
        ]

    def require_rebuildable(self, output: Value) -> None:
        """Refuse a view of a view that was taken with grad mode off. It has a history, which leads nowhere."""
        written = (self.graph.nodes[write.position] for write in self.writes.get(self.root(output), ()))
        if not output.requires_grad or any(value.requires_grad for node in written for value in node.outputs):
            return
        value = output
        while value in self.parents and (node := self.graph.nodes[self.defined_at[value]]).op not in (leaf, custom):
            if node.op == aten.detach.default:
                raise SfericError(f"can't compile a view of the view that is taken with grad mode off at {node.source}")
            value = self.parents[value]

    def require_unchanged_arguments(self, start: int) -> None:
        """Refuse a write to an argument of a checkpoint, for which eager's backward raises."""
        for value in filter(lambda value: value.is_tensor, self.graph.nodes[start].inputs):
            for write in self.writes.get(self.root(value), ()):
                if write.position > start and write.counter == self.counter(value):
                    source = self.graph.nodes[write.position].source
                    raise SfericError(f"can't compile a write to an argument of an earlier checkpoint, at {source}")

    def locate(self, saved: SavedTensor, node: Node, position: int, in_checkpoint: bool) -> SavedTensor:
        """`saved`, marked as overwritten or as exposed if it is either."""
        value = saved.value_in(node)
        if value is None:
            return saved
        if reassigned := self.with_other_data(saved, value, position, checks_version=True):
            return reassigned
        # An op saves its arguments before it writes, and its results afterwards.
        is_after = saved.argument in (RESULT, *node.writes) or not _advances_version(node) or not saved.is_certain
        writes = self.writes.get(self.root(value), ())
        later = {write.counter for write in writes if write.position >= position + is_after}
        later -= self.siblings.get(self.counter(value), set())  # they share no element with it
        if self.counter(value) in later:
            return evolve(saved, is_overwritten=saved.is_certain and not in_checkpoint)
        if any(write.position >= position + is_after for write in self._overlapping_writes(self.root(value))):
            raise SfericError(f"can't compile a write to an input overlapping one that is saved at {node.source}")
        for writer in (self.graph.nodes[write.position] for write in writes if write.position > position):
            # Whether it advances the version, and so makes backward raise, depends on how it was registered.
            if saved.is_certain and _is_users_op(writer):
                raise SfericError(f"can't compile a write by {writer.op} to a tensor that is saved at {node.source}")
        if saved.is_certain and later - {None} and self.root(value) not in self.exposed:
            raise SfericError(f"can't compile a write through `.data` to a tensor that is saved at {node.source}")
        return self.with_exposure(saved, value, None, checks_version=True) if saved.is_certain or not later else saved

    def with_exposure(
        self, saved: SavedTensor, value: Value, unchanged_from: int | None, checks_version: bool
    ) -> SavedTensor:
        """`saved`, with the input or output that the value lies in, unless that is written from `unchanged_from` on."""
        root = self.root(value)
        writes = [*self.writes.get(root, ()), *self._overlapping_writes(root)]
        is_changed = unchanged_from is not None and any(write.position >= unchanged_from for write in writes)
        if root not in self.exposed or is_changed:
            return saved
        path, is_root = self._path(value)
        if values_in(path):
            return saved
        position, is_output = self.exposed[root]
        is_itself = saved.is_itself and is_root and (not is_output or self._path(self.graph.outputs[position])[1])
        if saved.is_itself and (at := self.returned.get(self._object(value)[0])) is not None and not is_itself:
            if writes and not is_output and saved.is_certain:
                source = self.graph.nodes[writes[0].position].source
                raise SfericError(f"can't compile a write to an input whose view is saved and returned, at {source}")
            if is_output or not writes:
                returned = ExposedTensor(at, True, True, checks_version, False, is_view=True)
                return evolve(saved, exposed=returned, path=(), view_type=value.tensor)
        checks_version = checks_version and self.counter(value) == root
        is_written, overlaps = bool(writes) and not is_output, self.overlaps.get(root, ())
        exposed = ExposedTensor(position, is_output, is_itself, checks_version, is_written, overlaps)
        return evolve(saved, exposed=exposed, path=path, view_type=value.tensor)

    def _overlapping_writes(self, root: Value) -> list[_Write]:
        return [write for at in self.overlaps.get(root, ()) for write in self.writes.get(self.graph.inputs[at], ())]

    def _path(self, value: Value) -> tuple[ViewPath, bool]:
        """The views that lead to the value from its root, and whether the two are one tensor object."""
        path: ViewPath = ()
        is_root = True
        while value in self.parents:
            node = self.graph.nodes[self.defined_at[value]]
            is_root &= (
                bool(node.writes)
                or node.op in (grad_via, frozen_alias)
                or (node.op == custom and self.root(value) in self.defined_at)
            )
            if not (node.writes or node.op in _SAME_ELEMENTS):
                path = paths_of(node)[node.outputs.index(value)] + path
            value = self.parents[value]
        return path, is_root


def _is_users_op(node: Node) -> bool:
    return isinstance(node.op, Op) and node.op.is_custom and node.op not in traits.communicates


def _advances_version(node: Node) -> bool:
    """Whether the node's writes are sure to advance a version counter."""
    op = node.op
    return isinstance(op, Op) and op.namespace == "aten" and bool(writes_of(op)) and op not in traits.skips_version
