"""Sizes and numbers turn symbolic once they are seen to change."""

import pytest
import torch
import transformers

import sferic
from tests.support.eager import assert_same, without_kernels


def scaled_tail(x, start, gain):
    return x[start:].reshape(-1, 1) * gain / x.shape[0]


@pytest.mark.parametrize(("dynamic", "traces"), [(None, 2), (True, 1), (False, 6)])
def test_the_policy(dynamic, traces):
    fast = without_kernels(scaled_tail, dynamic=dynamic, strict=True)
    for step in [*range(6), *range(6)]:
        args = torch.randn(9 + 2 * step), 2 + step, 0.5 + step
        assert_same(fast(*args), scaled_tail(*args))
    assert sferic.stats(fast).traces == traces


def test_only_what_changes_is_symbolic():
    fast = without_kernels(lambda x, shape: x.reshape(shape), strict=True)
    for rows in (2, 3, 4):
        assert fast(torch.ones(rows, 6), (rows, 2, 3)).shape == (rows, 2, 3)
    x = sferic.graphs(fast)["captured"].inputs[-1]
    assert [type(size) is int for size in x.shape] == [False, True]
    assert sferic.stats(fast).traces == 2


def test_sizes_zero_and_one_and_huge_ints_stay_right():
    def step(x, n):
        return x.squeeze(0), n * 2

    fast = without_kernels(step, strict=True)
    for rows, n in ((2, 1), (3, 2), (1, 3), (0, 4), (5, 2**70), (4, -7), (1, 0), (0, 9)):
        x = torch.randn(rows, 2)
        assert_same(fast(x, n), step(x, n))
    assert sferic.stats(fast).hits >= 3


def test_a_stride_that_changes_by_itself():
    fast = without_kernels(lambda x: x * 2, strict=True)
    for length in range(3, 9):
        x = torch.randn(2, length)[:, -2:]
        assert_same(fast(x), x * 2)
    assert sferic.stats(fast).traces == 2


def decoder_only():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, eos_token_id=None, **sizes))


def encoder_decoder():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=50, eos_token_id=None, **sizes))


@pytest.mark.parametrize(
    ("build", "settings"),
    [
        (decoder_only, {}),
        (decoder_only, {"do_sample": True}),
        (decoder_only, {"num_beams": 2}),
        (decoder_only, {"cache_implementation": "static"}),
        (encoder_decoder, {}),
    ],
)
def test_generation_takes_at_most_five_traces(build, settings):
    model = build().eval()
    fast = without_kernels(model, strict=True)
    for length in (5, 7, 11):
        ids, mask = torch.randint(3, 50, (2, length)), torch.ones(2, length, dtype=torch.long)
        mask[0, :2] = 0
        tokens = []
        for runner in (fast, model):
            torch.manual_seed(length)
            tokens.append(runner.generate(ids, attention_mask=mask, max_new_tokens=6, pad_token_id=0, **settings))
        assert torch.equal(*tokens)
    of_encoder = 2 * model.config.is_encoder_decoder
    assert sferic.stats(fast).traces <= 5 + of_encoder and sferic.stats(fast).hits >= 13


def test_a_string_that_is_only_passed_on_needs_no_variant(capsys):
    def step(x, name, mode, seen):
        print(f"request {name}")
        seen.append(name + "!")
        return {"name": name, mode: x.sin() if mode == "sin" else x}

    fast, got, want = without_kernels(step, strict=True), [], []
    for number in range(12):
        args = torch.randn(2), f"r{number}", ("sin", "none")[number % 2]
        assert_same((fast(*args, got), got, capsys.readouterr()), (step(*args, want), want, capsys.readouterr()))
    assert sferic.stats(fast).traces == 3
