"""Ordering a graph around its collectives. They always start in eager's order."""

from attrs import evolve

from sferic.ir.builder import Builder
from sferic.ir.errors import SfericError
from sferic.ir.graph import Effect, Graph, Node
from sferic.ir.operators import aten, prims
from sferic.ir.ops.collectives import wait
from sferic.ir.raising import LateNodes, may_raise
from sferic.ir.types import CPU
from sferic.ir.values import Value, symbols_in

__all__ = ["check_indices", "hoist_misses", "sink_waits"]


def check_indices(graph: Graph) -> Graph:
    """Check apart the indices of an op that needs a collective's result, such as a loss's, to go first."""
    if not any(node.effect is Effect.EXTERNAL for node in graph.nodes):
        return graph
    tracker = LateNodes()
    with Builder.like(graph) as builder:
        for node in graph.nodes:
            builder.source = node.source
            if tracker.follow(node) and (found := tracker.early_indices(node)) and found[0].device == CPU:
                indices, limit, ignored = found
                fits = aten.logical_and(aten.ge(indices, 0), aten.lt(indices, limit))
                fits = fits if ignored is None else aten.logical_or(fits, aten.eq(indices, ignored))
                prims.check(aten.item(aten.all(fits)), f"the indices of {node.op} are in range")
            builder.append(node)
    return builder.finish(graph.outputs)


def hoist_misses(graph: Graph) -> Graph:
    """Move what may miss ahead of the first external effect, after which a call can't be undone, if it can be moved."""
    first = next((at for at, node in enumerate(graph.nodes) if node.effect is Effect.EXTERNAL), None)
    if first is None:
        return graph
    tracker = LateNodes()
    is_late = [tracker.follow(node) for node in graph.nodes]
    needed: set[Value] = set()
    symbols: set[str] = set()
    hoisted: list[Node] = []
    rest: list[Node] = []
    for at in reversed(range(first, len(graph.nodes))):
        node = graph.nodes[at]
        if is_late[at] and node.op.name == "prims.check":
            raise SfericError(f"the check at {node.source} depends on an op whose effect can't be undone")
        is_needed = not needed.isdisjoint(node.outputs) or bool(
            symbols & symbols_in(node.outputs) - symbols_in(node.args)
        )
        may_miss = not (is_late[at] or node.writes) and (node.has_effect or may_raise(node, graph.assumptions))
        if not is_late[at] and (is_needed or may_miss):
            needed.update(node.inputs)
            symbols |= node.symbols
            hoisted.append(node)
        else:
            rest.append(node)
    return evolve(graph, nodes=(*graph.nodes[:first], *reversed(hoisted), *reversed(rest)))


def sink_waits(graph: Graph) -> Graph:
    """Move each wait, with the views of its result, down to the first node that computes on that."""
    if not any(node.op == wait for node in graph.nodes):
        return graph
    nodes: list[Node] = []
    pending: list[list[Node]] = []
    for node in graph.nodes:
        read = [group for group in pending if any(not set(each.outputs).isdisjoint(node.inputs) for each in group)]
        if node.op == wait:
            pending.append([node])
        elif len(read) == 1 and node.aliases and not (node.writes or node.has_effect):
            read[0].append(node)
        else:
            due = pending if node.effect is Effect.SYNC else read  # a wait belongs to the stream that is current
            nodes += [*(each for group in due for each in group), node]
            pending = [group for group in pending if not any(group is other for other in due)]
    return evolve(graph, nodes=(*nodes, *(each for group in pending for each in group)))
