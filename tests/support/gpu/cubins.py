"""Building kernels for an H100, and reading what the compilers made of them."""

import re
import subprocess
import tempfile

import triton
from attrs import frozen

from sferic.executors import cupy
from sferic.executors import triton as triton_executor
from tests.support.gpu import H100


@frozen
class Cubin:
    registers: int
    spills: int  # instructions that move registers to or from local memory
    loads: tuple[int, ...]  # the bits that each instruction reads from global memory
    stores: tuple[int, ...]
    instructions: tuple[str, ...]


def through_triton(source):
    return inspect(triton_executor.executor.compile(source, H100.capability).asm["cubin"])


def through_nvrtc(source):
    return inspect(cupy.executor.compile(source, H100.capability))


def inspect(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        code = subprocess.check_output(
            [triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True, stderr=subprocess.DEVNULL
        )
    assert re.search("sm_90|SM90", code)
    instructions = tuple(re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?([A-Z][\w.]*)", code))
    widths = [tuple(_bits(i) for i in instructions if i.startswith(kind)) for kind in ("LDG.", "STG.")]
    spills = sum(instruction.startswith(("STL", "LDL")) for instruction in instructions)
    return Cubin(int(re.search(r"REG:(\d+)", usage)[1]), spills, *widths, instructions)


def _bits(instruction):
    width = re.search(r"\.[US]?(8|16|64|128)\b", instruction)
    return int(width[1]) if width else 32
