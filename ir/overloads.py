"""Matching a Python call to an overload's schema."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from sferic.ir._torch import REQUIRED, overloads_of, takes_numbers_as_tensors
from sferic.ir.errors import IRError
from sferic.ir.operators import Op
from sferic.ir.sizes import Size
from sferic.ir.types import ScalarType, TensorType
from sferic.ir.values import Argument, Value

_NUMBERS = (int, float, bool, complex)
_ACCEPTS: dict[str, tuple[object, ...]] = {
    "Tensor": (torch.Tensor,),
    "number": _NUMBERS,
    "int": (int,),
    "SymInt": (int,),
    "float": (float, int),
    "complex": _NUMBERS,
    "bool": (bool,),
    "str": (str,),
    "ScalarType": (torch.dtype,),
    "Device": (torch.device, str),
    "Layout": (torch.layout,),
    "MemoryFormat": (torch.memory_format,),
}


def bind(op: Op, args: Sequence[Argument], kwargs: Mapping[str, Argument]) -> tuple[Argument, ...]:
    """All arguments of a torch op, positional and in schema order, with defaults filled in."""
    parameters = op.schema.parameters
    if len(args) > len(parameters):
        raise IRError(f"{op} takes at most {len(parameters)} arguments, not {len(args)}")
    rest = parameters[len(args) :]
    if kwargs and (unknown := kwargs.keys() - {parameter.name for parameter in rest}):
        raise IRError(f"{op} has no further argument called {min(unknown)!r}")
    bound = [*args, *[kwargs.get(parameter.name, parameter.default) for parameter in rest]]
    for position, parameter in enumerate(parameters):
        argument = bound[position]
        if argument is REQUIRED:
            raise IRError(f"{op} needs its argument {parameter.name!r}")
        if parameter.length and type(argument) in (int, Size):
            bound[position] = (argument,) * parameter.length
        elif type(argument) is str and "Device" in parameter.type:
            bound[position] = torch.device(argument)
    return tuple(bound)


def choose(packet: str, args: Sequence[Argument], kwargs: Mapping[str, Argument]) -> Op:
    """The overload of `packet` that fits these arguments."""
    return _choose(packet, tuple(map(_kind, args)), tuple((name, _kind(a)) for name, a in kwargs.items()))


@functools.lru_cache(maxsize=4096)
def _choose(packet: str, kinds: tuple[Hashable, ...], named: tuple[tuple[str, Hashable], ...]) -> Op:
    namespace, name = packet.split(".")
    try:
        candidates = [Op(f"{packet}.{overload}") for overload in overloads_of(namespace, name)]
    except AttributeError:
        raise IRError(f"torch has no op called {packet}") from None
    # Eager's `x + 1` is add.Tensor too, so one rule serves both.
    lenient = takes_numbers_as_tensors(name)
    for op in sorted(candidates, key=lambda op: (op.schema.is_out, "Scalar" in op.name)):
        if _fits(op, kinds, dict(named), lenient):
            return op
    signatures = "".join(
        f"\n  {op}({', '.join(f'{p.name}: {p.type}' for p in op.schema.parameters)})" for op in candidates
    )
    raise IRError(f"no overload of {packet} takes these arguments. It has:{signatures}")


def _kind(argument: Argument) -> Any:
    if isinstance(argument, Value):
        if isinstance(argument.type, TensorType):
            return torch.Tensor
        return argument.type.kind if isinstance(argument.type, ScalarType) else object
    if isinstance(argument, tuple):
        return frozenset(map(_kind, argument))
    return int if isinstance(argument, Size) else type(argument)


def _fits(op: Op, kinds: tuple[Hashable, ...], named: dict[str, Hashable], lenient: bool) -> bool:
    parameters = op.schema.parameters
    if len(kinds) > len(parameters) or not named.keys() <= {p.name for p in parameters[len(kinds) :]}:
        return False
    if op.schema.is_out and any(parameter.written for parameter in parameters[: len(kinds)]):
        return False  # a stray argument must not become `out=`
    given = {parameter.name: kind for parameter, kind in zip(parameters, kinds, strict=False)} | named
    for parameter in parameters:
        if parameter.name not in given:
            if parameter.default is REQUIRED:
                return False
            continue
        kind = given[parameter.name]
        if lenient and parameter.type == "Tensor" and kind in _NUMBERS:
            continue
        if not _accepts(parameter.type, frozenset([int]) if parameter.length and kind is int else kind):
            return False
    return True


def _accepts(declared: str, kind: Any) -> bool:
    if declared.startswith("Optional["):
        return kind is type(None) or _accepts(declared[9:-1], kind)
    if declared.startswith("List["):
        return isinstance(kind, frozenset) and all(_accepts(declared[5:-1], item) for item in kind)
    return kind in _ACCEPTS.get(declared, (object,))
