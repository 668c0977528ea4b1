"""The loop IR: the form of a fused kernel that every renderer reads.

A kernel is a flat list of SSA instructions, called steps, that runs at each point of the iteration domain. A step
refers to another by its position in the list. `(x * 2).sum(1)` on a [4, 8] tensor is:

    sizes (4, 8), reduced {1}
    0: Load(x, i0 * 8 + i1)   1: Immediate(2.0)   2: Elementwise(mul, 0, 1)   3: Reduce(sum, 2)
    Store(i0, value 3)

There are no loops, tiles or vectors here: a renderer chooses them from `varies` and `depths`. A sweep is one pass over
the reduced axes. Softmax takes three: for the maximum, the sum and the result. The same ops on the same types give an
equal, hashable `LoopKernel`, whatever its tensors are called.

Only loads, stores and casts touch float16 and bfloat16; all arithmetic on them is done in float32.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch

from sferic.executors.fusion.indices import Index
from sferic.ir.graph import Node
from sferic.ir.regions import Overwrite
from sferic.ir.sizes import Dim, Size
from sferic.ir.types import ScalarType
from sferic.ir.values import Value

SCALAR_DTYPES: dict[type, torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.float64}
COMBINERS = {"sum": "add", "amax": "maximum", "amin": "minimum"}  # the elementwise op that each reduction repeats
# The operators that C, CUDA C and Triton write alike.
INFIX = {
    "add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}", "neg": "-{0}", "invert": "~{0}",
    "bit_and": "{0} & {1}", "bit_or": "{0} | {1}", "bit_xor": "{0} ^ {1}", "eq": "{0} == {1}", "ne": "{0} != {1}",
    "lt": "{0} < {1}", "le": "{0} <= {1}", "gt": "{0} > {1}", "ge": "{0} >= {1}",
}  # fmt: skip
_LOGIC = {"add": "bit_or", "maximum": "bit_or", "mul": "bit_and", "minimum": "bit_and", "ne": "bit_xor"}


@attrs.frozen
class Immediate:
    """A number. `text` is its `repr`, which tells 0.0 from -0.0 and makes NaN equal to itself."""

    dtype: torch.dtype
    text: str

    @property
    def value(self) -> bool | int | float:
        if self.dtype == torch.bool:
            return self.text == "True"
        return float(self.text) if self.dtype.is_floating_point else int(self.text)


@attrs.frozen
class ScalarArgument:
    """The scalar passed as `parameters[parameter]`: a float64, an int64 or a bool."""

    dtype: torch.dtype
    parameter: int


@attrs.frozen
class IndexValue:
    """The value of an index expression, as a number. An index with no terms is a plain size."""

    index: Index
    dtype: torch.dtype = torch.int64


@attrs.frozen
class IndexBelow:
    """Whether `index < limit`. It tells the parts of a concatenation apart."""

    index: Index
    limit: Dim
    dtype: torch.dtype = torch.bool


@attrs.frozen
class Load:
    """An element of the tensor `parameters[parameter]`, at an index counted in elements.

    Where the step `guard` is false the index may be out of range: nothing may be read, and any value will do.
    """

    dtype: torch.dtype
    parameter: int
    index: Index
    guard: int | None = None


@attrs.frozen
class Elementwise:
    """An elementwise primitive (`"add"`, `"where"`, `"cast"`, ...) whose result has `dtype`.

    Operands share one dtype, but for the condition of `where`. Logic on bools is `bit_and`, `bit_or`, `bit_xor` and
    `invert`. An integer `floor_div` or `remainder` always has a constant divisor above zero.
    """

    dtype: torch.dtype
    op: str
    operands: tuple[int, ...]


@attrs.frozen
class CheckedIndex:
    """A bounds check: the int64 `operand` if it lies in `[0, size)`, and otherwise 0.

    If it is out of range while `guard` is true or absent, the kernel must report an error. `size` is at least 1, so a
    load through the result is always in range.
    """

    operand: int
    size: Dim
    guard: int | None = None
    dtype: torch.dtype = torch.int64


@attrs.frozen
class Reduce:
    """The `"sum"`, `"amax"` or `"amin"` of `operand` over `axes`: of float32, float64 or an integer type."""

    dtype: torch.dtype
    op: str
    operand: int
    axes: frozenset[int]


IndexedStep = Load | IndexValue | IndexBelow
LoopStep = IndexedStep | Immediate | ScalarArgument | Elementwise | CheckedIndex | Reduce


@attrs.frozen
class Store:
    """Write the step `value` to the kernel's output of the same number, once for each point of `index.axes`."""

    dtype: torch.dtype
    index: Index
    value: int

    @property
    def steps(self) -> tuple[int, ...]:
        """All that it needs. Only a scatter's index has indirect terms."""
        return self.value, *self.index.indirect_steps


@attrs.frozen
class KernelParameter:
    """One of a fusion's arguments."""

    dtype: torch.dtype
    is_tensor: bool
    symbol: str | None = None  # the name by which sizes and indices know this integer


@attrs.frozen(cache_hash=True)
class LoopKernel:
    """One kernel.

    `sizes` has the extent of each axis, in memory order: most accesses are contiguous along the last. There is at least
    one axis, and an axis of a symbolic size may be empty. Every symbol used is among `parameters`, which match the
    fusion's arguments one to one, as `stores` match its outputs.

    Every `Reduce` is over the axes `reduced`, and later steps may use its result at any point. The exception is a
    crosswise kernel (see `Limits.crosswise_row`), in which a sum may be over all the other axes instead. Then `reduced`
    are the last axes, and what is computed from such a sum varies only along them.
    """

    sizes: tuple[Dim, ...]
    reduced: frozenset[int]
    parameters: tuple[KernelParameter, ...]
    steps: tuple[LoopStep, ...]
    stores: tuple[Store, ...]

    def reduction(self, at: int) -> Reduce:
        step = self.steps[at]
        assert isinstance(step, Reduce)
        return step

    @property
    def accesses(self) -> list[Load | Store]:
        return [*(step for step in self.steps if isinstance(step, Load)), *self.stores]

    @property
    def checks_indices(self) -> bool:
        return any(isinstance(step, CheckedIndex) for step in self.steps)


def operands(step: LoopStep) -> tuple[int, ...]:
    """The steps that `step` needs, including its guard and the indirect terms of its index."""
    match step:
        case Elementwise():
            return step.operands
        case Reduce():
            return (step.operand,)
        case CheckedIndex():
            return (step.operand,) if step.guard is None else (step.operand, step.guard)
        case Load():
            return step.index.indirect_steps if step.guard is None else (*step.index.indirect_steps, step.guard)
        case IndexValue() | IndexBelow():
            return step.index.indirect_steps
    return ()


def reduction_identity(op: str, dtype: torch.dtype) -> float:
    """What a reduction starts from."""
    if op == "sum":
        return 0
    if dtype.is_floating_point:
        return -math.inf if op == "amax" else math.inf
    return torch.iinfo(dtype).min if op == "amax" else torch.iinfo(dtype).max


def varies(kernel: LoopKernel) -> list[frozenset[int]]:
    """For each step, the axes along which its value can change."""
    found: list[frozenset[int]] = []
    for step in kernel.steps:
        axes = step.index.axes if isinstance(step, IndexedStep) else frozenset()
        axes = axes.union(*(found[operand] for operand in operands(step)))
        found.append(axes - step.axes if isinstance(step, Reduce) else axes)
    return found


def depths(kernel: LoopKernel) -> list[int]:
    """For each step, how many sweeps over the reduced axes must have ended before its value is known."""
    found: list[int] = []
    for step in kernel.steps:
        depth = max((found[operand] for operand in operands(step)), default=0)
        found.append(depth + isinstance(step, Reduce))
    return found


def overwritable(node: Node, kernel: LoopKernel) -> tuple[Overwrite, ...]:
    """The (output, argument) pairs for which the output may be written into the argument's memory.

    Each element must be read only at the point that writes it, and the write must fall in the last sweep. A renderer
    then has only to do a point's loads before its stores. A kernel that can fail overwrites nothing, since eager raises
    before it writes.
    """
    if kernel.checks_indices:
        return ()
    depth = depths(kernel)
    sweeps = [depth[step.operand] for step in kernel.steps if isinstance(step, Reduce)]
    axes = {axis for axis, size in enumerate(kernel.sizes) if size != 1}
    filling = [number for number, store in enumerate(kernel.stores) if store.index.axes == axes]
    last = max([*sweeps, *(depth[kernel.stores[number].value] for number in filling)], default=0)
    loads = [step for step in kernel.steps if isinstance(step, Load)]
    pairs = []
    for number in filling:
        store, output = kernel.stores[number], node.outputs[number].tensor
        if depth[store.value] != last:
            continue
        misread = {load.parameter for load in loads if load.index != store.index}
        for parameter in sorted({load.parameter for load in loads} - misread):
            read = node.args[parameter].tensor
            if (read.dtype, read.shape) == (output.dtype, output.shape) and read.has_strides(output.strides):
                pairs.append(Overwrite(number, parameter))
    return tuple(pairs)


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


class LoopBuilder:
    """Builds a list of steps. It merges equal ones, and casts operands to the dtypes that renderers compute in."""

    def __init__(self, parameters: Mapping[Value, int]) -> None:
        self._parameters = parameters
        self._steps: list[LoopStep] = []
        self._positions: dict[LoopStep, int] = {}

    def __iter__(self) -> Iterator[LoopStep]:
        return iter(self._steps)

    def add(self, step: LoopStep) -> int:
        position = self._positions.setdefault(step, len(self._steps))
        if position == len(self._steps):
            self._steps.append(step)
        return position

    def number(self, number: Any, dtype: torch.dtype) -> int:
        """A number, size or scalar value, as an operand beside tensors of `dtype`."""
        dtype = _widened(dtype)
        if isinstance(number, Value):
            assert isinstance(number.type, ScalarType)
            return self.cast(self.add(ScalarArgument(SCALAR_DTYPES[number.type.kind], self._parameters[number])), dtype)
        if isinstance(number, Size):
            return self.cast(self.add(IndexValue(Index(offset=number))), dtype)
        if dtype == torch.bool:
            return self.add(Immediate(dtype, repr(bool(number))))
        if dtype.is_floating_point:
            return self.add(Immediate(dtype, repr(float(number))))
        limits = torch.iinfo(dtype)
        return self.add(Immediate(dtype, repr((int(number) - limits.min) % 2**limits.bits + limits.min)))

    def cast(self, step: int, dtype: torch.dtype) -> int:
        """Half-precision floats are cast to and from float32 only, as in eager."""
        if self._steps[step].dtype == dtype:
            return step
        for wanted in (_widened(self._steps[step].dtype), _widened(dtype), dtype):
            if self._steps[step].dtype != wanted:
                step = self.add(Elementwise(wanted, "cast", (step,)))
        return step

    def apply(self, op: str, operands: Sequence[int], dtype: torch.dtype) -> int:
        operands = [self.cast(step, _widened(self._steps[step].dtype)) for step in operands]
        computed = _widened(dtype)
        if self._steps[operands[-1]].dtype == torch.bool:
            op = _LOGIC.get(op, op)
            if op not in ("where", "invert", "bit_and", "bit_or", "bit_xor"):
                operands = [self.cast(step, torch.int32) for step in operands]
                computed = torch.bool if op in ("eq", "lt", "le", "gt", "ge") else torch.int32
        return self.cast(self.add(Elementwise(computed, op, tuple(operands))), dtype)

    def reduce(self, step: Reduce) -> int:
        computed = torch.int32 if step.dtype == torch.bool else _widened(step.dtype)
        return self.cast(self.add(Reduce(computed, step.op, self.cast(step.operand, computed), step.axes)), step.dtype)

    def depends(self, step: int, on: int) -> bool:
        """Whether `step` is computed from the step `on`."""
        needed = {step}
        for position in range(step, on, -1):
            if position in needed:
                needed.update(operands(self._steps[position]))
        return on in needed

    def both(self, guard: int | None, condition: int) -> int:
        return condition if guard is None else self.add(Elementwise(torch.bool, "bit_and", (guard, condition)))
