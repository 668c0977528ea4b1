"""Attention. It stays whole; for training it becomes the fused kernel that eager picks, with that kernel's backward."""

import math
from typing import Any

import torch

from sferic.ir import traits
from sferic.ir._torch import chosen_kernel, cudnn_masked_score, has_narrow_attention
from sferic.ir.definitions import axis_rule, error_rule, gradient, training_form, type_rule
from sferic.ir.facts import equal, known_at_least
from sferic.ir.operators import aten, prims, scalar
from sferic.ir.ops import layouts, terms
from sferic.ir.ops.copies import constant_pad, repeated
from sferic.ir.ops.defining import aligned, in_primitives
from sferic.ir.ops.layouts import Shape, agreed, along, broadcast_shapes, ceil_div, padded
from sferic.ir.ops.memory import conform
from sferic.ir.ops.promotion import HALVES, is_ordinary, widened
from sferic.ir.ops.randomness import draws_only_if_positive
from sferic.ir.ops.terms import Term, reshape
from sferic.ir.raising import never
from sferic.ir.sizes import evaluate
from sferic.ir.types import CPU, NoneType, ScalarType, TensorType, size_hint
from sferic.ir.values import Argument, Value, symbols_in

_ATTENTION = aten.scaled_dot_product_attention.default
_CPU = aten._scaled_dot_product_flash_attention_for_cpu.default
_CPU_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_FLASH = aten._scaled_dot_product_flash_attention.default
_FLASH_BACKWARD = aten._scaled_dot_product_flash_attention_backward.default
_EFFICIENT = aten._scaled_dot_product_efficient_attention.default
_EFFICIENT_BACKWARD = aten._scaled_dot_product_efficient_attention_backward.default
_CUDNN = aten._scaled_dot_product_cudnn_attention.default
_CUDNN_BACKWARD = aten._scaled_dot_product_cudnn_attention_backward.default
_HEADS_INSIDE = (0, 2, 1, 3)

for _op in (_ATTENTION, _CPU, _CPU_BACKWARD, _FLASH, _EFFICIENT, _CUDNN):
    draws_only_if_positive(_op, "dropout_p")
    error_rule(_op)(never)

traits.attends("*attention*", "*_transformer_encoder_layer*")
traits.follows_precision["matmul"]("*attention*")
traits.autocasts_inside(aten._transformer_encoder_layer_fwd)
traits.waits_for_device("aten._nested_tensor*")


def _result(query: Value, value: Value, shape: Shape | None = None) -> TensorType:
    """Fused kernels lay their result out as the query is."""
    shape = shape or (*query.shape[:-1], value.shape[-1])
    is_inside = query.ndim == len(shape) == 4 and size_hint(query.strides[1]) < size_hint(query.strides[2])
    return TensorType.dense(query.dtype, shape, query.device, _HEADS_INSIDE if is_inside else None)


@type_rule(_ATTENTION)
def _(query: Value, key: Value, value: Value, mask: Value | None, *settings: Argument) -> TensorType:
    agreed(query.shape[-1], key.shape[-1])
    agreed(key.shape[-2], value.shape[-2])
    equal(query.shape[-1], value.shape[-1])  # leaves a guard, which the fused kernels rely on
    batches = [(*x.shape[:-3], 1) if settings[-1] else x.shape[:-2] for x in (key, value)]
    scores = (*broadcast_shapes(query.shape[:-2], *batches), query.shape[-2], key.shape[-2])
    if mask is not None:
        scores = broadcast_shapes(scores, mask.shape)
    return _result(query, value, (*scores[:-1], value.shape[-1]))


@axis_rule(_ATTENTION)
def _(axis: int, out: Value, query: Value, key: Value, value: Value, mask: Any, rate: Any, causal: Any, *_: Any) -> Any:
    return aligned(axis, out, query, None, None, mask) if axis == out.ndim - 2 and causal is False else {}


def _stand_in(x: Value | None, symbols: dict[str, int]) -> torch.Tensor | None:
    """A tiny tensor for which torch would choose the same attention kernel."""
    if x is None:
        return None
    shape = [size if isinstance(size, int) else max(evaluate(size, symbols), 2) for size in x.shape]
    strides = [0] * (x.ndim - 1) + [1 if stride == 1 else 2 for stride in x.strides[-1:]]
    return torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device).requires_grad_(x.requires_grad)


def _additive(mask: Value | None, dtype: torch.dtype, masked: float = -math.inf) -> Any:
    if mask is None or mask.dtype is not torch.bool:
        return mask
    return prims.where(mask, prims.full((), 0.0, dtype, mask.device), masked)


def _eagers_kernel(
    query: Value, key: Value, value: Value, mask: Any, rate: Any, causal: bool, scale: Any, grouped: bool
) -> tuple[str, float] | None:
    """The kernel that eager picks, and the score that it puts for False in a mask. None if that can't be told."""
    if not is_ordinary((query, key, value, mask)) or type(rate) is not float or isinstance(scale, Value):
        return None
    if not all(known_at_least(size, 1) for size in query.shape + key.shape):
        return None
    # Symbols that may differ get different stand-ins.
    symbols = {name: 64 + 8 * at for at, name in enumerate(sorted(symbols_in((query, key, value, mask))))}
    with torch.enable_grad():
        stand_ins = [_stand_in(x, symbols) for x in (query, key, value, mask)]
        kernel = chosen_kernel(*stand_ins, rate, causal, scale=scale, enable_gqa=grouped)
    if kernel == "cudnn" and mask is not None and mask.dtype is torch.bool:
        return kernel, cudnn_masked_score(*stand_ins, rate, causal, scale=scale, enable_gqa=grouped)
    return kernel, -math.inf


def additive_mask(query: Value, key: Value, value: Value, mask: Value, *settings: Any) -> Value | None:
    """What eager makes of a mask of bools in each call, before its kernel runs."""
    choice = _eagers_kernel(query, key, value, mask, *settings) if mask.dtype is torch.bool else None
    if choice is None:
        return None
    bias: Value = _additive(mask, query.dtype, choice[1])
    is_padded = choice[0] == "efficient" and mask.ndim == 4 and key.shape[-2] % 16 != 0
    return _aligned(bias, (*bias.shape[:-1], key.shape[-2])) if is_padded else bias


@training_form(_ATTENTION)
def _(query: Value, key: Value, value: Value, mask: Any, rate: Any, causal: bool, scale: Any, grouped: bool) -> Any:
    if (choice := _eagers_kernel(query, key, value, mask, rate, causal, scale, grouped)) is None:
        return NotImplemented
    kernel, masked = choice
    if kernel == "math" and query.dtype in HALVES and has_narrow_attention():
        return NotImplemented
    if kernel == "math":
        return _by_definition(query, key, value, mask, rate, causal, scale, grouped)
    # The kernels need four axes, and assume that the last has stride 1.
    inputs = [conform(x, x.strides) for x in (reshape(x, padded(x.shape, 4)) for x in (query, key, value))]
    bias = None if mask is None else _additive(reshape(mask, padded(mask.shape, 4)), query.dtype, masked)
    out = _by_kernel(kernel, *inputs, bias, rate, causal, scale) if kernel != "efficient" or not grouped else None
    return NotImplemented if out is None else reshape(out, (*query.shape[:-1], value.shape[-1]))


def _by_kernel(kernel: str, query: Value, key: Value, value: Value, bias: Any, *settings: Any) -> Any:
    rate, causal, scale = settings
    if query.device == CPU:
        return _CPU(query, key, value, rate, causal, bias, scale)[0]
    if kernel == "flash" and query.shape[-1] % 8 == 0:
        return _FLASH(query, key, value, rate, causal, False, scale)[0]
    if kernel == "cudnn":
        return _CUDNN(query, key, value, bias, True, rate, causal, False, scale)[0]
    if kernel == "efficient":
        bias = None if bias is None else _aligned(bias, (*query.shape[:-1], key.shape[-2]))
        return _EFFICIENT(query, key, value, bias, True, rate, causal, scale)[0]
    return None


def _aligned(bias: Value, shape: Shape) -> Value:
    """The memory-efficient kernel needs each row of the bias to start on a multiple of 16 elements."""
    rows = terms.broadcast(bias, (*bias.shape[:-1], shape[-1]))
    wide = constant_pad(rows, (0, ceil_div(shape[-1], 16) * 16 - shape[-1]), 0.0)
    wide = conform(wide, layouts.formatted(wide, torch.contiguous_format))
    return terms.broadcast(terms.narrow(wide, wide.ndim - 1, 0, shape[-1]), shape)


def _by_definition(
    query: Value, key: Value, value: Value, mask: Any, rate: float, causal: bool, scale: Any, grouped: bool
) -> Any:
    wide = widened(query.dtype)
    if grouped:
        counts = [along(x.ndim - 3, query.shape[-3] // x.shape[-3], x.ndim) for x in (key, value)]
        key, value = repeated(key, counts[0], each=True), repeated(value, counts[1], each=True)
    if scale is None:
        width = query.shape[-1]
        scale = width**-0.5 if isinstance(width, int) else scalar.pow(width, -0.5)
    scores = Term(aten.matmul.default((terms.term(query) * scale).value, terms.transposed(terms.cast(key, wide))))
    if causal:
        rows, columns = (terms.positions(scores.value, scores.value.ndim - back) for back in (2, 1))
        mask = (columns <= rows).value
    if mask is not None:
        scores = scores + Term(_additive(mask, wide), wide)
    shares = aten._safe_softmax.default(scores.value, -1)
    return terms.cast(
        aten.matmul.default(aten.dropout(shares, rate, True) if rate else shares, terms.cast(value, wide)), query.dtype
    )


# The fused kernels.


def _row_totals(query: Value) -> TensorType:
    return TensorType.dense(widened(query.dtype), query.shape[:3], query.device, (0, 2, 1))


type_rule(_CPU)(lambda query, key, value, *_: (_result(query, value), _row_totals(query)))


@type_rule(_CPU_BACKWARD)
def _(grad: Value, *args: Value) -> tuple[TensorType, ...]:
    return tuple(TensorType.dense(x.dtype, x.shape, x.device, _HEADS_INSIDE) for x in args[:3])


@gradient(_CPU)
def _(grads: tuple[Value, None], outs: tuple[Value, Value], query: Value, key: Value, value: Value, *rest: Any) -> Any:
    return _CPU_BACKWARD(grads[0], query, key, value, *outs, *rest)


def _cuda_outputs(query: Value, key: Value, totals: Shape, state: tuple[Shape, Shape], dtype: torch.dtype) -> Any:
    """What the flash and cuDNN kernels give after their result: see their schemas."""
    lengths = ScalarType(int, query.shape[2]), ScalarType(int, key.shape[2])
    generator = [layouts.fresh(query, shape, dtype) for shape in state]
    return layouts.fresh(query, totals, torch.float32), NoneType(), NoneType(), *lengths, *generator, NoneType()


@type_rule(_FLASH)
def _(query: Value, key: Value, value: Value, *_: Argument) -> tuple[Any, ...]:
    return _result(query, value), *_cuda_outputs(query, key, query.shape[:3], ((2,), ()), torch.uint64)


@type_rule(_CUDNN)
def _(query: Value, key: Value, value: Value, *_: Argument) -> tuple[Any, ...]:
    return _result(query, value), *_cuda_outputs(query, key, (*query.shape[:3], 1), ((), ()), torch.int64)


@type_rule(_EFFICIENT)
def _(query: Value, key: Value, value: Value, bias: Any, with_totals: bool, *_: Argument) -> tuple[Any, ...]:
    out = TensorType.dense(query.dtype, (*query.shape[:-1], value.shape[-1]), query.device, _HEADS_INSIDE)
    totals = (*query.shape[:2], ceil_div(query.shape[2], 32) * 32 if with_totals else 0)
    return out, layouts.fresh(query, totals, torch.float32), *[layouts.fresh(query, (), torch.int64)] * 2


@type_rule(_FLASH_BACKWARD, _CUDNN_BACKWARD)
def _(grad: Value, *args: Value) -> tuple[TensorType, ...]:
    return tuple(layouts.like(x) for x in args[:3])


@type_rule(_EFFICIENT_BACKWARD)
def _(grad: Value, query: Value, key: Value, value: Value, bias: Any, *rest: Any) -> tuple[Any, ...]:
    kinds = [TensorType.dense(x.dtype, x.shape, x.device, _HEADS_INSIDE) for x in (query, key, value)]
    return *kinds, layouts.fresh(bias, bias.shape) if rest[5][3] else NoneType()


@gradient(_FLASH)
def _(grads: Any, outs: Any, query: Value, key: Value, value: Value, rate: float, causal: bool, *rest: Any) -> Any:
    lengths = query.shape[2], key.shape[2]
    return _FLASH_BACKWARD(
        grads[0], query, key, value, *outs[:2], None, None, *lengths, rate, causal, *outs[6:8], rest[1]
    )


@gradient(_CUDNN)
def _(grads: Any, outs: Any, query: Value, key: Value, value: Value, bias: Any, *rest: Any) -> Any:
    _, rate, causal, _, scale = rest
    saved, lengths = (*outs[:2], *outs[6:8]), (query.shape[2], key.shape[2])
    return _CUDNN_BACKWARD(grads[0], query, key, value, *saved, bias, None, None, *lengths, rate, causal, scale)


@gradient(_EFFICIENT)
def _(grads: Any, outs: Any, query: Value, key: Value, value: Value, bias: Any, *rest: Any) -> Any:
    _, rate, causal, scale = rest
    wanted = (True, True, True, terms.needs_gradient(bias))
    *by_inputs, by_bias = _EFFICIENT_BACKWARD(grads[0], query, key, value, bias, *outs, rate, wanted, causal, scale)
    return *by_inputs, by_bias if wanted[3] else None


# The one-op forms of nn.MultiheadAttention and nn.TransformerEncoderLayer, opened up so that their parts can fuse.


def _multi_head(query: Value, key: Value, value: Value, width: int, heads: int, *weights: Value) -> Any:
    in_weight, in_bias, out_weight, out_bias = weights
    if query == key == value:
        projected = aten.linear(query, in_weight, in_bias)
        parts = [terms.narrow(projected, 2, at * width, width) for at in range(3)]
    else:
        parts = [
            aten.linear(x, terms.narrow(in_weight, 0, at * width, width), terms.narrow(in_bias, 0, at * width, width))
            for at, x in enumerate((query, key, value))
        ]
    split = [terms.transposed(reshape(part, (*part.shape[:2], heads, width // heads)), 1, 2) for part in parts]
    return aten.linear(reshape(terms.transposed(_ATTENTION(*split), 1, 2), query.shape), out_weight, out_bias)


def _is_uniform(args: tuple[Argument, ...]) -> bool:
    return len({x.dtype for x in args if isinstance(x, Value) and x.is_tensor}) == 1


@type_rule(aten._native_multi_head_attention)
def _(query: Value, key: Value, value: Value, width: int, heads: int, *rest: Any) -> tuple[Any, ...]:
    with_weights, averaged = rest[5:7]
    weights = (query.shape[0], *(() if averaged else (heads,)), query.shape[1], key.shape[1])
    return layouts.fresh(query, query.shape), layouts.fresh(query, weights) if with_weights else NoneType()


@in_primitives(aten._native_multi_head_attention)
def _(*args: Any) -> Any:
    mask, with_weights = args[9:11]
    if mask is not None or with_weights or not _is_uniform(args):
        return NotImplemented
    return _multi_head(*args[:9]), scalar.none()


type_rule(aten._transformer_encoder_layer_fwd)(lambda x, *_: layouts.fresh(x, x.shape))


@in_primitives(aten._transformer_encoder_layer_fwd)
def _(x: Value, *args: Any) -> Any:
    use_gelu, norm_first, epsilon = args[6:9]
    if args[17] is not None or not _is_uniform((x, *args)):
        return NotImplemented

    def feed_forward(hidden: Value) -> Any:
        return aten.linear((aten.gelu if use_gelu else aten.relu)(aten.linear(hidden, *args[13:15])), *args[15:17])

    for block, norm in ((lambda h: _multi_head(h, h, h, *args[:6]), args[9:11]), (feed_forward, args[11:13])):
        if norm_first:
            x = x + block(aten.layer_norm(x, x.shape[-1:], *norm, epsilon))
        else:
            x = aten.layer_norm(x + block(x), x.shape[-1:], *norm, epsilon)
    return x
