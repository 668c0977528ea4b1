"""Steps: the calls that follow the graph, to rebuild Python objects and to repeat the function's effects."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from attrs import frozen

from sferic.ir.boundary.sources import Source


@frozen
class Output:
    """An output of the graph."""

    position: int


@frozen
class Made:
    """What an earlier step returned."""

    step: int


Operand = Source | Output | Made


@frozen
class Step:
    """One call. Its sources stand for the values that they had when the compiled function was entered."""

    function: Callable[..., Any]
    args: tuple[Operand, ...]


def make_tuple(*items: Any) -> tuple[Any, ...]:
    return items


def make_list(*items: Any) -> list[Any]:
    return list(items)


def make_dict(*keys_and_values: Any) -> dict[Any, Any]:
    return dict(zip(keys_and_values[::2], keys_and_values[1::2], strict=True))
