"""Torch's global state and a tensor's own attributes are guarded, replayed or refused: never frozen."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import sferic
from tests.support.eager import assert_call_matches, falls_back, serves, splits, without_kernels


def thrice(function, *args, tolerance=None):
    compiled = without_kernels(function)
    for _ in range(3):
        assert_call_matches(function, compiled, *args, tolerance=tolerance)
    assert sferic.stats(compiled).hits == 2
    return compiled


@pytest.mark.parametrize(
    "context",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: torch.autocast("cpu", torch.float16),
        lambda: sdpa_kernel(SDPBackend.MATH),
    ],
)
def test_state_that_the_caller_sets_is_guarded(context):
    def function(x):
        asked = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.backends.cuda.flash_sdp_enabled()
        return x @ x, asked

    x = torch.randn(2, 2, requires_grad=True)
    compiled = thrice(function, x)
    with context():
        for _ in range(2):
            assert_close(compiled(x), function(x))
    assert sferic.stats(compiled).hits == 3


def test_the_default_dtype_and_device_are_guarded():
    def function():
        return F.relu(torch.ones(2)) + torch.tensor(1.5)

    compiled = thrice(function)
    with torch.device("meta"):
        assert compiled().is_meta and compiled().is_meta
    torch.set_default_dtype(torch.float64)
    try:
        assert compiled().dtype == compiled().dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert sferic.stats(compiled).hits == 4


def test_state_that_the_function_leaves_is_replayed():
    def function(x):
        torch.set_grad_enabled(False)
        return x * 2

    compiled = without_kernels(function)
    for _ in range(3):
        with torch.enable_grad():
            assert not compiled(torch.ones(1, requires_grad=True)).requires_grad and not torch.is_grad_enabled()
    assert sferic.stats(compiled).hits == 2


def test_contexts_inside_the_function():
    def function(x):
        with torch.autocast("cpu"), torch.profiler.record_function("rough"):
            rough = x @ x
        with torch.inference_mode():
            frozen = x.exp()
        with torch.no_grad(), torch.enable_grad():
            return rough, frozen, x.sin()

    x = torch.randint(-8, 9, (2, 2)) / 4  # bfloat16 holds their products
    thrice(function, x.requires_grad_(), tolerance=2**-7)  # but it rounds the gradient


def test_the_attention_kernel_that_the_function_chooses_is_kept():
    def function(x):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(x, x, x)

    graph = sferic.graphs(thrice(function, torch.randn(1, 1, 3, 4)))["captured"]
    assert "attention_math" in str(graph)


def test_a_dispatch_mode_sees_every_op():
    compiled, x = without_kernels(lambda x: x @ x), torch.ones(4, 4)
    compiled(x)
    with FlopCounterMode(display=False) as counter, pytest.warns(sferic.SfericWarning, match="dispatch mode"):
        compiled(x)
    assert counter.get_total_flops() == 128


def test_seeding_is_part_of_the_graph():
    def function(x, seed):
        before = torch.rand(2)
        torch.manual_seed(seed)
        private = torch.Generator().manual_seed(seed + 1)
        return before + torch.rand(2) + x, torch.randn(2, generator=private)

    serves(function, [(torch.zeros(2), seed) for seed in range(5)], traces=2)


def test_an_outside_generator_advances_once_even_when_a_check_fails():
    def function(x, generator):
        noise = torch.rand(2, generator=generator)
        return noise if x.sum() > 0 else -noise

    compiled, ours, theirs = (
        without_kernels(function),
        torch.Generator().manual_seed(1),
        torch.Generator().manual_seed(1),
    )
    for sign in (1.0, 1.0, -1.0, 1.0, -1.0):
        assert_close(compiled(torch.tensor(sign), ours), function(torch.tensor(sign), theirs))
    assert sferic.stats(compiled).hits == 3


def test_grad_and_data_of_outside_tensors():
    def step(weight):
        if weight.grad is not None:
            weight.data -= 0.5 * weight.grad
            weight.grad = None

    compiled, want, got = without_kernels(step), torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    for call in range(6):
        for function, weight in ((step, want), (compiled, got)):
            if call % 3:
                weight.square().sum().backward()
            function(weight)
        assert torch.equal(got, want) and got.grad is None
    assert sferic.stats(compiled).hits == 4


def test_a_write_through_data_advances_no_version():
    def function(x, weight):
        weight.data.clamp_(-0.5, 0.5)
        return (x * weight).sin().sum()

    compiled, grads = without_kernels(function), []
    for run in (function, compiled):
        x, weight = torch.ones(3, requires_grad=True), torch.tensor([-1.0, 0.25, 1.0], requires_grad=True)
        (run(x, weight) + run(x, weight) + run(x, weight)).backward()
        grads.append((x.grad, weight.grad, weight))
    assert_close(*grads)
    assert sferic.stats(compiled).hits == 2


def test_an_argument_that_an_op_does_not_differentiate_gets_no_gradient():
    compiled = without_kernels(lambda x, target: F.hinge_embedding_loss(x, target))
    for _ in range(2):
        x, target = torch.randn(3, requires_grad=True), torch.ones(3, requires_grad=True)
        compiled(x, target).backward()
        assert x.grad is not None and target.grad is None
    assert sferic.stats(compiled).hits == 1


def test_a_view_of_a_trainable_tensor_is_written_with_grad_mode_off():
    def function(x):
        y = x * 2
        with torch.no_grad():
            y[1:] += 1
        return y

    thrice(function, torch.randn(3, requires_grad=True))


def test_clipping_and_a_foreach_optimizer():
    def step(net, optimizer):
        nn.utils.clip_grad_norm_(net.parameters(), 0.1, foreach=True)
        optimizer.step()

    want, compiled = nn.Linear(3, 2), without_kernels(step)
    got = copy.deepcopy(want)
    runs = [(f, net, torch.optim.Adam(net.parameters(), foreach=True)) for f, net in ((step, want), (compiled, got))]
    for _ in range(5):
        x = torch.randn(4, 3)
        for function, net, optimizer in runs:
            optimizer.zero_grad()
            net(x).square().sum().backward()
            function(net, optimizer)
    assert_close(got.state_dict(), want.state_dict())
    assert sferic.stats(compiled).hits >= 3


def test_a_tensor_whose_type_alone_is_read_is_guarded():
    calls = [(torch.ones(2), torch.ones(1, dtype=dtype)) for dtype in (torch.half, torch.half, torch.int8, torch.int8)]
    serves(lambda x, like: (x.to(like), torch.is_floating_point(like)), calls, traces=2)


def test_a_module_may_be_made_inside_once_dynamo_has_run():
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    layers = nn.Sequential(nn.Tanh(), nn.ReLU())
    thrice(lambda x: layers[:1](x), torch.randn(2))


def test_a_function_that_dynamo_is_told_to_skip_is_opaque():
    skipped = torch.compiler.disable(lambda x: x.sin())
    splits(lambda x: skipped(x) + 1, "marked", torch.randn(2))


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_a_leaf_that_the_function_makes_and_keeps_to_itself(reentrant):
    layer = nn.Linear(2, 2)

    def function(x):
        hidden = x[None]
        hidden.requires_grad = True
        hidden = hidden.sin() * torch.ones(2, requires_grad=True)
        return layer(hidden) if reentrant is None else checkpoint(layer, hidden, use_reentrant=reentrant)

    compiled = without_kernels(function)
    for _ in range(3):
        x, grads = torch.randn(2), []
        for run in (function, compiled):
            layer.zero_grad()
            run(x).square().sum().backward()
            grads.append(layer.weight.grad)
        assert_close(*grads)
    assert sferic.stats(compiled).hits == 2


def rebinds_data(x):
    x.requires_grad_().data = x.data.double()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (rebinds_data, "`data` is set"),
        (lambda x: torch.get_rng_state().sum() + x, "get_state"),
    ],
)
def test_what_no_graph_can_say_is_opaque(function, reason):
    splits(function, reason, torch.randn(2))


def test_reading_a_version_falls_back():
    falls_back(lambda x: (x * 2)._version, "`_version` is read", torch.randn(2))


@pytest.fixture
def lone_process():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_collectives_are_nodes_in_their_order(lone_process):
    def function(x):
        total, parts, whole = x * dist.get_world_size(), [torch.empty_like(x)], torch.empty_like(x)
        dist.all_reduce(total, op=dist.ReduceOp.MAX)
        dist.barrier()
        dist.all_gather(parts, total + 1)
        dist.all_gather_into_tensor(whole, parts[0] * 2, group=dist.group.WORLD)
        dist.broadcast(x, src=0)
        return whole

    compiled = serves(function, [torch.randn(n) for n in (2, 3, 4)], traces=2)
    nodes = [node for node in sferic.graphs(compiled)["finish"].nodes if node.op.name == "distributed.collective"]
    assert [node.args[0] for node in nodes] == [
        "all_reduce",
        "barrier",
        "all_gather",
        "all_gather_into_tensor",
        "broadcast",
    ]


def test_a_collective_may_write_to_what_backward_reads(lone_process):
    def function(x, weight):
        y = x @ weight
        dist.all_reduce(y)
        return y.tanh()

    def after_saving(x):
        y = x.exp()
        dist.all_reduce(y)
        return y

    serves(function, [tuple(torch.randn(2, 2, requires_grad=True) for _ in range(2)) for _ in range(3)], traces=1)
    falls_back(after_saving, "a write through", torch.randn(2, requires_grad=True))


def test_a_check_after_a_collective_splits_the_function(lone_process):
    def function(x):
        dist.all_reduce(x)
        return x + 1 if x.sum() > 0 else x

    splits(function, "can't be undone", torch.ones(2))
