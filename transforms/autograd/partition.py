"""Choosing what forward saves, and so what backward computes again."""

from __future__ import annotations

import enum

from attrs import frozen

from sferic.ir.autograd import begin_checkpoint, end_checkpoint, tape
from sferic.ir.graph import Node
from sferic.ir.memory import storages
from sferic.ir.values import Value
from sferic.transforms.autograd.costs import KEEP, READ, WRITE, arithmetic, elements, is_heavy, is_light, size
from sferic.transforms.autograd.flow import NEVER, Prices, cheapest_to_save
from sferic.transforms.autograd.joint import Joint
from sferic.transforms.autograd.views import bases_of

# A trainable input that eager wouldn't save is worth saving as it is from this size on. See `Partition.borrowed`.
SMALLEST_BORROWED = 2**20


class Side(enum.Enum):
    FORWARD = enum.auto()  # forward needs it
    EITHER = enum.auto()  # only backward needs it, but it is light and takes no gradient
    BACKWARD = enum.auto()


@frozen
class Partition:
    """Users may write to an input or output that eager wouldn't save, so we save either a copy or a borrowed one.

    A borrowed input is copied when the call is made, unless it is a trainable leaf, which torch protects from writes.
    """

    sides: list[Side]  # for each node of the joint graph
    saved: set[Value]
    copied: set[Value]
    borrowed: set[Value]


def partition(joint: Joint) -> Partition:
    sides = _sides(joint)
    nodes = joint.graph.nodes
    late = {*joint.graph.inputs[len(joint.inputs) :]}
    late.update(v for node, side in zip(nodes, sides, strict=True) if side is Side.BACKWARD for v in node.outputs)
    needed = [v for node, side in zip(nodes, sides, strict=True) if side is Side.BACKWARD for v in node.inputs]
    pricing = _Pricing(joint, sides)
    saved = cheapest_to_save((value for value in needed if value not in late), pricing.prices)
    unsafe = {value for value in saved if pricing.is_unsafe(value)}
    borrowed = {value for value in unsafe if pricing.can_borrow(value)}
    return Partition(sides, saved, unsafe - borrowed, borrowed)


def _sides(joint: Joint) -> list[Side]:
    nodes = joint.graph.nodes
    late = set(joint.graph.inputs[len(joint.inputs) :])
    bound_at = joint.bound_at
    sides: list[Side] = []
    for node in nodes:
        is_late = not late.isdisjoint(node.inputs)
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
        self.bases, self.storages = bases_of(self.nodes), storages(joint.graph)
        self.checkpoints = _checkpoints(self.nodes)
        # What users can reach: the inputs, and the memory that an output may take over.
        returned = [self.nodes[self.defined_at[v]] for v in joint.exported.values() if v in self.defined_at]
        exposed = [value for node in returned for value in node.inputs[:1] if node.op.name == "memory.own"]
        self.visible = {*joint.inputs, *(self.storages.get(value, value) for value in exposed)}
        self.eager_saves = {self.base(value) for value in joint.eager_saves}
        self.stored = {self.base(value) for value in joint.outputs}  # forward writes these to memory in any case
        self.escaping = set(self.stored)  # read outside the checkpoint that makes them
        self.wanted_whole: set[Value] = set()  # a kernel of backward that can't compute them reads them
        self.depth: dict[Value, int] = {}  # how many heavy nodes lead here, one after another
        for at, node in enumerate(self.nodes):
            self._survey(at, node)

    def base(self, value: Value) -> Value:
        return self.bases.get(value, value)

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
        if self.checkpoints:
            here = self.checkpoints.get(at)
            foreign = [base for base in bases if self.checkpoints.get(self.defined_at.get(base, -1)) != here]
            self.escaping.update(foreign)
            if here is not None:
                self.eager_saves.update(foreign)

    def prices(self, value: Value) -> Prices[Value]:
        if not value.is_tensor:
            return Prices(0, NEVER, ())
        at = self.defined_at.get(value)
        if at is None:
            return Prices(self._saving(value), NEVER, ())
        node = self.nodes[at]
        if node.effect or node.op == tape or at in self.binding:
            return Prices(self._saving(value), NEVER, ())
        is_source = not node.inputs and is_light(node)
        if is_source or value in self.bases or (at in self.checkpoints and value not in self.escaping):
            return Prices(NEVER, 0, node.inputs)
        # An output that eager saves is saved, so that writing to it raises eager's error.
        is_shown = value in self.visible and value in self.eager_saves
        is_forward = self.sides[at] is Side.FORWARD
        if at in self.checkpoints or is_shown or not is_light(node) or (is_forward and self._joins_depths(node)):
            return Prices(self._saving(value), NEVER, ())
        recompute = arithmetic(node) if is_forward else 0
        return Prices(self._saving(value), recompute + WRITE * size(value) * (value in self.wanted_whole), node.inputs)

    def _saving(self, value: Value) -> int:
        if self.is_unsafe(value):
            return size(value) * (READ + 1 if self.can_borrow(value) else 2 * READ + WRITE + KEEP)
        if value in self.visible:
            return size(value) * READ
        return size(value) * (READ + KEEP + WRITE * (value not in self.stored))

    def _joins_depths(self, node: Node) -> bool:
        """Such as a residual sum. Recomputing those would chain through the whole model."""
        full = elements(node.outputs[0])
        return len({self.depth.get(v, 0) for v in node.inputs if v.requires_grad and elements(v) >= full}) > 1

    def is_unsafe(self, value: Value) -> bool:
        """Whether the memory may be written to before backward, in a program that is right in eager."""
        is_exposed = value.is_tensor and self.storages.get(value, value) in self.visible
        return is_exposed and self.base(value) not in self.eager_saves

    def can_borrow(self, value: Value) -> bool:
        return value not in self.defined_at and value.requires_grad and size(value) >= SMALLEST_BORROWED


def _checkpoints(nodes: tuple[Node, ...]) -> dict[int, int]:
    """For each node inside a checkpoint, where the outermost one begins."""
    found = {}
    open_at: list[int] = []
    for at, node in enumerate(nodes):
        if node.op == begin_checkpoint:
            open_at.append(at)
        elif node.op == end_checkpoint:
            open_at.pop()
        elif open_at:
            found[at] = open_at[0]
    return found
