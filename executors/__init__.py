"""The built-in executors. Each imports without its library: `from sferic.executors import nvfuser, triton`.

Each package defines its executor class in `__init__.py`, and the instance as `executor`. `torch/` runs any op, and is
the shortest to read. `fusion/` is the fusion planner that the others share, and `gpu/` is what `triton/` and `cupy/`
share.
"""

import importlib
from types import ModuleType

from sferic.registry import BUILT_IN
from sferic.runtime import threads as _threads  # noqa: F401  (it must see every fork, even one before the first kernel)

__all__ = sorted(BUILT_IN)


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"there is no built-in executor {name!r}. They are: {', '.join(__all__)}")
    return importlib.import_module(f"{__name__}.{name}")
