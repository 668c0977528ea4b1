"""Turning a draft's nodes into a graph, with the symbols that remain and the user's names."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from sferic.ir.builder import Builder
from sferic.ir.graph import Graph, Node
from sferic.ir.recording.symbols import Symbols
from sferic.ir.sizes import Size
from sferic.ir.values import Argument, Value


def settle(graph: Graph, symbols: Symbols, names: Mapping[str, str]) -> Graph:
    """Rebuild a graph whose values may have been typed before a symbol was removed. They are told apart by name."""
    builder = Builder(graph.name)
    settled: dict[str, Value] = {}

    def define(values: Iterable[Value]) -> tuple[Value, ...]:
        for value in values:
            settled[value.name] = builder.value(symbols.current_type(value.type), names.get(value.name, value.name))
        return tuple([settled[value.name] for value in values])

    def read(argument: Argument) -> Argument:
        kind = type(argument)
        if kind is Value:
            return settled[argument.name]
        if kind is tuple:
            return tuple(map(read, argument))
        return symbols.current(argument) if kind is Size else argument

    inputs = define(graph.inputs)
    for node in graph.nodes:
        args = read(node.args)
        effects = node.effect, node.writes, node.aliases
        builder.append(Node(node.op, args, define(node.outputs), node.source, *effects, saves=node.saves))
    return Graph(builder.name, inputs, tuple(builder.nodes), read(graph.outputs), symbols.facts)
