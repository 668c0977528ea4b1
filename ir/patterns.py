"""Finding patterns of ops. A pattern is a function that applies ops to its parameters, which match any argument."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from attrs import evolve, frozen

from sferic.ir import traits
from sferic.ir.builder import Builder, bind, normalize
from sferic.ir.errors import IRError
from sferic.ir.graph import Graph, Node, users
from sferic.ir.operators import Op, Packet
from sferic.ir.rewriting import rewrite
from sferic.ir.types import TensorType
from sferic.ir.values import Argument, Value

__all__ = ["Match", "Pattern", "replace_pattern"]

_PLACEHOLDER = TensorType.dense(torch.float32, ())


@frozen
class Match:
    """`args` are what the pattern's parameters stood for. The last position is the node that gives the result."""

    args: tuple[Argument, ...]
    positions: tuple[int, ...]


class _PatternBuilder(Builder):
    """Notes the calls that a pattern makes, without types."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[Value, tuple[Op | Packet, tuple[Argument, ...], dict[str, Argument]]] = {}

    def emit(self, op: Op | Packet, /, *args: Any, **kwargs: Any) -> Value:
        result = self.value(_PLACEHOLDER, "step")
        self.calls[result] = op, normalize(args), dict(zip(kwargs, normalize(kwargs.values()), strict=True))
        return result


class Pattern:
    """`Pattern(lambda x, y: aten.silu(x) * y)`. Arguments that it leaves out must be at their defaults."""

    def __init__(self, function: Callable[..., Value]) -> None:
        with _PatternBuilder() as builder:
            self._parameters = [builder.input(_PLACEHOLDER, name) for name in inspect.signature(function).parameters]
            self._result = function(*self._parameters)
        self._calls = builder.calls
        if not isinstance(self._result, Value) or self._result not in self._calls:
            raise IRError("a pattern must return the result of an op")

    def find(self, graph: Graph) -> Iterator[Match]:
        """Matches that don't overlap, and whose inner results nothing else reads."""
        defined_at = {node.output: at for at, node in enumerate(graph.nodes) if len(node.outputs) == 1}
        read_at = users(graph)
        taken: set[int] = set()
        for value, last in defined_at.items():
            for found in self._unify([(self._result, value)], {}, graph, defined_at):
                positions = {defined_at[found[step]] for step in self._calls if step in found}
                inner = [graph.nodes[at].output for at in positions - {last}]
                args = tuple(found.get(parameter) for parameter in self._parameters)
                private = all(positions.issuperset(read_at[step]) and step not in args for step in inner)
                if private and taken.isdisjoint(positions):
                    taken |= positions
                    yield Match(args, tuple(sorted(positions)))
                    break

    def _unify(
        self, pairs: list[tuple[Argument, Argument]], found: dict[Value, Argument], graph: Graph, at: dict[Value, int]
    ) -> Iterator[dict[Value, Argument]]:
        """Every way to make each (wanted, actual) pair agree. The depth is the pattern's, not the graph's."""
        if not pairs:
            yield found
            return
        (wanted, actual), rest = pairs[0], pairs[1:]
        if isinstance(wanted, tuple):
            if isinstance(actual, tuple) and len(actual) == len(wanted):
                yield from self._unify([*zip(wanted, actual, strict=True), *rest], found, graph, at)
        elif not isinstance(wanted, Value) or wanted in found:
            if _agree(found[wanted] if isinstance(wanted, Value) else wanted, actual):
                yield from self._unify(rest, found, graph, at)
        elif wanted not in self._calls:
            yield from self._unify(rest, found | {wanted: actual}, graph, at)
        elif isinstance(actual, Value) and actual in at:
            node = graph.nodes[at[actual]]
            for args in self._argument_orders(wanted, node):
                yield from self._unify([(args, node.args), *rest], found | {wanted: actual}, graph, at)

    def _argument_orders(self, step: Value, node: Node) -> Iterator[tuple[Argument, ...]]:
        op, args, kwargs = self._calls[step]
        if op.name not in (node.op.name, node.op.packet) or node.has_effect or node.executor:
            return
        assert isinstance(node.op, Op)
        try:
            args = args if node.op.is_own else bind(node.op, args, kwargs)
        except IRError:
            return  # another overload than the pattern means
        yield args
        if node.op in traits.commutes and node.args[2:] in ((), (1,)):
            yield (args[1], args[0], *args[2:])


def _agree(wanted: Argument, actual: Argument) -> bool:
    """A pattern's 1 stands for 1.0 too, but its 0.0 not for -0.0."""
    if type(wanted) in (int, float) and type(actual) in (int, float):
        return wanted == actual and math.copysign(1, wanted) == math.copysign(1, actual)
    return bool(wanted == actual)


def replace_pattern(
    graph: Graph, pattern: Pattern | Callable[..., Value], replacement: Callable[..., Value | None]
) -> Graph:
    """Replace each match by what `replacement` emits from the same arguments. It gives None to leave a match alone."""
    matches = (pattern if isinstance(pattern, Pattern) else Pattern(pattern)).find(graph)
    by_result = {graph.nodes[match.positions[-1]].output: match for match in matches}
    replaced: dict[Value, Value] = {}
    dead: set[Value] = set()

    def current(argument: Argument) -> Argument:
        if isinstance(argument, tuple):
            return tuple(map(current, argument))
        return replaced.get(argument, argument) if isinstance(argument, Value) else argument

    def rule(node: Node) -> Sequence[Value] | None:
        match = by_result.get(node.outputs[0]) if node.outputs else None
        result = replacement(*current(match.args)) if match else None
        if match is None or result is None:
            return None
        replaced[node.output] = result
        dead.update(graph.nodes[position].output for position in match.positions)
        return [result]

    result = rewrite(graph, rule)
    return evolve(result, nodes=tuple(node for node in result.nodes if dead.isdisjoint(node.outputs)))
