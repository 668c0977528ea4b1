"""DTensors in one process, where no data moves. tests/support/dtensor_ranks.py has them in two."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import sferic
from tests.support.eager import assert_same, without_kernels
from tests.support.subclasses import unwrapped

dtensor = pytest.importorskip("torch.distributed.tensor")
parallel = pytest.importorskip("torch.distributed.tensor.parallel")


@pytest.fixture
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dtensor.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_a_parallel_block_trains_with_a_compiled_optimizer(mesh):
    def train(wrap):
        torch.manual_seed(0)
        block = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
        parallel.parallelize_module(block, mesh, {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()})
        optimizer = torch.optim.Adam(block.parameters())
        forward, step = wrap(block), wrap(optimizer.step)
        for count in range(1, 6):
            optimizer.param_groups[0]["lr"] = 0.1 / count
            optimizer.zero_grad()
            forward(torch.randn(3, 4)).square().sum().backward()
            step()
        return [forward, step], unwrapped([(each, each.grad) for each in block.parameters()])

    compiled, got = train(lambda function: without_kernels(function, strict=True))
    assert_same(got, train(lambda function: function)[1])
    assert [sferic.stats(each).hits for each in compiled] == [4, 3]


def test_other_placements_get_another_variant(mesh):
    def function(x):
        return x.T * mesh.size(), x.placements[0].is_shard(), x.device_mesh is mesh

    fast = without_kernels(function, strict=True)
    for placement in [dtensor.Shard(0), dtensor.Replicate(), dtensor.Shard(1)] * 2:
        x = dtensor.distribute_tensor(torch.randn(3, 3), mesh, [placement])
        assert_same(unwrapped(fast(x)), unwrapped(function(x)))
    assert sferic.stats(fast).hits == 3


def test_a_write_that_a_local_view_would_see_runs_eagerly(mesh):
    def function(x):
        local = x.to_local()
        with torch.no_grad():
            x.mul_(2)
        return local + 1

    fast = without_kernels(function)
    with pytest.warns(sferic.SfericWarning, match="shares with a subclass"):
        for _ in range(2):
            x = dtensor.distribute_tensor(torch.ones(3), mesh).requires_grad_()
            assert fast(x).tolist() == [3.0] * 3
