"""Letting claimed nodes write into memory that is no longer needed, and into the inputs that the tail would write."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator

import torch
from attrs import evolve

from sferic.ir import traits
from sferic.ir.errors import IRError
from sferic.ir.facts import assuming
from sferic.ir.graph import Effect, Graph, Node, dependencies, producers, users
from sferic.ir.inference import in_place
from sferic.ir.operators import Op
from sferic.ir.ops.memory import (
    ViewPath,
    apply,
    apply_,
    conform,
    is_plain,
    own,
    paths_of,
    unversioned,
    update,
    update_,
    written,
)
from sferic.ir.raising import misses
from sferic.ir.regions import FusionRegion, PatternRegion, Region
from sferic.ir.rewriting import eliminate_dead_code, replace_inputs
from sferic.ir.storage import shared_arguments, storages, written_inputs
from sferic.ir.values import Value
from sferic.transforms.pin import owned_already

__all__ = ["reinplace"]

_WRITE_BACK = "aten.copy_.default"
_APPLY_OFFSET = 3  # the arguments of `apply` that come before the op's own


def reinplace(graph: Graph, outermost: bool = True) -> Graph:
    """Turn pure nodes into writes wherever nobody can tell. Only the outermost graph's inputs have sure strides."""
    graph = _without_needless_copies(graph, outermost)
    last_miss = -1
    if outermost and written_inputs(graph):
        graph, last_miss = _misses_first(graph)
    with assuming(graph.assumptions):
        return _Reuse(graph, last_miss).run()


def _misses_first(graph: Graph) -> tuple[Graph, int]:
    """Put off what no miss depends on, so that it can write to inputs. Also gives the place of the last miss."""
    urgent = set(misses(graph))
    waits = dependencies(graph) if urgent else []
    for position in range(max(urgent, default=-1), -1, -1):
        if position in urgent:
            urgent |= waits[position]
    order = sorted(range(len(graph.nodes)), key=lambda position: position not in urgent)
    return evolve(graph, nodes=tuple(graph.nodes[position] for position in order)), len(urgent) - 1


def _without_needless_copies(graph: Graph, outermost: bool) -> Graph:
    free = owned_already(graph)
    exact = set(graph.inputs if outermost else written_inputs(graph))
    replaced: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        node = replace_inputs(node, replaced)
        if node.op.name == own.name and node.output in free:
            node = evolve(node, op=conform, aliases=(0,))
        if node.op.name == conform.name and node.args[0] in exact and node.args[0].strides == node.args[1]:
            replaced[node.output] = node.args[0]
            continue
        if isinstance(node.op, FusionRegion) or node.op.name in ("prims.copy", own.name, conform.name):
            exact.update(node.outputs)
        nodes.append(node)
    return evolve(graph, nodes=tuple(nodes), outputs=tuple([replaced.get(value, value) for value in graph.outputs]))


class _Reuse:
    """Liveness is that of storage, named by its root: a write reaches every view."""

    def __init__(self, graph: Graph, last_miss: int) -> None:
        self.graph = graph
        self.last_miss = last_miss
        self.roots = storages(graph)
        self.made_by = producers(graph)
        self.readers = users(graph)
        self.choices = [list(_choices(node)) for node in graph.nodes]
        # An input is written only once the call can't miss, and no stream that it waits for can still be reading.
        waits = (Effect.CHECK, Effect.SYNC)
        self.last_check = max((at for at, node in enumerate(graph.nodes) if node.effect in waits), default=-1)
        self.reads: dict[Value, list[int]] = defaultdict(list)
        self.held: set[Value] = set()  # roots whose numbers must last: returned, or perhaps saved for backward
        self.copied_to: dict[Value, set[Value]] = defaultdict(set)
        self.bound_for: dict[Value, Value] = {}  # values that can be made in the input they are a step towards
        self.home: dict[Value, Value] = {}  # values that are made in an input
        self.uncounted: set[Value] = set()  # inputs whose version must stay, so only a kernel may write to them
        self.note_reads()

    def root(self, value: Value) -> Value:
        return self.roots.get(value, value)

    def bare(self, value: Value) -> Value:
        """The value without the wrappers that leave a tensor as it is."""
        while (node := self.made_by.get(value)) and _is_same_tensor(node):
            if node.args[0].strides != value.strides:
                break
            value = node.args[0]
        return value

    def note_reads(self) -> None:
        graph = self.graph
        replaced: set[Value] = set()  # inputs, once they are written back: later readers want the new numbers
        for position, node in enumerate(graph.nodes):
            read = node.inputs
            if node.op.name == _WRITE_BACK and self.bare(node.args[0]) not in self.made_by:
                target, read = self.bare(node.args[0]), node.inputs[1:]
                self.copied_to[self.root(node.args[1])].add(target)
                self.bound_for[self.bare(node.args[1])] = target
                replaced.add(target)
                if node.args[0] in self.made_by and self.made_by[node.args[0]].op == unversioned:
                    self.uncounted.add(target)
            roots = {self.root(value) for value in read} - replaced
            if _may_save(node):
                self.held.update(roots, map(self.root, node.outputs))
            if not (node.aliases and isinstance(node.op, Op) and not node.writes and len(node.inputs) == 1):
                for root in roots:
                    self.reads[root].append(position)
        self.held.update({self.root(output) for output in graph.outputs} - replaced)
        for node, choices in zip(reversed(graph.nodes), reversed(self.choices), strict=True):
            for output, argument in choices:
                if home := self.bound_for.get(node.outputs[output]):
                    self.bound_for.setdefault(self.bare(node.args[argument]), home)

    def run(self) -> Graph:
        nodes: list[Node] = []
        finished: list[Value] = []
        replaced: dict[Value, Value] = {}
        for position, node in enumerate(self.graph.nodes):
            if node.op.name == _WRITE_BACK and self.home.get(self.bare(node.args[1])) == self.bare(node.args[0]):
                replaced[node.output] = node.args[0]
                if isinstance(self.made_by[self.bare(node.args[1])].op, Region):
                    finished.append(self.bare(node.args[0]))
            else:
                nodes.append(replace_inputs(self.in_place(position, node), replaced))
        if finished := [value for value in finished if value not in self.uncounted]:
            nodes.append(Node(written, (tuple(finished),), (), writes=(0,), executor="torch"))
        outputs = tuple([replaced.get(value, value) for value in self.graph.outputs])
        graph = evolve(self.graph, nodes=tuple(nodes), outputs=outputs)
        return eliminate_dead_code(graph, only=lambda node: _is_same_tensor(node))

    def in_place(self, position: int, node: Node) -> Node:
        chosen: dict[int, int] = {}
        # The memory of an input comes first, as it saves a copy too.
        for output, argument in sorted(self.choices[position], key=lambda pair: not self.input_of(node.args[pair[1]])):
            is_new = output not in chosen and argument not in chosen.values()
            if is_new and self.can_overwrite(position, node.args[argument], node.outputs[output]):
                chosen[output] = argument
        if not chosen or (node.op.name == apply.name and len(chosen) < len(node.args[1])):
            return node
        for output, argument in chosen.items():
            if (home := self.input_of(node.args[argument])) and self.bound_for.get(node.outputs[output]) == home:
                self.home[node.outputs[output]] = home
        before = node.aliases or (None,) * len(node.outputs)
        aliases = tuple(chosen.get(at, alias) for at, alias in enumerate(before))
        op = node.op if isinstance(node.op, Region) else _writing_form(node.op)
        assert op is not None
        return evolve(node, op=op, writes=tuple(sorted(chosen.values())), aliases=aliases)

    def input_of(self, value: Value) -> Value | None:
        """The input in whose memory the value lies."""
        root = self.root(value)
        return self.home.get(root) if root in self.made_by else root

    def can_overwrite(self, position: int, target: Value, result: Value) -> bool:
        node, root = self.graph.nodes[position], self.root(target)
        if root in self.held or sum(self.root(value) == root for value in node.inputs) > 1:
            return False
        if (target.dtype, target.shape) != (result.dtype, result.shape) or target.dtype.is_complex:
            return False
        if self.reads[root][-1] != position:
            return self.is_put_back(position, target, result)
        if not target.tensor.has_strides(result.strides):
            return False
        if home := self.input_of(target):
            if home in self.uncounted and not isinstance(node.op, Region):
                return False
            return self.bare(target) == root and self.may_write_input(position) and self.ends_up_in(result, home)
        return _is_ours(self.made_by[root]) and self.fills(target, root)

    def may_write_input(self, position: int) -> bool:
        """Ahead of an op that may raise, the program saves what is overwritten, which pays only if that is little."""
        node = self.graph.nodes[position]
        is_partial = node.op in traits.scatters or node.op == apply or not any(v.ndim for v in node.outputs)
        return position > (self.last_check if is_partial else max(self.last_check, self.last_miss))

    def ends_up_in(self, result: Value, home: Value) -> bool:
        return self.bound_for.get(result) == home and result not in self.held and self.copied_to[result] <= {home}

    def fills(self, value: Value, root: Value) -> bool:
        """Whether the value holds each element of its root just once, whatever their layouts turn out to be."""
        while value.tensor.is_dense and value.tensor.numel == root.tensor.numel:
            if value == root:
                return True
            node = self.made_by[value]
            value = shared_arguments(node)[node.outputs.index(value)] or root
        return False

    def is_put_back(self, position: int, target: Value, result: Value) -> bool:
        """Whether `target` is a view, and `result` only goes to an in-place `update` of that same view."""
        at, *others = self.readers[result] or [len(self.graph.nodes)]
        if others or self.reads[self.root(target)][-2:] != [position, at]:
            return False
        node = self.graph.nodes[at]
        if node.op.name != update.name or not self.choices[at] or node.args[1] != result:
            return False
        if self.input_of(target) and position <= self.last_check:
            return False
        is_torch = not isinstance(self.graph.nodes[position].op, Region)
        same_view = is_torch and self.path_between(self.bare(node.args[0]), target) == node.args[2]
        return same_view and self.can_overwrite(at, node.args[0], node.output)

    def path_between(self, root: Value, value: Value) -> ViewPath | None:
        path: ViewPath = ()
        while (value := self.bare(value)) != root:
            node = self.made_by.get(value)
            if node is None or isinstance(node.op, Region) or not node.aliases or node.op.namespace == "memory":
                return None
            try:
                path = paths_of(node)[node.outputs.index(value)] + path
            except IRError:
                return None
            value = node.args[0]
        return path


def _choices(node: Node) -> Iterator[tuple[int, int]]:
    """The (output, argument) pairs that could share memory, if the argument were dead."""
    op = node.op
    if isinstance(op, Region):
        yield from ((pair.output, pair.argument) for pair in op.may_overwrite) if isinstance(op, FusionRegion) else ()
    elif node.executor != "torch" or node.writes or node.aliases:
        return
    elif op.name == apply.name:
        _, writes, kept, *args = node.args
        if all(type(args[at]) is Value for at in writes):
            yield from ((len(kept) + number, _APPLY_OFFSET + at) for number, at in enumerate(writes))
    elif op.name == update.name:
        if is_plain(node.args[2]):
            yield 0, 0
    elif not node.effect and _writing_form(op) and type(node.args[0]) is Value and node.args[0].is_tensor:
        yield 0, 0


def _is_same_tensor(node: Node) -> bool:
    return node.op in traits.detaches or node.op == conform


@functools.cache
def _writing_form(op: Op) -> Op | None:
    """The op that writes the same result into its first argument, and so saves a copy of that."""
    if op.namespace != "aten":
        return {update: update_, apply: apply_}.get(op)
    return in_place(op) if op in traits.scatters or torch.Tag.pointwise in op.overload.tags else None


def _may_save(node: Node) -> bool:
    """Whether the node's tensors may be kept for later: by autograd, a closed region, or work that is unfinished."""
    if isinstance(node.op, Region):
        return not isinstance(node.op, FusionRegion | PatternRegion)
    if node.op.name.startswith("autograd.") or (node.effect >= Effect.SYNC and node.op.name != apply.name):
        return True
    return any(output.requires_grad for output in node.outputs)


def _is_ours(node: Node) -> bool:
    """Whether nobody else holds the node's results. A custom kernel may hand out a buffer that it keeps."""
    if isinstance(node.op, Region):
        return isinstance(node.op, FusionRegion)
    name = node.op.name
    return node.executor == "torch" and name.startswith(("aten.", "prims.", "memory.")) and name != "prims.constant"
