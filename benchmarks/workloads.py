"""What the benchmarks run: fused kernels, models with random weights, whole training steps, and one tiny call."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F


@dataclass
class Workload:
    """`target` is what gets compiled. `step(f)` does one unit of work with `f`: the target, or its compiled form."""

    target: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    training: bool = False
    weight_reads: int = 1  # how often a step must read the weights
    tolerance: float = 2e-3  # of a result's norm
    _upstream: torch.Tensor | None = None

    def __post_init__(self) -> None:
        if isinstance(self.target, torch.nn.Module):
            self.target.train(self.training)

    @property
    def weights(self) -> list[torch.Tensor]:
        owner = getattr(self.target, "__self__", self.target)
        return list(owner.parameters()) if isinstance(owner, torch.nn.Module) else []

    @property
    def inputs(self) -> list[torch.Tensor]:
        return [x for x in (*self.args, *self.kwargs.values()) if isinstance(x, torch.Tensor)]

    def forward(self, f: Callable[..., Any]) -> torch.Tensor:
        result = f(*self.args, **self.kwargs)
        return result if isinstance(result, torch.Tensor) else result[0]

    def step(self, f: Callable[..., Any]) -> tuple[torch.Tensor, ...]:
        with torch.set_grad_enabled(self.training):
            result = self.forward(f)
        if not self.training:
            return (result,)
        if self._upstream is None:
            self._upstream = torch.randn_like(result)
        leaves = [x for x in self.weights + self.inputs if x.requires_grad]
        return result.detach(), *torch.autograd.grad(result, leaves, self._upstream, materialize_grads=True)

    def outcome(self, f: Callable[..., Any]) -> tuple[torch.Tensor, ...]:
        """What must be the same for every contender."""
        return self.step(f)


class Generation(Workload):
    def generate(self, f: Callable[..., Any], **settings: Any) -> Any:
        model = self.target.__self__
        model.forward = f
        return model.generate(*self.args, max_new_tokens=self.weight_reads, do_sample=False, **settings)

    def step(self, f: Callable[..., Any]) -> tuple[torch.Tensor, ...]:
        return (self.generate(f),)

    def outcome(self, f: Callable[..., Any]) -> tuple[torch.Tensor, ...]:
        """Each step's logits. The tokens are forced, since rounding may break a near tie either way."""
        forced = {"prefix_allowed_tokens_fn": lambda _, so_far: [len(so_far)]}
        return self.generate(f, output_logits=True, return_dict_in_generate=True, **forced).logits


class WholeStep(Workload):
    """Forward, backward, clipping and AdamW in one function."""

    def __init__(self, model: torch.nn.Module, loss_of: Callable[[torch.nn.Module], torch.Tensor]) -> None:
        self.model, self.optimizer = model, (optimizer := torch.optim.AdamW(model.parameters(), 1e-4))

        def train() -> torch.Tensor:
            loss = loss_of(model)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        super().__init__(train, weight_reads=8)  # the update reads or writes each weight and its two moments

    @property
    def weights(self) -> list[torch.Tensor]:
        return list(self.model.parameters())

    def step(self, f: Callable[..., Any]) -> tuple[torch.Tensor, ...]:
        return (f(),)

    def outcome(self, f: Callable[..., Any]) -> tuple[torch.Tensor, ...]:
        """The loss and each weight's change. The step is then undone."""
        weights = [weight.detach() for weight in self.weights]
        state = [*weights, *(tensor for entry in self.optimizer.state.values() for tensor in entry.values())]
        before = [tensor.clone() for tensor in state]
        with torch.random.fork_rng():
            loss = f()
        changes = [weight - old for weight, old in zip(weights, before, strict=False)]
        for tensor, old in zip(state, before, strict=True):
            tensor.copy_(old)
        return loss, *changes


class BareCall(Workload):
    def step(self, f: Callable[..., Any]) -> tuple[torch.Tensor, ...]:
        return (f(*self.args),)


def bias_gelu(x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    h = x + bias
    return 0.5 * h * (1 + torch.tanh(0.7978845608 * (h + 0.044715 * h**3)))


def residual_rmsnorm(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    h = x + residual
    return weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6))


def masked_softmax(scores: torch.Tensor, allowed: torch.Tensor) -> torch.Tensor:
    return torch.softmax((scores * 0.125).masked_fill(~allowed, -torch.inf), -1)


def rotary(query: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    heads = query.transpose(1, 2)
    first, second = heads.chunk(2, -1)
    return heads * cos + torch.cat([-second, first], -1) * sin


def capped_cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(30 * torch.tanh(logits / 30), labels)


def trainable(*shapes: tuple[int, ...]) -> tuple[torch.Tensor, ...]:
    return tuple(torch.randn(shape, requires_grad=True) for shape in shapes)


def llama(layers: int, vocabulary: int) -> torch.nn.Module:
    import transformers

    width = {"hidden_size": 384, "intermediate_size": 1024, "num_attention_heads": 6, "num_key_value_heads": 2}
    tokens = {"vocab_size": vocabulary, "eos_token_id": None, "pad_token_id": 0}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers, **width, **tokens))


def gpt2() -> torch.nn.Module:
    import transformers

    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0)
    tokens = {"vocab_size": 4096, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_embd=256, n_layer=4, n_head=4, **no_dropout, **tokens)
    )


def language_training(model: torch.nn.Module) -> Workload:
    ids = torch.randint(4096, (4, 128))
    return Workload(model, kwargs={"input_ids": ids, "labels": ids, "use_cache": False}, training=True)


def clip_text() -> Workload:
    import transformers

    model = transformers.CLIPTextModel(transformers.CLIPTextConfig(num_hidden_layers=6))
    return Workload(model, kwargs={"input_ids": torch.randint(49408, (2, 77))})


def vit() -> Workload:
    import torchvision

    model = torchvision.models.VisionTransformer(224, 16, num_layers=6, num_heads=6, hidden_dim=384, mlp_dim=1536)
    torch.nn.init.normal_(model.heads.head.weight, std=0.02)  # it starts at zero, which would hide any error
    return Workload(model, (torch.randn(2, 3, 224, 224),))


def resnet18() -> Workload:
    import torchvision

    return Workload(torchvision.models.resnet18(), (torch.randn(4, 3, 224, 224),))


def unet() -> Workload:
    import diffusers

    blocks = {
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        "block_out_channels": (64, 128),
    }
    model = diffusers.UNet2DConditionModel(sample_size=32, layers_per_block=1, cross_attention_dim=128, **blocks)
    return Workload(model, (torch.randn(2, 4, 32, 32), torch.tensor(10), torch.randn(2, 77, 128)))


def minilm() -> Workload:
    """The shapes of all-MiniLM-L6-v2, on a padded batch."""
    import transformers

    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 12}
    lengths = torch.linspace(32, 96, 16).unsqueeze(1)
    batch = {"input_ids": torch.randint(30522, (16, 96)), "attention_mask": (torch.arange(96) < lengths).long()}
    return Workload(transformers.BertModel(transformers.BertConfig(**sizes)), kwargs=batch)


def whisper_encoder() -> Workload:
    """The shapes of whisper-tiny, on 30 seconds of sound."""
    import transformers

    config = transformers.WhisperConfig(d_model=384, encoder_layers=4, encoder_attention_heads=6, encoder_ffn_dim=1536)
    return Workload(transformers.WhisperModel(config).encoder, (torch.randn(1, 80, 3000),))


def regnet() -> Workload:
    import torchvision

    return Workload(torchvision.models.regnet_y_800mf(), (torch.randn(4, 3, 224, 224),))


def resnet34_training() -> Workload:
    """Batch norms of few elements magnify rounding, and a ReLU that flips moves the gradients."""
    import torchvision

    model = torchvision.models.resnet34(num_classes=10)
    return Workload(model, (torch.randn(8, 3, 96, 96),), training=True, tolerance=5e-2)


class GruTagger(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = torch.nn.Embedding(5000, 128)
        self.gru = torch.nn.GRU(128, 256, num_layers=2, batch_first=True)
        self.tags = torch.nn.Linear(256, 20)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        states, _ = self.gru(self.words(ids))
        return F.log_softmax(self.tags(states), -1)


def smollm(dtype: torch.dtype) -> torch.nn.Module:
    """The shapes of SmolLM2-135M."""
    import transformers

    width = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    tokens = {"vocab_size": 49152, "tie_word_embeddings": True, "eos_token_id": None, "pad_token_id": 0}
    config = transformers.LlamaConfig(num_hidden_layers=30, **width, **tokens)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def prompt(length: int) -> tuple[torch.Tensor]:
    return (torch.randint(1, 8192, (1, length)),)


def llama_step() -> Workload:
    ids = torch.randint(4096, (2, 32))
    return WholeStep(llama(4, 4096), lambda model: model(input_ids=ids, labels=ids, use_cache=False).loss)


def burgers_residual(model: torch.nn.Module) -> torch.Tensor:
    """How far the network is from solving Burgers' equation, at random points of space and time."""
    points = torch.rand(4096, 2, requires_grad=True)
    u = model(points)[:, 0]
    u_x, u_t = torch.autograd.grad(u.sum(), points, create_graph=True)[0].unbind(1)
    u_xx = torch.autograd.grad(u_x.sum(), points, create_graph=True)[0][:, 0]
    return (u_t + u * u_x - 0.01 * u_xx).square().mean()


def burgers_step() -> Workload:
    model = torch.nn.Sequential()
    for inputs in (2, 32, 32, 32):
        model.extend([torch.nn.Linear(inputs, 32), torch.nn.Tanh()])
    return WholeStep(model.append(torch.nn.Linear(32, 1)), burgers_residual)


KERNELS: dict[str, Callable[[], Workload]] = {
    "bias_gelu_train": lambda: Workload(bias_gelu, trainable((1024, 3072), (3072,)), training=True),
    "residual_rmsnorm_train": lambda: Workload(
        residual_rmsnorm, trainable((2048, 1024), (2048, 1024), (1024,)), training=True
    ),
    "masked_softmax_infer": lambda: Workload(
        masked_softmax, (torch.randn(4, 12, 256, 256), torch.ones(256, 256, dtype=torch.bool).tril())
    ),
    "rotary_infer": lambda: Workload(rotary, (torch.randn(4, 512, 16, 64), torch.randn(512, 64), torch.randn(512, 64))),
    "cross_entropy_train": lambda: Workload(
        capped_cross_entropy, (*trainable((256, 16000)), torch.randint(16000, (256,))), training=True
    ),
}
MODELS: dict[str, Callable[[], Workload]] = {
    "gpt2_train": lambda: language_training(gpt2()),
    "llama_train": lambda: language_training(llama(4, 4096)),
    "llama_generate": lambda: Generation(llama(8, 8192).eval().forward, prompt(16), weight_reads=32),
    "clip_text_infer": clip_text,
    "vit_infer": vit,
    "resnet18_infer": resnet18,
    "unet_infer": unet,
    "minilm_embed": minilm,
    "whisper_encode": whisper_encoder,
    "regnet_infer": regnet,
    "resnet_train": resnet34_training,
    "gru_train": lambda: Workload(GruTagger(), (torch.randint(5000, (32, 40)),), training=True),
    "smollm_generate_bf16": lambda: Generation(
        smollm(torch.bfloat16).forward, prompt(48), weight_reads=16, tolerance=0.1
    ),
    "smollm_prompt_bf16": lambda: Workload(smollm(torch.bfloat16), prompt(128), {"logits_to_keep": 1}, tolerance=0.1),
    "llama_whole_step": llama_step,
    "burgers_whole_step": burgers_step,
}
WORKLOADS = {
    **KERNELS,
    **MODELS,
    "tiny_call": lambda: BareCall(lambda a, b: torch.relu(a * b + 1) - a.sin(), (torch.randn(16), torch.randn(16))),
}
