"""The cpu executor's fused kernels as programs of their own: for sanitizers, other compilers and other processors."""

import ctypes
import functools
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch

from sferic import Kernel
from sferic.executors import cpu
from sferic.executors.cpu import fusion_call
from sferic.executors.cpu.native import Scratch
from sferic.executors.fusion import FusingExecutor
from sferic.ir.sizes import Size, evaluate
from sferic.ir.values import Value

THREADS = 3
_SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O1"]
# The compiler's command, what runs its programs, and the feature that this processor needs for that.
TARGETS = {
    "sanitized": (["gcc", "-march=native", *_SANITIZERS], [], ""),
    "sanitized_portable": (["gcc", *_SANITIZERS], [], ""),  # sanitizers can't see into masked instructions
    "avx2": (["gcc", "-march=haswell"], [], "avx2"),
    "avx512": (["gcc", "-march=skylake-avx512"], [], "avx512vl"),
    "clang": (["clang", "-march=native"], [], ""),
    "arm": (["aarch64-linux-gnu-gcc", "-static"], ["qemu-aarch64"], ""),
}
_FOLDER = Path(cpu.__file__).resolve().parent
_FLAGS = ["-O2", "-w", "-fno-math-errno", "-fno-strict-aliasing", "-fwrapv", "-ffp-contract=off"]


def build_program(target, sources, program, flags=()):
    """Gives the command that runs the program. Skips the test where the target can't be built or run."""
    (compiler, *options), runner, feature = TARGETS[target]
    if not all(map(shutil.which, [compiler, *runner])):
        pytest.skip(f"{target} needs {' and '.join([compiler, *runner])}")
    if feature and not (Path("/proc/cpuinfo").exists() and feature in Path("/proc/cpuinfo").read_text().split()):
        pytest.skip(f"this processor has no {feature}")
    includes = [f"-I{_FOLDER}", f"-I{_FOLDER / 'native'}"]
    subprocess.run([compiler, *_FLAGS, *flags, *options, *includes, *sources, "-o", program, "-lm"], check=True)
    return [*runner, program]


class StandaloneExecutor(FusingExecutor):
    limits = cpu.executor.limits

    def __init__(self, target, folder):
        super().__init__(target)
        self.folder = folder
        self.commands = {}

    def build(self, nodes):
        return [Kernel(functools.partial(_run, self.command(fusion_call(node)), node), "kernel") for node in nodes]

    def command(self, call):
        source = call.source
        if source not in self.commands:
            path = self.folder / f"kernel{len(self.commands)}.c"
            path.write_text(source)
            sources = [path, Path(__file__).with_suffix(".c")]
            self.commands[source] = build_program(self.name, sources, path.with_suffix(""), ["-fopenmp", *call.flags])
        return self.commands[source]


def _run(command, node, *args):
    symbols = {str(formal): actual for formal, actual in zip(node.args, args, strict=True) if isinstance(formal, Size)}
    actuals = dict(zip(node.args, args, strict=True))
    for value, shared in zip(node.outputs, node.aliases or [None] * len(node.outputs), strict=True):
        shape, strides = ([evaluate(dim, symbols) for dim in dims] for dims in (value.shape, value.strides))
        actuals[value] = torch.empty_strided(shape, strides, dtype=value.dtype) if shared is None else args[shared]
    arguments = fusion_call(node).arguments
    message, buffers = [struct.pack("3q", len(arguments) + 1, -1, THREADS)], []
    for argument in arguments:
        if isinstance(argument, Scratch):
            size = evaluate(argument.nbytes, symbols) * (THREADS if argument.per_thread else 1)
            actual = torch.empty(size, dtype=torch.uint8)
        else:
            actual = actuals[argument] if isinstance(argument, Value) else evaluate(argument, symbols)
        if isinstance(actual, torch.Tensor):
            last = sum((size - 1) * stride for size, stride in zip(actual.shape, actual.stride(), strict=True))
            size = (last + 1) * actual.itemsize if actual.numel() else 0
            message.append(struct.pack("q", size) + ctypes.string_at(actual.data_ptr(), size))
            buffers.append((actual, size, isinstance(argument, Value) and argument in node.outputs))
        else:
            message.append(struct.pack("qd" if isinstance(actual, float) else "qq", -1, actual))
    answer = subprocess.run(command, input=b"".join(message), stdout=subprocess.PIPE, check=True).stdout
    if any(answer[:8]):
        raise IndexError("index out of range")
    start = 8
    for tensor, size, is_output in buffers:
        if is_output and size:
            ctypes.memmove(tensor.data_ptr(), answer[start : start + size], size)
        start += size
    return tuple(actuals[value] for value in node.outputs)
