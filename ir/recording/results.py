"""The types of an op's results: the real ones, with the symbolic sizes that its type rule gives."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

from sferic.ir.definitions import type_rule
from sferic.ir.facts import at_least, consulting, equal
from sferic.ir.operators import Op
from sferic.ir.recording.layouts import fit, sized_by_data
from sferic.ir.recording.symbols import Symbols
from sferic.ir.recording.traits import Arguments, Traits, out_of_place
from sferic.ir.sizes import Dim, Size, symbol
from sferic.ir.types import TensorType, Type
from sferic.ir.values import argument_key, map_values, symbols_in, values_in

log = logging.getLogger("sferic")


def result_types(symbols: Symbols, traits: Traits, args: Arguments, real: Sequence[Type]) -> Sequence[Type]:
    """An op whose rule is missing, or at odds with the real result, pins its symbols: slower, but never wrong."""
    by_data = traits.sized_by_data is not None and traits.sized_by_data(args)
    symbolic = bool(symbols.hints) and bool(symbols_in(args := symbols.current_arguments(args)))
    if not (symbolic or by_data):
        return real
    # The layers of a model repeat, and what their rules have assumed once still holds.
    key = traits.op, argument_key(map_values(args, lambda value: value.type)), tuple(real)
    if key in symbols.typed:
        return symbols.typed[key]
    computed = len(symbols.computed)
    types = _by_rule(symbols, traits, args, real)
    if types is not None:
        if len(symbols.computed) == computed:
            symbols.typed[key] = types
        return types
    pin_symbols(symbols, args)
    if by_data:
        return [sized_by_data(symbols, kind) if isinstance(kind, TensorType) else kind for kind in real]
    return real


def pin_symbols(symbols: Symbols, args: Arguments) -> None:
    for name in sorted(symbols_in(args)):
        symbols.pin(symbol(name))


def _by_rule(symbols: Symbols, traits: Traits, args: Arguments, real: Sequence[Type]) -> list[Type] | None:
    try:
        with symbols.draft, consulting(symbols.decide):
            predicted = _predict(traits, args)
            if predicted is NotImplemented:
                log.debug("%s has no rule for these sizes", traits.op)
                return None
            predicted = predicted if isinstance(predicted, tuple | list) else [predicted]
            return [_adopt(symbols, *pair) for pair in zip(predicted, real, strict=True)]
    except Exception as error:
        log.debug("the type rule of %s fails: %r", traits.op, error)
        return None


def _predict(traits: Traits, args: Arguments) -> Any:
    op = traits.op
    result = _apply_rule(op, args)
    if result is not NotImplemented or traits.writes != (0,) or not traits.is_aten or traits.returns_nothing:
        return result
    # An in-place op keeps its first argument's type, on the conditions that its out-of-place twin has.
    target, *others = values_in(args)
    others = [value for value in others if value.is_tensor]
    if op.packet == "aten.copy_":
        return target.type if _broadcasts(others[0].shape, target.shape) else NotImplemented
    twin = out_of_place(op)
    result = NotImplemented if twin is None else _apply_rule(twin, args)
    if result is NotImplemented:
        return NotImplemented if others else target.type
    return target.type if all(map(equal, result.shape, target.shape)) else NotImplemented


def _apply_rule(op: Op, args: Arguments) -> Any:
    rule = type_rule.find(op)
    return NotImplemented if rule is None else rule(*args)


def _broadcasts(shape: Sequence[Dim], target: Sequence[Dim]) -> bool:
    return all(a == 1 or equal(a, b) or equal(a, 1) for a, b in zip(reversed(shape), reversed(target), strict=False))


def _adopt(symbols: Symbols, predicted: Type, real: Type) -> Type:
    if not isinstance(real, TensorType):
        return real
    if not isinstance(predicted, TensorType):
        raise TypeError(f"the rule gives {predicted}, but the op gave a tensor")
    for dim, size in zip(predicted.shape, real.shape, strict=True):
        if isinstance(dim, Size) and dim.is_symbol and dim.text not in symbols.hints:
            symbols.for_result(dim, symbols.hint(size))
    fitted = fit(symbols, real, predicted.shape, predicted.strides)
    if fitted is None:
        raise ValueError(f"the rule gives {predicted}, but the op gave {real}")
    for dim in fitted.shape:
        # A size that a node binds just now needs no check, and can't have one before that node.
        if isinstance(dim, Size) and not (dim.is_symbol and dim.text[0] == "u"):
            at_least(dim, 0)
    return fitted
