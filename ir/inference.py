"""What applying an op gives: its outputs' types, its effect, and the memory that it shares or writes."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from attrs import evolve

from sferic.ir import traits
from sferic.ir._torch import Parameter, overloads_of
from sferic.ir.definitions import alias_rule, decomposition, effect_rule, type_rule, wrapped_call
from sferic.ir.errors import IRError
from sferic.ir.graph import Effect, Node
from sferic.ir.operators import Op
from sferic.ir.regions import Region
from sferic.ir.sizes import Size
from sferic.ir.types import CPU, NoneType, ScalarType, TensorType, Type
from sferic.ir.values import Argument, Value, map_values, symbols_in, values_in


def infer_types(op: Op, args: tuple[Argument, ...]) -> Type | tuple[Type, ...]:
    rule = type_rule.find(op)
    result = NotImplemented if rule is None else rule(*args)
    if result is NotImplemented and _is_plain_in_place(op):
        written = tuple(args[position].type for position in op.schema.aliases)  # type: ignore[index]
        result = written[0] if len(written) == 1 else written
    elif result is NotImplemented:
        result = infer_on_meta(op, args)
    tracked = op not in traits.stops_gradient and any(value.requires_grad for value in values_in(args))
    if isinstance(result, tuple | list):
        return tuple(as_output(kind, tracked) for kind in result)
    return as_output(result, tracked)


def effect_of(op: Op, args: tuple[Argument, ...]) -> Effect:
    if rule := effect_rule.find(op):
        return Effect(rule(*args))
    if op.is_own:
        return Effect.NONE
    if op in traits.communicates or not (op.schema.returns or writes_of(op)):
        return Effect.EXTERNAL  # collectives, and ops that can only be called for what they do
    return Effect.RANDOM if op.schema.random else Effect.NONE


@functools.cache
def writes_of(op: Op) -> tuple[int, ...]:
    return () if op.is_own else tuple(at for at, parameter in enumerate(op.schema.parameters) if parameter.written)


@functools.cache
def out_of_place(op: Op) -> Op | None:
    """`add` for `add_`, and `__and__` for `__iand__`, if torch has it with the same parameters."""
    packet = op.packet.replace(".__i", ".__") if op.packet.endswith("__") else op.packet.removesuffix("_")
    return None if packet == op.packet else _overload_taking(packet, op.schema.parameters)


@functools.cache
def in_place(op: Op) -> Op | None:
    """`add_` for `add`, if torch has it with the same parameters."""
    return _overload_taking(f"{op.packet}_", op.schema.parameters)


@functools.cache
def without_out(op: Op) -> Op | None:
    """`add.Tensor` for `add.out`."""
    return _overload_taking(op.packet, [parameter for parameter in op.schema.parameters if not parameter.written])


def _overload_taking(packet: str, parameters: Sequence[Parameter]) -> Op | None:
    try:
        candidates = [Op(f"{packet}.{overload}") for overload in overloads_of(*packet.split("."))]
    except AttributeError:
        return None
    wanted = [parameter.type for parameter in parameters]
    return next((op for op in candidates if [parameter.type for parameter in op.schema.parameters] == wanted), None)


def aliases_of(op: Op, args: tuple[Argument, ...], outputs: int) -> tuple[int | None, ...]:
    rule = alias_rule.find(op)
    declared = () if op.is_own else op.schema.aliases
    aliases = (rule(*args),) if rule else declared
    if all(position is None for position in aliases):
        return ()
    return aliases * outputs if len(aliases) == 1 else aliases


def unwrapped(node: Node) -> tuple[Op | Region, tuple[Argument, ...]]:
    """The op that does the node's work, and its arguments: the node's own, or those of the call that it wraps."""
    op, args = node.op, node.args
    while rule := wrapped_call.find(op):
        op, args = rule(*args)
    return op, args


def has_typing_rule(op: Op) -> bool:
    """Whether a type rule or a decomposition may give the types of the op's results."""
    op = out_of_place(op) or op
    return bool(type_rule.find(op) or decomposition.find(op))


def is_untyped(node: Node) -> bool:
    """Whether the node's sizes or numbers vary, and no rule says what its results' types then are.

    Only the op's own kernel can run such a node. The program reads new sizes from its results, and checks all else.
    """
    op, _ = unwrapped(node)
    if not isinstance(op, Op) or op.is_own or op in traits.communicates:
        return False
    if not (has_typing_rule(op) or writes_of(op)):
        return bool(node.symbols) or any(type(value.type) is ScalarType for value in node.inputs)
    sizes = [size for value in node.outputs if value.is_tensor for size in value.shape]
    new = {size.text for size in sizes if type(size) is Size and size.is_symbol and size.text[0] == "u"}
    return bool(new) and op not in traits.sized_by_data and not new <= symbols_in(node.args)


def call_overload(op: Op, args: Sequence[Any]) -> Any:
    """Call a torch op through the dispatcher with a node's arguments."""
    pairs = list(zip(op.schema.parameters, args, strict=True))
    return op.overload(*[a for p, a in pairs if not p.keyword_only], **{p.name: a for p, a in pairs if p.keyword_only})


def flatten_results(result: Any) -> list[Any]:
    """An op's results in the order of a node's outputs."""
    if isinstance(result, tuple | list):
        return [leaf for item in result for leaf in flatten_results(item)]
    return [result]


def meta_arguments(op: Op, args: tuple[Argument, ...]) -> list[Any]:
    """Stand-ins with which a torch op runs on the meta device. No size may be symbolic."""
    return [
        torch.device("meta") if "Device" in parameter.type else argument
        for parameter, argument in zip(op.schema.parameters, map_values(args, _stand_in), strict=True)
    ]


@functools.cache
def _is_plain_in_place(op: Op) -> bool:
    """Whether the op gives back just what it writes to, in the same shape."""
    if not writes_of(op) or op.schema.is_out or op in traits.changes_metadata:
        return False
    return None not in op.schema.aliases and all(kind == "Tensor" for kind in op.schema.returns)


def as_output(kind: Type, tracked: bool) -> Type:
    if not isinstance(kind, TensorType):
        return kind
    tracked = tracked and (kind.dtype.is_floating_point or kind.dtype.is_complex)
    return evolve(kind, requires_grad=tracked, static=False) if kind.static or kind.requires_grad != tracked else kind


def infer_on_meta(op: Op, args: tuple[Argument, ...]) -> Type | tuple[Type, ...]:
    if op.is_own:
        raise IRError(f"there is no op called {op}")
    if symbols_in(args):
        raise IRError(f"{op} has no type rule, so it can't take symbolic sizes")
    devices = [a for a in args if isinstance(a, torch.device)] + [v.device for v in values_in(args) if v.is_tensor]
    explicit = any(isinstance(a, torch.device) for a in args)
    device = devices[0] if explicit else next((device for device in devices if device != CPU), CPU)
    result = call_overload(op, meta_arguments(op, args))
    if not op.schema.returns:
        return ()
    types = tuple(_type_of(item, device) for item in flatten_results(result))
    return types if isinstance(result, tuple | list) else types[0]


def _stand_in(value: Value) -> Any:
    kind: Any = value.type
    if isinstance(kind, TensorType):
        return torch.empty_strided(kind.shape, kind.strides, dtype=kind.dtype, device="meta")  # type: ignore[arg-type]
    return kind.kind(1) if isinstance(kind, ScalarType) else None


def _type_of(result: Any, device: torch.device) -> Type:
    if isinstance(result, torch.Tensor):
        return evolve(TensorType.of(result), device=device)
    return NoneType() if result is None else ScalarType(type(result))
