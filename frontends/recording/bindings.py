"""Carrying symbolic numbers through torch's Python bindings.

A binding turns a `float` or `int` argument into a C++ number before it calls the dispatcher, which would specialize it.
So specializing waits until the op arrives, and a number that arrives in the place where it was given stays symbolic.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from sferic.frontends.recording.calls import OverloadInfo
from sferic.frontends.recording.numbers import SymbolicInt, calculate, concrete, is_symbolic, map_numbers, symbolic_in
from sferic.frontends.recording.symbols import Symbols
from sferic.ir.builder import bind


class BindingCall:
    """Create it before the binding runs. Call `restore` when its op arrives, and `settle` at the end in any case."""

    def __init__(self, symbols: Symbols, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.symbols = symbols
        self.name = getattr(function, "__name__", "").partition(".")[0].strip("_")
        self.given: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        self.read: dict[int, Any] = {}  # the numbers whose plain values the binding has taken, by id
        symbols.postponed = self.read

    def restore(
        self, info: OverloadInfo, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """The op's arguments, with the symbolic numbers back in their places."""
        self.symbols.postponed = None
        if not self.read or info.op.packet.partition(".")[2].strip("_") != self.name:
            return args, kwargs
        parameters, arrived = info.op.schema.parameters, bind(info.op, args, kwargs)
        positions = {parameter.name: at for at, parameter in enumerate(parameters)}
        args, kwargs = list(args), dict(kwargs)
        places = info.float_positions + (() if self.symbols.builder.is_irreversible else info.int_positions)
        passed, lost = set(), set()
        for place, given in self.given:
            numbers = {id(number) for number in symbolic_in(given)} & self.read.keys()
            at = place if isinstance(place, int) else positions.get(place, len(parameters))
            if not numbers or (at < len(parameters) and symbolic_in(arrived[at])):
                continue
            if at in places and isinstance(arrived[at], list | tuple):
                # One number may stand for a list such as `int[2]`.
                given = [given] * len(arrived[at]) if is_symbolic(given) else list(given)
            if at not in places or _plain(given) != _plain(arrived[at]):
                lost |= numbers
                continue
            passed |= numbers
            restored = map_numbers(given, _as_float) if at in info.float_positions else given
            if at < len(args):
                args[at] = restored
            else:
                kwargs[parameters[at].name] = restored
        for number in passed - lost:
            del self.read[number]
        return args, kwargs

    def settle(self) -> None:
        """Specialize the numbers that the binding may have used for something else."""
        self.symbols.postponed = None
        while self.read:
            self.read.popitem()[1].specialize()


def unwrap_numbers(value: Any) -> Any:
    """The value with our own symbolic numbers, where C++ has handed them back in its wrappers."""
    return map_numbers(value, lambda number: number)


def _plain(argument: Any) -> Any:
    argument = concrete(argument)
    return list(argument) if isinstance(argument, tuple) else argument


def _as_float(number: Any) -> Any:
    return calculate("float", float, number) if type(number) is SymbolicInt else number
