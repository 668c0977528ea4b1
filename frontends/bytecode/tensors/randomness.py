"""Making and seeding generators, as nodes that keep their place among the random ops."""

from __future__ import annotations

from typing import Any

import torch

from sferic.frontends.bytecode.tensors.rules import performs, refused
from sferic.ir.definitions import effect_rule, implementation, type_rule
from sferic.ir.graph import Effect
from sferic.ir.operators import Op
from sferic.ir.recording import Recorder, concrete
from sferic.ir.types import ObjectType

_OPS = {
    torch.manual_seed: Op("random.seed_all"),
    torch.Generator: Op("random.generator"),
    torch.Generator.manual_seed: Op("random.seed"),
}

for _function, _op in _OPS.items():
    implementation(_op)(_function)  # type: ignore[type-var]
    type_rule(_op)(lambda *_: ObjectType())
    effect_rule(_op)(lambda *_: Effect.RANDOM)


@performs(*_OPS)
def _as_node(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.keys() - {"seed", "device"} or any(isinstance(argument, torch.Tensor) for argument in args):
        return refused(recorder, function, *args, **kwargs)
    args = (*args, *kwargs.values())
    with recorder.paused():
        generator = function(*concrete(args))
    values = recorder.value(args)
    if values is not None:
        recorder.append(_OPS[function], values, [generator], Effect.RANDOM)
    return generator
