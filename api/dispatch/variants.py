"""The variants of a function. Each trace leaves one: a set of guards, and a way to serve the calls that pass them.

A trace that gives a graph leaves a `RecordedVariant`, which a build turns into a compiled or an unbuildable one.
A trace that gives none leaves a `RefusedVariant`.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterable
from types import SimpleNamespace
from typing import Any, TypeAlias

from attrs import define, evolve, frozen

from sferic.frontends._torch.state import READ_BY_PASSES
from sferic.frontends.bytecode import CapturedCall, Refusal
from sferic.frontends.guards.boundary import Boundary, GuardKind
from sferic.frontends.guards.entry import EntryCall, EntryCode, make_entry
from sferic.frontends.guards.failures import MISSED, Failure
from sferic.frontends.guards.paths import CallResult
from sferic.ir.errors import Miss
from sferic.ir.graph import Graph
from sferic.options import Options
from sferic.pipeline import Program
from sferic.report import Report, TraceEvent
from sferic.stored import programs

RETRIES = (32, 1024)  # a refusal may depend on data, so after this many eager calls the function is traced again
LOCK_TIMEOUT = 30.0  # seconds to wait for another thread's trace, which could itself be waiting for this thread

Args: TypeAlias = tuple[Any, ...]
Kwargs: TypeAlias = dict[str, Any]


class VariantGuards:
    """The guards of one trace, as generated code that can be run alone or linked to a program."""

    def __init__(self, captured: CapturedCall, report: Report) -> None:
        self.boundary = captured.boundary
        if captured.graph or captured.boundary.streams:
            inputs = captured.graph.inputs if captured.graph else ()
            self.entry = make_entry(captured.boundary, inputs, captured.examples, report)
            self._alone = self.stopping_after_guards(self.entry)
        else:  # nothing follows the guards, so each fallback is spared an exception
            self.entry = make_entry(captured.boundary, (), (), SimpleNamespace(hits=0))
            self._alone = self.entry.linked(tuple, None)

    @staticmethod
    def stopping_after_guards(entry: EntryCode) -> EntryCall:
        return entry.linked(_stop_after_guards, None)

    def failure(self, args: Args, kwargs: Kwargs) -> Failure | None:
        """The guard that a call fails, if any."""
        failure: Failure | None = self._alone(args, kwargs)
        return None if failure is None or failure.progress == MISSED else failure


def _stop_after_guards(*_: object) -> None:
    raise Miss(Exception())


@frozen(eq=False)
class CompiledVariant:
    """A program serves its calls."""

    call: EntryCall  # runs the guards, the program and the effects
    recorded: RecordedVariant | None  # what it was built from; None if its program has come from a saved file


@frozen(eq=False)
class RecordedVariant:
    """Its graph waits to be built. If the traced call changed what the guards read, no call may ever need that."""

    guards: VariantGuards
    get_graph: Callable[[], Graph]  # a large one may be packed
    boundary: Boundary
    event: TraceEvent
    grad_enabled: bool

    @property
    def graph(self) -> Graph:
        return self.get_graph()

    def build(self, options: Options) -> CompiledVariant | RecordedVariant:
        """It stays as it is while it can have no program."""
        if (program := self.make_program(options)) is None:
            return self
        self.event.program = program
        recorded = evolve(self, get_graph=lambda: program.stages["captured"])
        return CompiledVariant(self.guards.entry.linked(program.run, program), recorded)

    def make_program(self, options: Options) -> Program | None:
        """None while a global setting that passes read differs from the trace's."""
        for guard in self.boundary.guards:
            getter = guard.path.function if guard.kind is GuardKind.EQUALS and type(guard.path) is CallResult else None
            if getter is not None and getter in READ_BY_PASSES and getter() != guard.expected:
                return None
        return programs.build(self.graph, options, *self.settings)

    @property
    def settings(self) -> tuple[Any, ...]:
        """The arguments of `pipeline.build` after the options."""
        return self.boundary.overlaps, self.grad_enabled, self.boundary.autocast


@define(eq=False)
class RefusedVariant:
    """The interpreter couldn't record such a call, so they run eagerly, with a new attempt at each of `retries`."""

    guards: VariantGuards
    refusal: Refusal
    retries: tuple[int, ...]
    calls: int = 0


@frozen(eq=False)
class UnbuildableVariant:
    """Building its graph failed, and would fail again, so its calls run eagerly for good."""

    guards: VariantGuards
    refusal: Refusal


Uncompiled: TypeAlias = RecordedVariant | RefusedVariant | UnbuildableVariant
Variant: TypeAlias = CompiledVariant | Uncompiled


def first_to_fit(variants: Iterable[Variant], args: Args, kwargs: Kwargs, failed: list[Failure]) -> Uncompiled | None:
    """The first variant with no program whose guards the call passes. The guards that it fails join `failed`."""
    for variant in variants:
        if not isinstance(variant, CompiledVariant):
            if (failure := variant.guards.failure(args, kwargs)) is None:
                return variant
            failed.append(failure)
    return None


class VariantTable:
    """A function's variants, in the order in which they are tried. Add, replace and remove under `with table:`.

    Both tuples are replaced whole, so a call reads them without that lock.
    """

    def __init__(self) -> None:
        self.variants: tuple[Variant, ...] = ()
        self.entries: tuple[EntryCall, ...] = ()  # the `call` of each compiled variant
        self._lock = threading.RLock()
        _tables.add(self)

    def __enter__(self) -> None:
        self._lock.acquire(timeout=LOCK_TIMEOUT)

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the wait timed out, or the process has forked since
            self._lock.release()

    def add(self, variant: Variant, instead_of: Variant | None = None) -> None:
        self._set([variant, *(other for other in self.variants if other is not instead_of)])

    def replace(self, old: Variant, new: Variant) -> None:
        self._set(new if variant is old else variant for variant in self.variants)

    def remove(self, variant: Variant) -> None:
        self._set(other for other in self.variants if other is not variant)

    def evict(self, entries: Collection[EntryCall]) -> None:
        """Drop these compiled variants."""
        self._update_unless_busy(lambda: [variant for variant in self.variants if not _is_among(variant, entries)])

    def promote(self, entry: EntryCall) -> None:
        """Have this compiled variant tried first."""
        self._update_unless_busy(lambda: sorted(self.variants, key=lambda variant: not _is_among(variant, [entry])))

    def _update_unless_busy(self, variants: Callable[[], list[Variant]]) -> None:
        """For a change that only saves time, and so isn't worth waiting for another thread's trace."""
        if self._lock.acquire(blocking=False):
            try:
                self._set(variants())
            finally:
                self._lock.release()

    def _set(self, variants: Iterable[Variant]) -> None:
        self.variants = tuple(variants)
        self.entries = tuple(variant.call for variant in self.variants if isinstance(variant, CompiledVariant))


def _is_among(variant: Variant, entries: Collection[EntryCall]) -> bool:
    return isinstance(variant, CompiledVariant) and variant.call in entries


_tables: weakref.WeakSet[VariantTable] = weakref.WeakSet()


def _renew_locks() -> None:
    """A forked child lacks the threads that held them."""
    for table in _tables:
        table._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
