"""Writing a cache's new row from the kernel that computes it."""

from attrs import evolve

from sferic.executors.fusion.lowering import REARRANGEMENTS, written_values
from sferic.executors.fusion.primitives import name_of, numel_hint
from sferic.executors.fusion.scatters import Scatter, scatter_of, scattered_outputs
from sferic.executors.triton.neighbours import Neighbours
from sferic.executors.triton.products import lower_product, product_of
from sferic.ir.graph import Graph, GraphRole, Node, users
from sferic.ir.raising import misses
from sferic.ir.regions import FusionRegion, Overwrite
from sferic.ir.rewriting import wrap
from sferic.ir.values import Value

LEAST_SHARE = 4  # the target has so many times the source's elements


def wrap_cache_writes(graph: Graph, executor: str) -> Graph:
    """Give a region to each small write to an input, of a value that this executor computes."""
    found = {
        at: scatter for at, node in enumerate(graph.nodes) if node.executor == "torch" and (scatter := scatter_of(node))
    }
    if not found:
        return graph
    # A program can undo torch's own write if a later op raises, but would have to copy all the cache to undo ours.
    risky = [] if graph.role is GraphRole.CUDA_GRAPH else [at for at in misses(graph) if at not in found]
    around, nodes = Neighbours(graph, executor), list(graph.nodes)
    for at, scatter in found.items():
        if at > max(risky, default=-1) and _is_cache_write(scatter, nodes[at].output, at, around):
            members = {at: nodes[at]} | (
                around.tree(scatter.source, at, lambda node: name_of(node) in REARRANGEMENTS) or {}
            )
            members |= {} if scatter.index is None else around.cheap_tree(scatter.index, at)
            nodes[at] = _offering_overwrites(around.region(members, nodes[at].outputs))
    return evolve(graph, nodes=tuple(nodes))


def _is_cache_write(scatter: Scatter, result: Value, at: int, around: Neighbours) -> bool:
    target, source = scatter.target, scatter.source
    if target in around.defined_at or around.readers[target][0] != at or source not in around.defined_at:
        return False
    is_ours = (
        around.graph.nodes[around.defined_at[source]].executor == around.executor and source.device == target.device
    )
    is_small = source.tensor.numel != 0 and LEAST_SHARE * numel_hint(source) <= numel_hint(target)
    return is_ours and is_small and target.tensor.is_dense and target.tensor.has_strides(result.strides)


def merge_cache_writes(graph: Graph, executor: str) -> Graph:
    """Move each such write into the kernel that computes its source, if all else that it needs is there by then."""
    writes = [
        at for at, node in enumerate(graph.nodes) if _is_fusion(node, executor) and scattered_outputs(_inner(node))
    ]
    if not writes:
        return graph
    around, nodes, readers = Neighbours(graph, executor), dict(enumerate(graph.nodes)), users(graph)
    for at in writes:
        (source,) = written_values(_inner(nodes[at]))
        home = around.defined_at.get(source)
        if home is None or around.sections[home] != around.sections[at] or not _is_fusion(nodes[home], executor):
            continue
        if around.are_ready((value for value in nodes[at].inputs if value != source), home):
            others = [reader for reader in readers[source] if reader != at]
            outputs = [*(value for value in nodes[home].outputs if value != source or others), *nodes[at].outputs]
            members = list(dict.fromkeys((*_inner(nodes[home]).nodes, *_inner(nodes[at]).nodes)))
            merged = evolve(wrap(FusionRegion, members, outputs, graph.assumptions, executor), aliases=())
            if _can_lower(_inner(merged), source):
                readers[source], nodes[home] = others, _offering_overwrites(merged)
                del nodes[at]
    return evolve(graph, nodes=tuple(nodes.values()))


def _is_fusion(node: Node, executor: str) -> bool:
    return isinstance(node.op, FusionRegion) and node.executor == executor


def _inner(node: Node) -> Graph:
    assert isinstance(node.op, FusionRegion)
    return node.op.graph


def _can_lower(graph: Graph, source: Value) -> bool:
    if any(map(product_of, graph.nodes)):
        return lower_product(graph) is not None
    # A planned kernel visits the source's elements in one order only, and must still do so.
    is_in_loop_form = all(node.op.name.startswith("prims.") or scatter_of(node) for node in graph.nodes)
    return is_in_loop_form and written_values(graph)[-1] == source


def _offering_overwrites(node: Node) -> Node:
    """A scatter may be made in place, unless the kernel also reads its target."""
    graph = _inner(node)
    readers = users(graph)
    pairs = (Overwrite(k, at) for k, at in scattered_outputs(graph).items() if len(readers[graph.inputs[at]]) == 1)
    return evolve(node, op=FusionRegion(graph, tuple(pairs)))
