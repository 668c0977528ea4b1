"""A server's mix of requests to one model needs few traces."""

import random

import pytest
import torch
import transformers

import sferic

KINDS = {
    "greedy": {"do_sample": False},
    "sampled": {"do_sample": True, "top_k": 8, "temperature": 0.8},
    "beams": {"do_sample": False, "num_beams": 3},
    "padded": {"do_sample": False},
    "static": {"do_sample": False, "cache_implementation": "static"},
}


def request(kind, draw):
    rows, length = draw.randint(2, 4) if kind == "padded" else 1, draw.randint(4, 24)
    ids, mask = torch.randint(3, 50, (rows, length)), torch.ones(rows, length, dtype=torch.int64)
    for row in range(1, rows):
        mask[row, : draw.randint(1, length - 2)] = 0
    return {"input_ids": ids * mask, "attention_mask": mask, "max_new_tokens": draw.randint(3, 6), **KINDS[kind]}


@pytest.mark.slow
def test_a_hundred_mixed_requests_take_at_most_ten_traces():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=50, num_key_value_heads=2, pad_token_id=0, eos_token_id=None, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    fast, draw = sferic.compile(model, executors=["torch"]), random.Random(0)
    for number in range(100):
        options = request(draw.choice(list(KINDS)), draw)
        torch.manual_seed(number)
        want = model.generate(**options)
        torch.manual_seed(number)
        assert fast.generate(**options).equal(want)
    stats = sferic.stats(fast)
    assert stats.traces <= 10 and not stats.fallbacks, sferic.explain(fast)
