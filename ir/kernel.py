"""A built node: what executors hand to the generated program."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from attrs import frozen

__all__ = ["Kernel"]


@frozen(eq=False)
class Kernel:
    """`call(*node.args)` runs the node. It returns a tuple for a region or for several outputs, else the output.

    `arguments`, if set, says what to pass instead: (position in `node.args`, keyword or None) for each.
    """

    call: Callable[..., Any]
    name: str = "kernel"
    source: str | None = None
    arguments: tuple[tuple[int, str | None], ...] | None = None
    returns_tuple: bool = False  # even for one output
