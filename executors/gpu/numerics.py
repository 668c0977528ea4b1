"""Where a kernel on 16-bit floats may use cheaper instructions than those of float32, and how it does.

A language spells these instructions: "fast_exp" and "fast_div", which may be a few ulps off; "exp2" and "reciprocal",
which also take the tiniest numbers for zero; and "fma", "copysign" and "round_to_bfloat16".
"""

import math
import struct

import torch

from sferic.executors.fusion.loop_ir import Elementwise, Immediate
from sferic.executors.gpu.source import HALVES, TileSyntax, TileValue
from sferic.executors.gpu.stages import LaunchStage, OnlineExpSum
from sferic.ir.ops.primitives import COMPARISONS

LOG2_E = math.log2(math.e)
SMALL_TANH = 1 / 16  # below this, `1 - 2 / (exp(2x) + 1)` cancels more digits than two terms of the series lack
_DISCONTINUOUS = frozenset({*COMPARISONS, "floor", "ceil", "trunc", "round"})


def approximable(stage: LaunchStage) -> set[int]:
    """The exponentials, tanh and divisions that may use the hardware's approximations, which cost far less.

    These are the float32 ones of a kernel on 16-bit floats, unless their last bits could flip a comparison or a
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
    # A quotient or tanh of bfloat16s is never so near a tie that it would round otherwise. One of float16s can be.
    ops = ("exp",) if any(step.dtype == torch.float16 for step in steps.values()) else ("exp", "div", "tanh")
    found = {at for at, step in elementwise.items() if step.op in ops}
    found |= {at for at, step in steps.items() if isinstance(step, OnlineExpSum)}
    return {at for at in found - exact if steps[at].dtype == torch.float32}


def fast_tanh(syntax: TileSyntax, x: TileValue) -> TileValue:
    """Within 2 ** -17 of the value, in half of the library's instructions and with no branch."""
    apply, constant = syntax.apply, syntax.constant
    size = apply("abs", x)
    share = apply("reciprocal", apply("add", apply("exp2", apply("mul", size, constant(2 * LOG2_E))), constant(1)))
    large = apply("copysign", apply("fma", share, constant(-2), constant(1)), x)
    small = apply("mul", x, apply("fma", apply("mul", x, x), constant(-1 / 3), constant(1)))
    return apply("where", apply("lt", size, constant(SMALL_TANH)), small, large)


def bfloat16_arithmetic(stage: LaunchStage, at: int) -> tuple[str, list[int | float]] | None:
    """If a step rounds a sum, difference or product of two bfloat16s: the op, and each operand's step or number.

    Computed in float32, such a result has the bits that the bfloat16 instruction gives.
    """
    match stage.steps[at]:
        case Elementwise(torch.bfloat16, "cast", (wide,)):
            match stage.steps[wide]:
                case Elementwise(torch.float32, "add" | "sub" | "mul" as op, operands):
                    found = [source for each in operands if (source := _bfloat16_source(stage, each)) is not None]
                    return (op, found) if len(found) == 2 else None
    return None


def _bfloat16_source(stage: LaunchStage, at: int) -> int | float | None:
    match step := stage.steps[at]:
        case Elementwise(op="cast", operands=(narrow,)) if stage.steps[narrow].dtype == torch.bfloat16:
            return narrow
        case Immediate() if abs(step.value) < 2**127 and struct.pack("<f", step.value)[:2] == b"\0\0":
            return float(step.value)
    return None


def in_pairs(syntax: TileSyntax, op: str, a: TileValue, b: TileValue) -> TileValue:
    """An op of `bfloat16_arithmetic`. Before sm_90 there is only the fused multiply-add."""
    if op == "mul":
        return syntax.fma_in_pairs(a, b, syntax.constant(-0.0, torch.bfloat16))
    return syntax.fma_in_pairs(b, syntax.constant(1 if op == "add" else -1, torch.bfloat16), a)
