"""The reference meaning of a graph: each op in turn, through torch. Slow, and meant for tests, checks and folding."""

from collections.abc import Sequence
from typing import Any

from sferic.ir import sizes
from sferic.ir.definitions import implementation
from sferic.ir.errors import IRError
from sferic.ir.graph import Graph, Node, bindings
from sferic.ir.inference import call_overload, flatten_results
from sferic.ir.regions import Region
from sferic.ir.values import Argument, Value

__all__ = ["Environment", "evaluate", "run_node"]


class Environment:
    """The run-time values and symbols of one evaluation."""

    def __init__(self) -> None:
        self.values: dict[Value, Any] = {}
        self.symbols: dict[str, int] = {}

    def bind(self, values: Sequence[Value], results: Sequence[Any]) -> None:
        self.values.update(zip(values, results, strict=True))
        for name, value, part, axis in bindings(values, set(self.symbols)):
            result = self.values[value]
            self.symbols[name] = int(result) if part == "value" else getattr(result, part)(axis)

    def read(self, argument: Argument) -> Any:
        if isinstance(argument, Value):
            return self.values[argument]
        if isinstance(argument, sizes.Size):
            return sizes.evaluate(argument, self.symbols)
        return tuple(map(self.read, argument)) if isinstance(argument, tuple) else argument


def run_node(node: Node, args: Sequence[Any]) -> list[Any]:
    """The node's outputs for these run-time arguments."""
    if isinstance(node.op, Region):
        return list(evaluate(node.op.graph, *args))
    if node.op.is_own:
        function = implementation.find(node.op)
        if function is None:
            raise IRError(f"there is no op called {node.op}")
        result = function(*args)
    else:
        result = call_overload(node.op, args)
    return flatten_results(result) if node.outputs else []


def evaluate(graph: Graph, *inputs: Any) -> tuple[Any, ...]:
    environment = Environment()
    environment.bind(graph.inputs, inputs)
    for node in graph.nodes:
        environment.bind(node.outputs, run_node(node, environment.read(node.args)))
    return tuple(map(environment.read, graph.outputs))
