"""Choosing what forward saves, and so what backward computes again."""

from __future__ import annotations

import enum

from attrs import frozen

from sferic.ir.autograd import recall
from sferic.ir.graph import Node
from sferic.ir.values import Value
from sferic.transforms.autograd.costs import KEEP, READ, WRITE, arithmetic, elements, is_heavy, is_light, size
from sferic.transforms.autograd.flow import NEVER, Prices, cheapest_to_save
from sferic.transforms.autograd.joint import Joint
from sferic.transforms.autograd.views import bases_of, exposure


class Side(enum.Enum):
    FORWARD = enum.auto()  # forward needs it
    EITHER = enum.auto()  # only backward needs it, but it is light and takes no gradient
    BACKWARD = enum.auto()


@frozen
class Partition:
    sides: list[Side]  # for each node of the joint graph
    saved: set[Value]
    copied: set[Value]  # those that lie in an input or an output, to which users may write


def partition(joint: Joint) -> Partition:
    sides = _sides(joint)
    nodes = joint.graph.nodes
    late = {*joint.graph.inputs[len(joint.inputs) :]}
    late.update(v for node, side in zip(nodes, sides, strict=True) if side is Side.BACKWARD for v in node.outputs)
    needed = [v for node, side in zip(nodes, sides, strict=True) if side is Side.BACKWARD for v in node.inputs]
    needed += [value for backward in joint.backwards.values() for value in backward.reads]
    pricing = _Pricing(joint, sides)
    saved = cheapest_to_save((value for value in needed if value not in late), pricing.prices)
    return Partition(sides, saved, {value for value in saved if pricing.is_exposed(value)})


def _sides(joint: Joint) -> list[Side]:
    nodes = joint.graph.nodes
    late = set(joint.graph.inputs[len(joint.inputs) :])
    bound_at = joint.bound_at
    sides: list[Side] = []
    for node in nodes:
        is_late = node.op == recall or not late.isdisjoint(node.inputs)
        if bound_at and not is_late:
            earlier = (bound_at.get(name, len(sides)) for name in node.symbols)
            is_late = any(at < len(sides) and sides[at] is Side.BACKWARD for at in earlier)
        sides.append(Side.BACKWARD if is_late else Side.EITHER)
        if is_late:
            late.update(node.outputs)
    wanted, binding = set(joint.outputs), set(bound_at.values())
    for at in reversed(range(len(nodes))):
        node = nodes[at]
        if sides[at] is Side.EITHER and (node.effect or at in binding or not wanted.isdisjoint(node.outputs)):
            sides[at] = Side.FORWARD
            wanted.update(node.inputs)
    for at, node in enumerate(nodes):
        if sides[at] is Side.EITHER and not (is_light(node) and late.isdisjoint(node.inputs)):
            sides[at] = Side.BACKWARD
            late.update(node.outputs)
    return sides


class _Pricing:
    """What the cut needs to know of each value."""

    def __init__(self, joint: Joint, sides: list[Side]) -> None:
        self.nodes = joint.graph.nodes
        self.sides = sides
        self.defined_at = joint.defined_at
        self.binding = set(joint.bound_at.values())
        self.bases = bases_of(self.nodes)
        self.is_exposed = exposure(joint.graph, joint.inputs, joint.exported.values())
        self.stored = {self.bases.get(value, value) for value in joint.outputs}  # forward writes these in any case
        self.wanted_whole: set[Value] = set()  # a kernel of backward that can't compute them reads them
        self.depth: dict[Value, int] = {}  # how many heavy nodes lead here, one after another
        for at, node in enumerate(self.nodes):
            self._survey(at, node)

    def _survey(self, at: int, node: Node) -> None:
        bases = [self.bases.get(value, value) for value in node.inputs]
        heavy = is_heavy(node)
        if self.sides[at] is not Side.FORWARD:
            if heavy:
                self.wanted_whole.update(bases)
            return
        depth = max([self.depth.get(value, 0) for value in node.inputs], default=0) + heavy
        self.depth.update(dict.fromkeys(node.outputs, depth))
        self.stored.update(base for base in bases if self.depth.get(base, 0) < depth)
        if heavy:
            self.stored.update(node.outputs)

    def prices(self, value: Value) -> Prices[Value]:
        if not value.is_tensor:
            return Prices(0, NEVER, ())
        at = self.defined_at.get(value)
        if at is None or self.nodes[at].effect or at in self.binding or not is_light(self.nodes[at]):
            return Prices(self._saving(value), NEVER, ())
        node = self.nodes[at]
        if not node.inputs or value in self.bases:  # a copy of a view may be less than one of its base
            return Prices(self._saving(value) + 1 if self.is_exposed(value) and node.inputs else NEVER, 0, node.inputs)
        is_forward = self.sides[at] is Side.FORWARD
        if is_forward and self._joins_depths(node):
            return Prices(self._saving(value), NEVER, ())
        recompute = arithmetic(node) if is_forward else 0
        return Prices(self._saving(value), recompute + WRITE * size(value) * (value in self.wanted_whole), node.inputs)

    def _saving(self, value: Value) -> int:
        if self.is_exposed(value):
            return size(value) * (2 * READ + WRITE + KEEP)
        return size(value) * (READ + KEEP + WRITE * (value not in self.stored))

    def _joins_depths(self, node: Node) -> bool:
        """Such as a residual sum. Recomputing those would chain through the whole model."""
        full = elements(node.outputs[0])
        return len({self.depth.get(v, 0) for v in node.inputs if v.requires_grad and elements(v) >= full}) > 1
