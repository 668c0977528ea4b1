"""Deciding how each call of a compiled function is served: by a compiled variant, by a new trace, or eagerly.

- `variants.py` holds what the traces have left, and `frozen_wrappers.py` guards a subclass's frozen weights.
- `dynamic.py` says what a new trace leaves symbolic, and `retraces.py` why it was needed.
- `splitting.py` serves a function that makes opaque calls, and `children.py` the modules under a fallback.
- `optimizers.py` steps an optimizer whose gradients come and go.
"""

from __future__ import annotations

import logging
import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from sys import modules
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from attrs import evolve
from torch import is_grad_enabled
from torch.compiler import is_dynamo_compiling

from sferic.dispatch import retraces
from sferic.dispatch.children import Children
from sferic.dispatch.dynamic import DynamicPolicy
from sferic.dispatch.frozen_wrappers import watching_wrappers
from sferic.dispatch.splitting import make_plan, run_split
from sferic.dispatch.variants import (
    RETRIES,
    Args,
    Kwargs,
    RecordedVariant,
    RefusedVariant,
    UnbuildableVariant,
    VariantGuards,
    VariantTable,
    first_to_fit,
)
from sferic.executors.cpu.native.memory import pool
from sferic.frontends import bytecode
from sferic.frontends._torch.callables import call_module
from sferic.frontends._torch.compiler import (
    DYNAMO_FRAMES,
    call_without_dynamo,
    dynamo_frame_callback,
    is_eager_forced,
    run_at_trace_time,
    wants_whole_graph,
)
from sferic.frontends.bytecode import Opacity, Plan, Refusal, calls
from sferic.frontends.bytecode.calls import rule
from sferic.frontends.bytecode.global_state import unsupported_state
from sferic.frontends.guards.entry import EntryCall
from sferic.frontends.guards.failures import MISSED, Failure
from sferic.ir._torch import missing_names, saved_tensor_hooks, skip_dynamo, why_unusable
from sferic.ir.errors import SfericError, reraise_interruption, summary, warn_or_raise
from sferic.ir.ops.backward import goes_backward
from sferic.options import is_disabled
from sferic.registry.executor import ExecutorError
from sferic.report import SEALED, FallbackEvent, Report, TraceEvent, users_place
from sferic.runtime._torch import active_checkpoint
from sferic.runtime.autograd.checkpoints import checkpoint_log, recompute_eagerly
from sferic.stored import programs

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter
    from sferic.stored.dispatchers import SavedVariants

MAX_MISSES = 2  # past that limit, how many variants one call may run in part before it runs eagerly
MAX_FAULTS = 3  # errors of Sferic's own, after which a function is traced no more
MAX_SET_UPS = 3  # after so many traces in a row that take a lock, it is no lazy set-up
MAX_DEPTH = 10  # levels of child modules that are compiled under a fallback; each takes more stack than eager
MAX_SEARCHES = 64  # past the limit on traces, after so many calls in a row that no variant takes...
SEARCH_SPACING = 16  # ...only one call in so many tries them all
SLOW_TRACE_SECONDS = 1.0  # a refusal that took longer skips its first retry

Entries: TypeAlias = tuple[EntryCall, ...]
Served: TypeAlias = tuple[Any, EntryCall | None]  # a result, and the entry that gave it

_log = logging.getLogger("sferic")


def dispatching(function: Callable[..., Any], report: Report) -> Callable[..., Any]:
    """A Python function that stands for `function`. It tries the first variant itself, so that a hit costs least."""
    dispatcher = Dispatcher(function, report)
    table, has_passes = dispatcher.table, bool(report.options.transforms)
    if is_disabled():
        return lambda *args, **kwargs: function(*args, **kwargs)
    if missing_names:
        return lambda *args, **kwargs: dispatcher(*args, **kwargs)

    @skip_dynamo
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or dynamo_frame_callback():
            return call_under_dynamo(this(), function, report.name, has_passes, args, kwargs)
        if DYNAMO_FRAMES in modules and is_eager_forced():
            return function(*args, **kwargs)
        if saved_tensor_hooks(True) and is_grad_enabled() and (log := checkpoint_log(dispatcher)) is not None:
            return dispatcher.serve_in_checkpoint(log, args, kwargs)
        entries = table.entries
        if not entries:
            return dispatcher.serve(args, kwargs, entries, [])[0]
        result = entries[0](args, kwargs)
        return dispatcher.serve(args, kwargs, entries, [result])[0] if type(result) is Failure else result

    this = weakref.ref(compiled)  # a cycle would keep the programs until the collector runs
    vars(compiled).update(__sferic__=report, __wrapped__=function)
    return compiled


class Dispatcher:
    """Serves the calls of one function. Read it from `serve`."""

    def __init__(self, function: Callable[..., Any], report: Report, depth: int = 0, plan: Plan | None = None) -> None:
        self.function = function
        self.report = report
        self.options = report.options
        self.table = VariantTable()
        self.policy = DynamicPolicy(self.options.dynamic)
        self.traces = 0  # that count towards `max_traces`
        self.set_ups = 0  # the traces in a row that looked like lazy set-up
        self.faults: list[Refusal] = []
        self.depth = depth  # how many modules above this one have fallen back
        self.children = Children({}, races=True)
        self.is_segment = plan is not None  # of the function whose plan that is
        self.plan = plan or make_plan(report, Dispatcher)
        self.is_split = False  # whatever its variants don't serve is run in segments
        self.has_met_opaque_call = False
        self.limit: Refusal | None = None  # once a call has met the limit on traces
        self.saved: SavedVariants | None = None  # from a file
        report.add_dispatcher(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.serve(args, kwargs, self.table.entries, [])[0]

    def serve(self, args: Args, kwargs: Kwargs, entries: Entries, failures: list[Failure]) -> Served:
        """Try the compiled variants in turn. `failures` holds the answers of the first few, if they have been tried."""
        if self.limit and (misses := self.report.fallbacks_in_a_row) > MAX_SEARCHES and misses % SEARCH_SPACING:
            return self._fall_back(self.limit, args, kwargs), None
        for entry in entries[len(failures) :]:
            result = entry(args, kwargs)
            if type(result) is not Failure:
                if any(failure.progress == MISSED for failure in failures):  # those ran in part, which is costly
                    self.table.promote(entry)
                return result, entry
            failures.append(result)
        return self._serve_uncompiled(args, kwargs, entries, failures)

    def serve_in_checkpoint(self, log: list[Any] | Iterator[Any], args: Args, kwargs: Kwargs) -> Any:
        """A checkpoint recomputes a call, and needs it to save the same tensors, so it must go the same way."""
        if isinstance(log, list):
            result, entry = self.serve(args, kwargs, self.table.entries, [])
            log.append(entry)
            return result
        entry = next(log, None)
        if entry is not None and type(result := entry(args, kwargs)) is not Failure:
            return result
        return recompute_eagerly(self.function, args, kwargs)

    def _serve_uncompiled(self, args: Args, kwargs: Kwargs, tried: Entries, failures: list[Failure]) -> Served:
        """No compiled variant takes the call: build one that fits, trace, or fall back."""
        for failure in failures:
            if failure.error is not None:
                return self._repeat_after_op_error(failure.error, args, kwargs), None
        if self.saved and self.saved.admit(self, args, kwargs, tried, failures):
            return self.serve(args, kwargs, self.table.entries, [])
        if self.is_split and self.plan.accepted is not Opacity.NEVER and not _why_nothing_can_be_traced():
            if self.plan.refusal:
                return self._fall_back(self.plan.refusal, args, kwargs), None
            if active_checkpoint():
                refusal = Refusal("it makes an opaque call, and a checkpoint around it will run it again", None)
                return self._fall_back(refusal, args, kwargs, alone=True), None
            return run_split(self.function, self.plan, self.report, args, kwargs), None
        table = self.table
        variants = table.variants
        variant = first_to_fit(variants, args, kwargs, failures)
        if isinstance(variant, UnbuildableVariant):
            return self._fall_back(variant.refusal, args, kwargs), None
        if isinstance(variant, RefusedVariant) and not (variant.calls in variant.retries and self.report.may_trace):
            variant.calls += 1
            return self._fall_back(variant.refusal, args, kwargs), None
        if reason := _why_nothing_can_be_traced():
            return self._fall_back(Refusal(reason, None), args, kwargs, alone=True), None
        nearest = max(failures, key=lambda failure: failure.progress, default=None)
        match variant:
            case RecordedVariant() if bytecode.has_stack_room():
                with table:
                    self._build(variant)
            case _ if len(self.faults) >= MAX_FAULTS:
                return self._fall_back(self.faults[0], args, kwargs), None
            case _ if self.traces >= self.options.max_traces:
                missed = [entry for entry, failure in zip(tried, failures, strict=False) if failure.progress == MISSED]
                return self._fall_back_past_limit(nearest, missed, args, kwargs), None
            case _ if not self.report.may_trace:
                return self._fall_back_sealed(nearest, args, kwargs), None
            case _ if not bytecode.has_stack_room():
                refusal = Refusal("it is called too near to Python's recursion limit", None)
                return self._fall_back(refusal, args, kwargs, alone=True), None
            case RefusedVariant() | None:
                with table:
                    if table.entries is tried and table.variants is variants:  # or another thread has just traced
                        return self._trace(args, kwargs, nearest, variant)
        return self.serve(args, kwargs, table.entries, [])

    def _trace(self, args: Args, kwargs: Kwargs, nearest: Failure | None, retried: RefusedVariant | None) -> Served:
        """Run the call in the interpreter, and keep what that records. Hold the table's lock."""
        report, grad_enabled, start = self.report, is_grad_enabled(), time.perf_counter()
        reason = retraces.reason_for(nearest, args, kwargs, self.policy, is_first=not report.calls)
        if self.is_segment and not nearest:
            reason = "it is the first to reach a segment"
        _log.info("tracing %s: %s", report.name, reason)
        self.policy.predict_changes(args, kwargs)
        if retried:
            retried.calls += 1
        pool.release()  # a trace takes eager's memory, which would come on top
        try:
            rehearse = bool(self.options.transforms)
            captured = bytecode.capture(
                self.function, args, kwargs, self.policy, report.name, report, rehearse, self.plan
            )
        except bytecode.Repeatable as error:
            captured, raised = None, str(error)
        except BaseException:
            report.record_failed_trace()
            raise
        if captured is None:
            return self._repeat_after_trace_error(raised, args, kwargs), None
        event = TraceEvent(reason, time.perf_counter() - start)
        captured = watching_wrappers(captured) if self.options.freeze else captured
        if captured.is_cut and self.is_segment:
            return captured.result, None
        try:
            guards = VariantGuards(captured, report)
        except Exception as error:
            reraise_interruption(error)
            _log.debug("writing the guards of %s failed", report.name, exc_info=error)
            self._record_fault(f"its guards can't be written ({summary(error)})")
            return captured.result, None
        # A call that changes what its own guards read, as lazy set-up does, may never come again.
        will_recur = guards.failure(args, kwargs) is None
        if self._splits(captured, will_recur):
            report.record_trace(event, None)
            return captured.result, None
        self.traces += not retried
        refusal, build_later = captured.refusal if will_recur or rehearse or not captured.is_tentative else None, None
        if graph := captured.graph:
            is_wanted = will_recur or rehearse or self.options.strict or self.options.check
            get_graph = (lambda: graph) if is_wanted else programs.set_aside(graph)
            recorded = RecordedVariant(guards, get_graph, captured.boundary, event, grad_enabled)
            self.table.add(recorded, instead_of=retried)
            if is_wanted:
                refusal = self._build(recorded)
            build_later = partial(_build_for_display, weakref.ref(self), weakref.ref(recorded))
        elif refusal and not refusal.transient and not retried:
            self.table.add(RefusedVariant(guards, refusal, RETRIES[event.seconds > SLOW_TRACE_SECONDS :]))
        if refusal:
            self._record_fallback(refusal if will_recur else evolve(refusal, transient=True))
        else:
            report.record_trace(event, build_later)
            retraces.warn_if_wasteful(report, self.traces, reason)
        return self._serve_rehearsed(args, kwargs) if rehearse else (captured.result, None)

    def _splits(self, captured: bytecode.CapturedCall, will_recur: bool) -> bool:
        """Whether the trace has met an opaque call. One that belongs to lazy set-up leaves the function whole."""
        refusal = captured.refusal
        self.set_ups = self.set_ups + 1 if captured.is_tentative else 0
        will_recur |= self.set_ups > MAX_SET_UPS
        if refusal and captured.is_tentative and will_recur and refusal.opacity >= self.plan.accepted:
            self.plan.note(refusal.reason, refusal.where)
        elif not captured.is_cut:
            return False
        self.plan.place(users_place(None, self.function))
        self.is_split |= will_recur or self.has_met_opaque_call
        self.has_met_opaque_call = True
        return True

    def _serve_rehearsed(self, args: Args, kwargs: Kwargs) -> Served:
        """The trace was taken back, since it lacks the user's passes. Its program makes the call."""
        entry = self.table.entries[0]
        if type(result := entry(args, kwargs)) is not Failure:
            self.report.hits -= 1  # the call has been counted as a trace
            return result, entry
        self.table.evict([entry])
        self.traces -= 1
        if result.error is not None:
            problem = f"with them, an op raises {type(result.error).__name__}: {result.error}"
        elif result.progress == MISSED:
            problem = f"with them, the data takes another branch than it does in eager, where {result}"
        else:
            problem = f"its trace can't be taken back, since {result}"
        raise self.report.passes_error(self._event(Refusal(problem, None))) from result.error

    def build_recorded(self, *variants: RecordedVariant) -> None:
        """Build these variants, or all that wait for that."""
        with self.table:
            for variant in variants or self.table.variants:
                if isinstance(variant, RecordedVariant):
                    self._build(variant)

    def _build(self, variant: RecordedVariant) -> Refusal | None:
        """Put a compiled variant in its place, or give the reason why there can be none. Hold the table's lock."""
        try:
            if variant in self.table.variants:  # or another thread has just built it
                self.table.replace(variant, variant.build(self.options))
            return None
        except Exception as error:
            reraise_interruption(error)
            if (self.options.strict or self.options.transforms) and isinstance(error, SfericError):
                self.table.remove(variant)
                raise
            _log.debug("compiling %s failed", self.report.name, exc_info=error)
            refusal = Refusal(f"its graph can't be compiled ({summary(error)})", None)
            if goes_backward(variant.graph) and self.plan.accepted <= Opacity.UNKNOWN:  # the parts around it may be
                self.plan.why_backward_is_opaque = refusal.reason
                self.table.remove(variant)
                return None
            self.table.replace(variant, UnbuildableVariant(variant.guards, refusal))
            return refusal

    def _repeat_after_trace_error(self, raised: str, args: Args, kwargs: Kwargs) -> Any:
        """Let Python raise the error itself, with real frames for a debugger. If it doesn't, the fault was ours."""
        try:
            result = self.function(*args, **kwargs)
        except BaseException:
            self.report.record_failed_trace()
            raise
        self._record_fault(f"the interpreter raised an error that Python doesn't ({raised})")
        return result

    def _repeat_after_op_error(self, error: Exception, args: Args, kwargs: Kwargs) -> Any:
        """An op of a program raised. Eager raises that at the user's own line, or lets the user's handler have it."""
        culprit = "" if isinstance(error, ExecutorError) else f"an op raised {type(error).__name__}: "
        event = self._event(Refusal(f"{culprit}{error}", None, transient=True))
        return self.report.run_fallback(partial(self.function, *args, **kwargs), event, key=type(error).__qualname__)

    def _fall_back_past_limit(
        self, nearest: Failure | None, missed: list[EntryCall], args: Args, kwargs: Kwargs
    ) -> Any:
        if wasteful := missed[MAX_MISSES:]:
            self.table.evict(wasteful)
        if self.limit is None or self.options.strict:
            cause = retraces.reason_for(nearest, args, kwargs, self.policy) if nearest else "its state keeps changing"
            self.limit = Refusal(
                f"it has been traced {self.traces} times, the limit that `max_traces` sets, and {cause}", None
            )
        return self._fall_back(self.limit, args, kwargs)

    def _fall_back_sealed(self, nearest: Failure | None, args: Args, kwargs: Kwargs) -> Any:
        is_told = self.report.would_tell(SEALED)
        event = (
            FallbackEvent(f"{SEALED}: {nearest}" if nearest else SEALED, verdict=" is not traced") if is_told else None
        )
        self.report.record_fallback(event, SEALED)
        return self.function(*args, **kwargs)

    def _fall_back(self, refusal: Refusal, args: Args, kwargs: Kwargs, alone: bool = False) -> Any:
        """Run the function eagerly, but compile the modules that it calls, unless it must run `alone`."""
        self._record_fallback(refusal)
        if alone or self.depth >= MAX_DEPTH:
            return self.function(*args, **kwargs)
        return self.children.run(self.function, self.for_child, args, kwargs)

    def for_child(self, module: torch.nn.Module) -> Dispatcher:
        return Dispatcher(call_module, self.report.for_child(type(module).__name__), self.depth + 1)

    def _record_fault(self, reason: str) -> None:
        """No guards tell which calls would meet the fault again. All of a function's faults share one warning."""
        self.faults.append(Refusal(reason, None))
        self._record_fallback(self.faults[0])

    def _record_fallback(self, refusal: Refusal) -> None:
        key = refusal.reason, refusal.where
        self.report.record_fallback(self._event(refusal) if self.report.would_tell(key) else None, key)

    def _event(self, refusal: Refusal) -> FallbackEvent:
        remedy = "This call runs eagerly" if refusal.transient else "It runs eagerly"
        return FallbackEvent(refusal.reason, users_place(refusal.where, self.function), remedy)


def _why_nothing_can_be_traced() -> str | None:
    if bytecode.VERSION not in bytecode.KNOWN_VERSIONS:
        return "the interpreter doesn't know Python {}.{}".format(*bytecode.VERSION)
    try:
        return why_unusable() or unsupported_state()
    except AttributeError as error:
        return f"torch lacks a name that Sferic relies on ({error})"


def _build_for_display(owner: weakref.ref[Dispatcher], recorded: weakref.ref[RecordedVariant]) -> None:
    """The references are weak because the report holds this function, and the dispatcher holds the report."""
    if (dispatcher := owner()) and (variant := recorded()):
        dispatcher.build_recorded(variant)


# Calls that come from code which is itself being compiled, by Dynamo or by Sferic.


@skip_dynamo
def call_under_dynamo(compiled: Any, eager: Any, name: str, has_passes: bool, args: Args, kwargs: Kwargs) -> Any:
    if _is_left_to_dynamo(name, has_passes):
        return eager(*args, **kwargs)
    return call_without_dynamo(compiled, args, kwargs)


@run_at_trace_time
def _is_left_to_dynamo(name: str, has_passes: bool) -> bool:
    if is_left := wants_whole_graph():
        problem = f"{name} is called by a function under torch.compile(fullgraph=True), which allows no graph break"
        if has_passes:
            raise SfericError(f"the passes in `transforms` can't be applied: {problem}")
        warn_or_raise(problem, "Dynamo compiles it in Sferic's place")
    return is_left


@rule(*calls.inner_code(dispatching))
def _inline(vm: Interpreter, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A compiled function that another calls becomes part of the caller's graph, which then serves it too."""
    report = vm.getattr(compiled, "__sferic__")
    if report.options.transforms and report is not vm.owner:
        vm.refuse(f"it calls {report.name}, which is compiled with passes of its own")
        return calls.call_unrecorded(vm, compiled, args, kwargs)
    if report is vm.owner:  # a module's forward that wraps its earlier self is still one call
        vm.outside.guard_identity(report)
    else:
        vm.outside.add_effect(Report.record_hit, report, observable=False)
    return calls.start(vm, vm.getattr(compiled, "__wrapped__"), args, kwargs)
