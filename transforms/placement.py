"""Users' own passes: where each runs among the built-in ones, and the checks on what it returns."""

from typing import Literal

from attrs import frozen

from sferic.ir.errors import IRError, SfericError, reraise_interruption
from sferic.ir.graph import Graph
from sferic.ir.rewriting import Pass
from sferic.ir.values import Value
from sferic.ir.verifier import require_types, verify


class TransformError(SfericError):
    """A user's pass raised, or gave a graph that can't take the place of the one it was given."""


@frozen
class Placed:
    """A user's pass and its place. Pickled modules name this class and its fields."""

    side: Literal["before", "after"]
    anchor: str  # the name of a built-in pass
    transform: Pass

    @property
    def name(self) -> str:
        function = getattr(self.transform, "func", self.transform)  # functools.partial has no name of its own
        return str(getattr(function, "__name__", type(function).__name__))

    def __call__(self, graph: Graph) -> Graph:
        try:
            result = self.transform(graph)
        except Exception as error:
            reraise_interruption(error)
            raise TransformError(f"the pass {self.name!r} raised {type(error).__name__}: {error}") from error
        if not isinstance(result, Graph):
            raise TransformError(f"the pass {self.name!r} returned a {type(result).__name__}, not a Graph")
        try:
            require_types(verify(result), skipped=set(graph.nodes))
        except IRError as error:
            raise TransformError(f"after the pass {self.name!r}, {error}") from None
        if [value.type for value in result.inputs] != [value.type for value in graph.inputs]:
            raise TransformError(f"the pass {self.name!r} changed the graph's inputs")
        if list(map(_signature, result.outputs)) != list(map(_signature, graph.outputs)):
            raise TransformError(f"the pass {self.name!r} changed the number, dtype or shape of the graph's outputs")
        if self.sees_pure_graphs and _count_writes(result) > _count_writes(graph):
            raise TransformError(
                f"the pass {self.name!r} added an in-place op to a pure graph. Use the op's out-of-place form,"
                f" or place the pass with before('functionalize', {self.name})"
            )
        return result

    @property
    def sees_pure_graphs(self) -> bool:
        place = self.side, self.anchor
        return place not in {("before", "functionalize"), ("after", "reinplace"), ("before", "finish")}


def before(name: str, transform: Pass) -> Placed:
    """For `transforms=[...]`: run `transform` just before the built-in pass called `name`."""
    return Placed("before", name, transform)


def after(name: str, transform: Pass) -> Placed:
    """For `transforms=[...]`: run `transform` just after the built-in pass called `name`."""
    return Placed("after", name, transform)


def _signature(value: Value) -> object:
    return (value.dtype, value.shape, value.device) if value.is_tensor else type(value.type)


def _count_writes(graph: Graph) -> int:
    return sum(bool(node.writes) for node in graph.nodes)
