"""From C source to a running kernel.

- `runs.py` merges consecutive kernels into a run, which costs one call from Python to C.
- `plan.py` lays out a run's intermediates in an arena, which is one buffer.
- `teams.py` chooses the kernels of a run that share one parallel region, and where its threads wait for each other.
- `compiler.py` runs the C compiler, and `loader.py` caches and loads what it builds.
- `launcher.py` writes the Python function that calls a run. `abi.h` is the calling convention.
- `memory.py` keeps the pages of arenas and outputs between calls, and `heap.py` hands out parts of them.
"""

from sferic.executors.cpu.native.compiler import BuildError, TranslationUnit, constant, unavailable
from sferic.executors.cpu.native.launcher import build
from sferic.executors.cpu.native.loader import has_built_kernels
from sferic.executors.cpu.native.plan import CCall, Lowering, Scratch
from sferic.executors.cpu.native.runs import form_runs

__all__ = [
    "BuildError",
    "CCall",
    "Lowering",
    "Scratch",
    "TranslationUnit",
    "build",
    "constant",
    "form_runs",
    "has_built_kernels",
    "unavailable",
]
