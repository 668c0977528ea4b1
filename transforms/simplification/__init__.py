"""Making a pure graph smaller without changing a bit of what it computes."""

from sferic.ir.rewriting import eliminate_dead_code
from sferic.transforms.simplification.inference import without_gradients
from sferic.transforms.simplification.sweep import simplify

__all__ = ["eliminate_dead_code", "simplify", "without_gradients"]
