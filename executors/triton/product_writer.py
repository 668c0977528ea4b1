"""The block shapes and the loops of a product of a few rows.

An H100 needs about 16 KB in flight on each multiprocessor to saturate its memory, and a small weight is read in a few
microseconds. So a thread asks for up to 128 bytes at once, before the prologue if it can, and there are two blocks for
each multiprocessor if the weight has the rows. A sum is never shared among blocks, so nothing passes between them.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from attrs import evolve, frozen

from sferic.executors.fusion.loop_ir import COMBINERS, Load, Reduce, Store, reduction_identity
from sferic.executors.gpu.source import TileValue
from sferic.executors.gpu.stages import LaunchStage
from sferic.executors.gpu.tiling import (
    WARP,
    CallFacts,
    PlannedLaunch,
    Tile,
    Tiling,
    ceil_div,
    describe,
    grid_of,
    next_power_of_two,
    only_grows,
)
from sferic.executors.triton.products import ProductStage
from sferic.executors.triton.writer import OPS, TritonWriter
from sferic.ir.sizes import evaluate

MOST_SUMS = 64  # in a thread's registers
SECTOR = 32  # bytes: the least that the GPU moves


@frozen
class ProductSchedule:
    stage: ProductStage

    @property
    def grows_with_sizes(self) -> bool:
        return all(map(only_grows, self.stage.sizes[:-1]))

    def plan(self, facts: CallFacts) -> Tiling:
        tile = _tile(self.stage, facts)
        registers = 128 if self.stage.terms == 1 and len(self.stage.weights) <= 2 else min(255, 2048 // tile.warps)
        tile = describe(self.stage, evolve(tile, registers=registers), facts)
        return Tiling((PlannedLaunch(self.stage, tile, grid_of(self.stage, tile, facts.sizes)),), facts.sizes)


def _vector(stage: ProductStage) -> int:
    return 16 // min(stage.steps[at].dtype.itemsize for at in stage.weights)


def _tile(stage: ProductStage, facts: CallFacts) -> Tile:
    count, depth = (evaluate(stage.extent(axes), facts.sizes) for axes in (stage.rows, stage.columns))
    vector, streams, processors = _vector(stage), next_power_of_two(len(stage.weights)), facts.hardware.processors
    whole = max(vector, next_power_of_two(depth))
    budget = 32 if vector == 4 or stage.terms > 4 else 64  # elements of weights that a thread holds
    if stage.inner in stage.rows:  # the weight lies along the results
        rows = SECTOR * vector // 16
        while rows < 8 * vector and count >= 2 * rows * processors:
            rows *= 2
        warps = 16 if count < rows * processors and stage.terms == 1 else 8
        each = max(vector, budget // streams // (1 if stage.terms == 1 else 2))
        columns = min(whole, warps * WARP * each // rows)
        return Tile(rows, columns, max(1, min(warps, rows * columns // (WARP * vector))), looped=depth > columns)
    warps = 8 if depth > 2048 and stage.terms == 1 else 4
    each = max(vector, budget // streams)
    # Several rows share the work on the prologue. If the sum is short, more of them are needed to keep a thread busy.
    rows = min(each // vector, max(1, (4 if stage.terms == 1 else 8) // streams, warps * WARP * each // whole))
    while rows > 1 and ceil_div(count, rows) < 2 * processors - processors // 8:
        rows //= 2
    columns = min(whole, warps * WARP * each // rows)
    return Tile(max(rows, warps * WARP * vector // columns), columns, warps, looped=depth > columns)


def writer_for(stage: LaunchStage) -> type[TritonWriter]:
    return ProductWriter if isinstance(stage, ProductStage) else TritonWriter


class ProductWriter(TritonWriter):
    """A sweep may have a sum for each row and weight. They are kept narrow, and finished together."""

    stage: ProductStage

    def sweep(self, depth: int, stores: Sequence[tuple[int, Store]], totals: dict[int, TileValue]) -> None:
        stage, looped, known = self.stage, self.tile.looped, self.per_row(depth + 1)
        sums = {at: step for at in known if isinstance(step := stage.steps[at], Reduce)}
        spans = {at: "r" if stage.varies[at].isdisjoint(stage.rows) else "xr" for at in sums}
        # In a loop, a thread adds up what it holds itself. If that leaves too many sums, each turn finishes them.
        vector, lanes = _vector(stage), self.tile.columns // _vector(stage)
        if self.inner == "x":
            threads_along = min(self.tile.columns, self.tile.warps * WARP * vector // self.tile.rows)
            lanes = threads_along if len(sums) * vector <= MOST_SUMS else 1
        running = {
            at: self._shaped(self.constant(reduction_identity(step.op, step.dtype)), spans[at], lanes)
            for at, step in sums.items()
            if looped
        }
        with self.over("r", looped):
            # All loads are asked for at once. Where layouts differ, Triton keeps the last one's, so weights come last.
            needed = stage.needed(step.operand for step in sums.values()) if looped else stage.live
            loads = [at for at in needed if isinstance(stage.steps[at], Load) and not stage.depths[at]]
            self.compute(at for at in loads if at not in stage.weights)
            self.compute(loads)
            terms = {}
            for at, step in sums.items():
                self.compute([step.operand])
                term = self.values[step.operand]
                if (mask := self.mask("r")) is not None:
                    term = self.apply("where", mask, term, self.constant(reduction_identity(step.op, step.dtype)))
                terms[at] = self._shaped(term, spans[at], self.tile.columns)
                if looped and lanes > 1:
                    terms[at] = self._folded(step.op, terms[at], lanes)
            if looped and lanes == 1:
                terms = self._finished(terms, sums)
            for at, total in running.items():
                self.assign(total, self.apply(COMBINERS[sums[at].op], total, terms[at]))
        self.values |= self._finished(running if looped else terms, sums)
        self.compute(known)

    def _height(self, span: str) -> int:
        return self.tile.rows if "x" in span else 1

    def _shaped(self, value: TileValue, span: str, width: int) -> TileValue:
        return self.define(value.dtype, span, f"tl.broadcast_to({value.text}, {[self._height(span), width]})")

    def _folded(self, op: str, value: TileValue, lanes: int) -> TileValue:
        held = self.tile.columns // lanes
        shape, axis = ([lanes, held], 2) if self.inner == "r" else ([held, lanes], 1)
        folded = f"tl.reshape({value.text}, {[self._height(value.span), *shape]})"
        return self.define(value.dtype, value.span, f"tl.reduce({folded}, {axis}, {self._combiner([op])})")

    def _finished(self, terms: dict[int, TileValue], sums: dict[int, Reduce]) -> dict[int, TileValue]:
        """Reduce all tiles of one shape at once, so that the block's threads wait for each other only once."""
        by_span: dict[str, list[int]] = defaultdict(list)
        for at, term in terms.items():
            by_span[term.span].append(at)
        results: dict[int, TileValue] = {}
        for span, steps in by_span.items():
            results |= {at: TileValue(self.fresh_name(), torch.float32, span.replace("r", "")) for at in steps}
            names, operands = (", ".join(values[at].text for at in steps) for values in (results, terms))
            combiner = self._combiner([sums[at].op for at in steps])
            self.line(f"{names} = tl.reduce(({operands}), 1, {combiner}, keep_dims=True)")
        return results

    def _combiner(self, ops: Sequence[str]) -> str:
        name = f"combine_{''.join(op[-1] for op in ops)}"
        parameters = ", ".join(f"{side}{k}" for side in "ab" for k in range(len(ops)))
        results = ", ".join(OPS[COMBINERS[op]].format(f"a{k}", f"b{k}") for k, op in enumerate(ops))
        self.helpers.append(f"@triton.jit\ndef {name}({parameters}):\n    return {results}\n")
        return name

    def cast(self, value: TileValue, dtype: torch.dtype) -> str:
        """Put a byte into the low bits of 1.5 * 2 ** 23. The GPU converts integers too slowly for a weight's."""
        if dtype == torch.float32 and value.dtype in (torch.int8, torch.uint8):
            return f"({value.text}.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0"
        return super().cast(value, dtype)

    def read(self, step: Load) -> TileValue:
        """A scale that a group of weights shares is loaded once for the group. Triton would load it for each."""
        axis, axes = self.stage.columns[-1], step.index.axes
        size = self.stage.sizes[axis]
        repeats = math.gcd(size, self.tile.columns) if isinstance(size, int) else 1
        if repeats == 1 or axis in axes or not self.stage.varies_by_column(axes) or step.guard is not None:
            return super().read(step)
        fine, groups = self.positions, self.tile.columns // repeats
        numbers = f"tl.arange(0, {groups})" + ".to(tl.int64)" * self.tile.long_indices
        firsts = f"{self.starts['r']} + {numbers}[None, :] * {repeats}"
        self.positions = {"x": fine["x"], "r": self.define(self.index_type, "r", firsts)}
        value = super().read(step)
        self.positions = fine
        height = self._height(value.span)
        repeated = f"tl.broadcast_to({value.text}[:, :, None], {[height, groups, repeats]})"
        return self.define(value.dtype, value.span, f"tl.reshape({repeated}, {[height, self.tile.columns]})")
