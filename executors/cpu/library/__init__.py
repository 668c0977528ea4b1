"""Fixed C kernels for what fusion can't express: matrix products, attention, convolution and pooling.

This file is the library's part in each step of the `cpu` executor: `prepare`, `declines`, `fuse`, `absorb` and
`build`.

- `matmul.py`, `attention.py` and `convolution.py` each turn a node into a C call, or say why torch should run it.
- `convolution.py` also makes convolutions channels-last.
- `absorption.py` merges the fusions beside a kernel into it, and `fused.py` makes block functions of them.
- `sources.py` reads the C files.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from attrs import evolve

from sferic.executors.cpu import native
from sferic.executors.cpu.library import absorption, attention, convolution, matmul
from sferic.executors.cpu.library.absorption import library_region
from sferic.executors.cpu.library.fused import Fused
from sferic.executors.cpu.native import CCall, Lowering
from sferic.executors.cpu.native.runs import EXECUTOR
from sferic.ir.builder import Builder
from sferic.ir.facts import assuming
from sferic.ir.graph import Graph, Node
from sferic.ir.operators import prims
from sferic.ir.regions import LibraryRegion, Region
from sferic.ir.rewriting import expand, rewrite
from sferic.ir.values import Argument, Value, map_values
from sferic.registry.executor import Kernel

# Rewritten before claiming, so that each part goes to whichever executor is best for it.
_EXPANSIONS: dict[str, Callable[[Node], Any]] = {
    "aten._native_multi_head_attention.default": expand,
    "aten._transformer_encoder_layer_fwd.default": expand,
    "aten.conv2d.padding": convolution.with_numeric_padding,
}
_RULES: dict[str, Callable[[Node, Fused], CCall | str]] = {
    **dict.fromkeys(matmul.OPS, matmul.lower),
    **dict.fromkeys(attention.OPS, attention.lower),
    **dict.fromkeys(convolution.POOLS, lambda node, _: convolution.lower_pool(node)),
    **dict.fromkeys(
        convolution.CONVOLUTIONS,
        lambda node, _: convolution.lower_convolution(node, convolution.Epilogue(), node.output),
    ),
}
# Whether an op's kernel calls an epilogue. If so, its rule must take the node with any tail, or with none.
_TAKES_TAIL: dict[str, Callable[[Node], bool]] = dict.fromkeys(matmul.OPS, matmul.takes_tail)
_CHECKS_DTYPES = {*matmul.OPS, *attention.OPS}  # the other kernels are for float32


def prepare(graph: Graph) -> Graph:
    """Expand compound ops, make convolutions channels-last, and claim each together with its epilogue."""
    if any(map(_is_compound, graph.nodes)):
        graph = rewrite(graph, lambda node: _EXPANSIONS[node.op.name](node) if _is_compound(node) else None)
    with assuming(graph.assumptions):
        if not (found := _convolutions(graph)):
            return graph
        graph = convolution.carry_channels_last(graph, set(found))
        starts = [at for at in _convolutions(graph) if declines(graph.nodes[at]) is None]
    nodes = dict(enumerate(graph.nodes))
    for chain in convolution.epilogue_chains(graph, starts):
        members = [nodes.pop(at) for at in chain]
        nodes[chain[-1]] = library_region(members, members[-1].outputs, graph)
    return evolve(graph, nodes=tuple(nodes[at] for at in sorted(nodes)))


def covers(node: Node) -> bool:
    """Whether the library has kernels for this op."""
    return node.op.name in _RULES


def declines(node: Node) -> str | None:
    """Why a node that the library covers is better left to torch."""
    outcome = _declines_tensors(node) or _RULES[node.op.name](node, Fused.alone(node))
    return outcome if isinstance(outcome, str) else None


def fuse(graph: Graph) -> Graph:
    """Wrap each claimed node in a region of its own. One whose operands have since changed layout may go to torch."""

    builder = Builder.like(graph)

    def laid_out(argument: Argument, wanted: Value) -> Argument:
        """Decomposing an op may change its result's layout. The copy that restores it is fused with that op."""
        if not wanted.is_tensor or argument.tensor.has_strides(wanted.strides) or not wanted.tensor.is_dense:
            return argument
        copy = prims.copy(argument, wanted.strides)
        builder.nodes[-1] = evolve(builder.nodes[-1], executor=EXECUTOR)
        return copy

    with builder, assuming(graph.assumptions):
        for node in graph.nodes:
            builder.source = node.source
            if isinstance(node.op, LibraryRegion):
                node = evolve(node, args=tuple(map(laid_out, node.args, node.op.graph.inputs)))
            elif node.executor == EXECUTOR and covers(node):
                node = evolve(node, executor="torch") if declines(node) else library_region([node], node.outputs, graph)
            builder.append(node)
    return builder.finish(graph.outputs)


def absorb(graph: Graph) -> Graph:
    """Once the planner has made fusions, merge those that suit into the library's kernels."""
    return absorption.absorb(
        graph,
        lambda node: node.op.name in _TAKES_TAIL and _TAKES_TAIL[node.op.name](node),
        lambda node: matmul.weight_of(node) if node.op.name in matmul.OPS else None,
    )


def build(nodes: Sequence[Node], lower_fusion: Lowering) -> list[Kernel | Exception]:
    """Kernels for the library's regions, for fusions and for runs of both."""
    return native.build(nodes, lambda node: _lower(node) if isinstance(node.op, LibraryRegion) else lower_fusion(node))


def _is_compound(node: Node) -> bool:
    return node.op.name in _EXPANSIONS and not (node.executor or _declines_tensors(node))


def _convolutions(graph: Graph) -> list[int]:
    return [
        at
        for at, node in enumerate(graph.nodes)
        if node.op.name in convolution.CONVOLUTIONS
        and not (node.executor or _declines_tensors(node) or convolution.declines(node))
    ]


def _declines_tensors(node: Node) -> str | None:
    """Why a node's devices or dtypes rule the library out, if they do."""
    for value in (*node.inputs, *node.outputs):
        if value.is_tensor and value.device.type != "cpu":
            return f"it has a tensor on {value.device}"
        if value.is_tensor and value.dtype != torch.float32 and node.op.name not in _CHECKS_DTYPES:
            return f"its kernels for this op are for float32, not {value.dtype}"
    return None


def _lower(node: Node) -> CCall:
    assert isinstance(node.op, Region)
    inner = node.op.graph
    at, head = next((at, member) for at, member in enumerate(inner.nodes) if covers(member))
    with assuming(inner.assumptions):
        if head.op.name not in convolution.CONVOLUTIONS:
            fused = Fused(head, inner.outputs, inner.nodes[:at], inner.nodes[at + 1 :], inner.assumptions)
            outcome = _RULES[head.op.name](head, fused)
        elif epilogue := convolution.epilogue_of(inner.nodes):
            outcome = convolution.lower_convolution(head, epilogue, inner.outputs[0])
        else:
            outcome = "the epilogue no longer fits"
    if isinstance(outcome, str):
        raise native.BuildError(f"{head.op} changed after it was claimed: {outcome}")
    outer = dict(zip(inner.inputs + inner.outputs, node.args + node.outputs, strict=True))
    return evolve(outcome, arguments=map_values(outcome.arguments, outer.__getitem__))
