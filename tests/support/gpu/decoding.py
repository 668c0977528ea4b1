"""Cases for the kernels of decoding. `kernels` is the number of regions that the `triton` executor makes of one."""

import torch
import torch.nn.functional as F

from sferic.testing import Case

BF16 = torch.bfloat16
attend = F.scaled_dot_product_attention


def operands(*shapes, dtype=torch.float32):
    """Values that are the same in every float dtype, and whose products add up without rounding."""
    return lambda draw: [draw.integers(-8, 9, *shape).to(dtype) / 8 for shape in shapes]


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def heads_of(x):
    return x.unflatten(-1, (-1, 16)).transpose(1, 2)


def projections(x, wq, wk, wv, cos, sin, keys, values, position):
    q, k, v = (heads_of(F.linear(x, weight)) for weight in (wq, wk, wv))
    keys.index_copy_(2, position + 1, rotated(k, cos, sin))
    values[:, :, position - 7] = v
    return rotated(q, cos, sin)


def projection_inputs(batch, dtype):
    shapes = (batch, 1, 64), (64, 64), (32, 64), (32, 64), (16,), (16,), (batch, 2, 8, 16), (batch, 2, 8, 16)
    return lambda draw: [*operands(*shapes, dtype=dtype)(draw), draw.integers(0, 7, 1)]


def interleaved_rotary(x, weight, cos, sin):
    even, odd = F.linear(x, weight).unflatten(-1, (-1, 8, 2)).unbind(-1)
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-3)


def joint_projection(x, weight, bias, keys):
    q, k = torch.addmm(bias, x, weight).split([64, 32], -1)
    keys[:, 3:4] = k[:, None]
    return q * 2


def normalized_keys(k, weight, cos, sin, keys, position):
    keys.index_copy_(2, position, rotated(rms_norm(k, weight).transpose(1, 2), cos, sin))
    return keys.amax(2)


def nibbles(packed, interleaved):
    low, high = packed & 15, packed >> 4
    return torch.stack([low, high], -1).flatten(-2) if interleaved else torch.cat([low, high], -1)


def in_groups(codes, scales, zeros):
    return ((codes.unflatten(-1, (scales.shape[1], -1)).to(scales.dtype) - zeros) * scales).flatten(-2)


def int4_inputs(rows, columns=24, depth=256):
    def inputs(draw):
        x, scales = operands((rows, depth), (columns, depth // 64, 1), dtype=BF16)(draw)
        packed = draw.integers(0, 256, columns, depth // 2, dtype=torch.uint8)
        return x, packed, scales, draw.integers(6, 10, *scales.shape, dtype=BF16)

    return inputs


def int4(interleaved):
    return lambda x, packed, scales, zeros: F.linear(x, in_groups(nibbles(packed, interleaved), scales, zeros))


def int8_inputs(rows, columns=24, depth=96):
    def inputs(draw):
        x, scale = operands((rows, depth), (columns,), dtype=BF16)(draw)
        return x, draw.integers(-128, 128, columns, depth, dtype=torch.int8), scale

    return inputs


def repeated(x, times):
    return x[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2)


def attention_by_hand(q, k, v):
    return (q @ repeated(k, 2).mT / 4).softmax(-1) @ repeated(v, 2)


def attention_inputs(queries, keys, mask=None, dtype=torch.float32, batch=1, heads=(4, 2), features=(16, 16)):
    def inputs(draw):
        length = draw.size(*keys) if isinstance(keys, tuple) else keys
        q = draw.normal(batch, heads[0], queries, features[0], dtype=dtype)
        k, v = (draw.normal(batch, heads[1], length, width, dtype=dtype) for width in features)
        return (q, k, v + 4) if mask is None else (q, k, v + 4, mask(draw, length))

    return inputs


def filled_part(draw, length):
    return (torch.arange(length, device=draw.device) < draw.size(length, 3, length // 2)).view(1, 1, 1, -1)


def scattered_mask(draw, length):
    """One query sees no key."""
    mask = draw.mask(2, 4, 3, length) & draw.mask(length)
    mask[1, 2, 1] = False
    return mask


def lowest_mask(draw, length):
    """One query has all its keys hidden by the lowest number, and so attends to them alike."""
    mask = draw.normal(3, length).masked_fill(
        draw.mask(3, length) | ~filled_part(draw, length)[0, 0], torch.finfo().min
    )
    mask[1] = torch.finfo().min
    return mask


def grouped(q, k, v, mask=None):
    return attend(q, k, v, mask, enable_gqa=True)


PRODUCTS = {
    **{
        f"linear_{str(dtype)[6:]}": Case(F.linear, operands((1, 72), (41, 72), (41,), dtype=dtype), 1, exact=True)
        for dtype in (torch.float32, BF16, torch.float16)
    },
    "rows": Case(
        lambda x, w, r: r + F.linear(x, w), operands((3, 1, 64), (20, 64), (3, 1, 20), dtype=BF16), 1, exact=True
    ),
    "long_sum": Case(F.linear, operands((2, 5000), (3, 5000)), 1, exact=True),
    "weight_along_results": Case(
        lambda x, w, b: torch.addmm(b, x, w).relu(), operands((2, 1100), (1100, 24), (24,)), 1, exact=True
    ),
    "matrix_times_vector": Case(lambda w, x: (w @ x).exp(), operands((9, 32), (32,)), 1),
    "norm_and_gate": Case(
        lambda x, g, a, b: F.silu(F.linear(h := rms_norm(x, g), a)) * F.linear(h, b),
        operands((2, 96), (96,), (40, 96), (40, 96)),
        1,
    ),
    "layer_norm_of_a_long_row": Case(
        lambda x, g, w: F.linear(F.layer_norm(x + 3, (9000,), g), w), operands((1, 9000), (9000,), (5, 9000)), 1
    ),
    "norm_of_another_length": Case(
        lambda x, g, w: F.linear(rms_norm(x, g).flatten(1), w), operands((1, 4, 16), (16,), (9, 64)), 2
    ),
    "rotary_and_cache": Case(projections, projection_inputs(1, BF16), 3, exact=True),
    "rotary_and_cache_of_a_batch": Case(projections, projection_inputs(3, torch.float32), 3, exact=True),
    "interleaved_rotary": Case(interleaved_rotary, operands((2, 32), (48, 32), (8,), (8,)), 1, exact=True),
    "joint_projection": Case(joint_projection, operands((2, 32), (32, 96), (96,), (2, 8, 32)), 2, exact=True),
    "results_that_meet": Case(
        lambda x, w: (y := F.linear(x, w))[:, 1:] - y[:, :-1], operands((1, 32), (12, 32)), 2, exact=True
    ),
    "int8_scaled_after": Case(lambda x, w, s: torch.mm(x, w.t().to(x.dtype)) * s, int8_inputs(1), 1, exact=True),
    "int8_scaled_before": Case(lambda x, w, s: F.linear(x, w.to(x.dtype) * s[:, None]), int8_inputs(7), 1, exact=True),
    "int4_interleaved": Case(int4(True), int4_inputs(1), 1, exact=True),
    "int4_in_halves": Case(int4(False), int4_inputs(2), 1, exact=True),
    "attention_by_hand": Case(attention_by_hand, attention_inputs(1, 48), 2),
}

ATTENTION = {
    "filled_part": Case(grouped, attention_inputs(1, 100, filled_part, BF16), 1),
    "filled_part_of_a_long_cache": Case(grouped, attention_inputs(1, 700, filled_part, torch.float16), 1),
    "repeated_keys": Case(
        lambda q, k, v, mask: attend(q, repeated(k, 2), v.repeat_interleave(2, 1), mask, scale=0.3),
        attention_inputs(1, 40, filled_part),
        1,
    ),
    "any_mask": Case(grouped, attention_inputs(3, 300, scattered_mask, batch=2), 1),
    "lowest_number_as_mask": Case(grouped, attention_inputs(3, 300, lowest_mask), 2),
    "many_heads_of_odd_widths": Case(grouped, attention_inputs(2, 9, heads=(11, 1), features=(24, 8)), 1),
    "views": Case(
        lambda q, k, v: attend(q[:, ::2].transpose(1, 2).contiguous().transpose(1, 2), k[:, :, 3:20], v[:, :, 5:22]),
        attention_inputs(2, 30),
        1,
    ),
}

OTHERS = {
    "cache_write_after_a_norm": Case(
        normalized_keys,
        lambda d: [*operands((2, 1, 2, 16), (16,), (16,), (16,), (2, 2, 8, 16))(d), d.integers(0, 8, 1)],
        2,
    ),
    "bundle": Case(lambda a, b, c: (a.add_(1).sum(), b.softmax(1), c[1:] * 2), operands((5,), (3, 70), (2051,)), 3),
}
DECODING_CASES = PRODUCTS | ATTENTION | OTHERS
