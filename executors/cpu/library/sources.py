"""The library's C files, as translation units and calls of them."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch
from attrs import evolve, frozen

from sferic.executors.cpu.native import CCall, TranslationUnit, constant
from sferic.executors.cpu.native.compiler import cpu_description
from sferic.ir.sizes import Dim
from sferic.ir.values import Value

FLOATS = (torch.float32, torch.bfloat16, torch.float16)  # the dtypes whose sums are float32

# Scratch memory is sized for the widest processor.
LANES = constant("abi.h", "MOST_LANES")
PANEL = constant("panels.h", "MOST_TILE_VECTORS") * LANES

# The loops are already unrolled and vectorised, so -O1 runs as fast as -O2 and builds in half the time. With gcc, fused
# multiply-adds need the second flag.
_FLAGS = ("-O1", "-fexpensive-optimizations", "-falign-loops=32", "-ffp-contract=fast")
_INSTRUCTIONS = {torch.bfloat16: {"avx512_bf16", "amx_bf16"}, torch.float16: {"amx_fp16"}, torch.int8: {"avx512_vnni"}}
_STREAMED = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16", torch.int8: "i8", torch.uint8: "u8"}


@functools.cache
def unit(name: str) -> TranslationUnit:
    return TranslationUnit((Path(__file__).parent / f"{name}.c").read_text(), _FLAGS)


@frozen
class BlockFunction:
    """Generated code that a kernel calls on blocks, with its own arguments. See blocks.h."""

    unit: TranslationUnit
    arguments: tuple[object, ...]


class Packing(NamedTuple):
    """How a kernel would keep a frozen weight. Equal weights with one `layout` share that memory, whoever asks."""

    weight: Value
    layout: str
    floats: int


def c_call(name: str, *arguments: object) -> CCall:
    """A call of the kernel in `name`.c. An absent tensor or block function is passed as 0."""
    words = [0 if argument is None else argument for argument in arguments]
    for at, argument in enumerate(arguments):
        if isinstance(argument, BlockFunction):
            words[at] = len(words) - at
            words += [argument.unit, *argument.arguments]
    return CCall(name, unit(name).source, tuple(words), unit(name).flags)  # type: ignore[arg-type]


def streaming(call: CCall, dtype: torch.dtype, work: Dim, *defines: str) -> CCall:
    """The call of a kernel that includes streams.h, built for elements of `dtype`. A team can share its `work`."""
    optimised = ("-O2", "-fno-tree-vectorize")  # below that, gcc keeps the sums of such loops in memory
    macros = (f"-D{define}" for define in (f"STREAMED={_STREAMED[dtype]}", *defines))
    return evolve(call, flags=(*call.flags, *optimised, *macros), shared_work=work, excess=0)


def nested(call: CCall) -> BlockFunction:
    """A whole call, as an argument of the kernel that may make it. That one fills in the threads."""
    return BlockFunction(call.unit, (0, *call.arguments))


@functools.cache
def has_wide_vectors() -> bool:
    """Whether the tiled kernels are known to keep up with torch's libraries. Elsewhere those may use matrix units."""
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def has_matrix_instructions(dtype: torch.dtype) -> bool:
    """Whether the processor multiplies this dtype as it is, so that oneDNN beats any kernel that widens it."""
    return bool(_INSTRUCTIONS.get(dtype, set()) & _processor_flags()) and torch.backends.mkldnn.is_available()


def has_matrix_unit(dtype: torch.dtype) -> bool:
    """Whether it does so in a way that the tile can't, so that oneDNN beats it however the operands lie."""
    return has_matrix_instructions(dtype) and not has_dot_products(dtype)


def has_dot_products(dtype: torch.dtype) -> bool:
    """Whether the processor's fastest way to multiply this dtype is in pairs, in vectors, as the tile can."""
    return dtype == torch.bfloat16 and _INSTRUCTIONS[dtype] & _processor_flags() == {"avx512_bf16"}


@functools.cache
def _processor_flags() -> frozenset[str]:
    return frozenset(cpu_description().split() if torch.backends.cpu.get_cpu_capability() == "AVX512" else ())
