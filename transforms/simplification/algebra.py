"""Identities that hold bit for bit, for NaN, infinity and signed zero too."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias

import torch

from sferic.ir.graph import Node
from sferic.ir.memory import paths_of
from sferic.ir.operators import prims
from sferic.ir.values import Value

Producers: TypeAlias = Mapping[Value, Node]
Rule: TypeAlias = Callable[[Node, Producers], Value | Node | None]

RESHAPES = frozenset(
    {"prims.reshape", "aten.reshape", "aten.view", "aten.flatten", "aten.unflatten", "aten.squeeze", "aten.unsqueeze"}
)
BROADCASTS = frozenset({"prims.broadcast", "aten.expand", "aten.expand_as", "aten.broadcast_to"})
_PERMUTATIONS = frozenset({"prims.permute", "aten.permute", "aten.transpose", "aten.t"})
_CASTS = frozenset({"prims.cast", "aten.to", "aten._to_copy", "aten.type_as"})
_COPIES = ("prims.copy", "aten.clone", "aten.contiguous", "aten.alias", "aten.detach", "memory.graft")
_SLICES = ("prims.slice", "aten.slice", "aten.narrow")
_WIDER = {
    torch.float16: (torch.float32, torch.float64),
    torch.bfloat16: (torch.float32, torch.float64),
    torch.float32: (torch.float64,),
    torch.int32: (torch.int64,),
}


def simpler(node: Node, producers: Producers) -> Value | Node | None:
    """An earlier value that equals the node's output, or a cheaper node that defines it."""
    rule = _RULES.get(node.op.packet)
    if rule is None or len(node.outputs) != 1 or type(node.args[0]) is not Value or not node.args[0].is_tensor:
        return None
    result = rule(node, producers)
    return None if isinstance(result, Value) and not _can_stand_for(result, node.output) else result


def _can_stand_for(value: Value, output: Value) -> bool:
    """A copy into another layout stays: whoever asked for it may well run faster for it."""
    have, want = value.tensor, output.tensor
    same = (have.dtype, have.shape, have.device) == (want.dtype, want.shape, want.device)
    return same and have.requires_grad == want.requires_grad and have.has_strides(want.strides)


def _operand(node: Node, producers: Producers) -> Value:
    return node.args[0]  # type: ignore[no-any-return]


def _feeder(node: Node, producers: Producers, packets: frozenset[str]) -> Node | None:
    feeder = producers.get(node.args[0])
    return feeder if feeder is not None and feeder.op.packet in packets else None


def _reshape(node: Node, producers: Producers) -> Value | Node | None:
    x, output = node.args[0], node.output
    feeder = _feeder(node, producers, RESHAPES)
    if feeder is None or not feeder.aliases or not feeder.args[0].dtype == x.dtype == output.dtype:
        return _operand(node, producers)
    if _can_stand_for(feeder.args[0], output):
        return _operand(feeder, producers)
    return Node(prims.reshape, (feeder.args[0], output.shape), node.outputs, node.source, aliases=(0,))


def _permute(node: Node, producers: Producers) -> Value | None:
    feeder = _feeder(node, producers, _PERMUTATIONS)
    if feeder is None or not _can_stand_for(feeder.args[0], node.output):
        return None
    axes = list(range(node.output.ndim))
    for name, args, *_ in paths_of(feeder)[0] + paths_of(node)[0]:
        if name != "prims.permute":
            return None
        axes = [axes[axis] for axis in args[0]]
    return _operand(feeder, producers) if axes == sorted(axes) else None


def _cast(node: Node, producers: Producers) -> Value:
    feeder = _feeder(node, producers, _CASTS)
    # Gradients from other readers of the wide value are summed before they are rounded.
    if feeder is not None and not node.output.requires_grad and node.args[0].dtype in _WIDER.get(node.output.dtype, ()):
        return _operand(feeder, producers)
    return _operand(node, producers)


def _neutral(number: int, floats: bool = True) -> Rule:
    def rule(node: Node, producers: Producers) -> Value | None:
        x, operand, *options = node.args
        if type(operand) not in (int, float) or repr(float(operand)) != repr(float(number)) or x.dtype.is_complex:
            return None
        plain = all(option is None or (type(option) is int and option == 1) for option in options)
        return x if plain and (floats or not x.dtype.is_floating_point) else None

    return rule


def _whole_update(node: Node, producers: Producers) -> Value | None:
    root, value, path = node.args
    return None if path or root.requires_grad else value


_RULES: dict[str, Rule] = {
    **dict.fromkeys((*_COPIES, *_SLICES, *BROADCASTS), _operand),
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(_PERMUTATIONS, _permute),
    **dict.fromkeys(_CASTS, _cast),
    **dict.fromkeys(("aten.mul", "aten.div", "aten.pow", "prims.mul", "prims.div", "prims.pow"), _neutral(1)),
    **dict.fromkeys(("aten.sub", "prims.sub"), _neutral(0)),
    **dict.fromkeys(("aten.add", "prims.add"), _neutral(0, floats=False)),  # -0.0 + 0 is +0.0
    "memory.update": _whole_update,
}
