"""The executor interface, and the priority order in which executors claim nodes."""

from sferic.ir.kernel import Kernel
from sferic.registry.executor import Executor

__all__ = ["Executor", "Kernel"]
