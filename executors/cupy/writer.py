"""Writing a stage in CUDA C."""

import contextlib
import math
from collections.abc import Iterator

import torch

from sferic.executors.fusion.indices import Axis, Index
from sferic.executors.fusion.loop_ir import COMBINERS, INFIX, IndexBelow, IndexedStep
from sferic.executors.gpu.source import HALVES, AccessPattern, KernelSource, TileValue, span_of
from sferic.executors.gpu.stages import LaunchStage, operands
from sferic.executors.gpu.tiling import VECTOR, WARP, Tile
from sferic.executors.gpu.writer import KernelWriter
from sferic.ir.ops.primitives import COMPARISONS

TYPES = {
    torch.bool: "bool",
    torch.uint8: "unsigned char",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "int64",
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float32: "float",
    torch.float64: "double",
}

_LIBRARY = ("exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "sqrt", "rsqrt", "floor", "ceil", "trunc")
OPS = {
    **INFIX,
    **{op: f"{op}({{0}})" for op in _LIBRARY},
    "abs": "fabs({0})",
    "where": "{0} ? {1} : {2}",
    "maximum": "maximum()({0}, {1})",
    "minimum": "minimum()({0}, {1})",
    "fast_div": "fast_divide({0}, {1})",
    "fast_exp": "__expf({0})",
    "round_to_bfloat16": "round_to_bfloat16({0})",
    "exp2": "fast_exp2({0})",
    "reciprocal": "fast_reciprocal({0})",
    "fma": "fma({0}, {1}, {2})",
    "copysign": "copysign({0}, {1})",
    "round": "rint({0})",
    "pow": "pow({0}, {1})",
    # C rounds a quotient towards zero. The divisor is above zero.
    "floor_div": "{0} / {1} - ({0} % {1} < 0)",
    "remainder": "{0} % {1} < 0 ? {0} % {1} + {1} : {0} % {1}",
}
# Signed overflow is undefined in C, and wraps in torch.
_WRAPPING = {"add": "({t}){0} + {1}", "sub": "({t}){0} - {1}", "mul": "({t}){0} * {1}", "neg": "-({t}){0}"}
FOR_INTEGERS = {**_WRAPPING, "abs": "{0} < 0 ? -({t}){0} : {0}"}
_COUNTERS = {"x": "i", "r": "j"}


class CudaWriter(KernelWriter):
    """A tile is dealt out to the threads in vectors along its inner group. Each holds its share in arrays."""

    quotient = "/"

    def __init__(self, stage: LaunchStage, tile: Tile) -> None:
        super().__init__(stage, tile)
        self.outer = "x" if self.inner == "r" else "r"
        self.threads = tile.warps * WARP
        length = self.lengths[self.inner]
        widest = min(VECTOR, 16 // min(max(access.dtype.itemsize, 2) for access in stage.accesses), length)
        widest = min(widest, tile.rows * tile.columns // self.threads)
        widths = [width for width in (8, 4, 2, 1) if width <= widest]
        self.width = next(w for w in widths if tile.lead is not None or tile.divides(w, self.extent(self.inner)))
        # A row that one warp holds is reduced without shared memory.
        wanted = max(WARP, self.threads // self.lengths[self.outer]) if self.inner == "r" else self.threads
        lanes = min(length // self.width, wanted)
        self.lanes = {self.inner: lanes, self.outer: self.threads // lanes}
        self.counts = {group: self.lengths[group] // self.lanes[group] for group in "xr"}

    def define(self, dtype: torch.dtype, span: str, text: str) -> TileValue:
        variable, declaration = self._declare(dtype, span)
        self.line(f"{declaration}; {self._each(span)}{variable.text} = {text};" if span else f"{declaration} = {text};")
        return variable

    def assign(self, target: TileValue, value: TileValue) -> None:
        self.line(f"{self._each(target.span)}{target.text} = {value.text};")

    def literal(self, number: float, dtype: torch.dtype) -> TileValue:
        if not dtype.is_floating_point:
            return self.define(dtype, "", f"{int(number) % 2**64}ull" if abs(number) >= 2**31 else str(int(number)))
        infinity = "-" * (number < 0) + "__int_as_float(0x7f800000)"
        special = "__int_as_float(0x7fc00000)" if math.isnan(number) else infinity
        return self.define(dtype, "", repr(float(number)) if math.isfinite(number) else special)

    def template(self, op: str, dtype: torch.dtype) -> str:
        if dtype == torch.bool and op == "invert":
            return "!{0}"
        if dtype in HALVES and op in COMPARISONS:
            return OPS[op].format("widen({0})", "widen({1})")
        if not dtype.is_floating_point and op in FOR_INTEGERS:
            return FOR_INTEGERS[op].replace("{t}", "unsigned long long" if dtype == torch.int64 else "unsigned")
        return OPS[op]

    def cast(self, value: TileValue, dtype: torch.dtype) -> str:
        if value.dtype in HALVES:
            return f"widen({value.text})"
        return f"to_{TYPES[dtype]}({value.text})" if dtype in HALVES else f"({TYPES[dtype]}){value.text}"

    def has_pairs(self, span: str) -> bool:
        return self.inner in span and self.counts[self.inner] % 2 == 0

    def fma_in_pairs(self, a: TileValue, b: TileValue, c: TileValue) -> TileValue:
        return self._in_pairs("fma_pair", torch.bfloat16, a, b, c)

    def widen_in_pairs(self, value: TileValue) -> TileValue:
        return self._in_pairs("widen_pair", torch.float32, value)

    def _in_pairs(self, function: str, dtype: torch.dtype, *operands: TileValue) -> TileValue:
        result, declaration = self._declare(dtype, span_of(operands))
        k = _COUNTERS[self.inner]
        pairs = ", ".join(f"{x.text}, {x.text.replace(f'[{k}]', f'[{k} + 1]')}" for x in operands)
        self.line(f"{declaration}; {self._each(result.span, 2)}{function}(&{result.text}, {pairs});")
        return result

    def spread(self, value: TileValue, span: str = "xr") -> TileValue:
        return self.define(value.dtype, span, value.text)

    def widen(self, index: TileValue, span: str) -> str:
        return index.text

    def index_value(self, index: TileValue) -> TileValue:
        return self.define(index.dtype, index.span, index.text)

    def first_start(self, group: str) -> str:
        axis = self._grid_axis(group)
        return f"({TYPES[self.index_type]})blockIdx.{axis} * {self.lengths[group]}" if axis else "0"

    def position(self, group: str, start: str) -> TileValue:
        k, lanes, width = _COUNTERS[group], self.lanes[group], self.width if group == self.inner else 1
        offset = f"{k} * {lanes} + {self._lane(group)}"
        if width > 1:
            offset = f"({k} / {width} * {lanes} + {self._lane(group)}) * {width} + {k} % {width}"
        return self.define(self.index_type, group, f"{start} + {offset}")

    @contextlib.contextmanager
    def loop(self, group: str, extent: str) -> Iterator[str]:
        start, axis = f"{group}_start", self._grid_axis(group)
        step = f"gridDim.{axis} * {self.lengths[group]}" if axis else self.lengths[group]
        self.line('_Pragma("unroll 1")')
        declaration = f"{TYPES[self.index_type]} {start} = {self.first_start(group)}"
        with self._braced(f"for ({declaration}; {start} < {extent}; {start} += {step})"):
            yield start

    def branch(self, condition: str) -> contextlib.AbstractContextManager[None]:
        return self._braced(f"if ({condition})")

    @contextlib.contextmanager
    def _braced(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{")
        self.indent += 1
        yield
        self.indent -= 1
        self.line("}")

    def part(self) -> TileValue:
        return TileValue(f"({TYPES[self.index_type]})blockIdx.y", self.index_type)

    def load(self, tensor: TileValue, index: TileValue, mask: TileValue | None, pattern: AccessPattern) -> TileValue:
        span = span_of([index, mask])
        variable, declaration = self._declare(tensor.dtype, span)
        width, helper = self._width(pattern, span), "load"
        if width == 1 and pattern.width is None and self.inner in span and self._repeats(pattern):
            width, helper = self.width, "repeat"
        call = f"{helper}<{width}>(&{variable.text}, {tensor.text} + ({index.text}), {mask.text if mask else 'true'})"
        self.line(f"{declaration}; {self._each(span, width)}{call};")
        return variable

    def store(
        self, tensor: TileValue, index: TileValue, value: TileValue, mask: TileValue | None, pattern: AccessPattern
    ) -> None:
        span = index.span
        width = self._width(pattern, span)
        value = value if value.span == span else self.spread(value, span)
        conditions = [mask.text] if mask else []
        if "r" not in span and self.lanes["r"] > 1:  # every lane of a row has its result
            conditions.append(f"{self._lane('r')} == 0")
        wanted = " & ".join(f"({condition})" for condition in conditions) or "true"
        self.line(f"{self._each(span, width)}store<{width}>({tensor.text} + ({index.text}), &{value.text}, {wanted});")

    def reduce(self, op: str, value: TileValue) -> TileValue:
        combiner = f"{COMBINERS[op]}()"
        result = self.define(value.dtype, "x", value.text.replace("[j]", "[0]"))
        self.line(f"{self._each('xr')}if (j) {result.text} = {combiner}({result.text}, {value.text});")
        shape = f"{1 if self.inner == 'r' else self.lanes['x']}, {self.lanes['r']}, {self.threads}"
        self.line(f"{self._each('x')}{result.text} = across<{shape}>({result.text}, {combiner});")
        return result

    def require(self, condition: TileValue) -> None:
        self.line(f'{self._each(condition.span)}assert({condition.text} && "index out of range");')

    def barrier(self) -> None:
        self.line("__syncthreads();")

    def finish(self, name: str) -> KernelSource:
        passed, listed = self.signature.divided()
        kinds = {parameter: TYPES[parameter.dtype] + "*" * parameter.is_tensor for parameter in (*passed, *listed)}
        declared = ", ".join(f"{kinds[parameter]} {parameter.name}" for parameter in passed)
        head = f'extern "C" __global__ void __launch_bounds__({self.threads}) {name}({declared}) {{'
        words = [f"    {kinds[p]} {p.name} = *({kinds[p]}*)(table + {at});" for at, p in enumerate(listed)]
        text = "\n".join(['#include "tiles.cuh"', "", head, *words, *self.lines, "}", ""])
        return KernelSource(name, text, passed, self.tile, listed)

    # The threads' shares.

    def _declare(self, dtype: torch.dtype, span: str) -> tuple[TileValue, str]:
        name, groups = self.fresh_name(), [group for group in (self.outer, self.inner) if group in span]
        variable = TileValue(name + "".join(f"[{_COUNTERS[group]}]" for group in groups), dtype, span)
        return variable, f"{TYPES[dtype]} {name}" + "".join(f"[{self.counts[group]}]" for group in groups)

    def _each(self, span: str, width: int = 1) -> str:
        groups = [group for group in (self.outer, self.inner) if group in span]
        loops = [(_COUNTERS[group], self.counts[group], width if group == self.inner else 1) for group in groups]
        return "".join(f"EACH({k}, {n}) " if step == 1 else f"EVERY({k}, {n}, {step}) " for k, n, step in loops)

    def _lane(self, group: str) -> str:
        return f"(int)(threadIdx.x {'%' if group == self.inner else '/'} {self.lanes[self.inner]})"

    def _grid_axis(self, group: str) -> str | None:
        return "x" if group == "x" else "y" if self.stage.is_split else None

    # Which accesses can be vectors.

    def _width(self, pattern: AccessPattern, span: str) -> int:
        if self.inner not in span or pattern.slot in self.tile.unaligned:
            return 1
        if pattern.width is not None:
            return min(pattern.width, self.width)
        widths = (width for width in (8, 4, 2) if width <= self.width and self._is_contiguous(pattern.index, width))
        return next((width for width in widths if self._is_uniform(self._steps_of(pattern), width)), 1)

    def _repeats(self, pattern: AccessPattern) -> bool:
        """Whether all the elements of a vector are one."""
        axis = self.stage.inner
        if axis is None or not self.tile.divides(self.width, self.stage.sizes[axis]):
            return False
        return pattern.index.stride(axis) == 0 and self._is_uniform(self._steps_of(pattern), self.width)

    @staticmethod
    def _steps_of(pattern: AccessPattern) -> tuple[int, ...]:
        return pattern.index.indirect_steps + (() if pattern.guard is None else (pattern.guard,))

    def _is_contiguous(self, index: Index, width: int) -> bool:
        """Whether the index runs through aligned vectors as the position does, along the group's last few axes."""
        axes = self.groups[self.inner]
        for start in reversed(range(len(axes))):
            if index.stride(axes[start]) != self.stage.extent(axes[start + 1 :]):
                return False
            if self.tile.divides(width, self.stage.extent(axes[start:])):
                others = (
                    step for atom, step in index.terms if not (isinstance(atom, Axis) and atom.number in axes[start:])
                )
                return all(self.tile.divides(width, dim) for dim in (index.offset, *others))
        return False

    def _is_uniform(self, roots: tuple[int, ...], width: int) -> bool:
        """Whether these steps have one value throughout each vector."""
        axis = self.stage.inner
        if roots and not (axis is not None and self.tile.divides(width, self.stage.sizes[axis])):
            return False
        for at in self.stage.needed(roots):
            step = self.stage.steps[at]
            if not isinstance(step, IndexedStep) or axis not in step.index.axes:
                continue
            crosses_between_vectors = isinstance(step, IndexBelow) and self.tile.divides(width, step.limit)
            if operands(step) or not (crosses_between_vectors and self._is_contiguous(step.index, width)):
                return False
        return True
