"""The built-in executors. Each imports without its library: `from sferic.executors import nvfuser, triton`."""

import importlib
from types import ModuleType

from sferic.runtime import threads as _threads  # noqa: F401  (it must see every fork, even one before the first kernel)

__all__ = ["cpu", "cupy", "nvfuser", "torch", "triton"]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"there is no built-in executor {name!r}. They are: {', '.join(__all__)}")
    return importlib.import_module(f"{__name__}.{name}")
