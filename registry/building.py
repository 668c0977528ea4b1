"""Asking each executor for the kernels of the nodes that it claimed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from attrs import evolve

from sferic.ir.errors import SfericError
from sferic.ir.graph import Node, Region
from sferic.ir.kernel import Kernel
from sferic.ir.text.printer import format_type
from sferic.ir.types import TensorType
from sferic.ir.values import Value
from sferic.registry.executor import Executor, ExecutorError, blaming


def build_kernels(nodes: Sequence[Node], executors: Sequence[Executor]) -> list[Kernel]:
    """A kernel for each claimed node. Raises ExecutorError for the first executor that fails."""
    kernels: dict[int, Kernel] = {}
    for executor in executors:
        positions = [at for at, node in enumerate(nodes) if node.executor == executor.name]
        if not positions:
            continue
        with blaming(executor, "building its kernels"):
            built = dict(zip(positions, executor.build([nodes[at] for at in positions]), strict=True))
        is_ours = type(executor).__module__.startswith("sferic.executors.")
        for position, kernel in built.items():
            node = nodes[position]
            if not isinstance(kernel, Kernel):
                wrong = TypeError(f"it returned a {type(kernel).__name__}, not a Kernel")
                doing = f"building {node.op}" + (f" ({node.source})" if node.source else "")
                raise ExecutorError(executor, doing, kernel if isinstance(kernel, Exception) else wrong)
            kernels[position] = kernel if is_ours else _distrusted(kernel, node, executor)
    for position, node in enumerate(nodes):
        if position not in kernels:
            raise SfericError(f"`{node}` is claimed by {node.executor!r}, which is not among the executors in use")
    return [kernels[position] for position in range(len(nodes))]


def _distrusted(kernel: Kernel, node: Node, executor: Executor) -> Kernel:
    """Native kernels read whatever a plugin returns, so it must have the promised type."""
    several = kernel.returns_tuple or isinstance(node.op, Region) or len(node.outputs) != 1

    def call(*args: Any, **kwargs: Any) -> Any:
        with blaming(executor, f"running {kernel.name}"):
            result = kernel.call(*args, **kwargs)
            results = (result if several else (result,)) if node.outputs else ()
            if not isinstance(results, tuple | list) or len(results) != len(node.outputs):
                raise SfericError(f"it returned a {type(result).__name__}, not {len(node.outputs)} values in a tuple")
            for output, actual in zip(node.outputs, results, strict=True):
                _require_type(output, actual)
        return result

    return evolve(kernel, call=call)


def _require_type(output: Value, actual: object) -> None:
    wanted = output.type
    if not isinstance(wanted, TensorType):
        return
    if not isinstance(actual, torch.Tensor):
        raise SfericError(f"it returned a {type(actual).__name__}, not {format_type(wanted)}")
    agrees = (actual.dtype, actual.device, actual.ndim) == (wanted.dtype, wanted.device, wanted.ndim)
    if not agrees or any(isinstance(a, int) and a != b for a, b in zip(wanted.shape, actual.shape, strict=True)):
        raise SfericError(f"it returned {format_type(TensorType.of(actual))}, not {format_type(wanted)}")
