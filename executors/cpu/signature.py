"""The arguments of a generated C function.

Sizes and strides are arguments too, and so are the constants that tend to differ from layer to layer. That costs a
kernel next to nothing, and lets layers of different widths share one build.
"""

from __future__ import annotations

import attrs

from sferic.executors.cpu import operations
from sferic.executors.cpu.native import Scratch
from sferic.executors.cpu.operations import TYPES, Term
from sferic.executors.fusion.form import Constant, LoopKernel
from sferic.ir.sizes import Dim


@attrs.frozen
class Input:
    """The fusion's argument at this position."""

    position: int


@attrs.frozen
class Output:
    position: int


Slot = Input | Output | Scratch | Dim | float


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

    def extent(self, axis: int) -> str:
        return self.number(f"size{axis}_", self._kernel.sizes[axis])

    def number(self, role: str, value: Dim) -> str:
        """Equal numbers share a name only within a role, so that no coincidence of sizes shows in the source."""
        return str(value) if value in (0, 1) else self.setting(role, value)

    def setting(self, role: str, value: Dim) -> str:
        """A number that is never built in."""
        return self._declare((role, value), value, role, "const i64 ", "i")

    def constant(self, step: Constant) -> Term:
        value = step.value
        is_count_or_epsilon = isinstance(value, float) and ((value > 2 and value.is_integer()) or 0 < value < 1e-4)
        if not is_count_or_epsilon:
            return operations.constant(step)
        return Term(self._declare(step, value, "constant", f"const {TYPES[step.dtype].held} ", "f"), step.dtype)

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
