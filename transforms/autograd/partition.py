"""Choosing what forward saves, and so what backward recomputes, by a minimum cut."""

import enum
import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

from attrs import frozen

from sferic.ir import traits
from sferic.ir.graph import Node
from sferic.ir.ops.autograd import reread
from sferic.ir.types import size_hint
from sferic.ir.values import Value
from sferic.transforms.autograd.exposure import bases_of, exposure_test
from sferic.transforms.autograd.joint import JointGraph, is_light

V = TypeVar("V", bound=Hashable)

# Costs for each byte. Keeping a byte from forward until backward costs a little more than moving one.
_READ = _WRITE = 4
_KEEP = 6
# Costs for each element.
_ARITHMETIC, _FUNCTION = 1, 8
NEVER = math.inf


class Side(enum.Enum):
    """Where a node of the joint graph must run."""

    FORWARD = enum.auto()  # backward may still recompute it
    EITHER = enum.auto()  # only backward needs it, but it is light and reads no gradient
    BACKWARD = enum.auto()


@frozen
class Partition:
    sides: list[Side]  # for each node of the joint graph
    saved: set[Value]
    copied: set[Value]  # the saved values that are exposed, and so need a private copy


class Prices(NamedTuple, Generic[V]):
    save: float
    recompute: float
    operands: Sequence[V]  # what recomputing needs at hand


def partition(joint: JointGraph) -> Partition:
    sides = _sides(joint)
    backward = [node for node, side in zip(joint.graph.nodes, sides, strict=True) if side is Side.BACKWARD]
    late = {*joint.graph.inputs[len(joint.forward_inputs) :], *(v for node in backward for v in node.outputs)}
    needed = [value for node in backward for value in node.inputs]
    needed += [value for piece in joint.pieces.values() for value in piece.replay_reads]
    pricing = _Pricing(joint, sides)
    saved = cheapest_to_save((value for value in needed if value not in late), pricing.prices)
    return Partition(sides, saved, {value for value in saved if pricing.is_exposed(value)})


def _sides(joint: JointGraph) -> list[Side]:
    nodes = joint.graph.nodes
    late = set(joint.graph.inputs[len(joint.forward_inputs) :])  # the values that only backward can have
    bound_at = joint.bound_at
    sides: list[Side] = []
    for node in nodes:
        is_late = node.op == reread or not late.isdisjoint(node.inputs)
        if bound_at and not is_late:
            earlier = (bound_at.get(name, len(sides)) for name in node.symbols)
            is_late = any(at < len(sides) and sides[at] is Side.BACKWARD for at in earlier)
        sides.append(Side.BACKWARD if is_late else Side.EITHER)
        if is_late:
            late.update(node.outputs)
    wanted, binding = set(joint.forward_outputs), set(bound_at.values())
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
    """What it costs to save each value of a joint graph, or to recompute it."""

    def __init__(self, joint: JointGraph, sides: list[Side]) -> None:
        self.nodes = joint.graph.nodes
        self.sides = sides
        self.defined_at = joint.defined_at
        self.binding = set(joint.bound_at.values())
        self.bases = bases_of(self.nodes)
        self.is_exposed = exposure_test(joint.graph, joint.forward_inputs, joint.returned.values())
        self.stored = {self.bases.get(v, v) for v in joint.forward_outputs}  # forward writes these in any case
        self.read_from_memory: set[Value] = set()  # by a heavy node of backward
        self.depth: dict[Value, int] = {}  # how many heavy nodes lead here, one after another
        for at, node in enumerate(self.nodes):
            self._survey(at, node)

    def _survey(self, at: int, node: Node) -> None:
        bases = [self.bases.get(value, value) for value in node.inputs]
        heavy = _is_heavy(node)
        if self.sides[at] is not Side.FORWARD:
            if heavy:
                self.read_from_memory.update(bases)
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
        if not node.inputs or value in self.bases:  # a copy of a view may be smaller than one of its base
            return Prices(self._saving(value) + 1 if self.is_exposed(value) and node.inputs else NEVER, 0, node.inputs)
        is_forward = self.sides[at] is Side.FORWARD
        if is_forward and self._joins_depths(node):
            return Prices(self._saving(value), NEVER, ())
        writing = _WRITE * _bytes(value) if value in self.read_from_memory else 0
        return Prices(self._saving(value), (_arithmetic(node) if is_forward else 0) + writing, node.inputs)

    def _saving(self, value: Value) -> int:
        if self.is_exposed(value):
            return _bytes(value) * (2 * _READ + _WRITE + _KEEP)
        return _bytes(value) * (_READ + _KEEP + _WRITE * (value not in self.stored))

    def _joins_depths(self, node: Node) -> bool:
        """Whether the node is like a residual sum. Recomputing those would chain through the whole model."""
        full = _elements(node.outputs[0])
        return len({self.depth.get(v, 0) for v in node.inputs if v.requires_grad and _elements(v) >= full}) > 1


def _is_heavy(node: Node) -> bool:
    """Whether the node is a kernel of its own, which reads its arguments from memory."""
    return not (is_light(node) or node.op in traits.reduces or node.op.name == "prims.take")


def _elements(value: Value) -> int:
    return size_hint(value.tensor.numel)


def _bytes(value: Value) -> int:
    return _elements(value) * value.dtype.itemsize


def _arithmetic(node: Node) -> int:
    is_function = traits.transcendental.holds(node.op, node.args)
    return _elements(node.outputs[0]) * (_FUNCTION if is_function else _ARITHMETIC)


def cheapest_to_save(needed: Iterable[V], prices: Callable[[V], Prices[V]]) -> set[V]:
    """The values to save so as to have the needed ones. Of equally cheap choices, the one that recomputes least.

    Each value is two vertices of a flow network: having it, and computing it. Flow runs from the needed values towards
    the graph's inputs, and drains off where a computation is paid for. Paths are short, and a vertex that is found to
    be cut off is never searched again, so the time is near to linear in the size of a model.
    """
    values = list(dict.fromkeys(needed))
    starts = range(0, 2 * len(values), 2)
    number = {value: 2 * at for at, value in enumerate(values)}
    capacity: list[dict[int, float]] = []  # from each vertex to its neighbours
    drain: list[float] = []
    for value in values:  # the list grows
        save, recompute, operands = prices(value)
        capacity += [{number[value] + 1: save}, {}]
        drain += [0, recompute]
        for operand in operands if recompute < NEVER else ():
            if operand not in number:
                number[operand] = 2 * len(values)
                values.append(operand)
            capacity[-1][number[operand]] = NEVER
    cut_off: set[int] = set()
    for start in starts:
        while start not in cut_off:
            _augment(start, capacity, drain, cut_off)
    return {value for value, vertex in number.items() if vertex in cut_off and vertex + 1 not in cut_off}


def _augment(start: int, capacity: list[dict[int, float]], drain: list[float], cut_off: set[int]) -> None:
    """Send flow along a shortest path to a drain, or else mark all that `start` reaches as cut off."""
    came_from = {start: start}
    queue = deque([start])
    while queue:
        vertex = queue.popleft()
        if drain[vertex]:
            break
        for neighbour, amount in capacity[vertex].items():
            if amount and neighbour not in came_from and neighbour not in cut_off:
                came_from[neighbour] = vertex
                queue.append(neighbour)
    else:
        cut_off.update(came_from)
        return
    path, end = [], vertex
    while vertex != start:
        path.append((came_from[vertex], vertex))
        vertex = came_from[vertex]
    amount = min(drain[end], *(capacity[source][target] for source, target in path))
    assert amount < NEVER, "a value can be neither saved nor recomputed"
    drain[end] -= amount
    for source, target in path:
        capacity[source][target] -= amount
        capacity[target][source] = capacity[target].get(source, 0) + amount
