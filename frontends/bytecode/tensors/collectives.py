"""Recording the blocking collectives of `torch.distributed`, as nodes that keep their order."""

from __future__ import annotations

import inspect
from typing import Any

import torch
import torch.distributed as dist

from sferic.frontends.bytecode.tensors.rules import performs, refused
from sferic.frontends.recording import Recorder, concrete
from sferic.ir.graph import Effect
from sferic.ir.inference import flatten_results
from sferic.ir.ops.collectives import collective, encode_option, run_collective

# Each writes to its first argument, if it has any.
_NAMES = "all_reduce broadcast reduce all_gather all_gather_into_tensor reduce_scatter_tensor all_to_all_single barrier"
_FUNCTIONS = {getattr(dist, name): name for name in _NAMES.split()} if dist.is_available() else {}


@performs(*_FUNCTIONS)
def _as_node(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = dict(inspect.signature(function).bind(*args, **kwargs).arguments)
    name = _FUNCTIONS[function]
    targets = [] if name == "barrier" else flatten_results(given.pop(next(iter(given))))
    values = [encode_option(keyword, value) for keyword, value in given.items()]
    if any(value is NotImplemented for value in values) or not all(isinstance(t, torch.Tensor) for t in targets):
        return refused(recorder, function, *args, **kwargs)
    written = [target.detach() for target in targets]
    real = (name, written, tuple(given), *values)
    recorded = recorder.value(real)
    if recorded is None:
        return refused(recorder, function, *args, **kwargs)
    with recorder.paused():
        results = run_collective(*concrete(real))
    recorder.append(collective, recorded, results, Effect.EXTERNAL, like=recorded[1])
    for target, result in zip(written, results, strict=True):
        target.copy_(result)
    return None
