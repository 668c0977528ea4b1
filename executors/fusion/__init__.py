"""The fusion planner and the loop-level form of a kernel, which all fusing executors share."""

from sferic.executors.fusion.executor import FusingExecutor, kernel_name
from sferic.executors.fusion.form import LoopKernel
from sferic.executors.fusion.limits import Limits
from sferic.executors.fusion.lowering import lower

__all__ = ["FusingExecutor", "Limits", "LoopKernel", "kernel_name", "lower"]
