"""The passes, each a function from a graph to a graph. `order.py` lists them; `before` and `after` place your own."""

from collections.abc import Set
from typing import Protocol

from sferic.ir.definitions import Rule
from sferic.ir.graph import Graph, Node
from sferic.ir.rewriting import eliminate_dead_code
from sferic.ir.values import Value
from sferic.transforms.placement import after, before
from sferic.transforms.simplification import simplify

__all__ = ["after", "before", "eliminate_dead_code", "simplify"]


class Claims(Protocol):
    """What the passes ask of the executors in use. `registry.claiming.Claimer` implements and documents it."""

    def match_patterns(self, graph: Graph, with_gradient: bool = False) -> Graph: ...

    def arrange(self, graph: Graph) -> Graph: ...

    def training_form(self, node: Node) -> Rule | None: ...

    def gradient(self, node: Node) -> Rule | None: ...

    def decomposes(self, node: Node) -> bool: ...

    def claim(self, graph: Graph) -> Graph: ...

    def freeze(self, graph: Graph, constants: Set[Value]) -> Graph: ...

    def finish(self, graph: Graph) -> Graph: ...
