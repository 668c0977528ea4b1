"""Decorators that define several of an op's rules from one function."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from sferic.ir.builder import Builder
from sferic.ir.definitions import R, decomposition, type_rule
from sferic.ir.operators import Op, aten
from sferic.ir.ops.promotion import is_ordinary
from sferic.ir.values import Argument, Value


def named(names: str) -> list[Any]:
    """The ATen ops in a list such as "add max.other". A name with no overload stands for all of them."""
    return [Op(f"aten.{name}") if "." in name else getattr(aten, name) for name in names.split()]


def lowering(*ops: Any) -> Callable[[R], R]:
    """Define a decomposition that holds only where primitives can compute on the arguments."""

    def register(rule: R) -> R:
        decomposition(*ops)(functools.wraps(rule)(lambda *args: rule(*args) if is_ordinary(args) else NotImplemented))
        return rule

    return register


def rearrangement(*ops: Any) -> Callable[[R], R]:
    """Define a decomposition that only moves elements, and the type rule that follows from it."""
    return lambda rule: typed_by(*ops)(decomposition(*ops)(rule))


def composite(*ops: Any) -> Callable[[R], R]:
    """Define a `lowering`, and the type rule that follows from it."""

    def register(rule: R) -> R:
        typed_by(*ops)(lambda *args: rule(*args) if is_ordinary(args) else NotImplemented)
        return lowering(*ops)(rule)

    return register


def typed_by(*ops: Any) -> Callable[[R], R]:
    """Take the ops' types from what `rule` emits into a graph that is then dropped."""

    def register(rule: R) -> R:
        @type_rule(*ops)
        def _(*args: Argument) -> Any:
            with Builder():
                result = rule(*args)
            if result is NotImplemented:
                return result
            return result.type if isinstance(result, Value) else tuple(value.type for value in result)

        return rule

    return register
