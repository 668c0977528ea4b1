"""The boundary of a captured call: all that lies between the Python world and a graph, as data."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from attrs import frozen

from sferic.ir.boundary.guards import Guard, Test, same_value
from sferic.ir.boundary.sources import MISSING, Argument, Attribute, Call, Constant, Item, Source, describe
from sferic.ir.boundary.steps import Made, Operand, Output, Step

__all__ = [
    "MISSING",
    "Argument",
    "Attribute",
    "Boundary",
    "Call",
    "Constant",
    "Guard",
    "Item",
    "Made",
    "Operand",
    "Output",
    "Source",
    "Step",
    "Stream",
    "Test",
    "describe",
    "same_value",
]

_NOTHING = Constant(None)


@frozen
class Stream:
    """A generator of random numbers that the guards draw from. It is put back if the call isn't served."""

    save: Callable[[], Any]
    restore: Callable[[Any], Any]


@frozen
class Boundary:
    """If the guards hold, the call equals: run the graph on the inputs, take the steps, and return the result."""

    positional: int
    keywords: tuple[str, ...]
    guards: tuple[Guard, ...]
    streams: tuple[Stream, ...] = ()
    inputs: tuple[Source, ...] = ()
    conditions: tuple[Any, ...] = ()  # on the symbols in the inputs' types; each prints as Python
    written: tuple[int, ...] = ()  # the inputs whose memory the graph writes to
    overlaps: tuple[tuple[int, ...], ...] = ()  # groups of inputs that share memory with a written one
    tracks_gradients: bool = False  # if so, inputs overlap as soon as they share a storage
    autocast: tuple[str, ...] = ()  # the device types whose autocast is on at entry
    steps: tuple[Step, ...] = ()
    result: Operand = _NOTHING
