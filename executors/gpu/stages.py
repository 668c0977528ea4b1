"""Cutting a loop kernel into stages, each of which is one launch over a grid of rows and columns.

Columns are the reduced axes, and rows the others. Most kernels are one stage. A reduction that several blocks share
takes two: one stores partial results in a scratch tensor, and the next combines them.
"""

import functools
import math
from collections.abc import Iterable, Sequence

from attrs import evolve, frozen
from torch import dtype as DType

from sferic.executors.fusion import loop_ir
from sferic.executors.fusion.indices import Axis, Index, flatten
from sferic.executors.fusion.loop_ir import Elementwise, Load, LoopKernel, Reduce, Store
from sferic.ir.sizes import Dim, symbol
from sferic.ir.types import size_hint

# Into how many parts the work on one result is divided. The parts lie along one more axis, after the kernel's own.
PARTS = symbol("z0")


@frozen
class OnlineExpSum:
    """Online softmax's denominator: the sum of `exp(operand - shift)`, found in one sweep with the maximum `peak`."""

    dtype: DType
    operand: int
    peak: int
    shift: int


StageStep = loop_ir.LoopStep | OnlineExpSum


@frozen(cache_hash=True)
class LaunchStage:
    """One launch. The axes `rows` are flattened and dealt out to the blocks, each of which sweeps over the `columns`.

    Every reduction is over the columns. Tensors are named by slot: the kernel's arguments, its outputs, then scratch.
    """

    sizes: tuple[Dim, ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    steps: tuple[StageStep, ...]
    stores: tuple[tuple[int, Store], ...]
    is_split: bool = False  # several blocks share the columns of a row, and each has its own place on the axis of parts
    crosswise: tuple[tuple[int, int], ...] = ()  # (slot, step): a partial sum over the rows, for each column

    def extent(self, axes: Iterable[int]) -> Dim:
        return math.prod(self.sizes[axis] for axis in axes)

    def needed(self, roots: Iterable[int], known: Iterable[int] = ()) -> list[int]:
        """The steps that `roots` depend on, short of those `known`, in an order in which they can run."""
        found, pending = set(known), list(roots)
        fresh = []
        while pending:
            at = pending.pop()
            if at not in found:
                found.add(at)
                fresh.append(at)
                pending += operands(self.steps[at])
        # Only loads of scratch are ever added after their readers.
        return sorted(fresh, key=lambda at: (not _is_scratch_load(self.steps[at], len(self.sizes) - 1), at))

    @functools.cached_property
    def live(self) -> list[int]:
        return self.needed([*(at for _, store in self.stores for at in store.steps), *(at for _, at in self.crosswise)])

    @functools.cached_property
    def varies(self) -> dict[int, frozenset[int]]:
        """For each live step, the axes along which its value can change."""
        found: dict[int, frozenset[int]] = {}
        for at in self.live:
            step = self.steps[at]
            axes = step.index.axes if isinstance(step, loop_ir.IndexedStep) else frozenset()
            axes = axes.union(*(found[operand] for operand in operands(step)))
            found[at] = axes.difference(self.columns) if isinstance(step, Reduce | OnlineExpSum) else axes
        return found

    @functools.cached_property
    def depths(self) -> dict[int, int]:
        """For each live step, how many sweeps must have ended before its value is known."""
        found: dict[int, int] = {}
        for at in self.live:
            step = self.steps[at]
            found[at] = max((found[operand] for operand in operands(step)), default=0) + isinstance(step, Reduce)
        return found

    @functools.cached_property
    def accesses(self) -> list[Load | Store]:
        loads = [step for at in self.live if isinstance(step := self.steps[at], Load)]
        return [*loads, *(store for _, store in self.stores)]

    @functools.cached_property
    def ops(self) -> list[str]:
        """For a kernel's name."""
        steps = (self.steps[at] for at in self.live)
        return list(dict.fromkeys(s.op for s in steps if isinstance(s, Elementwise | Reduce) and s.op != "cast"))

    @functools.cached_property
    def reduces(self) -> bool:
        return any(isinstance(self.steps[at], Reduce) for at in self.live)

    @functools.cached_property
    def inner(self) -> int | None:
        """The axis along which memory is contiguous. The parts of a result lie far apart."""
        own = [axis for axis in (*self.rows, *self.columns) if axis < len(self.sizes) - 1]
        return max(own or self.columns, default=None)

    def varies_by_column(self, axes: frozenset[int]) -> bool:
        """Whether what varies along `axes` must be computed inside a sweep."""
        return not axes.isdisjoint(self.columns)


@frozen
class StagedKernel:
    """Stages that run in order, and the dtype and length of each scratch tensor between them."""

    stages: tuple[LaunchStage, ...]
    scratch: tuple[tuple[DType, Dim], ...] = ()


def operands(step: StageStep) -> tuple[int, ...]:
    return (step.operand, step.peak, step.shift) if isinstance(step, OnlineExpSum) else loop_ir.operands(step)


@functools.lru_cache(maxsize=1024)
def unsplit(kernel: LoopKernel) -> StagedKernel:
    """The kernel with each row in one block. Sums over the rows, if it has any, are finished by a second stage."""
    stage = _plain(kernel)
    across = [at for at in stage.live if isinstance(step := stage.steps[at], Reduce) and step.axes != kernel.reduced]
    if not across:
        return StagedKernel((stage if stage.columns else _tiled(stage),))
    slots = {at: _first_scratch(kernel) + k for k, at in enumerate(across)}
    later = tuple(item for item in stage.stores if not slots.keys().isdisjoint(stage.needed([item[1].value])))
    first = evolve(
        stage,
        stores=tuple(item for item in stage.stores if item not in later),
        crosswise=tuple((slot, operands(stage.steps[at])[0]) for at, slot in slots.items()),
    )
    scratch = tuple((stage.steps[at].dtype, PARTS * stage.extent(stage.columns)) for at in across)
    return StagedKernel((first, _finish(evolve(stage, rows=stage.columns), slots, later)), scratch)


@functools.lru_cache(maxsize=1024)
def split(kernel: LoopKernel) -> StagedKernel | None:
    """The kernel with each row shared among blocks: for each sweep, a stage of partial results and one that joins them.

    None if a last sweep would be needed to store something. No atomics are used, so every run gives the same bits.
    """
    stage = _plain(kernel)
    sweeps = max(stage.depths.values())
    wide = tuple(item for item in stage.stores if stage.varies_by_column(item[1].index.axes))
    if not sweeps or any(stage.depths[store.value] == sweeps for _, store in wide):
        return None
    narrow = tuple(item for item in stage.stores if item not in wide)
    stages: list[LaunchStage] = []
    scratch: list[tuple[DType, Dim]] = []
    steps = list(stage.steps)

    def reserve(results: Sequence[int], axes: Sequence[int]) -> tuple[tuple[int, Store], ...]:
        start = _first_scratch(kernel) + len(scratch)
        scratch.extend((steps[at].dtype, stage.extent(axes)) for at in results)
        return tuple((slot, Store(steps[at].dtype, _dense(stage, axes), at)) for slot, at in enumerate(results, start))

    for depth in range(1, sweeps + 1):
        results = [at for at in stage.live if isinstance(steps[at], Reduce) and stage.depths[at] == depth]
        partial = reserve(results, (len(kernel.sizes), *stage.rows))
        totals = narrow if depth == sweeps else reserve(results, stage.rows)
        stages.append(evolve(stage, steps=tuple(steps), stores=partial + (wide * (depth == sweeps)), is_split=True))
        stages.append(_finish(stages[-1], {store.value: slot for slot, store in partial}, totals))
        if depth < sweeps:
            for slot, store in totals:
                steps[store.value] = Load(store.dtype, slot, store.index)
    return StagedKernel(tuple(stages), tuple(scratch))


@functools.lru_cache(maxsize=1024)
def with_online_softmax(stage: LaunchStage) -> LaunchStage:
    """Save a sweep over long rows: find a softmax's denominator with its maximum, rescaling as that grows."""
    steps = list(stage.steps)
    peaks = {step.operand: at for at in stage.live if isinstance(step := steps[at], Reduce) and step.op == "amax"}
    for at in stage.live:
        match steps[at]:
            case Reduce(dtype, "sum", term) if (shifted := _operands_of(stage.steps[term], "exp")) is not None:
                value, shift = _operands_of(stage.steps[shifted[0]], "sub") or (-1, -1)
                peak = peaks.get(value, at)
                is_per_row = peak < at and not stage.varies_by_column(stage.varies[shift])
                if is_per_row and stage.depths[shift] == stage.depths[peak]:
                    steps[at] = OnlineExpSum(dtype, value, peaks.pop(value), shift)
    return evolve(stage, steps=tuple(steps))


def _operands_of(step: StageStep, op: str) -> tuple[int, ...] | None:
    return step.operands if isinstance(step, Elementwise) and step.op == op else None


def _plain(kernel: LoopKernel) -> LaunchStage:
    reduced = kernel.reduced if any(isinstance(step, Reduce) for step in kernel.steps) else frozenset()
    rows = tuple(axis for axis in range(len(kernel.sizes)) if axis not in reduced)
    stores = tuple(enumerate(kernel.stores, len(kernel.parameters)))
    return LaunchStage((*kernel.sizes, PARTS), rows, tuple(sorted(reduced)), kernel.steps, stores)


def _tiled(stage: LaunchStage) -> LaunchStage:
    """If an elementwise stage transposes, cut it into square tiles, so that both sides touch whole cache lines."""
    if stage.reduces or len(stage.rows) < 2 or size_hint(stage.sizes[stage.rows[-1]]) < 16:
        return stage
    for access in stage.accesses:
        along = [axis for axis in stage.rows if access.index.stride(axis) == 1 and size_hint(stage.sizes[axis]) >= 16]
        if along and access.index.stride(stage.rows[-1]) not in (0, 1):
            return evolve(stage, rows=stage.rows[: along[0] + 1], columns=stage.rows[along[0] + 1 :], is_split=True)
    return stage


def _finish(stage: LaunchStage, partial: dict[int, int], stores: tuple[tuple[int, Store], ...]) -> LaunchStage:
    """The stage that joins partial results, given the slot of each reduction's, and goes on to `stores`."""
    parts = len(stage.sizes) - 1
    steps = list(stage.steps)
    for at, slot in partial.items():
        step = steps[at]
        assert isinstance(step, Reduce)
        steps[at] = Reduce(step.dtype, step.op, len(steps), frozenset({parts}))
        steps.append(Load(step.dtype, slot, _dense(stage, (parts, *stage.rows))))
    return LaunchStage(stage.sizes, stage.rows, (parts,), tuple(steps), stores)


def _dense(stage: LaunchStage, axes: Sequence[int]) -> Index:
    return flatten([Index.of(Axis(axis, stage.sizes[axis])) for axis in axes], [stage.sizes[axis] for axis in axes])


def _first_scratch(kernel: LoopKernel) -> int:
    return len(kernel.parameters) + len(kernel.stores)


def _is_scratch_load(step: StageStep, parts: int) -> bool:
    return isinstance(step, Load) and parts in step.index.axes
