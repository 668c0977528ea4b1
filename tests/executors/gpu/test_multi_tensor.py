"""One launch for the same work on many tensors."""

import pytest
import torch
from torch.testing import assert_close

import sferic
from sferic.ir.raising import misses
from tests.support.eager import served
from tests.support.gpu.targets import on_host

pytest.importorskip("triton")
ODD = [(3, 5), (1030,), (7,), (2, 1024), (2,)]
EVEN = [(8, 8), (2056,), (16,), (2, 1024), (24,)]


def update(weights, means, grads, rate):
    for at, (weight, mean, grad) in enumerate(zip(weights, means, grads, strict=True)):
        mean.lerp_(grad * grad, 0.25)
        weight.mul_(1 - rate / 8).addcdiv_(grad, mean.abs().sqrt() + 1e-3, value=-rate * (at + 2))


def draw(shapes, dtype, offset=0):
    def one(shape):
        return torch.randn(offset + torch.Size(shape).numel()).to(dtype)[offset:].view(shape)

    return [[one(shape) for shape in shapes] for _ in range(3)]


def launched(function, make):
    """The kernels of a served call, which must change its arguments as eager does."""
    executor = type(on_host("triton"))()
    compiled = sferic.compile(function, executors=[executor], strict=True)
    for rate in (0.5, 0.25):
        compiled(*make(), rate)
    executor.launched.clear()
    got = make()
    want = [[x.clone() for x in group] for group in got]
    served(compiled, *got, 0.125)
    function(*want, 0.125)
    assert_close(got, want, **({} if got[0][0].dtype == torch.float32 else {"rtol": 0.02, "atol": 0.02}))
    return executor.launched


@pytest.mark.parametrize(
    ("shapes", "dtype", "offset"), [(ODD, torch.float32, 0), (EVEN, torch.bfloat16, 0), (EVEN, torch.float32, 1)]
)
def test_tensors_of_any_length_and_alignment_share_a_launch(shapes, dtype, offset):
    (source,) = launched(update, lambda: draw(shapes * 2, dtype, offset))
    assert source.name.startswith("sferic_multi_tensor")


def test_what_depends_on_another_update_waits_for_it():
    def chained(weights, means, grads, rate):
        update(weights[:8], means[:8], grads[:8], rate)
        update(weights[8:], means[8:], [weight.flip(0) for weight in weights[:8]], rate)

    assert launched(chained, lambda: draw([(16,), (24,)] * 8, torch.float32))


def test_a_tensor_in_another_layout_is_updated_beside_the_rest():
    def make():
        weights, means, grads = draw([(4, 4)] * 9, torch.float32)
        grads[4] = grads[4].T
        return weights, means, grads

    assert len(launched(update, make)) == 2


def test_numbers_that_may_raise_stay_ahead_of_every_write():
    def interrupted(weights, means, grads, rate):
        update(weights[:8], means[:8], grads[:8], rate)
        weights[8].add_(means[8] @ grads[8])
        update(weights[9:], means[9:], grads[9:], rate**0.5)

    compiled = sferic.compile(interrupted, executors=[on_host("triton")], strict=True)
    for rate in (0.5, 0.25, 0.125):
        compiled(*draw([(2, 2)] * 17, torch.float32), rate)
    nodes = sferic.graphs(compiled)["finish"].nodes
    assert any(node.op.name == "region.run" for node in nodes)
    assert max(misses(sferic.graphs(compiled)["finish"])) < min(at for at, node in enumerate(nodes) if node.writes)


@pytest.mark.parametrize(
    ("shapes", "dtype"), [(ODD * 2, torch.float32), pytest.param(EVEN * 20, torch.bfloat16, marks=pytest.mark.slow)]
)
def test_it_builds_with_no_spills_and_moves_128_bits_at_a_time(shapes, dtype):
    from tests.support.gpu.cubins import through_triton

    cubin = through_triton(launched(update, lambda: draw(shapes, dtype))[0])
    vectors = 8 * dtype.itemsize // 16  # of each tensor, in a thread
    assert (cubin.spills, cubin.loads.count(128), cubin.stores.count(128)) == (0, 3 * vectors, 2 * vectors)
