"""The `triton` executor: fused kernels, and those for decoding, written in Triton.

- `writer.py` writes a stage of `executors/gpu/` in Triton. `cache_files.py` takes built kernels to another machine.
- `multi_tensor.py` and `bundles.py` make one launch of several kernels.
- `decoding.py` serves steps of a few rows. It has products (`products.py`, `product_groups.py`, `product_writer.py`),
  attention (`attention.py`, `attention_writer.py`) and writes to a cache (`cache_writes.py`). `neighbours.py` finds the
  primitives that each of those can take in.
"""

import atexit
import contextlib
import functools
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from attrs import evolve

from sferic.executors.gpu import GpuExecutor, missing
from sferic.executors.gpu.launcher import Launch
from sferic.executors.gpu.source import KernelSource
from sferic.executors.gpu.tiling import WARP, GpuSchedule, Tile
from sferic.executors.triton import cache_files, decoding
from sferic.executors.triton.bundles import form_bundles
from sferic.executors.triton.multi_tensor import form_multi_tensor_kernels
from sferic.executors.triton.writer import TritonWriter, divisor_of, signature
from sferic.ir.definitions import Rule
from sferic.ir.emitter import compile_python
from sferic.ir.facts import known_at_least
from sferic.ir.graph import Graph, Node
from sferic.ir.ops.losses import MEAN, NONE
from sferic.ir.ops.normalization import below_peak
from sferic.ir.ops.terms import Term, positions, term, unsqueezed, where
from sferic.ir.sizes import Dim
from sferic.ir.values import Value
from sferic.runtime._torch import current_device, native_launcher, raw_stream

__all__ = ["TritonExecutor", "executor"]

_FORMATS = {torch.float64: "d", torch.int64: "l", torch.int32: "i"}
_loaded: weakref.WeakSet[Any] = weakref.WeakSet()
_parsing = threading.RLock()


class TritonExecutor(GpuExecutor, built_in=True):
    name = "triton"
    priority = 80
    writer = TritonWriter
    # Kernels that share only a number, as an optimizer's do, stay alike, and so can share a multi-tensor launch.
    limits = evolve(GpuExecutor.limits, fewest_shared=2)

    def unavailable(self) -> str | None:
        return missing("triton", "triton")

    def declines(self, node: Node) -> str | None:
        if not decoding.covers(node):
            return super().declines(node)
        return self.declines_tensors(node) or decoding.declines(node) or self.declines_hardware(node)

    def fuse(self, graph: Graph) -> Graph:
        return decoding.fuse(graph, self, super().fuse)

    def finish(self, graph: Graph) -> Graph:
        graph = form_multi_tensor_kernels(graph, self.name, self.schedule)
        return form_bundles(graph, self.name, self.schedule)

    def schedule(self, node: Node) -> GpuSchedule:
        return decoding.schedule(node)

    def write(self, stage: Any, tile: Tile) -> KernelSource:
        return decoding.write(stage, tile)

    def gradient(self, node: Node) -> Rule | None:
        return _cross_entropy_gradient if _is_plain_cross_entropy(node) else super().gradient(node)

    def compile(self, source: KernelSource, capability: int) -> Any:
        import triton
        from triton.backends.compiler import GPUTarget

        divisors = [divisor_of(parameter, source.tile) for parameter in source.parameters]
        hints = {(at,): [["tt.divisibility", divisor]] for at, divisor in enumerate(divisors) if divisor}
        options = {
            "num_warps": source.tile.warps,
            "maxnreg": source.tile.registers,
            "num_stages": 1,
            "enable_fp_fusion": False,  # `x * s - max(x * s)` must be 0 at the maximum, or large scores overflow
            "enable_reflect_ftz": False,
            "debug": "tl.device_assert" in source.text,
            "sanitize_overflow": False,
        }
        tree = _serial_source()(define(source)[source.name], signature(source.parameters), {}, hints)
        return triton.compile(tree, target=GPUTarget("cuda", capability, WARP), options=options)

    def binaries(self) -> dict[str, bytes]:
        return cache_files.collect(list(self._binaries.values()))

    def receive(self, binaries: Mapping[str, bytes]) -> None:
        cache_files.install(binaries)

    def load(self, source: KernelSource, binary: Any, device: torch.device) -> Launch:
        # A compiled kernel binds itself to the device that is current when it is first given a grid.
        kernel = binary if device.index == 0 else self.compile(source, binary.metadata.target.arch)
        with torch.cuda.device(device.index):
            kernel[1, 1, 1]  # this loads it, for which Triton needs a C compiler
        _loaded.add(kernel)
        return _launcher(kernel, source, device.index)


def _launcher(kernel: Any, source: KernelSource, index: int) -> Launch:
    """`kernel[grid]` would take several times as long, to prepare for hooks and for scratch memory."""
    run, metadata = kernel.run, kernel.metadata
    kinds = "".join("K" if parameter.is_tensor else _FORMATS[parameter.dtype] for parameter in source.parameters)
    has_scratch = metadata.global_scratch_size or metadata.profile_scratch_size
    native = None if has_scratch else native_launcher(kernel.function, metadata.num_warps, metadata.shared, kinds)

    def launch(grid: tuple[int, int], values: Sequence[int | float]) -> None:
        x, y = grid
        if native is not None and current_device() == index:
            try:
                return native(x, y, 1, raw_stream(index), *values)
            except RuntimeError:
                pass  # a thread of autograd's may have no context yet. Triton sets one, or else raises the error again
        with contextlib.nullcontext() if current_device() == index else torch.cuda.device(index):
            run(x, y, 1, raw_stream(index), kernel.function, kernel.packed_metadata, None, None, None, *values)
        return None

    return launch


def define(source: KernelSource) -> dict[str, Any]:
    """Run the source as a module. Triton reads its text back through `inspect`, which `compile_python` allows."""
    names: dict[str, Any] = {"__name__": "sferic_kernel"}
    exec(compile_python(source.text, source.name), names)
    return names


@functools.cache
def _serial_source() -> Any:
    """Triton's `ASTSource`, with the two methods that call `ast.parse` taking turns between threads.

    Early releases of Python 3.11 and 3.12 raise `SystemError` when two parses overlap. These methods hold the GIL
    anyway; the compiler's later stages still run side by side.
    """
    from triton.compiler import ASTSource

    class SerialSource(ASTSource):  # type: ignore[misc]
        def hash(self) -> Any:
            with _parsing:
                return super().hash()

        def make_ir(self, *args: Any, **kwargs: Any) -> Any:
            with _parsing:
                return super().make_ir(*args, **kwargs)

    return SerialSource


@atexit.register
def _disown_modules() -> None:
    """Python tears Triton down before our kernels, and each would then print a traceback as it unloads itself."""
    for kernel in _loaded:
        kernel.module = None


def _is_plain_cross_entropy(node: Node) -> bool:
    """Whether the node is the loss of a matrix of logits against class numbers, with no weights or smoothing."""
    if node.op.packet != "aten.cross_entropy_loss":
        return False
    logits, labels, weight, _, _, smoothing = node.args
    is_matrix = logits.ndim == 2 and known_at_least(logits.shape[1], 1)
    return bool(is_matrix and labels.dtype == torch.int64 and weight is None and smoothing == 0)


def _cross_entropy_gradient(
    grad: Value, out: Value, logits: Value, labels: Value, _: None, reduction: int, ignored: Dim, *__: Any
) -> Value:
    """Made of primitives, so that it fuses with the cast or the capping that comes before the loss in language models.

    Forward reads the logits once. Backward reads them once more, and writes their gradient. No probability is stored.
    """
    x, label = term(logits), Term(unsqueezed(labels, 1))
    counts = label.ne(ignored)
    upstream = term(unsqueezed(grad, 1) if reduction == NONE else grad)
    if reduction == MEAN:
        upstream = upstream / counts.to(x.dtype).sum((0, 1))
    shifted, _peak = below_peak(x, (1,))  # added to a huge peak, the logarithm would be rounded away
    probabilities = (shifted - shifted.exp().sum((1,)).log()).exp()
    is_label = positions(logits, 1).to(torch.int32).eq(label.to(torch.int32))
    return (where(is_label, probabilities - 1.0, probabilities) * where(counts, upstream, 0.0)).value


executor = TritonExecutor()
