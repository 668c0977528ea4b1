"""Replacing symbols throughout a graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from attrs import evolve

from sferic.ir.facts import Condition, follows
from sferic.ir.graph import Graph, Node
from sferic.ir.regions import Region
from sferic.ir.sizes import Dim, Size, substitute
from sferic.ir.types import ScalarType, TensorType, Type
from sferic.ir.values import Argument, Value


def substitute_type(kind: Type, values: Mapping[str, Dim]) -> Type:
    if kind.symbols.isdisjoint(values):
        return kind
    if isinstance(kind, TensorType):
        shape, strides = (tuple(substitute(dim, values) for dim in dims) for dims in (kind.shape, kind.strides))
        return evolve(kind, shape=shape, strides=strides)
    assert isinstance(kind, ScalarType) and kind.size is not None
    return evolve(kind, size=substitute(kind.size, values))


def substitute_arguments(arguments: Iterable[Argument], values: Mapping[str, Dim]) -> tuple[Argument, ...]:
    def visit(argument: Argument) -> Argument:
        if type(argument) is Value:
            kind = substitute_type(argument.type, values)
            return argument if kind is argument.type else Value(argument.name, kind)
        if type(argument) is Size:
            return substitute(argument, values)
        return tuple(map(visit, argument)) if type(argument) is tuple else argument

    return tuple(map(visit, arguments))


def specialize(graph: Graph, values: Mapping[str, Dim]) -> Graph:
    """The graph with these symbols replaced, in nested graphs too."""

    def visit(node: Node) -> Node:
        op = node.op
        if isinstance(op, Region):
            op = op.map_graphs(lambda inner: specialize(inner, values), compiled_only=False)
        args, outputs = substitute_arguments(node.args, values), substitute_arguments(node.outputs, values)
        return evolve(node, op=op, args=args, outputs=outputs)

    if not values:
        return graph
    facts = dict.fromkeys(Condition(substitute(fact.size, values), fact.relation) for fact in graph.assumptions)
    inputs, outputs = substitute_arguments(graph.inputs, values), substitute_arguments(graph.outputs, values)
    return Graph(graph.name, inputs, tuple(map(visit, graph.nodes)), outputs, tuple(f for f in facts if not follows(f)))
