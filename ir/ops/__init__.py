"""What Sferic knows about each op. Its rules (`ir/definitions.py`) and traits (`ir/traits.py`) stand in one place.

Each family of ops has a file, listed below. Four more files hold what the families are written with:

- `defining`: decorators that give an op several rules at once, such as `pointwise` and `composite`.
- `terms`: `Term`, whose Python operators emit primitives, so that a decomposition reads as a formula.
- `layouts` and `promotion`: the shapes, strides and dtypes that eager gives to results.
"""

import importlib

from sferic.ir.definitions import defining_built_ins

_FAMILIES = (
    # Sferic's own ops.
    "primitives", "scalars", "memory", "autograd", "tapes", "backward", "streams", "collectives", "triton_kernels",
    # ATen's.
    "elementwise", "activations", "views", "factories", "copies", "reductions", "normalization", "indexing", "losses",
    "matmul", "quantized", "windows", "recurrent", "randomness", "attention", "derivatives",
)  # fmt: skip

with defining_built_ins():
    for _family in _FAMILIES:
        importlib.import_module(f"{__name__}.{_family}")
