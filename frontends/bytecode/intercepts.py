"""The table of callables that the interpreter handles itself, in place of running or interpreting them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from sferic.frontends.guards.paths import Marker

DECLINE: Any = Marker("DECLINE")  # from a rule: treat this call as if there were no rule

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)

# By id, since callables needn't be hashable. Each entry keeps its callable alive, and says if the rule is told of it.
RULES: dict[int, tuple[Rule, bool, object]] = {}
FAMILIES: list[Callable[[Any], Rule | None]] = []
FRAME_READERS: set[int] = set()


def intercept(*callables: object, told: bool = False) -> Callable[[R], R]:
    """Register `rule(vm, *args, **kwargs)`, or with `told`, `rule(vm, callable, *args, **kwargs)`.

    A method is registered unbound. A code object stands for every function that has that code.
    """

    def register(rule: R) -> R:
        for target in callables:
            RULES[id(target)] = (rule, told, target)
        return rule

    return register


def members(owners: object, names: str) -> list[Any]:
    """The members of these classes or modules that they define themselves, in this version of Python."""
    spaces = map(vars, owners if isinstance(owners, tuple) else (owners,))
    return [space[name] for space in spaces for name in names.split() if name in space]


def family(finder: Callable[[Any], Rule | None]) -> Callable[[Any], Rule | None]:
    """Register a function that finds `rule(vm, callable, *args, **kwargs)` for callables too many to list."""
    FAMILIES.append(finder)
    return finder


def reads_frame(*callables: object, told: bool = False) -> Callable[[R], R]:
    """Like `intercept`, for callables that look at their caller's frame. They need their rule even after a refusal."""
    FRAME_READERS.update(map(id, callables))
    return intercept(*callables, told=told)
