"""One sweep that applies identities, merges common subexpressions and folds constants."""

from __future__ import annotations

from collections.abc import Hashable

from attrs import evolve

from sferic.ir.graph import Effect, Graph, Node
from sferic.ir.rewriting import replace_inputs
from sferic.ir.values import Value, argument_key
from sferic.transforms.simplification.algebra import simpler
from sferic.transforms.simplification.attention import ATTENTION, lighter_attention
from sferic.transforms.simplification.constants import Constants
from sferic.transforms.simplification.dead_code import eliminate_dead_code

# Ops whose results follow from their arguments alone. Nobody promises that of a custom op.
_TRANSPARENT = ("aten.", "prims.", "scalar.", "memory.update", "memory.graft")
# Ops that raise on some data, so that a program may call them just to find out.
_VALIDATING = (
    *("aten.linalg_", "aten.cholesky", "aten.inverse", "aten.index.", "aten.index_select.", "aten.gather."),
    *("aten.take", "aten.embedding.", "aten.one_hot."),
)


def simplify(graph: Graph, keep_errors: bool = False) -> Graph:
    """Simplify a pure graph. With `keep_errors`, an unused op that checks its data stays, to raise as in eager."""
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
        if node.executor is None and not node.has_effect and name.startswith(_TRANSPARENT):
            result = simpler(node, producers)
            if isinstance(result, Value):
                replaced[node.output] = result
                continue
            node = result or node
            twin = seen.setdefault((node.op.name, argument_key(node.args)), node)
            if twin is not node and all(a.type == b.type for a, b in zip(twin.outputs, node.outputs, strict=True)):
                replaced.update(zip(node.outputs, twin.outputs, strict=True))
                continue
            producers.update(dict.fromkeys(node.outputs, node))
            constants.learn(node)
        nodes.append(node)
    graph = evolve(graph, nodes=tuple(nodes), outputs=tuple([replaced.get(value, value) for value in graph.outputs]))

    def may_raise(node: Node) -> bool:
        return node.op.name.startswith(_VALIDATING) and not constants.known.keys() >= set(node.outputs)

    return constants.embed(eliminate_dead_code(graph, may_raise if keep_errors else None))
