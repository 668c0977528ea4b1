"""A small Llama, and the ways to spread it over a mesh."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

WORDS, WIDTH, HEAD = 22, 16, 4


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def rotated(x):
    angles = torch.arange(x.shape[2])[:, None] * 100 ** -torch.linspace(0, 1, HEAD // 2)
    first, second = x.chunk(2, -1)
    return torch.cat([first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        q, k, v = (layer(x).unflatten(2, (-1, HEAD)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = linear(WIDTH, 24), linear(WIDTH, 24), nn.Linear(24, WIDTH)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(WIDTH), Attention()
        self.mlp_norm, self.mlp = nn.RMSNorm(WIDTH), FeedForward()

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Llama(nn.Module):
    def __init__(self, depth=1):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.blocks = nn.Embedding(WORDS, WIDTH), nn.Sequential(*[Block() for _ in range(depth)])
        self.norm, self.head = nn.RMSNorm(WIDTH), linear(WIDTH, WORDS)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embedding(tokens))))


def tensor_parallel(model, mesh, by_sequence=False):
    """With `by_sequence`, the norms see a part of each sequence, and the logits stay sharded for `loss_parallel`."""
    between = Shard(1) if by_sequence else Replicate()
    block = {name: ColwiseParallel() for name in ("attention.q", "attention.k", "attention.v", "mlp.gate", "mlp.up")}
    block |= {name: RowwiseParallel(output_layouts=between) for name in ("attention.out", "mlp.down")}
    ends = {"embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=between)}
    ends["head"] = ColwiseParallel(output_layouts=Replicate())
    if by_sequence:
        for name in ("attention", "mlp"):
            block[f"{name}_norm"] = SequenceParallel()
            block[name] = PrepareModuleInput(input_layouts=between, desired_input_layouts=Replicate())
        ends |= {"norm": SequenceParallel(), "head": ColwiseParallel(input_layouts=between, use_local_output=False)}
    for each in model.blocks:
        parallelize_module(each, mesh, block)
    return parallelize_module(model, mesh, ends)


def fully_sharded(model, mesh):
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)
