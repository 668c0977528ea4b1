"""The memory passes without a frontend or an executor, for tests that look at what they make."""

import attrs

from sferic.ir import verify
from sferic.transforms.functionalization import functionalize
from sferic.transforms.pin import pin
from sferic.transforms.reinplace import reinplace
from sferic.transforms.simplification import simplify, without_gradients
from sferic.transforms.write_back import inline_write_back


def claim_for_torch(graph):
    nodes = [attrs.evolve(node, executor=node.executor or "torch") for node in graph.nodes]
    return attrs.evolve(graph, nodes=tuple(nodes))


def simplified(captured, overlaps=()):
    return verify(simplify(without_gradients(verify(functionalize(captured, overlaps)))))


def lowered(captured, overlaps=()):
    return verify(reinplace(claim_for_torch(verify(pin(inline_write_back(simplified(captured, overlaps)))))))


def op_names(graph):
    return [str(node.op) for node in graph.walk()]
