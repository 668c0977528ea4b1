"""One sweep that applies identities, merges common subexpressions and folds constants."""

from __future__ import annotations

from collections.abc import Hashable

from attrs import evolve

from sferic.ir.graph import Effect, Graph, Node
from sferic.ir.memory.lifetimes import Lifetimes, is_large
from sferic.ir.raising import may_raise
from sferic.ir.rewriting import eliminate_dead_code, replace_inputs
from sferic.ir.values import Value, argument_key
from sferic.transforms.simplification.algebra import simpler
from sferic.transforms.simplification.attention import ATTENTION, lighter_attention
from sferic.transforms.simplification.constants import Constants

# Ops whose results follow from their arguments alone. Nobody promises that of a custom op.
_TRANSPARENT = ("aten.", "prims.", "scalar.", "memory.update", "memory.graft")


def simplify(graph: Graph, keep_errors: bool = True) -> Graph:
    """Simplify a pure graph. With `keep_errors`, an unused op that may raise stays, as a check.

    A merged result lives until its last reader. If that takes much more memory, large ones are computed again instead.
    """
    result, has_merged_large = _sweep(graph, keep_errors, may_merge_large=True)
    if has_merged_large and Lifetimes(result).far_exceeds(Lifetimes(graph)):
        return _sweep(graph, keep_errors, may_merge_large=False)[0]
    return result


def _sweep(graph: Graph, keep_errors: bool, may_merge_large: bool) -> tuple[Graph, bool]:
    has_merged_large = False
    replaced: dict[Value, Value] = {}
    producers: dict[Value, Node] = {}
    seen: dict[Hashable, Node] = {}
    constants = Constants()
    nodes = []
    for node in graph.nodes:
        node = replace_inputs(node, replaced)
        name = node.op.name
        if node.effect is Effect.SYNC:  # memory that a copy was still filling may hold other numbers now
            seen.clear()
        if name == ATTENTION and node.executor is None:
            node = lighter_attention(node, producers, constants.known)
        elif name == "prims.check" and constants.known.get(node.args[0]) is True:
            continue
        if node.saves:  # eager can go backward through each such op by itself. Their forwards are merged later
            producers.update(dict.fromkeys(node.outputs, node))
        elif node.executor is None and not node.has_effect and name.startswith(_TRANSPARENT):
            result = simpler(node, producers)
            if isinstance(result, Value):
                replaced[node.output] = result
                continue
            node = result or node
            twin = seen.setdefault((node.op.name, argument_key(node.args)), node)
            if twin is not node and all(a.type == b.type for a, b in zip(twin.outputs, node.outputs, strict=True)):
                takes_memory = not node.aliases and any(map(is_large, node.outputs))
                if may_merge_large or not takes_memory:
                    has_merged_large |= takes_memory
                    replaced.update(zip(node.outputs, twin.outputs, strict=True))
                    continue
            producers.update(dict.fromkeys(node.outputs, node))
            constants.learn(node)
        nodes.append(node)
    graph = evolve(graph, nodes=tuple(nodes), outputs=tuple([replaced.get(value, value) for value in graph.outputs]))

    def raises(node: Node) -> bool:
        is_folded = node.outputs and node.outputs[0] in constants.known
        return not is_folded and may_raise(node, graph.assumptions)

    return constants.embed(eliminate_dead_code(graph, raises if keep_errors else None)), has_merged_large
