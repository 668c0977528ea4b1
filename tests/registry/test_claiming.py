import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import sferic
from sferic.ir import aten


def counting(name, calls, target=aten.sin, function=torch.sin, **options):
    executor = sferic.Executor(name)
    executor.claims(target, **options)(lambda *args: calls.append(name) or function(*args))
    return executor


def served(function, executors, *shapes, **options):
    """Compare a call that compiled code served with eager."""
    fast = sferic.compile(function, executors=executors, **options)
    for _ in range(2):
        args = [torch.randn(shape) for shape in shapes]
        assert_close(fast(*args), function(*args))
    assert sferic.stats(fast).hits == 1
    return fast


def wave(x):
    return (x * 2).sin() + 1


@pytest.mark.parametrize(
    ("order", "winners"),
    [("ab", ["a"]), ("ba", ["b"]), (["cpu", "a"], []), (["a", "cpu"], ["a"]), (["torch", "a"], ["a"])],
)
def test_the_first_executor_listed_wins_and_torch_comes_last(order, winners):
    calls = []
    served(wave, [counting(name, calls) if len(name) == 1 else name for name in order], (4,))
    assert calls == winners


def test_a_check_passes_the_node_on_and_explain_says_so():
    calls = []
    picky = counting("picky", calls, check=lambda x: x.dtype == torch.float64)
    fast = served(wave, [picky, counting("next", calls)], (4,))
    assert calls == ["next"]
    assert "picky: aten.sin: its check refused" in sferic.explain(fast)


def test_a_pattern_gets_tensors_and_constants_in_its_own_order():
    calls = []
    pattern = lambda scale, up, gate: aten.silu(gate) * up * scale  # noqa: E731
    executor = counting("glu", calls, pattern, lambda scale, up, gate: F.silu(gate) * up * scale)
    served(lambda a, b: (b.cos() * F.silu(a) * 3).sum(-1), [executor, "cpu"], (3, 4), (3, 4), dynamic=True)
    assert calls == ["glu"]


@pytest.mark.parametrize("target", [aten.sin, lambda x: aten.sin(x * 2)])
def test_a_claim_brings_its_own_gradient(target):
    calls = []
    is_pattern = target is not aten.sin
    function = (lambda x: (x * 2).sin()) if is_pattern else torch.sin
    fast = sferic.compile(wave, executors=[counting("own", calls, target, function, gradient=lambda g, out, x: g * 7)])
    for _ in range(2):
        x = torch.randn(4, requires_grad=True)
        y = fast(x)
    assert_close(y, wave(x))
    assert_close(torch.autograd.grad(y.sum(), x)[0], torch.full((4,), 7.0 if is_pattern else 14.0))
    assert calls == ["own"]


@pytest.mark.parametrize("method", ["prepare", "declines", "fuse", "finish", "build"])
@pytest.mark.parametrize("fault", [lambda *_: 1 / 0, lambda *_: [3]])
def test_an_executor_that_fails_loses_its_claims_to_the_next(method, fault):
    calls = []
    broken = counting("broken", calls)
    setattr(broken, method, fault)
    with pytest.warns(sferic.SfericWarning, match="executor 'broken' failed") as caught:
        served(wave, [broken, counting("next", calls)], (4,))
    assert calls == ["next"] and len(caught) == 1
    with pytest.raises(sferic.SfericError, match="executor 'broken' failed"):
        sferic.compile(wave, executors=[broken], strict=True)(torch.randn(4))


@pytest.mark.parametrize("kernel", [lambda x: 1 / 0, lambda x: "text", lambda x: x.double(), lambda x: x[1:]])
def test_a_kernel_that_raises_or_returns_the_wrong_type_gives_way_to_the_next(kernel):
    calls = []
    fast = sferic.compile(wave, executors=[counting("wrong", calls, function=kernel), counting("next", calls), "cpu"])
    with pytest.warns(sferic.SfericWarning, match="executor 'wrong' failed") as caught:
        for _ in range(3):
            x = torch.randn(4)
            assert_close(fast(x), wave(x))
    assert calls == ["wrong", "next", "next"] and len(caught) == 1
    assert sferic.stats(fast).hits == 2 and "executor 'wrong' failed" in sferic.explain(fast)


def test_a_plugin_may_return_any_layout():
    transposed = counting("transposed", [], function=lambda x: x.sin().T.contiguous().T)
    served(wave, [transposed, "cpu"], (3, 5))


def test_an_unavailable_executor_is_skipped_with_one_warning():
    calls = []
    missing = counting("missing", calls)
    missing.unavailable = lambda: "pip install missing"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        served(wave, [missing], (4,))
    assert [str(w.message) for w in caught] == [
        "sferic: executor 'missing' is unavailable: pip install missing. It is skipped."
    ]
    assert not calls
    with pytest.raises(sferic.SfericError, match="pip install missing"):
        sferic.compile(wave, executors=[missing], strict=True)


def test_an_executor_may_shape_what_autograd_differentiates():
    class Shifting(sferic.Executor):
        def arrange(self, graph):
            arranged.append(graph)
            return graph

        def training_form(self, node):
            return (lambda x: aten.cos(x - torch.pi / 2)) if node.op == aten.sin.default else None

    arranged = []
    fast = sferic.compile(wave, executors=[Shifting("shifting")])
    for _ in range(2):
        x = torch.randn(4, requires_grad=True)
        assert_close(*(torch.autograd.grad(run(x).sum(), x) for run in (fast, wave)))
    assert "aten.cos" in str(sferic.graphs(fast)["autograd.forward"]) and sferic.stats(fast).hits == 1
    fast(x.detach())
    assert len(arranged) == 1
