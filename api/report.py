"""The record of how a compiled function's calls were served, for `stats`, `graphs` and `explain`."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from attrs import Factory, define, frozen

from sferic.ir.errors import warn_or_raise
from sferic.options import Options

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


@define(eq=False)
class TraceEvent:
    """A call was recorded."""

    reason: str  # why no earlier program served it
    seconds: float = 0.0  # spent interpreting and recording
    program: Program | None = None  # filled in when the graph is built, which may be in a later call


@frozen
class FallbackEvent:
    """A call, or a part of one, ran without compiled code."""

    reason: str
    where: Source | None = None
    remedy: str = "It runs eagerly"
    verdict: str = " can't be compiled"  # in the warning, what follows the function's name


@define
class Report:
    """Each call's outcome is recorded by one method here. For speed, generated code sets `hits` and `last` itself."""

    name: str
    options: Options
    hits: int = 0
    traces: int = 0
    fallbacks: int = 0
    # Each with the number of its call.
    events: deque[tuple[int, TraceEvent | FallbackEvent]] = Factory(lambda: deque(maxlen=_REMEMBERED_EVENTS))
    warned: set[Hashable] = Factory(set)  # the keys of the fallbacks that have had their warning
    last: Program | None = None  # that served the last call, or was made by it
    _unbuilt: tuple[int, TraceEvent, Callable[[], None]] | None = None  # a call, its trace, and how to build that

    @property
    def calls(self) -> int:
        return self.hits + self.traces + self.fallbacks

    def stats(self) -> Stats:
        return Stats(self.calls, self.hits, self.traces, self.fallbacks)

    def last_program(self) -> Program | None:
        if self._unbuilt is not None:
            call, event, build = self._unbuilt
            if call == self.calls:
                build()
                self.last = event.program
        return self.last

    def record_hit(self) -> None:
        self.hits += 1

    def record_trace(self, event: TraceEvent, build: Callable[[], None] | None) -> None:
        """If the event has no program yet, `build` makes it for whoever asks to see it before the next call."""
        self.traces += 1
        self.last = event.program
        self._unbuilt = (self.calls, event, build) if build and not event.program else None
        self.events.append((self.calls, event))

    def record_failed_trace(self) -> None:
        """The user's code raised while it was traced."""
        self.traces += 1

    def record_fallback(self, event: FallbackEvent | None, key: Hashable = None) -> None:
        self.fallbacks += 1
        self.last = None
        if event:
            self.warn_once(event, key)

    def run_fallback(self, eager: Callable[[], Any], event: FallbackEvent, key: Hashable = None) -> Any:
        """Record a fallback that may raise. Its own error then says more than our warning would."""
        try:
            result = eager()
        except BaseException:
            self.record_fallback(None)
            raise
        self.record_fallback(event, key)
        return result

    def record_parts(self, parts: Report, before: Stats) -> None:
        """Record a call that ran several graphs, which `parts` has counted since `before`. The worst one decides."""
        self.last = parts.last
        if parts.fallbacks > before.fallbacks:
            self.fallbacks += 1
        elif parts.traces > before.traces:
            self.traces += 1
        else:
            self.hits += 1

    def warn_once(self, event: FallbackEvent, key: Hashable = None) -> None:
        """Warn once for each key, which by default is the reason. Under `strict=True`, raise every time."""
        key = key or event.reason
        if key not in self.warned or self.options.strict:
            self.warned.add(key)
            self.events.append((self.calls, event))
            place = f" at {event.where}" if event.where else ""
            warn_or_raise(f"{self.name}{event.verdict}{place}: {event.reason}", event.remedy, self.options.strict)


def report_of(compiled: object) -> Report:
    """The report of what `compile` returned: a function, a method or a module."""
    report = getattr(compiled, "__sferic__", None)
    if not isinstance(report, Report):
        raise TypeError(f"expected something that sferic.compile returned, not a {type(compiled).__name__}")
    return report
