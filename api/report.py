"""What a compiled function remembers of its calls, for `stats`, `graphs` and `explain`."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from attrs import Factory, define, frozen

if TYPE_CHECKING:
    from sferic.ir.graph import Source
    from sferic.pipeline import Program

_REMEMBERED_EVENTS = 100


@frozen
class Stats:
    """Each call is a hit (compiled code served it), a trace (it ran eagerly, and was recorded) or a fallback."""

    calls: int
    hits: int
    traces: int
    fallbacks: int


@frozen
class Event:
    """A trace, with the guard whose failure caused it, or a fallback, with its reason."""

    kind: Literal["trace", "fallback"]
    call: int
    reason: str
    source: Source | None = None
    seconds: float = 0.0  # spent interpreting and recording
    program: Program | None = None


@define
class Report:
    name: str
    hits: int = 0
    traces: int = 0
    fallbacks: int = 0
    events: deque[Event] = Factory(lambda: deque(maxlen=_REMEMBERED_EVENTS))
    last: Program | None = None  # that served the last call, or was made by it
    build_last: Callable[[], None] | None = None  # set if the last call's program was left until a call needs it

    @property
    def calls(self) -> int:
        return self.hits + self.traces + self.fallbacks

    def last_program(self) -> Program | None:
        if self.build_last is not None:
            self.build_last()
        return self.last

    def stats(self) -> Stats:
        return Stats(self.calls, self.hits, self.traces, self.fallbacks)


def report_of(compiled: object) -> Report:
    """The report of what `compile` returned: a function, a method or a module."""
    report = getattr(compiled, "__sferic__", None)
    if not isinstance(report, Report):
        raise TypeError(f"expected something that sferic.compile returned, not a {type(compiled).__name__}")
    return report
