"""From a captured graph to a program that runs: the passes in order, then the kernels."""

from __future__ import annotations

import logging
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self, TypeAlias

from attrs import frozen

from sferic.checking import check_first_call
from sferic.ir.errors import IRError, SfericError, reraise_interruption
from sferic.ir.graph import Graph
from sferic.ir.regions import AutogradRegion
from sferic.ir.verifier import verify
from sferic.linking import ExecutorFailures, Linker
from sferic.options import Options
from sferic.registry import Executor, Kernel
from sferic.registry.claiming import Claimer, Decision
from sferic.registry.executor import ExecutorError
from sferic.runtime import Run
from sferic.runtime.modes import under_modes
from sferic.transforms.order import PASSES, PassContext, ordered_passes

QUIET_SECONDS = 1.5  # a compilation that takes longer shows its stage on a terminal
_REFRESH_SECONDS = 0.2

Passed: TypeAlias = tuple[dict[str, Graph], tuple[Decision, ...]]  # the graph after each pass, and who claimed what

_log = logging.getLogger("sferic")


@frozen(eq=False)
class Program:
    """`run(*inputs)` gives the graph's outputs, or raises Miss. The rest says how it was made."""

    run: Run
    stages: dict[str, Graph]
    seconds: dict[str, float]
    source: str
    decisions: tuple[Decision, ...]
    kernels: dict[int, Kernel]  # by the id of their node in the last stage
    notes: Sequence[str]  # why executors lost their claims; a kernel that fails in a later call adds to it


def build(
    graph: Graph,
    options: Options,
    overlaps: Sequence[Sequence[int]] = (),
    grad_enabled: bool | None = None,
    autocast: Sequence[str] = (),
    passed: Passed | None = None,
) -> Program:
    """Compile a graph for callers whose inputs have its types, and meet its assumptions.

    `overlaps` are the groups of inputs that share memory. `grad_enabled` is the callers' grad mode, if it is known, and
    `autocast` lists the device types for which they have autocast on. With `passed`, the passes needn't run.
    """
    executors = options.choose_executors()
    failures = ExecutorFailures(options.strict)
    with Progress(graph.name) as progress:
        while True:  # an executor that fails on the graph as a whole is left out of the next attempt
            try:
                stages, decisions = passed or _run_passes(graph, options, overlaps, executors, progress)
                with progress.stage("build"):
                    linker = Linker(executors, options, failures)
                    *_, unmerged = (graph for name, graph in stages.items() if name.partition(".")[0] != "finish")
                    run, source = linker.link(stages["finish"], unmerged)
                break
            except ExecutorError as error:
                if error.executor is executors[-1]:
                    raise
                failures.report(error)
                executors.remove(error.executor)
                passed = None
    run = under_modes(run, stages["functionalize"], grad_enabled, autocast)
    if options.check:
        run = check_first_call(run, stages, autocast)
    _log.info("compiled %s, of %d ops, in %.2f s", graph.name, len(graph.nodes), sum(progress.seconds.values()))
    return Program(run, _with_backward(stages), progress.seconds, source, decisions, linker.kernels, failures.notes)


def _run_passes(
    graph: Graph, options: Options, overlaps: Sequence[Sequence[int]], executors: list[Executor], progress: Progress
) -> Passed:
    """Run the passes. Gives the graph after each, by the pass's name."""
    claimer = Claimer(executors)
    context = PassContext(claimer, overlaps, options.cuda_graphs, options.freeze)
    verifying = options.check or os.environ.get("SFERIC_VERIFY") == "1"
    stages = {"captured": verify(graph) if verifying else graph}
    for name, transform in ordered_passes(context, options.transforms):
        with progress.stage(name):
            try:
                graph = stages[name] = transform(graph)
            except Exception as error:
                _blame(error, name, stages)
                raise
        if verifying:
            _verify_after(name, graph)
    return stages, tuple(claimer.decisions.values())


def _verify_after(name: str, graph: Graph) -> None:
    try:
        verify(graph)
    except IRError as error:
        raise IRError(f"after the pass {name!r}, {error}") from None


def _blame(error: Exception, name: str, earlier: dict[str, Graph]) -> None:
    """Raise an error that names the faulty pass, which may be a user's that has left this one an ill-formed graph."""
    reraise_interruption(error)
    for stage, graph in earlier.items():
        if stage not in ("captured", *PASSES):
            _verify_after(stage, graph)
    is_refusal = name in PASSES and isinstance(error, SfericError) and not isinstance(error, IRError)
    if not is_refusal:
        kind = IRError if isinstance(error, IRError) else SfericError
        raise kind(f"the pass {name!r} raised {type(error).__name__}: {error}") from error


def _with_backward(stages: dict[str, Graph]) -> dict[str, Graph]:
    """Show the forward and backward graphs by themselves, as they start and as they end."""
    shown = {}
    for name, graph in stages.items():
        if name in ("autograd", "finish"):
            regions = [node.op for node in graph.nodes if isinstance(node.op, AutogradRegion)]
            nested = [inner for region in regions for inner in (region.forward, *region.backwards)]
            shown.update({f"{name}.{inner.name}": inner for inner in nested})
        shown[name] = graph
    return shown


# Timing the stages.


class Progress:
    """Times each stage of a compilation, and shows a long one on a terminal."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.seconds: dict[str, float] = {}
        self._stage = ""
        self._done = threading.Event()
        self._thread: threading.Thread | None = None

    def __enter__(self) -> Self:
        if getattr(sys.stderr, "isatty", bool)():
            self._thread = threading.Thread(target=self._show, name="sferic-progress", daemon=True)
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        if self._thread is not None:
            self._thread.join()

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self._stage, start = name, time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - start

    def _show(self) -> None:
        start = time.perf_counter()
        if self._done.wait(QUIET_SECONDS):
            return
        while not self._done.is_set():
            _overwrite_line(f"sferic: compiling {self.name}: {self._stage}, {time.perf_counter() - start:.0f} s")
            self._done.wait(_REFRESH_SECONDS)
        _overwrite_line("")


def _overwrite_line(text: str) -> None:
    print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
