"""From a captured graph to a program that runs: the passes in order, then the kernels."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence

from attrs import frozen

from sferic import training
from sferic.checking import check_first_call
from sferic.ir.errors import IRError, is_interruption
from sferic.ir.graph import Graph
from sferic.ir.verifier import verify
from sferic.linking import Failures, Linker, Run
from sferic.options import Options
from sferic.progress import Progress
from sferic.registry import Executor, Kernel
from sferic.registry.claiming import Claimer, Decision
from sferic.registry.executor import ExecutorError
from sferic.runtime.modes import under_modes
from sferic.transforms.order import Context, ordered_passes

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
) -> Program:
    """Compile a graph for callers whose inputs have its types, and meet its assumptions.

    `overlaps` are the groups of inputs that share memory. `grad_enabled` is the callers' grad mode, if it is known, and
    `autocast` lists the device types for which they have autocast on.
    """
    executors = options.choose_executors()
    failures = Failures(options)
    with Progress(graph.name) as progress:
        while True:
            try:
                stages, claimer = _lower(graph, options, overlaps, executors, progress)
                with progress.stage("build"):
                    linker = Linker(executors, options, failures)
                    run, source = linker.link(stages["finish"], unmerged=stages["reinplace"])
                break
            except ExecutorError as error:
                if error.executor is executors[-1] or is_interruption(error.__cause__ or error):
                    raise
                failures.report(error)
                executors.remove(error.executor)
    run = under_modes(run, stages["functionalize"], grad_enabled, autocast)
    if options.check:
        run = check_first_call(run, stages, autocast)
    _log.info("compiled %s, of %d ops, in %.2f s", graph.name, len(graph.nodes), sum(progress.seconds.values()))
    decisions = tuple(claimer.decisions.values())
    return Program(run, _with_backward(stages), progress.seconds, source, decisions, linker.kernels, failures.notes)


def _lower(
    graph: Graph, options: Options, overlaps: Sequence[Sequence[int]], executors: list[Executor], progress: Progress
) -> tuple[dict[str, Graph], Claimer]:
    claimer = Claimer(executors)
    context = Context(
        overlaps=tuple(map(tuple, overlaps)),
        cuda_graphs=options.cuda_graphs,
        claim_patterns=lambda graph: claimer.match_patterns(graph, with_gradient=True),
        gradient=claimer.gradient,
        decomposed=claimer.decomposes,
        claim=claimer.claim,
        finish=claimer.finish,
    )
    verifying = options.check or os.environ.get("SFERIC_VERIFY") == "1"
    stages = {"captured": verify(graph) if verifying else graph}
    for name, transform in ordered_passes(context, options.transforms):
        with progress.stage(name):
            graph = stages[name] = transform(graph)
        if verifying:
            try:
                verify(graph)
            except IRError as error:
                raise IRError(f"after the pass {name!r}, {error}") from None
    return stages, claimer


def _with_backward(stages: dict[str, Graph]) -> dict[str, Graph]:
    """Show the forward and backward graphs by themselves, as they start and as they end."""
    shown = {}
    for name, graph in stages.items():
        if name in ("autograd", "finish"):
            shown.update(training.stages(name, graph))
        shown[name] = graph
    return shown
