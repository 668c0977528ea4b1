"""The library's C files, as translation units and calls of them."""

import functools
from pathlib import Path

import torch

from sferic.executors.cpu.native import CCall, TranslationUnit, constant

# Scratch memory is sized for the widest processor.
LANES = constant("abi.h", "MOST_LANES")
PANEL = constant("panels.h", "MOST_TILE_VECTORS") * LANES

# The loops are already unrolled and vectorised, so -O1 runs as fast as -O2 and builds in half the time. With gcc, fused
# multiply-adds need the second flag.
_FLAGS = ("-O1", "-fexpensive-optimizations", "-falign-loops=32", "-ffp-contract=fast")


@functools.cache
def unit(name: str) -> TranslationUnit:
    return TranslationUnit((Path(__file__).parent / f"{name}.c").read_text(), _FLAGS)


def c_call(name: str, *arguments: object) -> CCall:
    """A call of the kernel in `name`.c. An absent tensor is passed as a null pointer."""
    words = tuple(0 if argument is None else argument for argument in arguments)
    return CCall(name, unit(name).source, words, unit(name).flags)  # type: ignore[arg-type]


@functools.cache
def has_wide_vectors() -> bool:
    """Whether the tiled kernels are known to keep up with torch's libraries. Elsewhere those may use matrix units."""
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
