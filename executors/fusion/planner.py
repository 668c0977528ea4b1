"""The fusion pass: it wraps an executor's primitives in regions, one for each kernel."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence, Set

from attrs import evolve

from sferic.executors.fusion.grouping import Group, Grouper, Unit
from sferic.executors.fusion.loop_ir import overwritable
from sferic.executors.fusion.lowering import lower
from sferic.executors.fusion.materialization import Roots, choose_roots
from sferic.executors.fusion.primitives import ELEMENTWISE, FUSIBLE, Limits, name_of, tensors_of
from sferic.ir.analysis import binders, users
from sferic.ir.builder import Builder
from sferic.ir.facts import Condition, assuming
from sferic.ir.graph import Effect, Graph, Node, Region
from sferic.ir.operators import prims
from sferic.ir.outline import wrap
from sferic.ir.storage import Lifetimes, is_large
from sferic.ir.types import typical
from sferic.ir.values import Value, map_values


def fuse(graph: Graph, executor: str, limits: Limits) -> Graph:
    """Fuse the primitives that `executor` has claimed. Views that other nodes need are handed to `torch`.

    A kernel holds all its inputs until it runs. If that makes the peak of memory much higher than running the nodes one
    by one would, the graph is planned again, with only the fusions that keep nothing waiting.
    """
    with assuming(graph.assumptions):
        graph = pick_early(graph, executor)
        fused = _plan(graph, executor, limits, None)
        before, after = Lifetimes(graph), Lifetimes(fused)
        if after.far_exceeds(before):
            frugal = _plan(graph, executor, limits, before)
            return frugal if after.far_exceeds(Lifetimes(frugal)) else fused
    return fused


def _plan(graph: Graph, executor: str, limits: Limits, lifetimes: Lifetimes | None) -> Graph:
    """`lifetimes` are given if none may be lengthened."""
    result: list[Node] = []
    read_at, binding = users(graph), set(binders(graph).values())
    for start, stop in _stretches(graph.nodes):
        nodes = graph.nodes[start:stop]
        fusible = {at for at, node in enumerate(nodes) if node.executor == executor and name_of(node) in FUSIBLE}
        if not fusible:
            result += nodes
            continue
        made = (nodes[at].output for at in fusible)
        needed = {value for value in made if any(at - start not in fusible for at in read_at[value])}
        floors = {at for at, node in enumerate(nodes) if node.effect == Effect.CHECK or start + at in binding}
        result += _Stretch(nodes, fusible, needed, limits, graph.assumptions, lifetimes).plan(floors - fusible)
    return evolve(graph, nodes=tuple(result))


def _stretches(nodes: Sequence[Node]) -> Iterator[tuple[int, int]]:
    """Split the nodes so that each barrier stands alone."""
    start = 0
    for at, node in enumerate(nodes):
        if node.is_barrier:
            yield from ((start, at), (at, at + 1))
            start = at + 1
    yield start, len(nodes)


class _Stretch:
    def __init__(
        self,
        nodes: Sequence[Node],
        fusible: Set[int],
        needed: Set[Value],
        limits: Limits,
        facts: Sequence[Condition],
        lifetimes: Lifetimes | None,
    ) -> None:
        self.nodes, self.fusible, self.needed, self.limits, self.facts = nodes, fusible, needed, limits, facts
        self.positions = {nodes[at].output: at for at in sorted(fusible)}
        self.producers = {value: nodes[at] for value, at in self.positions.items()}
        self.roots: Roots = choose_roots(list(self.producers.values()), needed, limits, lifetimes)
        self.is_frugal = lifetimes is not None

    def plan(self, floors: Set[int]) -> list[Node]:
        """The stretch's new nodes. Nothing moves above the nodes at `floors`, which later sizes may rely on."""
        grouper = Grouper(self.producers, self.roots, self.limits)
        units, others = grouper.units, {}
        floor = fence = None
        for at, node in enumerate(self.nodes):
            if at not in self.fusible:
                unit = Unit(at)
                for value in map(self._base, node.inputs):
                    if value in units:
                        unit.read_from(units[value])
                units.update(dict.fromkeys(node.outputs, unit))
                others[unit] = node
                floor = unit if at in floors else floor
                fence = unit if self._is_fence((*node.inputs, *node.outputs)) else fence
            elif node.output in self.roots.roots:
                scalars = [
                    value for inner in self._tree([node.output]) for value in inner.inputs if not value.is_tensor
                ]
                grouper.add(node.output, at, floor, fence, scalars)
                if self._is_fence((node.output, *self.roots.trees[node.output].leaves)):
                    fence = units[node.output]

        groups = dict.fromkeys(unit for unit in units.values() if isinstance(unit, Group))
        stored = {leaf for group in groups for leaf in group.leaves} | set(map(self._base, self.needed))
        waiting = set(self.roots.views)
        planned: list[Node] = []
        for unit in sorted((*others, *groups), key=lambda unit: unit.place):
            if not isinstance(unit, Group):
                planned += (*self._views(others[unit].inputs, waiting), others[unit])
            elif not stored.isdisjoint(unit.members):
                planned.append(self._region(unit.members, stored))
        return planned + self._views(list(waiting), waiting)

    def _is_fence(self, touched: Iterable[Value]) -> bool:
        """Whether work on these values must keep its turn, since moving other work across it could hold memory."""
        return self.is_frugal and any(map(is_large, touched))

    def _base(self, value: Value) -> Value:
        while value in self.roots.views:
            value = self.producers[value].args[0]
        return value

    def _views(self, values: Iterable[Value], waiting: set[Value]) -> list[Node]:
        """The nodes that make those of `values` that are views still waiting to be made."""
        positions = []
        for value in values:
            while value in waiting:
                waiting.remove(value)
                positions.append(self.positions[value])
                value = self.producers[value].args[0]
        return [evolve(self.nodes[at], executor="torch") for at in sorted(positions)]

    def _tree(self, roots: Iterable[Value]) -> list[Node]:
        """The nodes of these roots and of all that is computed in place for them, in order."""
        pending = list(roots)
        found = set(pending)
        while pending:
            for operand in tensors_of(self.producers[pending.pop()]):
                if operand in self.producers and operand not in self.roots.roots and operand not in found:
                    found.add(operand)
                    pending.append(operand)
        return [self.nodes[at] for at in sorted(self.positions[value] for value in found)]

    def _region(self, members: Iterable[Value], stored: Set[Value]) -> Node:
        nodes = self._tree(members)
        outputs = sorted((value for value in members if value in stored), key=self.positions.__getitem__)
        # A kernel's outputs are always fresh, even one that is a view inside it.
        node = evolve(wrap("fusion", nodes, outputs, self.facts, nodes[-1].executor), aliases=())
        assert isinstance(node.op, Region)
        pairs = overwritable(node, lower(node)) if self.limits.overwrites else ()
        return evolve(node, op=evolve(node.op, options=(("may_overwrite", pairs),))) if pairs else node


FEW = 4  # a `take` is moved if its source is this many times larger than its result
FARTHEST = 16  # the most ops that it passes


def pick_early(graph: Graph, executor: str) -> Graph:
    if not any(_picks_few(node, executor) for node in graph.nodes):
        return graph
    elementwise: dict[Value, tuple[int, Node]] = {}
    with Builder.like(graph) as builder:
        for position, node in enumerate(graph.nodes):
            if node.is_barrier:
                elementwise.clear()
            if node.executor == executor and name_of(node) in ELEMENTWISE:
                elementwise[node.output] = position, node
            if not (_picks_few(node, executor) and node.args[0] in elementwise):
                builder.append(node)
                continue
            start, builder.source = len(builder.nodes), node.source
            _emit_picked(node, _passed(node, elementwise))
            builder.nodes[-1] = evolve(builder.nodes[-1], outputs=node.outputs)
            builder.nodes[start:] = [evolve(new, executor=executor) for new in builder.nodes[start:]]
    return builder.finish(graph.outputs)


def _picks_few(node: Node, executor: str) -> bool:
    if node.executor != executor or name_of(node) != "take" or node.args[0].shape[node.args[1]] == 1:
        return False
    return FEW * typical(node.output.tensor.numel) <= typical(node.args[0].tensor.numel)


def _varies(value: Value, take: Node) -> bool:
    """Whether an operand of the source's producers varies along the axis that is indexed."""
    dim: int = take.args[1] - take.args[0].ndim
    return value.ndim >= -dim and value.shape[dim] != 1


def _passed(take: Node, elementwise: dict[Value, tuple[int, Node]]) -> list[Node]:
    """The nearest producers of the source, in order."""
    values = [take.args[0]]
    for value in values:
        for operand in tensors_of(elementwise[value][1]):
            if operand in elementwise and operand not in values and _varies(operand, take) and len(values) < FARTHEST:
                values.append(operand)
    return [node for _, node in sorted(elementwise[value] for value in values)]


def _emit_picked(take: Node, producers: list[Node]) -> None:
    _, dim, index = take.args
    picked: dict[Value, Value] = {}

    def pick(value: Value) -> Value:
        if value.is_tensor and value not in picked and _varies(value, take):
            ranked = (
                value
                if value.ndim == index.ndim
                else prims.reshape(value, (1,) * (index.ndim - value.ndim) + value.shape)
            )
            picked[value] = prims.take(ranked, dim, index)
        return picked.get(value, value)

    for node in producers:
        picked[node.output] = getattr(prims, name_of(node))(*map_values(node.args, pick))
