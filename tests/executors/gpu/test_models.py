"""Small GPT-2, Llama and ViT models through the headline call, on CUDA tensors."""

import contextlib
import copy
import itertools

import pytest
import torch
from torch.testing import assert_close

import sferic
from sferic.executors import nvfuser, triton
from sferic.executors.triton import decoding
from tests.support.gpu.graphs import note_regions
from tests.support.gpu.targets import executor, needs_cuda

pytestmark = needs_cuda
slow = pytest.mark.slow
VOCABULARY = 50


@pytest.fixture
def regions(monkeypatch):
    return note_regions(monkeypatch)


def model_of(name, layers=2):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": layers, "num_attention_heads": 2, "initializer_range": 0.2}
    text = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None, "pad_token_id": 0, **sizes}
    match name:
        case "gpt2":
            model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_positions=64, **text))
        case "llama":
            config = transformers.LlamaConfig(intermediate_size=48, num_key_value_heads=1, **text)
            model = transformers.LlamaForCausalLM(config)
        case "vit":
            config = transformers.ViTConfig(intermediate_size=48, image_size=12, patch_size=4, num_labels=5, **sizes)
            config.problem_type = "single_label_classification"
            model = transformers.ViTForImageClassification(config)
    return model.cuda()


def batch_for(name, is_padded=False):
    if name == "vit":
        return {"pixel_values": torch.randn(2, 3, 12, 12).cuda(), "labels": torch.randint(5, (2,)).cuda()}
    ids, mask = torch.randint(1, VOCABULARY, (2, 8)).cuda(), torch.ones(2, 8, dtype=torch.long).cuda()
    mask[0, -2:] = 0
    return {"input_ids": ids, "labels": ids, "use_cache": False} | ({"attention_mask": mask} if is_padded else {})


@contextlib.contextmanager
def headline(model):
    """The compiled model, which must never fall back."""
    executor("triton")
    is_missing = nvfuser.executor.unavailable()
    with pytest.warns(sferic.SfericWarning, match="nvfuser") if is_missing else contextlib.nullcontext([]) as caught:
        compiled = sferic.compile(model, executors=[nvfuser, triton], cuda_graphs=True)
        yield compiled
    messages = [str(warning.message) for warning in caught if warning.category is sferic.SfericWarning]
    assert len(messages) == bool(is_missing), messages
    assert not sferic.stats(compiled).fallbacks
    stages = sferic.graphs(compiled)
    assert any(node.executor in ("nvfuser", "triton") for name in stages for node in stages[name].walk())


def train(model, batches, dtype=None):
    """The loss of each step, and the last gradients."""
    torch.manual_seed(1)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5), []
    for batch in batches:
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype, enabled=bool(dtype)):
            losses.append(model(**batch).loss)
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach(), torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def assert_trains_as_eager(model, batches, regions, dtype=None):
    want_losses, want_gradients = train(copy.deepcopy(model), batches, dtype)
    with headline(model) as compiled:
        losses, gradients = train(compiled, batches, dtype)
    tolerance = 0.05 if dtype else 1e-4
    assert_close(losses, want_losses, rtol=tolerance, atol=0)
    assert (gradients - want_gradients).norm() < 5 * tolerance * want_gradients.norm()
    assert sferic.stats(compiled).hits == len(batches) - 1
    assert len(regions) >= 2
    # One call traces and one warms up. Attention's backward warms up a call later, when its seed is on the device.
    assert min(region.table.replays for region in regions) >= len(batches) - 3


def test_gpt2_trains_for_five_steps_with_eagers_losses(regions):
    assert_trains_as_eager(model_of("gpt2"), [batch_for("gpt2") for _ in range(5)], regions)


@slow
@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=["float32", "autocast"])
@pytest.mark.parametrize("name", ["gpt2", "gpt2-padded", "llama", "llama-padded", "vit"])
def test_training(name, dtype, regions):
    name, _, padded = name.partition("-")
    assert_trains_as_eager(model_of(name), [batch_for(name, padded) for _ in range(4)], regions, dtype)


@pytest.mark.parametrize("dtype", [pytest.param(None, marks=slow), torch.bfloat16], ids=["float32", "autocast"])
@pytest.mark.parametrize("name", [pytest.param("gpt2", marks=slow), pytest.param("llama", marks=slow), "vit"])
def test_inference(name, dtype, regions):
    model, tolerance = model_of(name).eval(), 0.1 if dtype else 1e-4
    with headline(model) as compiled, torch.inference_mode(), torch.autocast("cuda", dtype, enabled=bool(dtype)):
        for _ in range(4):
            batch = batch_for(name)
            assert_close(compiled(**batch).logits, model(**batch).logits, rtol=tolerance, atol=tolerance)
    assert {region.table.replays for region in regions} == {2}


def generate(model, prompt, tokens, **options):
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=tokens, **options).tolist()


@pytest.mark.parametrize(
    ("name", "generates_products"),
    [("gpt2", False), pytest.param("gpt2", True, marks=slow), pytest.param("llama", True, marks=slow)],
)
def test_twenty_requests_with_a_static_cache_get_eagers_tokens_from_replays(
    name, generates_products, regions, monkeypatch
):
    if not generates_products:  # the interpreter takes a minute for so many
        monkeypatch.setattr(decoding, "covers", lambda node: False)
    model, tokens = model_of(name, layers=1).eval(), 8
    prompts = [torch.randint(1, VOCABULARY, (1, 3 + at % 3)).cuda() for at in range(20)]
    want = [generate(model, prompt, tokens, cache_implementation="static", disable_compile=True) for prompt in prompts]
    got, replayed = [], []

    def note_replays(ids, scores):
        counts.append(sum(region.table.replays for region in regions))
        return scores

    with headline(model) as compiled:
        for prompt in prompts:
            counts = []  # after the prompt, then after each decoding step
            got.append(
                generate(compiled, prompt, tokens, cache_implementation="static", logits_processor=[note_replays])
            )
            replayed += [after > before for before, after in itertools.pairwise(counts)]
    assert got == want
    assert len(replayed) == len(prompts) * (tokens - 1)
    print(f"{sum(replayed)} of {len(replayed)} decoding steps were replayed")
    assert sum(replayed) >= 0.9 * len(replayed)


@slow
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_sampling_with_a_growing_cache(name):
    def sample(model):
        torch.manual_seed(2)
        return [generate(model, prompt, 6, do_sample=True) for _ in range(3)]

    model, prompt = model_of(name).eval(), torch.randint(1, VOCABULARY, (2, 4)).cuda()
    with headline(model) as compiled:
        assert sample(compiled) == sample(model)
