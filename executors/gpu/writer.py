"""Writing a stage as operations on tiles: what is computed in which loop."""

import math
from collections.abc import Iterable, Sequence

import torch

from sferic.executors.fusion import loop_ir
from sferic.executors.fusion.indices import Index
from sferic.executors.fusion.loop_ir import COMBINERS, Elementwise, Load, Reduce, Store
from sferic.executors.gpu import numerics
from sferic.executors.gpu.addressing import TileAddressing
from sferic.executors.gpu.source import AccessPattern, KernelSource, LaunchSignature, TileValue, span_of
from sferic.executors.gpu.stages import LaunchStage, OnlineExpSum
from sferic.executors.gpu.tiling import VECTOR, Tile


class KernelWriter(TileAddressing):
    """A subclass gives the language. Stages that share a launch share its `signature`."""

    def __init__(self, stage: LaunchStage, tile: Tile, signature: LaunchSignature | None = None) -> None:
        super().__init__(stage, tile, signature or LaunchSignature(tile))
        self._approximate = numerics.approximable(stage)
        self._paired: set[int] = set()

    def write(self) -> KernelSource:
        self.write_body()
        return self.finish("_".join(["sferic", *self.stage.ops[:6]]))

    def write_body(self) -> None:
        stage = self.stage
        only_tiles = stage.is_split and not stage.reduces
        wide = [item for item in stage.stores if stage.varies_by_column(item[1].index.axes) or only_tiles]
        sweeps = [stage.depths[store.value] + 1 for _, store in wide]
        sweeps += [stage.depths[at] + 1 for _, at in stage.crosswise]
        last = max([*sweeps, *stage.depths.values()]) - 1
        totals = {at: self.filled(0, stage.steps[at].dtype, "xr") for _, at in stage.crosswise}
        with self.over("x", looped=bool(stage.crosswise)):
            self.compute(self.per_row(0))
            for depth in range(last + 1):
                # Stores wait for the last sweep, since one may overwrite what an earlier sweep reads.
                self.sweep(depth, wide if depth == last else [], totals if depth == last else {})
            self._store_all([item for item in stage.stores if item not in wide], "x")
        for slot, at in stage.crosswise:
            row, column = (self.position(group, self.first_start(group)) for group in "xr")
            extent = self.extent("r")
            address = TileValue(f"{row.text} * {self.size(extent)} + {column.text}", self.index_type, "xr")
            mask = self.define(torch.bool, "r", f"{column.text} < {self.size(extent)}")
            pattern = AccessPattern(
                slot, Index(), width=max(w for w in (1, 2, 4, VECTOR) if self.tile.divides(w, extent))
            )
            self.store(self.signature.tensor(slot, totals[at].dtype), address, totals[at], mask, pattern)

    def per_row(self, depth: int) -> list[int]:
        """The steps that have one value for each row, and are known after this many sweeps."""
        stage = self.stage
        return [at for at in stage.live if stage.depths[at] == depth and not stage.varies_by_column(stage.varies[at])]

    def sweep(self, depth: int, stores: Sequence[tuple[int, Store]], totals: dict[int, TileValue]) -> None:
        """One pass over the columns, then all that its reductions make known about each row."""
        stage, known = self.stage, self.per_row(depth + 1)
        sums = {at: step for at in known if isinstance(step := stage.steps[at], OnlineExpSum)}
        peaks = {step.peak: self.filled(-math.inf, step.dtype, "x") for step in sums.values()}
        plain = {at: step for at in known if isinstance(step := stage.steps[at], Reduce) and at not in peaks}
        running = {at: self.filled(0, step.dtype, "xr") for at, step in sums.items()}
        if self.tile.looped:
            for at, step in plain.items():
                running[at] = self.filled(loop_ir.reduction_identity(step.op, step.dtype), step.dtype, "xr")
        with self.over("r", self.tile.looped):
            wanted = [step.operand for step in plain.values()] + [step.operand for step in sums.values()]
            self.compute([*wanted, *totals, *(at for _, store in stores for at in store.steps)])
            for at, step in plain.items():
                term = self._masked(self.values[step.operand], "r", loop_ir.reduction_identity(step.op, step.dtype))
                if self.tile.looped:
                    self.assign(running[at], self.apply(COMBINERS[step.op], running[at], term))
                else:
                    running[at] = term
            for at, exponentials in sums.items():
                self._add_exponentials(at, self.values[exponentials.operand], peaks[exponentials.peak], running[at])
            for at, total in totals.items():
                self.assign(total, self.apply("add", total, self._masked(self.values[at], "x", 0)))
            self._store_all(stores, "xr")
        self.values |= peaks | {at: self.reduce(step.op, running[at]) for at, step in plain.items()}
        for at, exponentials in sums.items():
            self.compute([exponentials.shift])
            gap = self.apply("sub", self._finite(peaks[exponentials.peak]), self.values[exponentials.shift])
            self.values[at] = self.apply("mul", self.reduce("sum", running[at]), self.apply("exp", gap))
        self.compute(known)

    def _add_exponentials(self, at: int, value: TileValue, peak: TileValue, total: TileValue) -> None:
        """Keep `total` at the sum of `exp(value - peak)`, while `peak` grows."""
        value = self._masked(value, "r", -math.inf)
        before = self._finite(peak)
        self.assign(peak, self.apply("maximum", peak, self.reduce("amax", value)))
        after = self._finite(peak)
        scale, gap = self.apply("exp", self.apply("sub", before, after)), self.apply("sub", value, after)
        if at in self._approximate:  # the largest term is 1, so the tiniest don't count
            term = self.apply("exp2", self.apply("mul", gap, self.constant(numerics.LOG2_E)))
            self.assign(total, self.apply("fma", total, scale, term))
        else:
            self.assign(total, self.apply("add", self.apply("mul", total, scale), self.apply("exp", gap)))

    def _finite(self, value: TileValue) -> TileValue:
        most = torch.finfo(value.dtype).max
        floor = self.apply("maximum", value, self.constant(-most, value.dtype))
        return self.apply("minimum", floor, self.constant(most, value.dtype))

    def _masked(self, value: TileValue, group: str, fill: float) -> TileValue:
        """The value over the whole tile, with `fill` past the end of the rows or columns."""
        mask = self.mask(group)
        if mask is not None:
            value = self.apply("where", mask, value, self.constant(fill, value.dtype))
        return value if value.span == "xr" else self.spread(value)

    def compute(self, roots: Iterable[int]) -> None:
        for at in self.stage.needed(roots, self.values):
            self.values[at] = self._step(at)

    def _step(self, at: int) -> TileValue:
        match step := self.stage.steps[at]:
            case loop_ir.Immediate():
                return self.constant(step.value, step.dtype)
            case loop_ir.ScalarArgument():
                dtype = torch.float64 if step.dtype.is_floating_point else torch.int64
                return self.convert(self.signature.number(step.parameter, dtype), step.dtype)
            case loop_ir.IndexValue():
                return self.convert(self.index_value(self.index(step.index)), step.dtype)
            case loop_ir.IndexBelow():
                index = self.index_value(self.index(step.index))
                return self.define(torch.bool, index.span, f"{index.text} < {self.size(step.limit)}")
            case Load():
                return self.read(step)
            case loop_ir.CheckedIndex():
                return self._checked(step)
            case Elementwise(op="cast"):
                return self._cast(at, step.operands[0], step.dtype)
            case Elementwise(op="tanh") if at in self._approximate:
                return numerics.fast_tanh(self, self.values[step.operands[0]])
            case Elementwise():
                op = f"fast_{step.op}" if at in self._approximate else step.op
                return self.apply(op, *(self.values[operand] for operand in step.operands))
        raise AssertionError(f"{step} is read before its sweep")

    def _cast(self, at: int, operand: int, dtype: torch.dtype) -> TileValue:
        """To give eager's numbers, every op on bfloat16 rounds its result, so most of a kernel's steps may be casts.

        Those that follow plain arithmetic are done by it. Elsewhere one conversion both narrows and widens again, by
        filling the low half with zeros. The compilers drop what is then left unused.
        """
        value = self.values[operand]
        if self.has_pairs(value.span) and (arithmetic := numerics.bfloat16_arithmetic(self.stage, at)):
            op, sources = arithmetic
            self._paired.add(at)
            pair = [self.values[x] if isinstance(x, int) else self.constant(x, dtype) for x in sources]
            return numerics.in_pairs(self, op, *pair)
        match self.stage.steps[operand]:
            case Elementwise(torch.bfloat16, "cast", (wide,)) if dtype == torch.float32 and operand not in self._paired:
                return self.values[wide] if self._is_byte(wide) else self.apply("round_to_bfloat16", self.values[wide])
        return self.convert(value, dtype)

    def _is_byte(self, at: int) -> bool:
        """Whether a float is a widened byte, which bfloat16 holds exactly."""
        step = self.stage.steps[at]
        return isinstance(step, Elementwise) and step.op == "cast" and self.values[step.operands[0]].dtype.itemsize == 1

    def _checked(self, step: loop_ir.CheckedIndex) -> TileValue:
        index, guard = self.values[step.operand], self.guard(step.guard)
        valid = self.define(torch.bool, index.span, f"({index.text} >= 0) & ({index.text} < {self.size(step.size)})")
        matters = self.mask(span_of([index, guard]), guard)
        self.require(valid if matters is None else self.apply("bit_or", valid, self.apply("invert", matters)))
        return self.apply("where", valid, index, self.constant(0, index.dtype))

    def _store_all(self, stores: Sequence[tuple[int, Store]], span: str) -> None:
        if stores and self.tile.overwrites:
            self.barrier()  # another thread may have yet to read what this one is about to overwrite
        for slot, store in stores:
            self.write_out(slot, store, span)
