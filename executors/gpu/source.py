"""The source of one launch: its parameters, and the operations on tiles that each language must be able to write."""

import abc
import contextlib
import itertools
from collections.abc import Iterable

import torch
from attrs import frozen

from sferic.executors.fusion.indices import Index
from sferic.executors.gpu.tiling import Tile
from sferic.ir.ops.primitives import COMPARISONS
from sferic.ir.sizes import Dim

HALVES = (torch.float16, torch.bfloat16)


@frozen
class TileValue:
    """A tile in registers. `span` has "x" if it differs from row to row, and "r" if from column to column."""

    text: str
    dtype: torch.dtype
    span: str = ""


def span_of(operands: Iterable[TileValue | None]) -> str:
    letters = "".join(operand.span for operand in operands if operand)
    return "x" * ("x" in letters) + "r" * ("r" in letters)


@frozen
class AccessPattern:
    """What tells a language how many elements of a load or store one instruction may move."""

    slot: int
    index: Index
    guard: int | None = None
    width: int | None = None  # that number, if it doesn't follow from the rest


@frozen
class LaunchParameter:
    """One of a launch's values: the tensor or scalar in a slot, or else a symbolic size that the host works out."""

    name: str
    dtype: torch.dtype
    slot: int | None = None
    is_tensor: bool = False
    dim: Dim = 0


TABLE = LaunchParameter("table", torch.int64, slot=-1, is_tensor=True)


@frozen
class KernelSource:
    """`parameters` are passed to the launch. It reads those that are `listed` from the 8-byte words at `TABLE`."""

    name: str
    text: str
    parameters: tuple[LaunchParameter, ...]
    tile: Tile
    listed: tuple[LaunchParameter, ...] = ()


class LaunchSignature:
    """The parameters of a launch, which are collected as its source is written."""

    def __init__(self, tile: Tile) -> None:
        self.tile = tile
        self.index_type = torch.int64 if tile.long_indices else torch.int32
        self._parameters: dict[object, LaunchParameter] = {}

    def size(self, dim: Dim) -> str:
        if isinstance(dim, int):
            return str(dim)
        return self._name(dim, LaunchParameter(f"d{len(self._parameters)}", self.index_type, dim=dim))

    def tensor(self, slot: int, dtype: torch.dtype) -> TileValue:
        return TileValue(self._name(slot, LaunchParameter(f"t{slot}", dtype, slot, is_tensor=True)), dtype)

    def number(self, slot: int, dtype: torch.dtype) -> TileValue:
        return TileValue(self._name(slot, LaunchParameter(f"n{slot}", dtype, slot)), dtype)

    def divided(self) -> tuple[tuple[LaunchParameter, ...], tuple[LaunchParameter, ...]]:
        """Those that are passed, and those that are listed in the table. Sizes come last."""
        ordered = sorted(self._parameters.values(), key=lambda p: (not p.is_tensor, p.slot is None, p.slot))
        indirect = self.tile.indirect
        listed = tuple(p for p in ordered if indirect is not None and (p.slot is None or p.slot in indirect))
        direct = tuple(p for p in ordered if p not in listed)
        return ((TABLE, *direct) if listed else direct), listed

    def _name(self, key: object, parameter: LaunchParameter) -> str:
        return self._parameters.setdefault(key, parameter).name


class TileSyntax(abc.ABC):
    """The lines of a kernel's body. A language gives the text of each operation, by the abstract methods."""

    quotient: str  # the operator that divides integers that aren't negative

    def __init__(self, tile: Tile, signature: LaunchSignature) -> None:
        self.tile, self.signature = tile, signature
        self.index_type = signature.index_type
        self.size = signature.size
        self.lengths = {"x": tile.rows, "r": tile.columns}
        self.lines: list[str] = []
        self.indent = 1
        self._names = itertools.count()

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
        if value.dtype == torch.bfloat16 and self.has_pairs(value.span):
            return self.widen_in_pairs(value)
        if value.dtype.is_floating_point and dtype in (torch.uint8, torch.int8, torch.int16):
            value = self.convert(value, torch.int64)
        return self.define(dtype, value.span, self.cast(value, dtype))

    def constant(self, number: float, dtype: torch.dtype = torch.float32) -> TileValue:
        return self.convert(self.literal(number, torch.float32 if dtype in HALVES else dtype), dtype)

    def filled(self, number: float, dtype: torch.dtype, span: str) -> TileValue:
        """A variable that may be assigned to."""
        return self.spread(self.constant(number, dtype), span)

    @abc.abstractmethod
    def define(self, dtype: torch.dtype, span: str, text: str) -> TileValue: ...

    @abc.abstractmethod
    def assign(self, target: TileValue, value: TileValue) -> None: ...

    @abc.abstractmethod
    def literal(self, number: float, dtype: torch.dtype) -> TileValue: ...

    @abc.abstractmethod
    def template(self, op: str, dtype: torch.dtype) -> str:
        """The format of a primitive, or of one of the instructions that `numerics.py` names, on operands of `dtype`."""

    @abc.abstractmethod
    def cast(self, value: TileValue, dtype: torch.dtype) -> str: ...

    @abc.abstractmethod
    def has_pairs(self, span: str) -> bool:
        """Whether each thread holds the elements of such a tile in twos."""

    @abc.abstractmethod
    def fma_in_pairs(self, a: TileValue, b: TileValue, c: TileValue) -> TileValue:
        """`a * b + c` on bfloat16, rounded once, with one instruction for two elements."""

    @abc.abstractmethod
    def widen_in_pairs(self, value: TileValue) -> TileValue:
        """From bfloat16 to float32, by a shift and a mask. A compiler takes each pair apart first."""

    @abc.abstractmethod
    def spread(self, value: TileValue, span: str = "xr") -> TileValue:
        """A new variable that repeats `value` over `span`."""

    @abc.abstractmethod
    def widen(self, index: TileValue, span: str) -> str:
        """The text of an index, fit for an access over `span`."""

    @abc.abstractmethod
    def index_value(self, index: TileValue) -> TileValue: ...

    @abc.abstractmethod
    def first_start(self, group: str) -> str:
        """The first row ("x") or column ("r") of this block's first tile."""

    @abc.abstractmethod
    def position(self, group: str, start: str) -> TileValue:
        """The rows or columns of the tile that begins at `start`."""

    @abc.abstractmethod
    def loop(self, group: str, extent: str) -> contextlib.AbstractContextManager[str]:
        """A loop that gives the start of each of this block's tiles. Blocks that share a group take them in turn."""

    @abc.abstractmethod
    def branch(self, condition: str) -> contextlib.AbstractContextManager[None]:
        """Lines that run under a condition, which is the same for all of a block's threads."""

    @abc.abstractmethod
    def part(self) -> TileValue: ...

    @abc.abstractmethod
    def load(
        self, tensor: TileValue, index: TileValue, mask: TileValue | None, pattern: AccessPattern
    ) -> TileValue: ...

    @abc.abstractmethod
    def store(
        self, tensor: TileValue, index: TileValue, value: TileValue, mask: TileValue | None, pattern: AccessPattern
    ) -> None: ...

    @abc.abstractmethod
    def reduce(self, op: str, value: TileValue) -> TileValue: ...

    @abc.abstractmethod
    def require(self, condition: TileValue) -> None: ...

    @abc.abstractmethod
    def barrier(self) -> None: ...

    @abc.abstractmethod
    def finish(self, name: str) -> KernelSource: ...
