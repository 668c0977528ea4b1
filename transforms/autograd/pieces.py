"""Dividing a graph's backward into pieces, each of which becomes one node of torch's autograd graph.

Nodes share a piece if their gradient can come from the same set of outputs. So a piece gets a gradient whole or not at
all, as each of its ops would in eager. A large piece is cut further, so that parameters get their gradients while
backward is still running, and DDP can reduce them meanwhile.
"""

import bisect
import enum
import graphlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from attrs import frozen

from sferic.ir.graph import Graph, Node
from sferic.ir.ops.autograd import begin_checkpoint, custom, end_checkpoint, grad_via, leaf
from sferic.ir.ops.tapes import tape
from sferic.ir.types import size_hint
from sferic.ir.values import Value

# A piece is cut after this many bytes of parameters (the size of DDP's buckets), but into about so many parts at most.
PART_BYTES = 25 * 2**20
MOST_PARTS = 32


class PieceKind(enum.Enum):
    """Each kind but the first has a single node."""

    COMPILED = enum.auto()
    CUSTOM = enum.auto()
    TAPE = enum.auto()
    LEAF = enum.auto()
    VIEW = enum.auto()  # a node from the write-back, which makes a view that users hold


@frozen
class PiecePlan:
    """The nodes of one piece. A custom piece or a tape has `edges` and `results` aligned with those of its op."""

    kind: PieceKind
    positions: tuple[int, ...]
    edges: tuple[Value | None, ...]
    results: tuple[Value | None, ...]
    is_first_order: bool  # it stands in a reentrant checkpoint


def kind_of(node: Node) -> PieceKind:
    if node.op == custom:
        return PieceKind.CUSTOM
    if node.op == tape:
        return PieceKind.TAPE
    if node.executor == "torch":  # only `resolve_routes` brings claimed nodes here
        return PieceKind.VIEW
    return PieceKind.LEAF if node.op == leaf else PieceKind.COMPILED


def gradient_routes(graph: Graph) -> dict[Value, Value]:
    """For the result of each `grad_via`, the output that takes its gradient."""
    return {node.output: graph.outputs[node.args[1]] for node in graph.nodes if node.op == grad_via}


def divide(graph: Graph, held_views: Callable[[int], Iterable[Value]]) -> list[PiecePlan]:
    """The graph's pieces, each after those that it passes gradients to, or that make a view which its nodes hold."""
    reentrant = [each for each in checkpoints(graph) if any(graph.nodes[each.stop].args)]
    groups = [part for group in _group_by_source(graph, reentrant) for part in _split(graph, group)]
    nodes = [[graph.nodes[position] for position in group] for group in groups]
    group_of = {output: at for at, group in enumerate(nodes) for node in group for output in node.outputs}
    edges = [_edges(group) for group in nodes]
    crossing = {*graph.outputs, *(edge for group in edges for edge in group)}
    routes = gradient_routes(graph)
    needs = {
        at: {group_of[source] for edge in group if edge and (source := routes.get(edge, edge)) in group_of}
        for at, group in enumerate(edges)
    }
    for at, group in enumerate(groups):  # a view is needed even if no gradient passes through it
        wanted = nodes[at][0].inputs if kind_of(nodes[at][0]) is PieceKind.VIEW else ()
        wanted += tuple(view for position in group for view in held_views(position))
        needs[at] |= {group_of[value] for value in wanted if value in group_of}
    # Users' backwards and torch's formulas run in eager's order, which matters if they hold collectives.
    for earlier, later in itertools.pairwise(at for at, group in enumerate(nodes) if group[0].op in (custom, tape)):
        needs[later].add(earlier)
    plans = []
    for at in graphlib.TopologicalSorter(needs).static_order():
        results, is_first_order = _results(nodes[at], crossing), any(groups[at][0] in each for each in reentrant)
        plans.append(PiecePlan(kind_of(nodes[at][0]), tuple(groups[at]), edges[at], results, is_first_order))
    return plans


def checkpoints(graph: Graph) -> Iterator[range]:
    """The positions from each checkpoint's first marker up to its second, inner ones first."""
    open_at: list[int] = []
    for at, node in enumerate(graph.nodes):
        if node.op == begin_checkpoint:
            open_at.append(at)
        elif node.op == end_checkpoint:
            yield range(open_at.pop(), at)


def _group_by_source(graph: Graph, reentrant: Sequence[range]) -> list[list[int]]:
    """Group the positions of the nodes that a gradient reaches, by the set of places that it can come from.

    No group crosses the border of a reentrant checkpoint.
    """
    borders = sorted(border for each in reentrant for border in (each.start, each.stop))
    sources: dict[Value, int] = defaultdict(int)  # sets, with one bit for each place
    for bit, output in enumerate(graph.outputs):
        if output.requires_grad:
            sources[output] |= 1 << bit
    bit = len(graph.outputs)
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for position in reversed(range(len(graph.nodes))):
        node = graph.nodes[position]
        reached = 0
        for output in node.outputs:
            reached |= sources.get(output, 0)
        kind = kind_of(node)
        if not (reached or kind is PieceKind.VIEW) or node.op == grad_via:
            continue
        groups[(reached, bisect.bisect(borders, position)) if kind is PieceKind.COMPILED else position].append(position)
        if kind is PieceKind.COMPILED:
            for value in node.inputs:
                if value.requires_grad:
                    sources[value] |= reached
        elif kind is not PieceKind.VIEW:
            for value in node.args[0] if kind is PieceKind.CUSTOM else node.inputs:
                if value and value.requires_grad:  # such a backward may give None for any one, so each is a new place
                    sources[value] |= 1 << bit
                    bit += 1
    return [group[::-1] for group in reversed(groups.values())]


def _split(graph: Graph, group: list[int]) -> Iterator[list[int]]:
    """Cut where few gradients cross, such as between residual blocks. The larger a part grows, the more may cross."""
    nodes = [graph.nodes[position] for position in group]
    last_read = {value: at for at, node in enumerate(nodes) for value in node.inputs if value.requires_grad}
    weights = {v: size_hint(v.tensor.numel) * v.dtype.itemsize for v in last_read if v.tensor.static}
    remaining = sum(weights.values())
    limit = max(PART_BYTES, remaining // MOST_PARTS)
    start = gathered = 0
    crossing: set[Value] = set()
    for at, node in enumerate(nodes):
        weight = sum(weights.pop(value, 0) for value in node.inputs)
        if weight and 0 < len(crossing) <= gathered // limit and 2 * remaining >= limit:
            yield group[start:at]
            start, gathered = at, 0
        gathered += weight
        remaining -= weight
        crossing.difference_update(value for value in node.inputs if last_read.get(value) == at)
        crossing.update(output for output in node.outputs if output in last_read)
    yield group[start:]


def _edges(nodes: Sequence[Node]) -> tuple[Value | None, ...]:
    if nodes[0].op == custom:
        return tuple(value if value and value.requires_grad else None for value in nodes[0].args[0])
    if nodes[0].op == tape:
        return tuple(value for value in nodes[0].inputs if value.requires_grad)
    inside = {output for node in nodes for output in node.outputs}
    return tuple(dict.fromkeys(v for node in nodes for v in node.inputs if v.requires_grad and v not in inside))


def _results(nodes: Sequence[Node], crossing: set[Value | None]) -> tuple[Value | None, ...]:
    if nodes[0].op == custom:
        outputs = iter(nodes[0].outputs)
        return tuple(None if result is None else next(outputs) for result in nodes[0].args[1])
    if nodes[0].op == tape:
        return tuple(out if out.requires_grad and out in crossing else None for out in nodes[0].outputs[:-1])
    return tuple(out for node in nodes for out in node.outputs if out.requires_grad and out in crossing)
