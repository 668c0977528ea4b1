"""Getting numbers out of tensors, and computing with them, without freezing their values."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from attrs import evolve

from sferic.frontends._torch import TensorBase
from sferic.frontends.bytecode.tensors.rules import give_up, natively, performs, performs_on_numbers, refused
from sferic.frontends.recording import Recorder, concrete, is_symbolic
from sferic.frontends.recording.numbers import calculate, from_size
from sferic.ir._torch import existing
from sferic.ir.sizes import maximum, minimum

MOST_LISTED = 1024  # each element of a `tolist` takes two nodes

_MOMENTUM = 6  # its position among the arguments of `torch.batch_norm`
_MATH = "sqrt exp expm1 log log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh erf fabs"
_CONVERSIONS = {TensorBase.__int__: int, TensorBase.__float__: float, TensorBase.__index__: operator.index}
_CONVERSIONS |= {torch.sym_int: int, torch.sym_float: float, torch.sym_max: max, torch.sym_min: min}


@performs(TensorBase.item, torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)
def _item(recorder: Recorder, function: Any, tensor: torch.Tensor, /) -> Any:
    return recorder.item(tensor)


@performs(TensorBase.tolist)
def _tolist(recorder: Recorder, function: Any, tensor: torch.Tensor, /) -> Any:
    if tensor.numel() > MOST_LISTED:
        return give_up(recorder, f"`tolist` is called on more than {MOST_LISTED} elements", function, tensor)
    recorder.specialize(tensor)

    def listed(part: torch.Tensor) -> Any:
        return [listed(row) for row in part.unbind()] if part.ndim else recorder.item(part)

    return listed(tensor.detach().cpu())


def _as_number(recorder: Recorder, function: Any, value: Any) -> Any:
    """A tensor's one element, once the function has had the chance to raise eager's error."""
    if not isinstance(value, torch.Tensor):
        return value
    try:
        with recorder.paused():
            function(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        recorder.fail("a tensor can't be converted to a number", transient=True)
        raise
    return recorder.item(value)


@performs_on_numbers(int, float, operator.index, torch.sym_int, torch.sym_float)
@performs(TensorBase.__int__, TensorBase.__float__, TensorBase.__index__)
def _convert(recorder: Recorder, function: Any, value: Any, /, *rest: Any) -> Any:
    function = _CONVERSIONS.get(function, function)
    if rest:
        return function(*recorder.specialize((value, *rest)))
    number = _as_number(recorder, function, value)
    if not is_symbolic(number):
        return function(number)
    if function is float:
        return number if isinstance(number, float) else calculate("float", float, number)
    function(concrete(number))
    return math.trunc(number)


@performs_on_numbers(*existing(math, _MATH), math.isnan, math.isinf, math.isfinite)
def _math(recorder: Recorder, function: Any, /, *args: Any) -> Any:
    numbers = [_as_number(recorder, float, argument) for argument in args]
    if any(map(is_symbolic, numbers)) and all(is_symbolic(n) or type(n) in (int, float, bool) for n in numbers):
        return calculate(function.__name__, function, *numbers)
    return function(*numbers)


@performs_on_numbers(min, max, torch.sym_min, torch.sym_max)
def _extreme(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Of two floats or two data-dependent ints, the choice is left to the graph. Sizes are compared, and so guarded."""
    function = _CONVERSIONS.get(function, function)
    if len(args) == 1 and isinstance(args[0], torch.Tensor):
        recorder.specialize(recorder.shape(args[0])[:1])
    if kwargs or len(args) != 2 or not all(is_symbolic(n) or type(n) in (int, float) for n in args):
        return function(*args, **kwargs)
    if all(isinstance(number, float) for number in args):
        return calculate(function.__name__, function, *args)
    dims = recorder.value(args)
    if dims and all(isinstance(number, int) for number in args) and not recorder.symbols.is_known(dims[0] - dims[1]):
        return from_size(recorder.symbols, (minimum if function is min else maximum)(*dims))
    return function(*args)


@performs(torch.batch_norm)
def _batch_norm(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The binding would pin the momentum, as it does any `float`, but a cumulative average changes it on every call."""
    at = _MOMENTUM
    if len(args) <= at or not is_symbolic(args[at]):
        return function(*args, **kwargs)
    momentum = recorder.value(args[at])
    result = function(*args[:at], concrete(args[at]), *args[at + 1 :], **kwargs)
    if recorder.failure is None:
        node = recorder.builder.nodes[-1]
        recorder.builder.nodes[-1] = evolve(node, args=(*node.args[:at], momentum, *node.args[at + 1 :]))
    return result


# Symbolic numbers and the dispatcher see to these themselves.
performs_on_numbers(bool, abs, round, divmod, pow, math.floor, math.ceil, math.trunc)(natively)
performs_on_numbers(torch.sym_not)(lambda recorder, function, value: not value)
performs(torch.Tensor.__format__)(refused)
