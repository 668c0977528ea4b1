"""Giving the original module to a method that tests `type(self) is ...`, which a proxy would answer wrongly."""

import functools
import itertools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from sferic.frontends.bytecode.decoder import KNOWN_VERSIONS, NULL, VERSION, Instruction, UnknownOpcode, decode

# `self` is the first variable, and may be a cell.
_OWN_TYPE = [[("load_global", "type"), (load, 0), ("call", 1)] for load in ("load_fast", "load_deref")]


def with_exact_type(function: FunctionType) -> Callable[..., Any]:
    """The method itself, unless it needs the original."""

    def on_original(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        original = getattr(module, "__sferic_original__", module)
        result = function(original, *args, **kwargs)
        return module if result is original else result

    return functools.update_wrapper(on_original, function) if _tests_own_type(function) else function


def _tests_own_type(function: FunctionType) -> bool:
    if "type" not in function.__code__.co_names or VERSION not in KNOWN_VERSIONS:
        return False
    try:
        steps = [step for step in decode(function.__code__).instructions if step[1] is not NULL]
    except UnknownOpcode:
        return True
    places = [at for at in range(3, len(steps)) if steps[at - 3 : at] in _OWN_TYPE]
    variables = [("load_fast", steps[at][1]) for at in places if steps[at][0] == "store_fast"]
    places += [at + 1 for at, step in enumerate(steps) if step in variables]
    return any(_compares_identity(steps[at:]) for at in places)


def _compares_identity(steps: Sequence[Instruction]) -> bool:
    """Whether these begin with an `is`, of the value on the stack and at most one dotted name."""
    names = [name for name, _ in steps]
    if names[0] in ("load_global", "load_fast", "load_deref"):
        names = list(itertools.dropwhile("load_attr".__eq__, names[1:]))
    return names[0] == "is_op"
