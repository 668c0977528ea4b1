"""Real models, whose sizes change from call to call, need few traces."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

import sferic
from tests.support.eager import without_kernels

SMALL = {"vocab_size": 60, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
DECODER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, **SMALL}


def decoder():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_key_value_heads=1, **DECODER))


def translator():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(decoder_start_token_id=0, **sizes, **SMALL))


@pytest.mark.parametrize(
    ("build", "rows", "settings"),
    [
        (decoder, 1, {"do_sample": True}),
        (decoder, 2, {"num_beams": 2}),
        (decoder, 1, {"cache_implementation": "static"}),
        (translator, 1, {}),
    ],
)
def test_generation_gives_eagers_tokens(build, rows, settings):
    model = build().eval()
    compiled = without_kernels(model)
    for length in (5, 9, 7):
        ids, mask = torch.randint(3, 60, (rows, length)), torch.ones(rows, length, dtype=torch.long)
        mask[1:, :2] = 0
        tokens = []
        for run in (model, compiled):
            torch.manual_seed(length)
            tokens.append(run.generate(ids, attention_mask=mask, max_new_tokens=6, **settings))
        assert torch.equal(*tokens)
    stats, of_encoder = sferic.stats(compiled), 2 * model.config.is_encoder_decoder
    assert stats.traces <= 5 + of_encoder and stats.hits >= 13 and not stats.fallbacks, sferic.explain(compiled)


def test_training_over_fifty_lengths():
    model = decoder()
    twin = copy.deepcopy(model)
    compiled = without_kernels(twin)
    for length in (2 + torch.randperm(50)).tolist():
        ids = torch.randint(3, 60, (2, length))
        for run in (model, compiled):
            run.zero_grad()
            run(ids, labels=ids, use_cache=False).loss.backward()
        assert_close(*([p.grad for p in net.parameters()] for net in (twin, model)), rtol=1e-3, atol=1e-5)
    assert sferic.stats(compiled).traces == 2 and sferic.stats(compiled).hits == 48
