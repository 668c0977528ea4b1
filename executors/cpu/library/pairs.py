"""Products whose tile multiplies pairs of neighbouring terms, as a processor's dot products do.

An element of a panel is then two bfloat16, or two int8 that are widened to int16. So the sum is half as long.
"""

from typing import Literal

from attrs import evolve

from sferic.executors.cpu.library.fused import Fused
from sferic.executors.cpu.library.products import Product, TileInputs
from sferic.executors.cpu.library.sources import BlockFunction, unit
from sferic.executors.cpu.native import TranslationUnit
from sferic.executors.fusion.indices import exact_quotient
from sferic.ir.sizes import Dim

Operand = Literal["a", "b"]


def has_even_depth(product: Product) -> bool:
    return exact_quotient(product.depth.size, 2) is not None


def suit(product: Product) -> bool:
    """Whether there are whole pairs, and each operand can be read a vector at a time."""
    is_readable = (lie_together(product, "a") or product.rows.a == 1) and (
        lie_together(product, "b") or product.columns.b == 1
    )
    return is_readable and has_even_depth(product)


def lie_together(product: Product, operand: Operand) -> bool:
    """Whether the operand's memory can be counted in pairs."""
    *across, along = (getattr(axis, operand) for axis in product.axes)
    return along == 1 and all(exact_quotient(stride, 2) is not None for stride in across)


def halved(product: Product) -> Product:
    """The product of pairs. An operand's strides count pairs if they lie together, and else single numbers."""
    axes = list(product.axes)
    for operand in ("a", "b"):
        *across, along = (getattr(axis, operand) for axis in axes)
        is_together = lie_together(product, operand)
        strides = [*map(_half, across), 1] if is_together else [*across, 2 * along]
        axes = [axis._replace(**{operand: stride}) for axis, stride in zip(axes, strides, strict=True)]
    outer, inner, rows, columns, depth = axes
    depth = depth._replace(size=_half(depth.size))
    return evolve(product, outer=outer, inner=inner, rows=rows, columns=columns, depth=depth)


def of_bfloat16(product: Product, fused: Fused) -> TileInputs:
    """Pairs that lie together in memory need no reader."""

    def reader(operand: Operand) -> BlockFunction | None:
        x, spacing = getattr(product, operand), _spacing(product, operand)
        if fused.stored(x) == x:
            return None if lie_together(product, operand) else BlockFunction(unit("bfloat16_pairs"), (*spacing, x))
        wide = fused.reader(x)
        assert wide is not None, "float32 memory can't hold a bfloat16 operand exactly"
        return BlockFunction(unit("bfloat16_pairs"), (*spacing, 0, wide.unit, *wide.arguments))

    a, b = fused.stored(product.a), fused.stored(product.b)
    b_bytes = 2 * b.dtype.itemsize if b else 0
    return TileInputs(halved(product), panels("BFLOAT16_PAIRS"), (a, b), (reader("a"), reader("b")), b_bytes)


def of_int8(product: Product) -> TileInputs:
    read_a = BlockFunction(unit("int8_pairs"), (product.a, *_spacing(product, "a")))
    read_b = BlockFunction(unit("int8_pairs"), (product.b, *_spacing(product, "b")))
    return TileInputs(halved(product), panels("INT8_PAIRS"), (None, product.b), (read_a, read_b), 2)


def _half(even: Dim) -> Dim:
    half = exact_quotient(even, 2)
    assert half is not None
    return half


def _spacing(product: Product, operand: Operand) -> tuple[Dim, Dim]:
    """The `scale` and `apart` of a reader of pairs."""
    return 2 if lie_together(product, operand) else 1, getattr(product.depth, operand)


def panels(define: Literal["BFLOAT16_PAIRS", "INT8_PAIRS"]) -> TranslationUnit:
    return evolve(unit("panels"), flags=(*unit("panels").flags, f"-D{define}"))
