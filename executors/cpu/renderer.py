"""Writing a kernel as C: the loops of its schedule, around the statements of its steps."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import attrs
import torch

from sferic.executors.cpu import operations
from sferic.executors.cpu.native import Scratch
from sferic.executors.cpu.operations import COMBINING, TYPES, Term
from sferic.executors.cpu.schedule import WIDEST, Sweep, schedule, size_of, streams, targets
from sferic.executors.cpu.signature import Signature, Slot
from sferic.executors.cpu.statements import Body
from sferic.executors.fusion.form import Load, LoopKernel, Reduce
from sferic.ir.sizes import Dim, maximum, minimum

SHORT_SUM = 32  # terms in each lane; SUM_RUN in kernels.h
AHEAD = 2048  # bytes by which a single sweep fetches ahead; of several, one fetches the next row
CHUNKS = 16  # a reduction across tasks is gathered in about this many chunks, unless they would be too long or short


@attrs.frozen
class Rendering:
    source: str
    slots: tuple[Slot, ...]
    threaded: bool


@functools.lru_cache(maxsize=1024)
def render(kernel: LoopKernel) -> Rendering:
    return _Renderer(kernel).render()


class _Renderer:
    def __init__(self, kernel: LoopKernel) -> None:
        self.kernel, self.plan = kernel, schedule(kernel)
        self.signature = Signature(kernel)
        self.body = Body(kernel, self.plan.vector, self.signature)
        self.kept: list[int] = []
        # The axes that the reductions across tasks leave.
        gathered = self._reduction(self.plan.gathered[0]).axes if self.plan.gathered else range(len(kernel.sizes))
        self.columns = [axis for axis in range(len(kernel.sizes)) if axis not in gathered]
        self.columns.sort(key=lambda axis: axis == self.plan.vector)

    def render(self) -> Rendering:
        threaded = self.plan.threads != 0
        work = self._function(
            "static APART int work(const word *a, i64 first, i64 last, i64 chunk, int thread)", self._work()
        )
        self.body = Body(self.kernel, self.plan.vector, self.signature)
        entry = self._function("int kernel(const word *a)", self._entry(threaded))
        return Rendering(f'#include "kernels.h"\n\n{work}\n{entry}', tuple(self.signature.slots), threaded)

    def _function(self, header: str, lines: list[str]) -> str:
        words = set(re.findall(r"\w+", " ".join(lines)))
        lines = [*self.signature.declarations(words), "int error = 0;", *lines, "return error;"]
        return "\n  ".join([f"{header} {{", *lines]) + "\n}\n"

    # Tasks.

    def _counters(self) -> list[tuple[str, str, str]]:
        """The variable, limit and step of each axis that tells tasks apart."""
        counters = []
        for axis in self.plan.tasks:
            name, step = f"i{axis}", "1"
            if axis == self.plan.vector:
                name, step = ("start", str(self.plan.block)) if self.plan.block else (name, "LANES")
            counters.append((name, self.signature.extent(axis), step))
        return counters

    def _work(self) -> list[str]:
        body, counters = self.body, self._counters()
        body.write("i64 rest = first;")
        for name, size, step in reversed(counters):
            count, scale = (size, "") if step == "1" else (f"pieces({size}, {step})", f" * {step}")
            is_outermost = name == counters[0][0]
            body.write(
                f"i64 {name} = rest{scale};"
                if is_outermost
                else f"i64 {name} = rest % {count}{scale}; rest /= {count};"
            )
        for at in self.plan.gathered:
            start = operations.identity(self._reduction(at).op, self._reduction(at).dtype)
            body.write(f"{self._partial_type(at)} *part{at} = {self._partials(at)} + chunk * {self._partial_count()};")
            body.write(
                f"for (i64 k = 0; k < {self._partial_count()}; k++) part{at}[k] = {start.vector if self.columns else start.text};"
            )
        with body.block("for (i64 task = first; task < last; task++)", set(self.plan.tasks) - set(self.plan.loops)):
            for sweep in self.plan.sweeps:
                self._sweep(sweep)
            self._stores(self.plan.row_stores)
            # An odometer, since a division would cost as much as a short row.
            for name, size, step in reversed(counters):
                body.write(f"if (({name} += {step}) < {size}) continue;", f"{name} = 0;")
        return body.scopes[0].lines

    def _entry(self, threaded: bool) -> list[str]:
        body = self.body
        counts = [size if step == "1" else f"pieces({size}, {step})" for _, size, step in self._counters()]
        body.write(f"const i64 tasks = {' * '.join(counts) or 1};")
        if not threaded and not self.plan.gathered:
            body.write("if (tasks) error = work(a, 0, tasks, 0, 0);")
            return body.scopes[0].lines
        threads = f"most(least(a[0].i, {self.signature.setting('threads', self.plan.threads)}), 1)" if threaded else "1"
        chunk = self.signature.setting("chunk", self._chunk_size()) if self.plan.gathered else "pieces(tasks, threads)"
        body.write(f"const int threads = {threads};", f"error = share(work, a, tasks, {chunk}, threads);")
        if self.plan.gathered:
            body.write(f"const i64 chunks = pieces(tasks, {chunk});")
            with self._loops(self.columns):
                for at in self.plan.gathered:
                    self._combine_chunks(at)
                self._stores(self.plan.final_stores)
        return body.scopes[0].lines

    @contextmanager
    def _loops(self, axes: Sequence[int], blocked: bool = False) -> Iterator[None]:
        with ExitStack() as stack:
            for axis in axes:
                name, start, stop = f"i{axis}", "0", self.signature.extent(axis)
                if blocked:
                    start, stop = "start", f"least(start + {self.plan.block}, {stop})"
                step = f"{name} += LANES" if axis == self.plan.vector else f"{name}++"
                stack.enter_context(self.body.block(f"for (i64 {name} = {start}; {name} < {stop}; {step})", [axis]))
            yield

    def _stores(self, numbers: Sequence[int]) -> None:
        """All loads come first, since an output may have taken an input's memory."""
        self.body.compute(self.kernel.stores[number].value for number in numbers)
        for number in numbers:
            self.body.store(number)

    # Sweeps.

    def _sweep(self, sweep: Sweep) -> None:
        body = self.body
        by_column = [at for at in sweep.reductions if at in self.plan.gathered and self.columns]
        local = [at for at in sweep.reductions if at not in by_column]
        long_sums = [at for at in local if self._is_long_sum(self._reduction(at))]
        turn = f"turn{self.plan.sweeps.index(sweep)}"
        counts_turns = bool(long_sums or self.kept or sweep.kept)
        for at in local:
            start = operations.identity(self._reduction(at).op, self._reduction(at).dtype)
            body.write(f"v{start.held} so_far{at} = {start.vector};")
        body.write(*(f"vf64 total{at} = {{0}};" for at in long_sums), *([f"i64 {turn} = 0;"] * counts_turns))
        with self._loops(self.plan.loops, blocked=self.plan.block is not None):
            for at in self.kept:
                body.define(at, f"{self._kept(at)}[{turn}]", is_vector=True)
            if sweep.fetches and self.plan.threads != 0:
                self._fetch_ahead()
            body.compute((*targets(self.kernel, sweep), *sweep.kept))
            body.write(*(f"{self._kept(at)}[{turn}] = {body.term(at).vector};" for at in sweep.kept))
            for at in sweep.reductions:
                self._accumulate(at, f"part{at}[{self._column()}]" if at in by_column else f"so_far{at}")
            self._stores(sweep.stores)
            if long_sums:
                flushes = ", ".join(f"FLUSH_{self._held(at)}(total{at}, so_far{at})" for at in long_sums)
                body.write(f"if (!LIKELY(++{turn} & (SUM_RUN - 1))) {flushes};")
            elif counts_turns:
                body.write(f"{turn}++;")
        self.kept += sweep.kept
        for at in local:
            summed = f"CONVERT(total{at} + CONVERT(so_far{at}, vf64), v{self._held(at)})"
            self._conclude(at, summed if at in long_sums else f"so_far{at}")

    def _fetch_ahead(self) -> None:
        """Ask for the memory that comes next, so that it arrives while this sweep computes."""
        for position, access in streams(self.kernel, self.plan.vector):
            pointer = self.signature.input(position) if isinstance(access, Load) else self.signature.output(position)
            has_rows = (
                (len(self.plan.sweeps) > 1 or self.plan.block)
                and self.plan.tasks
                and self.plan.tasks[-1] != self.plan.vector
            )
            next_row = access.index.stride(self.plan.tasks[-1]) if has_rows else None
            ahead = (
                AHEAD // access.dtype.itemsize if next_row is None else self.body.stride(self.plan.tasks[-1], next_row)
            )
            self.body.write(f"__builtin_prefetch({self.body.address(pointer, access.index)} + {ahead});")

    def _accumulate(self, at: int, place: str) -> None:
        step = self._reduction(at)
        value = self.body.term(step.operand).vector
        if self.plan.vector in step.axes and self.body.count != "LANES":
            value = f"keep_{self._held(at)}({value}, count, {operations.identity(step.op, step.dtype).text})"
        self.body.write(f"{place} = {COMBINING[step.op]}_{self._held(at)}({place}, {value});")

    def _conclude(self, at: int, lanes: str) -> None:
        step = self._reduction(at)
        result = Term(f"v{at}", step.dtype, self.plan.vector not in step.axes)
        value = lanes if result.is_vector else f"fold_{COMBINING[step.op]}_{result.held}({lanes})"
        self.body.define(at, operations.fitted(value, result), result.is_vector)
        if at in self.plan.gathered:
            combined = operations.scalar_expression(COMBINING[step.op], [f"*part{at}", result.text], step.dtype)
            self.body.write(f"*part{at} = {combined};")

    def _is_long_sum(self, step: Reduce) -> bool:
        if step.op != "sum" or not step.dtype.is_floating_point:
            return False
        turns = self._turns()
        return not isinstance(turns, int) or turns > 2 * SHORT_SUM

    def _turns(self) -> Dim:
        """How often the innermost loop of a sweep runs with the widest vectors."""
        turns: Dim = 1
        for axis in self.plan.loops:
            turns *= self._vectors(axis)
        return turns

    def _kept(self, at: int) -> str:
        """Where this thread keeps a step's values between sweeps."""
        held, count = self._held(at), self._turns() * WIDEST
        scratch = Scratch(count * (8 if held == "f64" else 4), per_thread=True)
        return f"((v{held} *)({self.signature.scratch(('kept', at), held, scratch)} + thread * {self.signature.number('row', count)}))"

    # Reductions across tasks. Each chunk has one partial result, or a padded row of vectors with one for each column.

    def _task_count(self) -> Dim:
        count = size_of(self.kernel, (axis for axis in self.plan.tasks if axis != self.plan.vector))
        block = self.plan.block
        return count * ((self.kernel.sizes[self.plan.vector] + block - 1) // block) if block else count

    def _chunk_size(self) -> Dim:
        """It depends on sizes alone, so that results are the same on any number of threads."""
        if not self.columns:
            return maximum(self._task_count() // (4 * CHUNKS), 1)
        rows = size_of(self.kernel, self._reduction(self.plan.gathered[0]).axes)
        tasks_in_row = size_of(self.kernel, (axis for axis in self.columns if axis in self.plan.tasks))
        return maximum(minimum(maximum(rows // CHUNKS, SHORT_SUM // 2), 2 * SHORT_SUM) * tasks_in_row, 1)

    def _partial_type(self, at: int) -> str:
        return f"v{self._held(at)}" if self.columns else self._widest(at).held

    def _partial_elements(self) -> Dim:
        elements: Dim = WIDEST if self.columns else 1
        for axis in self.columns:
            elements *= self._vectors(axis)
        return elements

    def _partial_count(self) -> str:
        return f"({self.signature.number('columns', self._partial_elements())} / LANES)" if self.columns else "1"

    def _partials(self, at: int) -> str:
        chunks = self._task_count() // self._chunk_size() + 1
        size = 8 if self._partial_type(at).endswith("64") else 4
        return self.signature.scratch(
            ("partial", at), self._partial_type(at), Scratch(chunks * self._partial_elements() * size)
        )

    def _column(self) -> str:
        *others, vector = self.columns
        row = "0"
        for axis in others:
            row = f"({row} * {self.signature.extent(axis)} + i{axis})"
        padded = self.signature.number("padded", self._vectors(vector) * WIDEST)
        return f"(uint64_t)({row} * {padded} + i{vector}) / LANES" if others else f"(uint64_t)i{vector} / LANES"

    def _combine_chunks(self, at: int) -> None:
        step, total = self._reduction(at), self._widest(at)
        start, op = operations.identity(step.op, total.dtype), COMBINING[step.op]
        result = Term(f"v{at}", step.dtype, total.is_vector)
        if self.columns:
            part = f"CONVERT({self._partials(at)}[c * {self._partial_count()} + {self._column()}], {total.c_type})"
            combined, value = f"{op}_{total.held}({total.text}, {part})", f"CONVERT({total.text}, {result.c_type})"
        else:
            combined = operations.scalar_expression(op, [total.text, f"{self._partials(at)}[c]"], total.dtype)
            value = total.text
        self.body.write(f"{total.c_type} {total.text} = {start.vector if self.columns else start.text};")
        self.body.write(f"for (i64 c = 0; c < chunks; c++) {total.text} = {combined};")
        self.body.define(at, operations.fitted(value, result), result.is_vector)

    def _widest(self, at: int) -> Term:
        step = self._reduction(at)
        dtype = torch.float64 if step.op == "sum" and step.dtype.is_floating_point else step.dtype
        return Term(f"total{at}", dtype, is_vector=bool(self.columns))

    # Small look-ups.

    def _reduction(self, at: int) -> Reduce:
        step = self.kernel.steps[at]
        assert isinstance(step, Reduce)
        return step

    def _held(self, at: int) -> str:
        return TYPES[self.kernel.steps[at].dtype].held

    def _vectors(self, axis: int) -> Dim:
        """The steps of a loop over the axis, with the widest vectors."""
        size = self.kernel.sizes[axis]
        return (size + WIDEST - 1) // WIDEST if axis == self.plan.vector else size
