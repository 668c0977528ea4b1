"""Serve the calls that no compiled variant takes."""

from __future__ import annotations

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from attrs import evolve

from sferic.dispatch.dynamic import DynamicPolicy
from sferic.dispatch.variants import Variant
from sferic.frontends import bytecode
from sferic.frontends.bytecode import Refusal
from sferic.frontends.bytecode.tensors import unsupported_state
from sferic.frontends.guards.entry import MISSED, EntryCall, Failure
from sferic.ir._torch import why_unusable
from sferic.ir.errors import SfericError, is_interruption
from sferic.ir.graph import Source
from sferic.options import Options
from sferic.registry.executor import ExecutorError
from sferic.report import Event, Report

MAX_VARIANTS = 32
MAX_FAULTS = 3  # of our own, after which no more traces are tried
MAX_DELEGATIONS = 10  # levels of children that are compiled under a fallback, since each takes more stack than eager
MAX_MISSES = 2  # past that limit, the variants that one call may run in part before it runs eagerly
RETRIES = (32, 1024)  # a refusal may depend on data, so after this many eager calls it is tried again
PATIENCE = 30.0  # seconds to wait for another thread's trace, which could itself be waiting for this thread

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Entries = tuple[EntryCall, ...]
Served = tuple[Any, EntryCall | None]  # a result, and the entry that gave it

_log = logging.getLogger("sferic")
_dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()


class Dispatcher:
    def __init__(
        self, function: Callable[..., Any], options: Options, report: Report, parent: Dispatcher | None = None
    ):
        self.function = function
        self.options = options
        self.report = report
        self.policy = DynamicPolicy(options.dynamic)
        # Both are replaced whole, never changed, so that calls need no lock. The newest variant is first.
        self.entries: Entries = ()  # of the variants that have a program
        self.variants: tuple[Variant, ...] = ()
        self.attempts = 0
        self.faults: list[Refusal] = []
        self.told: set[Any] = parent.told if parent else set()
        self.depth: int = parent.depth + 1 if parent else 0
        self.children: dict[int, tuple[weakref.ref[Any], Dispatcher]] = {}
        self.lock = threading.RLock()
        _dispatchers.add(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.serve(args, kwargs, self.entries, [])[0]

    def serve(self, args: Args, kwargs: Kwargs, entries: Entries, failures: list[Failure]) -> Served:
        """Go on from the entries that have given these failures."""
        for entry in entries[len(failures) :]:
            result = entry(args, kwargs)
            if type(result) is not Failure:
                if any(failure.progress == MISSED for failure in failures):
                    self._promote(entry)
                return result, entry
            failures.append(result)
        return self._miss(args, kwargs, entries, failures)

    def _promote(self, entry: EntryCall) -> None:
        """A variant that misses on data has run in part, so the one that fitted last is tried first."""
        if self.lock.acquire(blocking=False):
            try:
                self._publish(sorted(self.variants, key=lambda variant: variant.call is not entry))
            finally:
                self.lock.release()

    def serve_in_checkpoint(self, log: list[Any] | Iterator[Any], args: Args, kwargs: Kwargs) -> Any:
        """A checkpoint recomputes a call, and needs it to save the same tensors, so it must go the same way."""
        if isinstance(log, list):
            result, entry = self.serve(args, kwargs, self.entries, [])
            log.append(entry)
            return result
        entry = next(log, None)
        if entry is not None and type(result := entry(args, kwargs)) is not Failure:
            return result
        return self.function(*args, **kwargs)

    def _miss(self, args: Args, kwargs: Kwargs, tried: Entries, failures: list[Failure]) -> Served:
        """Serve a call that every program has turned down."""
        for failure in failures:
            if failure.error is not None:
                return self._after_error(failure.error, args, kwargs), None
        missed = [entry for entry, failure in zip(tried, failures, strict=True) if failure.progress == MISSED]
        if reason := self._obstacle():
            return self._fall_back(Refusal(reason, None, calls_modules=False), args, kwargs), None
        variants, waiting = self.variants, None
        for variant in variants:
            if variant.program is None and waiting is None:
                objection = variant.objection(args, kwargs)
                waiting = None if objection else variant
                failures += [objection] if objection else []
        if waiting and waiting.refusal and waiting.calls not in RETRIES:
            waiting.calls += 1
            return self._fall_back(waiting.refusal, args, kwargs), None
        nearest = max(failures, key=lambda failure: failure.progress, default=None)
        if len(self.faults) >= MAX_FAULTS and not (waiting and waiting.graph):
            return self._fall_back(self.faults[0], args, kwargs), None
        if self.attempts >= MAX_VARIANTS and not (waiting and waiting.graph):
            return self._over_the_limit(nearest, missed, args, kwargs), None
        lock = self.lock
        is_held = lock.acquire(timeout=PATIENCE)
        try:
            if waiting and waiting.graph:
                self.build(waiting)
            elif self.entries is tried and self.variants is variants:  # or another thread has traced meanwhile
                return self._trace(args, kwargs, nearest, waiting), None
        finally:
            if is_held:
                lock.release()
        return self.serve(args, kwargs, self.entries, [])

    def _obstacle(self) -> str | None:
        if bytecode.VERSION not in bytecode.KNOWN_VERSIONS:
            return "the interpreter doesn't know Python {}.{}".format(*bytecode.VERSION)
        if not bytecode.has_stack_room():
            return "it is called too near to Python's recursion limit"
        try:
            return why_unusable() or unsupported_state()
        except AttributeError as error:
            return f"torch lacks a name that Sferic relies on ({error})"

    def _trace(self, args: Args, kwargs: Kwargs, failure: Failure | None, retried: Variant | None) -> Any:
        report, grad_enabled, start = self.report, torch.is_grad_enabled(), time.perf_counter()
        cause = str(failure) if failure else "no variant has been kept" if report.calls else "the first call"
        _log.info("tracing %s: %s", report.name, cause)
        self.policy.foresee(args, kwargs)
        if retried:
            retried.calls += 1
        try:
            captured = bytecode.capture(self.function, args, kwargs, self.policy, report.name, report)
        except bytecode.Repeatable as error:
            captured, raised = None, str(error)
        except BaseException:
            report.traces += 1
            raise
        if captured is None:
            return self._repeat(raised, args, kwargs)
        seconds = time.perf_counter() - start
        try:
            variant = Variant(captured, self.options, report, grad_enabled)
        except Exception as error:
            if is_interruption(error):
                raise
            _log.debug("writing the guards of %s failed", report.name, exc_info=error)
            self._count_fault(f"its guards can't be written ({bytecode.summary(error)})")
            return captured.result
        # A call that changes what its own guards read, as lazy set-up does, may never come again: build on demand.
        will_recur = variant.objection(args, kwargs) is None
        refusal = captured.refusal if will_recur or not captured.is_doubt else None
        self.attempts += not retried
        if captured.graph or (refusal and not refusal.transient and not retried):
            self._publish([variant, *(other for other in self.variants if other is not retried)])
        if captured.graph and (will_recur or self.options.strict or self.options.check):
            self.build(variant)
            refusal = variant.refusal
        if refusal:
            self._count_fallback(refusal if will_recur else evolve(refusal, transient=True))
        else:
            report.traces += 1
            report.last = variant.program
            report.build_last = partial(_build_last, weakref.ref(self), weakref.ref(variant), report.calls)
            report.events.append(variant.note(Event("trace", report.calls, cause, None, seconds, variant.program)))
        return captured.result

    def _repeat(self, raised: str, args: Args, kwargs: Kwargs) -> Any:
        """Let Python raise the error itself, with real frames for a debugger. If it doesn't, the fault was ours."""
        self.report.traces += 1
        result = self.function(*args, **kwargs)
        self.report.traces -= 1
        self._count_fault(f"the interpreter raised an error that Python doesn't ({raised})")
        return result

    def _count_fault(self, reason: str) -> None:
        """No guards tell which calls would meet the fault again. All of a function's faults share one warning."""
        self.faults.append(Refusal(reason, None, calls_modules=False))
        self._count_fallback(self.faults[0])

    def build(self, variant: Variant) -> None:
        try:
            if variant.graph and not variant.program:
                variant.build()
        except Exception as error:
            for link in (error, error.__cause__):  # passes and executors put their own errors around it
                if link and is_interruption(link):
                    raise link from None
            if self.options.strict and isinstance(error, SfericError):
                self._publish([other for other in self.variants if other is not variant])
                raise
            _log.debug("compiling %s failed", self.report.name, exc_info=error)
            variant.graph = None
            variant.refusal = Refusal(f"its graph can't be compiled ({bytecode.summary(error)})", None)
            variant.calls = max(RETRIES) + 1
        self._publish(self.variants)

    def _publish(self, variants: Sequence[Variant]) -> None:
        self.variants = tuple(variants)
        self.entries = tuple(variant.call for variant in variants if variant.call)

    def _after_error(self, error: Exception, args: Args, kwargs: Kwargs) -> Any:
        """An op raised. Eager raises it at the user's own line, or lets the user's handler have it."""
        try:
            result = self.function(*args, **kwargs)
        except BaseException:
            self.report.fallbacks += 1
            raise
        culprit = "" if isinstance(error, ExecutorError) else f"an op raised {type(error).__name__}: "
        self._count_fallback(Refusal(f"{culprit}{error}", None, transient=True), key=type(error))
        return result

    def _over_the_limit(self, failure: Failure | None, missed: list[EntryCall], args: Args, kwargs: Kwargs) -> Any:
        if wasteful := missed[MAX_MISSES:]:
            self._publish([variant for variant in self.variants if variant.call not in wasteful])
        reason = f"it has been traced {MAX_VARIANTS} times, the limit, and {failure or 'its state keeps changing'}"
        self._count_fallback(Refusal(reason, None), key=MAX_VARIANTS)
        return self.function(*args, **kwargs)

    def _fall_back(self, refusal: Refusal, args: Args, kwargs: Kwargs) -> Any:
        self._count_fallback(refusal)
        if not refusal.calls_modules or self.depth >= MAX_DELEGATIONS:
            return self.function(*args, **kwargs)
        function, inner = (args[0], args[1:]) if self.function is _call_module else (self.function, args)
        result, refusal.calls_modules = bytecode.run_delegating(
            function, inner, kwargs, refusal.codes, self._compiled_call
        )
        return result

    def _count_fallback(self, refusal: Refusal, key: object = None) -> None:
        report = self.report
        report.fallbacks += 1
        report.last = None
        key = key or (refusal.reason, refusal.where)
        if key not in self.told or self.options.strict:
            self.told.add(key)
            where = refusal.where or _definition(self.function)
            report.events.append(Event("fallback", report.calls, refusal.reason, where))
            problem = f"{report.name} can't be compiled{f' at {where}' if where else ''}: {refusal.reason}"
            self.options.complain(problem, "This call runs eagerly" if refusal.transient else "It runs eagerly")

    def _compiled_call(self, module: torch.nn.Module) -> Callable[..., Any]:
        """Each child has its own variants, since layers that look alike differ in what they read."""
        key = id(module)
        if key not in self.children:
            children = self.children
            child = Dispatcher(_call_module, self.options, Report(type(module).__name__), self)
            children[key] = weakref.ref(module, lambda _: children.pop(key, None)), child
        return MethodType(self.children[key][1], module)


def _build_last(owner: weakref.ref[Dispatcher], traced: weakref.ref[Variant], call: int) -> None:
    """Build the last call's program for someone to see. Strong references from the report would make a cycle."""
    dispatcher, variant = owner(), traced()
    if dispatcher and variant and dispatcher.report.calls == call:
        with dispatcher.lock:
            dispatcher.build(variant)
        dispatcher.report.last = variant.program


def _call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


def _definition(function: Any) -> Source | None:
    is_python = isinstance(function, FunctionType)
    return Source(function.__code__.co_filename, function.__code__.co_firstlineno) if is_python else None


def _renew_locks() -> None:
    for dispatcher in _dispatchers:
        dispatcher.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
