"""Symbolic tensor types that describe real tensors."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence

import torch
from attrs import evolve

from sferic.ir.private.recording import is_zero_tensor
from sferic.ir.recording.draft import Unrecordable
from sferic.ir.recording.symbols import Symbols
from sferic.ir.sizes import Dim, Size
from sferic.ir.types import TensorType, dense_strides

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


def require_plain(tensor: torch.Tensor) -> None:
    """Refuse a tensor that a TensorType can't describe."""
    if type(tensor) not in PLAIN_TENSORS:
        raise Unrecordable(f"a tensor of the subclass {type(tensor).__name__} is used")
    if tensor.is_nested or tensor.is_quantized or tensor.layout is not torch.strided:
        kind = "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else str(tensor.layout)
        raise Unrecordable(f"a {kind.removeprefix('torch.')} tensor is used")


def require_resolved(tensor: torch.Tensor) -> None:
    if tensor.is_conj() or tensor.is_neg() or is_zero_tensor(tensor):
        raise Unrecordable("an input is a lazy conjugate, negation or zero")


def input_type(
    symbols: Symbols, real: TensorType, sizes: Mapping[int, Hashable], strides: Collection[int]
) -> TensorType:
    """The type with symbols for the axes in `sizes`, and for those of `strides` that don't follow from sizes."""
    shape = tuple(
        symbols.for_input("s", size, sizes[axis]) if axis in sizes and size > 1 else size
        for axis, size in enumerate(map(symbols.hint, real.shape))
    )
    result = list(real.strides)
    extents: dict[int, Dim] = {}  # what the inner axes span, by its real value
    for axis in reversed(real.order):
        stride = symbols.hint(real.strides[axis])
        if stride in extents:
            result[axis] = extents[stride]
        elif stride > 1 and shape[axis] != 1 and axis in strides:
            result[axis] = symbols.for_input("s", stride)
        if shape[axis] not in (0, 1) and stride:
            extents[stride * symbols.hint(shape[axis])] = result[axis] * shape[axis]
    return evolve(real, shape=shape, strides=tuple(result))


def fit(symbols: Symbols, real: TensorType, shape: Sequence[Dim], strides: Sequence[Dim]) -> TensorType | None:
    """The real type with this symbolic shape, and these strides if they are right. None if it can't be had."""
    if tuple(map(symbols.hint, shape)) != real.shape:
        return None
    shape = tuple(map(symbols.current, shape))
    candidates = [tuple(map(symbols.current, strides)), dense_strides(shape, real.order)]
    hints = [tuple(map(symbols.hint, candidate)) for candidate in candidates]
    # A size that is 0 or 1 only in this call says nothing about the order of the axes.
    degenerate = any(isinstance(dim, Size) and size in (0, 1) for dim, size in zip(shape, real.shape, strict=True))
    fitting = [at for at, hint in enumerate(hints) if real.has_strides(hint)]
    if not fitting:
        return None
    best = next((at for at in fitting if degenerate or hints[at] == real.strides), fitting[0])
    return TensorType(real.dtype, shape, candidates[best], real.device, real.requires_grad)


def sized_by_data(symbols: Symbols, real: TensorType, axes: Collection[int]) -> TensorType:
    """The real type with a new symbol for the size of each of these axes."""
    if not axes:
        return real
    shape = tuple(
        symbols.for_result(symbols.draft.fresh_symbol("u"), symbols.hint(size)) if axis in axes else size
        for axis, size in enumerate(real.shape)
    )
    return evolve(real, shape=shape, strides=dense_strides(shape, None if real.is_contiguous else real.order))
