"""Sending gradients through the tensors that users hold.

If a function returns `h` and `h.sum()`, then in eager the gradient of the sum passes through `h`, where a hook or
`autograd.grad` sees it. So the sum must read `h` through `autograd.grad_via`, which ends a piece of backward there.

A tensor's *state* is the span of node positions between two writes to it. Each state has a history of its own.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from attrs import evolve

from sferic.ir import traits
from sferic.ir.builder import Builder
from sferic.ir.errors import SfericError
from sferic.ir.graph import Graph, Node, producer_positions
from sferic.ir.inference import as_output
from sferic.ir.operators import aten, prims
from sferic.ir.ops.autograd import frozen_alias, grad_via, leaf, observe, rebase, with_data
from sferic.ir.ops.memory import unversioned
from sferic.ir.rewriting import live_nodes, replace_inputs
from sferic.ir.storage import storages
from sferic.ir.values import Value, values_in
from sferic.transforms.autograd.exposure import bases_of, data_of

_DETACHING = (aten.detach.default, unversioned, leaf, frozen_alias, with_data)


def route_gradients(graph: Graph, overlaps: Collection[Sequence[int]] = ()) -> Graph:
    """Make the nodes that read an output, a written input or a tensor with a hook read it through `grad_via`.

    This runs on the captured graph, where one tensor is still one value. Later passes merge values, and separate an
    output from the views that it was made by.
    """
    if not any(output.requires_grad for node in graph.nodes for output in node.outputs):
        return graph
    states = _States(graph, overlaps)
    holders: dict[tuple[Value, range], Value] = {}  # for a tensor in one state, the value by which users hold it
    observed: dict[Value, Value] = {}
    bases = bases_of(node for node in graph.nodes if node.op not in _DETACHING)
    kept = {bases.get(output, output) for output in graph.outputs}
    for node in reversed(graph.nodes):
        if node.op == with_data and node.output in kept:
            kept.update(bases.get(tensor, tensor) for tensor in node.inputs[1:])
    for position, node in enumerate(graph.nodes):
        if node.op == leaf:
            if node.output in kept:
                raise SfericError(f"a tensor that is made to require grad at {node.source} is kept")
        elif node.op == observe:
            # A hook on a tensor's final state hangs on that tensor. One on an earlier state hangs on a copy.
            value, state = node.args[0], states.at(node.args[0], position)
            if state in states.final(value):
                holders.update(((value, each), value) for each in states.final(value))
            observed[node.output] = holders.setdefault((value, state), node.output)
    read = {value for node in graph.nodes for value in node.inputs}.difference(graph.inputs)
    for output in graph.outputs:
        if output in read and (output.requires_grad or states.root(output) in states.last_tracked):
            holders.update(((output, state), output) for state in states.final(output))
    inputs = _final_inputs(graph)
    for value in inputs:
        # Any write gives an input that is a view a new history. A weight is no view.
        root = states.root(value)
        if root in states.last_tracked or (root in states.writes and root.requires_grad and not root.tensor.static):
            state = states.at(value, len(graph.nodes))
            if any(value in node.inputs for node in graph.nodes[state.start :]):
                if root in states.overlapped and states.is_tracked_after(value, states.overlapped[root]):
                    source = graph.nodes[states.overlapped[root]].source
                    raise SfericError(f"can't compile a write to an input that overlaps a later operand, at {source}")
                holders.setdefault((value, state), value)
    if not holders:
        return graph
    outputs = tuple(observed.get(output, output) for output in graph.outputs)
    positions = {value: ~at for value, at in inputs.items()} | {output: at for at, output in enumerate(outputs)}
    return _Router(evolve(graph, outputs=outputs), states.roots).run(holders, positions)


class _States:
    """When each tensor of a graph is written to. A write to an input counts for those that overlap it too."""

    def __init__(self, graph: Graph, overlaps: Collection[Sequence[int]]) -> None:
        sharing = {graph.inputs[at]: [graph.inputs[k] for k in group] for group in overlaps for at in group}
        self.nodes, self.end = graph.nodes, len(graph.nodes)
        self.roots = bases_of(graph.nodes)
        self.writes: dict[Value, list[int]] = {}  # by root
        self.last_tracked: dict[Value, int] = {}  # the last write that gives a root a new history, whatever its type
        self.last_counted: dict[Value, int] = {}  # the last that advances its version, and so gives its views a new one
        self.overlapped: dict[Value, int] = {}  # the first such write that reaches an input through another
        data: set[Value] = set()  # what lies behind a `.data`
        for position, node in enumerate(graph.nodes):
            if node.op == unversioned or (node.aliases and not data.isdisjoint(node.inputs[:1])):
                data.update(node.outputs)
            for value in values_in(node.args[at] for at in node.writes):
                is_tracked = any(other.requires_grad for other in node.inputs)
                for root in sharing.get(self.root(value), [self.root(value)]):
                    self.writes.setdefault(root, []).append(position)
                    if is_tracked or not (value in data or node.op in traits.skips_version):
                        self.last_counted[root] = position
                        if root != self.root(value):
                            self.overlapped.setdefault(root, position)
                if is_tracked:
                    self.last_tracked[self.root(value)] = position

    def is_tracked_after(self, value: Value, position: int) -> bool:
        """Whether a gradient can come to the value from a node after this position."""
        readers = (node for node in self.nodes[position + 1 :] if value in node.inputs)
        return any(output.requires_grad for node in readers for output in node.outputs)

    def root(self, value: Value) -> Value:
        return self.roots.get(value, value)

    def at(self, value: Value, position: int) -> range:
        """The state that the tensor is in at this position."""
        written = self.writes.get(self.root(value), [])
        after = min((at for at in written if at > position), default=self.end)
        return range(max((at + 1 for at in written if at < position), default=0), after)

    def final(self, value: Value) -> list[range]:
        """The states in which the tensor has its last history. A write with grad mode off changes only a view's."""
        root = self.root(value)
        last = (self.last_tracked if value == root else self.last_counted).get(root, -1)
        cuts = [last, *(at for at in dict.fromkeys(self.writes.get(root, ())) if at > last), self.end]
        return [range(before + 1, after) for before, after in itertools.pairwise(cuts) if before + 1 < after]


def _final_inputs(graph: Graph) -> dict[Value, int]:
    """The position of each input, by the value that stands for it after the in-place ops on it."""
    finals = {value: position for position, value in enumerate(graph.inputs)}
    for node in graph.nodes:
        for output, at in zip(node.outputs, node.aliases if node.writes else (), strict=False):
            if at is not None and type(node.args[at]) is Value and node.args[at] in finals:
                finals[output] = finals.pop(node.args[at])
    return finals


class _Router:
    """Copies a graph, with a `grad_via` at the start of each state that users hold."""

    def __init__(self, graph: Graph, roots: dict[Value, Value]) -> None:
        self.graph = graph
        self.roots = roots
        self.builder = Builder.like(graph)
        self.defined_at = producer_positions(graph)
        self.routed: dict[Value, Value] = {}  # what nodes read in place of each value

    def run(self, holders: dict[tuple[Value, range], Value], positions: dict[Value, int]) -> Graph:
        starting: dict[int, list[tuple[Value, Value]]] = defaultdict(list)
        ending: dict[int, list[tuple[Value, Value]]] = defaultdict(list)
        for (value, state), holder in holders.items():
            start = max(state.start, self.defined_at.get(value, -1) + 1)
            if start < state.stop or holder != value:
                starting[start].append((value, holder))
                ending[state.stop].append((value, holder))
        with self.builder as builder:
            for position, node in enumerate(self.graph.nodes):
                builder.source = node.source
                for value, holder in starting.get(position, ()):
                    self._start(value, holder, positions[holder])
                if position in ending:
                    self._end(ending[position])
                for value in node.inputs if self.routed else ():
                    if value not in self.routed:
                        self._route_older_view(value)
                if node.op != observe:
                    self._copy(node)
        return builder.finish(self.graph.outputs)

    def _start(self, value: Value, holder: Value, position: int) -> None:
        builder = self.builder
        if holder != value:
            builder.append(Node(aten.clone.default, (value, None), (holder,), builder.source))
        routed = builder.value(evolve(value.tensor, requires_grad=True, static=False), value.name)
        builder.append(Node(grad_via, (value, position), (routed,), builder.source))
        in_place = itertools.takewhile(lambda step: bool(step[0].writes), self._ancestry(value))
        self.routed.update(dict.fromkeys([value, *(source for _, source in in_place)], routed))

    def _end(self, ended: list[tuple[Value, Value]]) -> None:
        for value, holder in ended:
            if holder != value:  # the coming write builds on the state that has the hook
                aten.copy_(value, self.routed[value])
        stale = {self.roots.get(value, value) for value, _ in ended}  # and so are the views that were made of them
        self.routed = {old: new for old, new in self.routed.items() if self.roots.get(old, old) not in stale}

    def _ancestry(self, value: Value) -> Iterator[tuple[Node, Value]]:
        """The views and in-place ops that lead to a value, the last first, each with the tensor that it takes."""
        while value in self.roots:
            node = self.graph.nodes[self.defined_at[value]]
            value = node.args[node.aliases[node.outputs.index(value)] or 0]
            yield node, value

    def _route_older_view(self, view: Value) -> None:
        """A view that was taken before a write has its history from the base as that is now. So take it again."""
        views: list[tuple[Node, Value]] = []
        step = view
        for node, source in self._ancestry(view):
            if node.effect or node.op in _DETACHING or "as_strided" in node.op.name:
                return
            views += [] if node.writes else [(node, step)]
            step = source
            if source in self.routed:
                break
        else:
            return
        routed = self.routed[step]
        for node, step in reversed(views):
            outputs = tuple(self.builder.value(as_output(out.type, True), out.name) for out in node.outputs)
            self.builder.append(evolve(node, args=(routed, *node.args[1:]), outputs=outputs))
            routed = outputs[node.outputs.index(step)]
        self.routed[view] = routed

    def _copy(self, node: Node) -> None:
        builder, routed = self.builder, self.routed
        is_view = not node.has_effect and any(at is not None and node.args[at] in routed for at in node.aliases)
        is_unrouted = node.op in (leaf, aten.detach.default) or "as_strided" in node.op.name
        if is_unrouted or routed.keys().isdisjoint(node.inputs):
            builder.append(node)
        elif is_view:  # it may be an output, and must then share its base's memory. Its readers get a second view
            builder.append(node)
            outputs = tuple(builder.value(output.type, output.name) for output in node.outputs)
            builder.append(evolve(replace_inputs(node, routed), outputs=outputs))
            routed.update(zip(node.outputs, outputs, strict=True))
        else:
            builder.append(replace_inputs(node, routed))


# After functionalization, the tensor that a `grad_via` names may be made by the write-back, outside the core.


class InputWrite(NamedTuple):
    """How the write-back changes an input, after the autograd region has run."""

    advances_version: bool = False
    is_tracked: bool = False  # the input gets this call in its history, so the call must not hold the input


def input_writes(write_back: Graph) -> dict[Value, InputWrite]:
    roots = storages(write_back)
    through_data = {node.output for node in write_back.nodes if node.op == unversioned}
    copies: list[tuple[Value, ...]] = [node.args[:2] for node in write_back.nodes if node.writes]
    return {roots.get(old, old): InputWrite(old not in through_data, new.requires_grad) for old, new in copies}


def resolve_routes(core: Graph, write_back: Graph) -> tuple[Graph, Graph]:
    """Make each `grad_via` name an output of the core, by moving there the write-back's nodes that make its target.

    A returned view that backward holds moves too.
    """
    routes = [node for node in core.nodes if node.op == grad_via]
    exposed = (saved.exposed for node in core.walk() for saved in node.saves or () if saved.exposed)
    held = {each.position for each in exposed if each.is_view}
    if not routes and all(write_back.outputs[at] in write_back.inputs for at in held):
        return core, write_back
    roots = storages(write_back)
    targets = {
        node.output: write_back.outputs[at] if (at := node.args[1]) >= 0 else write_back.inputs[~at] for node in routes
    }
    written = {value for value, write in input_writes(write_back).items() if write.advances_version}
    write_back, now = _with_rebases(core, write_back, written & {roots.get(out, out) for out in targets.values()})
    targets = {value: now.get(out, out) for value, out in targets.items() if now.get(out, out).requires_grad}
    moving = live_nodes(write_back, [*targets.values(), *(write_back.outputs[at] for at in held)])
    moved = [node for at, node in enumerate(write_back.nodes) if at in moving]
    outputs = core.outputs + tuple(output for node in moved for output in node.outputs)
    position = {output: at for at, output in enumerate(outputs)}

    def resolved(node: Node) -> Node:
        if targets.get(node.output) in position:
            return evolve(node, args=(node.args[0], position[targets[node.output]]))
        return evolve(node, op=prims.reshape, args=(node.args[0], node.output.shape), aliases=(0,))

    nodes = [resolved(node) if node.op == grad_via else node for node in core.nodes]
    rest = tuple(node for at, node in enumerate(write_back.nodes) if at not in moving)
    return evolve(core, nodes=(*nodes, *moved), outputs=outputs), evolve(write_back, nodes=rest)


def _with_rebases(core: Graph, write_back: Graph, inputs: set[Value]) -> tuple[Graph, dict[Value, Value]]:
    """Split each write to these inputs into a `rebase`, which the region can do, and a copy of the values.

    Also gives the values that replace old ones.
    """
    roots = storages(write_back)
    now: dict[Value, Value] = {}
    if not inputs:
        return write_back, now
    # The writes come first, so that no view which takes a gradient has a history that is out of date.
    first = live_nodes(write_back, (node.output for node in write_back.nodes if node.writes))
    nodes = [node for _, node in sorted(enumerate(write_back.nodes), key=lambda pair: pair[0] not in first)]
    with Builder.like(evolve(core, nodes=core.nodes + write_back.nodes)) as builder:
        for node in nodes:
            if node.writes and (target := roots.get(node.args[0], node.args[0])) in inputs:
                now[target] = rebase(target, node.args[1])
                aten.copy_.default(data_of(target), aten.detach(node.args[1]))
                continue
            node = replace_inputs(node, now)
            if any(value in now.values() and value.requires_grad for value in node.inputs) and node.op != unversioned:
                kinds = [as_output(output.type, node.op not in traits.stops_gradient) for output in node.outputs]
                now.update((old, Value(old.name, kind)) for old, kind in zip(node.outputs, kinds, strict=True))
            builder.append(evolve(node, outputs=tuple(now.get(output, output) for output in node.outputs)))
    claimed = tuple(evolve(node, executor="torch") for node in builder.nodes)
    return evolve(write_back, nodes=claimed, outputs=tuple(now.get(out, out) for out in write_back.outputs)), now
