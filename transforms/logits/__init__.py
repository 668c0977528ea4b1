"""Computing a linear layer and the cross-entropy behind it a block of rows at a time, never with all the logits.

It works on a graph that is already differentiated, where forward and backward are plain ops on the logits' rows.

    heads.py    finds a large product, and follows its result up to the *exits*: the ops that give something small
    loops.py    replaces the exits by a `BlocksRegion`, which `runtime/blocks.py` runs

`transforms/autograd/large_losses.py` does the same for a backward that comes after the call.
"""

from sferic.ir.graph import Graph
from sferic.transforms import Claims
from sferic.transforms.logits.heads import candidates, follow_head
from sferic.transforms.logits.loops import in_loops
from sferic.transforms.simplification import simplify


def block_logits(graph: Graph, claims: Claims) -> Graph:
    """The graph with a loop over blocks of rows for each large product that only a loss and its gradient read."""
    for logits in candidates(graph):
        head = follow_head(graph, logits, graph.outputs, claims)
        if head and (looped := in_loops(head, most_loops=2)):
            graph = simplify(looped, keep_errors=False)
    return graph
