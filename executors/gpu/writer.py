"""Writing a stage as operations on tiles, in the language that a subclass gives."""

import abc
import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from attrs import frozen

from sferic.executors.fusion import loop_ir
from sferic.executors.fusion.indices import Axis, Index, Indirect
from sferic.executors.fusion.loop_ir import COMBINERS, Elementwise, Load, Reduce, Store
from sferic.executors.gpu.stages import LaunchStage, OnlineExpSum
from sferic.executors.gpu.tiling import Tile
from sferic.ir.ops.primitives import COMPARISONS
from sferic.ir.sizes import Dim

HALVES = (torch.float16, torch.bfloat16)
_DISCONTINUOUS = frozenset({*COMPARISONS, "floor", "ceil", "trunc", "round"})


@frozen
class TileValue:
    """A tile in registers. `span` has "x" if it differs from row to row, and "r" if from column to column."""

    text: str
    dtype: torch.dtype
    span: str = ""


@frozen
class LaunchParameter:
    """One of a launch's values: the tensor or scalar in a slot, or else a symbolic size that the host works out."""

    name: str
    dtype: torch.dtype
    slot: int | None = None
    is_tensor: bool = False
    dim: Dim = 0


@frozen
class KernelSource:
    name: str
    text: str
    parameters: tuple[LaunchParameter, ...]
    tile: Tile


def span_of(operands: Iterable[TileValue | None]) -> str:
    letters = "".join(operand.span for operand in operands if operand)
    return "x" * ("x" in letters) + "r" * ("r" in letters)


class KernelWriter(abc.ABC):
    """Decides what is computed in which loop. Subclasses give the text of each operation, by the abstract methods."""

    def __init__(self, stage: LaunchStage, tile: Tile) -> None:
        self.stage, self.tile = stage, tile
        self.index_type = torch.int64 if tile.long_indices else torch.int32
        self.groups = {"x": stage.rows, "r": stage.columns}
        self.lengths = {"x": tile.rows, "r": tile.columns}
        self.lines: list[str] = []
        self.indent = 1
        self.parameters: dict[object, LaunchParameter] = {}
        self.values: dict[int, TileValue] = {}  # by step
        self.positions: dict[object, TileValue] = {}  # row and column numbers and masks, each computed once in a scope
        self._names = itertools.count()
        self._approximate = _approximable(stage)

    def write(self) -> KernelSource:
        stage = self.stage
        only_tiles = stage.is_split and not stage.reduces
        wide = [item for item in stage.stores if stage.varies_by_column(item[1].index.axes) or only_tiles]
        sweeps = [stage.depths[store.value] + 1 for _, store in wide]
        sweeps += [stage.depths[at] + 1 for _, at in stage.crosswise]
        last = max([*sweeps, *stage.depths.values()]) - 1
        totals = {at: self.filled(0, stage.steps[at].dtype, "xr") for _, at in stage.crosswise}
        with self._over("x", looped=bool(stage.crosswise)):
            self._compute(self._per_row(0))
            for depth in range(last + 1):
                # Stores wait for the last sweep, since one may overwrite what an earlier sweep reads.
                self._sweep(depth, wide if depth == last else [], totals if depth == last else {})
            self._store_all([item for item in stage.stores if item not in wide], "x")
        for slot, at in stage.crosswise:
            row, column = self.first_position("x"), self.first_position("r")
            length = self.size(stage.extent(stage.columns))
            address = TileValue(f"{row.text} * {length} + {column.text}", self.index_type, "xr")
            mask = self.define(torch.bool, "r", f"{column.text} < {length}")
            self.store(self._tensor(slot, totals[at].dtype), address, totals[at], mask, None)
        steps = (stage.steps[at] for at in stage.live)
        ops = [step.op for step in steps if isinstance(step, Elementwise | Reduce) and step.op != "cast"]
        name = "_".join(["sferic", *list(dict.fromkeys(ops))[:6]])
        parameters = tuple(sorted(self.parameters.values(), key=lambda p: (not p.is_tensor, p.slot is None, p.slot)))
        return KernelSource(name, self.finish(name, parameters), parameters, self.tile)

    def _per_row(self, depth: int) -> list[int]:
        """The steps that have one value for each row, and are known after this many sweeps."""
        stage = self.stage
        return [at for at in stage.live if stage.depths[at] == depth and not stage.varies_by_column(stage.varies[at])]

    def _sweep(self, depth: int, stores: Sequence[tuple[int, Store]], totals: dict[int, TileValue]) -> None:
        """One pass over the columns, then all that its reductions make known about each row."""
        stage, known = self.stage, self._per_row(depth + 1)
        sums = {at: step for at in known if isinstance(step := stage.steps[at], OnlineExpSum)}
        peaks = {step.peak: self.filled(-math.inf, step.dtype, "x") for step in sums.values()}
        plain = {at: step for at in known if isinstance(step := stage.steps[at], Reduce) and at not in peaks}
        running = {at: self.filled(0, step.dtype, "xr") for at, step in sums.items()}
        if self.tile.looped:
            for at, step in plain.items():
                running[at] = self.filled(loop_ir.reduction_identity(step.op, step.dtype), step.dtype, "xr")
        with self._over("r", self.tile.looped):
            wanted = [step.operand for step in plain.values()] + [step.operand for step in sums.values()]
            self._compute([*wanted, *totals, *(store.value for _, store in stores)])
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
            self._compute([exponentials.shift])
            gap = self.apply("sub", self._finite(peaks[exponentials.peak]), self.values[exponentials.shift])
            self.values[at] = self.apply("mul", self.reduce("sum", running[at]), self.apply("exp", gap))
        self._compute(known)

    def _add_exponentials(self, at: int, value: TileValue, peak: TileValue, total: TileValue) -> None:
        """Keep `total` at the sum of `exp(value - peak)`, while `peak` grows."""
        value = self._masked(value, "r", -math.inf)
        before = self._finite(peak)
        self.assign(peak, self.apply("maximum", peak, self.reduce("amax", value)))
        after = self._finite(peak)
        rescaled = self.apply("mul", total, self.apply("exp", self.apply("sub", before, after)))
        term = self.apply("fast_exp" if at in self._approximate else "exp", self.apply("sub", value, after))
        self.assign(total, self.apply("add", rescaled, term))

    def _finite(self, value: TileValue) -> TileValue:
        most = torch.finfo(value.dtype).max
        floor = self.apply("maximum", value, self.constant(-most, value.dtype))
        return self.apply("minimum", floor, self.constant(most, value.dtype))

    def _masked(self, value: TileValue, group: str, fill: float) -> TileValue:
        """The value over the whole tile, with `fill` past the end of the rows or columns."""
        mask = self._mask(group)
        if mask is not None:
            value = self.apply("where", mask, value, self.constant(fill, value.dtype))
        return value if value.span == "xr" else self.spread(value)

    def _compute(self, roots: Iterable[int]) -> None:
        for at in self.stage.needed(roots, self.values):
            self.values[at] = self._step(at)

    def _step(self, at: int) -> TileValue:
        match step := self.stage.steps[at]:
            case loop_ir.Immediate():
                return self.constant(step.value, step.dtype)
            case loop_ir.ScalarArgument():
                dtype = torch.float64 if step.dtype.is_floating_point else torch.int64
                name = self._parameter(step.parameter, LaunchParameter(f"n{step.parameter}", dtype, step.parameter))
                return self.convert(TileValue(name, dtype), step.dtype)
            case loop_ir.IndexValue():
                return self.convert(self.index_value(self._index(step.index)), step.dtype)
            case loop_ir.IndexBelow():
                index = self.index_value(self._index(step.index))
                return self.define(torch.bool, index.span, f"{index.text} < {self.size(step.limit)}")
            case Load():
                index, guard = self._index(step.index), self._guard(step.guard)
                mask = self._mask(span_of([index, guard]), guard)
                return self.load(self._tensor(step.parameter, step.dtype), index, mask, step)
            case loop_ir.CheckedIndex():
                return self._checked(step)
            case Elementwise(torch.float32, "cast", (operand,)) if (
                unrounded := self._before_rounding(operand)
            ) is not None:
                return self.apply("round_to_bfloat16", unrounded)
            case Elementwise(op="cast"):
                return self.convert(self.values[step.operands[0]], step.dtype)
            case Elementwise():
                op = f"fast_{step.op}" if at in self._approximate else step.op
                return self.apply(op, *(self.values[operand] for operand in step.operands))
        raise AssertionError(f"{step} is read before its sweep")

    def _before_rounding(self, at: int) -> TileValue | None:
        """The float32 that a step narrows to bfloat16.

        To give eager's numbers, every op on bfloat16 rounds its result. Narrowing and widening again would be the
        slowest instructions of most kernels, but one conversion that fills the low half with zeros does both.
        """
        match self.stage.steps[at]:
            case Elementwise(torch.bfloat16, "cast", (operand,)) if self.values[operand].dtype == torch.float32:
                return self.values[operand]
        return None

    def _checked(self, step: loop_ir.CheckedIndex) -> TileValue:
        index, guard = self.values[step.operand], self._guard(step.guard)
        valid = self.define(torch.bool, index.span, f"({index.text} >= 0) & ({index.text} < {self.size(step.size)})")
        matters = self._mask(span_of([index, guard]), guard)
        self.require(valid if matters is None else self.apply("bit_or", valid, self.apply("invert", matters)))
        return self.apply("where", valid, index, self.constant(0, index.dtype))

    def _guard(self, guard: int | None) -> TileValue | None:
        return None if guard is None else self.values[guard]

    def _store_all(self, stores: Sequence[tuple[int, Store]], span: str) -> None:
        if stores and self.tile.overwrites:
            self.barrier()  # another thread may have yet to read what this one is about to overwrite
        for slot, store in stores:
            # Of the points that share an element, the first one writes it.
            absent = [(g, at) for g in span for at, axis in enumerate(self.groups[g]) if axis not in store.index.axes]
            positions = [
                self._axes_position(g, at, at + 1) for g, at in absent if self.stage.sizes[self.groups[g][at]] != 1
            ]
            firsts = [self.define(torch.bool, position.span, f"{position.text} == 0") for position in positions]
            index = self._index(store.index)
            index = TileValue(self.widen(index, span), index.dtype, span)
            value = self.convert(self.values[store.value], store.dtype)
            self.store(self._tensor(slot, store.dtype), index, value, self._mask(span, *firsts), store)

    # Positions.

    @contextlib.contextmanager
    def _over(self, group: str, looped: bool) -> Iterator[None]:
        if not looped:
            if group not in self.positions:
                self.positions[group] = self.first_position(group)
            yield
            return
        outside = dict(self.values), dict(self.positions)
        with self.loop(group, self.size(self.stage.extent(self.groups[group]))) as position:
            self.positions[group] = position
            yield
        self.values, self.positions = outside

    def _axes_position(self, group: str, start: int, stop: int) -> TileValue:
        """The position within a run of a group's axes, taken together."""
        axes, position = self.groups[group], self.positions[group]
        if (start, stop) == (0, len(axes)):
            return position
        if (group, start, stop) not in self.positions:
            divisor, size = self.stage.extent(axes[stop:]), self.stage.extent(axes[start:stop])
            text = self._digit(position.text, divisor, size, wraps=start > 0)
            self.positions[group, start, stop] = self.define(self.index_type, group, text)
        return self.positions[group, start, stop]

    def _digit(self, text: str, divisor: Dim, size: Dim, wraps: bool = True) -> str:
        text = text if divisor == 1 else f"{text} {self.quotient} {self.size(divisor)}"
        return f"{text} % {self.size(size)}" if wraps else text

    def _index(self, index: Index) -> TileValue:
        """An index as an expression. Axes that it walks through as one are not taken apart."""
        strides = {atom.number: stride for atom, stride in index.terms if isinstance(atom, Axis)}
        terms: list[tuple[TileValue, Dim]] = []
        for group, axes in self.groups.items():
            start = 0
            for stop, axis in enumerate(axes, 1):
                stride = strides.pop(axis, 0)
                if stop == len(axes) or stride != strides.get(axes[stop], 0) * self.stage.sizes[axes[stop]]:
                    terms += [(self._axes_position(group, start, stop), stride)] if stride != 0 else []
                    start = stop
        terms += [(self.part(), stride) for stride in strides.values()]  # only the axis of parts is left
        for atom, stride in index.terms:
            if isinstance(atom, Indirect):
                terms.append((self.convert(self.values[atom.step], self.index_type), stride))
            elif not isinstance(atom, Axis):
                inner = self.index_value(self._index(atom.index))
                text = self._digit(inner.text, atom.divisor, atom.size)
                terms.append((self.define(self.index_type, inner.span, text), stride))
        texts = [term.text if stride == 1 else f"{term.text} * {self.size(stride)}" for term, stride in terms]
        if index.offset != 0 or not texts:
            texts.append(self.size(index.offset))
        return TileValue(" + ".join(texts), self.index_type, span_of(term for term, _ in terms))

    def _mask(self, span: str, *conditions: TileValue | None) -> TileValue | None:
        """Where a tile of this span lies inside the stage, and the conditions hold. None for everywhere."""
        masks = [condition for condition in conditions if condition]
        for group in span:
            extent = self.stage.extent(self.groups[group])
            if not (isinstance(extent, int) and extent % self.lengths[group] == 0):
                if (group, "mask") not in self.positions:
                    text = f"{self.positions[group].text} < {self.size(extent)}"
                    self.positions[group, "mask"] = self.define(torch.bool, group, text)
                masks.append(self.positions[group, "mask"])
        return TileValue(" & ".join(mask.text for mask in masks), torch.bool, span_of(masks)) if masks else None

    # For subclasses.

    def size(self, dim: Dim) -> str:
        if isinstance(dim, int):
            return str(dim)
        return self._parameter(dim, LaunchParameter(f"d{len(self.parameters)}", self.index_type, dim=dim))

    def _tensor(self, slot: int, dtype: torch.dtype) -> TileValue:
        return TileValue(self._parameter(slot, LaunchParameter(f"t{slot}", dtype, slot, is_tensor=True)), dtype)

    def _parameter(self, key: object, parameter: LaunchParameter) -> str:
        return self.parameters.setdefault(key, parameter).name

    def line(self, text: str) -> None:
        self.lines.append("    " * self.indent + text)

    def fresh_name(self) -> str:
        return f"v{next(self._names)}"

    def apply(self, op: str, *operands: TileValue) -> TileValue:
        dtype = torch.bool if op in COMPARISONS else operands[-1].dtype
        text = self.template(op, operands[-1].dtype).format(*(operand.text for operand in operands))
        return self.define(dtype, span_of(operands), text)

    def convert(self, value: TileValue, dtype: torch.dtype) -> TileValue:
        """A cast, by the same steps as eager's: halves go through float32, and floats to small ints through int64."""
        if value.dtype == dtype:
            return value
        if (value.dtype in HALVES or dtype in HALVES) and torch.float32 not in (value.dtype, dtype):
            return self.convert(self.convert(value, torch.float32), dtype)
        if value.dtype.is_floating_point and dtype in (torch.uint8, torch.int8, torch.int16):
            value = self.convert(value, torch.int64)
        return self.define(dtype, value.span, self.cast(value, dtype))

    def constant(self, number: float, dtype: torch.dtype) -> TileValue:
        return self.convert(self.literal(number, torch.float32 if dtype in HALVES else dtype), dtype)

    def filled(self, number: float, dtype: torch.dtype, span: str) -> TileValue:
        """A variable that may be assigned to."""
        return self.spread(self.constant(number, dtype), span)

    quotient: str  # the operator that divides integers that aren't negative

    @abc.abstractmethod
    def define(self, dtype: torch.dtype, span: str, text: str) -> TileValue: ...

    @abc.abstractmethod
    def assign(self, target: TileValue, value: TileValue) -> None: ...

    @abc.abstractmethod
    def literal(self, number: float, dtype: torch.dtype) -> TileValue: ...

    @abc.abstractmethod
    def template(self, op: str, dtype: torch.dtype) -> str:
        """The format of a primitive on operands of `dtype`. "fast_exp" and "fast_div" may be a few ulps off."""

    @abc.abstractmethod
    def cast(self, value: TileValue, dtype: torch.dtype) -> str: ...

    @abc.abstractmethod
    def spread(self, value: TileValue, span: str = "xr") -> TileValue:
        """A new variable that repeats `value` over `span`."""

    @abc.abstractmethod
    def widen(self, index: TileValue, span: str) -> str:
        """The text of an index, fit for an access over `span`."""

    @abc.abstractmethod
    def index_value(self, index: TileValue) -> TileValue: ...

    @abc.abstractmethod
    def first_position(self, group: str) -> TileValue:
        """The rows ("x") or columns ("r") of this block's first tile."""

    @abc.abstractmethod
    def loop(self, group: str, extent: str) -> contextlib.AbstractContextManager[TileValue]:
        """A loop over this block's tiles. Blocks that share rows or columns take them in turn."""

    @abc.abstractmethod
    def part(self) -> TileValue: ...

    @abc.abstractmethod
    def load(self, tensor: TileValue, index: TileValue, mask: TileValue | None, step: Load) -> TileValue: ...

    @abc.abstractmethod
    def store(
        self, tensor: TileValue, index: TileValue, value: TileValue, mask: TileValue | None, store: Store | None
    ) -> None: ...

    @abc.abstractmethod
    def reduce(self, op: str, value: TileValue) -> TileValue: ...

    @abc.abstractmethod
    def require(self, condition: TileValue) -> None: ...

    @abc.abstractmethod
    def barrier(self) -> None: ...

    @abc.abstractmethod
    def finish(self, name: str, parameters: Sequence[LaunchParameter]) -> str: ...


def _approximable(stage: LaunchStage) -> set[int]:
    """The exponentials and divisions that may use the hardware's approximations, which cost a fifth as much.

    These are the float32 ones of a kernel on 16-bit floats, unless their few ulps could flip a comparison or a
    rounding, or reach a full-size result that is kept in more than 16 bits.
    """

    def is_full_size(axes: frozenset[int]) -> bool:
        return not stage.columns or stage.varies_by_column(axes)

    if not any(access.dtype in HALVES and is_full_size(access.index.axes) for access in stage.accesses):
        return set()
    steps = {at: stage.steps[at] for at in stage.live}
    sensitive = [s.value for _, s in stage.stores if s.dtype not in HALVES and is_full_size(s.index.axes)]
    elementwise = {at: step for at, step in steps.items() if isinstance(step, Elementwise)}
    sensitive += [at for at, s in elementwise.items() if s.op in _DISCONTINUOUS or not s.dtype.is_floating_point]
    exact = set(stage.needed(sensitive))
    # A quotient of bfloat16s is never so near a tie that it would round otherwise. One of float16s can be.
    ops = ("exp",) if any(step.dtype == torch.float16 for step in steps.values()) else ("exp", "div")
    found = {at for at, step in elementwise.items() if step.op in ops}
    found |= {at for at, step in steps.items() if isinstance(step, OnlineExpSum)}
    return {at for at in found - exact if steps[at].dtype == torch.float32}
