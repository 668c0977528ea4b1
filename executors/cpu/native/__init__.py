"""From C source to a running kernel: the compiler, launchers, runs and their memory."""

from sferic.executors.cpu.native.compiler import BuildError, TranslationUnit, constant, unavailable
from sferic.executors.cpu.native.launcher import build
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
    "unavailable",
]
