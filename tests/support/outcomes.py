"""Calling a function eagerly and compiled on copies of the same arguments, which may make both raise."""

import copy

import torch
from torch.testing import assert_close

import sferic


def _outcome(function, args):
    args = copy.deepcopy(args)
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    versions = [tensor._version for tensor in tensors]
    error, results = None, []
    try:
        result = function(*args)
        results = list(result) if isinstance(result, tuple) else [result]
        if tracked := [each.sum() for each in results if getattr(each, "requires_grad", False)]:
            sum(tracked).backward()
    except Exception as raised:
        error = type(raised)
    held = [each for each in (*tensors, *results) if isinstance(each, torch.Tensor) and each.numel()]
    traits = {
        "error": error,
        "lists": [arg for arg in args if isinstance(arg, list)],
        "written": [tensor._version > version for tensor, version in zip(tensors, versions, strict=True)],
        "sharing": [a.untyped_storage() is b.untyped_storage() for a in held for b in held],
        "signs of zeros": [each[each == 0].signbit().tolist() for each in held],
    }
    return traits, [results, tensors, [tensor.grad for tensor in tensors]]


def follow_eager(function, calls, hits=1, **options):
    """Compare each call's error, results, gradients and writes. Compiled code must serve at least `hits` calls."""
    fast = sferic.compile(function, **options)
    for number, args in enumerate(calls):
        (got_traits, got), (traits, want) = _outcome(fast, args), _outcome(function, args)
        for name, trait in traits.items():
            assert got_traits[name] == trait, f"call {number}: {name}: {got_traits[name]}, not {trait}"
        assert_close(got, want, equal_nan=True, rtol=1e-4, atol=1e-4)
    assert sferic.stats(fast).hits >= hits, sferic.explain(fast)
    return fast
