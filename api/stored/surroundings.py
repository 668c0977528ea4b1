"""What a trace takes to be fixed because it can't change within a process, though the next process may differ."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import torch

from sferic.frontends.bytecode.rules.environment import is_not_imported
from sferic.frontends.guards.boundary import Guard, GuardKind
from sferic.frontends.guards.paths import CallResult
from sferic.ir.graph import Graph

_QUESTIONS = ("is_available", "is_built", "device_count", "current_accelerator")
_ABOUT_GPUS = ("is_bf16_supported", "get_device_capability", "get_device_properties")


class Surrounding(NamedTuple):
    """`describe(*args)` must give `text` again."""

    describe: Callable[..., str]
    args: tuple[Any, ...]
    text: str

    def change(self) -> str | None:
        actual = self.describe(*self.args)
        return None if actual == self.text else f"it was saved with {self.text}, and this process has {actual}"


def surroundings(guards: Iterable[Guard], graph: Graph | None) -> tuple[Surrounding, ...]:
    questions = [*_asked(guards), *((describe_gpu, (index,)) for index in (gpus_of(graph) if graph else ()))]
    return tuple(Surrounding(describe, args, describe(*args)) for describe, args in dict.fromkeys(questions))


def _asked(guards: Iterable[Guard]) -> Iterator[tuple[Callable[..., str], tuple[Any, ...]]]:
    """A call of a function that has a rule leaves a guard on the function's identity."""
    for guard in guards:
        path, held = guard.path, guard.expected
        if isinstance(path, CallResult) and path.function is is_not_imported:
            yield _describe_module, (path.args[0].value,)  # type: ignore[union-attr]
        elif guard.kind is GuardKind.IS and type(held) in (FunctionType, BuiltinFunctionType):
            if str(held.__module__).startswith("torch.") and held.__name__ in _QUESTIONS:
                yield _describe_answer, (held.__module__, held.__name__)
            elif held.__module__ == "torch.cuda" and held.__name__ in _ABOUT_GPUS:
                yield _describe_all_gpus, ()


def gpus_of(graph: Graph) -> list[int]:
    values = (*graph.inputs, *(output for node in graph.nodes for output in node.outputs))
    return sorted({value.device.index for value in values if value.is_tensor and value.device.type == "cuda"})


def describe_gpu(index: int) -> str:
    return "a GPU of compute capability {}.{}".format(*torch.cuda.get_device_capability(index))


def _describe_all_gpus() -> str:
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    kinds = [f"{gpu.name} ({gpu.total_memory} bytes, {gpu.multi_processor_count} multiprocessors)" for gpu in gpus]
    return ", ".join(kinds) or "no GPU"


def _describe_answer(module: str, name: str) -> str:
    return f"`{module}.{name}() == {getattr(importlib.import_module(module), name)()}`"


def _describe_module(name: str) -> str:
    return f"the module {name}" if importlib.util.find_spec(name) else f"no module {name}"
