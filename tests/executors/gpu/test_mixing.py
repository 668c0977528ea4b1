"""Several GPU executors in one graph, and what happens when one is missing."""

import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F

import sferic
from sferic.executors import cupy, nvfuser, triton
from sferic.executors.gpu.tiling import Hardware
from sferic.testing import Draw
from tests.support.gpu.targets import DEVICE, executor, on_host

without_a_gpu = pytest.mark.skipif(DEVICE == "cuda", reason="there is a GPU")


def classify(table, weight, ids, labels):
    hidden = F.gelu(F.embedding(ids, table)) @ weight
    return F.cross_entropy(torch.sin(hidden) @ weight.T, labels)


def claims(executors):
    """Train `classify` beside eager, and give the primitives that each executor fused, forward and backward."""
    compiled = sferic.compile(classify, executors=executors, strict=True)
    for turn in range(2):
        draw = Draw(turn, torch.device(DEVICE))
        inputs = draw.leaf(9, 16), draw.leaf(16, 8), draw.integers(0, 9, 5), draw.integers(0, 16, 5)
        got, want = ((loss := f(*inputs), *torch.autograd.grad(loss, inputs[:2])) for f in (compiled, classify))
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)
    assert sferic.stats(compiled).hits == 1
    found = {}
    for stage in ("finish.forward", "finish.backward"):
        for node in sferic.graphs(compiled)[stage].walk():
            found.setdefault(node.executor, set()).add(node.op.packet.removeprefix("prims."))
    return found


def without(name, *ops):
    """An executor like the named one, but for some primitives."""
    narrowed = type(executor(name))()
    narrowed.ops = narrowed.ops - set(ops)
    return narrowed


def test_each_executor_takes_what_those_before_it_decline():
    found = claims([without("triton", "sin", "cos"), executor("cupy")])
    assert {"take", "erf", "amax"} <= found["triton"]
    assert {"sin", "cos"} <= found["cupy"]
    assert "erf" not in found["cupy"]
    assert not found["torch"] & {"aten.gelu", "aten.sin", "aten.cross_entropy_loss"}


def test_nvfuser_leaves_lookups_and_cross_entropy_to_triton():
    found = claims([executor("nvfuser"), executor("triton")])
    assert {"erf", "sin"} <= found["nvfuser"]
    assert "take" in found["triton"] - found["nvfuser"]


def test_one_graph_uses_all_three():
    executor("nvfuser")
    found = claims([without("nvfuser", "sin", "cos"), without("triton", "sin", "cos"), executor("cupy")])
    assert ("erf" in found["nvfuser"], "take" in found["triton"], "sin" in found["cupy"]) == (True, True, True)


@pytest.mark.parametrize("kind", [triton.TritonExecutor, cupy.CupyExecutor, nvfuser.NvFuserExecutor])
def test_cpu_tensors_are_left_alone(kind, monkeypatch):
    monkeypatch.setattr(kind, "unavailable", lambda self: None)
    compiled = sferic.compile(lambda x: x.exp().sum(0), executors=[kind()], strict=True, cuda_graphs=True)
    for _ in range(2):
        torch.testing.assert_close(compiled(x := torch.randn(3, 4)), x.exp().sum(0))
    assert {node.executor for node in sferic.graphs(compiled)["finish"].walk()} == {"torch"}


@without_a_gpu
def test_the_headline_call_warns_once_for_each_missing_executor_and_is_right():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compiled = sferic.compile(torch.sin, executors=[nvfuser, triton])
        for _ in range(3):
            torch.testing.assert_close(compiled(x := torch.randn(4)), x.sin())
    first, second = (str(warning.message) for warning in caught)
    assert "pip install '.[nvfuser]'" in first
    assert "pip install '.[triton]'" in second
    assert sferic.stats(compiled).hits == 2


@without_a_gpu
@pytest.mark.parametrize("module", [nvfuser, triton, cupy])
def test_a_missing_executor_is_an_error_under_strict(module):
    with pytest.raises(sferic.SfericError, match=f"'{module.executor.name}' is unavailable"):
        sferic.compile(torch.sin, executors=[module], strict=True)


def test_a_kernel_that_fails_to_build_costs_its_executor_the_claim():
    broken = without("cupy")

    def refuse(source, capability):
        raise RuntimeError("the compiler is out of order")

    broken.compile = refuse
    compiled = sferic.compile(lambda x: x.exp() + 1, executors=[broken, executor("triton")])
    with pytest.warns(sferic.SfericWarning, match="out of order"):
        for _ in range(2):
            torch.testing.assert_close(compiled(x := torch.randn(9, device=DEVICE)), x.exp() + 1)
    assert [node.executor for node in sferic.graphs(compiled)["finish"].nodes] == ["triton"]


@without_a_gpu
def test_an_old_gpu_is_declined_with_the_reason():
    old = type(on_host("cupy"))()
    old.hardware = lambda device: Hardware("V100", 70, 80)
    compiled = sferic.compile(torch.exp, executors=[old])
    compiled(torch.randn(3))
    assert "compute capability 8.0" in str(sferic.explain(compiled))


def test_an_executor_pickles_without_its_kernels():
    twin = pickle.loads(pickle.dumps(triton.TritonExecutor(priority=99, tune=True)))
    assert (twin.name, twin.priority, twin.tune) == ("triton", 99, True)
