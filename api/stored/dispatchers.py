"""All the variants of a compiled function: those of its dispatchers, of their segments, and of its child modules."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from types import CodeType
from typing import Any

from attrs import Factory, define, evolve, frozen

from sferic.dispatch import Dispatcher
from sferic.dispatch.splitting import dispatcher_of
from sferic.dispatch.variants import Args, CompiledVariant, Kwargs, RecordedVariant, first_to_fit
from sferic.frontends.bytecode import Opacity, OpaqueCall, Plan, Segment
from sferic.frontends.bytecode.segments import SplitCode
from sferic.frontends.guards.failures import Failure
from sferic.ir.errors import reraise_interruption, warn_or_raise
from sferic.report import LoadEvent, Report
from sferic.runtime import cache
from sferic.stored.fingerprints import Unstorable, code_digest
from sferic.stored.packing import collector_paused
from sferic.stored.references import Unresolved
from sferic.stored.variants import BoundGuards, StoredVariant, WaitingVariant, binaries_of, store


@frozen
class StoredSegment:
    reads: list[int]
    writes: list[int]
    variants: list[StoredVariant]


@frozen
class StoredSplit:
    """A function that leads to an opaque call."""

    barriers: frozenset[int]
    is_busy: bool  # a tensor op has run under it
    segments: dict[int, StoredSegment]  # by where they start


@frozen
class StoredDispatcher:
    variants: list[StoredVariant]
    is_split: bool = False
    accepted: Opacity = Opacity.UNKNOWN
    splits: dict[tuple[str, str], StoredSplit] = Factory(dict)  # by the name and the digest of their code


@frozen
class StoredReport:
    name: str
    dispatchers: list[StoredDispatcher]
    children: list[StoredReport]
    opaque_calls: list[OpaqueCall]


def _given(dispatcher: Dispatcher) -> dict[str, object]:
    return {"function": dispatcher.function, "report": dispatcher.report}


@define
class Saver:
    """It gathers the kernels of what it stores, and the reasons for what it can't."""

    binaries: dict[str, bytes] = Factory(dict)
    left_out: list[str] = Factory(list)
    variants: int = 0

    def report(self, report: Report) -> StoredReport:
        dispatchers = [
            self._dispatcher(each) if (each := alive()) else StoredDispatcher([]) for alive in report.dispatchers
        ]
        children = [self.report(child) for child in list(report.children)]
        if not report.dispatchers:  # a `Graph` needs no trace, and Dynamo keeps its own variants
            for _, program in report.programs():
                self.binaries |= binaries_of(program)
        if report.saved:
            self.binaries |= report.saved.file.binaries
            children += report.saved.children
        return StoredReport(report.name, dispatchers, children, list(report.opaque_calls))

    def _dispatcher(self, dispatcher: Dispatcher) -> StoredDispatcher:
        plan = dispatcher.plan
        splits = dict(plan.saved.splits) if isinstance(plan.saved, SavedPlan) else {}
        for split in list(plan.splits.values()):
            earlier = splits.get(key := _key(split.code.native))
            segments = dict(earlier.segments) if earlier else {}
            for (owner, start, _), (segment, serve) in list(plan.segments.items()):
                if owner is split:
                    variants = self._variants(dispatcher_of(serve))
                    segments[start] = StoredSegment(segment.reads, segment.writes, variants)
            splits[key] = StoredSplit(frozenset(split.barriers), id(split.code.native) in plan.busy, segments)
        return StoredDispatcher(self._variants(dispatcher), dispatcher.is_split, plan.accepted, splits)

    def _variants(self, dispatcher: Dispatcher) -> list[StoredVariant]:
        dispatcher.build_recorded()
        stored = []
        for variant in dispatcher.table.variants:
            source = variant.recorded if isinstance(variant, CompiledVariant) else variant
            if source is None or isinstance(source.guards, BoundGuards):  # it has come from a file
                continue
            try:
                stored.append(store(variant, _given(dispatcher), dispatcher.options, self.binaries))
            except Unstorable as error:
                self.left_out.append(f"a variant of {dispatcher.report.name}: {error}")
        stored += dispatcher.saved.current() if dispatcher.saved else []
        self.variants += len(stored)
        return stored


def _key(code: CodeType) -> tuple[str, str]:
    return code.co_qualname, code_digest(code)


# The other way. Each of these classes hands its part of the file to the object that it belongs to, once that exists.


@define
class LoadedFile:
    path: str
    binaries: dict[str, bytes]
    has_warned: bool = False

    def warn_once(self, problem: str) -> None:
        """It is no fallback, so `strict=True` doesn't make it an error."""
        if not self.has_warned:
            self.has_warned = True
            warn_or_raise(f"{self.path} is out of date: {problem}", "What it doesn't serve is traced as usual")


class SavedReport:
    def __init__(self, stored: StoredReport, file: LoadedFile) -> None:
        self.stored, self.file = stored, file
        self.children = list(stored.children)  # those that haven't been met yet

    def join(self, report: Report) -> None:
        report.saved = self
        report.opaque_calls += self.stored.opaque_calls
        for position, alive in enumerate(report.dispatchers):
            if dispatcher := alive():
                self.attach(dispatcher, position)

    def attach(self, dispatcher: Dispatcher, position: int) -> None:
        if position < len(self.stored.dispatchers):
            stored, plan = self.stored.dispatchers[position], dispatcher.plan
            dispatcher.saved = SavedVariants(stored.variants, self.file)
            dispatcher.is_split = stored.is_split
            plan.accepted = max(plan.accepted, stored.accepted)
            if stored.splits:
                plan.saved = saved = SavedPlan(stored.splits, self.file)
                plan.compile_segment = functools.partial(saved.compile_segment, plan.compile_segment)

    def join_child(self, child: Report) -> None:
        """Children of one name are met in the order in which they were saved. If not, their guards say so."""
        at = next((at for at, stored in enumerate(self.children) if stored.name == child.name), None)
        if at is not None:
            SavedReport(self.children.pop(at), self.file).join(child)


class SavedPlan:
    def __init__(self, splits: dict[tuple[str, str], StoredSplit], file: LoadedFile) -> None:
        self.splits, self.file = dict(splits), file
        self._busy = {name for (name, _), split in splits.items() if split.is_busy}

    def may_be_busy(self, code: CodeType) -> bool:
        return code.co_qualname in self._busy

    def restore(self, plan: Plan, split: SplitCode) -> None:
        code = split.code.native
        if stored := self.splits.get(_key(code)):
            split.mark(stored.barriers)
            plan.busy.update([id(code)] * stored.is_busy)
        elif self.may_be_busy(code):
            self.file.warn_once(f"the code of {code.co_qualname} has changed")

    def compile_segment(self, compile_: Callable[[Plan, Segment], Any], plan: Plan, segment: Segment) -> Any:
        serve, key = compile_(plan, segment), _key(segment.split.code.native)
        split = self.splits.get(key)
        if split and (stored := split.segments.get(segment.start)):
            # It was traced when there were fewer barriers, and so may take more variables than it would now.
            segment.reads, segment.writes = stored.reads, stored.writes
            segment.labels = [segment.split.code.slots[slot] for slot in stored.reads]
            dispatcher_of(serve).saved = SavedVariants(stored.variants, self.file)
            others = {start: other for start, other in split.segments.items() if other is not stored}
            self.splits[key] = evolve(split, segments=others)
        return serve


class SavedVariants:
    """One dispatcher's stored variants. Each moves into its table in the first call that it fits."""

    def __init__(self, stored: list[StoredVariant], file: LoadedFile) -> None:
        self.file = file
        self.waiting = [WaitingVariant(variant) for variant in stored]
        self.admitted: list[StoredVariant] = []

    def current(self) -> list[StoredVariant]:
        """Those that aren't known to be out of date."""
        return [*self.admitted, *(waiting.stored for waiting in self.waiting)]

    def admit(self, dispatcher: Dispatcher, args: Args, kwargs: Kwargs, tried: object, failed: list[Failure]) -> bool:
        """Whether the table has a new variant for this call. If not, the guards that it fails join `failed`."""
        table = dispatcher.table
        if not self.waiting and table.entries is tried:
            return False
        with table, cache.providing(self.file.binaries), collector_paused():
            if table.entries is not tried:  # another thread has just added one
                return True
            if first_to_fit(table.variants, args, kwargs, []):
                return False
            start, misfits = time.perf_counter(), []
            for waiting in self.waiting:
                outcome = self._bind(waiting, dispatcher, args, kwargs)
                if isinstance(outcome, BoundGuards):
                    self._add(waiting, outcome, dispatcher, start)
                    return True
                misfits += [(waiting.stored, outcome)] if outcome else []
        failed += [each if isinstance(each, Failure) else Failure(each.__str__, 0) for _, each in misfits]
        if problem := self._problem(misfits, is_unused=not (self.admitted or dispatcher.is_split)):
            self.file.warn_once(problem)
        return False

    def _bind(
        self, waiting: WaitingVariant, dispatcher: Dispatcher, args: Args, kwargs: Kwargs
    ) -> BoundGuards | Failure | Unresolved | None:
        try:
            return waiting.bind(_given(dispatcher), args, kwargs)
        except Unresolved as error:
            if error.is_change and not error.is_argument:
                self.waiting = [other for other in self.waiting if other is not waiting]
            return error.with_traceback(None)
        except Exception as error:  # a user's class, say, no longer takes the value that was stored
            reraise_interruption(error)
            return Unresolved(f"a variant can't be restored ({type(error).__name__}: {error})", True)

    def _add(self, waiting: WaitingVariant, guards: BoundGuards, dispatcher: Dispatcher, start: float) -> None:
        report, event = dispatcher.report, LoadEvent(f"from {self.file.path}")
        variant = waiting.variant(guards, dispatcher.options, event)
        event.seconds = time.perf_counter() - start - sum(event.program.seconds.values() if event.program else ())
        self.waiting = [other for other in self.waiting if other is not waiting]
        self.admitted.insert(0, waiting.stored)
        dispatcher.table.add(variant)
        report.events.append((report.next_call, event))
        if isinstance(variant, RecordedVariant):
            dispatcher.build_recorded(variant)

    @staticmethod
    def _problem(misfits: list[tuple[StoredVariant, Any]], is_unused: bool) -> str | None:
        """What has changed since the file was saved. A call that is merely of a new kind needs no warning."""
        unresolved = [each for _, each in misfits if isinstance(each, Unresolved)]
        if changes := [each for each in unresolved if each.is_change]:
            return str(changes[0])
        failures = [(stored, each) for stored, each in misfits if isinstance(each, Failure)]
        if is_unused and failures:
            stored, nearest = max(failures, key=lambda pair: pair[1].progress)
            return str(nearest) if nearest.progress in stored.settled else None
        return next((str(each) for each in unresolved if is_unused and not each.is_argument), None)
