"""The pure op that gives what a writing op would have written."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sferic.ir.definitions import type_rule
from sferic.ir.errors import IRError
from sferic.ir.facts import known_at_least, known_equal
from sferic.ir.graph import Effect, Node
from sferic.ir.inference import writes_of
from sferic.ir.memory import update
from sferic.ir.operators import Op, active_builder, aten, prims
from sferic.ir.overloads import bind, choose
from sferic.ir.private.schemas import overloads_of
from sferic.ir.rewriting import as_tuple
from sferic.ir.values import Argument, Value

_ELEMENTWISE_FOREACH = frozenset(
    [
        "abs",
        "add",
        "addcdiv",
        "addcmul",
        "clamp_max",
        "clamp_min",
        "copy",
        "cos",
        "div",
        "erf",
        "exp",
        "expm1",
        "lerp",
        "log",
        "log1p",
        "maximum",
        "minimum",
        "mul",
        "neg",
        "pow",
        "reciprocal",
        "rsqrt",
        "sigmoid",
        "sign",
        "sin",
        "sqrt",
        "sub",
        "tanh",
        "zero",
    ]
)


def unrolled(node: Node) -> list[tuple[Op, tuple[Argument, ...]]] | None:
    """A `_foreach_` op as one ordinary op for each tensor, if it has that form."""
    name = node.op.packet.removeprefix("aten._foreach_")
    if name.removesuffix("_") not in _ELEMENTWISE_FOREACH or node.op.name.endswith("out"):
        return None
    name = name.replace("maximum", "clamp_min").replace("minimum", "clamp_max")  # as torch does
    count = len(next(argument for argument in node.args if type(argument) is tuple))
    rows = [tuple([a[at] if type(a) is tuple else a for a in node.args]) for at in range(count)]
    try:
        return [(op := choose(f"aten.{name}", row, {}), bind(op, row, {})) for row in rows]
    except IRError:
        return None


def pure_results(op: Op, args: tuple[Argument, ...], effect: Effect) -> tuple[Value, ...] | None:
    """Emit the op without its writes. Gives its fresh results, then what it writes; or None, having emitted nothing."""
    builder = active_builder()
    start = len(builder.nodes)
    try:
        if rule := _RULES.get(op.packet):
            results = rule(*args)
        elif effect or op.namespace != "aten":
            results = None
        else:
            results = _without_out(op, args) if op.schema.is_out else _out_of_place(op, args)
    except IRError:
        results = None
    if results is None:
        del builder.nodes[start:]
        return None
    return as_tuple(results)


def _out_of_place(op: Op, args: tuple[Argument, ...]) -> Value | None:
    packet = op.packet.replace(".__i", ".__") if ".__i" in op.packet else op.packet.removesuffix("_")
    if packet == op.packet or writes_of(op) != (0,) or type(args[0]) is not Value:
        return None
    twin = choose(packet, args, {})
    if _names(twin) != _names(op) or writes_of(twin) or type_rule.find(twin) is None:
        return None
    return _as(twin(*args), args[0])


def _without_out(op: Op, args: tuple[Argument, ...]) -> tuple[Value, ...] | None:
    twin, writes = _overload_without_out(op), writes_of(op)
    if twin is None or type_rule.find(twin) is None or any(type(args[at]) is not Value for at in writes):
        return None
    results = as_tuple(twin(*[argument for at, argument in enumerate(args) if at not in writes]))
    # Some ops compute in the dtype of `out`, so a cast afterwards would round differently.
    return results if [result.dtype for result in results] == [args[at].dtype for at in writes] else None


@functools.cache
def _overload_without_out(op: Op) -> Op | None:
    wanted = [(p.name, p.type) for p in op.schema.parameters if not p.written]
    twins = (Op(f"{op.packet}.{overload}") for overload in overloads_of(*op.packet.split(".")))
    return next((twin for twin in twins if [(p.name, p.type) for p in twin.schema.parameters] == wanted), None)


def _names(op: Op) -> list[str]:
    return [parameter.name for parameter in op.schema.parameters]


def same_shape(left: Value, right: Value) -> bool:
    return left.shape == right.shape or (left.ndim == right.ndim and all(map(known_equal, left.shape, right.shape)))


def _as(value: Value, target: Value) -> Value:
    return value if value.dtype == target.dtype else aten.to.dtype(value, target.dtype)


def _replacing(target: Value, value: Value) -> Value:
    """The old numbers of a tensor that is overwritten get a gradient of zeros, not None."""
    return update(target, value, ()) if target.requires_grad else value


def _copy(target: Value, source: Any, non_blocking: bool = False) -> Value | None:
    if not (isinstance(source, Value) and source.is_tensor):
        return _replacing(target, aten.full(target.shape, source, dtype=target.dtype, device=target.device))
    if source.device != target.device or source.ndim > target.ndim:
        return None
    value = _as(source, target)
    return _replacing(target, value if same_shape(value, target) else prims.broadcast(value, target.shape))


def _dropout(x: Value, probability: Any, training: bool) -> Value | None:
    # On a GPU the two forms draw different numbers.
    return aten.dropout(x, probability, training) if x.device.type == "cpu" else None


def _batch_norm(
    x: Value, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: Any, eps: Any, *_: bool
) -> Sequence[Value] | None:
    """The result, and both running statistics, which follow from those of the batch."""
    if not training or None in (mean, variance) or mean.dtype not in (torch.float32, torch.float64):
        return None
    if not known_at_least(x.tensor.numel, 1):
        return None  # an empty batch leaves the statistics as they are
    results = aten._native_batch_norm_legit_functional(x, weight, bias, mean, variance, True, momentum, eps)
    return results[0], *map(aten.detach, results[3:])


_RULES: dict[str, Callable[..., Value | Sequence[Value] | None]] = {
    "aten.copy_": _copy,
    "aten.fill_": _copy,
    "aten.zero_": lambda target: _copy(target, 0),
    "aten.dropout_": _dropout,
    "aten.batch_norm": _batch_norm,
}
