"""Building kernels for an H100, and reading what the compilers made of them."""

import contextlib
import functools
import io
import re
import subprocess
import tempfile

import triton
from attrs import frozen

from sferic.executors.cupy import build_cubin
from sferic.executors.triton import TritonExecutor
from tests.support.gpu import H100


@frozen
class Cubin:
    binary: bytes
    log: str  # what ptxas reported

    @property
    def registers(self):
        return int(re.search(r"for 'sm_90.*Used (\d+) registers", self.log, re.DOTALL)[1])

    @property
    def spills(self):
        return sum(map(int, re.search(r"(\d+) bytes spill stores, (\d+) bytes spill loads", self.log).groups()))

    @functools.cached_property
    def instructions(self):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.binary)
            file.flush()
            done = subprocess.run(
                [triton.knobs.nvidia.nvdisasm.path, "-c", "-ndf", file.name], capture_output=True, text=True
            )
        return re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?([A-Z][\w.]*)", done.stdout)

    @property
    def loads(self):
        """The bits that each instruction reads from global memory."""
        return [_bits(instruction) for instruction in self.instructions if instruction.startswith("LDG.")]

    @property
    def stores(self):
        return [_bits(instruction) for instruction in self.instructions if instruction.startswith("STG.")]


def through_triton(source):
    with (
        triton.knobs.nvidia.scope(),
        triton.knobs.compilation.scope(),
        contextlib.redirect_stdout(io.StringIO()) as log,
    ):
        triton.knobs.nvidia.dump_ptxas_log = triton.knobs.compilation.always_compile = True
        return Cubin(TritonExecutor().compile(source, H100.capability).asm["cubin"], log.getvalue())


def through_nvrtc(source):
    from cupy.cuda import nvrtc

    uncached = ["--no-cache"] if nvrtc.getVersion() >= (12, 9) else []  # older ones have no cache
    return Cubin(*build_cubin(source, H100.capability, "--ptxas-options=-v", *uncached))


def _bits(instruction):
    width = re.search(r"\.[US]?(8|16|64|128)\b", instruction)
    return int(width[1]) if width else 32
