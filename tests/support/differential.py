"""Run a random tensor program in eager and in another way, and compare all that a caller can observe."""

import itertools

import attrs
import torch
from torch.testing import assert_close


@attrs.frozen
class Outcome:
    error: type | None
    leaves: list
    arguments: list
    results: tuple
    advanced: list  # for each argument, whether its version counter moved
    next_draw: torch.Tensor


def observe(function, program, sizes, seed, shared=True):
    leaves, arguments = program.arguments(sizes, seed, shared)
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    versions = [argument._version for argument in arguments]
    torch.default_generator.manual_seed(seed)
    try:
        results, error = tuple(function(*arguments)), None
    except (RuntimeError, IndexError, ValueError) as raised:
        results, error = (), type(raised)
    advanced = [argument._version != version for argument, version in zip(arguments, versions, strict=True)]
    return Outcome(error, leaves, arguments, results, advanced, torch.rand(2))


def assert_same(got, want):
    assert got.error is want.error, f"raised {got.error}, where eager raised {want.error}"
    got_tensors, want_tensors = [*got.arguments, *got.results], [*want.arguments, *want.results]
    for number, (mine, theirs) in enumerate(zip(got_tensors, want_tensors, strict=True)):
        _assert_near(mine.detach(), theirs.detach(), f"tensor {number}")
        assert _layout(mine) == _layout(theirs), f"strides of tensor {number}: {mine.stride()}, {theirs.stride()}"
        assert mine.requires_grad == theirs.requires_grad, f"requires_grad of tensor {number}"
    assert _sharing(got_tensors) == _sharing(want_tensors), "which tensors share memory"
    assert got.advanced == want.advanced, "version counters"
    assert torch.equal(got.next_draw, want.next_draw), "the random stream"
    try:
        wanted = _gradients(want)
    except RuntimeError:
        return  # eager overwrote what it had saved; a compiled program may have no need of it
    for number, (mine, theirs) in enumerate(zip(_gradients(got), wanted, strict=True)):
        assert (mine is None) == (theirs is None), f"gradient {number} is None on one side only"
        if theirs is not None:
            _assert_near(mine, theirs, f"gradient {number}")


def _assert_near(got, want, what):
    if got.dtype == want.dtype and torch.equal(got, want):
        return
    scale = max(1.0, want.nan_to_num(0, 0, 0).abs().max().item()) if want.numel() else 1.0
    assert_close(got, want, rtol=1e-4, atol=1e-4 * scale, equal_nan=True, msg=lambda text: f"{what}: {text}")


def _layout(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1 and tensor.numel()]


def _sharing(tensors):
    """For each pair: whether they are one object, and how far apart they start if they lie in one storage."""
    return [
        (a is b, a.data_ptr() - b.data_ptr() if a.untyped_storage() is b.untyped_storage() else None)
        for a, b in itertools.combinations([tensor for tensor in tensors if tensor.numel()], 2)
    ]


def _gradients(outcome):
    """The gradients of a weighted sum of the results and of the arguments, which may have been written to."""
    tracked = [tensor for tensor in (*outcome.results, *outcome.arguments) if tensor.grad_fn is not None]
    if not tracked or not outcome.leaves:
        return []
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randint(-4, 5, tensor.shape, generator=generator).to(tensor.dtype) for tensor in tracked]
    return torch.autograd.grad(tracked, outcome.leaves, weights, allow_unused=True)
