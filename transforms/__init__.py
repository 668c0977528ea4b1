"""The passes, each a function from a graph to a graph. `order.py` lists them; `before` and `after` place your own.

Each pass in that list has a main file, and may have steps that stand in others:

    functionalize   functionalization.py, with aliases.py, write_back.py and fused_optimizers.py
    simplify        simplification.py, with constant_folding.py
    autograd        autograd/, then logits/, slice_pushdown.py and collectives.py
    cuda_graphs     cuda_graphs.py
    pin             pin.py
    freeze          freezing.py
    reinplace       reinplace.py and streams.py

`claim` and `finish` are the executors' work, which `registry/claiming.py` hands out.
"""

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
