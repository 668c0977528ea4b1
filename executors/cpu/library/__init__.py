"""Fixed C kernels for what fusion can't express: matrix products, attention, convolution and pooling.

This file is the library's part in each step of the `cpu` executor: `prepare`, `declines`, `fuse` and `build`.

- `matmul.py`, `attention.py` and `convolution.py` each turn a node into a C call, or say why torch should run it.
- `convolution.py` also makes convolutions channels-last.
- `sources.py` reads the C files.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from attrs import evolve

from sferic.executors.cpu import native
from sferic.executors.cpu.library import attention, convolution, matmul
from sferic.executors.cpu.native import CCall, Lowering
from sferic.executors.cpu.native.runs import EXECUTOR
from sferic.ir.builder import Builder
from sferic.ir.facts import assuming
from sferic.ir.graph import Graph, Node
from sferic.ir.operators import prims
from sferic.ir.regions import LibraryRegion, Region
from sferic.ir.rewriting import expand, replace_inputs, rewrite, wrap
from sferic.ir.values import Argument, Value
from sferic.registry.executor import Kernel

# Rewritten before claiming, so that each part goes to whichever executor is best for it.
_EXPANSIONS: dict[str, Callable[[Node], Any]] = {
    "aten._native_multi_head_attention.default": expand,
    "aten._transformer_encoder_layer_fwd.default": expand,
    "aten.conv2d.padding": convolution.with_numeric_padding,
}
_RULES: dict[str, Callable[[Node], CCall | str]] = {
    **dict.fromkeys(matmul.OPS, matmul.lower),
    **dict.fromkeys(attention.OPS, attention.lower),
    **dict.fromkeys(convolution.POOLS, convolution.lower_pool),
    **dict.fromkeys(
        convolution.CONVOLUTIONS, lambda node: convolution.lower_convolution(node, convolution.Epilogue(), node.output)
    ),
}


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
        nodes[chain[-1]] = _wrapped(members, graph)
    return evolve(graph, nodes=tuple(nodes[at] for at in sorted(nodes)))


def covers(node: Node) -> bool:
    """Whether the library has kernels for this op."""
    return node.op.name in _RULES


def declines(node: Node) -> str | None:
    """Why a node that the library covers is better left to torch."""
    outcome = _declines_tensors(node) or _RULES[node.op.name](node)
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
                node = evolve(node, executor="torch") if declines(node) else _wrapped([node], graph)
            builder.append(node)
    return builder.finish(graph.outputs)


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
    mask = node.argument("attn_mask") if node.op.name in attention.OPS else None
    for value in (*node.inputs, *node.outputs):
        if value.is_tensor and value.device.type != "cpu":
            return f"it has a tensor on {value.device}"
        if value.is_tensor and value.dtype != torch.float32 and (value != mask or value.dtype != torch.bool):
            return f"its kernels for this op are for float32, not {value.dtype}"
    return None


def _wrapped(nodes: list[Node], graph: Graph) -> Node:
    return evolve(wrap(LibraryRegion, nodes, nodes[-1].outputs, graph.assumptions, EXECUTOR), aliases=())


def _lower(node: Node) -> CCall:
    assert isinstance(node.op, Region)
    inner = node.op.graph
    outer = dict(zip(inner.inputs, node.args, strict=True))
    *members, last = [replace_inputs(member, outer) for member in inner.nodes]
    members.append(evolve(last, outputs=node.outputs))
    with assuming(inner.assumptions):
        if len(members) == 1:
            outcome = _RULES[last.op.name](members[0])
        elif epilogue := convolution.epilogue_of(members):
            outcome = convolution.lower_convolution(members[0], epilogue, node.output)
        else:
            outcome = "the epilogue no longer fits"
    if isinstance(outcome, str):
        raise native.BuildError(f"{members[0].op} changed after it was claimed: {outcome}")
    return outcome
