"""Fixed C kernels for what fusion can't express: matrix products, attention, convolution and recurrent layers.

This file is the library's part in each step of the `cpu` executor: `arrange`, `training_form`, `prepare`, `declines`,
`fuse`, `absorb`, `freeze` and `build`.

- `matmul.py`, `attention.py`, `convolution.py`, `pooling.py`, `resampling.py` and `recurrence.py` each turn a node into
  a C call, or say why torch should run it. `attention_few.py` does so for a step of decoding, and takes in the growth
  of its cache.
- `products.py` describes a product's matrices, and `pairs.py` does so for dot products of narrow types.
- `quantized.py` has the products with integer weights, and `grouped.py` those of a mixture of experts.
- `volumes.py` rewrites a convolution in three dimensions as one in two.
- `layout.py` makes convolutions channels-last, and `images.py` describes such tensors to kernels. `filters.py`
  describes their weights, and `weight_gradient.py` makes the call for a weight's gradient.
- `absorption.py` merges the fusions beside a kernel into it, and `fused.py` makes block functions of them.
- `sources.py` reads the C files.
"""

from collections.abc import Callable, Sequence, Set
from typing import Any

import torch
from attrs import evolve

from sferic.executors.cpu import native
from sferic.executors.cpu.library import (
    absorption,
    attention,
    attention_few,
    convolution,
    grouped,
    layout,
    matmul,
    pooling,
    quantized,
    recurrence,
    resampling,
    volumes,
)
from sferic.executors.cpu.library.absorption import library_region
from sferic.executors.cpu.library.fused import Fused
from sferic.executors.cpu.library.sources import FLOATS, Packing
from sferic.executors.cpu.native import CCall, Lowering
from sferic.executors.cpu.native.runs import EXECUTOR
from sferic.ir.builder import Builder
from sferic.ir.definitions import Rule
from sferic.ir.facts import assuming
from sferic.ir.graph import Graph, Node
from sferic.ir.operators import prims
from sferic.ir.ops.matmul import einsum_as_product
from sferic.ir.ops.memory import WORKSPACE_HEADER, workspace
from sferic.ir.regions import LibraryRegion
from sferic.ir.rewriting import expand, rewrite
from sferic.ir.sizes import Dim
from sferic.ir.values import Value, map_values
from sferic.registry.executor import Kernel

# Rewritten before claiming, so that each part goes to whichever executor is best for it.
_EXPANSIONS: dict[str, Callable[[Node], Any]] = {
    "aten._native_multi_head_attention.default": expand,
    "aten._transformer_encoder_layer_fwd.default": expand,
    "aten.einsum.default": lambda node: (
        _in_own_layout(node, einsum_as_product) if node.output.dtype in FLOATS else None
    ),
    **dict.fromkeys(matmul.OPS, lambda node: expand(node, lambda *_: matmul.term_by_term(node))),
    **dict.fromkeys(quantized.FORMS, quantized.as_plain_product),
    **dict.fromkeys(recurrence.FORMS, lambda node: expand(node, training_form(node))),
}
_RULES: dict[str, Callable[[Node, Fused], CCall | str]] = {
    **dict.fromkeys(matmul.OPS, matmul.lower),
    **dict.fromkeys(attention.OPS, attention.lower),
    quantized.INTEGER_PRODUCT: quantized.lower_integer_product,
    quantized.INT4_PRODUCT: quantized.lower_int4_product,
    **convolution.RULES,
    **grouped.RULES,
    **pooling.RULES,
    **resampling.RULES,
    **recurrence.RULES,
}
# Whether an op's kernel calls an epilogue. If so, its rule must take the node with any tail, or with none.
_TAKES_TAIL: dict[str, Callable[[Node], bool]] = {
    **dict.fromkeys(matmul.OPS, matmul.takes_tail),
    **dict.fromkeys((*convolution.OPS, quantized.INTEGER_PRODUCT), lambda node: True),
}
_PACKINGS: dict[str, Callable[[Node], Packing | None]] = {
    **dict.fromkeys(matmul.OPS, matmul.packing),
    **dict.fromkeys(convolution.OPS, convolution.packing),
    **recurrence.PACKINGS,
}
# The other kernels are for float32.
_CHECKS_DTYPES = {
    *_EXPANSIONS,
    *convolution.OPS,
    *pooling.RULES,
    *resampling.RULES,
    *grouped.RULES,
    *attention.OPS,
    quantized.INTEGER_PRODUCT,
}
# By position, the strides of the copies that a node needs of its operands.
_OPERAND_LAYOUTS: dict[str, Callable[[Node], dict[int, tuple[Dim, ...]]]] = {
    **dict.fromkeys(convolution.RULES, convolution.operand_layouts),
    **dict.fromkeys(resampling.RULES, resampling.operand_layouts),
}


def arrange(graph: Graph) -> Graph:
    """Make convolutions channels-last before autograd."""
    with assuming(graph.assumptions):
        return layout.carry_channels_last(graph, is_pinned=False)


def training_form(node: Node) -> Rule | None:
    """A recurrent layer, or a convolution in three dimensions, is differentiated in the parts that the library runs."""
    return volumes.form(node) if volumes.takes(node) else recurrence.FORMS.get(node.op.name)


def prepare(graph: Graph) -> Graph:
    """Expand compound ops, and give convolutions the form and the layout that their kernels take."""
    if any(map(_is_compound, graph.nodes)):
        graph = rewrite(graph, lambda node: _EXPANSIONS[node.op.name](node) if _is_compound(node) else None)
    with assuming(graph.assumptions):
        if any(map(volumes.takes, graph.nodes)):
            graph = layout.carry_channels_last(graph, is_pinned=True)
            graph = rewrite(
                graph, lambda node: _in_own_layout(node, volumes.form(node)) if volumes.takes(node) else None
            )
        if any(map(convolution.takes, graph.nodes)):
            graph = layout.carry_channels_last(convolution.in_kernel_forms(graph), is_pinned=True)
    return graph


def covers(node: Node) -> bool:
    """Whether the library has kernels for this op."""
    return node.op.name in _RULES


def declines(node: Node) -> str | None:
    """Why a node that the library covers is better left to torch."""
    outcome = _declines_tensors(node) or _RULES[node.op.name](node, Fused.alone(node))
    return outcome if isinstance(outcome, str) else None


def fuse(graph: Graph) -> Graph:
    """Wrap each claimed node in a region of its own. One whose operands have since changed layout may go to torch."""
    graph = attention_few.join_caches(graph, declines)
    builder = Builder.like(graph)
    copies: dict[tuple[Value, tuple[Dim, ...]], Value] = {}

    def laid_out(x: Value, strides: tuple[Dim, ...]) -> Value:
        """The copy fuses with whatever computes the operand."""
        if (x, strides) not in copies:
            copies[x, strides] = prims.copy(x, strides)
            builder.nodes[-1] = evolve(builder.nodes[-1], executor=EXECUTOR)
        return copies[x, strides]

    with builder, assuming(graph.assumptions):
        for node in graph.nodes:
            builder.source = node.source
            if node.is_barrier:
                copies.clear()
            if node.executor == EXECUTOR and covers(node):
                wanted = _OPERAND_LAYOUTS[node.op.name](node) if node.op.name in _OPERAND_LAYOUTS else {}
                args = tuple(laid_out(x, wanted[at]) if at in wanted else x for at, x in enumerate(node.args))
                node = evolve(node, args=args)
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


def freeze(graph: Graph, constants: Set[Value]) -> Graph:
    """Give each kernel that packs a constant weight a workspace, in which it does so only once."""
    with Builder.like(graph) as builder, assuming(graph.assumptions):
        builder.reserve(value for node in graph.walk() for value in node.outputs)
        for node in graph.nodes:
            if isinstance(node.op, LibraryRegion) and not constants >= set(node.inputs):
                inner = node.op.graph
                head = next(filter(covers, inner.nodes))
                packing = _PACKINGS[head.op.name](head) if head.op.name in _PACKINGS else None
                weight = dict(zip(inner.inputs, node.args, strict=True)).get(packing.weight) if packing else None
                if packing and weight in constants:
                    memory = workspace(weight, packing.layout, WORKSPACE_HEADER + 4 * packing.floats)
                    builder.nodes[-1] = evolve(builder.nodes[-1], executor="torch")
                    region = LibraryRegion(evolve(inner, inputs=(*inner.inputs, memory)), has_workspace=True)
                    node = evolve(node, op=region, args=(*node.args, memory))
            builder.append(node)
    return builder.finish(graph.outputs)


def build(nodes: Sequence[Node], lower_fusion: Lowering) -> list[Kernel | Exception]:
    """Kernels for the library's regions, for fusions and for runs of both."""
    return native.build(nodes, lambda node: _lower(node) if isinstance(node.op, LibraryRegion) else lower_fusion(node))


def _in_own_layout(node: Node, form: Rule) -> Value | None:
    """Expand a node whose form ends in a view, which may have other strides than the node's readers expect."""
    if (results := expand(node, form)) is None:
        return None
    (result,), strides = results, node.output.strides
    return result if result.tensor.has_strides(strides) else prims.copy(result, strides)


def _is_compound(node: Node) -> bool:
    if node.op.name not in _EXPANSIONS or node.executor or _declines_tensors(node):
        return False
    return node.op.name not in matmul.OPS or matmul.is_tiny(node)


def _declines_tensors(node: Node) -> str | None:
    """Why a node's devices or dtypes rule the library out, if they do."""
    for value in (*node.inputs, *node.outputs):
        if value.is_tensor and value.device.type != "cpu":
            return f"it has a tensor on {value.device}"
        if value.is_tensor and value.dtype != torch.float32 and node.op.name not in _CHECKS_DTYPES:
            return f"its kernels for this op are for float32, not {value.dtype}"
    return None


def _lower(node: Node) -> CCall:
    assert isinstance(node.op, LibraryRegion)
    inner = node.op.graph
    packed = inner.inputs[-1] if node.op.has_workspace else None
    at, head = next((at, member) for at, member in enumerate(inner.nodes) if covers(member))
    with assuming(inner.assumptions):
        fused = Fused(head, inner.outputs, inner.nodes[:at], inner.nodes[at + 1 :], inner.assumptions, packed)
        outcome = _RULES[head.op.name](head, fused)
    if isinstance(outcome, str):
        raise native.BuildError(f"{head.op} changed after it was claimed: {outcome}")
    outer = dict(zip(inner.inputs + inner.outputs, node.args + node.outputs, strict=True))
    return evolve(outcome, arguments=map_values(outcome.arguments, outer.__getitem__))
