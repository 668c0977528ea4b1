"""The record of how a compiled function's calls were served, for `stats`, `graphs` and `explain`."""

from __future__ import annotations

import inspect
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from types import FunctionType
from typing import TYPE_CHECKING, Any

from attrs import Factory, define, frozen

from sferic.frontends.bytecode.frames import is_library, is_users
from sferic.ir.errors import SfericError, warn_or_raise
from sferic.ir.graph import Source
from sferic.options import Options

if TYPE_CHECKING:
    from sferic.dispatch import Dispatcher
    from sferic.frontends.bytecode import OpaqueCall
    from sferic.pipeline import Program
    from sferic.stored.dispatchers import SavedReport

SEALED = "it is sealed, and no variant fits the call"
_REMEMBERED_EVENTS = 100


@frozen
class Stats:
    """Each call is a hit (compiled code served it), a trace (it ran eagerly, and was recorded) or a fallback.

    The calls of the modules that are compiled under a fallback, or under a module's method, count too.
    """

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
    build: Callable[[], None] | None = None  # builds it now, for whoever asks to see it


class LoadEvent(TraceEvent):
    """A saved variant has met its first call. `reason` says where it is from."""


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
    opaque_calls: list[OpaqueCall] = Factory(list)
    last: Program | None = None  # that served the last call, or was made by it
    children: list[Report] = Factory(list)  # of the modules that are compiled under its fallbacks and methods
    dispatchers: list[weakref.ref[Dispatcher]] = Factory(list)  # those that count their calls here
    saved: SavedReport | None = None  # its part of the file, if it was loaded
    is_sealed: bool = False
    _streak: tuple[int, int] = (0, 0)  # the latest call that fell back, and how many had done so in a row
    _unbuilt: tuple[int, TraceEvent, Callable[[], None]] | None = None  # a call, its trace, and how to build that

    @property
    def calls(self) -> int:
        return self.hits + self.traces + self.fallbacks

    @property
    def next_call(self) -> int:
        """The number of the call that is under way."""
        return self.calls + 1

    @property
    def may_trace(self) -> bool:
        return not self.is_sealed

    @property
    def fallbacks_in_a_row(self) -> int:
        call, length = self._streak
        return length if call == self.hits + self.traces + self.fallbacks else 0

    def stats(self) -> Stats:
        parts = [(part.calls, part.hits, part.traces, part.fallbacks) for part in self.family()]
        return Stats(*map(sum, zip(*parts, strict=True)))

    def family(self) -> Iterator[Report]:
        """This report, and those of its children at any depth."""
        yield self
        for child in list(self.children):
            yield from child.family()

    def for_child(self, name: str) -> Report:
        self.children.append(child := Report(name, self.options, warned=self.warned, is_sealed=self.is_sealed))
        if self.saved:
            self.saved.join_child(child)
        return child

    def add_dispatcher(self, dispatcher: Dispatcher) -> None:
        self.dispatchers.append(weakref.ref(dispatcher))
        if self.saved:
            self.saved.attach(dispatcher, len(self.dispatchers) - 1)

    def last_program(self) -> Program | None:
        if self._unbuilt is not None:
            call, event, build = self._unbuilt
            if call == self.calls:
                build()
                self.last = event.program
        return self.last

    def programs(self) -> list[tuple[int, Program]]:
        """The program of each trace that is remembered, and of the last call, each with the number of its call."""
        found = []
        for call, event in list(self.events):
            if isinstance(event, TraceEvent):
                if event.program is None and event.build:
                    event.build()
                if event.program:
                    found.append((call, event.program))
        last = self.last_program()
        return found if last is None or any(last is program for _, program in found) else [*found, (self.calls, last)]

    def record_hit(self) -> None:
        self.hits += 1

    def record_trace(self, event: TraceEvent, build: Callable[[], None] | None) -> None:
        """If the event has no program yet, `build` makes it for whoever asks to see it before the next call."""
        self.traces += 1
        self.last, event.build = event.program, build
        self._unbuilt = (self.calls, event, build) if build and not event.program else None
        self.events.append((self.calls, event))

    def record_failed_trace(self) -> None:
        """The user's code raised while it was traced."""
        self.traces += 1

    def record_fallback(self, event: FallbackEvent | None, key: Hashable = None) -> None:
        self._streak = self.calls + 1, self.fallbacks_in_a_row + 1
        self.fallbacks += 1
        self.last = None
        if event and self.options.transforms:
            self.events.append((self.calls, event))
            raise self.passes_error(event)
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

    def would_tell(self, key: Hashable) -> bool:
        """Whether a fallback with this key would warn or raise."""
        return key not in self.warned or self.options.strict or bool(self.options.transforms)

    def passes_error(self, event: FallbackEvent) -> SfericError:
        """Eager code lacks the user's passes, so its result is no substitute."""
        place = f" at {event.where}" if event.where else ""
        return SfericError(f"the passes in `transforms` can't be applied to {self.name}{place}: {event.reason}")

    def warn_once(self, event: FallbackEvent, key: Hashable = None) -> None:
        """Warn once for each key, which by default is the reason. Under `strict=True`, raise every time."""
        key = key or event.reason
        if key not in self.warned or self.options.strict:
            self.warned.add(key)
            self.events.append((self.calls, event))
            place = f" at {event.where}" if event.where else ""
            warn_or_raise(f"{self.name}{event.verdict}{place}: {event.reason}", event.remedy, self.options.strict)


def users_place(where: Source | None, function: object = None) -> Source | None:
    """The line to show for what happened at `where`, in `function`: that line, its definition, or its caller's line.

    If the whole program is an installed package, no line is known to be the user's. Then any will do but torch's.
    """
    places = [where] if where else []
    if isinstance(function, FunctionType):
        places.append(Source(function.__code__.co_filename, function.__code__.co_firstlineno))
    stack = traceback.walk_stack(inspect.currentframe().f_back)  # type: ignore[union-attr]
    places += [Source(frame.f_code.co_filename, line) for frame, line in stack]
    ranked = [place for place in places if is_users(place.file)] or [p for p in places if not is_library(p.file)]
    return ranked[0] if ranked else None


def report_of(compiled: object) -> Report:
    """The report of what `compile` returned: a function, a method or a module."""
    report = getattr(compiled, "__sferic__", None)
    if not isinstance(report, Report):
        raise TypeError(f"expected something that sferic.compile returned, not a {type(compiled).__name__}")
    return report
