"""How each dtype and each elementwise operation is written in C, for scalars and for vectors."""

import math
from collections.abc import Sequence

import attrs
import torch

from sferic.executors.fusion.loop_ir import INFIX, Elementwise, Immediate, LoopKernel, reduction_identity
from sferic.ir.ops.primitives import COMPARISONS


@attrs.frozen
class CType:
    name: str  # in `load_NAME`, `store_NAME` and `fit_NAME`
    held: str  # what a register holds it as
    stored: str  # an element in memory

    @property
    def is_narrow(self) -> bool:
        return self.name not in (self.held, "bool")


TYPES = {
    torch.float64: CType("f64", "f64", "f64"),
    torch.float32: CType("f32", "f32", "f32"),
    torch.float16: CType("f16", "f32", "u16"),
    torch.bfloat16: CType("bf16", "f32", "u16"),
    torch.int64: CType("i64", "i64", "i64"),
    torch.int32: CType("i32", "i32", "i32"),
    torch.int16: CType("i16", "i32", "i16"),
    torch.int8: CType("i8", "i32", "i8"),
    torch.uint8: CType("u8", "i32", "u8"),
    torch.bool: CType("bool", "i32", "u8"),  # 0 or 1 as a scalar, 0 or -1 in a vector
}

# In a template, {t} is the type that operands are held as, and {f} is the C library's suffix for it.
_OPERATORS = {op: text for op, text in INFIX.items() if op not in COMPARISONS}  # these work on vectors too
_FUNCTIONS = ("exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "sqrt")
_ROUNDINGS = ("floor", "ceil", "trunc")
SCALAR = {
    **INFIX,
    **{name: f"__builtin_{name}{{f}}({{0}})" for name in (*_FUNCTIONS, *_ROUNDINGS)},
    "abs": "__builtin_fabs{f}({0})",
    "round": "__builtin_rint{f}({0})",
    "rsqrt": "1 / __builtin_sqrt{f}({0})",
    "pow": "__builtin_pow{f}({0}, {1})",
    "floor_div": "floor_divide({0}, {1})",
    "remainder": "floor_modulo({0}, {1})",
    "maximum": "{1} > {0} || {1} != {1} ? {1} : {0}",
    "minimum": "{1} < {0} || {1} != {1} ? {1} : {0}",
    "where": "{0} ? {1} : {2}",
}  # fmt: skip
_SCALAR_INTEGER = {"abs": "{0} < 0 ? -{0} : {0}"} | dict.fromkeys((*_ROUNDINGS, "round"), "{0}")

_EVERY_TYPE = {
    **{name: f"{name}_{{t}}({{0}}, {{1}})" for name in ("eq", "ne", "lt", "le", "maximum", "minimum")},
    "gt": "lt_{t}({1}, {0})",
    "ge": "le_{t}({1}, {0})",
    "where": "where_{t}({0}, {1}, {2})",
}
_FLOAT = _EVERY_TYPE | {name: f"{name}_{{t}}({{0}})" for name in ("abs", "round", *_ROUNDINGS)}
_INTEGER = _EVERY_TYPE | _SCALAR_INTEGER | {"abs": "raise_{t}({0}, -{0})"}
# What has no vector form is done lane by lane.
VECTOR = {
    "f32": _FLOAT | {name: f"{name}_f32({{0}})" for name in (*_FUNCTIONS, "rsqrt")},
    "f64": _FLOAT | {name: f"{name}_f64({{0}})" for name in ("exp", "sqrt", "rsqrt", "tanh")},
    "i32": _INTEGER,
    "i64": _INTEGER,
}


@attrs.frozen
class CValue:
    """A value in C: a name or a constant."""

    text: str
    dtype: torch.dtype
    is_vector: bool = False

    @property
    def held(self) -> str:
        return TYPES[self.dtype].held

    @property
    def held_bytes(self) -> int:
        return 8 if self.held.endswith("64") else 4

    @property
    def c_type(self) -> str:
        return f"v{self.held}" if self.is_vector else self.held

    @property
    def vector(self) -> str:
        sign = "-" if self.dtype == torch.bool else ""
        return self.text if self.is_vector else f"splat_{self.held}({sign}{self.text})"

    @property
    def lane(self) -> str:
        return f"{self.text}[lane]" if self.is_vector else self.text


def constant(step: Immediate) -> CValue:
    value = step.value
    if isinstance(value, float) and not math.isfinite(value):
        text = "QUIET_NAN" if math.isnan(value) else "INF" if value > 0 else "-INF"
    else:
        text = "INT64_MIN" if value == -(2**63) else repr(value if isinstance(value, float) else int(value))
    return CValue(f"({TYPES[step.dtype].held}){text}", step.dtype)


def identity(op: str, dtype: torch.dtype) -> CValue:
    return constant(Immediate(dtype, str(reduction_identity(op, dtype))))


def scalar_expression(op: str, operands: Sequence[str], dtype: torch.dtype) -> str:
    """The operation on scalars of `dtype`."""
    template = "!{0}" if (op, dtype) == ("invert", torch.bool) else SCALAR[op]
    if not dtype.is_floating_point:
        template = _SCALAR_INTEGER.get(op, template)
    return template.format(*operands, f="f" if dtype == torch.float32 else "")


def vector_expression(op: str, operands: Sequence[CValue]) -> str | None:
    """The operation with a vector as its result, or None if it must be done lane by lane."""
    held = operands[-1].held
    if op in _OPERATORS:  # C spreads a scalar operand by itself
        return _OPERATORS[op].format(*(term.vector if term.dtype == torch.bool else term.text for term in operands))
    if op == "where" and not operands[0].is_vector:
        return SCALAR[op].format(f"choice({operands[0].text})", operands[1].vector, operands[2].vector)
    template = VECTOR[held].get(op)
    return template and template.format(*(term.vector for term in operands), t=held)


def bit_form(kernel: LoopKernel, step: Elementwise) -> str | None:
    """A shift or a mask that does the same to the first operand, if the step divides integers by a power of two."""
    divisor = kernel.steps[step.operands[-1]]
    if step.op not in ("floor_div", "remainder") or not isinstance(divisor, Immediate):
        return None
    power = int(divisor.value)
    if power.bit_count() != 1:
        return None
    return f">> {power.bit_length() - 1}" if step.op == "floor_div" else f"& {power - 1}"


def is_by_lane(op: str, dtype: torch.dtype) -> bool:
    return op in SCALAR and op not in _OPERATORS and op not in VECTOR[TYPES[dtype].held]


def cast_expression(operand: CValue, dtype: torch.dtype) -> str:
    held = TYPES[dtype].held
    if dtype == torch.bool:
        text = operand.text
        return f"ne_{operand.held}({text}, (v{operand.held}){{0}})" if operand.is_vector else f"{text} != 0"
    if not operand.is_vector:
        return f"({held}){operand.text}"
    text = f"-{operand.text}" if operand.dtype == torch.bool else operand.text
    return text if operand.held == held else f"CONVERT({text}, v{held})"


def fitted(expression: str, result: CValue) -> str:
    """The expression, rounded or wrapped to the result's dtype if that is narrower than a register's lane."""
    kind = TYPES[result.dtype]
    if not kind.is_narrow:
        return expression
    fit = f"fit_{kind.name}"
    return f"{fit}({expression})" if result.is_vector else f"{fit}(splat_{kind.held}({expression}))[0]"
