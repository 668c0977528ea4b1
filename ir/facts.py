"""Comparing symbolic sizes.

`equal(a, b)` is answered from the symbols' ranges and the graph's assumptions. If those leave it open, the *oracle*
decides: during recording it looks at the real sizes, and guards its answer. With no oracle, `Undecided` is raised.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Literal, TypeAlias

from attrs import frozen

from sferic.ir.errors import Undecided
from sferic.ir.sizes import Dim, evaluate, never_negative, symbols_of

__all__ = ["Condition", "assuming", "at_least", "consulting", "equal", "known_at_least", "known_equal", "less"]

_ALWAYS_TRIED = 32  # of a graph's assumptions


@frozen(cache_hash=True)
class Condition:
    """`size == 0`, `size != 0` or `size >= 0`. `str()` is valid Python."""

    size: Dim
    relation: Literal["==", "!=", ">="]

    def __str__(self) -> str:
        return f"{self.size} {self.relation} 0"

    def negated(self) -> Condition:
        if self.relation == ">=":
            return Condition(-self.size - 1, ">=")
        return Condition(self.size, "!=" if self.relation == "==" else "==")

    def holds(self, values: Mapping[str, int]) -> bool:
        number = evaluate(self.size, values)
        return number >= 0 if self.relation == ">=" else (number == 0) == (self.relation == "==")


Oracle: TypeAlias = Callable[[Condition], bool]
_oracle: ContextVar[Oracle | None] = ContextVar("sferic_oracle", default=None)
_assumptions: ContextVar[tuple[Condition, ...]] = ContextVar("sferic_assumptions", default=())


@contextmanager
def _answering(oracle: Oracle | None, assumptions: tuple[Condition, ...]) -> Iterator[None]:
    tokens = _oracle.set(oracle), _assumptions.set(assumptions)
    try:
        yield
    finally:
        _oracle.reset(tokens[0])
        _assumptions.reset(tokens[1])


def consulting(oracle: Oracle) -> AbstractContextManager[None]:
    """Let `oracle` answer what the symbols' ranges leave open."""
    return _answering(oracle, ())


def assuming(assumptions: tuple[Condition, ...]) -> AbstractContextManager[None]:
    """Answer from a graph's assumptions."""
    return _answering(None, assumptions)


@functools.lru_cache(maxsize=8192)
def follows(condition: Condition, assumptions: tuple[Condition, ...] = ()) -> bool:
    """Whether `condition` can be proved from the assumptions. False means only that no proof was found."""
    size = condition.size
    # Trying an assumption is slow, and one about other symbols seldom helps.
    related = [fact for fact in assumptions[_ALWAYS_TRIED:] if symbols_of(fact.size) <= symbols_of(size)]
    assumptions = (*assumptions[:_ALWAYS_TRIED], *related)
    if condition.relation == ">=":
        floors = [fact.size for fact in assumptions if fact.relation != "!="]
        floors += [-fact.size for fact in assumptions if fact.relation == "=="]
        return never_negative(size) or any(never_negative(size - floor) for floor in floors)
    if condition in assumptions or Condition(-size, condition.relation) in assumptions:
        return True
    if condition.relation == "==":
        return follows(Condition(size, ">="), assumptions) and follows(Condition(-size, ">="), assumptions)
    return follows(Condition(size - 1, ">="), assumptions) or follows(Condition(-size - 1, ">="), assumptions)


def decide(condition: Condition) -> bool:
    if follows(condition, _assumptions.get()):
        return True
    if follows(condition.negated(), _assumptions.get()):
        return False
    oracle = _oracle.get()
    if oracle is None:
        raise Undecided(f"can't tell whether {condition}")
    return oracle(condition)


def equal(left: Dim, right: Dim) -> bool:
    difference = left - right
    return difference == 0 if isinstance(difference, int) else decide(Condition(difference, "=="))


def at_least(left: Dim, right: Dim) -> bool:
    difference = left - right
    return difference >= 0 if isinstance(difference, int) else decide(Condition(difference, ">="))


def less(left: Dim, right: Dim) -> bool:
    return not at_least(left, right)


def known_equal(left: Dim, right: Dim) -> bool:
    """As `equal`, but False where that would ask the oracle or raise."""
    difference = left - right
    return difference == 0 if isinstance(difference, int) else follows(Condition(difference, "=="), _assumptions.get())


def known_at_least(left: Dim, right: Dim) -> bool:
    """As `at_least`, but False where that would ask the oracle or raise."""
    difference = left - right
    return difference >= 0 if isinstance(difference, int) else follows(Condition(difference, ">="), _assumptions.get())
