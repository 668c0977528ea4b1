"""Finding, among the tensors that eager saves, those that lie in memory which users can reach."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from attrs import evolve

from sferic.ir import traits
from sferic.ir.autograd import begin_checkpoint, custom, end_checkpoint, leaf, recall, watch
from sferic.ir.autograd.saves import RESULT, Saved, Shared, possible_saves
from sferic.ir.builder import Builder, as_computed
from sferic.ir.errors import SfericError
from sferic.ir.facts import assuming
from sferic.ir.graph import Graph, Node
from sferic.ir.inference import writes_of
from sferic.ir.operators import Op, aten
from sferic.ir.ops.memory import Path, own, paths_of, unversioned
from sferic.ir.rewriting import replace_inputs
from sferic.ir.values import Value, values_in

_SAME_ELEMENTS = (aten.detach.default, unversioned, leaf, watch, custom)


def locate_saves(graph: Graph, overlaps: Collection[Sequence[int]] = ()) -> Graph:
    """Complete each node's `saves`, and make checkpoints read such memory through `autograd.recall`.

    This runs on the captured graph. Later passes merge a copy with its source, and part a write from its target.
    """
    if not any(output.requires_grad for node in graph.nodes for output in node.outputs):
        return graph
    memory = _Memory(graph, overlaps)
    for output in graph.outputs:
        memory.require_rebuildable(output)
    open_at: list[int] = []
    recalled: dict[Value, Value] = {}
    with Builder.like(graph) as builder, assuming(graph.assumptions):
        for position, node in enumerate(graph.nodes):
            if node.op == begin_checkpoint:
                open_at.append(position)
                builder.append(evolve(node, args=()))
            elif node.op == end_checkpoint:
                open_at.pop()
                recalled = recalled if open_at else {}
                builder.append(node)
            else:
                for value in node.inputs if open_at else ():
                    if value not in recalled:
                        recalled[value] = _recalled(value, open_at[0], memory, builder)
                saves = tuple(memory.locate(saved, node, position, bool(open_at)) for saved in _saves_of(node))
                builder.append(replace_inputs(evolve(node, saves=saves) if saves else node, recalled))
    return builder.finish(graph.outputs)


def without_stale_saves(before: Graph, after: Graph) -> Graph:
    """After a user's pass, which may have given a node other arguments, or put something between it and an output."""
    old = {node.outputs: node for node in before.nodes}
    if not any(node.saves for node in after.nodes):
        return after
    is_same_end = all(old.get(node.outputs) == node for node in after.nodes if node.op == own or node.executor)

    def revised(saved: Saved, node: Node) -> Saved:
        was = old.get(node.outputs)
        if was is None or was.op != node.op or len(was.args) != len(node.args):
            return Saved(None)
        is_moved = saved.shared and saved.shared.is_output and not (is_same_end and before.outputs == after.outputs)
        return Saved(None) if is_moved or saved.value_in(was) != saved.value_in(node) else saved

    nodes = [evolve(n, saves=tuple(revised(saved, n) for saved in n.saves)) if n.saves else n for n in after.nodes]
    return evolve(after, nodes=tuple(nodes))


def _saves_of(node: Node) -> Sequence[Saved]:
    if node.saves is not None:
        return node.saves
    if node.op == custom:
        return [Saved(3, item, is_itself=True) for item, value in enumerate(node.args[3]) if value]
    is_view = (node.aliases and not node.writes) or node.op in _SAME_ELEMENTS
    return possible_saves(node) if any(output.requires_grad for output in node.outputs) and not is_view else ()


def _recalled(value: Value, start: int, memory: _Memory, builder: Builder) -> Value:
    """Eager computes a checkpoint again from the tensors as they are then, and checks only its arguments for writes."""
    if not value.is_tensor or memory.defined_at.get(value, -1) > start:
        return value
    saved = memory.shared(Saved(0, is_itself=True), value, start, value in memory.graph.nodes[start].inputs)
    if saved.shared is None:
        return value
    output = builder.value(as_computed(value.type), value.name)
    return builder.append(Node(recall, (value,), (output,), aliases=(0,), saves=(saved,))).output


class _Memory:
    """Where each tensor of a captured graph lies, and when that is written to."""

    def __init__(self, graph: Graph, overlaps: Collection[Sequence[int]]) -> None:
        self.graph = graph
        self.defined_at = {output: at for at, node in enumerate(graph.nodes) for output in node.outputs}
        self.parents: dict[Value, Value] = {}
        self.roots: dict[Value, Value] = {}
        self.counters: dict[Value, Value] = {}  # the root, or the `.data` of it, whose version counter a view shares
        self.writes: dict[Value, list[tuple[int, Value | None]]] = defaultdict(list)  # by root: position and counter
        for position, node in enumerate(graph.nodes):
            for output, parent in self._parents_in(node):
                self.parents[output], self.roots[output] = parent, self.root(parent)
                self.counters[output] = output if node.op == unversioned else self.counter(parent)
            for value in values_in(node.args[at] for at in node.writes):
                self.writes[self.root(value)].append((position, self.counter(value) if _counts(node) else None))
        outputs = {self.root(output): (at, True) for at, output in enumerate(graph.outputs)}
        self.places = outputs | {value: (at, False) for at, value in enumerate(graph.inputs)}
        for at in (at for group in overlaps for at in group):  # whether they share a version counter isn't known
            self.places.pop(graph.inputs[at], None)

    def _parents_in(self, node: Node) -> Iterator[tuple[Value, Value]]:
        if node.op in (watch, leaf):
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

    def require_rebuildable(self, output: Value) -> None:
        """A view of a view that was taken with grad mode off has a history that leads nowhere."""
        written = (self.graph.nodes[at] for at, _ in self.writes.get(self.root(output), ()))
        if not output.requires_grad or any(value.requires_grad for node in written for value in node.outputs):
            return
        value = output
        while value in self.parents and (node := self.graph.nodes[self.defined_at[value]]).op not in (leaf, custom):
            if node.op == aten.detach.default:
                raise SfericError(f"can't compile a view of the view that is taken with grad mode off at {node.source}")
            value = self.parents[value]

    def locate(self, saved: Saved, node: Node, position: int, in_checkpoint: bool) -> Saved:
        value = saved.value_in(node)
        if value is None:
            return saved
        # An op saves its arguments before it writes, and its results afterwards.
        start = position + (saved.argument in (RESULT, *node.writes) or not _counts(node) or not saved.is_certain)
        counters = {counter for at, counter in self.writes.get(self.root(value), ()) if at >= start}
        if self.counter(value) in counters:
            return evolve(saved, is_overwritten=saved.is_certain and not in_checkpoint)
        if saved.is_certain and counters - {None} and self.root(value) not in self.places:
            raise SfericError(f"can't compile a write through `.data` to a tensor that is saved at {node.source}")
        return self.shared(saved, value, None, is_checked=True) if saved.is_certain or not counters else saved

    def shared(self, saved: Saved, value: Value, unchanged_from: int | None, is_checked: bool) -> Saved:
        """`saved`, with the input or output that the value lies in, if there is one."""
        root = self.root(value)
        writes = self.writes.get(root, ())
        if root not in self.places or (unchanged_from is not None and any(at >= unchanged_from for at, _ in writes)):
            return saved
        path, is_root = self._path(value)
        if values_in(path):
            return saved
        position, is_output = self.places[root]
        is_itself = saved.is_itself and is_root and (not is_output or self._path(self.graph.outputs[position])[1])
        is_checked = is_checked and self.counter(value) == root
        shared = Shared(position, is_output, is_itself, is_checked, is_written=bool(writes) and not is_output)
        return evolve(saved, shared=shared, path=path, kind=value.tensor)

    def _path(self, value: Value) -> tuple[Path, bool]:
        """The way from the value's root, and whether the two are one tensor."""
        path: Path = ()
        is_root = True
        while value in self.parents:
            node = self.graph.nodes[self.defined_at[value]]
            is_root &= (
                bool(node.writes) or node.op == watch or (node.op == custom and self.root(value) in self.defined_at)
            )
            if not (node.writes or node.op in _SAME_ELEMENTS):
                path = paths_of(node)[node.outputs.index(value)] + path
            value = self.parents[value]
        return path, is_root


def _counts(node: Node) -> bool:
    """Whether the node's writes are sure to advance a version."""
    op = node.op
    return isinstance(op, Op) and op.namespace == "aten" and bool(writes_of(op)) and op not in traits.skips_version
