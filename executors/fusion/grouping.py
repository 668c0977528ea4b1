"""Merging roots (materialized values) into fusion groups, each of which becomes one kernel.

Roots are visited in graph order. Each tries to join the groups that it reads from (vertical fusion), and those that
read what it reads (horizontal fusion). Every group and unfused node has a `position` in a topological order. A merge is
allowed only if some position lies after all the producers of both groups and before all their consumers. So no merge
can make a cycle, and none needs a search for one.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable

import attrs

from sferic.executors.fusion import indices, primitives
from sferic.executors.fusion.indices import Index, Indirect, IterationDomain, Point, ReductionShape
from sferic.executors.fusion.materialization import SMALL, Materialization
from sferic.executors.fusion.primitives import Limits, iterated_tensor, name_of, numel_hint, reduced_dims, tensors_of
from sferic.ir.graph import Node
from sferic.ir.sizes import Dim
from sferic.ir.types import size_hint
from sferic.ir.values import Value

SIBLINGS_TRIED = 4  # of the groups that read a tensor, only the latest few are offered its next reader
FULL: ReductionShape = ()


@attrs.define(eq=False)
class ScheduledItem:
    """A vertex of the dependency graph: a fusion group, or a node that doesn't fuse."""

    position: float
    sources: set[ScheduledItem] = attrs.Factory(set)
    consumers: set[ScheduledItem] = attrs.Factory(set)

    def read_from(self, source: ScheduledItem) -> None:
        self.sources.add(source)
        source.consumers.add(self)


@attrs.define(eq=False, kw_only=True)
class FusionGroup(ScheduledItem):
    """Roots that are computed over one iteration domain.

    `members` gives each root's level. It is FULL if the root has an element for each point of the domain. Otherwise the
    root is as large as the result of a reduction, and its level is that reduction's shape.
    """

    members: dict[Value, ReductionShape]
    reference: Value  # a tensor with an element for each point
    leaves: set[Value]
    nodes: int
    reductions: set[ReductionShape]
    reused: set[ReductionShape] = attrs.Factory(set)  # the reductions whose results are used at each point


class Grouper:
    """Groups the roots of a section of the graph that has no writes or effects."""

    def __init__(self, producers: dict[Value, Node], roots: Materialization, limits: Limits) -> None:
        self.items: dict[Value, ScheduledItem] = {}  # the producer of each root, and of each unfused value
        self._producers, self._trees, self._roots, self._limits = producers, roots.trees, roots.roots, limits
        self._readers: dict[Value, list[Value]] = defaultdict(list)

    def add(
        self,
        root: Value,
        position: int,
        definer: ScheduledItem | None,
        fence: ScheduledItem | None,
        scalars: Iterable[Value],
    ) -> None:
        """Put a root in a group, ordered after `definer` and after the producers of `scalars`.

        It joins no group that is ordered before `fence`.
        """
        node, tree = self._producers[root], self._trees[root]
        level = indices.reduction_shape(iterated_tensor(node).shape, reduced_dims(node)) if reduced_dims(node) else FULL
        group = FusionGroup(
            position=position, members={root: level}, reference=iterated_tensor(node), leaves=set(tree.leaves),
            nodes=tree.nodes, reductions={level} - {FULL},
        )  # fmt: skip
        for source in (definer, *map(self.items.get, (*tree.leaves, *scalars))):
            if source is not None:
                group.read_from(source)
        self.items[root] = group
        count = numel_hint(group.reference)
        least = count if count > SMALL else min(count, 2 * self._limits.fewest_shared)
        large = [leaf for leaf in tree.leaves if 2 * numel_hint(leaf) >= least]
        siblings = [reader for leaf in large for reader in self._readers[leaf][-SIBLINGS_TRIED:]]
        items = dict.fromkeys(map(self.items.get, (*tree.leaves, *reversed(siblings))))
        earliest = -math.inf if fence is None else fence.position
        candidates = [item for item in items if isinstance(item, FusionGroup) and item.position >= earliest]
        for candidate in sorted(candidates, key=lambda other: (-numel_hint(other.reference), not other.reductions)):
            group = self._merge(root, group, candidate, position) or group
        for leaf in large:
            self._readers[leaf].append(root)

    def _merge(self, root: Value, own: FusionGroup, other: FusionGroup, latest: int) -> FusionGroup | None:
        """Move `own`, the group that has the newest root, into `other`, if they can be one kernel."""
        limits, pair = self._limits, {own, other}
        leaves = (own.leaves | other.leaves).difference(own.members, other.members)
        too_many = len(leaves) > limits.inputs or len(own.members) + len(other.members) > limits.outputs
        if too_many or own.nodes + other.nodes > limits.nodes or other in own.consumers:
            return None
        earlier = (member for member in own.members if member is not root)
        if any(leaf in other.members for member in earlier for leaf in self._trees[member].leaves):
            return None
        after = max((item.position for item in (own.sources | other.sources) - pair), default=-1)
        before = min((item.position for item in (own.consumers | other.consumers) - pair), default=math.inf)
        between = other.position if after < other.position < before else (after + before) / 2
        position = latest if latest < before else between
        level = self._level(root, own, other) if after < position < before else None
        reused = None if level is None else self._reductions_read(root, level, other)
        if level is None or reused is None:
            return None
        reductions, reused = own.reductions | other.reductions, reused | own.reused | other.reused
        if not self._can_share(reductions, reused, other.reference if other.reductions else own.reference):
            return None
        if len(reductions) > 1 and not self._sums_columns(own.members | other.members):
            return None

        if own.reductions and not other.reductions:
            other.reference = own.reference
        other.members |= own.members | {root: level}
        other.position, other.leaves, other.reductions, other.reused = position, leaves, reductions, reused
        other.nodes += own.nodes
        self.items.update(dict.fromkeys(own.members, other))
        for source in own.sources:
            source.consumers.remove(own)
            if source is not other:
                other.read_from(source)
        for consumer in own.consumers:
            consumer.sources.remove(own)
            consumer.read_from(other)
        return other

    def _level(self, root: Value, own: FusionGroup, other: FusionGroup) -> ReductionShape | None:
        """The level that the root would have in the merged group, or None if their points don't match."""
        read = [leaf for leaf in self._trees[root].leaves if leaf in other.members]
        if own.reference.tensor.numel == other.reference.tensor.numel:
            is_aligned = read or _merged_layout(own.reference) == _merged_layout(other.reference)
            return own.members[root] if is_aligned else None
        if len(own.members) > 1 or own.reductions:
            return None
        return next((other.members[leaf] for leaf in read if leaf.tensor.numel == root.tensor.numel), None)

    def _reductions_read(self, root: Value, level: ReductionShape, group: FusionGroup) -> set[ReductionShape] | None:
        """The reductions of the group whose results the root uses at each point.

        None if the root reads a member at another point or row than its own, which one kernel can't do.
        """
        node = self._producers[root]
        fills = level == FULL or bool(reduced_dims(node))
        domain: IterationDomain | None = IterationDomain.of(iterated_tensor(node).shape)
        flat_indices: dict[ReductionShape, Index] = {}
        for reduction in group.reductions if fills else ():
            domain = domain and domain.split_at(reduction)
        if domain is None:
            return None
        flat_indices[FULL if fills else level] = domain.flat_index
        for reduction in group.reductions if fills else ():
            flat_indices[reduction] = domain.without(domain.reduced(reduction) or frozenset()).flat_index

        levels = set()
        pending = self._operands(node, domain.point(iterated_tensor(node).shape))
        seen = set()
        while pending:
            value, point = read = pending.pop()
            if read in seen or value not in self._trees:
                continue
            seen.add(read)
            if value in group.members:
                if indices.flatten(point, value.shape) != flat_indices.get(group.members[value]):
                    return None
                levels.add(group.members[value])
            elif value not in self._roots and not group.members.keys().isdisjoint(self._trees[value].leaves):
                pending += self._operands(self._producers[value], point)
        return levels - {FULL} if fills else set()

    @staticmethod
    def _operands(node: Node, point: Point) -> list[tuple[Value, Point]]:
        """Each operand of a node, with the element of it that the result needs at `point`."""
        if name_of(node) == "cat":
            return [(part, inside) for part, inside, _ in primitives.parts_of(node, point)]
        if name_of(node) == "take":
            source, dim, index = node.args
            taken = primitives.taken_point(node, point, Index.of(Indirect(0, source.shape[dim])))
            return [(source, taken), (index, primitives.broadcast_point(point, index.shape))]
        return [(operand, primitives.operand_point(node, operand, point)) for operand in tensors_of(node)]

    def _can_share(self, reductions: set[ReductionShape], reused: set[ReductionShape], reference: Value) -> bool:
        """Whether one kernel can do these reductions of tensors laid out as `reference` is."""
        if any(self._must_split(reduction, reference) for reduction in reused):
            return False
        if len(reductions) <= 1:
            return True
        sizes = [size for size, _ in next(iter(reductions))]
        if len(sizes) != 2 or not reference.tensor.is_contiguous:
            return False
        rows, columns = ((sizes[0], False), (sizes[1], True)), ((sizes[0], True), (sizes[1], False))
        longest = self._limits.crosswise_row
        fits = longest is None or (isinstance(sizes[1], int) and sizes[1] <= longest)
        return fits and reductions == {rows, columns} and columns not in reused

    def _sums_columns(self, members: dict[Value, ReductionShape]) -> bool:
        """Whether all that is reduced down the columns is summed."""
        nodes = (self._producers[member] for member, level in members.items() if level and level[0][1])
        return all(name_of(node) == "sum" for node in nodes if reduced_dims(node))

    def _must_split(self, reduction: ReductionShape, reference: Value) -> bool:
        """Whether the rows are so few and so long that threads must share each one, or are long columns."""
        limits = self._limits
        length = math.prod(size_hint(size) for size, reduced in reduction if reduced)
        rows = numel_hint(reference) // length
        domain = IterationDomain.of(reference.shape)
        order = [dim for dim in reference.tensor.order if reference.shape[dim] != 1]
        axes = domain.reduced(reduction) or range(len(order))
        is_reduced = [sorted(order).index(dim) in axes for dim in order]  # in the order of memory
        if not is_reduced[-1]:
            is_long = limits.longest_column is not None and length > limits.longest_column
            if is_long and length * rows >= limits.cached and is_reduced == sorted(is_reduced, reverse=True):
                return True
            length, rows = length * 16, rows // 16  # neighbouring rows share cache lines, so they are swept together
        return length > limits.longest_row and rows < limits.fewest_rows


def _merged_layout(value: Value) -> list[tuple[Dim, Dim]]:
    """Sizes and strides, with neighbouring dimensions merged where they can be."""
    runs: list[tuple[Dim, Dim]] = []
    for size, stride in zip(value.shape, value.strides, strict=True):
        if size != 1:
            runs.append((runs.pop()[0] * size if runs and runs[-1][1] == size * stride else size, stride))
    return runs
