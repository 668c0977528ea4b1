"""Eager's rules for the dtype of a result."""

import torch

from sferic.ir.facts import known_at_least
from sferic.ir.sizes import Size
from sferic.ir.types import ScalarType, TensorType
from sferic.ir.values import Argument, Value

HALVES = (torch.bfloat16, torch.float16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
ORDINARY = frozenset((torch.float32, torch.float64, torch.bool, *HALVES, *INTEGERS))


def is_tensor(argument: Argument) -> bool:
    return type(argument) is Value and type(argument.type) is TensorType


def is_constant(argument: Argument) -> bool:
    return type(argument) in (int, float, bool)


def kind_of(number: Argument) -> type:
    """The Python type of a number, Size or scalar Value."""
    if isinstance(number, Value):
        assert isinstance(number.type, ScalarType)
        return number.type.kind
    return int if isinstance(number, Size) else type(number)


def is_ordinary(argument: Argument) -> bool:
    """Whether primitives can compute on it: it is not empty, complex, quantized, sparse or in an 8-bit float."""
    kind = type(argument)
    if kind is Value:
        return argument.dtype in ORDINARY and 0 not in argument.shape if argument.is_tensor else _is_real(argument)
    if kind is tuple:
        return all(map(is_ordinary, argument))
    if kind is torch.dtype:
        return argument in ORDINARY
    return argument is torch.strided if kind is torch.layout else kind is not complex


def _is_real(value: Value) -> bool:
    return not (isinstance(value.type, ScalarType) and value.type.kind is complex)


def dtype_of(argument: Argument) -> torch.dtype:
    if is_tensor(argument):
        return argument.dtype  # type: ignore[no-any-return]
    kind = kind_of(argument)
    if kind is complex:
        return torch.promote_types(torch.get_default_dtype(), torch.complex64)
    return torch.get_default_dtype() if kind is float else torch.int64 if kind is int else torch.bool


def result_type(*operands: Argument) -> torch.dtype:
    """Tensors with axes outrank those without, which outrank numbers, unless the lesser is of a higher category."""
    ranks: dict[int, torch.dtype] = {}
    for operand in operands:
        if operand is not None:
            rank, dtype = (0 if operand.ndim else 1) if is_tensor(operand) else 2, dtype_of(operand)
            ranks[rank] = dtype if ranks.get(rank, dtype) is dtype else torch.promote_types(ranks[rank], dtype)
    result, *stronger = [ranks[rank] for rank in sorted(ranks, reverse=True)]
    for dtype in stronger:
        if _category(dtype) >= _category(result):
            result = dtype
        elif dtype.is_floating_point:
            result = torch.complex32 if dtype is torch.float16 else torch.promote_types(dtype, torch.complex64)
    return result


def _category(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype is not torch.bool)


def inexact(dtype: torch.dtype) -> torch.dtype:
    return dtype if _category(dtype) >= 2 else torch.get_default_dtype()


def accumulated(dtype: torch.dtype) -> torch.dtype:
    """The dtype of a sum or product."""
    return dtype if _category(dtype) >= 2 else torch.int64


def real_part(dtype: torch.dtype) -> torch.dtype:
    return dtype.to_real() if dtype.is_complex else dtype


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype that arithmetic is done in."""
    return torch.float32 if dtype in HALVES else dtype


def fits(number: Argument, dtype: torch.dtype) -> bool:
    """Whether a number surely converts to `dtype` without overflow, on which some ops wrap and others raise."""
    if dtype is torch.bool:
        return True
    if not is_constant(number):
        if dtype not in INTEGERS:  # a float that overflows is refused as it arrives: see `scalar.fit`
            return dtype in (torch.float32, torch.float64, torch.bfloat16)
        if isinstance(number, Size) and dtype is not torch.int64:
            return known_at_least(number, torch.iinfo(dtype).min) and known_at_least(torch.iinfo(dtype).max, number)
        return kind_of(number) is bool or (dtype is torch.int64 and kind_of(number) is int)
    if dtype.is_floating_point:
        return not torch.finfo(dtype).max < abs(number) < float("inf")
    return bool(torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max)
