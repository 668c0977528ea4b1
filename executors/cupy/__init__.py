"""The `cupy` executor: fused kernels in CUDA C, built by NVRTC and launched on torch's own stream and memory."""

import ctypes
import functools
import struct
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import torch

from sferic.executors.cupy.writer import CudaWriter
from sferic.executors.gpu import GpuExecutor, missing
from sferic.executors.gpu.launcher import Launch
from sferic.executors.gpu.source import KernelSource
from sferic.executors.gpu.tiling import WARP
from sferic.ir.errors import SfericError
from sferic.runtime import cache
from sferic.runtime._torch import raw_stream

__all__ = ["CupyExecutor", "executor"]

# Without contraction `x * s - max(x * s)` is 0 at the maximum, as it must be, or large scores overflow.
OPTIONS = ("--std=c++17", "--fmad=false")

_received: dict[str, bytes] = {}  # from saved files


class CupyExecutor(GpuExecutor, built_in=True):
    name = "cupy"
    priority = 70
    writer = CudaWriter

    def unavailable(self) -> str | None:
        return missing("cupy", "cupy")

    def compile(self, source: KernelSource, capability: int) -> bytes:
        key = _key(source, capability)
        cubin = _received.get(f"cubin-{key}") or cache.read("cubin", key, ".cubin")
        if cubin is None:
            cubin = build_cubin(source, capability)[0]
            cache.store("cubin", key, ".cubin", cubin)
        return cubin

    def binaries(self) -> dict[str, bytes]:
        return {f"cubin-{_key(*job)}": cubin for job, cubin in list(self._binaries.items())}

    def receive(self, binaries: Mapping[str, bytes]) -> None:
        _received.update({name: cubin for name, cubin in binaries.items() if name.startswith("cubin-")})

    def load(self, source: KernelSource, binary: Any, device: torch.device) -> Launch:
        from cupy.cuda import driver, runtime

        with torch.cuda.device(device.index):
            runtime.setDevice(device.index)  # binds the device's primary context, which is torch's too
            context = driver.ctxGetCurrent()
            function = driver.moduleGetFunction(driver.moduleLoadData(binary), source.name)
        threads = source.tile.warps * WARP

        def launch(grid: tuple[int, int], values: Sequence[int | float]) -> None:
            arguments = pack(source, values)
            with torch.cuda.device(device.index):
                driver.ctxSetCurrent(context)  # a thread of autograd's may not have called CUDA yet
                stream = raw_stream(device.index)
                driver.launchKernel(function, *grid, 1, threads, 1, 1, 0, stream, ctypes.addressof(arguments), 0)

        return launch


def _key(source: KernelSource, capability: int) -> str:
    from cupy.cuda import nvrtc

    return cache.key(source.text, header(), *OPTIONS, str(capability), str(nvrtc.getVersion()))


@functools.cache
def header() -> str:
    return resources.files(__name__).joinpath("tiles.cuh").read_text()


def build_cubin(source: KernelSource, capability: int, *options: str) -> tuple[bytes, str]:
    """The cubin, and what the compiler said."""
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(source.text, f"{source.name}.cu", [header().encode()], [b"tiles.cuh"])
    try:
        nvrtc.compileProgram(program, [f"-arch=sm_{capability}", *OPTIONS, *options])
        # CuPy drops the cubin's last byte, as if it ended a string.
        return nvrtc.getCUBIN(program) + b"\0", nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        raise SfericError(f"NVRTC can't build {source.name}: {nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)


def pack(source: KernelSource, values: Sequence[int | float]) -> ctypes.Array[ctypes.c_uint64]:
    """Arguments as the driver takes them: a pointer to each value. The values follow, 8 little-endian bytes apiece."""
    count = len(values)
    words = (ctypes.c_uint64 * (2 * count))()
    start = ctypes.addressof(words) + 8 * count
    kinds = "".join(["d" if p.dtype == torch.float64 and not p.is_tensor else "q" for p in source.parameters])
    struct.pack_into(f"<{count}Q{kinds}", words, 0, *range(start, start + 8 * count, 8), *values)
    return words


executor = CupyExecutor()
