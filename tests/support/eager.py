"""The one meaning of "equals eager": call a function both ways, on copies, and compare all that a caller can see.

A fallback warns, and the suite makes that an error. So a test that passes here without `pytest.warns` had none.
"""

import collections
import copy
import math

import pytest
import torch
from torch.testing import assert_close

import sferic


def without_kernels(function, **options):
    """Compiled for the `torch` executor alone. Building kernels is slow, and most tests aren't about them."""
    return sferic.compile(function, **{"executors": ["torch"], **options})


def as_if_native(function):
    """Sferic takes this function for an installed library's. As a custom op's body, it then stays in the graph."""
    function.__code__ = function.__code__.replace(co_filename="/site-packages/library.py")
    return function


def assert_same(got, want, tolerance=None):
    """Equal in type and value, all the way down. Floats may differ by rounding."""
    assert type(got) is type(want), f"{got!r} is not of the type of {want!r}"
    if isinstance(want, torch.Tensor):
        assert_close(got, want, equal_nan=True, rtol=tolerance, atol=tolerance)
        assert got.requires_grad == want.requires_grad
    elif isinstance(want, dict):
        assert list(got) == list(want)
        assert_same(list(got.values()), list(want.values()), tolerance)
    elif isinstance(want, list | tuple | collections.deque):
        assert len(got) == len(want), f"{got!r} != {want!r}"
        for got_item, want_item in zip(got, want, strict=True):
            assert_same(got_item, want_item, tolerance)
    elif isinstance(want, float):
        assert math.isclose(got, want, rel_tol=1e-5, abs_tol=1e-6) or got == want or (got != got and want != want)
    elif hasattr(want, "__dict__") and not callable(want) and got is not want:
        assert_same(vars(got), vars(want), tolerance)
    else:
        assert got == want


def served(fast, *args, **kwargs):
    """The result of a call that compiled code must serve."""
    hits = sferic.stats(fast).hits
    result = fast(*args, **kwargs)
    assert sferic.stats(fast).hits == hits + 1, sferic.explain(fast)
    return result


def backward_of_sum(run, *args):
    """Call `run`, and go backward from whichever results need gradients."""
    result = run(*args)
    outputs = [each for each in _items(result) if getattr(each, "requires_grad", False)]
    if outputs:
        sum(
            (out * torch.linspace(1, 2, out.numel()).view(out.shape).to(out.device)).sum() for out in outputs
        ).backward()
    return result


def gradients(args):
    """The gradients of the leaves among these tensors and modules."""
    tensors = [p for x in args for p in (x.parameters() if isinstance(x, torch.nn.Module) else [x])]
    return [tensor.grad for tensor in tensors if isinstance(tensor, torch.Tensor) and tensor.is_leaf]


def assert_call_matches(function, fast, *args, use=backward_of_sum, tolerance=None):
    """`use(run, *args)` has the same outcome with either as `run`, from one random state. Gives the error, if any."""
    state = torch.get_rng_state()
    want_traits, want = _observe(function, copy.deepcopy(args), use)
    torch.set_rng_state(state)
    got_traits, got = _observe(fast, copy.deepcopy(args), use)
    for name, trait in want_traits.items():
        assert got_traits[name] == trait, f"{name}: {got_traits[name]}, not {trait}"
    assert_same(got, want, tolerance)
    return want_traits["error"]


def follow_eager(function, calls, hits=1, traces=math.inf, use=backward_of_sum, tolerance=1e-4, **options):
    """Compare each call, given by its arguments. At least `hits` must be served, and at most `traces` traced."""
    fast = sferic.compile(function, **options)
    for args in calls:
        assert_call_matches(function, fast, *_items(args), use=use, tolerance=tolerance)
    stats = sferic.stats(fast)
    assert stats.hits >= hits and stats.traces <= traces, sferic.explain(fast)
    return fast


def serves(function, calls, traces, **options):
    """As `follow_eager` without kernels, where every call that isn't traced must be served."""
    fast = follow_eager(function, calls, traces=traces, tolerance=None, **{"executors": ["torch"], **options})
    assert not sferic.stats(fast).fallbacks, sferic.explain(fast)
    return fast


def falls_back(function, reason, *args):
    with pytest.warns(sferic.SfericWarning, match=reason):
        fast = follow_eager(function, [args, args], hits=0, tolerance=None, executors=["torch"])
    assert not sferic.stats(fast).hits


def splits(function, reason, *args):
    """It makes an opaque call, for this reason, and later calls are served."""
    fast = follow_eager(function, [args] * 5, tolerance=None, executors=["torch"])
    assert reason in str(sferic.explain(fast)).partition("Opaque calls")[2] and not sferic.stats(fast).fallbacks


def _items(value):
    return value if isinstance(value, tuple) else (value,)


def _observe(run, args, use):
    """What must be equal, and what must be near."""
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    versions = [tensor._version for tensor in tensors]
    try:
        result, error = use(run, *args), None
    except Exception as raised:
        result, error = None, (type(raised), str(raised))
    held = [each for each in (*tensors, *_items(result)) if isinstance(each, torch.Tensor) and each.numel()]
    held = [each.detach() for each in held if each.layout is torch.strided]
    traits = {
        "error": error,
        "written arguments": [tensor._version > version for tensor, version in zip(tensors, versions, strict=True)],
        "shared memory": [a.untyped_storage() is b.untyped_storage() for a in held for b in held],
        "signs of zeros": [each[each == 0].signbit().tolist() for each in held if each.is_floating_point()],
        "the next random draw": torch.rand(()).item(),
    }
    states = [arg.state_dict() if isinstance(arg, torch.nn.Module) else arg for arg in args]
    return traits, [result, states, gradients(args)]
