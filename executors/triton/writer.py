"""Writing a stage in Triton."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence

import torch

from sferic.executors.fusion.loop_ir import COMBINERS, INFIX
from sferic.executors.gpu.source import (
    TABLE,
    AccessPattern,
    KernelSource,
    LaunchParameter,
    LaunchSignature,
    TileValue,
    span_of,
)
from sferic.executors.gpu.stages import LaunchStage
from sferic.executors.gpu.tiling import VECTOR, Tile
from sferic.executors.gpu.writer import KernelWriter

# A dtype's name in a kernel, and in its signature. A bool is a byte in memory.
TYPES = {
    torch.bool: ("tl.int1", "i8"),
    torch.uint8: ("tl.uint8", "u8"),
    torch.int8: ("tl.int8", "i8"),
    torch.int16: ("tl.int16", "i16"),
    torch.int32: ("tl.int32", "i32"),
    torch.int64: ("tl.int64", "i64"),
    torch.float16: ("tl.float16", "fp16"),
    torch.bfloat16: ("tl.bfloat16", "bf16"),
    torch.float32: ("tl.float32", "fp32"),
    torch.float64: ("tl.float64", "fp64"),
}

_LIBRARY = ("exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "rsqrt", "floor", "ceil", "trunc")
_PTX = {
    "round_to_bfloat16": "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;",
    "exp2": "ex2.approx.ftz.f32 $0, $1;",
    "reciprocal": "rcp.approx.ftz.f32 $0, $1;",
}
OPS = {
    **INFIX,
    **{op: f"libdevice.{op}({{0}})" for op in _LIBRARY},
    "abs": "tl.abs({0})",
    "where": "tl.where({0}, {1}, {2})",
    "maximum": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "fast_exp": "tl.exp({0})",
    **{op: f'tl.inline_asm_elementwise("{text}", "=r,r", [{{0}}], tl.float32, True, 1)' for op, text in _PTX.items()},
    "fma": "tl.fma({0}, {1}, {2})",
    "copysign": "libdevice.copysign({0}, {1})",
    "round": "libdevice.rint({0})",
    "pow": "libdevice.pow({0}, {1})",
    "fast_div": "{0} / {1}",
    "sqrt": "tl.sqrt({0})",
    # Triton rounds a quotient towards zero. The divisor is above zero.
    "floor_div": "{0} // {1} - ({0} % {1} < 0).to({1}.dtype)",
    "remainder": "tl.where({0} % {1} < 0, {0} % {1} + {1}, {0} % {1})",
}
# Triton's `-x` loses the sign of zero, and its float32 division and root are approximate.
FOR_DTYPE = {
    ("neg", torch.float32): "{0} * -1.0",
    ("neg", torch.float64): "{0} * -1.0",
    ("div", torch.float32): "tl.div_rn({0}, {1})",
    ("sqrt", torch.float32): "tl.sqrt_rn({0})",
    ("invert", torch.bool): "{0} == 0",
    ("invert", torch.uint8): "{0} ^ 255",
}

HEADER = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"


def signature(parameters: Sequence[LaunchParameter]) -> dict[str, str]:
    return {parameter.name: "*" * parameter.is_tensor + TYPES[parameter.dtype][1] for parameter in parameters}


def divisor_of(parameter: LaunchParameter, tile: Tile) -> int | None:
    """What a size, or an address in bytes, is known to be a multiple of."""
    if parameter.is_tensor:
        return None if parameter.slot in tile.unaligned or parameter == TABLE else 16
    return VECTOR if parameter.dim in tile.multiples else None


def kernel_source(name: str, launch: LaunchSignature, helpers: Iterable[str], body: Sequence[str]) -> KernelSource:
    """A module with one kernel. `helpers` stand in front of it."""
    passed, listed = launch.divided()
    words = [f"    {each.name} = {table_word(each, str(at), launch.tile)}" for at, each in enumerate(listed)]
    return KernelSource(name, module_text(name, passed, helpers, [*words, *body]), passed, launch.tile, listed)


def module_text(name: str, parameters: Sequence[LaunchParameter], helpers: Iterable[str], body: Sequence[str]) -> str:
    header = f"@triton.jit\ndef {name}({', '.join(parameter.name for parameter in parameters)}):"
    return "\n\n".join([HEADER, *dict.fromkeys(helpers), "\n".join([header, *body, ""])])


def table_word(parameter: LaunchParameter, place: str, tile: Tile) -> str:
    """The expression that reads a parameter from this place in the table."""
    kind = "tl.int8" if parameter.dtype == torch.bool else TYPES[parameter.dtype][0]
    kind = f"tl.pointer_type({kind})" if parameter.is_tensor else kind
    text = f"tl.load(table + {place}).to({kind}{', bitcast=True' * (kind == 'tl.float64')})"
    divisor = divisor_of(parameter, tile)
    return f"tl.multiple_of({text}, {divisor})" if divisor else text


class TritonWriter(KernelWriter):
    """Tiles are Triton's blocks: rows along the first dimension, and columns, if any, along the second."""

    quotient = "//"

    def __init__(self, stage: LaunchStage, tile: Tile, signature: LaunchSignature | None = None) -> None:
        super().__init__(stage, tile, signature)
        self.helpers: list[str] = []
        self.block = "tl.program_id(0)"  # this block's number among those of the stage

    def define(self, dtype: torch.dtype, span: str, text: str) -> TileValue:
        name = self.fresh_name()
        self.line(f"{name} = {text}")
        return TileValue(name, dtype, span)

    def assign(self, target: TileValue, value: TileValue) -> None:
        self.line(f"{target.text} = {value.text}")

    def literal(self, number: float, dtype: torch.dtype) -> TileValue:
        text = repr(float(number) if dtype.is_floating_point else int(number))
        if dtype.is_floating_point and number == 0 and math.copysign(1, number) < 0:
            return self.apply("neg", self.literal(0.0, dtype))  # Triton makes every zero constant positive
        text = text if math.isfinite(number) else f"float({text!r})"
        return self.define(dtype, "", f"tl.full([], {text}, {TYPES[dtype][0]})")

    def template(self, op: str, dtype: torch.dtype) -> str:
        return FOR_DTYPE.get((op, dtype)) or OPS[op]

    def cast(self, value: TileValue, dtype: torch.dtype) -> str:
        return f"{value.text} != 0" if dtype == torch.bool else f"{value.text}.to({TYPES[dtype][0]})"

    def has_pairs(self, span: str) -> bool:
        return self.inner in span and self.lengths[self.inner] > 1

    def fma_in_pairs(self, a: TileValue, b: TileValue, c: TileValue) -> TileValue:
        instruction = '"fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r"'
        text = f"tl.inline_asm_elementwise({instruction}, [{a.text}, {b.text}, {c.text}], tl.bfloat16, True, 2)"
        return self.define(torch.bfloat16, span_of([a, b, c]), text)

    def widen_in_pairs(self, value: TileValue) -> TileValue:
        instructions = '"{ .reg .b32 pair; mov.b32 pair, $2; shl.b32 $0, pair, 16; and.b32 $1, pair, 0xffff0000; }"'
        text = f'tl.inline_asm_elementwise({instructions}, "=r,=r,r", [{value.text}], tl.float32, True, 2)'
        return self.define(torch.float32, value.span, text)

    def spread(self, value: TileValue, span: str = "xr") -> TileValue:
        shape = [self.tile.rows, self.tile.columns if "r" in span else 1]
        return self.define(value.dtype, span, f"tl.broadcast_to({value.text}, {shape})")

    def widen(self, index: TileValue, span: str) -> str:
        return index.text + "".join(f" + 0 * {self.positions[group].text}" for group in span if group not in index.span)

    def index_value(self, index: TileValue) -> TileValue:
        text = index.text if index.span else f"tl.full([], 0, {TYPES[index.dtype][0]}) + {index.text}"
        return self.define(index.dtype, index.span, text)

    def first_start(self, group: str) -> str:
        grid_axis = self._grid_axis(group)
        return "0" if grid_axis is None else f"{self._program(grid_axis)} * {self.lengths[group]}"

    def position(self, group: str, start: str) -> TileValue:
        text = f"tl.arange(0, {self.lengths[group]})" + ".to(tl.int64)" * self.tile.long_indices
        text += "" if not self.stage.columns else "[:, None]" if group == "x" else "[None, :]"
        return self.define(self.index_type, group, text if start == "0" else f"{start} + {text}")

    @contextlib.contextmanager
    def loop(self, group: str, extent: str) -> Iterator[str]:
        grid_axis, length = self._grid_axis(group), self.lengths[group]
        step = str(length) if grid_axis is None else f"tl.num_programs({grid_axis}) * {length}"
        with self._indented(f"for {group}_start in range({self.first_start(group)}, {extent}, {step})"):
            yield f"{group}_start"

    def branch(self, condition: str) -> contextlib.AbstractContextManager[None]:
        return self._indented(f"if {condition}")

    @contextlib.contextmanager
    def _indented(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self.indent += 1
        yield
        self.indent -= 1

    def part(self) -> TileValue:
        return TileValue(self._program(1), self.index_type)

    def load(self, tensor: TileValue, index: TileValue, mask: TileValue | None, pattern: AccessPattern) -> TileValue:
        span = span_of([index, mask])
        text = f"tl.load({tensor.text} + ({self.widen(index, span)}){f', {mask.text}' if mask else ''})"
        return self.define(tensor.dtype, span, f"{text} != 0" if tensor.dtype == torch.bool else text)

    def store(
        self, tensor: TileValue, index: TileValue, value: TileValue, mask: TileValue | None, pattern: AccessPattern
    ) -> None:
        text = f"{value.text}.to(tl.int8)" if tensor.dtype == torch.bool else value.text
        self.line(f"tl.store({tensor.text} + ({index.text}), {text}{f', {mask.text}' if mask else ''})")

    def reduce(self, op: str, value: TileValue) -> TileValue:
        combiner = COMBINERS[op]  # `tl.max` drops NaN, and `tl.sum` widens small integers
        self.helpers.append(f"@triton.jit\ndef {combiner}(a, b):\n    return {OPS[combiner].format('a', 'b')}\n")
        return self.define(value.dtype, "x", f"tl.reduce({value.text}, 1, {combiner}, keep_dims=True)")

    def require(self, condition: TileValue) -> None:
        self.line(f'tl.device_assert({condition.text}, "index out of range")')

    def barrier(self) -> None:
        self.line("tl.debug_barrier()")

    def finish(self, name: str) -> KernelSource:
        return kernel_source(name, self.signature, self.helpers, self.lines)

    def _grid_axis(self, group: str) -> int | None:
        return 0 if group == "x" else 1 if self.stage.is_split else None

    def _program(self, grid_axis: int) -> str:
        return ("tl.program_id(1)" if grid_axis else self.block) + ".to(tl.int64)" * self.tile.long_indices
