"""Writing the reductions that run across tasks: totals, and sums down columns.

Each chunk of tasks has one partial result, or a padded row of vectors with one for each column. Chunks depend on sizes
alone and are combined in order, so the result is the same on any number of threads.
"""

from __future__ import annotations

import torch

from sferic.executors.cpu import operations
from sferic.executors.cpu.native import Scratch
from sferic.executors.cpu.operations import COMBINING, Term
from sferic.executors.cpu.schedule import WIDEST, Schedule, size_of, turns_of
from sferic.executors.cpu.signature import Signature
from sferic.executors.cpu.statements import Body
from sferic.executors.fusion.form import LoopKernel
from sferic.ir.sizes import Dim, maximum, minimum

TOTAL_CHUNKS = 64
# Columns are summed in about this many chunks. Short chunks would cost memory, and long ones accuracy.
COLUMN_CHUNKS, FEWEST_ROWS, MOST_ROWS = 16, 16, 32


class Gathering:
    """The reduction at one step."""

    def __init__(self, at: int, kernel: LoopKernel, plan: Schedule, signature: Signature) -> None:
        self._at, self._step, self._kernel, self._plan, self._signature = (
            at,
            kernel.reduction(at),
            kernel,
            plan,
            signature,
        )
        left = (axis for axis in range(len(kernel.sizes)) if axis not in self._step.axes)
        self.columns = sorted(left, key=lambda axis: axis == plan.vector)
        is_float_sum = self._step.op == "sum" and self._step.dtype.is_floating_point
        self._total = Term(f"total{at}", torch.float64 if is_float_sum else self._step.dtype, bool(self.columns))
        self._part = Term(f"part{at}", self._step.dtype if self.columns else self._total.dtype, bool(self.columns))
        self._elements = turns_of(kernel, self.columns, plan.vector) * WIDEST if self.columns else 1

    @property
    def chunk_size(self) -> Dim:
        """In tasks."""
        if not self.columns:
            return maximum(self._tasks() // TOTAL_CHUNKS, 1)
        rows = minimum(maximum(size_of(self._kernel, self._step.axes) // COLUMN_CHUNKS, FEWEST_ROWS), MOST_ROWS)
        return maximum(rows * size_of(self._kernel, set(self.columns) & set(self._plan.tasks)), 1)

    def begin_chunk(self, body: Body) -> None:
        part, count = self._part, self._count()
        body.write(f"{part.c_type} *{part.text} = {self._partials()} + chunk * {count};")
        body.write(f"for (i64 k = 0; k < {count}; k++) {part.text}[k] = {self._start(part)};")

    def add(self, body: Body, value: Term) -> None:
        """Take in a vector of columns, or a task's share of a total."""
        place = f"{self._part.text}[{self._column()}]"
        body.write(f"{place} = {self._combined(place, value.vector if self.columns else value.text, self._part)};")

    def finish(self, body: Body) -> None:
        """Define the step from the chunks' results, at the column where `body` stands."""
        total, result = self._total, Term(f"v{self._at}", self._step.dtype, bool(self.columns))
        part, value = f"{self._partials()}[c * {self._count()} + {self._column()}]", total.text
        if self.columns:
            part, value = f"CONVERT({part}, {total.c_type})", f"CONVERT({value}, {result.c_type})"
        body.write(f"{total.c_type} {total.text} = {self._start(total)};")
        body.write(f"for (i64 c = 0; c < chunks; c++) {total.text} = {self._combined(total.text, part, total)};")
        body.define(self._at, operations.fitted(value, result), result.is_vector)

    def _start(self, like: Term) -> str:
        start = operations.identity(self._step.op, like.dtype)
        return start.vector if like.is_vector else start.text

    def _combined(self, a: str, b: str, like: Term) -> str:
        op = COMBINING[self._step.op]
        return f"{op}_{like.held}({a}, {b})" if like.is_vector else operations.scalar_expression(op, [a, b], like.dtype)

    def _tasks(self) -> Dim:
        plan = self._plan
        count = size_of(self._kernel, set(plan.tasks) - {plan.vector})
        return count * ((self._kernel.sizes[plan.vector] + plan.block - 1) // plan.block) if plan.block else count

    def _partials(self) -> str:
        chunks = self._tasks() // self.chunk_size + 1
        scratch = Scratch(chunks * self._elements * self._part.held_bytes)
        return self._signature.scratch(("partials", self._at), self._part.c_type, scratch)

    def _count(self) -> str:
        """How many partial results a chunk has."""
        return f"({self._signature.number('columns', self._elements)} / LANES)" if self.columns else "1"

    def _column(self) -> str:
        if not self.columns:
            return "0"
        *others, vector = self.columns
        place, weight = f"i{vector}", turns_of(self._kernel, [vector], vector) * WIDEST
        for axis in reversed(others):
            place += f" + i{axis} * {self._signature.number(f'column{axis}_', weight)}"
            weight *= self._kernel.sizes[axis]
        return f"(uint64_t)({place}) / LANES"
