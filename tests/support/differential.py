"""Run a random tensor program in eager and in another way, and compare all that a caller can observe."""

import itertools

import attrs
import torch
from torch.testing import assert_close

from tests.support.tensor_programs.library import grad, loss
from tests.support.tensor_programs.program import caller_scope

ERRORS = (RuntimeError, IndexError, ValueError, OverflowError, TypeError)


@attrs.frozen
class Outcome:
    error: type | None
    values: dict  # by label: copies of the arguments and results after the call, then the gradients that were taken
    traits: dict  # by label: what must be equal
    writable: set  # the positions of the results to which autograd would allow a write
    complaint: Exception | None  # what stopped the caller's backward, if anything


def observe(function, program, setting, seed, shared=True, nudge=0):
    leaves, arguments = program.arguments(setting, seed, shared, nudge)
    versions = [argument._version for argument in arguments]
    torch.default_generator.manual_seed(seed)
    try:
        results, error = tuple(function(*arguments, *program.parameter_values(setting))), None
    except ERRORS as raised:
        results, error = (), type(raised)
    tensors = [*arguments, *results]
    values = {f"tensor {at}": tensor.detach().clone() for at, tensor in enumerate(tensors)}
    held = [tensor.grad if tensor.is_leaf or tensor.retains_grad else None for tensor in (*leaves, *results)]
    values |= {
        f"the gradient in tensor {at}": each if each is None else each.detach().clone() for at, each in enumerate(held)
    }
    traits = {
        "the kind of each `.grad`": [each is not None and (_layout(each), each.requires_grad) for each in held],
        "the strides of each tensor": [_layout(tensor) for tensor in tensors],
        "requires_grad of each tensor": [tensor.requires_grad for tensor in tensors],
        "which tensors share memory": _sharing(tensors),
        "which version counters moved": [x._version != old for x, old in zip(arguments, versions, strict=True)],
        "the random stream": torch.rand(2).tolist(),
    }
    writable = {at for at, result in enumerate(results) if _allows_writes(result)}
    try:
        for label, gradient in _gradients(program, leaves, arguments, results) if not error else ():
            values[label] = None if gradient is None else gradient.detach().clone()
    except ERRORS as complaint:
        return Outcome(error, values, traits, writable, complaint)
    return Outcome(error, values, traits, writable, None)


def _gradients(program, leaves, arguments, results):
    """Those that the program's sequel takes, or else those of all results and of the arguments that were written to."""
    scope = caller_scope(leaves, arguments, results)
    for step, line in enumerate(program.sequel):
        scope["seen"] = []
        exec(line, scope)
        scope["seen"] += [tensor.grad for tensor in (*leaves, *results) if tensor.is_leaf or tensor.retains_grad]
        yield from ((f"gradient {at} after step {step}", each) for at, each in enumerate(scope["seen"]))
    tracked = [tensor for tensor in (*results, *arguments) if not program.sequel and tensor.grad_fn is not None]
    if tracked:
        yield from ((f"gradient {at}", each) for at, each in enumerate(grad(loss(*tracked), scope["leaves"])))


def assert_same(got, want, is_exact=False, neighbours=(), precise=None):
    """`is_exact` says that eager needn't round.

    `neighbours` are eager's outcomes on data a few roundings away, and `precise` is its outcome in float64.
    """
    assert got.error is want.error, f"raised {got.error}, where eager raised {want.error}"
    for label, theirs in want.values.items():
        assert label in got.values, f"{label}: only compiled code raised {got.complaint!r}"
        mine = got.values[label]
        assert (mine is None) == (theirs is None), f"{label} is None on one side only: eager has {theirs}"
        if theirs is None:
            continue
        if neighbours:
            _assert_as_good(mine, theirs, [other.values[label] for other in neighbours], precise.values[label], label)
        else:
            _assert_near(mine, theirs, is_exact, label)
    for label, theirs in want.traits.items():
        assert got.traits[label] == theirs, f"{label}: {got.traits[label]}, not {theirs}"
    # Not the reverse: whether a gradient is a view is an accident of the formula that made it.
    assert got.writable >= want.writable, f"autograd refuses a write to results {want.writable - got.writable}"
    assert want.complaint or not got.complaint, f"only compiled code raised {got.complaint!r}"
    stopped_alike = got.complaint and got.values.keys() == want.values.keys()
    assert not want.complaint or stopped_alike, f"only eager raised {want.complaint!r}"


def _assert_near(got, want, is_exact, label):
    finite = want.double().nan_to_num(0, 0, 0)
    # Numbers that leave a third of float32's bits unused show that nothing on the way to them was rounded.
    if not want.is_floating_point() or (is_exact and (finite.frexp().mantissa * 2**16).frac().eq(0).all()):
        tolerance = 0.0
    else:
        tolerance = 1e-4
    scale = max(1.0, finite.abs().max().item()) if want.numel() else 1.0
    assert_close(got, want, rtol=tolerance, atol=tolerance * scale, equal_nan=True, msg=lambda text: f"{label}: {text}")


def _assert_as_good(got, want, neighbours, precise, label):
    """Each element may be off by a few times as much as a rounding of the inputs moves eager's.

    On such data eager has errors of its own. The float64 result is right too, and so is one that is about as far from
    eager's as that is, while the distance is small. Where squares overflow, eager gives NaN or 0 by the row's length.
    """
    assert (got.shape, got.dtype) == (want.shape, want.dtype), f"{label} is {got.dtype} {got.shape}"
    got, want = got.double(), want.double()
    moves = torch.stack([(other - want).abs().nan_to_num(0) for other in neighbours]).amax(0)
    sizes = want[want.isfinite() & (want != 0)].abs()
    typical, largest = (sizes.median(), sizes.max()) if sizes.numel() else (0.0, 0.0)
    errors = (2 * (want - precise).abs().nan_to_num(0, 0).max()).clamp(max=0.1 * typical + 1e-5 * largest)
    allowed = 8 * moves + moves.median() + errors + 1e-5 * typical + torch.finfo(torch.float32).tiny
    is_near = [(got - each).abs() <= allowed + 1e-4 * each.abs().nan_to_num(0, 0) for each in (want, precise)]
    is_overflow = want.isnan() & precise.isfinite() & (got == 0)
    wrong = ~(is_near[0] | is_near[1] | (got == want) | (got.isnan() & want.isnan()) | is_overflow)
    assert not wrong.any(), f"{label}: {wrong.sum()} elements differ: {got[wrong][:3]}, not {want[wrong][:3]}"


def _allows_writes(tensor):
    """Autograd refuses a write to a view that was made with grad mode off, or as one of several."""
    return not tensor._is_view() or torch._C._autograd._get_creation_meta(tensor).name == "DEFAULT"


def _layout(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1 and tensor.numel()]


def _sharing(tensors):
    """For each pair: whether they are one object, and how far apart they start if they lie in one storage."""
    return [
        (a is b, a.data_ptr() - b.data_ptr() if a.untyped_storage() is b.untyped_storage() else None)
        for a, b in itertools.combinations([tensor for tensor in tensors if tensor.numel()], 2)
    ]
