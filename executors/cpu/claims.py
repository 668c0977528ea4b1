"""The `cpu` executor's class, which joins the fusion planner, the C renderer and the library of heavy ops."""

from __future__ import annotations

from collections.abc import Sequence

from sferic.executors.cpu import library, native
from sferic.executors.cpu.renderer import render
from sferic.executors.cpu.signature import Input, Output
from sferic.executors.fusion import FusingExecutor, Limits, kernel_name, lower
from sferic.ir.graph import Graph, Node
from sferic.registry.executor import Kernel


class CpuExecutor(FusingExecutor):
    name = "cpu"
    priority = 10
    limits = Limits(crosswise_row=None, fewest_rows=4)

    def unavailable(self) -> str | None:
        return native.unavailable()

    def prepare(self, graph: Graph) -> Graph:
        return library.prepare(graph)

    def declines(self, node: Node) -> str | None:
        return library.declines(node) if library.covers(node) else super().declines(node)

    def fuse(self, graph: Graph) -> Graph:
        return super().fuse(library.fuse(graph))

    def finish(self, graph: Graph) -> Graph:
        return native.form_runs(graph)

    def build(self, nodes: Sequence[Node]) -> Sequence[Kernel | Exception]:
        return library.build(nodes, routine)


def routine(node: Node) -> native.Routine:
    """The C function of a fusion, with this node's arguments."""
    rendering = render(lower(node))
    arguments = tuple(
        node.args[slot.position]
        if isinstance(slot, Input)
        else node.outputs[slot.position]
        if isinstance(slot, Output)
        else slot
        for slot in rendering.slots
    )
    return native.Routine(kernel_name(node), rendering.source, arguments, threaded=rendering.threaded)
