"""Joining a claimed graph's kernels into one Python function, nested graphs included."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from attrs import evolve

from sferic import training
from sferic.checking import checked_kernel
from sferic.ir.graph import Graph, Node, Region
from sferic.ir.private.profiler import named_range
from sferic.ir.reference import evaluate
from sferic.options import Options
from sferic.registry import Executor, Kernel
from sferic.registry.building import build_kernels
from sferic.runtime.program import Convention, generate

Run = Callable[..., tuple[Any, ...]]
PROFILER_PREFIX = "sferic::"


class Linker:
    """Builds the kernels of one program, all in one batch."""

    def __init__(self, executors: Sequence[Executor], options: Options, named: bool = False) -> None:
        self.executors = tuple(executors)
        self.options = options
        self.named = named  # each kernel runs inside a profiler range
        self.kernels: dict[int, Kernel] = {}

    def link(self, graph: Graph, unmerged: Graph | None = None) -> tuple[Run, str]:
        """The function and its source. Under torch's profiler, it runs `unmerged`, in which each kernel has a name."""
        self._build(graph)
        profiled = None if unmerged is None else _link_on_first_call(unmerged, self.executors, self.options)
        return self._generate(graph, Convention(outermost=True), profiled)

    def _build(self, graph: Graph) -> None:
        nodes = list(_claimed_nodes(graph))
        self.kernels.update(zip(map(id, nodes), build_kernels(nodes, self.executors), strict=True))

    def _generate(self, graph: Graph, convention: Convention, profiled: Run | None = None) -> tuple[Run, str]:
        return generate(graph, [self._kernel(node) for node in graph.nodes], convention, profiled)

    def _nested(self, graph: Graph, boxed: bool = False) -> Run:
        return self._generate(graph, Convention(boxed=boxed))[0]

    def _kernel(self, node: Node) -> Kernel:
        if node.executor is None:
            kernel = self.kernels[id(node)] = self._region_kernel(node)
            return kernel
        kernel = self.kernels[id(node)]
        if self.options.check and node.executor != "torch":
            kernel = checked_kernel(kernel, node, self._nested_alone)
        return _named(kernel, node) if self.named else kernel

    def _region_kernel(self, node: Node) -> Kernel:
        region = node.op
        assert isinstance(region, Region)
        if region.kind == "autograd":
            return Kernel(training.build_region(node, self._nested), "autograd")
        if region.kind == "cuda_graph":
            from sferic.runtime.cuda_graphs import CapturedRegion

            return Kernel(CapturedRegion(node, self._nested(region.graph), self.options.complain), "cuda_graph")
        return Kernel(functools.partial(evaluate, region.graph), region.kind)

    def _nested_alone(self, graph: Graph) -> Run:
        """A merged region's graph with a kernel for each node, to find which of them is wrong."""
        self._build(graph)
        return self._nested(graph)


def _claimed_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        if node.executor is not None:
            yield node
        elif isinstance(node.op, Region) and node.op.kind in ("autograd", "cuda_graph"):
            for inner in node.op.graphs[node.op.first_compiled :]:
                yield from _claimed_nodes(inner)


def _link_on_first_call(graph: Graph, executors: Sequence[Executor], options: Options) -> Run:
    link = functools.cache(lambda: Linker(executors, evolve(options, check=False), named=True).link(graph)[0])
    return lambda *inputs: link()(*inputs)


def _named(kernel: Kernel, node: Node) -> Kernel:
    place = f" ({os.path.basename(node.source.file)}:{node.source.line})" if node.source else ""
    label, function = f"{PROFILER_PREFIX}{node.executor}::{kernel.name}{place}", kernel.call

    def call(*args: Any, **kwargs: Any) -> Any:
        with named_range(label):
            return function(*args, **kwargs)

    return evolve(kernel, call=call)
