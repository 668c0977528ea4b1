"""Building a kernel's list of steps, so that renderers meet each step once and only the dtypes that they compute in."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import torch

from sferic.executors.fusion import form
from sferic.executors.fusion.form import Apply, Constant, Position, Reduce, Step
from sferic.executors.fusion.indices import Index
from sferic.ir.sizes import Size
from sferic.ir.types import ScalarType
from sferic.ir.values import Argument, Value

SCALAR_DTYPES: dict[type, torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.float64}
_LOGIC = {"add": "bit_or", "maximum": "bit_or", "mul": "bit_and", "minimum": "bit_and", "ne": "bit_xor"}


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


class StepList:
    def __init__(self, parameters: Mapping[Value, int]) -> None:
        self._parameters = parameters
        self._steps: list[Step] = []
        self._places: dict[Step, int] = {}

    def __iter__(self) -> Iterator[Step]:
        return iter(self._steps)

    def add(self, step: Step) -> int:
        place = self._places.setdefault(step, len(self._steps))
        if place == len(self._steps):
            self._steps.append(step)
        return place

    def number(self, number: Argument, dtype: torch.dtype) -> int:
        """A number, size or scalar value, as an operand beside tensors of `dtype`."""
        dtype = widened(dtype)
        if isinstance(number, Value):
            assert isinstance(number.type, ScalarType)
            return self.cast(self.add(form.Argument(SCALAR_DTYPES[number.type.kind], self._parameters[number])), dtype)
        if isinstance(number, Size):
            return self.cast(self.add(Position(Index(offset=number))), dtype)
        if dtype == torch.bool:
            return self.add(Constant(dtype, repr(bool(number))))
        if dtype.is_floating_point:
            return self.add(Constant(dtype, repr(float(number))))
        limits = torch.iinfo(dtype)
        return self.add(Constant(dtype, repr((int(number) - limits.min) % 2**limits.bits + limits.min)))

    def cast(self, step: int, dtype: torch.dtype) -> int:
        """Half-precision floats are cast to and from float32 only, as in eager."""
        if self._steps[step].dtype == dtype:
            return step
        for wanted in (widened(self._steps[step].dtype), widened(dtype), dtype):
            if self._steps[step].dtype != wanted:
                step = self.add(Apply(wanted, "cast", (step,)))
        return step

    def apply(self, op: str, operands: Sequence[int], dtype: torch.dtype) -> int:
        operands = [self.cast(step, widened(self._steps[step].dtype)) for step in operands]
        computed = widened(dtype)
        if self._steps[operands[-1]].dtype == torch.bool:
            op = _LOGIC.get(op, op)
            if op not in ("where", "invert", "bit_and", "bit_or", "bit_xor"):
                operands = [self.cast(step, torch.int32) for step in operands]
                computed = torch.bool if op in ("eq", "lt", "le", "gt", "ge") else torch.int32
        return self.cast(self.add(Apply(computed, op, tuple(operands))), dtype)

    def reduce(self, step: Reduce) -> int:
        computed = torch.int32 if step.dtype == torch.bool else widened(step.dtype)
        return self.cast(self.add(Reduce(computed, step.op, self.cast(step.operand, computed), step.axes)), step.dtype)

    def depends(self, step: int, on: int) -> bool:
        needed = {step}
        for place in range(step, on, -1):
            if place in needed:
                needed.update(form.operands(self._steps[place]))
        return on in needed

    def both(self, guard: int | None, condition: int) -> int:
        return condition if guard is None else self.add(Apply(torch.bool, "bit_and", (guard, condition)))
