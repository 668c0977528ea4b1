"""Whole decoding steps on CUDA tensors: how many launches they take, and that they get eager's results."""

import functools

import pytest
import torch

import sferic
from benchmarks.gpu import launches
from sferic.executors.triton import TritonExecutor
from tests.support import standin
from tests.support.gpu.graphs import Unbuilt, note_regions
from tests.support.gpu.targets import executor, needs_cuda

transformers = pytest.importorskip("transformers")
pytestmark = [needs_cuda, pytest.mark.filterwarnings("ignore::FutureWarning")]
slow = pytest.mark.slow
on_the_standin = pytest.mark.skipif(not standin.is_active(), reason="only the stand-in counts launches")
FAMILIES = {
    "llama": transformers.LlamaConfig,
    "qwen2": transformers.Qwen2Config,
    "qwen3": transformers.Qwen3Config,
    "gemma2": transformers.Gemma2Config,
    "gemma3": transformers.Gemma3TextConfig,
}


def config_of(family, layers, width, features):
    ids = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    sizes = {"vocab_size": 48, "hidden_size": width, "num_hidden_layers": layers, "initializer_range": 0.1, **ids}
    if family == "gpt2":
        return transformers.GPT2Config(n_head=width // features, **sizes)
    heads = {"num_attention_heads": width // features, "num_key_value_heads": width // features // 2}
    return FAMILIES[family](intermediate_size=2 * width, head_dim=features, **heads, **sizes)


def counted(config, is_static, kind=Unbuilt):
    compiler = functools.partial(sferic.compile, executors=[kind()], cuda_graphs=True, strict=True)
    with standin.without_numbers():
        step = launches.decoding(config, compiler, is_static)
        for _ in range(3 if is_static and "gemma" not in config.model_type else launches.WARM_UPS):
            step()
        return launches.count(step)


@on_the_standin
@pytest.mark.parametrize(
    ("is_static", "kind"), [(True, Unbuilt), pytest.param(False, TritonExecutor, marks=slow)], ids=["static", "growing"]
)
def test_a_step_of_llama_1b_takes_at_most_130_launches(is_static, kind):
    found = counted(transformers.LlamaConfig(**launches.LLAMA_1B), is_static, kind)
    assert 5 * 16 <= found.launches <= 130
    assert (found.graphs, found.direct) == (1, 2 if is_static else 3)  # the token, the logits, and the table of sizes
    assert found.copied < 10**4


@slow
@on_the_standin
@pytest.mark.parametrize("is_static", [True, False], ids=["static", "growing"])
@pytest.mark.parametrize(("family", "each"), [("gpt2", 6), ("qwen2", 6), ("qwen3", 7), ("gemma2", 7), ("gemma3", 8)])
def test_the_launches_of_other_families(family, each, is_static):
    found = counted(config_of(family, 4, 512, 64), is_static)
    assert found.graphs == 1
    assert found.launches <= 4 * (each + (not is_static)) + 6


@slow
@pytest.mark.parametrize("is_static", [True, False], ids=["static", "growing"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3", "gemma2"])
def test_replayed_steps_get_eagers_logits_and_cache(family, is_static, monkeypatch):
    regions, config = note_regions(monkeypatch), config_of(family, 2, 32, 16)
    model = transformers.AutoModelForCausalLM.from_config(config).cuda().eval()
    compiled = sferic.compile(model, executors=[executor("triton")], cuda_graphs=True, strict=True)
    make = functools.partial(transformers.StaticCache, max_cache_len=16) if is_static else transformers.DynamicCache
    caches, tokens = [make(config=config) for _ in range(2)], torch.randint(48, (2, 12)).cuda()
    with torch.no_grad():
        for cache in caches:
            model(input_ids=tokens[:, :3], past_key_values=cache)
        for token in tokens[:, 3:].T.contiguous()[:, :, None]:
            got, want = (
                f(input_ids=token, past_key_values=c).logits for f, c in zip((compiled, model), caches, strict=True)
            )
            torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    got, want = ([(layer.keys, layer.values) for layer in cache.layers] for cache in caches)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, check_stride=True)
    assert (len(regions[-1].table), regions[-1].table.replays >= 3) == (1, True)
