"""Fusions that run inside a library kernel, on its blocks: as its epilogue, or as the reader of a weight."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import sferic
from tests.support.cpu_kernels import assert_matches, checked, compiled, final_graph, library_marks, library_ops
from tests.support.eager import follow_eager

pytestmark = [*library_marks, pytest.mark.usefixtures("no_matrix_instructions")]


def fusions(fast):
    return sum(node.op.name == "region.fusion" for node in final_graph(fast).walk())


def with_saved_sum(x, w):
    y = x @ w
    return y.sin(), y


def with_shared_view(x, w):
    rows = x.view(-1, 24)
    return rows @ w + rows


TAILS = {
    "gelu": (lambda x, w, b: F.gelu(F.linear(x, w, b)), (3, 41, 400), (70, 400), (70,)),
    "a gate": (lambda x, u, v: F.silu(x @ u) * (x @ v), (20, 9), (9, 35), (9, 35)),
    "a strided residual": (lambda x, w, r: x @ w + r[:, 3:40], (20, 9), (9, 37), (20, 50)),
    "a term for each axis": (lambda x, w, p, q: (x @ w + p) * q, (3, 7, 9), (9, 21), (7, 21), (3, 1, 1)),
    "a cast": (lambda x, w: (x @ w > 0).long(), (100, 400), (400, 21)),
    "float64": (lambda x, w: (x @ w).double() * 1.5, (20, 9), (9, 21)),
    "heads": (lambda x, w: (x @ w).view(2, 10, 3, 12).transpose(1, 2).contiguous(), (2, 10, 9), (9, 36)),
    "a new shape": (lambda x, w, b, c: F.linear(x, w, b).view(15, 16) * c, (12, 9), (20, 9), (20,), (16,)),
    "a batch": (lambda q, k, m: q @ k.mT * 0.5 + m, (2, 3, 10, 8), (2, 3, 12, 8), (2, 1, 10, 12)),
    "positions": (lambda x, w: (x @ w).tril(), (20, 9), (9, 35)),
    "joined terms": (lambda x, w, p, q: x @ w + torch.cat([p, q]), (20, 9), (9, 48), (16,), (32,)),
    "the sum too": (with_saved_sum, (20, 9), (9, 35)),
    "an operand again": (with_shared_view, (2, 10, 24), (24, 24)),
}


@pytest.mark.parametrize("name", TAILS)
def test_an_elementwise_tail_is_an_epilogue(name):
    function, *shapes = TAILS[name]
    assert not fusions(checked(function, *map(randn, shapes)))


APART = {
    "a reduction": lambda y: y.softmax(-1),
    "two elements at once": lambda y: y[:, :16] * y[:, 16:].sigmoid(),
    "a part": lambda y: y[:, :16] + 1,
    "a broadcast": lambda y: y[:, None] * y.new_ones(2, 1).cumsum(0),
    "a transposed copy": lambda y: y.T.contiguous(),
}


@pytest.mark.parametrize("name", APART)
def test_other_tails_stay_apart(name):
    assert fusions(checked(lambda x, w: APART[name](x @ w), randn(20, 9), randn(9, 32)))


def test_a_narrow_sum_is_rounded_before_its_tail():
    x, w = torch.ones(10, 2).bfloat16(), torch.tensor([[256.0] * 16, [1.0] * 16]).bfloat16()
    fast = compiled(lambda x, w: (x @ w).float() - 256, x, w)
    assert not fast(x, w).any() and not fusions(fast)


def test_one_epilogue_serves_any_number_of_rows():
    def layer(x, w, b):
        return F.linear(x, w, b).relu() + x

    weight, bias = randn(30, 30), randn(30)
    fast = compiled(layer, randn(20, 30), weight, bias, dynamic={0: [0]})
    for rows in (2, 8, 9, 100):
        assert_matches(fast, layer, randn(rows, 30), weight, bias)
    assert not fusions(fast)


def test_an_input_is_still_written_in_place():
    def accumulate(total, x, w):
        total += x @ w

    fast = follow_eager(accumulate, [(randn(20, 16), randn(20, 9), randn(9, 16)) for _ in range(3)])
    assert "copy_" not in str(final_graph(fast))


def test_training():
    def layer(x, u, v):
        return F.gelu(x @ u) @ v

    calls = [tuple(randn(shape, requires_grad=True) for shape in ((20, 9), (9, 32), (32, 9))) for _ in range(3)]
    fast = follow_eager(layer, calls)
    assert sum("erf" in ops for ops in library_ops(fast)) == 2


def by_groups(x, q, scale):
    return F.linear(x, ((q.view(40, -1, 32).to(x.dtype) - 3) * scale[:, :9, None]).view(40, -1))


def by_nibbles(join):
    return lambda x, q, scale: F.linear(x, join([q[:, :144] & 15, q[:, :144] >> 4], -1).view(40, -1).to(x.dtype))


FRONTS = {
    "nibbles in turn": by_nibbles(torch.stack),
    "nibbles in halves": by_nibbles(torch.cat),
    "a cast": lambda x, q, scale: F.linear(x, q.to(x.dtype)),
    "a scale behind": lambda x, q, scale: x @ q.T.to(x.dtype) * scale[:, 0],
    "a scale in front": lambda x, q, scale: x @ (q.to(x.dtype) * scale[:, :1]).T,
    "a scale for each group": by_groups,
    "two products": lambda x, q, scale: F.linear(x, w := q.to(x.dtype)) @ w,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", FRONTS)
def test_a_quantized_weight_is_never_widened_in_memory(name, dtype):
    weight = torch.randint(-128, 128, (40, 288), dtype=torch.int8)
    args = randn(21, 288, dtype=dtype), weight, randn(40, 16, dtype=dtype)
    assert not fusions(checked(FRONTS[name], *args, tolerance=max(2 * torch.finfo(dtype).eps, 1e-5)))


@pytest.mark.parametrize("rows", [2, 30])
def test_a_block_may_start_inside_a_packed_group(rows):
    def product(x, q):
        return x @ torch.stack([q % 4, q // 4 % 8, q // 32], -1).flatten(1).float()

    assert not fusions(checked(product, randn(rows, 20), torch.randint(-128, 128, (20, 400), dtype=torch.int8)))


def test_a_cast_that_rounds_is_not_skipped():
    x, w = torch.ones(10, 16), torch.full((16, 16), 257.0)
    fast = compiled(lambda x, w: x @ w.bfloat16().float(), x, w)
    assert fast(x, w).eq(16 * 256).all() and not fusions(fast)


def test_autocast_makes_no_copy_of_a_weight():
    layer, x = torch.nn.Linear(64, 48), randn(20, 64)
    fast = sferic.compile(layer)
    with torch.no_grad(), torch.autocast("cpu"):
        fast(x)
        assert_matches(fast, layer, randn(20, 64), tolerance=1e-2)
    made = [v.shape for node in final_graph(fast).walk() if node.op.name == "region.fusion" for v in node.outputs]
    assert library_ops(fast) and (48, 64) not in made
