"""Constant folding: computing at compile time the values that depend on no input."""

from typing import Any

import torch
from attrs import evolve

from sferic.ir import traits
from sferic.ir._torch import lowers_precision
from sferic.ir.builder import Builder
from sferic.ir.errors import ignoring
from sferic.ir.graph import Graph, Node
from sferic.ir.operators import prims
from sferic.ir.reference import run_node
from sferic.ir.storage import estimated_bytes, storages
from sferic.ir.types import ScalarType, TensorType
from sferic.ir.values import Literal, Value, map_values

LARGEST_CONSTANT = 8 << 20  # bytes
LARGEST_TOTAL = 64 << 20


class ConstantFolder:
    """The values found to be constant so far, with their contents."""

    def __init__(self) -> None:
        self.known: dict[Value, Any] = {}
        self._bytes_left = LARGEST_TOTAL

    def fold(self, node: Node) -> None:
        """Run a pure node if its arguments are known and its results are small."""
        known = self.known
        if not all(value in known for value in node.inputs) or "empty" in node.op.name or node.symbols:
            return
        if not all(isinstance(out.type, TensorType | ScalarType) and not out.requires_grad for out in node.outputs):
            return
        tensors = [output for output in node.outputs if output.is_tensor]
        size = 0 if node.aliases else sum(map(estimated_bytes, tensors))
        if size > min(LARGEST_CONSTANT, self._bytes_left) or any(tensor.device.type == "meta" for tensor in tensors):
            return
        # Torch's settings can lower some ops to TF32 or bfloat16, and may change before the constant is read.
        kinds = [kind for kind, ops in traits.follows_precision.items() if node.op in ops]
        if any(x.dtype is torch.float32 and lowers_precision(x.device, kind) for kind in kinds for x in tensors):
            return
        # An op that fails stays in the graph, and raises when it runs.
        device_type = tensors[0].device.type if tensors else "cpu"
        with ignoring(Exception), torch.autocast(device_type, enabled=False):
            results = dict(zip(node.outputs, run_node(node, map_values(node.args, known.__getitem__)), strict=True))
            if all((results[out].dtype, results[out].shape) == (out.dtype, out.shape) for out in tensors):
                self._bytes_left -= size
                known.update(results)

    def embed(self, graph: Graph) -> Graph:
        """Replace the computation of each known tensor that the rest of the graph reads by its contents."""
        known = self.known
        if not known:
            return graph
        roots = storages(graph)
        exposed = {roots.get(output, output) for output in graph.outputs}
        builder = Builder.like(graph)
        read = set(graph.outputs)
        backwards: list[Node] = []
        for node in reversed(graph.nodes):
            wanted = [output for output in node.outputs if output in read]
            if node.outputs and node.outputs[0] in known and all(map(_can_embed, wanted)):
                for output in wanted:
                    is_exposed = roots.get(output, output) in exposed
                    if node.op in traits.generates and not node.inputs and not is_exposed:
                        backwards.append(node)
                    else:
                        backwards += reversed(_contents(builder, output, known[output], is_exposed, node))
            else:
                read.update(node.inputs)
                backwards.append(node)
        return evolve(graph, nodes=tuple(reversed(backwards)))


def _can_embed(value: Value) -> bool:
    """A broadcast stays a view of the small tensor that it repeats."""
    return value.is_tensor and value.tensor.is_dense and estimated_bytes(value) <= LARGEST_CONSTANT


def _contents(builder: Builder, value: Value, tensor: torch.Tensor, exposed: bool, origin: Node) -> list[Node]:
    """Nodes that define `value` from its contents. What the caller can reach is made afresh on each call."""
    order = tuple(range(value.ndim)) if value.tensor.is_contiguous else value.tensor.order
    literal = Literal.of(tensor.permute(order))
    first = literal.data[: value.dtype.itemsize]
    builder.nodes, builder.source, builder.stem = [], origin.source, value.name
    with builder:
        if first and literal.data == first * tensor.numel():
            result = prims.full(literal.shape, tensor[(0,) * tensor.ndim].item(), value.dtype, value.device)
            exposed = False
        else:
            result = prims.constant(literal)
        if not value.tensor.is_contiguous:
            result = prims.permute(result, sorted(range(value.ndim), key=order.__getitem__))
        if exposed:
            prims.copy(result, value.strides)
    return [*builder.nodes[:-1], evolve(builder.nodes[-1], outputs=(value,))]
