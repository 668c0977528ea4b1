"""From C source to a running kernel: the compiler, launchers, runs and their memory."""

from sferic.executors.cpu.native.compiler import BuildError, Unit, constant, unavailable
from sferic.executors.cpu.native.launcher import build
from sferic.executors.cpu.native.plan import Lowering, Routine, Scratch
from sferic.executors.cpu.native.runs import form_runs

__all__ = ["BuildError", "Lowering", "Routine", "Scratch", "Unit", "build", "constant", "form_runs", "unavailable"]
