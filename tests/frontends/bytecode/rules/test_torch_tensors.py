"""Sizes, numbers and tensor data flow through one graph, where a lesser recording would freeze them."""

import math

import pytest
import torch
import torch.nn.functional as F

import sferic
from tests.support.eager import assert_call_matches, serves, splits, without_kernels


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.shape, x.size(), x.size(-2), len(x), x.numel(), x.shape.numel(), x.nbytes, x.t().stride()),
        lambda x: x.view(x.shape[0] * 2, -1) / math.sqrt(x.size(0)) + torch.arange(2 * len(x))[:, None],
        lambda x: F.pad(x, (0, 0, 0, math.ceil(len(x) / 2) * 2)),
        lambda x: x.new_zeros(x.shape[:-1] + (1,)) + torch.ones(*x.size()) * len(x) ** -0.5,  # noqa: RUF005
        lambda x: (torch.tensor(len(x)), torch.tensor([[len(x), 0.5], [x[0, 0], 1]]), x.new_tensor([x.numel()])),
        lambda x: F.mse_loss(x, x.flip(0)) + torch.broadcast_tensors(x, x[0])[1],
        lambda x: [torch.meshgrid(x[:, 0], x[0], x[0, 0], indexing=order) for order in ("ij", "xy")],
        lambda x: x.expand(torch.broadcast_shapes(x.shape, (3, 1, 1))).sum(1),
        lambda x: (x.t().contiguous().view(-1), x.is_contiguous(), x.is_same_size(x * 2)),
        lambda x: (isinstance(len(x), int), type(x.size(0)) is int, max(len(x), 1), int(len(x) * 0.5), float(len(x))),
        lambda x: x.split([1, len(x) - 1])[1].sum() + x.chunk(2, -1)[0] + sum(x.t()[0:1])[:, None],
    ],
)
def test_one_trace_serves_every_length(function):
    serves(function, [torch.randn(n, 4) for n in (5, 3, 8, 9)], traces=1, dynamic=True)


def test_lengths_of_zero_and_one_stay_right():
    def function(x):
        return x.squeeze(), x + torch.ones(1, 3), x.t().reshape(-1), x[1:]

    serves(function, [torch.randn(n, 3) for n in (4, 5, 1, 0, 2, 1, 0, 7)], traces=4)


def test_iterating_pins_only_the_first_axis():
    calls = [torch.randn(shape) for shape in ((2, 3), (2, 5), (3, 4), (3, 6))]
    serves(lambda x: [row * 2 for row in x], calls, traces=2, dynamic=True)


def test_a_slice_that_is_contiguous_by_chance_is_guarded():
    def function(store, length):
        return store[:, :length].contiguous().add_(1)

    serves(function, [(torch.randn(2, 6), length) for length in (6, 4, 3, 6)], traces=2, dynamic=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.max().item() ** 2 - float(x[0]) + math.exp(x[1]),
        lambda x: (x.sum().item(), int(x[0] * 100), x.tolist(), x.view(2, 2).long().tolist()),
        lambda x: x * min(1.0, 1 / (x.norm().item() + 1e-6)),
        lambda x: torch.ones(max((x > 0).sum().item(), 1) + 2).sum(),
        lambda x: x.split([count := int((x > 0).sum()), 4 - count])[1].sum(),
        lambda x: torch.tensor([x[0].item(), x[1], 2]).add_(1),
        lambda x: torch.arange(count := (x > 0).sum()).sum() + torch.full((2, count), x[0]).add(x[1], alpha=x[2]).sum(),
        lambda x: (x * 2).narrow(0, x.argmax() // 2, 2).add_(1),
        lambda x: x.nonzero().shape[0] + (x > 0).nonzero().size(0),
    ],
)
def test_numbers_from_data_need_no_second_trace(function):
    serves(function, [torch.randn(4) * scale for scale in (1, 0.1, 10, 1, 3)], traces=1)


def test_each_branch_on_data_has_a_variant():
    def function(x):
        if x.max().item() > 1 and 7 not in x:
            return x + 1
        return x - 1

    serves(function, [torch.rand(3) + shift for shift in (0, 2, 0, 2, 3, 0)], traces=2)


def test_a_loop_on_data_has_a_variant_for_each_count():
    def function(x):
        while x.sum() > 1:
            x = x / 2 + torch.rand(()) * 0
        return x

    serves(function, [torch.tensor([value]) for value in (3.0, 1.5, 3.5, 1.2, 0.5, 2.5)], traces=3)


def test_experts_may_get_no_rows():
    def route(rows, choice, experts):
        merged = torch.zeros_like(rows)
        for number, expert in enumerate(experts):
            (picked,) = torch.where(choice == number)
            hidden = F.silu(rows[None, picked].reshape(-1, 3) @ expert) * rows[picked, :1]
            merged.index_add_(0, picked, hidden)
        return merged

    choices = ([0, 0, 0, 1], [2, 2, 2, 2], [0, 1, 2, 1], [1, 1, 0, 0])
    serves(route, [(torch.randn(4, 3), torch.tensor(c), torch.randn(3, 3, 3)) for c in choices], traces=1)


@pytest.mark.parametrize("counts", [(0, 0, 3, 2), (1, 1, 3, 2)])
@pytest.mark.parametrize("function", [F.dropout, lambda rows: rows.t().is_contiguous()])
def test_what_holds_only_for_few_rows_is_checked(function, counts):
    serves(lambda x, mask: function(x[mask]), [(torch.randn(4, 3), torch.arange(4) < n) for n in counts], traces=2)


def test_a_changing_float_is_an_input():
    serves(lambda x, rate: x.add(x, alpha=-rate) * (1 - rate**2), [(torch.randn(3), r / 9) for r in range(6)], traces=2)


def test_a_cumulative_average_needs_no_trace_for_each_momentum():
    want, got = torch.nn.BatchNorm1d(3, momentum=None), torch.nn.BatchNorm1d(3, momentum=None)
    compiled = without_kernels(got)
    for _ in range(4):
        x = torch.randn(5, 3)
        torch.testing.assert_close((compiled(x), got.state_dict()), (want(x), want.state_dict()))
    assert sferic.stats(compiled).traces == 1


def test_a_float_that_decides_a_size_is_checked():
    calls = [(torch.randn(1, 1, 4), scale) for scale in (1.5, 2.0, 2.5, 2.0, 2.5)]
    serves(lambda x, scale: (torch.arange(scale), F.interpolate(x, scale_factor=scale)), calls, traces=3)


@pytest.mark.parametrize(
    "function", [lambda x: x.size(3), lambda x: len(x[0]), lambda x: list(x[0]), lambda x: x.item(), lambda x: int(x)]
)
def test_errors_are_eagers(function):
    assert_call_matches(function, without_kernels(function, dynamic=True), torch.ones(2))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.numpy().sum().item(), "Tensor.numpy"),
        (lambda x: x.data_ptr() != 0, "Tensor.data_ptr"),
        (lambda x: x.repeat(600).tolist(), "more than 1024"),
        (lambda x: torch.FloatTensor([x[0], x[1]]), "legacy constructor"),
        (lambda x: torch.nn.Parameter(x) * 2, "_make_subclass"),
    ],
)
def test_what_leaves_the_graph_is_opaque(function, reason):
    splits(function, reason, torch.randn(2))


def test_an_opaque_call_leaves_no_symbolic_number_behind():
    def function(x):
        length = len(x)
        return x.numpy().size, x.view(length, 1) * length, length

    compiled = without_kernels(function, dynamic=True)
    for length in (3, 3, 4, 5, 6):
        assert_call_matches(function, compiled, torch.randn(length))


@pytest.mark.parametrize("power", [lambda n: pow(n, 2, 5), lambda n: pow(base=n, exp=2, mod=5)])
def test_a_modular_power_of_a_changing_size(power):
    serves(lambda x: x * power(x.shape[0]), [torch.randn(n) for n in (3, 4, 4, 3)], traces=2)
