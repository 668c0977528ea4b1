"""The `cpu` executor: fused kernels in plain C, with vector instructions and threads.

A fusion's loop IR becomes C through these files:

- `schedule.py` chooses the loop order, the vectorized axis and the work of each thread.
- `renderer.py` writes the loops, `statements.py` the statements inside them, and `operations.py` each expression.
- `blocks.py` writes other loops around the same statements, for a library kernel to call.
- `kernels.h` and the headers that it includes hold the vector types and math functions.

`library/` has fixed C kernels for matmul, attention and convolution. `native/` compiles, loads and calls both kinds.
"""

from collections.abc import Sequence, Set

from sferic.executors.cpu import library, native
from sferic.executors.cpu.operations import is_by_lane
from sferic.executors.cpu.renderer import render
from sferic.executors.fusion import FusingExecutor, Limits, kernel_name, lower
from sferic.executors.fusion.primitives import name_of
from sferic.ir.definitions import Rule
from sferic.ir.graph import Graph, Node
from sferic.ir.types import size_hint
from sferic.ir.values import Value
from sferic.registry.executor import Kernel

__all__ = ["CpuExecutor", "executor"]

MOST_BY_LANE = 2048


class CpuExecutor(FusingExecutor, built_in=True):
    name = "cpu"
    priority = 10
    limits = Limits(crosswise_row=None, fewest_rows=4, longest_column=1024, gather_reads=3)

    def unavailable(self) -> str | None:
        return native.unavailable()

    def has_built_kernels(self) -> bool:
        return native.has_built_kernels()

    def arrange(self, graph: Graph) -> Graph:
        return library.arrange(graph)

    def training_form(self, node: Node) -> Rule | None:
        return library.training_form(node)

    def prepare(self, graph: Graph) -> Graph:
        return library.prepare(graph)

    def declines(self, node: Node) -> str | None:
        return library.declines(node) if library.covers(node) else super().declines(node) or _slower_than_torch(node)

    def fuse(self, graph: Graph) -> Graph:
        return library.absorb(super().fuse(library.fuse(graph)))

    def freeze(self, graph: Graph, constants: Set[Value]) -> Graph:
        return library.freeze(graph, constants)

    def finish(self, graph: Graph) -> Graph:
        return native.form_runs(graph)

    def build(self, nodes: Sequence[Node]) -> Sequence[Kernel | Exception]:
        return library.build(nodes, fusion_call)


def _slower_than_torch(node: Node) -> str | None:
    """A function with no vector form calls the C library for each lane, which pays only on small tensors."""
    name, kind = name_of(node), node.output.tensor
    if kind.dtype.is_floating_point and is_by_lane(name, kind.dtype) and size_hint(kind.numel) > MOST_BY_LANE:
        return f"it has no vector form of `{name}` for {kind.dtype}, and the tensor is large"
    return None


def fusion_call(node: Node) -> native.CCall:
    """The C function of a fusion, with this node's arguments."""
    rendering = render(lower(node))
    arguments, threads = rendering.arguments(node.args, node.outputs), rendering.threads
    return native.CCall(
        kernel_name(node), rendering.source, arguments, rendering.flags, threaded=threads != 0, excess=threads - 1
    )


executor = CpuExecutor()
