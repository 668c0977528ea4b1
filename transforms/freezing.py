"""The `freeze` pass, which has a program compute once what depends on its weights alone."""

from collections.abc import Sequence, Set

from attrs import evolve

from sferic.ir import traits
from sferic.ir.graph import Graph, Node
from sferic.ir.ops.memory import own, workspace
from sferic.ir.regions import AutogradRegion, FrozenRegion, FusionRegion, LibraryRegion
from sferic.ir.rewriting import eliminate_dead_code, wrap
from sferic.ir.storage import estimated_bytes, shared_arguments, storages, written_inputs
from sferic.ir.values import Value
from sferic.transforms import Claims

__all__ = ["freeze"]

_SMALL_BYTES = 1 << 20  # a result up to this size is kept even if it is larger than what it is made from


def freeze(graph: Graph, claims: Claims, overlaps: Sequence[Sequence[int]] = ()) -> Graph:
    """Let executors ask for memory that lasts as long as some weights do, and put what is constant in frozen regions.

    The weights are the static inputs that the graph doesn't write. In training they change, so nothing is frozen.
    """
    if any(isinstance(node.op, AutogradRegion) for node in graph.nodes):
        return graph
    written = set(written_inputs(graph))
    for group in ({graph.inputs[at] for at in positions} for positions in overlaps):
        written |= group if group & written else set()
    weights = {value for value in graph.inputs if value.is_tensor and value.tensor.static and value not in written}
    weights = {value for value in weights if not value.type.symbols}
    made = {value for at in _constant_nodes(graph, weights) for value in graph.nodes[at].outputs}
    graph = claims.freeze(graph, weights | made)
    return _folded(graph, _constant_nodes(graph, weights))


def _constant_nodes(graph: Graph, weights: Set[Value]) -> list[int]:
    """The positions of the nodes whose results are the same on every call, and can be kept."""
    roots = storages(graph)
    given_away = [*graph.outputs, *(node.args[0] for node in graph.nodes if node.op == own)]
    fresh = {roots.get(value, value) for value in given_away}  # each call needs its own
    constants, found = set(weights), []
    for at, node in enumerate(graph.nodes):
        if constants.issuperset(node.inputs) and fresh.isdisjoint(node.outputs) and _can_fold(node):
            constants.update(node.outputs)
            found.append(at)
    return found


def _can_fold(node: Node) -> bool:
    """What is much larger than its sources, as a quantized weight is once it is widened, is not kept."""
    if node.op == workspace:
        return True
    is_pure = isinstance(node.op, FusionRegion | LibraryRegion) or node.op in traits.mergeable
    if not is_pure or node.has_effect or node.symbols or not all(value.is_tensor for value in node.outputs):
        return False
    read, made = (sum(map(estimated_bytes, values)) for values in (node.inputs, node.outputs))
    return _is_view(node) or made <= max(read, _SMALL_BYTES)


def _is_view(node: Node) -> bool:
    return any(source is not None for source in shared_arguments(node))


def _folded(graph: Graph, positions: Sequence[int]) -> Graph:
    """One region for each connected group of these nodes, so that a write renews only what depends on it.

    Views also stay outside, where they cost nothing. A region that gave one would keep its weight alive.
    """
    groups: dict[Value, list[int]] = {}
    for at in positions:
        node, group = graph.nodes[at], [at]
        for other in {id(groups[value]): groups[value] for value in node.inputs if value in groups}.values():
            group += other
        groups.update((value, group) for member in group for value in graph.nodes[member].outputs)
    moved = {at for at in positions if not _is_view(graph.nodes[at])}
    rest = evolve(graph, nodes=tuple(node for at, node in enumerate(graph.nodes) if at not in moved))
    stays = {id(graph.nodes[at]) for at in positions}
    rest = eliminate_dead_code(rest, only=lambda node: id(node) in stays)
    needed = {*graph.outputs, *(value for node in rest.nodes for value in node.inputs)}

    regions = []
    for group in {id(group): group for group in groups.values()}.values():
        members = [graph.nodes[at] for at in sorted(group)]
        outputs = [value for node in members if not _is_view(node) for value in node.outputs if value in needed]
        if outputs:
            regions.append(wrap(FrozenRegion, members, outputs))
    return evolve(graph, nodes=(*regions, *rest.nodes))
