"""One way to serve the calls that pass a set of guards: by a program, or eagerly."""

from __future__ import annotations

from typing import Any

from attrs import evolve

from sferic import pipeline
from sferic.frontends._torch import READ_BY_PASSES
from sferic.frontends.bytecode import Capture, Refusal
from sferic.frontends.guards.boundary import GuardKind
from sferic.frontends.guards.entry import MISSED, EntryCall, Failure, make_entry
from sferic.frontends.guards.paths import CallResult
from sferic.ir.errors import Miss
from sferic.options import Options
from sferic.report import Event, Report


class _Probe(Miss):
    """Stops an entry once its guards have passed."""

    def __init__(self) -> None:
        super().__init__(Exception())


def _stop(*_: object) -> None:
    raise _Probe


class Variant:
    """It has a graph, which is built into a program when it is needed, or a refusal."""

    def __init__(self, captured: Capture, options: Options, report: Report, grad_enabled: bool) -> None:
        self.graph = captured.graph
        self.refusal: Refusal | None = captured.refusal
        self.program: pipeline.Program | None = None
        self.call: EntryCall | None = None  # once there is a program
        self.calls = 0  # that it has sent to eager
        boundary = captured.boundary
        self.entry = make_entry(boundary, self.graph.inputs if self.graph else (), captured.examples, report)
        self._probe = self.entry.linked(_stop, None)
        self._switches = {
            guard.path.function: guard.expected
            for guard in boundary.guards
            if guard.kind is GuardKind.EQUALS
            and type(guard.path) is CallResult
            and guard.path.function in READ_BY_PASSES
        }
        self._report = report
        self._event: Event | None = None
        self._settings = options, boundary.overlaps, grad_enabled, boundary.autocast

    def objection(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Failure | None:
        """The guard that a call fails, if any."""
        failure: Failure = self._probe(args, kwargs)
        return None if failure.progress == MISSED else failure

    def note(self, event: Event) -> Event:
        """Remember the event of its trace, which a later build completes."""
        self._event = event
        return event

    def build(self) -> None:
        """Build it, unless torch's switches have changed since the trace. Then that waits for a call that fits."""
        assert self.graph is not None
        if any(getter() != value for getter, value in self._switches.items()):
            return
        options, overlaps, grad_enabled, autocast = self._settings
        program = pipeline.build(self.graph, options, overlaps, grad_enabled=grad_enabled, autocast=autocast)
        self.call = self.entry.linked(program.run, program)
        self.program = program
        events = self._report.events
        for position, event in enumerate(list(events)):
            if event is self._event:
                events[position] = evolve(event, program=program)
