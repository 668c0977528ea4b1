"""Writing a stage in Triton."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch

from sferic.executors.fusion.loop_ir import COMBINERS, INFIX, Load, Store
from sferic.executors.gpu.stages import LaunchStage
from sferic.executors.gpu.tiling import Tile
from sferic.executors.gpu.writer import KernelWriter, LaunchParameter, TileValue, span_of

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
OPS = {
    **INFIX,
    **{op: f"libdevice.{op}({{0}})" for op in _LIBRARY},
    "abs": "tl.abs({0})",
    "where": "tl.where({0}, {1}, {2})",
    "maximum": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "fast_exp": "tl.exp({0})",
    "round_to_bfloat16": (
        'tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,r", [{0}], tl.float32, True, 1)'
    ),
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


class TritonWriter(KernelWriter):
    """Tiles are Triton's blocks: rows along the first dimension, and columns, if any, along the second."""

    quotient = "//"

    def __init__(self, stage: LaunchStage, tile: Tile) -> None:
        super().__init__(stage, tile)
        self.combiners: dict[str, str] = {}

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

    def spread(self, value: TileValue, span: str = "xr") -> TileValue:
        shape = [self.tile.rows, self.tile.columns if "r" in span else 1]
        return self.define(value.dtype, span, f"tl.broadcast_to({value.text}, {shape})")

    def widen(self, index: TileValue, span: str) -> str:
        return index.text + "".join(f" + 0 * {self.positions[group].text}" for group in span if group not in index.span)

    def index_value(self, index: TileValue) -> TileValue:
        text = index.text if index.span else f"tl.full([], 0, {TYPES[index.dtype][0]}) + {index.text}"
        return self.define(index.dtype, index.span, text)

    def first_position(self, group: str) -> TileValue:
        return self._position(group, self._start(group))

    @contextlib.contextmanager
    def loop(self, group: str, extent: str) -> Iterator[TileValue]:
        grid_axis, length = self._grid_axis(group), self.lengths[group]
        step = str(length) if grid_axis is None else f"tl.num_programs({grid_axis}) * {length}"
        self.line(f"for {group}_start in range({self._start(group) or 0}, {extent}, {step}):")
        self.indent += 1
        yield self._position(group, f"{group}_start")
        self.indent -= 1

    def part(self) -> TileValue:
        return TileValue(self._program(1), self.index_type)

    def load(self, tensor: TileValue, index: TileValue, mask: TileValue | None, step: Load) -> TileValue:
        span = span_of([index, mask])
        text = f"tl.load({tensor.text} + ({self.widen(index, span)}){f', {mask.text}' if mask else ''})"
        return self.define(tensor.dtype, span, f"{text} != 0" if tensor.dtype == torch.bool else text)

    def store(
        self, tensor: TileValue, index: TileValue, value: TileValue, mask: TileValue | None, store: Store | None
    ) -> None:
        text = f"{value.text}.to(tl.int8)" if tensor.dtype == torch.bool else value.text
        self.line(f"tl.store({tensor.text} + ({index.text}), {text}{f', {mask.text}' if mask else ''})")

    def reduce(self, op: str, value: TileValue) -> TileValue:
        combiner = COMBINERS[op]  # `tl.max` drops NaN, and `tl.sum` widens small integers
        self.combiners[combiner] = f"@triton.jit\ndef {combiner}(a, b):\n    return {OPS[combiner].format('a', 'b')}\n"
        return self.define(value.dtype, "x", f"tl.reduce({value.text}, 1, {combiner}, keep_dims=True)")

    def require(self, condition: TileValue) -> None:
        self.line(f'tl.device_assert({condition.text}, "index out of range")')

    def barrier(self) -> None:
        self.line("tl.debug_barrier()")

    def finish(self, name: str, parameters: Sequence[LaunchParameter]) -> str:
        head = f"@triton.jit\ndef {name}({', '.join(parameter.name for parameter in parameters)}):\n"
        return "\n\n".join([HEADER, *self.combiners.values(), head + "\n".join(self.lines) + "\n"])

    def _grid_axis(self, group: str) -> int | None:
        return 0 if group == "x" else 1 if self.stage.is_split else None

    def _program(self, grid_axis: int) -> str:
        return f"tl.program_id({grid_axis})" + ".to(tl.int64)" * self.tile.long_indices

    def _start(self, group: str) -> str | None:
        grid_axis = self._grid_axis(group)
        return None if grid_axis is None else f"{self._program(grid_axis)} * {self.lengths[group]}"

    def _position(self, group: str, start: str | None) -> TileValue:
        text = f"tl.arange(0, {self.lengths[group]})" + ".to(tl.int64)" * self.tile.long_indices
        text += "" if not self.stage.columns else "[:, None]" if group == "x" else "[None, :]"
        return self.define(self.index_type, group, f"{start} + {text}" if start else text)
