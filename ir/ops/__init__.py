"""What we know about each op. Its type rule, decomposition and gradient stand together, in a file for its family."""

import importlib

from sferic.ir.definitions import defining_built_ins

_FAMILIES = (
    "primitives", "scalars", "elementwise", "activations", "views", "factories", "copies", "reductions",
    "normalization", "indexing", "losses", "matmul", "windows", "randomness", "attention",
    "streams", "collectives", "memory", "autograd",
)  # fmt: skip

with defining_built_ins():
    for _family in _FAMILIES:
        importlib.import_module(f"{__name__}.{_family}")
