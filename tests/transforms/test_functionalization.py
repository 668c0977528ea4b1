"""Writes of the kinds that random programs don't draw, and the copies that re-inplacing must save."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import sferic

library = torch.library.Library("sferic_test_writes", "DEF")
library.define("exchange(Tensor(a!) left, Tensor(b!) right, Tensor scale) -> Tensor")


def exchange_kernel(left, right, scale):
    assert left.is_contiguous()
    old = left.clone()
    left.copy_(right * scale)
    right.copy_(old)
    return old.sum()


library.impl("exchange", exchange_kernel, "CompositeExplicitAutograd")
kept = []
library.define("keep(Tensor x) -> ()")
library.impl("keep", kept.append, "CompositeExplicitAutograd")
exchange, keep = torch.ops.sferic_test_writes.exchange, torch.ops.sferic_test_writes.keep


def compare(function, make, calls=3, **options):
    """Check results and written arguments on each call. Gives the compiled function, which served the last one."""
    compiled = sferic.compile(function, strict=True, **options)
    for seed in range(calls):
        outcomes = []
        for run in (compiled, function):
            torch.manual_seed(seed)
            arguments = make()
            outcomes.append((run(*arguments), arguments, torch.rand(1)))
        assert_close(*outcomes, check_stride=True)
    assert sferic.stats(compiled).hits == calls - 1
    return compiled


def matrices(count=2):
    return lambda: [torch.randn(4, 6) for _ in range(count)]


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)


def shift(a, b):
    a[1:] = a[:-1].clone()
    b.copy_(b.flip(0) + 1)


def custom_op(a, b):
    local = b.t().contiguous()
    return exchange(a[1], local[:, 2], b[0]), local


def several_outs(a, b):
    places = torch.empty(0, dtype=torch.long)
    torch.max(a, 0, out=(b[0], places))
    return places + 1


def out_sets_the_dtype(a, b):
    total = torch.zeros(6, dtype=torch.float64)
    return torch.sum(a * 1e7, 0, out=total)


def narrowing(a, b):
    return a.half().add_(b), a.clone().lt_(b), (a * 9).int().cumsum_(0)


def strided(a, b):
    local = a * 2
    window = local[1:].as_strided((2, 2), (6, 2))
    local.as_strided((3,), (7,), 1).mul_(b[0, :3])
    return window + b[2].as_strided((2,), (6,)), window


def bits(a, b):
    a.view(torch.int32).bitwise_and_(0x7FFFFFFF)
    torch.view_as_complex(b.view(12, 2)).mul_(1j)


def draws_in_memory_order(a, b):
    local = torch.empty(6, 4).t().copy_(a)
    return torch.rand_like(local), F.dropout(local, 0.5, inplace=True), b[:, ::2].normal_(), a.t().uniform_()


def reshaped_in_place(a, b):
    local = a + b
    local.unsqueeze_(0).transpose_(1, 2)
    return local.mul_(2)


@pytest.mark.parametrize(
    "function",
    [swap, shift, custom_op, several_outs, out_sets_the_dtype, narrowing, strided, bits, draws_in_memory_order,
     reshaped_in_place],
)  # fmt: skip
def test_writes_match_eager(function):
    compare(function, matrices(), executors=["torch"])


def test_inputs_of_two_dtypes_overlap_at_changing_offsets():
    def function(numbers, raw):
        numbers.neg_()
        return raw + 1

    starts = iter([0, 0, 3, 3, 6, 6])

    def make():
        memory, start = torch.randn(6), next(starts)
        return memory[:4], memory.view(torch.uint8)[start : start + 9]

    compare(function, make, executors=["torch"])


@pytest.mark.parametrize(
    "make_norm",
    [
        torch.nn.BatchNorm1d,
        lambda channels: torch.nn.BatchNorm1d(channels, momentum=None, affine=False),
        lambda channels: torch.nn.BatchNorm1d(channels).bfloat16(),
        lambda channels: torch.nn.InstanceNorm1d(channels, track_running_stats=True),
    ],
)
def test_running_statistics(make_norm):
    eager = make_norm(3)
    compiled = sferic.compile(copy.deepcopy(eager), strict=True, executors=["torch"])
    for _ in range(3):
        x = (torch.randn(5, 3, 4) * torch.tensor([1e-4, 1, 100])[:, None]).to(eager.running_mean.dtype)
        assert_close(compiled(x), eager(x))
        assert_close(compiled.state_dict(), eager.state_dict())
    assert sferic.stats(compiled).hits == 2


def test_running_statistics_dont_spoil_an_earlier_backward():
    compiled = sferic.compile(torch.nn.BatchNorm1d(3), strict=True, executors=["torch"])
    first, second = compiled(torch.randn(4, 3)), compiled(torch.randn(4, 3))
    (first + second).sum().backward()
    assert_close(compiled.bias.grad, torch.full((3,), 8.0))
    assert sferic.stats(compiled).hits == 1


def test_outputs_that_simplify_merges_stay_distinct():
    def function(x):
        return x + 1, x + 1, x.clone(), x * 1, torch.arange(3), torch.arange(3)

    compiled = compare(function, matrices(1))
    x = torch.randn(4, 6)
    tensors = [x, *compiled(x), *compiled(x)]
    assert len({tensor.data_ptr() for tensor in tensors}) == len(tensors)


@pytest.mark.parametrize("executor", ["torch", "cpu"])
def test_a_cache_is_written_without_a_copy(executor):
    def function(keys, stacked, position, row):
        keys.index_copy_(0, position, row * 2)
        stacked[1].index_copy_(0, position, row)
        stacked[0, 2:3] = row
        return keys.sum(0) + stacked.sum((0, 1))

    def make():
        return torch.randn(4096, 8), torch.randn(2, 4096, 8), torch.randint(4096, (1,)), torch.randn(1, 8)

    compiled = sferic.compile(function, strict=True, executors=[executor])
    compiled(*make())
    got = make()
    want = copy.deepcopy(got)
    with torch.profiler.profile(profile_memory=True) as profile:
        result = compiled(*got)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < got[0].nbytes / 8
    assert_close((result, got), (function(*want), want), rtol=1e-4, atol=1e-3)
    assert sferic.stats(compiled).hits == 1


@pytest.mark.parametrize("executor", ["torch", "cpu"])
def test_generation_writes_a_static_cache_in_place(executor):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50, eos_token_id=None, pad_token_id=0, **sizes)).eval()
    compiled = sferic.compile(model, strict=True, executors=[executor])
    prompt = torch.randint(1, 50, (1, 4))
    options = {"max_new_tokens": 5, "do_sample": False, "cache_implementation": "static", "disable_compile": True}
    assert torch.equal(compiled.generate(prompt, **options), model.generate(prompt, **options))
    assert sferic.stats(compiled).hits >= 3
    ops = [str(node.op) for node in sferic.graphs(compiled)["finish"].nodes if any(v.ndim for v in node.outputs)]
    assert (ops.count("aten.index_copy_"), ops.count("aten.copy_")) == (4, 0)


def test_an_update_rule_is_one_kernel_in_place():
    def step(weight, grad, momentum):
        with torch.no_grad():
            torch._foreach_mul_([momentum], 0.9)
            torch._foreach_add_([momentum], [grad])
            torch._foreach_maximum_([momentum], [grad])
            torch.minimum(momentum, grad + 1, out=momentum)
            weight.add_(momentum, alpha=-0.1)

    def make():
        return torch.randn(40, requires_grad=True), torch.randn(40), torch.randn(40)

    compiled = compare(step, make, executors=["cpu"])
    kernel, versions = sferic.graphs(compiled)["reinplace"].nodes
    assert (kernel.op.name, len(kernel.writes), versions.op.name) == ("region.fusion", 2, "memory.written")
    weight, grad, momentum = make()
    loss = weight.square().sum()
    compiled(weight, grad, momentum)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("executor", ["torch", "cpu"])
def test_a_write_through_data_advances_no_version(executor):
    def function(weight, grad):
        weight.data.add_(grad, alpha=-0.1)

    def make():
        return torch.randn(40, requires_grad=True), torch.randn(40)

    compiled = compare(function, make, executors=[executor])
    weight, grad = make()
    compiled(weight, grad)
    assert weight._version == 0
    assert (len(sferic.graphs(compiled)["finish"].nodes) == 1) == (executor == "cpu")


def test_a_write_to_an_input_that_was_also_set_aside_for_backward_advances_its_version():
    def function(x, weight):
        others = x[:, 1:]
        with torch.no_grad():
            x[:, 0] = 3
        others.sum(0)
        return weight.t()

    compiled = sferic.compile(function, strict=True, executors=["cpu"])
    for _ in range(2):
        x, weight = torch.randn(3, 2, requires_grad=True), torch.randn(2, 2, requires_grad=True)
        compiled(x, weight)
    assert x._version and x[:, 0].eq(3).all() and sferic.stats(compiled).hits == 1


def test_backward_sees_a_late_write_through_data():
    def function(x, weight):
        product = x * weight
        weight.data.neg_()
        return product.sum()

    compiled = sferic.compile(function, strict=True)
    compiled(torch.ones(3, requires_grad=True), torch.ones(3))
    x = torch.ones(3, requires_grad=True)
    compiled(x, torch.full((3,), 2.0)).backward()
    assert x.grad.tolist() == [-2, -2, -2] and sferic.stats(compiled).hits


def test_disjoint_views_share_a_version_counter():
    def function(counter, scale, weight):
        counter.add_(1)
        return (scale * weight).sum()

    compiled = sferic.compile(function, strict=True, executors=["torch"])
    for is_shared in (False, False, True, True):
        rows, weight = torch.randn(2, 3), torch.randn(3, requires_grad=True)
        compiled(rows[0] if is_shared else torch.zeros(3), rows[1], weight).backward()
        assert_close(weight.grad, rows[1])
    assert sferic.stats(compiled).hits == 2


def test_what_an_external_op_was_given_is_not_overwritten():
    def function(x):
        doubled = x * 2
        keep(doubled)
        return doubled + 1

    compiled = sferic.compile(function, strict=True)
    for x in torch.randn(2, 5):
        compiled(x)
        assert_close(kept.pop(), x * 2)
    assert sferic.stats(compiled).hits == 1


def test_a_failed_check_leaves_inputs_alone():
    def function(x, limit):
        x.add_(1)
        return x * 2 if limit.sum() > 0 else x * 3

    compiled = sferic.compile(function, strict=True)
    for sign in (1, 1, -1, -1, 1):
        x = torch.zeros(5)
        assert_close(compiled(x, torch.ones(2) * sign), torch.full((5,), 2.5 - sign / 2))
        assert_close(x, torch.ones(5))
    assert sferic.stats(compiled).hits == 3


def test_a_write_that_cant_be_expressed_names_its_line():
    def function(x):
        x.as_strided((2,), (2,)).add_(1)

    compiled = sferic.compile(function)
    x = torch.zeros(4)
    with pytest.warns(
        sferic.SfericWarning, match=rf"as_strided.*test_functionalization.py:{function.__code__.co_firstlineno + 1}"
    ):
        compiled(x)
    compiled(x)
    assert x.tolist() == [2, 0, 2, 0]
