"""Merges consecutive kernels, and the views between them, into runs that take one C call each."""

import functools
from collections.abc import Mapping, Set

from attrs import evolve, frozen

from sferic.ir.graph import Graph, GraphRole, Node, users
from sferic.ir.ops.layouts import expanded_strides, reshaped_strides
from sferic.ir.regions import RunRegion
from sferic.ir.rewriting import eliminate_dead_code, wrap
from sferic.ir.sizes import Dim
from sferic.ir.storage import SLACK_BYTES, Lifetimes, estimated_bytes
from sferic.ir.types import TensorType
from sferic.ir.values import Value

EXECUTOR = "cpu"
VIEWS = ("prims.broadcast", "prims.reshape", "prims.permute", "prims.slice")


@frozen
class Placement:
    """Where a tensor lies in the memory of `root`, so that a view is just an offset. The numbers count elements."""

    root: Value
    offset: Dim
    strides: tuple[Dim, ...]


def own_placement(value: Value) -> Placement:
    return Placement(value, 0, value.strides)


def view_placement(node: Node, base: Placement) -> Placement | None:
    """The placement of the output of one of VIEWS, whose operand is at `base`. None if it needs a copy."""
    x, offset, strides = node.args[0], base.offset, base.strides
    match node.op.name:
        case "prims.permute":
            strides = tuple(strides[dim] for dim in node.args[1])
        case "prims.slice":
            dim, start, _, step = node.args[1:]
            offset += start * strides[dim]
            strides = (*strides[:dim], strides[dim] * step, *strides[dim + 1 :])
        case "prims.broadcast":
            strides = expanded_strides(Value(x.name, TensorType(x.dtype, x.shape, strides)), node.output.shape)
        case _:
            if (reshaped := reshaped_strides(x.shape, strides, node.output.shape)) is None:
                return None
            strides = reshaped
    return Placement(base.root, offset, strides)


def result_placements(kernel: Node, placements: Mapping[Value, Placement]) -> dict[Value, Placement]:
    """A kernel's outputs are fresh, or else overwrite an argument."""
    aliases = kernel.aliases or (None,) * len(kernel.outputs)
    return {
        value: own_placement(value) if at is None else placements[kernel.args[at]]
        for value, at in zip(kernel.outputs, aliases, strict=True)
    }


OutsideViews = dict[Value, tuple[Node, Placement]]


class _RunBuilder:
    """A run as it grows. `views` are the views so far that stand outside any run.

    A run holds all its inputs until it ends, so it is closed once it holds much that could have been freed. Otherwise a
    backward pass would keep every saved tensor, and a loop all the results of the ops moved in front of the run.
    """

    def __init__(self, views: OutsideViews, lifetimes: Lifetimes, graph_inputs: Set[Value], frees_inputs: bool) -> None:
        self.views, self.lifetimes, self.graph_inputs = views, lifetimes, graph_inputs
        self.frees_inputs = frees_inputs
        self.members: dict[Value | int, Node] = {}  # in order; a view is keyed by its output, so that it joins once
        self.made: dict[Value, Placement] = {}
        self.is_closed = False
        self._held: set[Value] = set()  # the storages that it reads from outside
        self._spent_bytes = 0
        self._has_spent_symbolic = False

    def add_kernel(self, node: Node) -> bool:
        placements = {value: self._place(value) for value in node.inputs if value.is_tensor}
        if not all(value.tensor.has_strides(placement.strides) for value, placement in placements.items()):
            return False
        # A kernel that writes to an input stands alone: the program must know just when that happens.
        if any(self.lifetimes.storage(node.args[at]) in self.graph_inputs for at in node.writes):
            if self.members:
                return False
            self.is_closed = True
        else:
            for value, placement in placements.items():
                if value not in self.made and placement.root != value:
                    self._copy_views(value)
        self.members[id(node)] = node
        roots = (placement.root for placement in placements.values())
        self._held.update(self.lifetimes.storage(root) for root in roots if root not in self.made)
        self.made.update(result_placements(node, placements))
        return True

    def note_ends(self, node: Node, position: int) -> None:
        """Count what the run holds and nothing needs after this node."""
        for storage in self._held.intersection(self.lifetimes.touched(node)):
            if self.lifetimes.end(storage) == position and (self.frees_inputs or storage not in self.graph_inputs):
                self._spent_bytes += estimated_bytes(storage)
                self._has_spent_symbolic |= bool(storage.type.symbols) and storage not in self.graph_inputs
        self.is_closed |= self._spent_bytes > SLACK_BYTES

    def add_view(self, node: Node) -> bool:
        if node.op.name not in VIEWS or len(node.inputs) != 1 or node.inputs[0] not in self.made:
            return False
        placement = view_placement(node, self.made[node.inputs[0]])
        if placement is not None:
            self.members[node.output], self.made[node.output] = node, placement
        return placement is not None

    def can_wait_for(self, node: Node) -> bool:
        """Whether `node` may run before this run instead of after it. A symbolic size may turn out to be huge."""
        if self._has_spent_symbolic and any(v.is_tensor and self.lifetimes.storage(v) == v for v in node.outputs):
            return False
        return not node.is_barrier and self.made.keys().isdisjoint(node.inputs)

    def _place(self, value: Value) -> Placement:
        if value in self.made:
            return self.made[value]
        if value in self.views and value.tensor.has_strides(self.views[value][1].strides):
            return self.views[value][1]
        return own_placement(value)

    def _copy_views(self, value: Value) -> None:
        """The originals are dropped later, if nothing else needs them."""
        chain = []
        while value in self.views:
            chain.append(self.views[value][0])
            value = chain[-1].inputs[0]
        self.members.update((node.output, node) for node in reversed(chain))


def form_runs(graph: Graph) -> Graph:
    """Replace each stretch of this executor's kernels by a RunRegion."""
    last_read = {value: max(positions, default=-1) for value, positions in users(graph).items()}
    views: OutsideViews = {}
    nodes: list[Node] = []
    frees_inputs = graph.role is GraphRole.BACKWARD
    new_run = functools.partial(_RunBuilder, views, Lifetimes(graph), set(graph.inputs), frees_inputs)
    run = new_run()

    def close(position: int) -> _RunBuilder:
        members = list(run.members.values())
        if len(members) > 1:
            outputs = [value for value in run.made if last_read[value] >= position]
            members = [wrap(RunRegion, members, outputs, graph.assumptions, EXECUTOR)]
        nodes.extend(members)
        return new_run()

    for position, node in enumerate(graph.nodes):
        if node.executor == EXECUTOR:
            if not run.add_kernel(node):
                run = close(position)
                run.add_kernel(node)
        elif not run.add_view(node):
            if not run.can_wait_for(node):
                run = close(position)
            nodes.append(node)
            _note_view(node, views)
        run.note_ends(node, position)
        if run.is_closed:
            run = close(position + 1)
    close(len(graph.nodes))
    return eliminate_dead_code(evolve(graph, nodes=tuple(nodes)), only=lambda node: node.op.name in VIEWS)


def _note_view(node: Node, views: OutsideViews) -> None:
    """Only views of dense tensors count: the program could not give any other its strides by copying it."""
    if node.op.name in VIEWS and len(node.inputs) == 1:
        (base,) = node.inputs
        if base in views or base.tensor.is_dense:
            placement = view_placement(node, views[base][1] if base in views else own_placement(base))
            if placement is not None:
                views[node.output] = node, placement
