"""The `cpu` executor: fused kernels in plain C, with vector instructions and threads."""

from sferic.executors.cpu.claims import CpuExecutor

__all__ = ["CpuExecutor", "executor"]

executor = CpuExecutor()
