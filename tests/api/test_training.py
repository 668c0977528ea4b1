"""Real architectures and optimizers, trained side by side with eager."""

import copy

import pytest
import torch
import torchvision
import transformers
from torch import nn
from torch.testing import assert_close

import sferic
from sferic.transforms.autograd import generic_ops
from tests.support.training import PLAIN, saved_bytes

SMALL = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 50}


def gpt2():
    config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=4, bos_token_id=1, eos_token_id=1)
    return transformers.GPT2LMHeadModel(config)


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_key_value_heads=2, **SMALL))


def checkpointed_llama():
    model = llama()
    model.gradient_checkpointing_enable()
    return model


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(**SMALL))


def language_loss(model):
    tokens = torch.randint(3, 50, (2, 12))
    return model(tokens, labels=tokens).loss


def convolutional():
    block = torchvision.models.resnet.BasicBlock(4, 4)
    block.relu = nn.SiLU()  # at a kink, rounding alone moves gradients
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.MaxPool2d(2), block, nn.GroupNorm(2, 4), nn.AdaptiveAvgPool2d(1))


def image_loss(model):
    return nn.functional.cross_entropy(model(torch.randn(4, 3, 10, 10)).flatten(1), torch.randint(4, (4,)))


@pytest.mark.parametrize(
    ("build", "loss_of", "options"),
    [
        (gpt2, language_loss, {"strict": True}),
        (llama, language_loss, PLAIN),
        (checkpointed_llama, language_loss, PLAIN),
        (bert, language_loss, PLAIN),
        (convolutional, image_loss, PLAIN),
    ],
)
def test_training_follows_eager_with_dropout_on_and_no_generic_rule(build, loss_of, options):
    plain = build().train()
    compiled = sferic.compile(copy.deepcopy(plain), **options)
    histories = []
    for model in (plain, compiled):
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        losses = []
        for _ in range(4):
            optimizer.zero_grad()
            losses.append(loss_of(model))
            losses[-1].backward()
            optimizer.step()
        histories.append((losses, model.state_dict()))
    assert_close(histories[1], histories[0], rtol=1e-3, atol=1e-4)
    assert sferic.stats(compiled).hits >= 2
    assert generic_ops(sferic.graphs(compiled)["autograd"]) == []


@pytest.mark.parametrize("build", [gpt2, llama])
def test_less_is_saved_than_in_eager(build):
    plain = build().train()
    compiled = sferic.compile(plain, **PLAIN)
    for _ in range(2):
        language_loss(compiled)
    assert saved_bytes(language_loss, compiled) <= 0.8 * saved_bytes(language_loss, plain)


@pytest.mark.parametrize(
    ("kind", "settings", "most_kernels"),
    [
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}, 1),
        (torch.optim.AdamW, {"amsgrad": True}, 1),
        (torch.optim.AdamW, {"foreach": True}, 2),  # it reads the step count between the moments and the update
    ],
)
def test_an_optimizer_step_is_fused_and_writes_in_place(kind, settings, most_kernels):
    plain = nn.Linear(8, 8, bias=False)
    twin = copy.deepcopy(plain)
    optimizers = [kind(net.parameters(), lr=0.1, **settings) for net in (plain, twin)]
    compiled = sferic.compile(optimizers[1].step, strict=True)
    for step in range(7):
        x = torch.randn(4, 8)
        for net, optimizer, update in zip((plain, twin), optimizers, (optimizers[0].step, compiled), strict=True):
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
            optimizer.zero_grad()
            net(x).square().mean().backward()
            update()
        assert_close(twin.weight, plain.weight)
    assert_close(optimizers[1].state_dict()["state"], optimizers[0].state_dict()["state"])
    assert sferic.stats(compiled).hits >= 3
    nodes = [node for node in sferic.graphs(compiled)["reinplace"].nodes if not node.aliases or node.writes]
    kernels = [node for node in nodes if any(out.is_tensor and out.shape == (8, 8) for out in node.outputs)]
    assert 1 <= len(kernels) <= most_kernels
    assert all(kernel.executor == "cpu" and len(kernel.writes) == len(kernel.outputs) for kernel in kernels)
