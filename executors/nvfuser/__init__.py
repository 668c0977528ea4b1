"""The `nvfuser` executor: the planner's regions, scheduled and compiled by NVIDIA's nvFuser."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from sferic.executors.fusion import FusingExecutor, Limits, lower
from sferic.executors.fusion.primitives import name_of, tensors_of
from sferic.executors.gpu import missing
from sferic.executors.nvfuser.translation import DTYPES, OPS, Translation
from sferic.ir.errors import reraise_interruption
from sferic.ir.facts import known_at_least
from sferic.ir.graph import Node
from sferic.ir.regions import Region
from sferic.ir.sizes import Size, evaluate
from sferic.ir.types import ScalarType, TensorType, size_hint
from sferic.registry.executor import Kernel

__all__ = ["NvFuserExecutor", "executor"]

MOST_AXES = 8


class NvFuserExecutor(FusingExecutor, built_in=True):
    name = "nvfuser"
    priority = 90
    capture_safe = True
    device_type = "cuda"
    limits = Limits(crosswise_row=None, overwrites=False)  # nvFuser cuts a region itself, where its schedulers must
    ops = OPS
    dtypes = frozenset(DTYPES)

    def unavailable(self) -> str | None:
        if reason := missing("nvfuser_direct", "nvfuser"):
            return f"{reason}; nvFuser's wheels need Python 3.12 and torch 2.10"
        try:
            importlib.import_module("nvfuser_direct")
        except ImportError as error:
            return f"nvFuser doesn't load beside torch {torch.__version__} ({error}); run: pip install '.[nvfuser]'"
        return None

    def declines(self, node: Node) -> str | None:
        if reason := super().declines(node):
            return reason
        if name_of(node) == "slice" and node.args[4] != 1:
            return "it slices only with a step of 1"
        return next(filter(None, (_unfit(value.tensor) for value in (*tensors_of(node), node.output))), None)

    def build(self, nodes: Sequence[Node]) -> list[Kernel | Exception]:
        built: dict[Hashable, Kernel | Exception] = {}
        keys = [(lower(node), *(value.type for value in (*node.inputs, *node.outputs))) for node in nodes]
        for key, node in dict(zip(keys, nodes, strict=True)).items():
            try:
                fusion = NvFuserKernel(self, node)
                built[key] = Kernel(fusion, "fusion", str(fusion.definition), loads_late=True)
                fusion.compile()
            except Exception as error:
                reraise_interruption(error)
                built[key] = error
        return [built[key] for key in keys]

    def execute(self, fusion: NvFuserKernel, inputs: Sequence[Any]) -> Sequence[torch.Tensor]:
        """Launch on torch's current stream, after compiling if the inputs are of a new kind."""
        # Without contraction `x * s - max(x * s)` is 0 at the maximum, as it must be, or large scores overflow.
        outputs: list[torch.Tensor] = fusion.definition.execute(inputs, device=fusion.device, _disable_options=["fma"])
        return outputs


class NvFuserKernel:
    """The callable of a fusion node."""

    def __init__(self, executor: NvFuserExecutor, node: Node) -> None:
        assert isinstance(node.op, Region)
        self.graph = node.op.graph
        self.device = node.outputs[0].device
        translation = Translation(self.graph)
        self.definition = translation.definition
        self._dims = tuple(translation.dims)
        self._executor = executor
        sizes = [value.type.size if isinstance(value.type, ScalarType) else None for value in self.graph.inputs]
        self._symbols = {size.text: at for at, size in enumerate(sizes) if type(size) is Size}
        self._lock = threading.Lock()  # a definition is not made for threads

    def compile(self) -> None:
        """nvFuser compiles when it first runs. Run it now, on blanks, if the sizes are known."""
        if not self._symbols:
            kinds = [value.type for value in self.graph.inputs]
            self(*(kind.kind() if isinstance(kind, ScalarType) else _blank(kind, {}) for kind in kinds))

    def __call__(self, *args: Any) -> tuple[torch.Tensor, ...]:
        sizes = {name: args[at] for name, at in self._symbols.items()}
        with self._lock:
            results = self._executor.execute(self, [*args, *(evaluate(dim, sizes) for dim in self._dims)])
        # nvFuser may return a view of an input or of another output, or leave a broadcast unexpanded.
        taken = {arg.untyped_storage().data_ptr() for arg in args if isinstance(arg, torch.Tensor)}
        outputs = []
        for result, output in zip(results, self.graph.outputs, strict=True):
            memory, strides = result.untyped_storage().data_ptr(), tuple(evaluate(d, sizes) for d in output.strides)
            if memory in taken or not TensorType.of(result).has_strides(strides):
                result = _blank(output.type, sizes).copy_(result)
            taken.add(memory)
            outputs.append(result)
        return tuple(outputs)


def _blank(kind: Any, sizes: dict[str, int]) -> torch.Tensor:
    shape, strides = ([evaluate(dim, sizes) for dim in dims] for dims in (kind.shape, kind.strides))
    return torch.empty_strided(shape, strides, dtype=kind.dtype, device=kind.device)


def _unfit(kind: TensorType) -> str | None:
    if kind.ndim > MOST_AXES:
        return f"it takes tensors of at most {MOST_AXES} axes"
    if not all(isinstance(size, int) or known_at_least(size, 2) for size in kind.shape):
        return "it must know which axes have size 1, and here one may or may not"
    span = 1
    for axis in reversed(kind.order):
        size, stride = size_hint(kind.shape[axis]), size_hint(kind.strides[axis])
        if size > 1 and 0 < stride < span:
            return "the elements of a tensor overlap"
        span = max(span, stride * (size - 1) + 1)
    return None


executor = NvFuserExecutor()
