"""`FusingExecutor`, the base of the executors that run many primitives as one kernel.

Planning decides which primitives share a kernel:

- `primitives.py`: the primitives that can fuse, their costs, and an executor's `Limits`.
- `materialization.py`: which values are computed once (roots), and which are inlined into each reader.
- `grouping.py`: which roots share a kernel, and the topological order of the kernels.
- `planner.py`: the pass that runs those two, and wraps each group in a fusion region.

Lowering turns one region into what the C, Triton and CUDA C renderers read:

- `indices.py`: the iteration domain (a kernel's loop axes), and index expressions over it.
- `loop_ir.py`: the loop IR, `LoopKernel`: loads, arithmetic, reductions and stores at each point of the domain.
- `lowering.py`: `lower`, from a region to its loop IR.
- `scatters.py`: the writes to a part of a tensor that a store can make.
"""

import torch

from sferic.executors.fusion import planner
from sferic.executors.fusion.loop_ir import SCALAR_DTYPES, LoopKernel
from sferic.executors.fusion.lowering import lower, operand_dtypes
from sferic.executors.fusion.primitives import ELEMENTWISE, FUSIBLE, REDUCTIONS, Limits, name_of, tensors_of
from sferic.ir.facts import known_at_least
from sferic.ir.graph import Graph, Node
from sferic.ir.regions import Region
from sferic.ir.types import ScalarType
from sferic.ir.values import Literal
from sferic.registry.executor import Executor

__all__ = ["FusingExecutor", "Limits", "LoopKernel", "kernel_name", "lower"]

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class FusingExecutor(Executor):
    """Claims primitives, and has the planner wrap them in regions of kind "fusion".

    A subclass writes `build`. It gets those regions, and either reads their graphs or calls `lower` on them.
    """

    fuses = True
    device_type = "cpu"
    limits = Limits()
    ops: frozenset[str] = FUSIBLE
    dtypes: frozenset[torch.dtype] = frozenset((*_FLOATS, *_INTEGERS, torch.bool))

    def declines(self, node: Node) -> str | None:
        if name_of(node) not in self.ops:
            return super().declines(node)
        if reason := self.declines_tensors(node):
            return reason
        kinds = [value.type for value in node.inputs if not value.is_tensor]
        odd_value = any(not isinstance(kind, ScalarType) or kind.kind not in SCALAR_DTYPES for kind in kinds)
        if odd_value or any(isinstance(arg, complex | Literal) for arg in node.args):
            return "an operand is neither a tensor of the graph nor a real number"
        if node.output.tensor.numel == 0:
            return "the result is empty"
        return self._declines_operands(node)

    def declines_tensors(self, node: Node) -> str | None:
        for tensor in (*tensors_of(node), node.output):
            if tensor.device.type != self.device_type or tensor.device != node.output.device:
                return f"it has a tensor on {tensor.device}"
            if tensor.dtype not in self.dtypes:
                return f"it has no kernels for {tensor.dtype}"
        return None

    def fuse(self, graph: Graph) -> Graph:
        return planner.fuse(graph, self.name, self.limits)

    def _declines_operands(self, node: Node) -> str | None:
        name = name_of(node)
        if name == "cat" and len(node.args[0]) > self.limits.parts:
            return f"it joins at most {self.limits.parts} tensors"
        if name == "take" and not known_at_least(node.args[0].shape[node.args[1]], 1):
            return "the axis that is indexed may be empty"
        if name in ("amax", "amin") and not all(known_at_least(node.args[0].shape[d], 1) for d in node.args[1]):
            return "the axis that is reduced may be empty"
        if name != "cat" and any(operand.tensor.numel == 0 for operand in tensors_of(node)):
            return "an operand is empty"
        if name in ("floor_div", "remainder"):
            dtype, divisor = operand_dtypes(node)[0], node.args[1]
            if dtype not in _INTEGERS or type(divisor) is not int or not 0 < divisor <= torch.iinfo(dtype).max:
                return "it divides with rounding only integers, by a constant above zero"
        if name in ("pow", "div") and node.output.dtype not in _FLOATS:
            return f"it has `{name}` only for floats"
        return None


def kernel_name(node: Node) -> str:
    """A name for profiles, from a fusion's reductions and costly ops: `fused_amax_exp_sum`."""
    assert isinstance(node.op, Region)
    names = list(dict.fromkeys(map(name_of, node.op.graph.nodes)))
    notable = [name for name in names if name in (*REDUCTIONS, "cat", "take") or ELEMENTWISE.get(name, 0) > 10]
    return "_".join(["fused", *(notable or [name for name in names if name in ELEMENTWISE] or names)[:4]])
