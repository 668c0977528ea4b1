"""Linking: joining the kernels of a claimed graph, nested graphs included, into one Python function."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from attrs import evolve

from sferic.checking import checked_kernel
from sferic.ir.builder import Builder
from sferic.ir.errors import warn_or_raise
from sferic.ir.graph import Graph, Node
from sferic.ir.inference import flatten_results
from sferic.ir.ops.memory import own
from sferic.ir.reference import evaluate
from sferic.ir.regions import AutogradRegion, BlocksRegion, CudaGraphRegion, FrozenRegion, GuessRegion, Region
from sferic.options import Options
from sferic.registry import Executor, Kernel
from sferic.registry.building import build_kernels, merged_graph, replaceable
from sferic.registry.claiming import Claimer
from sferic.registry.executor import ExecutorError
from sferic.runtime import Run
from sferic.runtime._torch import named_range
from sferic.runtime.autograd import Bridge
from sferic.runtime.blocks import Blocks, check_guesses
from sferic.runtime.frozen import FrozenResults
from sferic.runtime.program import Convention, generate
from sferic.runtime.remaking import seldom_called
from sferic.transforms.pin import pin
from sferic.transforms.reinplace import reinplace

PROFILER_PREFIX = "sferic::"
_MOST_SHAPES = 4  # in the name of a kernel's profiler range

_log = logging.getLogger("sferic")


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
            if merged := merged_graph(node):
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
        if merged := merged_graph(node):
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
