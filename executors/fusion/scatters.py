"""Writes to a small part of a tensor, such as one row of a cache, which a GPU kernel can make as it stores."""

import attrs
import torch

from sferic.ir.graph import Graph, Node, producers
from sferic.ir.ops import memory
from sferic.ir.ops.layouts import axis_of, padded, replaced
from sferic.ir.values import Value


@attrs.frozen
class Scatter:
    """A copy of `target` with `source` in one part: the view at `path`, or the slice at one `index` along `dim`."""

    target: Value
    source: Value
    path: memory.ViewPath = ()
    dim: int = 0
    index: Value | None = None
    wraps: bool = False  # a negative index counts from the end


def scatter_of(node: Node) -> Scatter | None:
    """None for any other op, and for several indices, which might be equal."""
    match node.op.name, node.args:
        case memory.update.name, (target, source, path) if path and memory.is_plain(path):
            return Scatter(target, source, path) if source.dtype == target.dtype else None
        case "aten.index_copy.default", (target, dim, index, source) if target.ndim:
            found = Scatter(target, source, dim=axis_of(dim, target.ndim), index=index)
        case "aten.index_put.default", (target, (*skipped, index), source, False):
            if index is None or any(each is not None for each in skipped):
                return None
            found = Scatter(target, source, dim=len(skipped), index=index, wraps=True)
        case _:
            return None
    is_one = index.shape == (1,) and index.dtype in (torch.int32, torch.int64) and index.device == target.device
    is_whole = (source.dtype, padded(source.shape, target.ndim)) == (target.dtype, replaced(target.shape, found.dim, 1))
    return found if is_one and is_whole and source.device == target.device else None


def scattered_outputs(graph: Graph) -> dict[int, int]:
    """For each output of a region that is a scatter, the position of its target among the inputs."""
    made_by = producers(graph)
    found = {at: scatter_of(made_by[output]) for at, output in enumerate(graph.outputs)}
    return {at: graph.inputs.index(scatter.target) for at, scatter in found.items() if scatter}
