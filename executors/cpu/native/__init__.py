"""From C source to a running kernel: the compiler, launchers, runs and their memory."""

from sferic.executors.cpu.native.building import build
from sferic.executors.cpu.native.compiler import unavailable
from sferic.executors.cpu.native.jobs import BuildError
from sferic.executors.cpu.native.routine import Lowering, Routine, Scratch
from sferic.executors.cpu.native.runs import form_runs
from sferic.executors.cpu.native.units import Unit

__all__ = ["BuildError", "Lowering", "Routine", "Scratch", "Unit", "build", "form_runs", "unavailable"]
