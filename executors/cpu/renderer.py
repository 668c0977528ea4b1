"""Writing a kernel as C: the loops of its schedule, around the statements of its steps."""

import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import attrs
import torch

from sferic.executors.cpu import operations
from sferic.executors.cpu.native import Scratch
from sferic.executors.cpu.operations import CValue
from sferic.executors.cpu.schedule import (
    WIDEST,
    Schedule,
    Sweep,
    has_64_bit_lanes,
    schedule,
    sequential_accesses,
    size_of,
    targets,
    trip_count,
)
from sferic.executors.cpu.statements import ArgumentSlot, CFunctionBody, CSignature, InputSlot, OutputSlot
from sferic.executors.fusion.loop_ir import COMBINERS, Load, LoopKernel
from sferic.ir.sizes import Dim, maximum, minimum

LONG_SUM = 16  # past this many of the widest vectors, a sum is flushed into a wider total as it goes
AHEAD = 2048  # bytes by which memory is fetched ahead, where there is no next row to fetch
LARGE = 100  # threads' worth of work, from which a kernel's last few percent matter more than its build
QUICK_BUILD = ("-O1", "-fexpensive-optimizations")  # the second keeps gcc's `vzeroupper`
TOTAL_CHUNKS = 64
# Columns are summed in about this many chunks. Short chunks would cost memory, and long ones accuracy.
COLUMN_CHUNKS, FEWEST_ROWS, MOST_ROWS = 16, 16, 32
_WORK = "static APART int work(const word *a, i64 first, i64 last, i64 chunk, int thread)"
_ENTRY = "int kernel(const word *a)"


@attrs.frozen
class RenderedKernel:
    source: str
    slots: tuple[ArgumentSlot, ...]  # what `a[1:]` must hold
    threads: Dim  # the most that it starts
    flags: tuple[str, ...]

    def arguments(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> tuple[Any, ...]:
        """The slots, filled in for a node with these arguments and outputs."""
        given: dict[object, Any] = {InputSlot(at): argument for at, argument in enumerate(inputs)}
        given |= {OutputSlot(at): output for at, output in enumerate(outputs)}
        return tuple(given[slot] if isinstance(slot, InputSlot | OutputSlot) else slot for slot in self.slots)


def build_flags(kernel: LoopKernel, vector: int, is_quick: bool) -> tuple[str, ...]:
    flags = QUICK_BUILD if is_quick else ()
    return (*flags, "-DWIDE") if has_64_bit_lanes(kernel, vector) else flags


class _Counter(NamedTuple):
    """A loop variable of the task loop."""

    name: str
    limit: str
    step: str

    @property
    def turns(self) -> str:
        return self.limit if self.step == "1" else f"pieces({self.limit}, {self.step})"


@functools.lru_cache(maxsize=1024)
def render(kernel: LoopKernel) -> RenderedKernel:
    return _Renderer(kernel).render()


class _Renderer:
    def __init__(self, kernel: LoopKernel) -> None:
        self.kernel, self.plan = kernel, schedule(kernel)
        self.signature = CSignature(kernel)
        self.body = CFunctionBody(kernel, self.plan.vector, self.signature)
        self.split_reductions = {at: _SplitReduction(at, kernel, self.plan, self.signature) for at in self.plan.split}
        self.counters = [self._counter(axis) for axis in self.plan.tasks]
        self.turns = trip_count(kernel, self.plan.loops, self.plan.vector)
        self.threaded = self.plan.threads != 0
        self.is_large = not isinstance(self.plan.threads, int) or self.plan.threads >= LARGE

    def render(self) -> RenderedKernel:
        self._write_work()
        work = self._end_function(_WORK)
        self._write_entry()
        entry = self._end_function(_ENTRY)
        source = f'#include "kernels.h"\n\n{work}\n{entry}'
        flags = build_flags(self.kernel, self.plan.vector, is_quick=not self.is_large)
        return RenderedKernel(source, tuple(self.signature.slots), self.plan.threads, flags)

    def _end_function(self, header: str) -> str:
        lines, self.body = self.body.scopes[0].lines, CFunctionBody(self.kernel, self.plan.vector, self.signature)
        declarations = self.signature.declarations(set(re.findall(r"\w+", " ".join(lines))))
        return "\n  ".join([f"{header} {{", *declarations, "int error = 0;", *lines, "return error;"]) + "\n}\n"

    def _counter(self, axis: int) -> _Counter:
        limit = self.signature.extent(axis)
        if axis != self.plan.vector:
            return _Counter(f"i{axis}", limit, "1")
        block = self.plan.block
        return _Counter("start", limit, str(block)) if block else _Counter(f"i{axis}", limit, "LANES")

    def _write_work(self) -> None:
        body, plan = self.body, self.plan
        for depth, counter in enumerate(self.counters):
            place = " / ".join(["first", *(inner.turns for inner in self.counters[depth + 1 :])])
            place += f" % {counter.turns}" if depth else ""
            body.write(f"i64 {counter.name} = {place}{'' if counter.step == '1' else f' * {counter.step}'};")
        for split in self.split_reductions.values():
            split.begin_chunk(body)
        with body.block("for (i64 task = first; task < last; task++)", set(plan.tasks) - set(plan.loops)):
            for number, sweep in enumerate(plan.sweeps):
                self._sweep(sweep, f"turn{number}", [at for earlier in plan.sweeps[:number] for at in earlier.kept])
            self._stores(plan.row_stores)
            # The counters carry as an odometer does, since a division would cost as much as a short row.
            for name, limit, step in reversed(self.counters):
                body.write(f"if (({name} += {step}) < {limit}) continue;", f"{name} = 0;")

    def _write_entry(self) -> None:
        body, signature, split_reductions = self.body, self.signature, list(self.split_reductions.values())
        body.write(f"const i64 tasks = {' * '.join(counter.turns for counter in self.counters) or 1};")
        if not self.threaded and not split_reductions:
            body.write("if (tasks) error = work(a, 0, tasks, 0, 0);")
            return
        threads = f"most(least(a[0].i, {signature.setting('threads', self.plan.threads)}), 1)" if self.threaded else "1"
        first = split_reductions[0] if split_reductions else None
        chunk = signature.setting("chunk", first.chunk_size) if first else "pieces(tasks, threads)"
        body.write(f"const int threads = {threads};", f"error = share(work, a, tasks, {chunk}, threads);")
        if first:
            body.write(f"const i64 chunks = pieces(tasks, {chunk});")
            with self._loops(first.columns):
                for split in split_reductions:
                    split.finish(body)
                self._stores(self.plan.final_stores)

    @contextmanager
    def _loops(self, axes: Sequence[int], block: int | None = None, peeled: bool = False) -> Iterator[None]:
        with ExitStack() as stack:
            for axis in axes:
                name, start, stop = f"i{axis}", "0", self.signature.extent(axis)
                if block:
                    start, stop = "start", f"least(start + {block}, {stop})"
                if peeled and axis == self.plan.vector and self.body.count != "LANES":
                    stack.enter_context(self.body.peeled_loop(start, stop))
                    continue
                step = f"{name} += LANES" if axis == self.plan.vector else f"{name}++"
                stack.enter_context(self.body.block(f"for (i64 {name} = {start}; {name} < {stop}; {step})", [axis]))
            yield

    def _stores(self, numbers: Sequence[int]) -> None:
        """All loads come first, since an output may have taken an input's memory."""
        self.body.compute(self.kernel.stores[number].value for number in numbers)
        for number in numbers:
            self.body.store(number)

    def _sweep(self, sweep: Sweep, turn: str, known: Sequence[int]) -> None:
        """`turn` counts the runs of the innermost loop, and `known` are the steps that earlier sweeps have kept."""
        body = self.body
        by_column = [at for at in sweep.reductions if at in self.split_reductions and self.split_reductions[at].columns]
        local = {at: self._vector(f"so_far{at}", at) for at in sweep.reductions if at not in by_column}
        long_sums = [at for at in local if self._is_long_sum(at)]
        counts_turns = bool(long_sums or known or sweep.kept)
        for at, so_far in local.items():
            body.write(f"{so_far.c_type} {so_far.text} = {self._identity(at).vector};")
        body.write(*(f"vf64 total{at} = {{0}};" for at in long_sums), *[f"i64 {turn} = 0;"] * counts_turns)

        with self._loops(self.plan.loops, self.plan.block, peeled=self.is_large and sweep.is_light):
            if sweep.prefetches and self.threaded:
                self._prefetch()
            for at in known:
                body.define(at, f"{self._kept(at)}[{turn}]", is_vector=True)
            body.compute((*targets(self.kernel, sweep), *sweep.kept))
            body.write(*(f"{self._kept(at)}[{turn}] = {body.term(at).vector};" for at in sweep.kept))
            for at in by_column:
                self.split_reductions[at].add(body, body.term(self.kernel.reduction(at).operand))
            for at, so_far in local.items():
                self._accumulate(at, so_far)
            self._stores(sweep.stores)
            if long_sums:
                flushes = ", ".join(f"FLUSH_{local[at].held}(total{at}, {local[at].text})" for at in long_sums)
                body.write(f"if (!LIKELY(++{turn} & (SUM_RUN - 1))) {flushes};")
            elif counts_turns:
                body.write(f"{turn}++;")

        for at, so_far in local.items():
            if at in long_sums:
                flushed = f"CONVERT(total{at} + CONVERT({so_far.text}, vf64), {so_far.c_type})"
                body.write(f"if ({turn} >= SUM_RUN) {so_far.text} = {flushed};")
            self._conclude(at, so_far.text)

    def _prefetch(self) -> None:
        """Ask for the memory that comes next, so that it arrives while this sweep computes."""
        plan, body = self.plan, self.body
        row = plan.tasks[-1] if plan.tasks and (len(plan.sweeps) > 1 or plan.block) else plan.vector
        for position, access in sequential_accesses(self.kernel, plan.vector):
            pointer = self.signature.input(position) if isinstance(access, Load) else self.signature.output(position)
            stride = None if row == plan.vector else access.index.stride(row)
            ahead = AHEAD // access.dtype.itemsize if stride is None else body.stride(row, stride)
            body.write(f"__builtin_prefetch({body.address(pointer, access.index)} + {ahead});")

    def _accumulate(self, at: int, so_far: CValue) -> None:
        step = self.kernel.reduction(at)
        value = self.body.term(step.operand).vector
        if self.plan.vector in step.axes and self.body.count != "LANES":
            value = f"keep_{so_far.held}({value}, count, {self._identity(at).text})"
        self.body.write(f"{so_far.text} = {COMBINERS[step.op]}_{so_far.held}({so_far.text}, {value});")

    def _conclude(self, at: int, lanes: str) -> None:
        step = self.kernel.reduction(at)
        result = CValue(f"v{at}", step.dtype, self.plan.vector not in step.axes)
        value = lanes if result.is_vector else f"fold_{COMBINERS[step.op]}_{result.held}({lanes})"
        self.body.define(at, operations.fitted(value, result), result.is_vector)
        if at in self.split_reductions:
            self.split_reductions[at].add(self.body, result)

    def _is_long_sum(self, at: int) -> bool:
        step = self.kernel.reduction(at)
        is_long = not isinstance(self.turns, int) or self.turns > LONG_SUM
        return is_long and step.op == "sum" and step.dtype.is_floating_point

    def _kept(self, at: int) -> str:
        """Where this thread keeps a step's values between sweeps."""
        like, count = self._vector("", at), self.turns * WIDEST
        rows = self.signature.scratch(("kept", at), like.held, Scratch(count * like.held_bytes, per_thread=True))
        return f"(({like.c_type} *)({rows} + thread * {self.signature.number('row', count)}))"

    def _vector(self, name: str, at: int) -> CValue:
        return CValue(name, self.kernel.steps[at].dtype, is_vector=True)

    def _identity(self, at: int) -> CValue:
        step = self.kernel.reduction(at)
        return operations.identity(step.op, step.dtype)


class _SplitReduction:
    """Writes a reduction that runs across tasks: a total, or a sum down columns.

    Each chunk of tasks has one partial result, or a padded row of vectors with one for each column. Chunks depend on
    sizes alone and are combined in order, so the result is the same on any number of threads.
    """

    def __init__(self, at: int, kernel: LoopKernel, plan: Schedule, signature: CSignature) -> None:
        self._at, self._step = at, kernel.reduction(at)
        self._kernel, self._plan, self._signature = kernel, plan, signature
        left = (axis for axis in range(len(kernel.sizes)) if axis not in self._step.axes)
        self.columns = sorted(left, key=lambda axis: axis == plan.vector)
        is_float_sum = self._step.op == "sum" and self._step.dtype.is_floating_point
        self._total = CValue(f"total{at}", torch.float64 if is_float_sum else self._step.dtype, bool(self.columns))
        self._part = CValue(f"part{at}", self._step.dtype if self.columns else self._total.dtype, bool(self.columns))
        self._elements = trip_count(kernel, self.columns, plan.vector) * WIDEST if self.columns else 1

    @property
    def chunk_size(self) -> Dim:
        """In tasks."""
        if not self.columns:
            return maximum(self._tasks() // TOTAL_CHUNKS, 1)
        rows = minimum(maximum(size_of(self._kernel, self._step.axes) // COLUMN_CHUNKS, FEWEST_ROWS), MOST_ROWS)
        return maximum(rows * size_of(self._kernel, set(self.columns) & set(self._plan.tasks)), 1)

    def begin_chunk(self, body: CFunctionBody) -> None:
        part, count = self._part, self._count()
        body.write(f"{part.c_type} *{part.text} = {self._partials()} + chunk * {count};")
        body.write(f"for (i64 k = 0; k < {count}; k++) {part.text}[k] = {self._start(part)};")

    def add(self, body: CFunctionBody, value: CValue) -> None:
        """Take in a vector of columns, or a task's share of a total."""
        place = f"{self._part.text}[{self._column()}]"
        body.write(f"{place} = {self._combined(place, value.vector if self.columns else value.text, self._part)};")

    def finish(self, body: CFunctionBody) -> None:
        """Define the step from the chunks' results, at the column where `body` stands."""
        total, result = self._total, CValue(f"v{self._at}", self._step.dtype, bool(self.columns))
        part, value = f"{self._partials()}[c * {self._count()} + {self._column()}]", total.text
        if self.columns:
            part, value = f"CONVERT({part}, {total.c_type})", f"CONVERT({value}, {result.c_type})"
        body.write(f"{total.c_type} {total.text} = {self._start(total)};")
        body.write(f"for (i64 c = 0; c < chunks; c++) {total.text} = {self._combined(total.text, part, total)};")
        body.define(self._at, operations.fitted(value, result), result.is_vector)

    def _start(self, like: CValue) -> str:
        start = operations.identity(self._step.op, like.dtype)
        return start.vector if like.is_vector else start.text

    def _combined(self, a: str, b: str, like: CValue) -> str:
        op = COMBINERS[self._step.op]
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
        place, weight = f"i{vector}", trip_count(self._kernel, [vector], vector) * WIDEST
        for axis in reversed(others):
            place += f" + i{axis} * {self._signature.number(f'column{axis}_', weight)}"
            weight *= self._kernel.sizes[axis]
        return f"(uint64_t)({place}) / LANES"
