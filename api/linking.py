"""Joining a claimed graph's kernels into one Python function, nested graphs included."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from attrs import evolve

from sferic import training
from sferic.checking import checked_kernel
from sferic.ir.builder import Builder
from sferic.ir.graph import Graph, Node, Region
from sferic.ir.memory import own
from sferic.ir.private.profiler import named_range
from sferic.ir.reference import evaluate
from sferic.options import Options
from sferic.registry import Executor, Kernel
from sferic.registry.building import build_kernels, replaceable
from sferic.registry.claiming import Claimer
from sferic.registry.executor import ExecutorError
from sferic.runtime.program import Convention, generate
from sferic.transforms.pin import pin
from sferic.transforms.reinplace import reinplace

Run = Callable[..., tuple[Any, ...]]
PROFILER_PREFIX = "sferic::"

_log = logging.getLogger("sferic")


class Failures:
    """Why executors have lost their claims in one program. Each executor gets one warning."""

    def __init__(self, options: Options) -> None:
        self.notes: list[str] = []
        self._options = options
        self._told: set[str] = set()

    def report(self, error: ExecutorError) -> None:
        _log.debug("%s", error, exc_info=error)
        if error.executor.name not in self._told:
            self._options.complain(str(error), "The next executors take that work")
            self._told.add(error.executor.name)
        if str(error) not in self.notes:
            self.notes.append(str(error))


class Linker:
    """Builds the kernels of one program, all in one batch."""

    def __init__(self, executors: Sequence[Executor], options: Options, failures: Failures, named: bool = False):
        self.executors = {executor.name: executor for executor in executors}
        self.options = options
        self.failures = failures
        self.named = named  # each kernel runs inside a profiler range
        self.kernels: dict[int, Kernel] = {}
        self._errors: dict[int, ExecutorError] = {}

    def link(self, graph: Graph, unmerged: Graph | None = None) -> tuple[Run, str]:
        """The function and its source. Under torch's profiler, it runs `unmerged`, in which each kernel has a name.

        Raises ExecutorError for an executor that builds nothing: the next does better with whole ops than with parts.
        """
        working = self._build(graph.nodes)
        for error in self._errors.values():
            if error.executor.name not in working:
                raise error
        settings = list(self.executors.values()), self.options, self.failures
        profiled = None if unmerged is None else _link_on_first_call(unmerged, *settings)
        return self._generate(graph, Convention(outermost=True), profiled)

    def link_alone(self, graph: Graph) -> Run:
        """A region's graph, with a kernel for each node."""
        self._build(graph.nodes)
        return self._nested(graph)

    def link_op(self, node: Node) -> Kernel:
        self._build([node])
        return self._kernel(node)

    def _build(self, nodes: Sequence[Node]) -> set[str | None]:
        """Gives the names of the executors that have built a kernel."""
        nodes, working = list(_claimed_nodes(nodes)), set()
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
        return self._generate(graph, Convention(boxed=boxed))[0]

    def _kernel(self, node: Node) -> Kernel:
        if node.executor is None:
            kernel = self.kernels[id(node)] = self._region_kernel(node)
            return kernel
        kernel = self._claimed_kernel(node, self.executors[node.executor])
        if self.options.check and node.executor != "torch":
            kernel = checked_kernel(kernel, node, self.link_alone)
        return _named(kernel, node) if self.named else kernel

    def _claimed_kernel(self, node: Node, executor: Executor) -> Kernel:
        successor = functools.partial(_successor, node, self.executors, self.options, self.failures)
        if id(node) not in self._errors:
            return replaceable(self.kernels[id(node)], node, executor, successor, self.failures.report)
        if merged := _merged_graph(node):
            return Kernel(self._nested(merged), "unmerged")
        self.failures.report(self._errors[id(node)])
        return successor()

    def _region_kernel(self, node: Node) -> Kernel:
        region = node.op
        assert isinstance(region, Region)
        if region.kind == "autograd":
            return Kernel(training.build_region(node, self._nested), "autograd")
        if region.kind == "cuda_graph":
            from sferic.runtime.cuda_graphs import CapturedRegion

            return Kernel(CapturedRegion(node, self._nested(region.graph), self.options.complain), "cuda_graph")
        return Kernel(functools.partial(evaluate, region.graph), region.kind)


def _claimed_nodes(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        if node.executor is not None:
            yield node
        elif isinstance(node.op, Region) and node.op.kind in ("autograd", "cuda_graph"):
            for inner in node.op.graphs[node.op.first_compiled :]:
                yield from _claimed_nodes(inner.nodes)


def _merged_graph(node: Node) -> Graph | None:
    """The graph of a region that `finish` has made of several kernels."""
    if isinstance(node.op, Region) and any(isinstance(part.op, Region) for part in node.op.graph.nodes):
        return node.op.graph
    return None


def _successor(node: Node, executors: dict[str, Executor], options: Options, failures: Failures) -> Kernel:
    """What the executors after the node's own make of it, under the terms of the kernel that it should have had."""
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


def _link_on_first_call(graph: Graph, executors: Sequence[Executor], options: Options, failures: Failures) -> Run:
    link = functools.cache(lambda: Linker(executors, evolve(options, check=False), failures, named=True).link(graph)[0])
    return lambda *inputs: link()(*inputs)


def _named(kernel: Kernel, node: Node) -> Kernel:
    place = f" ({os.path.basename(node.source.file)}:{node.source.line})" if node.source else ""
    label, function = f"{PROFILER_PREFIX}{node.executor}::{kernel.name}{place}", kernel.call

    def call(*args: Any, **kwargs: Any) -> Any:
        with named_range(label):
            return function(*args, **kwargs)

    return evolve(kernel, call=call)
