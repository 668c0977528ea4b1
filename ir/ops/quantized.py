"""Products with integer weights, as quantization libraries call them."""

import torch

from sferic.ir.definitions import error_rule, type_rule
from sferic.ir.operators import aten
from sferic.ir.ops.layouts import agreed, fresh
from sferic.ir.raising import never, on_sizes
from sferic.ir.types import CPU, TensorType
from sferic.ir.values import Value

error_rule(aten._weight_int8pack_mm, aten._weight_int4pack_mm_for_cpu)(never)
# On a GPU it refuses 16 rows or fewer.
error_rule(aten._int_mm.default)(lambda left, right: left.device != CPU and on_sizes(left, right))


@type_rule(aten._int_mm.default)
def _(left: Value, right: Value) -> TensorType:
    agreed(left.shape[1], right.shape[0])
    return fresh(left, (left.shape[0], right.shape[1]), torch.int32)


@type_rule(aten._weight_int8pack_mm)
def _(x: Value, weight: Value, scales: Value) -> TensorType:
    agreed(x.shape[1], weight.shape[1])
    return fresh(x, (x.shape[0], agreed(weight.shape[0], scales.shape[0])))


@type_rule(aten._weight_int4pack_mm_for_cpu)
def _(x: Value, weight: Value, group: int, scales_and_zeros: Value) -> TensorType:
    agreed(x.shape[1], 2 * weight.shape[1])
    return fresh(x, (x.shape[0], weight.shape[0]))
