"""Train a small Llama on several processes, eagerly and compiled, and print both losses.

torchrun --nproc-per-node 2 examples/distributed.py [tensor] [fsdp] [ddp]
"""

import os
import sys
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import sferic

WORDS, WIDTH, HEAD, LAYERS, STEPS = 256, 128, 16, 2, 8


def rotate(x: torch.Tensor) -> torch.Tensor:
    frequencies = 10000 ** -torch.linspace(0, 1, HEAD // 2, device=x.device)
    angles = torch.arange(x.shape[2], device=x.device)[:, None] * frequencies
    first, second = x.chunk(2, -1)
    return torch.cat([first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(WIDTH, 3 * WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = self.attention_norm(x)
        q, k, v = (layer(h).unflatten(2, (-1, HEAD)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        h = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def llama(device: str) -> nn.Sequential:
    torch.manual_seed(0)
    blocks = [Block() for _ in range(LAYERS)]
    embedding, head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
    return nn.Sequential(embedding, *blocks, nn.RMSNorm(WIDTH), head).to(device)


def train(strategy: str, mesh: DeviceMesh, compile_: Callable) -> Iterator[float]:
    model = llama(mesh.device_type)
    if strategy == "tensor":
        plan = {name: ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
        for block in model[1 : 1 + LAYERS]:
            parallelize_module(block, mesh, plan | {"out": RowwiseParallel(), "down": RowwiseParallel()})
    elif strategy == "fsdp":
        # FSDP gathers a block's parameters in hooks around its forward, so compile what stands between them.
        for at in range(1, 1 + LAYERS):
            model[at] = fully_shard(compile_(model[at]), mesh=mesh)
        fully_shard(model, mesh=mesh)
    else:
        model = DistributedDataParallel(compile_(model))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=False)

    def update() -> None:
        if strategy != "tensor":  # torch can't take one norm of DTensors and plain tensors
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        update()
        return loss.detach()

    if strategy == "tensor":
        step = compile_(step)  # forward, backward, the update and their collectives are one graph
    else:
        update = compile_(update)
    torch.manual_seed(0 if strategy == "tensor" else dist.get_rank())
    for _ in range(STEPS):
        yield step((torch.randint(WORDS, (8, 1)) + torch.arange(33)).remainder(WORDS).to(mesh.device_type)).item()


def main(strategies: list[str]) -> None:
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    mesh = init_device_mesh("cuda" if torch.cuda.is_available() else "cpu", (dist.get_world_size(),))
    compiled = []

    def compile_(target: Callable) -> Callable:
        compiled.append(sferic.compile(target, strict=True))
        return compiled[-1]

    for strategy in strategies:
        losses = list(train(strategy, mesh, lambda target: target)), list(train(strategy, mesh, compile_))
        if dist.get_rank() == 0:
            for count, (eager, fast) in enumerate(zip(*losses, strict=True), start=1):
                print(f"{strategy} step {count}  eager {eager:.4f}  compiled {fast:.4f}")
            print(*map(sferic.stats, compiled), sep="\n")
        compiled.clear()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1:] or ["tensor", "fsdp"])
