"""From a captured graph to a program that runs: the passes in order, then the kernels."""

from __future__ import annotations

import functools
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypeAlias

import torch
from attrs import evolve, frozen

from sferic.checking import check_first_call, checked_kernel
from sferic.ir.builder import Builder
from sferic.ir.errors import IRError, SfericError, reraise_interruption, warn_or_raise
from sferic.ir.graph import Graph, Node
from sferic.ir.inference import flatten_results
from sferic.ir.ops.memory import own
from sferic.ir.reference import evaluate
from sferic.ir.regions import AutogradRegion, BlocksRegion, CudaGraphRegion, FrozenRegion, GuessRegion, Region
from sferic.ir.verifier import verify
from sferic.options import Options
from sferic.registry import Executor, Kernel
from sferic.registry.building import build_kernels, replaceable
from sferic.registry.claiming import Claimer, Decision
from sferic.registry.executor import ExecutorError
from sferic.runtime import Run
from sferic.runtime._torch import named_range
from sferic.runtime.autograd import Bridge
from sferic.runtime.blocks import Blocks, check_guesses
from sferic.runtime.frozen import FrozenResults
from sferic.runtime.modes import under_modes
from sferic.runtime.program import Convention, generate
from sferic.runtime.remaking import seldom_called
from sferic.transforms.order import PASSES, PassContext, ordered_passes
from sferic.transforms.pin import pin
from sferic.transforms.reinplace import reinplace

PROFILER_PREFIX = "sferic::"
QUIET_SECONDS = 1.5  # a compilation that takes longer shows its stage on a terminal
_REFRESH_SECONDS = 0.2
_MOST_SHAPES = 4  # in the name of a kernel's profiler range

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
                    run, source = linker.link(stages["finish"], unmerged=stages["reinplace"])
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


# Linking: joining the kernels of a claimed graph, nested graphs included, into one Python function.


class ExecutorFailures:
    """Why executors have lost their claims in one program. Each executor gets one warning."""

    def __init__(self, strict: bool) -> None:
        self.notes: list[str] = []
        self._strict = strict
        self._warned: set[str] = set()

    def report(self, error: ExecutorError) -> None:
        _log.debug("%s", error, exc_info=error)
        if error.executor.name not in self._warned:
            warn_or_raise(str(error), "The next executors take that work", self._strict)
            self._warned.add(error.executor.name)
        if str(error) not in self.notes:
            self.notes.append(str(error))


class Linker:
    """Builds the kernels of one program, all in one batch."""

    def __init__(
        self, executors: Sequence[Executor], options: Options, failures: ExecutorFailures, named: bool = False
    ):
        self.executors = {executor.name: executor for executor in executors}
        self.options = options
        self.failures = failures
        self.named = named  # each kernel runs inside a profiler range
        self.kernels: dict[int, Kernel] = {}
        self._errors: dict[int, ExecutorError] = {}

    def link(self, graph: Graph, unmerged: Graph | None = None) -> tuple[Run, str]:
        """The function and its source. Under torch's profiler it runs `unmerged`, the graph from before `finish`.

        Raises ExecutorError for an executor that builds nothing: the next does better with whole ops than with parts.
        """
        working = self._build(graph.nodes)
        for error in self._errors.values():
            if error.executor.name not in working:
                raise error
        settings = list(self.executors.values()), self.options, self.failures
        profiled = None if unmerged is None else _link_for_profiler(unmerged, *settings)
        return self._generate(graph, Convention.OUTERMOST, profiled)

    def link_alone(self, graph: Graph) -> Run:
        """A region's graph, with a kernel for each node."""
        self._build(graph.nodes)
        return self._nested(graph)

    def link_op(self, node: Node) -> Kernel:
        self._build([node])
        return self._kernel(node)

    def _build(self, nodes: Sequence[Node]) -> set[str | None]:
        """Gives the names of the executors that have built a kernel."""
        nodes, working = list(claimed_nodes(nodes)), set()
        for node, kernel in zip(nodes, build_kernels(nodes, list(self.executors.values())), strict=True):
            if isinstance(kernel, Kernel):
                self.kernels[id(node)] = kernel
                working.add(node.executor)
                continue
            self._errors[id(node)] = kernel
            if merged := _merged_graph(node):
                working |= self._build(merged.nodes)
        return working

    def _generate(self, graph: Graph, convention: Convention, profiled: Run | None = None) -> tuple[Run, str]:
        return generate(graph, [self._kernel(node) for node in graph.nodes], convention, profiled)

    def _nested(self, graph: Graph, boxed: bool = False) -> Run:
        return self._generate(graph, Convention.BOXED if boxed else Convention.NESTED)[0]

    def _kernel(self, node: Node) -> Kernel:
        if node.executor is None:
            kernel = self.kernels[id(node)] = self._region_kernel(node)
            return kernel
        kernel = self._claimed_kernel(node, self.executors[node.executor])
        if self.options.check and node.executor != "torch":
            kernel = checked_kernel(kernel, node, self.link_alone)
        return _in_profiler_range(kernel, node) if self.named else kernel

    def _claimed_kernel(self, node: Node, executor: Executor) -> Kernel:
        replacement = functools.partial(_replacement, node, self.executors, self.options, self.failures)
        if id(node) not in self._errors:
            return replaceable(self.kernels[id(node)], node, executor, replacement, self.failures.report)
        if merged := _merged_graph(node):
            return Kernel(self._nested(merged), "unmerged")
        self.failures.report(self._errors[id(node)])
        return replacement()

    def _region_kernel(self, node: Node) -> Kernel:
        region = node.op
        assert isinstance(region, Region)
        if isinstance(region, AutogradRegion):
            return Kernel(Bridge(region, self._nested), "autograd")
        if isinstance(region, CudaGraphRegion):
            from sferic.runtime.cuda_graphs import CapturedRegion  # only `cuda_graphs=True` pays for the import

            kernels = [self._kernel(inner) for inner in region.graph.nodes]
            return Kernel(CapturedRegion(node, kernels, self.options.strict), "cuda_graph")
        if isinstance(region, BlocksRegion):
            return Kernel(Blocks(region, self._nested(region.block)), "blocks")
        if isinstance(region, GuessRegion):
            return Kernel(functools.partial(check_guesses, region), "guess")
        if isinstance(region, FrozenRegion):
            return Kernel(FrozenResults(region.graph), "frozen")
        return Kernel(functools.partial(evaluate, region.graph), region.kind)


def claimed_nodes(nodes: Sequence[Node]) -> Iterator[Node]:
    """The nodes that each become one kernel, those in forward, backward, block and CUDA graphs included."""
    for node in nodes:
        if node.executor is not None:
            yield node
        elif isinstance(node.op, AutogradRegion | BlocksRegion | CudaGraphRegion):
            for inner in node.op.compiled_graphs:
                yield from claimed_nodes(inner.nodes)


def _merged_graph(node: Node) -> Graph | None:
    """The graph of a region that `finish` has made of several kernels."""
    if isinstance(node.op, Region) and any(isinstance(part.op, Region) for part in node.op.graph.nodes):
        return node.op.graph
    return None


def _replacement(node: Node, executors: dict[str, Executor], options: Options, failures: ExecutorFailures) -> Kernel:
    """Have the later executors claim a node whose kernel failed. The result keeps that kernel's strides and writes."""
    failed, *later = list(executors.values())[list(executors).index(str(node.executor)) :]
    if options.cuda_graphs and failed.capture_safe:
        later = [executor for executor in later if executor.capture_safe]
    if not isinstance(node.op, Region):
        # A lone op has nothing to be fused with.
        claimer = Claimer([executor for executor in later if not executor.fuses])
        node = evolve(node, executor=claimer.claimant(evolve(node, executor=None)))
        return Linker(later, options, failures).link_op(node)
    inner, claimer = node.op.graph, Claimer(later)
    with Builder.like(inner) as builder:
        builder.nodes += [evolve(part, executor=None) if part.executor == failed.name else part for part in inner.nodes]
        graph = builder.finish([own(value, value.strides) if value.is_tensor else value for value in inner.outputs])
    graph = claimer.finish(reinplace(claimer.claim(pin(graph)), outermost=False))
    run = Linker(later, options, failures).link_alone(graph)
    targets = {output: at for output, at in enumerate(node.aliases) if at in node.writes}

    def call(*args: Any) -> tuple[Any, ...]:
        results = list(run(*args))
        for output, at in targets.items():
            args[at].data.copy_(results[output])  # the program itself advances the versions that it should
            results[output] = args[at]
        return tuple(results)

    return Kernel(call, "successor")


def _link_for_profiler(
    graph: Graph, executors: Sequence[Executor], options: Options, failures: ExecutorFailures
) -> Run:
    """The program that the profiler sees. Most are never profiled, so it is built only when it is called."""

    @functools.cache
    def link() -> Run:
        return Linker(executors, evolve(options, check=False), failures, named=True).link(graph)[0]

    return seldom_called(lambda *inputs: link()(*inputs))


def _in_profiler_range(kernel: Kernel, node: Node) -> Kernel:
    place = f" ({os.path.basename(node.source.file)}:{node.source.line})" if node.source else ""
    module = f" in {node.source.module}" if node.source and node.source.module else ""
    label, function = f"{PROFILER_PREFIX}{node.executor}::{kernel.name}{place}{module}", kernel.call

    def call(*args: Any, **kwargs: Any) -> Any:
        shapes = [str(list(arg.shape)) for arg in flatten_results(args) if isinstance(arg, torch.Tensor)]
        shown = shapes if len(shapes) <= _MOST_SHAPES else [*shapes[:_MOST_SHAPES], "..."]
        with named_range(f"{label} on {', '.join(shown)}" if shown else label):
            return function(*args, **kwargs)

    return evolve(kernel, call=call)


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
