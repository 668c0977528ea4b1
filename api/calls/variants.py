"""One way to serve the calls that pass a set of guards: by a program, or eagerly."""

from __future__ import annotations

from typing import Any

from sferic import pipeline
from sferic.frontends.bytecode import Capture, Refusal
from sferic.options import Options
from sferic.report import Report
from sferic.runtime.entry import MISSED, Failure, make_entry
from sferic.runtime.misses import Miss


class _Probe(Miss):
    """Stops an entry once its guards have passed."""

    def __init__(self) -> None:
        super().__init__(Exception())


def _stop(*_: object) -> None:
    raise _Probe


class Variant:
    """Until it has a program, its entry returns a `Failure` that has passed every guard."""

    def __init__(self, captured: Capture, options: Options, report: Report, grad_enabled: bool) -> None:
        self.graph = captured.graph
        self.refusal: Refusal | None = captured.refusal
        self.program: pipeline.Program | None = None
        self.calls = 0  # that it has sent to eager
        self.misses = 0  # of its checks on data
        boundary = captured.boundary
        self.entry = make_entry(boundary, self.graph.inputs if self.graph else (), captured.examples, report)
        self.entry.link(_stop, None)
        self._settings = options, boundary.overlaps, grad_enabled, boundary.autocast

    def admits(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether the guards of a variant with no program hold."""
        failure: Failure = self.entry.call(args, kwargs)
        return failure.progress == MISSED

    def build(self) -> None:
        assert self.graph is not None
        options, overlaps, grad_enabled, autocast = self._settings
        self.program = pipeline.build(self.graph, options, overlaps, grad_enabled=grad_enabled, autocast=autocast)
        self.entry.link(self.program.run, self.program)
