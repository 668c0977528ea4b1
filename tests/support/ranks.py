"""One of the two processes of the distributed tests: `python -m tests.support.ranks RANK FOLDER`.

It trains a plain and a compiled model side by side in each scenario, and writes down how each scenario ended.
"""

import copy
import datetime
import json
import sys
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import sferic
from sferic.transforms.autograd import pieces

WIDTH = 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.linear(self.norm(x)).tanh()


def twins(depth=2):
    torch.manual_seed(0)
    model = nn.Sequential(*[Block() for _ in range(depth)])
    return model, copy.deepcopy(model)


def train(model, steps=4):
    """The ranks get different data, and at the third step one of them gets a new shape."""
    generator = torch.Generator().manual_seed(dist.get_rank())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for step in range(steps):
        rows = 5 if step == 2 and dist.get_rank() else 4
        optimizer.zero_grad()
        losses.append(model(torch.randn(rows, WIDTH, generator=generator)).square().mean())
        losses[-1].backward()
        optimizer.step()
    return losses, [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


def assert_served(*compiled):
    for stats in map(sferic.stats, compiled):
        assert stats.hits and not stats.fallbacks, stats


def assert_children_served(wrapper):
    """The wrapper's own Python can't be recorded, but what it wraps is compiled."""
    result = wrapper(torch.randn(4, WIDTH))
    nodes = [result.grad_fn]
    for node in nodes:
        nodes += [earlier for earlier, _ in node.next_functions if earlier is not None]
    result.sum().backward()
    assert "CompiledBackward" in [node.name() for node in nodes]


def ddp_around_a_compiled_model():
    plain, twin = twins()
    compiled = sferic.compile(twin)
    assert_close(train(DistributedDataParallel(compiled)), train(DistributedDataParallel(plain)))
    assert_served(compiled)


def compiling_a_ddp_model():
    plain, twin = twins()
    compiled = sferic.compile(DistributedDataParallel(twin), executors=["torch"])
    with warnings.catch_warnings(action="ignore"):
        assert_close(train(compiled), train(DistributedDataParallel(plain)))
    assert_children_served(compiled)


def ddp_reduces_while_backward_runs():
    before, pieces.PART_BYTES = pieces.PART_BYTES, 2 * 4 * WIDTH * WIDTH
    model = sferic.compile(twins(4)[0], executors=["torch"])
    parallel = DistributedDataParallel(model, bucket_cap_mb=pieces.PART_BYTES / 2**20)
    events = []

    def reduce(group, bucket):
        events.append("reduce")
        return allreduce_hook(group, bucket)

    parallel.register_comm_hook(None, reduce)
    for _ in range(3):
        x = torch.randn(4, WIDTH, requires_grad=True) * 2
        loss = parallel(x).sum()
        x.register_hook(lambda _: events.append("reached the input"))
        events.clear()
        loss.backward()
    pieces.PART_BYTES = before
    assert_served(model)
    assert events[0] == "reduce" and "reached the input" in events, events


def ddp_finds_unused_parameters():
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.idle = Block(), Block()

        def forward(self, x):
            self.idle(x)
            return self.used(x)

    torch.manual_seed(0)
    plain = Heads()
    compiled = sferic.compile(copy.deepcopy(plain), executors=["torch"])
    assert_close(*[train(DistributedDataParallel(model, find_unused_parameters=True)) for model in (compiled, plain)])
    assert_served(compiled)


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for block in model:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def fsdp_around_compiled_blocks():
    plain, twin = twins()
    blocks = [sferic.compile(block) for block in twin]
    assert_close(train(sharded(nn.Sequential(*blocks))), train(sharded(plain)))
    assert_served(*blocks)


def compiling_an_fsdp_model():
    plain, twin = twins()
    compiled = sferic.compile(sharded(twin), executors=["torch"])
    with warnings.catch_warnings(action="ignore"):
        assert_close(train(compiled), train(sharded(plain)))
    assert_children_served(compiled)


class SumOfRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        total = x.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx, grad):
        total = grad.clone()
        dist.all_reduce(total)
        return total


def collectives_keep_their_order():
    """Rank 0 runs compiled code against rank 1's eager code, so any change of order pairs the wrong tensors."""

    def function(x, w):
        unused, largest = x.detach() + 1, x.detach() * 2
        dist.all_reduce(unused)
        dist.all_reduce(largest, op=dist.ReduceOp.MAX)
        late, early = SumOfRanks.apply(x * w), SumOfRanks.apply(w.sin())
        dist.broadcast(largest, src=1)
        return early.cos() * largest, late.exp()

    compiled = sferic.compile(function, executors=["torch"], strict=True)
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        x, w = torch.randn(4), torch.randn(4, requires_grad=True)
        results = []
        for run in (function, function if dist.get_rank() else compiled):
            outputs = run(x, w)
            results.append((outputs, torch.autograd.grad(sum(map(torch.sum, outputs)), w)))
        assert_close(*results)
    if not dist.get_rank():
        assert_served(compiled)


SCENARIOS = [
    ddp_around_a_compiled_model,
    compiling_a_ddp_model,
    ddp_reduces_while_backward_runs,
    ddp_finds_unused_parameters,
    fsdp_around_compiled_blocks,
    compiling_an_fsdp_model,
    collectives_keep_their_order,
]


def main(rank, folder, scenarios):
    torch.set_num_threads(1)
    patience = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", patience, world_size=2, rank=rank)
    outcomes = {}
    for scenario in scenarios:
        try:
            scenario()
            outcomes[scenario.__name__] = "passed"
        except Exception:
            outcomes[scenario.__name__] = traceback.format_exc()
        Path(folder, f"{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], SCENARIOS)
