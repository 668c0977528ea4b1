"""The fusion pass: it wraps an executor's primitives in regions, one for each kernel."""

from collections.abc import Iterable, Iterator, Sequence, Set

from attrs import evolve

from sferic.executors.fusion.grouping import FusionGroup, Grouper, ScheduledItem
from sferic.executors.fusion.loop_ir import overwritable
from sferic.executors.fusion.lowering import lower
from sferic.executors.fusion.materialization import Materialization, choose_roots
from sferic.executors.fusion.primitives import ELEMENTWISE, FUSIBLE, Limits, name_of, numel_hint, tensors_of
from sferic.ir.builder import Builder
from sferic.ir.facts import Condition, assuming
from sferic.ir.graph import Effect, Graph, Node, binders, users
from sferic.ir.operators import prims
from sferic.ir.regions import FusionRegion
from sferic.ir.rewriting import wrap
from sferic.ir.storage import Lifetimes, is_large
from sferic.ir.values import Value, map_values

_TAKE_RATIO = 4  # a `take` is hoisted if its source is this many times larger than its result
_MOST_OPS_CROSSED = 16


def fuse(graph: Graph, executor: str, limits: Limits) -> Graph:
    """Fuse the primitives that `executor` has claimed. Views that other nodes need are handed to `torch`.

    A kernel holds all its inputs until it runs. If that makes peak memory much higher than running the nodes one by one
    would, the graph is planned again, with only the fusions that extend no large tensor's lifetime.
    """
    with assuming(graph.assumptions):
        graph = _hoist_takes(graph, executor)
        fused = _plan(graph, executor, limits, None)
        before, after = Lifetimes(graph), Lifetimes(fused)
        if after.far_exceeds(before):
            cautious = _plan(graph, executor, limits, before)
            return cautious if after.far_exceeds(Lifetimes(cautious)) else fused
    return fused


def _plan(graph: Graph, executor: str, limits: Limits, lifetimes: Lifetimes | None) -> Graph:
    """With `lifetimes`, only the fusions that extend no large tensor's lifetime are made."""
    result: list[Node] = []
    read_at, binding = users(graph), set(binders(graph).values())
    for start, stop in _sections(graph.nodes):
        nodes = graph.nodes[start:stop]
        fusible = {at for at, node in enumerate(nodes) if node.executor == executor and name_of(node) in FUSIBLE}
        if not fusible:
            result += nodes
            continue
        made = (nodes[at].output for at in fusible)
        needed = {value for value in made if any(at - start not in fusible for at in read_at[value])}
        definers = {at for at, node in enumerate(nodes) if node.effect == Effect.CHECK or start + at in binding}
        result += _SectionPlanner(nodes, fusible, needed, limits, graph.assumptions, lifetimes).plan(definers - fusible)
    return evolve(graph, nodes=tuple(result))


def _sections(nodes: Sequence[Node]) -> Iterator[tuple[int, int]]:
    """Split the nodes at each barrier (a write or an effect), which no fusion crosses. A barrier stands alone."""
    start = 0
    for at, node in enumerate(nodes):
        if node.is_barrier:
            yield from ((start, at), (at, at + 1))
            start = at + 1
    yield start, len(nodes)


class _SectionPlanner:
    """Plans the nodes between two barriers. `fusible` are positions, and `needed` the values read by unfused nodes."""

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
        self.roots: Materialization = choose_roots(list(self.producers.values()), needed, limits, lifetimes)
        self.saves_memory = lifetimes is not None

    def plan(self, definers: Set[int]) -> list[Node]:
        """The section's new nodes.

        `definers` are the positions of checks and of nodes that define a symbol. Later sizes may rely on them, so
        nothing moves above one.
        """
        grouper = Grouper(self.producers, self.roots, self.limits)
        items, others = grouper.items, {}
        definer = fence = None
        for at, node in enumerate(self.nodes):
            if at not in self.fusible:
                item = ScheduledItem(at)
                for value in map(self._base, node.inputs):
                    if value in items:
                        item.read_from(items[value])
                items.update(dict.fromkeys(node.outputs, item))
                others[item] = node
                definer = item if at in definers else definer
                fence = item if self._is_fence((*node.inputs, *node.outputs)) else fence
            elif node.output in self.roots.roots:
                inputs = (value for inner in self._inlined_nodes([node.output]) for value in inner.inputs)
                scalars = [value for value in inputs if not value.is_tensor]
                grouper.add(node.output, at, definer, fence, scalars)
                if self._is_fence((node.output, *self.roots.trees[node.output].leaves)):
                    fence = items[node.output]

        groups = dict.fromkeys(item for item in items.values() if isinstance(item, FusionGroup))
        stored = {leaf for group in groups for leaf in group.leaves} | set(map(self._base, self.needed))
        waiting = set(self.roots.views)
        planned: list[Node] = []
        for item in sorted((*others, *groups), key=lambda item: item.position):
            if not isinstance(item, FusionGroup):
                planned += (*self._views(others[item].inputs, waiting), others[item])
            elif not stored.isdisjoint(item.members):
                planned.append(self._region(item.members, stored))
            item.consumers.clear()  # or the items would wait for the collector
        return planned + self._views(list(waiting), waiting)

    def _is_fence(self, touched: Iterable[Value]) -> bool:
        """Whether no fusion may move work across a use of these values, since that could raise peak memory."""
        return self.saves_memory and any(map(is_large, touched))

    def _base(self, value: Value) -> Value:
        while value in self.roots.views:
            value = self.producers[value].args[0]
        return value

    def _views(self, values: Iterable[Value], waiting: set[Value]) -> list[Node]:
        """The view nodes that make `values`, for those that are still `waiting` to be emitted."""
        positions = []
        for value in values:
            while value in waiting:
                waiting.remove(value)
                positions.append(self.positions[value])
                value = self.producers[value].args[0]
        return [evolve(self.nodes[at], executor="torch") for at in sorted(positions)]

    def _inlined_nodes(self, roots: Iterable[Value]) -> list[Node]:
        """The nodes of these roots and of all that is inlined into them, in order."""
        pending = list(roots)
        found = set(pending)
        while pending:
            for operand in tensors_of(self.producers[pending.pop()]):
                if operand in self.producers and operand not in self.roots.roots and operand not in found:
                    found.add(operand)
                    pending.append(operand)
        return [self.nodes[at] for at in sorted(self.positions[value] for value in found)]

    def _region(self, members: Iterable[Value], stored: Set[Value]) -> Node:
        nodes = self._inlined_nodes(members)
        outputs = sorted((value for value in members if value in stored), key=self.positions.__getitem__)
        # A kernel's outputs are always fresh, even one that is a view inside it.
        node = evolve(wrap(FusionRegion, nodes, outputs, self.facts, nodes[-1].executor), aliases=())
        assert isinstance(node.op, FusionRegion)
        pairs = overwritable(node, lower(node)) if self.limits.overwrites else ()
        return evolve(node, op=evolve(node.op, may_overwrite=pairs)) if pairs else node


def _hoist_takes(graph: Graph, executor: str) -> Graph:
    """Turn `take(f(x))` into `f(take(x))`, so that reading a few elements never materializes all of `f(x)`."""
    if not any(_takes_few(node, executor) for node in graph.nodes):
        return graph
    elementwise: dict[Value, tuple[int, Node]] = {}
    with Builder.like(graph) as builder:
        for position, node in enumerate(graph.nodes):
            if node.is_barrier:
                elementwise.clear()
            if node.executor == executor and name_of(node) in ELEMENTWISE:
                elementwise[node.output] = position, node
            if not (_takes_few(node, executor) and node.args[0] in elementwise):
                builder.append(node)
                continue
            start, builder.source = len(builder.nodes), node.source
            _emit_hoisted(node, _producers_to_cross(node, elementwise))
            builder.nodes[-1] = evolve(builder.nodes[-1], outputs=node.outputs)
            builder.nodes[start:] = [evolve(new, executor=executor) for new in builder.nodes[start:]]
    return builder.finish(graph.outputs)


def _takes_few(node: Node, executor: str) -> bool:
    if node.executor != executor or name_of(node) != "take" or node.args[0].shape[node.args[1]] == 1:
        return False
    return _TAKE_RATIO * numel_hint(node.output) <= numel_hint(node.args[0])


def _varies(value: Value, take: Node) -> bool:
    """Whether an operand of the source's producers varies along the axis that is indexed."""
    dim: int = take.args[1] - take.args[0].ndim
    return value.ndim >= -dim and value.shape[dim] != 1


def _producers_to_cross(take: Node, elementwise: dict[Value, tuple[int, Node]]) -> list[Node]:
    """The nearest elementwise producers of the take's source, in order."""
    values = [take.args[0]]
    for value in values:
        for operand in tensors_of(elementwise[value][1]):
            is_new = operand in elementwise and operand not in values
            if is_new and _varies(operand, take) and len(values) < _MOST_OPS_CROSSED:
                values.append(operand)
    return [node for _, node in sorted(elementwise[value] for value in values)]


def _emit_hoisted(take: Node, producers: list[Node]) -> None:
    _, dim, index = take.args
    taken: dict[Value, Value] = {}

    def take_from(value: Value) -> Value:
        if value.is_tensor and value not in taken and _varies(value, take):
            missing = index.ndim - value.ndim
            ranked = prims.reshape(value, (1,) * missing + value.shape) if missing else value
            taken[value] = prims.take(ranked, dim, index)
        return taken.get(value, value)

    for node in producers:
        taken[node.output] = getattr(prims, name_of(node))(*map_values(node.args, take_from))
