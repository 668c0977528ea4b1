"""What a node becomes on the CPU: a C function, with the arguments to call it with."""

from collections.abc import Callable
from typing import TypeAlias

from attrs import frozen

from sferic.executors.cpu.native.units import Unit
from sferic.ir.graph import Node
from sferic.ir.sizes import Dim
from sferic.ir.values import Literal, Value


@frozen
class Scratch:
    """Uninitialised memory for the length of one call, aligned to 64 bytes."""

    nbytes: Dim
    per_thread: bool = False


@frozen(eq=False)
class Routine:
    """A call of `int kernel(const word *a)`. a[0] is the thread count, unless `threaded` is off; `arguments` follow.

    A tensor is passed as the address of its first element, and has exactly its type's strides. A Unit is passed as
    the address of its `kernel` symbol, so that code which several kernels share is built once.
    """

    name: str
    source: str
    arguments: tuple[Value | Literal | Dim | float | Scratch | Unit, ...]
    flags: tuple[str, ...] = ()
    threaded: bool = True

    @property
    def unit(self) -> Unit:
        return Unit(self.source, self.flags)

    @property
    def units(self) -> list[Unit]:
        """All that must be loaded before the call."""
        return [self.unit, *(argument for argument in self.arguments if type(argument) is Unit)]


Lowering: TypeAlias = Callable[[Node], Routine]
