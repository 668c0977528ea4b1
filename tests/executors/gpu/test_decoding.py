"""The kernels of decoding give eager's results."""

import pytest
import torch
import torch.nn.functional as F

import sferic
import sferic.testing
from sferic.executors.gpu import tuning
from tests.support import standin
from tests.support.eager import served
from tests.support.gpu.decoding import DECODING_CASES, attend, grouped
from tests.support.gpu.targets import DEVICE, executor

slow = pytest.mark.slow
# On the stand-in each case builds its cubins too, which is slow.
NAMES = [pytest.param(name, marks=[slow] * standin.is_active()) for name in DECODING_CASES]


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def compiled(function, *inputs, **options):
    fast = sferic.compile(function, **{"executors": [executor("triton")], "strict": True, **options})
    fast(*inputs)
    return fast


def kernels_of(fast):
    return [node for node in sferic.graphs(fast)["finish"].nodes if not node.aliases or node.writes]


@pytest.mark.parametrize("name", NAMES)
def test_against_eager(name):
    outcome = sferic.testing.check(executor("triton"), DECODING_CASES[name], DEVICE)
    assert len(outcome.claimed) == DECODING_CASES[name].kernels, outcome.claimed
    assert {node.op.packet for node in outcome.left} <= {"aten.copy_", "memory.own"}


def test_hidden_keys_are_not_read():
    q, k, v, mask = randn(1, 4, 1, 16), randn(1, 2, 300, 16), randn(1, 2, 300, 16), randn(300) > 0
    want = grouped(q, k[:, :, mask], v[:, :, mask])
    fast = compiled(grouped, q, k, v, mask[None])
    k[:, :, ~mask] = v[:, :, ~mask] = torch.nan
    torch.testing.assert_close(served(fast, q, k, v, mask[None]), want, rtol=1e-4, atol=1e-5)
    k[0, 1, mask.nonzero()[-1]] = torch.nan
    assert served(fast, q, k, v, mask[None]).isnan().flatten(2).all(2).tolist() == [[False, False, True, True]]


def test_a_mask_that_torchs_attention_needs_is_converted_once():
    def layers(x, mask):
        for _ in range(3):
            x = attend(x, x, x, mask)
        return x

    fast = compiled(layers, randn(1, 2, 20, 8), randn(1, 1, 20, 20) > 0)
    x, mask = randn(1, 2, 20, 8), randn(1, 1, 20, 20) > 0
    mask[:, :, 3] = False
    torch.testing.assert_close(served(fast, x, mask), layers(x, mask))
    (shared,) = {node.args[3] for node in kernels_of(fast) if node.op.packet == "aten.scaled_dot_product_attention"}
    assert shared.dtype == torch.float32


@pytest.mark.parametrize(("rows", "claimant"), [(4, "triton"), (5, "torch"), (9, "torch")])
def test_cublas_keeps_all_but_a_few_rows(rows, claimant):
    assert [node.executor for node in kernels_of(compiled(F.linear, randn(rows, 16), randn(8, 16)))] == [claimant]


@pytest.mark.parametrize(("rows", "winner"), [(6, "triton"), (1, "torch")])
def test_with_tuning_a_product_races_cublas(rows, winner, monkeypatch, tmp_path):
    monkeypatch.setenv("SFERIC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        tuning,
        "milliseconds",
        lambda run, _: run() or (getattr(run, "__name__", "") == "library") == (winner == "triton"),
    )
    x, weight = randn(rows, 16), randn(8, 16)
    fast = compiled(F.linear, x, weight, executors=[type(executor("triton"))(tune=True)])
    torch.testing.assert_close(served(fast, x + 1, weight), F.linear(x + 1, weight))
    assert [node.executor for node in kernels_of(fast)] == [winner]


def test_kernels_share_a_launch_unless_one_touches_what_another_writes():
    def function(a, b, c):
        read = a.flip(0) + 1
        return read, b.mul_(2), c * 3, a.add_(1).flip(0)

    inputs = [randn(size) for size in (2000, 7, 9)]
    fast = compiled(function, *inputs)
    want = function(*(x.clone() for x in inputs))
    torch.testing.assert_close(served(fast, *inputs), want)
    bundles = [node.op.graph for node in kernels_of(fast) if node.op.name == "region.run"]
    assert bundles
    for bundle in bundles:
        for member in bundle.nodes:
            written = {*member.outputs, *(member.args[at] for at in member.writes)}
            assert all(written.isdisjoint(other.inputs) for other in bundle.nodes if other is not member)


def test_a_bundle_that_fails_to_build_later_is_replaced():
    def function(a, b):
        return a.add_(1), b * 2

    broken = type(executor("triton"))()
    fast = compiled(function, randn(8), randn(3), executors=[broken], strict=False)
    broken.compile = None
    a, b = randn(9)[1:], randn(3)
    want = function(a.clone(), b)
    with pytest.warns(sferic.SfericWarning, match="failed while running"):
        torch.testing.assert_close(served(fast, a, b), want)
    torch.testing.assert_close(a, want[0])
