"""The arguments of a generated C function.

Sizes and strides are arguments too, but for small ones. That costs a kernel next to nothing, and lets layers of
different widths share one build.
"""

from __future__ import annotations

import attrs

from sferic.executors.cpu.native import Scratch
from sferic.executors.cpu.operations import TYPES
from sferic.executors.fusion.form import LoopKernel
from sferic.ir.sizes import Dim

LARGEST_BUILT_IN = 16


@attrs.frozen
class Input:
    """The fusion's argument at this position."""

    position: int


@attrs.frozen
class Output:
    position: int


Slot = Input | Output | Scratch | Dim


class Signature:
    def __init__(self, kernel: LoopKernel) -> None:
        self.slots: list[Slot] = []
        self._kernel = kernel
        self._names: dict[object, str] = {}
        self._declarations: dict[str, str] = {}

    def input(self, position: int) -> str:
        parameter = self._kernel.parameters[position]
        kind = TYPES[parameter.dtype]
        if parameter.is_tensor:
            return self._declare(Input(position), Input(position), "in", f"const {kind.stored} *", "p")
        return self._declare(
            Input(position), Input(position), "x", f"const {kind.held} ", "f" if kind.held == "f64" else "i"
        )

    def output(self, position: int) -> str:
        stored = TYPES[self._kernel.stores[position].dtype].stored
        return self._declare(Output(position), Output(position), "out", f"{stored} *", "p")

    def size(self, size: Dim) -> str:
        if isinstance(size, int) and abs(size) <= LARGEST_BUILT_IN:
            return str(size)
        return self._declare(size, size, "n", "const i64 ", "i")

    def setting(self, name: str, value: Dim) -> str:
        """A number that is never built in."""
        return self._declare(name, value, name, "const i64 ", "i")

    def scratch(self, key: object, element: str, scratch: Scratch) -> str:
        return self._declare(key, scratch, "scratch", f"{element} *", "p")

    def declarations(self, words: set[str]) -> list[str]:
        """The lines that define those of `words` that are arguments."""
        return [line for name, line in self._declarations.items() if name in words]

    def _declare(self, key: object, slot: Slot, stem: str, c_type: str, member: str) -> str:
        if key not in self._names:
            self.slots.append(slot)
            name = self._names[key] = f"{stem}{len(self.slots)}"
            self._declarations[name] = f"{c_type}{name} = a[{len(self.slots)}].{member};"
        return self._names[key]
