"""Serving a function that makes opaque calls: each segment has a dispatcher, and the call has one outcome."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from attrs import define, field

from sferic.dispatch.variants import Args, Kwargs
from sferic.frontends.bytecode import UNCOMPILED, Driver, Opacity, Plan, Segment
from sferic.report import FallbackEvent, Report, users_place
from sferic.runtime._torch import active_checkpoint

if TYPE_CHECKING:
    from sferic.dispatch import Dispatcher


@define
class SegmentReport(Report):
    """It counts one segment's calls, and adds its events to the function's."""

    whole: Report = field(kw_only=True)
    warning: tuple[FallbackEvent, Hashable] | None = None

    @property
    def calls(self) -> int:
        return self.whole.calls + 1

    @property
    def next_call(self) -> int:
        return self.whole.next_call

    @property
    def may_trace(self) -> bool:
        return self.whole.may_trace

    def run_fallback(self, eager: Callable[[], Any], event: FallbackEvent, key: Hashable = None) -> Any:
        self.warn_once(event, key)
        return eager()

    def warn_once(self, event: FallbackEvent, key: Hashable = None) -> None:
        """It waits for the end of the call. An error raised now would reach the handlers of a frame that is behind."""
        self.warning = event, key


def make_plan(report: Report, dispatcher_class: type[Dispatcher]) -> Plan:
    def compile_segment(plan: Plan, segment: Segment) -> Callable[[Driver, Args], Any]:
        own = SegmentReport(report.name, report.options, events=report.events, warned=report.warned, whole=report)
        dispatcher = dispatcher_class(segment, own, plan=plan)

        def serve(driver: Driver, args: Args) -> Any:
            if active_checkpoint():  # it runs its function again, natively, and needs the same tensors saved
                return UNCOMPILED
            fallbacks = own.fallbacks
            result, entry = dispatcher.serve(args, {}, dispatcher.table.entries, [])
            segment.traces_in_a_row = 0 if entry else segment.traces_in_a_row + 1
            if entry is None:
                driver.traced = True
                driver.fell_back |= result is UNCOMPILED or own.fallbacks > fallbacks
                driver.warning, own.warning = own.warning or driver.warning, None
            driver.program = own.last or driver.program
            return result

        vars(serve)["dispatcher"] = dispatcher
        return serve

    options = report.options
    # A user's pass must apply to every op, and a barrier's ops run in eager.
    accepted = Opacity.NEVER if options.transforms else Opacity.REQUIRED if options.strict else Opacity.UNKNOWN
    return Plan(compile_segment, accepted, report.opaque_calls)


def dispatcher_of(serve: Callable[..., Any]) -> Dispatcher:
    """The dispatcher behind the function that serves a segment."""
    dispatcher: Dispatcher = vars(serve)["dispatcher"]
    return dispatcher


def run_split(function: Callable[..., Any], plan: Plan, report: Report, args: Args, kwargs: Kwargs) -> Any:
    """The call is a hit if compiled code has served all its segments."""
    driver = Driver(plan)
    try:
        result = driver.run(function, args, kwargs)
    finally:
        if driver.fell_back:
            report.record_fallback(None)
        elif driver.traced:
            report.traces += 1
            plan.place(users_place(None, function))
        else:
            report.hits += 1
        report.last = driver.program
    if driver.warning:
        report.warn_once(*driver.warning)
    return result
