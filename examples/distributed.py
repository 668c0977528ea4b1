"""Train a compiled model on several processes: `torchrun --nproc-per-node 2 examples/distributed.py [ddp|fsdp]`."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import sferic

WIDTH = 128


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(F.gelu(self.up(self.norm(x))))


def main(strategy: str = "ddp") -> None:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)
    blocks = [Block().to(device) for _ in range(4)]

    if strategy == "fsdp":
        # FSDP gathers a block's parameters in hooks around its forward, so compile what stands between them.
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        blocks = [fully_shard(sferic.compile(block), mesh=mesh) for block in blocks]
        compiled, model = blocks[0], fully_shard(nn.Sequential(*blocks), mesh=mesh)
    else:
        compiled = sferic.compile(nn.Sequential(*blocks))
        model = DistributedDataParallel(compiled)

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    torch.manual_seed(1 + dist.get_rank())
    for step in range(20):
        x = torch.randn(64, WIDTH, device=device)
        loss = F.mse_loss(model(x), x.sin())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and step % 5 == 4:
            print(f"step {step + 1:2}  loss {loss.item():.4f}")
    if dist.get_rank() == 0:
        print(sferic.stats(compiled))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
