"""Ops that make a tensor from numbers."""

import math
from collections.abc import Callable
from typing import Any

import torch

from sferic.ir import traits
from sferic.ir.definitions import error_rule, gradient, type_rule
from sferic.ir.errors import require
from sferic.ir.facts import at_least, less
from sferic.ir.operators import aten, prims
from sferic.ir.ops.defining import in_primitives, named
from sferic.ir.ops.layouts import Shape, ceil_div, formatted, like, placed
from sferic.ir.ops.promotion import HALVES, dtype_of, fits, is_constant, is_tensor, kind_of
from sferic.ir.ops.terms import Term, broadcast, cast, filled, positions
from sferic.ir.raising import on_numbers
from sferic.ir.sizes import Size
from sferic.ir.types import TensorType
from sferic.ir.values import Argument, Value


def made(shape: Shape, dtype: Any, layout: Any, device: Any, pin_memory: Any, memory_format: Any = None) -> Any:
    """The type of a new tensor, from a factory's trailing arguments."""
    if layout not in (None, torch.strided) or memory_format not in (None, torch.contiguous_format):
        return NotImplemented
    require(all(at_least(size, 0) for size in shape), "a size can't be negative")
    return TensorType.dense(dtype or torch.get_default_dtype(), shape, placed(device))


def made_like(x: Value, dtype: Any, layout: Any, device: Any, pin_memory: Any, memory_format: Any) -> Any:
    if layout not in (None, torch.strided):
        return NotImplemented
    return TensorType(dtype or x.dtype, x.shape, formatted(x, memory_format), placed(device or x.device))


def _made_new(x: Value, shape: Shape, dtype: Any, layout: Any, device: Any, pin_memory: Any) -> Any:
    return made(shape, dtype or x.dtype, layout, device or x.device, pin_memory)


def _full(kind: Any, number: Argument) -> Any:
    if kind is NotImplemented or not fits(number, kind.dtype):
        return NotImplemented
    return prims.full(kind.shape, number, kind.dtype, kind.device)


def _define_constant(
    op: Any, rule: Callable[..., Any], number: Callable[..., Argument], pin_memory_at: int = -1
) -> None:
    type_rule(op)(rule)
    error_rule(op)(on_numbers)
    in_primitives(op)(lambda *args: NotImplemented if args[pin_memory_at] else _full(rule(*args), number(*args)))


_define_constant(aten.zeros.default, made, lambda *_: 0)
_define_constant(aten.ones.default, made, lambda *_: 1)
_define_constant(
    aten.full.default, lambda shape, n, dtype, *rest: made(shape, dtype or dtype_of(n), *rest), lambda *a: a[1]
)
_define_constant(aten.scalar_tensor, lambda n, *rest: made((), *rest), lambda *args: args[0])
_define_constant(aten.zeros_like, made_like, lambda *_: 0, pin_memory_at=-2)
_define_constant(aten.ones_like, made_like, lambda *_: 1, pin_memory_at=-2)
_define_constant(aten.full_like, lambda x, n, *rest: made_like(x, *rest), lambda *args: args[1], pin_memory_at=-2)
_define_constant(aten.new_zeros, _made_new, lambda *_: 0)
_define_constant(aten.new_ones, _made_new, lambda *_: 1)
_define_constant(aten.new_full, lambda x, shape, n, *rest: _made_new(x, shape, *rest), lambda *args: args[2])

type_rule(aten.empty.memory_format)(made)
type_rule(aten.empty_like)(made_like)
type_rule(aten.new_empty)(_made_new)
type_rule(aten.linspace.default)(lambda start, end, steps, *rest: _real_range((start, end), steps, *rest))
error_rule(aten.empty, aten.empty_like, aten.new_empty, aten.linspace.default, aten.arange)(on_numbers)
type_rule(aten.fill, aten.zero)(lambda x, *_: like(x))
traits.only_allocates("aten.empty*", "aten.new_empty*")
traits.stops_gradient("*.new_*.*", "*_like.*")
traits.cheap(*named("full zeros ones scalar_tensor"))


def _real_range(ends: tuple[Argument, ...], steps: int, *options: Any) -> Any:
    return NotImplemented if complex in map(kind_of, ends) else made((steps,), *options)


@type_rule(aten.empty_strided)
def _(shape: Shape, strides: Shape, dtype: Any, layout: Any, device: Any, pin_memory: Any) -> TensorType:
    return TensorType(dtype or torch.get_default_dtype(), shape, strides, placed(device))


@in_primitives(aten.fill, aten.zero)
def _(x: Value, value: Argument = 0) -> Any:
    if is_tensor(value):
        return broadcast(cast(value, x.dtype), x.shape) if value.device == x.device else NotImplemented
    return _full(x.tensor, value)


gradient(aten.fill, aten.zero)(lambda grad, out, x, *value: (filled(x, 0), grad)[: 1 + len(value)])

# Ranges.

_ARANGE = named("arange.default arange.start arange.start_step")
traits.cheap(aten.arange)
traits.sized_by_floats(aten.arange, aten.range)
traits.waits_for_device("aten.l*space.Tensor*", "aten.l*space.Scalar_Tensor*")  # linspace and logspace


def _bounds(numbers: tuple[Argument, ...]) -> tuple[Argument, ...]:
    return (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]


@type_rule(*_ARANGE)
def arange_type(*args: Any) -> Any:
    start, end, step = bounds = _bounds(args[:-4])
    dtype, *options = args[-4:]
    if all(type(number) in (int, Size) for number in bounds):
        span, stride = (end - start, step) if less(0, step) else (start - end, -step)
        require(at_least(span, 0) and less(0, stride), "the step must lead from the start to the end")
        return made((ceil_div(span, stride),), dtype or torch.int64, *options)
    if all(map(is_constant, bounds)) and (dtype or torch.float32).is_floating_point:
        return made((math.ceil((end - start) / step),), dtype, *options)
    return NotImplemented


@in_primitives(*_ARANGE)
def _(*args: Any) -> Any:
    kind = arange_type(*args)
    if kind is NotImplemented or kind.dtype in HALVES or args[-1]:
        return NotImplemented
    start, _, step = _bounds(args[:-4])
    if not (fits(start, kind.dtype) and fits(step, kind.dtype)):
        return NotImplemented
    is_whole = all(kind_of(number) is int for number in (start, step))
    values = (
        Term(prims.iota(kind.shape[0], torch.int64, kind.device), torch.int64 if is_whole else torch.float64) * step
    )
    return (values if start == 0 else values + start).into(kind.dtype)


@type_rule(aten.eye)
def eye_type(*args: Any) -> Any:
    return made((args[0], args[-5]), *args[-4:])


@in_primitives(aten.eye)
def _(*args: Any) -> Any:
    kind = eye_type(*args)
    if kind is NotImplemented or args[-1]:
        return NotImplemented
    grid = Value("eye", kind)
    return positions(grid, 0).eq(positions(grid, 1)).into(kind.dtype)
