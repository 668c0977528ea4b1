"""The autograd pass: which rule an op takes, what forward saves, and what the graphs look like."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from attrs import evolve
from torch import nn

import sferic
from sferic.ir import Effect, aten, gradient, verify
from sferic.ir.errors import IRError
from sferic.ir.operators import active_builder
from sferic.ir.rewriting import rewrite
from sferic.ir.text.parser import parse
from sferic.transforms.autograd import generic_ops
from sferic.transforms.autograd.partition import NEVER, Prices, cheapest_to_save
from tests.support.training import agree, backward_graphs, leaf, saved_bytes, saved_tensors, warmed


def generic(compiled):
    return generic_ops(sferic.graphs(compiled)["autograd"])


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (lambda x: torch.linalg.matrix_exp(x * 0.1).sin(), "aten.linalg_matrix_exp.default"),
        (lambda x: torch.linalg.slogdet(x)[1] * x, "aten.linalg_slogdet.default"),
        (lambda x: torch.fft.fft(x).mul(1j + 2).real.exp(), "aten.fft_fft.default"),
        (lambda x: F.rrelu(x.sin(), training=True), "aten.rrelu.default"),
    ],
)
def test_an_op_without_a_rule_takes_torchs_formula(function, op):
    def use(run, x):
        result = run(x)
        result.sum().backward(retain_graph=True)
        result.square().sum().backward()
        return result

    assert op in generic(agree(function, lambda: (leaf(3, 3),), use, tolerance=1e-3))


def test_a_custom_op_runs_once_and_keeps_its_own_formula():
    runs = []

    @torch.library.custom_op("sferic_tests::noisy", mutates_args=())
    def noisy(x: torch.Tensor) -> torch.Tensor:
        runs.append(None)
        return x * torch.rand_like(x)

    def setup(ctx, inputs, output):
        ctx.save_for_backward(output / inputs[0])

    noisy.register_autograd(lambda ctx, grad: grad * ctx.saved_tensors[0], setup_context=setup)
    agree(lambda x: noisy(x.exp()).sin(), lambda: (leaf(5),), calls=3)
    assert len(runs) == 6


def test_an_argument_that_torchs_formula_ignores_keeps_grad_none():
    @torch.library.custom_op("sferic_tests::shifted", mutates_args=())
    def shifted(x: torch.Tensor, offset: torch.Tensor) -> torch.Tensor:
        return x + offset

    shifted.register_autograd(lambda ctx, grad: (grad, None))
    compiled = agree(lambda x, offset: shifted(x.sin(), offset), lambda: (leaf(4), leaf(4)))
    assert generic(compiled) == ["sferic_tests.shifted.default"]


def test_a_users_rule_comes_before_ours(monkeypatch):
    gradient.find(aten.tanh.default)  # loads the built-in rules
    monkeypatch.setattr(gradient, "rules", dict(gradient.rules))

    @gradient(aten.tanh.default)
    def straight_through(grad, out, x):
        return grad

    x = leaf(4)
    warmed(lambda x: x.tanh() * 2, x)(x).sum().backward()
    assert x.grad.tolist() == [2.0] * 4


@pytest.mark.parametrize(("op", "function"), [(aten.silu, F.silu), (aten.linalg_inv, torch.linalg.inv)])
def test_a_rule_may_decline(monkeypatch, op, function):
    gradient.find(op.default)
    monkeypatch.setattr(gradient, "rules", dict(gradient.rules))
    gradient(op.default)(lambda *_: NotImplemented)
    agree(lambda x: function(x.sin() + 4 * torch.eye(3)) * x, lambda: (leaf(3, 3),))


def test_a_users_pass_may_replace_what_eager_saves():
    def doubling_weights(graph):
        def rule(node):
            if node.op == aten.mul.Tensor:
                return active_builder().append(evolve(node, args=(node.args[0], node.args[1] + node.args[1]))).outputs

        return rewrite(graph, rule)

    x, w = leaf(4), torch.randn(4)
    warmed(lambda x, w: x * w, x, w, transforms=[doubling_weights])(x, w).sum().backward()
    assert x.grad.tolist() == (2 * w).tolist()


def test_an_elementwise_chain_saves_one_tensor():
    def function(x, bias):
        y = x + bias
        return 0.5 * y * (1 + torch.tanh(0.8 * (y + 0.04 * y**3)))

    inputs = leaf(1024, 256), leaf(256)
    assert saved_bytes(warmed(function, *inputs), *inputs) == inputs[0].nbytes


def test_matmuls_and_draws_are_never_repeated():
    net = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Dropout(0.5), nn.Linear(32, 8, bias=False))
    x = torch.randn(16, 8)
    compiled = warmed(net, x)
    (backward,) = backward_graphs(compiled)
    assert not any(node.effect is Effect.RANDOM for node in backward.nodes)
    assert (
        sum(node.op.packet in ("aten.mm", "aten.matmul", "aten.addmm", "aten.linear") for node in backward.nodes) == 3
    )
    assert sorted(str(tensor.dtype) for tensor in saved_tensors(compiled, x)) == ["torch.bool", "torch.float32"]


def test_residual_sums_are_not_recomputed_through_the_model():
    def function(x, w, gains):
        for gain in gains:
            x = x + gain * (x.sin() @ w)
        return x

    sizes = []
    for depth in (2, 4, 6):
        compiled = warmed(function, leaf(8, 8), leaf(8, 8), [leaf(8) for _ in range(depth)])
        sizes.append(sum(node.op.name == "aten.add.Tensor" for node in backward_graphs(compiled)[0].nodes))
    assert sizes[0] == sizes[2]


def test_static_marks_reach_both_graphs_and_the_text_parses_back():
    compiled = warmed(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), leaf(5, 3))
    graphs = sferic.graphs(compiled)
    for stage in ("autograd", "finish"):
        assert sum(value.tensor.static for value in graphs[f"{stage}.forward"].inputs) == 4
        assert [value.shape for value in graphs[f"{stage}.backward"].inputs if value.tensor.static] == [(2, 4), (4, 3)]
    assert parse(str(graphs["autograd"])) == graphs["autograd"]


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("TapePiece(edges=[3]", "TapePiece(edges=[30]", "no slot 30"),
        ("private=[4],", "", "backward_1 to take 2 values"),
        ("outputs=[2]", "outputs=[]", "a slot for each output"),
    ],
)
def test_pieces_that_do_not_fit_their_region_are_refused(old, new, reason):
    compiled = warmed(lambda x, w: (x @ w).tanh().cumprod(0).sum(), torch.randn(2, 3), leaf(3, 3))
    text = str(sferic.graphs(compiled)["autograd"])
    assert old in text
    with pytest.raises(IRError, match=reason):
        verify(parse(text.replace(old, new)))


def test_sizes_and_numbers_that_change():
    steps = iter(range(2, 9))

    def inputs():
        step = next(steps)
        return leaf(step, step + 1, 4), leaf(4), 1 / step

    def function(x, w, gain):
        hidden = (x * w).flatten(0, 1)[1:].softmax(0)
        return (hidden * gain).mean() / x.shape[0], hidden

    assert sferic.stats(agree(function, inputs, calls=6)).traces == 2


def test_sizes_that_depend_on_data():
    def function(x):
        picked = x[x > 0].exp()
        return picked.sum() * x.max().item(), picked

    assert sferic.stats(agree(function, lambda: (leaf(12),), calls=5)).hits >= 3


def test_the_cut_is_the_cheapest_of_all():
    generator = random.Random(0)
    for _ in range(200):
        prices = {}
        for value in range(7):
            operands = generator.sample(range(value), min(value, generator.randint(1, 2)))
            recompute = generator.choice([NEVER, 0, 1, 3, 6]) if operands else NEVER
            prices[value] = Prices(generator.randint(1, 12), recompute, operands)
        needed = generator.sample(range(7), 3)

        def cost(saved, prices=prices, needed=needed):
            wanted, total = set(needed), 0
            for value in reversed(range(7)):
                if value in wanted:
                    total += prices[value].save if value in saved else prices[value].recompute
                    wanted.update(() if value in saved else prices[value].operands)
            return total

        subsets = itertools.chain.from_iterable(itertools.combinations(range(7), size) for size in range(8))
        assert cost(cheapest_to_save(needed, prices.__getitem__)) == min(map(cost, subsets))


def test_a_detached_result_beside_a_view_of_an_input_has_no_history():
    fast = sferic.compile(lambda x: (x.cumprod(0).detach(), x[0]))
    for _ in range(2):
        assert [each.requires_grad for each in fast(torch.ones(3, requires_grad=True))] == [False, True]
    assert sferic.stats(fast).hits == 1
