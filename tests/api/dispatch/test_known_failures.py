"""Programs of the kinds on which other compilers have failed, with the default executors."""

import collections
import copy
import dataclasses

import torch
import transformers
from torch import nn

import sferic
from tests.support.eager import assert_same, served, without_kernels


def test_a_parent_that_asks_isinstance_still_passes_the_embedding():
    class Timed(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Linear(2, 3)

        def forward(self, x, time):
            return x * self.embed(time).sigmoid()

    def run(block, x, time):
        return block(x, time) if isinstance(block, Timed) else block(x)

    block = Timed()
    fast = sferic.compile(block, strict=True)
    for _ in range(3):
        x, time = torch.randn(4, 3), torch.randn(4, 2)
        assert_same(run(fast, x, time), run(block, x, time))
    assert sferic.stats(fast).hits == 2


def test_a_model_output_comes_back_whole():
    def encode(x):
        return transformers.modeling_outputs.BaseModelOutput(last_hidden_state=x.cos(), hidden_states=(x, x + 1))

    fast = sferic.compile(encode, strict=True)
    fast(torch.randn(3))
    x = torch.randn(3)
    got = served(fast, x)
    assert_same(got, encode(x))
    assert got.hidden_states is got["hidden_states"] and got[1][0] is x and got.attentions is None


def test_attention_asks_whether_a_tensor_is_nested():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True).eval()
    fast = without_kernels(layer, strict=True)
    for mode in (torch.no_grad, torch.enable_grad):
        with mode():
            fast(torch.randn(2, 3, 8))
            x = torch.randn(2, 3, 8)
            assert_same(served(fast, x), layer(x))


def test_a_function_with_no_inputs_gives_private_tensors():
    fast = sferic.compile(lambda: torch.arange(4.0).exp(), strict=True)
    results = []
    for _ in range(3):
        results.append(fast())
        assert_same(results[-1], torch.arange(4.0).exp())
        results[-1].neg_()
    assert_same(results, [-torch.arange(4.0).exp()] * 3)
    assert sferic.stats(fast).hits == 2


def test_buffers_that_are_rebound_or_dropped():
    class Stepper(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("steps", torch.zeros((), dtype=torch.long))
            self.register_buffer("warm_start", torch.ones(2))

        def forward(self, x):
            self.steps = self.steps + 1
            start, self.warm_start = self.warm_start, None
            return x * self.steps if start is None else start

    net = Stepper()
    fast = sferic.compile(copy.deepcopy(net), strict=True)
    for _ in range(5):
        x, before = torch.randn(2), fast.steps
        assert_same(fast(x), net(x))
        assert_same(dict(fast.state_dict()), dict(net.state_dict()))
        assert fast.steps is not before and fast.warm_start is None
    assert sferic.stats(fast).hits == 3


def test_a_write_is_seen_through_an_argument_that_starts_to_overlap():
    def step(target, source):
        target += 1
        return source * 2

    fast = without_kernels(step, strict=True)
    for start in (4, 4, 2, 2, 1, 4):
        got, want = torch.arange(8.0), torch.arange(8.0)
        assert_same((fast(got[:4], got[start : start + 4]), got), (step(want[:4], want[start : start + 4]), want))
    assert sferic.stats(fast).traces == 2


def test_a_dataclass_that_is_also_a_mapping():
    @dataclasses.dataclass
    class Scores(collections.OrderedDict):
        mean: torch.Tensor

        def __post_init__(self):
            self["mean"] = self.mean

    fast = without_kernels(lambda x: Scores(x.mean()), strict=True)
    fast(torch.ones(2, requires_grad=True))
    x = torch.randn(2, requires_grad=True)
    got = served(fast, x)
    got["mean"].backward()
    assert type(got) is Scores and got.mean is got["mean"] and x.grad.tolist() == [0.5, 0.5]


def test_caches_that_grow_or_are_written_in_place():
    def step(x, growing, fixed, position):
        growing["keys"] = torch.cat([growing["keys"], x[None]])
        fixed[position] = x
        return growing["keys"].sum(0) + fixed[: position + 1].mean(0)

    fast = without_kernels(step, strict=True)
    got, want = (({"keys": torch.zeros(2, 3)}, torch.zeros(9, 3)) for _ in range(2))
    for position in range(2, 8):
        x = torch.randn(3)
        assert_same((fast(x, *got, position), got), (step(x, *want, position), want))
    assert sferic.stats(fast).traces == 2


def test_a_while_loop_on_tensor_data():
    def halve(x):
        steps = 0
        while x.max() > 1:
            x, steps = x / 2, steps + 1
        return x, steps

    fast = without_kernels(halve, strict=True)
    for peak in (3.0, 0.5, 7.0, 3.5, 0.1, 6.0):
        x = torch.tensor([peak, 0.0])
        assert_same(fast(x), halve(x))
    assert sferic.stats(fast).traces == 3


def test_seeding_inside_the_function():
    def noise(seed):
        torch.manual_seed(seed)
        return torch.rand(2)

    fast = without_kernels(noise, strict=True)
    for seed in (1, 1, 2, 3, 1):
        assert_same((fast(seed), torch.rand(1)), (noise(seed), torch.rand(1)))
    assert sferic.stats(fast).hits == 3


def test_what_is_hidden_from_dynamo_leaves_the_rest_compiled():
    hidden = torch.compiler.disable(lambda x: x.sin())
    fast = without_kernels(lambda x: hidden(x) + 1, strict=True)
    fast(torch.ones(2)), fast(torch.ones(2))  # one call finds the opaque call, and one traces the segments
    assert_same(served(fast, torch.zeros(2)), torch.ones(2))
