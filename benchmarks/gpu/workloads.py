"""The GPU's workloads, in bfloat16: five kernels far larger than the L2 cache, a training step, and decoding."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.workloads import Workload

DTYPE = torch.bfloat16


@dataclass
class Setting:
    device: str
    toy: bool = False

    def pick(self, full: Any, toy: Any) -> Any:
        return toy if self.toy else full

    def normal(self, *shape: int, grad: bool = False) -> torch.Tensor:
        return torch.randn(shape, dtype=DTYPE, device=self.device, requires_grad=grad)


class Decoding(Workload):
    """One token at a time into a static cache. The tokens are given, so that every contender does the same work."""

    def step(self, f: Callable[..., Any]) -> tuple[torch.Tensor, ...]:
        tokens, cache = self.args
        cache.reset()
        with torch.no_grad():
            for token in tokens:
                logits = f(input_ids=token, past_key_values=cache, use_cache=True).logits
        return (logits,)


def bias_gelu(setting: Setting) -> Workload:
    rows, width = setting.pick((32768, 4096), (8, 32))
    inputs = setting.normal(rows, width, grad=True), setting.normal(width, grad=True)
    return Workload(workloads.bias_gelu, inputs, training=True)


def residual_rmsnorm(setting: Setting) -> Workload:
    rows, width = setting.pick((32768, 4096), (8, 32))
    inputs = tuple(setting.normal(*shape, grad=True) for shape in ((rows, width), (rows, width), (width,)))
    return Workload(workloads.residual_rmsnorm, inputs, training=True)


def masked_softmax(setting: Setting) -> Workload:
    batch, heads, length = setting.pick((16, 16, 1024), (1, 2, 16))
    allowed = torch.ones(length, length, dtype=torch.bool, device=setting.device).tril()
    return Workload(workloads.masked_softmax, (setting.normal(batch, heads, length, length), allowed))


def rotary(setting: Setting) -> Workload:
    batch, length, heads, width = setting.pick((16, 4096, 32, 128), (1, 4, 2, 16))
    tables = setting.normal(length, width), setting.normal(length, width)
    return Workload(workloads.rotary, (setting.normal(batch, length, heads, width), *tables))


def cross_entropy(setting: Setting) -> Workload:
    rows, classes = setting.pick((8192, 32000), (4, 40))
    inputs = setting.normal(rows, classes, grad=True), torch.randint(classes, (rows,), device=setting.device)
    return Workload(workloads.capped_cross_entropy, inputs, training=True)


def gpt2_train(setting: Setting) -> Workload:
    import transformers

    sizes = setting.pick({}, {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 40})
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0)
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **no_dropout, **sizes)
    with torch.device(setting.device):
        model = transformers.GPT2LMHeadModel(config).to(DTYPE)
        ids = torch.randint(config.vocab_size, setting.pick((8, 512), (2, 4)))
    return Workload(model, kwargs={"input_ids": ids, "labels": ids, "use_cache": False}, training=True)


def llama_decode(setting: Setting) -> Workload:
    import transformers

    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    sizes = dict(zip(names, setting.pick((2048, 8192, 8, 32, 8), (16, 32, 1, 2, 1)), strict=True))
    config = transformers.LlamaConfig(vocab_size=setting.pick(32000, 40), **sizes)
    with torch.device(setting.device):
        model = transformers.LlamaForCausalLM(config).to(DTYPE)
        tokens = [torch.randint(config.vocab_size, (1, 1)) for _ in range(setting.pick(32, 2))]
    return Decoding(model, (tokens, transformers.StaticCache(config, max_cache_len=setting.pick(256, 8))))


# For a kernel, how many times a step must at least move a tensor of its first input's size.
WORKLOADS: dict[str, tuple[Callable[[Setting], Workload], int | None]] = {
    "bias_gelu_train": (bias_gelu, 5),
    "residual_rmsnorm_train": (residual_rmsnorm, 7),
    "masked_softmax_infer": (masked_softmax, 2),
    "rotary_infer": (rotary, 2),
    "cross_entropy_train": (cross_entropy, 3),
    "gpt2_train": (gpt2_train, None),
    "llama_decode": (llama_decode, None),
}
