"""Torch's ops for integer weights: the packed ones, and int8 by int8 in integers."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from sferic.executors.cpu.library import matmul, pairs
from sferic.executors.cpu.library.fused import Fused
from sferic.executors.cpu.library.products import product_of
from sferic.executors.cpu.library.sources import (
    FLOATS,
    LANES,
    c_call,
    has_matrix_instructions,
    has_wide_vectors,
    streaming,
)
from sferic.executors.cpu.native import CCall, Scratch, constant
from sferic.ir.facts import known_at_least
from sferic.ir.graph import Node
from sferic.ir.operators import aten, prims
from sferic.ir.ops.terms import Term, cast, narrow, reshape, term, where
from sferic.ir.sizes import minimum
from sferic.ir.values import Value

INTEGER_PRODUCT = "aten._int_mm.default"
INT4_PRODUCT = "aten._weight_int4pack_mm_for_cpu.default"
_MANY_INT4_ROWS = 40
_INT4_BAND = constant("int4.c", "BAND")


def _by_int8(x: Value, weight: Value, scales: Value) -> Any:
    sums = aten.linear(cast(x, torch.float32), cast(weight, torch.float32))
    return (Term(sums) * term(scales)).into(x.dtype)


def _by_int4(x: Value, weight: Value, group: int, scales_and_zeros: Value) -> Any:
    """The columns lie in blocks. In each, the bytes of one row hold a first half in their low bits, and a second above.

    That leaves a reader short runs, which pay only over many rows. int4.c takes the calls that may have fewer.
    """
    half, (columns, depth) = _half_block(), (weight.shape[0], x.shape[1])
    if half is None or weight.type.symbols or columns % (2 * half) or not weight.tensor.is_contiguous:
        return None
    if not known_at_least(x.shape[0], _MANY_INT4_ROWS) or scales_and_zeros.shape != (depth // group, columns, 2):
        return None
    blocks, groups = columns // (2 * half), depth // group
    packed = Term(prims.permute(reshape(weight, (blocks, groups, group, 1, half)), (1, 2, 0, 3, 4)), torch.int32)
    is_high = Term(reshape(prims.iota(2, torch.int32, x.device), (2, 1))) > 0
    mask, shift = where(is_high, packed.constant(0xF0), 0x0F), where(is_high, term(x).constant(1 / 16), 1.0)
    planes = prims.copy(cast(scales_and_zeros, torch.float32), (columns, 1, groups * columns))
    scale, zero = (Term(reshape(narrow(planes, 2, at, 1), (groups, 1, blocks, 2, half))) for at in (0, 1))
    wide = ((packed & mask).to(torch.float32) * shift - 8.0) * scale + zero
    matrix = prims.copy(reshape(wide.value, (depth, columns)), (columns, 1))
    return cast(aten.mm(cast(x, torch.float32), matrix), x.dtype)


@functools.cache
def _half_block() -> int | None:
    """Torch packs for the processor's vectors, so it is asked: where does the column in the first high bits lie?"""
    columns = torch.arange(128, dtype=torch.int32, device="cpu")[:, None].expand(128, 2)
    for half in (16, 32):
        marked = (columns // half % 2 * 15).contiguous()
        if torch.ops.aten._convert_weight_to_int4pack_for_cpu(marked, 1).eq(0xF0).all():
            return half
    return None


FORMS: dict[str, Callable[..., Any]] = {"aten._weight_int8pack_mm.default": _by_int8, INT4_PRODUCT: _by_int4}


def as_plain_product(node: Node) -> Any:
    """Emits one of FORMS as a product whose weight a reader can widen. Gives None if the op should stay whole."""
    return FORMS[node.op.name](*node.args) if has_wide_vectors() else None


def lower_int4_product(node: Node, fused: Fused) -> CCall | str:
    """A product with torch's packed int4 weights, as int4.c takes it."""
    x, weight, group, scales_and_zeros = node.args
    (rows, depth), columns = x.shape, weight.shape[0]
    if not has_wide_vectors() or (half := _half_block()) is None:
        return "torch packs the weights in a layout for this processor"
    if weight.type.symbols or type(group) is not int or group % LANES or depth % group or columns % (2 * half):
        return "the weight's sizes vary, or are not whole blocks"
    if scales_and_zeros.shape != (depth // group, columns, 2) or not x.dtype == scales_and_zeros.dtype in FLOATS:
        return "the scales don't fit the weight"
    if x.strides[1] != 1 or not all(each.tensor.is_contiguous for each in (weight, scales_and_zeros, node.output)):
        return "an operand is not contiguous"
    words = rows, columns, depth, group, half, x, x.strides[0], weight, scales_and_zeros, node.output
    scratch = Scratch(4 * minimum(rows, _INT4_BAND) * depth, per_thread=True)
    return streaming(c_call("int4", *words, scratch), x.dtype, columns * depth)


def lower_integer_product(node: Node, fused: Fused) -> CCall | str:
    """The tile of matmul.c, built for pairs of int16. It sums in int32, so the result is exact."""
    if not has_wide_vectors() or has_matrix_instructions(torch.int8):
        return "torch's library is tuned for this processor"
    product = product_of(node)
    if isinstance(product, str):
        return product
    if not pairs.has_even_depth(product) or any(x.dtype != torch.int8 for x in node.args):
        return "the sum may have an odd length, or an operand is unsigned"
    return matmul.tiled(pairs.of_int8(product), fused, None, fused.epilogue() if fused.has_tail else None)
