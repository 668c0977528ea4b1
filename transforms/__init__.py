"""The passes, each a function from a graph to a graph. `order.py` lists them; `before` and `after` place your own."""

from sferic.ir.rewriting import eliminate_dead_code
from sferic.transforms.placement import after, before
from sferic.transforms.simplification import simplify

__all__ = ["after", "before", "eliminate_dead_code", "simplify"]
