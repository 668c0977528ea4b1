"""What torch's dispatcher says about an operator, as plain data."""

from __future__ import annotations

import functools
from typing import Any

import torch
from attrs import frozen

REQUIRED: Any = object()

# Schemas give these defaults as the C++ enum's number.
_ENUMS: dict[str, dict[int, object]] = {
    "ScalarType": {0: torch.uint8, 1: torch.int8, 3: torch.int32, 4: torch.int64, 6: torch.float32, 7: torch.float64},
    "MemoryFormat": {0: torch.contiguous_format, 1: torch.preserve_format, 2: torch.channels_last},
    "Layout": {0: torch.strided},
}


@frozen
class Parameter:
    name: str
    type: str  # such as "Tensor", "number", "Optional[List[int]]" or "ScalarType"
    default: Any
    keyword_only: bool
    written: bool
    length: int | None  # of a list such as `int[2]`, which one number may stand for


@frozen
class Schema:
    parameters: tuple[Parameter, ...]
    returns: tuple[str, ...]
    aliases: tuple[int | None, ...]  # for each return, the parameter whose memory it may share
    random: bool
    is_out: bool


@functools.cache
def find_overload(name: str) -> Any | None:
    """The `OpOverload` called `namespace.op.overload`; raises AttributeError if torch knows none."""
    namespace, packet, overload = name.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload)


def overload_name(overload: Any) -> str:
    return f"{overload._schema.name.replace('::', '.')}.{overload._overloadname}"


def torch_name(op: object) -> str | None:
    """The name of an overload, a packet of overloads or a `torch.library.custom_op`."""
    op = getattr(op, "_opoverload", op)
    if isinstance(op, torch._ops.OpOverloadPacket):
        return str(op)
    return overload_name(op) if isinstance(op, torch._ops.OpOverload) else None


@functools.cache
def overloads_of(namespace: str, packet: str) -> tuple[str, ...]:
    """The overloads that the dispatcher runs, without those that only TorchScript has."""
    names = getattr(getattr(torch.ops, namespace), packet).overloads()
    qualified = {name: f"{namespace}::{packet}" + ("" if name == "default" else f".{name}") for name in names}
    return tuple(name for name in names if torch._C._dispatch_has_kernel(qualified[name]))


def takes_numbers_as_tensors(packet: str) -> bool:
    return bool(torch._C._should_allow_numbers_as_tensors(packet))  # type: ignore[attr-defined,unused-ignore]


@functools.cache
def schema_of(name: str) -> Schema:
    overload: Any = find_overload(name)
    arguments, returns = overload._schema.arguments, overload._schema.returns
    return Schema(
        parameters=tuple(map(_parameter, arguments)),
        returns=tuple(str(result.real_type) for result in returns),
        aliases=tuple(_aliased(result, arguments) for result in returns),
        random=torch.Tag.nondeterministic_seeded in overload.tags,
        is_out=any(argument.is_out for argument in arguments),
    )


def _parameter(argument: Any) -> Parameter:
    kind = str(argument.real_type)
    default = argument.default_value if argument.has_default_value() else REQUIRED
    if isinstance(default, list):
        default = tuple(default)
    elif type(default) is int:
        default = _ENUMS.get(kind.removeprefix("Optional[").removesuffix("]"), {}).get(default, default)
    written = argument.alias_info is not None and argument.alias_info.is_write
    return Parameter(argument.name, kind, default, argument.kwarg_only, written, argument.N)


def _aliased(result: Any, arguments: list[Any]) -> int | None:
    if result.alias_info is None:
        return None
    marked = [(position, argument.alias_info) for position, argument in enumerate(arguments) if argument.alias_info]
    # A returned list names no set of its own.
    named = [position for position, info in marked if info.before_set & result.alias_info.before_set]
    return next(iter(named or [position for position, _ in marked]), None)


def boxed_call(name: str) -> Any:
    """The C++ entry of an overload, without the Python frame around it."""
    overload: Any = find_overload(name)
    return overload._op if type(overload) is torch._ops.OpOverload else overload
