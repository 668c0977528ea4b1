"""What we know about each op. Its type rule, decomposition and gradient stand together, in a file for its family."""

from sferic.ir.ops import primitives, scalars

__all__ = ["primitives", "scalars"]
