"""Slice pushdown: computing only the rows of a matrix product that the program goes on to read.

A classifier reads one token of its last layer, and a sampler one row of the logits. A sweep from the outputs finds
the values of which every reader needs the same part, and those are then computed for that part alone.
"""

from typing import NamedTuple, TypeAlias

from sferic.ir import traits
from sferic.ir.definitions import axis_rule
from sferic.ir.facts import assuming
from sferic.ir.graph import Graph, Node, binders, users
from sferic.ir.inference import is_untyped
from sferic.ir.operators import Op, aten, prims
from sferic.ir.ops.layouts import product, replaced
from sferic.ir.ops.memory import depends_on_layout, follow, paths_of
from sferic.ir.ops.terms import reshape
from sferic.ir.raising import may_raise
from sferic.ir.rewriting import eliminate_dead_code, expand, rewrite
from sferic.ir.sizes import Dim, Size, symbols_of
from sferic.ir.types import size_hint
from sferic.ir.values import Value, values_in
from sferic.transforms import Claims


class Span(NamedTuple):
    """A part of a tensor along one axis."""

    axis: int
    start: Dim
    length: int


Needs: TypeAlias = dict[int, Span]  # by an argument's position. The node needs any other argument whole


def push_slices(graph: Graph, claims: Claims) -> Graph:
    """Move slices ahead of the ops that feed them, if that shrinks a product. A fused kernel gains nothing from it."""
    if not any(map(_is_slice, graph.nodes)):
        return graph
    with assuming(graph.assumptions):
        needs, wanted = _sweep(graph)
        compound = {node.outputs for node in graph.nodes if _hides_products(node, wanted) and claims.decomposes(node)}
        if compound:
            graph = rewrite(graph, lambda node: expand(node) if node.outputs in compound else None)
            needs, wanted = _sweep(graph)
    if not any(node.op in traits.multiplies_matrices and node.output in needs for node in graph.nodes):
        return graph
    return _narrowed(graph, needs, wanted)


def _sweep(graph: Graph) -> tuple[dict[Value, Needs], dict[Value, Span | None]]:
    """The needs of each node that reads only parts, by its output, and the part that is wanted of each value.

    None stands for a whole value.
    """
    needs: dict[Value, Needs] = {}
    wanted: dict[Value, Span | None] = dict.fromkeys(graph.outputs)
    readers, late_symbols = users(graph), binders(graph).keys()

    def takes_any_layout(position: int) -> bool:
        reader = graph.nodes[position] if position < len(graph.nodes) else None
        return reader is not None and isinstance(reader.op, Op) and not depends_on_layout(reader)

    def needs_of(node: Node) -> Needs:
        if _is_slice(node):
            span = _span_of(node)
            if span is None or not symbols_of(span.start).isdisjoint(late_symbols):
                return {}
            return {0: span} if all(map(takes_any_layout, readers[node.output])) else {}
        span = wanted.get(node.output)
        if span is None or may_raise(node, graph.assumptions):
            return {}
        return {at: span._replace(axis=axis) for at, axis in _axes_of(node, span.axis).items()}

    for node in reversed(graph.nodes):
        found = needs_of(node) if _is_movable(node) else {}
        if found:
            needs[node.output] = found
        for at, argument in enumerate(node.args):
            for value in values_in([argument]):
                wanted[value] = found.get(at) if wanted.get(value, found.get(at)) == found.get(at) else None
    return needs, wanted


def _narrowed(graph: Graph, needs: dict[Value, Needs], wanted: dict[Value, Span | None]) -> Graph:
    parts: dict[tuple[Value, Span], Value] = {}

    def part_of(value: Value, span: Span) -> Value:
        if (value, span) not in parts:
            parts[value, span] = prims.slice(value, *span, 1)
        return parts[value, span]

    def narrow(node: Node) -> Value | None:
        found = needs.get(node.outputs[0]) if node.outputs else None
        if found is None:
            return None
        if _is_slice(node):
            part = parts.get((node.args[0], found[0]))
            return None if part is None else follow(part, paths_of(node)[0][1:])
        span = wanted[node.output]
        assert isinstance(node.op, Op) and span is not None
        args = [part_of(arg, found[at]) if at in found else arg for at, arg in enumerate(node.args)]
        shape = replaced(node.output.shape, span.axis, span.length)
        parts[node.output, span] = reshape(args[0], shape) if node.op in traits.reshapes else node.op(*args)
        return None

    return eliminate_dead_code(rewrite(graph, narrow), only=lambda node: not needs.keys().isdisjoint(node.outputs))


def _is_slice(node: Node) -> bool:
    return node.op in traits.slices or node.op == aten.select.int


def _is_movable(node: Node) -> bool:
    if node.executor or node.has_effect or len(node.outputs) != 1 or not isinstance(node.op, Op):
        return False
    return node.output.is_tensor and not (node.output.requires_grad or is_untyped(node))


def _hides_products(node: Node, wanted: dict[Value, Span | None]) -> bool:
    """Whether a part is wanted of a whole attention layer."""
    return node.op in traits.attends and axis_rule.find(node.op) is None and any(map(wanted.get, node.outputs))


def _span_of(node: Node) -> Span | None:
    """What a slice takes, if that is a fixed number of neighbours, and at most half of the axis."""
    (path,) = paths_of(node)
    if not path or path[0][0] != prims.slice:
        return None
    axis, start, length, step = path[0][1]
    if step != 1 or not isinstance(start, int | Size) or not isinstance(length, int):
        return None
    return Span(axis, start, length) if 0 < 2 * length <= size_hint(node.args[0].shape[axis]) else None


def _axes_of(node: Node, axis: int) -> dict[int, int]:
    """What an axis rule gives. Reshapes and permutations need none of their own."""
    x, out = node.args[0], node.output
    if node.op in traits.reshapes and x.dtype == out.dtype:
        place = product(out.shape[:axis]), out.shape[axis]
        kept = [own for own, size in enumerate(x.shape) if (product(x.shape[:own]), size) == place]
        return {0: kept[0]} if kept else {}
    if node.op in traits.permutes:
        (path,) = paths_of(node)
        return {0: path[0][1][0][axis]} if path and path[0][0] == prims.permute else {}
    rule = axis_rule.find(node.op)
    return dict(rule(axis, out, *node.args)) if rule else {}
