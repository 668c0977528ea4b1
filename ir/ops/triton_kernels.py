"""The op that launches a user's own Triton kernel. It goes through the kernel's `run`, so it imports no Triton."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sferic.ir import traits
from sferic.ir.definitions import error_rule, implementation, type_rule
from sferic.ir.errors import SfericError
from sferic.ir.operators import Op
from sferic.ir.ops.memory import views_along
from sferic.ir.raising import always

launch = Op("triton.launch")
"""`launch(kernel, grids, args, keywords, *memory)`: `kernel[grid](*args, **keywords)`, where `kernel` is a name.

`grids` pairs the settings of each autotuning config with its grid. Settings and keywords are (name, argument) pairs.
An argument is a number, a string, None, or one of:

    ["pointer", index, path]    the view at `path` of `memory[index]`. A kernel can reach all of that tensor from it
    ["object", name]            a Triton dtype or function
    ["tuple", *arguments]
"""

MEMORY_OFFSET = 4  # the arguments of `launch` that come before the tensors

_objects: dict[str, Any] = {}  # never freed, like the kernels in Triton's own tables
_naming = threading.Lock()

type_rule(launch)(lambda *_: ())
error_rule(launch)(always)  # a new size may need a new build, or too large a grid
traits.reads_layout(launch)
# A copy of a tensor lacks what lies between its elements, which a kernel can read.
traits.reads_address(launch, when=lambda *args: not all(x.tensor.is_dense for x in args[MEMORY_OFFSET:]))
traits.waits_for_device(launch, when=lambda kernel, *_: kernel in _objects and is_interpreted(_objects[kernel]))


def layers(kernel: Any) -> list[Any]:
    """A kernel's decorators from the outside in, such as `autotune` and `jit`, and last its Python function."""
    return [kernel, *layers(kernel.fn)] if hasattr(kernel, "fn") else [kernel]


def is_interpreted(kernel: Any) -> bool:
    return any(type(layer).__name__ == "InterpretedFunction" for layer in layers(kernel))


def name_for(thing: Any) -> str:
    """The name by which graphs in this process refer to a kernel or to a constant of Triton's."""
    function = layers(thing)[-1]
    stem = str(thing) if function is thing else f"{function.__module__}.{function.__qualname__}"
    names = itertools.chain([stem], (f"{stem}#{number}" for number in itertools.count(2)))
    with _naming:
        return next(name for name in names if _objects.setdefault(name, thing) is thing)


def _named(name: str) -> Any:
    if name not in _objects:
        raise SfericError(f"the graph needs Triton's {name}, which no compiled function has used in this process")
    return _objects[name]


def grid_for(grids: Sequence[tuple[Mapping[str, Any], Any]], meta: Mapping[str, Any]) -> Any:
    """The grid of the config that the autotuner has put in `meta`. None if it is none of these."""
    fitting = [pair for pair in grids if all(meta.get(name, value) == value for name, value in pair[0].items())]
    return max(fitting, key=lambda pair: len(pair[0]))[1] if fitting else None


def _decode(argument: Any, memory: Sequence[Tensor]) -> Any:
    if type(argument) is not tuple:
        return argument
    if argument[0] == "pointer":
        return views_along(memory[argument[1]], argument[2])[-1]
    return _named(argument[1]) if argument[0] == "object" else tuple([_decode(item, memory) for item in argument[1:]])


@implementation(launch)
def _launch(kernel: str, grids: Any, args: Any, keywords: Any, *memory: Tensor) -> tuple[()]:
    def decoded(pairs: Any) -> dict[str, Any]:
        return {name: _decode(argument, memory) for name, argument in pairs}

    settings, grid = grids[0]
    if settings or len(grids) > 1:
        grid = functools.partial(grid_for, [(decoded(settings), grid) for settings, grid in grids])
    with torch.cuda.device_of(memory[0]):  # Triton launches on the current GPU
        _named(kernel).run(*[_decode(arg, memory) for arg in args], grid=grid, warmup=False, **decoded(keywords))
    return ()
