"""Making and seeding generators, as nodes that keep their place among the random ops."""

from __future__ import annotations

from typing import Any

import torch

from sferic.frontends.bytecode.tensors.rules import performs, refused
from sferic.frontends.recording import Recorder, concrete
from sferic.ir.graph import Effect
from sferic.ir.ops.randomness import GENERATOR_OPS


@performs(*GENERATOR_OPS)
def _as_node(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.keys() - {"seed", "device"} or any(isinstance(argument, torch.Tensor) for argument in args):
        return refused(recorder, function, *args, **kwargs)
    args = (*args, *kwargs.values())
    with recorder.paused():
        generator = function(*concrete(args))
    values = recorder.value(args)
    if values is not None:
        recorder.append(GENERATOR_OPS[function], values, [generator], Effect.RANDOM)
    return generator
