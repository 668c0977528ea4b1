"""Ops that make or take complex numbers. Only their types are known, so torch runs and differentiates them."""

from __future__ import annotations

from typing import Any

from sferic.ir.definitions import type_rule
from sferic.ir.operators import aten
from sferic.ir.ops.defining import named
from sferic.ir.ops.layouts import fresh
from sferic.ir.ops.pointwise import pointwise_type
from sferic.ir.ops.promotion import inexact, real_part
from sferic.ir.ops.shapes import axis_of, replaced
from sferic.ir.sizes import Dim
from sferic.ir.types import TensorType
from sferic.ir.values import Argument, Value

pointwise_type(aten.complex, aten.polar, arity=2, promotion=lambda dtype: (dtype, dtype.to_complex()))
pointwise_type(aten.angle, promotion=lambda dtype: (dtype, real_part(inexact(dtype))))
pointwise_type(aten.conj_physical)


@type_rule(aten.real, aten.imag)
def _(x: Value) -> TensorType:
    width = 2 if x.dtype.is_complex else 1
    return TensorType(real_part(x.dtype), x.shape, tuple(width * stride for stride in x.strides), x.device)


@type_rule(aten.view_as_real)
def _(x: Value) -> TensorType:
    return TensorType(x.dtype.to_real(), (*x.shape, 2), (*(2 * stride for stride in x.strides), 1), x.device)


@type_rule(aten.view_as_complex)
def _(x: Value) -> TensorType:
    return TensorType(x.dtype.to_complex(), x.shape[:-1], tuple(stride // 2 for stride in x.strides[:-1]), x.device)


# Fourier transforms along one axis.


def _define_transform(names: str, length: Any, is_real: bool = False) -> None:
    @type_rule(*named(names))
    def _(x: Value, points: Dim | None, dim: int, norm: Argument) -> TensorType:
        axis, dtype = axis_of(dim, x.ndim), real_part(inexact(x.dtype))
        return fresh(
            x, replaced(x.shape, axis, length(x.shape[axis], points)), dtype if is_real else dtype.to_complex()
        )


_define_transform("fft_fft fft_ifft", lambda size, points: size if points is None else points)
_define_transform("fft_rfft fft_ihfft", lambda size, points: (size if points is None else points) // 2 + 1)
_define_transform("fft_irfft fft_hfft", lambda size, points: 2 * (size - 1) if points is None else points, True)
