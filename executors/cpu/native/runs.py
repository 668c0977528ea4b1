"""Merges consecutive kernels, and the views between them, into runs that take one C call each."""

from attrs import evolve

from sferic.executors.cpu.native.places import VIEWS, Place, place_of_view, place_of_whole, places_of_results, span
from sferic.ir.analysis import users
from sferic.ir.graph import Effect, Graph, Node
from sferic.ir.outline import wrap
from sferic.ir.types import typical
from sferic.ir.values import Value

EXECUTOR = "cpu"

# A run holds all its inputs and outputs from start to end. It is cut once it has finished with this much that could be
# freed, or a backward pass would keep every saved tensor until the last gradient is made.
_SPENT_BYTES = 8 << 20

OutsideViews = dict[Value, tuple[Node, Place]]


class _Run:
    """A run as it grows. `views` are the views so far that stand outside any run."""

    def __init__(self, views: OutsideViews) -> None:
        self.views = views
        self.members: dict[Value | int, Node] = {}  # in order; a view is keyed by its output, so that it joins once
        self.made: dict[Value, Place] = {}
        self.is_closed = False
        self._spent = 0

    def add_kernel(self, node: Node, dying: list[Value]) -> bool:
        places = {value: self._place(value) for value in node.inputs if value.is_tensor}
        if not all(value.tensor.has_strides(place.strides) for value, place in places.items()):
            return False
        # A kernel that writes to a tensor from outside stands alone: the program must know just when that happens.
        if any(places[node.args[at]].root not in self.made for at in node.writes):
            if self.members:
                return False
            self.is_closed = True
        else:
            for value, place in places.items():
                if value not in self.made and place.root != value:
                    self._copy_views(value)
        self.members[id(node)] = node
        self.made.update(places_of_results(node, places))
        for root in {places[value].root for value in dying if value.is_tensor}:
            if root not in self.made and not root.tensor.static:
                self._spent += typical(span(root.tensor))
        self.is_closed |= self._spent > _SPENT_BYTES
        return True

    def add_view(self, node: Node) -> bool:
        if node.op.name not in VIEWS or len(node.inputs) != 1 or node.inputs[0] not in self.made:
            return False
        place = place_of_view(node, self.made[node.inputs[0]])
        if place is not None:
            self.members[node.output], self.made[node.output] = node, place
        return place is not None

    def can_wait_for(self, node: Node) -> bool:
        """Whether `node` may run before this run instead of after it."""
        return not node.writes and node.effect != Effect.EXTERNAL and self.made.keys().isdisjoint(node.inputs)

    def _place(self, value: Value) -> Place:
        if value in self.made:
            return self.made[value]
        if value in self.views and value.tensor.has_strides(self.views[value][1].strides):
            return self.views[value][1]
        return place_of_whole(value)

    def _copy_views(self, value: Value) -> None:
        """The originals are dropped later, if nothing else needs them."""
        chain = []
        while value in self.views:
            chain.append(self.views[value][0])
            value = chain[-1].inputs[0]
        self.members.update((node.output, node) for node in reversed(chain))


def form_runs(graph: Graph) -> Graph:
    """Replace each stretch of this executor's kernels by a Region("run")."""
    last_read = {value: max(positions, default=-1) for value, positions in users(graph).items()}
    views: OutsideViews = {}
    nodes: list[Node] = []
    run = _Run(views)

    def close(position: int) -> _Run:
        members = list(run.members.values())
        if len(members) > 1:
            outputs = [value for value in run.made if last_read[value] >= position]
            members = [wrap("run", members, outputs, graph.assumptions, EXECUTOR)]
        nodes.extend(members)
        return _Run(views)

    for position, node in enumerate(graph.nodes):
        if node.executor == EXECUTOR:
            dying = [value for value in node.inputs if last_read[value] == position]
            if not run.add_kernel(node, dying):
                run = close(position)
                run.add_kernel(node, dying)
            if run.is_closed:
                run = close(position + 1)
        elif not run.add_view(node):
            if not run.can_wait_for(node):
                run = close(position)
            nodes.append(node)
            _note_view(node, views)
    close(len(graph.nodes))
    return evolve(graph, nodes=_without_unused_views(nodes, graph.outputs))


def _note_view(node: Node, views: OutsideViews) -> None:
    """Only views of dense tensors count: the program could not give any other its strides by copying it."""
    if node.op.name in VIEWS and len(node.inputs) == 1:
        (base,) = node.inputs
        if base in views or base.tensor.is_dense:
            place = place_of_view(node, views[base][1] if base in views else place_of_whole(base))
            if place is not None:
                views[node.output] = node, place


def _without_unused_views(nodes: list[Node], outputs: tuple[Value, ...]) -> tuple[Node, ...]:
    live, kept = set(outputs), []
    for node in reversed(nodes):
        if node.op.name not in VIEWS or node.output in live:
            live.update(node.inputs)
            kept.append(node)
    return tuple(reversed(kept))
