"""How anything that `compile` returned is pickled: as its eager target and its options, with no program."""

import functools
import sys
from typing import Any

import torch

from sferic import transforms
from sferic.ir.errors import SfericError
from sferic.options import Options

FORMAT = 2


def reduce(target: object, options: Options) -> tuple[Any, ...]:
    """One plain call, which is all that `torch.load(weights_only=True)` can follow."""
    return load, (FORMAT, target, options.to_keywords())


def load(version: int, target: Any, keywords: dict[str, Any]) -> Any:
    """Pickles refer to this function by name, so its name and module never change."""
    check_format(version)
    return recompile(target, Options.parse(keywords))


@functools.singledispatch
def recompile(target: Any, options: Options) -> Any:
    """Each kind of compiled object that uses `reduce` registers here, for the class of its target."""
    raise NotImplementedError


def check_format(version: int) -> None:
    if version > FORMAT:
        raise SfericError(f"this was pickled in format {version}, by a later Sferic. Upgrade Sferic to load it")


# It calls nothing that it is given, and finds executors only among those that are installed.
torch.serialization.add_safe_globals([load])

# A pickle of format 1 with `transforms=[simplify, eliminate_dead_code]` looks for them in these two modules.
sys.modules.update({f"sferic.transforms.simplification.{name}": transforms for name in ("sweep", "dead_code")})
