"""A built node: what executors hand to the generated program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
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
    loads_late: bool = False  # a call may build or load code, and if that fails, has written nothing

    def run(self, args: Sequence[Any]) -> Any:
        """Call it, given all of the node's arguments."""
        if self.arguments is None:
            return self.call(*args)
        named = {name: args[at] for at, name in self.arguments if name}
        return self.call(*[args[at] for at, name in self.arguments if not name], **named)
