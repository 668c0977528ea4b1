"""What compiled code needs while it runs.

- `program.py` generates the function that calls a graph's kernels, and `modes.py` wraps it in the modes that it needs.
- `conform.py` holds real tensors to their types, and `misses.py` undoes a call that can't finish.
- `autograd/`, `cuda_graphs/`, `blocks.py` and `frozen.py` each run their kind of region.
- `cache.py` is the disk cache, and `remaking.py` marks what another process must make anew.
- `threads.py` keeps kernels' threads working across a fork.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

# A graph as a Python function: its inputs by position, and a tuple of its outputs.
Run: TypeAlias = Callable[..., tuple[Any, ...]]
