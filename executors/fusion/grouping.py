"""Gathering roots into groups, each of which becomes one kernel.

Roots are taken in order, and each joins the groups that it reads from, or that read what it reads. Every group and
every other node has a place on a line, after all that it reads; a merge that leaves no such place is refused. So
there is never a cycle, and no search for one.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable

import attrs

from sferic.executors.fusion import primitives
from sferic.executors.fusion.indices import Index, Lookup, Pattern, Point, Space, flatten, pattern_of
from sferic.executors.fusion.materialization import SMALL, Roots
from sferic.executors.fusion.primitives import Limits, name_of, reduced_dims, swept, tensors_of
from sferic.ir.graph import Node
from sferic.ir.sizes import Dim
from sferic.ir.types import typical
from sferic.ir.values import Value

SIBLINGS_TRIED = 4  # of the groups that read a tensor, only the latest few are offered its next reader
FULL: Pattern = ()


@attrs.define(eq=False)
class Unit:
    """Something that runs: a group, or a node that doesn't fuse."""

    place: float
    sources: set[Unit] = attrs.Factory(set)
    consumers: set[Unit] = attrs.Factory(set)

    def read_from(self, source: Unit) -> None:
        self.sources.add(source)
        source.consumers.add(self)


@attrs.define(eq=False, kw_only=True)
class Group(Unit):
    """Roots that are computed in one sweep, or a few, over the same points.

    Each member has a level: FULL if it has an element for each point, or else the pattern of the reduction whose
    result it has the size of.
    """

    members: dict[Value, Pattern]
    model: Value  # a tensor with an element for each point
    leaves: set[Value]
    nodes: int
    patterns: set[Pattern]
    fed_back: set[Pattern] = attrs.Factory(set)  # the reductions whose results are used at each point


class Grouper:
    """Groups the roots of a stretch of graph in which nothing is written to."""

    def __init__(self, producers: dict[Value, Node], roots: Roots, limits: Limits) -> None:
        self.units: dict[Value, Unit] = {}  # who makes each root, and each output of another node
        self._producers, self._trees, self._roots, self._limits = producers, roots.trees, roots.roots, limits
        self._readers: dict[Value, list[Value]] = defaultdict(list)

    def add(self, root: Value, place: int, floor: Unit | None, fence: Unit | None, scalars: Iterable[Value]) -> None:
        """Give a root a group, which will stand after `floor` and after the makers of `scalars`.

        It joins no group that stands before `fence`.
        """
        node, tree = self._producers[root], self._trees[root]
        level = pattern_of(swept(node).shape, reduced_dims(node)) if reduced_dims(node) else FULL
        group = Group(
            place=place, members={root: level}, model=swept(node), leaves=set(tree.leaves), nodes=tree.nodes,
            patterns={level} - {FULL},
        )  # fmt: skip
        for source in (floor, *map(self.units.get, (*tree.leaves, *scalars))):
            if source is not None:
                group.read_from(source)
        self.units[root] = group
        count = _count(group.model)
        large = [leaf for leaf in tree.leaves if 2 * _count(leaf) >= count or count <= SMALL]
        siblings = [reader for leaf in large for reader in self._readers[leaf][-SIBLINGS_TRIED:]]
        units = dict.fromkeys(map(self.units.get, (*tree.leaves, *reversed(siblings))))
        earliest = -math.inf if fence is None else fence.place
        candidates = [unit for unit in units if isinstance(unit, Group) and unit.place >= earliest]
        for candidate in sorted(candidates, key=lambda other: (-_count(other.model), not other.patterns)):
            group = self._merge(root, group, candidate, place) or group
        for leaf in large:
            self._readers[leaf].append(root)

    def _merge(self, root: Value, own: Group, other: Group, latest: int) -> Group | None:
        """Move `own`, the group that has the newest root, into `other`, if they can be one kernel."""
        limits, pair = self._limits, {own, other}
        leaves = (own.leaves | other.leaves).difference(own.members, other.members)
        too_many = len(leaves) > limits.inputs or len(own.members) + len(other.members) > limits.outputs
        if too_many or own.nodes + other.nodes > limits.nodes or other in own.consumers:
            return None
        earlier = (member for member in own.members if member is not root)
        if any(leaf in other.members for member in earlier for leaf in self._trees[member].leaves):
            return None
        after = max((unit.place for unit in (own.sources | other.sources) - pair), default=-1)
        before = min((unit.place for unit in (own.consumers | other.consumers) - pair), default=math.inf)
        place = latest if latest < before else other.place if after < other.place < before else (after + before) / 2
        level = self._level(root, own, other) if after < place < before else None
        fed_back = None if level is None else self._reductions_read(root, level, other)
        if level is None or fed_back is None:
            return None
        patterns, fed_back = own.patterns | other.patterns, fed_back | own.fed_back | other.fed_back
        if not self._can_share(patterns, fed_back, other.model if other.patterns else own.model):
            return None
        if len(patterns) > 1 and not self._sums_columns(own.members | other.members):
            return None

        if own.patterns and not other.patterns:
            other.model = own.model
        other.members |= own.members | {root: level}
        other.place, other.leaves, other.patterns, other.fed_back = place, leaves, patterns, fed_back
        other.nodes += own.nodes
        self.units.update(dict.fromkeys(own.members, other))
        for source in own.sources:
            source.consumers.remove(own)
            if source is not other:
                other.read_from(source)
        for consumer in own.consumers:
            consumer.sources.remove(own)
            consumer.read_from(other)
        return other

    def _level(self, root: Value, own: Group, other: Group) -> Pattern | None:
        """The level that the root would have in the merged group, or None if their points don't match."""
        read = [leaf for leaf in self._trees[root].leaves if leaf in other.members]
        if own.model.tensor.numel == other.model.tensor.numel:
            return own.members[root] if read or _layout(own.model) == _layout(other.model) else None
        if len(own.members) > 1 or own.patterns:
            return None
        return next((other.members[leaf] for leaf in read if leaf.tensor.numel == root.tensor.numel), None)

    def _reductions_read(self, root: Value, level: Pattern, group: Group) -> set[Pattern] | None:
        """The reductions whose results the root needs at each point; None if it reads the group at other points."""
        node = self._producers[root]
        fills = level == FULL or bool(reduced_dims(node))
        space: Space | None = Space.of(swept(node).shape)
        places: dict[Pattern, Index] = {}
        for pattern in group.patterns if fills else ():
            space = space and space.fitted(pattern)
        if space is None:
            return None
        places[FULL if fills else level] = space.place
        for pattern in group.patterns if fills else ():
            places[pattern] = space.without(space.reduced(pattern) or frozenset()).place

        levels = set()
        pending = self._operands(node, space.point(swept(node).shape))
        seen = set()
        while pending:
            value, point = read = pending.pop()
            if read in seen or value not in self._trees:
                continue
            seen.add(read)
            if value in group.members:
                if flatten(point, value.shape) != places.get(group.members[value]):
                    return None
                levels.add(group.members[value])
            elif value not in self._roots and not group.members.keys().isdisjoint(self._trees[value].leaves):
                pending += self._operands(self._producers[value], point)
        return levels - {FULL} if fills else set()

    @staticmethod
    def _operands(node: Node, point: Point) -> list[tuple[Value, Point]]:
        if name_of(node) == "cat":
            return [(part, inside) for part, inside, _ in primitives.parts_of(node, point)]
        if name_of(node) == "take":
            source, dim, index = node.args
            taken = primitives.taken_point(node, point, Index.of(Lookup(0, source.shape[dim])))
            return [(source, taken), (index, primitives.broadcast_point(point, index.shape))]
        return [(operand, primitives.operand_point(node, operand, point)) for operand in tensors_of(node)]

    def _can_share(self, patterns: set[Pattern], fed_back: set[Pattern], model: Value) -> bool:
        """Whether one kernel can do these reductions of tensors laid out as `model` is."""
        if any(self._must_split(pattern, model) for pattern in fed_back):
            return False
        if len(patterns) <= 1:
            return True
        sizes = [size for size, _ in next(iter(patterns))]
        if len(sizes) != 2 or not model.tensor.is_contiguous:
            return False
        rows, columns = ((sizes[0], False), (sizes[1], True)), ((sizes[0], True), (sizes[1], False))
        longest = self._limits.crosswise_row
        fits = longest is None or (isinstance(sizes[1], int) and sizes[1] <= longest)
        return fits and patterns == {rows, columns} and columns not in fed_back

    def _sums_columns(self, members: dict[Value, Pattern]) -> bool:
        """Whether all that is reduced down the columns is summed."""
        nodes = (self._producers[member] for member, level in members.items() if level and level[0][1])
        return all(name_of(node) == "sum" for node in nodes if reduced_dims(node))

    def _must_split(self, pattern: Pattern, model: Value) -> bool:
        length = math.prod(typical(size) for size, reduced in pattern if reduced)
        rows = _count(model) // length
        space = Space.of(model.shape)
        order = [dim for dim in model.tensor.order if model.shape[dim] != 1]
        if sorted(order).index(order[-1]) not in (space.reduced(pattern) or range(len(order))):
            length, rows = length * 16, rows // 16  # neighbouring rows share cache lines, so they are swept together
        return length > self._limits.longest_row and rows < self._limits.fewest_rows


def _count(value: Value) -> int:
    return typical(value.tensor.numel)


def _layout(value: Value) -> list[tuple[Dim, Dim]]:
    """Sizes and strides, with neighbouring dimensions merged where they can be."""
    runs: list[tuple[Dim, Dim]] = []
    for size, stride in zip(value.shape, value.strides, strict=True):
        if size != 1:
            runs.append((runs.pop()[0] * size if runs and runs[-1][1] == size * stride else size, stride))
    return runs
