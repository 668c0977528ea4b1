"""Arithmetic on shapes and axes, which may be symbolic."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from sferic.ir.errors import IRError
from sferic.ir.facts import equal, known_equal
from sferic.ir.sizes import Dim

Shape: TypeAlias = tuple[Dim, ...]


def require(condition: bool, message: str) -> None:
    if not condition:
        raise IRError(message)


def product(sizes: Iterable[Dim]) -> Dim:
    return math.prod(sizes)


def require_unrefuted(*margins: Dim) -> None:
    """Refuse a view that evidently reaches outside its tensor: none of these may be a negative int."""
    require(not any(isinstance(margin, int) and margin < 0 for margin in margins), "the view doesn't fit its tensor")


def axis_of(dim: int, ndim: int) -> int:
    """`dim` counted from the front. As in torch, a tensor with no axes takes 0 and -1."""
    rank = max(ndim, 1)
    if not -rank <= dim < rank:
        raise IRError(f"a tensor with {ndim} axes has no axis {dim}")
    return dim % rank


def axes_of(dims: int | Sequence[int] | None, ndim: int) -> tuple[int, ...]:
    """The axes that a reduction covers, sorted. Naming none means all."""
    listed = (dims,) if isinstance(dims, int) else dims or range(ndim)
    return tuple(sorted({axis_of(dim, ndim) for dim in listed})) if ndim else ()


def replaced(shape: Sequence[Dim], axis: int, *sizes: Dim) -> Shape:
    """The shape with `sizes`, of which there may be none, in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def reduced(shape: Sequence[Dim], axes: Sequence[int], keepdim: bool = True) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape) if keepdim or axis not in axes)


def along(axis: int, size: Dim, ndim: int) -> Shape:
    """The shape of a vector that lies along one axis, and broadcasts over the others."""
    return replaced((1,) * ndim, axis, size)


def padded(shape: Sequence[Dim], ndim: int) -> Shape:
    return (1,) * (ndim - len(shape)) + tuple(shape)


def agreed(left: Dim, right: Dim) -> Dim:
    """The simpler of two sizes that must be equal."""
    if left != right and not equal(left, right):
        raise IRError(f"the sizes {left} and {right} must be equal")
    return right if isinstance(right, int) else left


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    result = tuple(shapes[0])
    for shape in shapes[1:]:
        if shape and shape != result:
            ndim = max(len(result), len(shape))
            result = tuple(map(_broadcast_sizes, padded(result, ndim), padded(shape, ndim)))
    return result


def _broadcast_sizes(left: Dim, right: Dim) -> Dim:
    if left == right or known_equal(right, 1):
        return left
    if known_equal(left, 1):
        return right
    if equal(left, right):
        return right if isinstance(right, int) else left
    if equal(right, 1):
        return left
    if equal(left, 1):
        return right
    raise IRError(f"the sizes {left} and {right} don't broadcast")


def broadcasts_plainly(shape: Sequence[Dim], target: Sequence[Dim]) -> bool:
    """Whether each size is the constant 1, or is known to be the target's: all that a kernel's strides can say."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size == 1 or known_equal(size, full) for size, full in pairs)


def require_broadcast(shape: Sequence[Dim], target: Sequence[Dim]) -> None:
    for size, full in zip(reversed(shape), reversed(target), strict=False):
        if size != 1:
            agreed(size, full)


def ceil_div(left: Dim, right: Dim) -> Dim:
    return (left + right - 1) // right
