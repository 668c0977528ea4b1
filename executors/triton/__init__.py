"""The `triton` executor: fused kernels, written in Triton."""

from __future__ import annotations

import atexit
import hashlib
import linecache
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from sferic.executors.gpu.executor import GpuExecutor, missing
from sferic.executors.gpu.launcher import Launch
from sferic.executors.gpu.tiling import VECTOR, WARP
from sferic.executors.gpu.writer import Source
from sferic.executors.triton import cross_entropy
from sferic.executors.triton.writer import TritonWriter, signature
from sferic.ir.definitions import Rule
from sferic.ir.graph import Node
from sferic.ir.private.cuda import raw_stream

__all__ = ["TritonExecutor", "executor"]

_loaded: weakref.WeakSet[Any] = weakref.WeakSet()


class TritonExecutor(GpuExecutor, built_in=True):
    name = "triton"
    priority = 80
    writer = TritonWriter

    def unavailable(self) -> str | None:
        return missing("triton", "triton")

    def gradient(self, node: Node) -> Rule | None:
        return cross_entropy.gradient if cross_entropy.covers(node) else super().gradient(node)

    def compile(self, source: Source, capability: int) -> Any:
        import triton
        from triton.backends.compiler import GPUTarget

        hints = {}
        for at, parameter in enumerate(source.parameters):
            if parameter.is_tensor and source.tile.aligned:
                hints[at,] = [["tt.divisibility", 16]]
            elif parameter.dim in source.tile.multiples:
                hints[at,] = [["tt.divisibility", VECTOR]]
        options = {
            "num_warps": source.tile.warps,
            "num_stages": 1,
            "enable_fp_fusion": False,  # `x * s - max(x * s)` must be 0 at the maximum, or large scores overflow
            "enable_reflect_ftz": False,
            "debug": "tl.device_assert" in source.text,
            "sanitize_overflow": False,
        }
        tree = triton.compiler.ASTSource(define(source)[source.name], signature(source.parameters), {}, hints)
        return triton.compile(tree, target=GPUTarget("cuda", capability, WARP), options=options)

    def load(self, source: Source, binary: Any, device: torch.device) -> Launch:
        # A compiled kernel binds itself to the device that is current when it is first given a grid.
        kernel = binary if device.index == 0 else self.compile(source, binary.metadata.target.arch)
        with torch.cuda.device(device.index):
            kernel[1, 1, 1]  # this loads it, for which Triton needs a C compiler
        _loaded.add(kernel)

        def launch(grid: tuple[int, int], values: Sequence[int | float]) -> None:
            with torch.cuda.device(device.index):
                kernel[(*grid, 1)](*values, stream=raw_stream(device.index))

        return launch


def define(source: Source) -> dict[str, Any]:
    """Run the source as a module. Triton reads its text back through `inspect`, so `linecache` must have it."""
    file = f"<{source.name} {hashlib.sha256(source.text.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = (len(source.text), None, source.text.splitlines(keepends=True), file)
    names: dict[str, Any] = {"__name__": "sferic_kernel"}
    exec(compile(source.text, file, "exec"), names)
    return names


@atexit.register
def _disown_modules() -> None:
    """Python tears Triton down before our kernels, and each would then print a traceback as it unloads itself."""
    for kernel in _loaded:
        kernel.module = None


executor = TritonExecutor()
