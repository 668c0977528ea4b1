"""What compiled code needs while it runs."""

from collections.abc import Callable
from typing import Any, TypeAlias

# A graph as a Python function: its inputs by position, and a tuple of its outputs.
Run: TypeAlias = Callable[..., tuple[Any, ...]]
