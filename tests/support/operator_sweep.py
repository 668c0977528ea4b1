"""Compare compiled calls with eager over PyTorch's operator database: `python -m tests.support.operator_sweep -h`."""

import argparse
import collections
import functools
import itertools
import multiprocessing
import random
import re
import sys
import types
import warnings
from unittest import mock

import attrs
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import sferic
import sferic.ir.ops
from sferic.ir import decomposition

DTYPES = ["float32", "bfloat16", "int64", "bool"]
# The relative tolerance; the absolute one is a tenth of it, times the largest finite element.
TOLERANCES = {torch.bfloat16: 4e-2, torch.float16: 5e-3, torch.float32: 1e-4, torch.complex64: 1e-4}
FAILURES = ("fallback", "retraced", "wrong")
MOST_SAMPLES_READ = 200


@attrs.frozen
class Verdict:
    operator: str
    dtype: str
    form: str  # "plain", "strided", "empty", "gradient", "in-place", "error" or "resized"
    outcome: str  # "compiled", "fallback", "retraced" or "wrong"; or "raises", if eager raises the same error
    detail: str = ""


@functools.cache
def database():
    from torch.testing._internal import common_methods_invocations

    return common_methods_invocations


def call(operator, first, args, kwargs):
    return operator(first, *args, **kwargs)


def is_plain(leaf):
    return isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided


def copied(sample, change=None):
    """The sample's arguments in new memory, with the same strides and offsets."""
    copies = {}

    def copy(tensor):
        if id(tensor) not in copies:
            if is_plain(tensor):
                new = tensor.new_empty(0).set_(
                    tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride()
                )
                if change and 0 not in new.stride():
                    change(new)
            else:
                new = tensor.detach().clone()
            copies[id(tensor)] = new.requires_grad_(tensor.requires_grad)
        return copies[id(tensor)]

    return tree_map_only(torch.Tensor, copy, (sample.input, sample.args, sample.kwargs))


def observe(function, operator, arguments):
    """The results and the arguments after the call, then the gradients, and the next random draw."""
    torch.manual_seed(0)
    results = tree_leaves(function(operator, *arguments))
    draw = [torch.rand(1, device=device).item() for device in ("cpu", "cuda")[: 1 + torch.cuda.is_initialized()]]
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    tracked = [result for result in results if is_plain(result) and result.grad_fn is not None]
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    gradients = []
    if tracked and leaves:
        seeds = [torch.randn(result.shape).to(result.device, result.dtype) for result in tracked]
        gradients = torch.autograd.grad(tracked, leaves, seeds, allow_unused=True)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # a kernel's error belongs to this call
    return results, tensors, gradients, draw


def assert_near(got, want, what):
    if not isinstance(want, torch.Tensor):
        assert type(got) is type(want) and (got == want or got != got), f"{what}: {got!r}, not {want!r}"
        return
    assert isinstance(got, torch.Tensor), f"{what} is {got!r}"
    relative, scale = 0.0, 1.0
    if want.is_floating_point() or want.is_complex():
        relative = TOLERANCES.get(want.dtype, 1e-4)
        if is_plain(want) and want.numel():
            scale = max(1.0, want.detach().abs().double().nan_to_num(0, 0, 0).max().item())
    assert_close(
        got, want, rtol=relative, atol=relative * scale / 10, equal_nan=True, msg=lambda text: f"{what}: {text}"
    )


def layout(tensor, others):
    """Strides where they matter, whether it needs a gradient, and which of the others it shares memory with."""
    if not is_plain(tensor):
        return None
    strides = [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    shared = [is_plain(other) and other.untyped_storage() is tensor.untyped_storage() for other in others]
    return tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad, tensor.numel() and (strides, shared)


def assert_same(got, want, has_values):
    for at, (mine, theirs) in enumerate(zip(got[0], want[0], strict=True)):
        layouts = layout(mine, got[1]), layout(theirs, want[1])
        assert layouts[0] == layouts[1], f"result {at} is {layouts[0]}, not {layouts[1]}"
    if has_values:
        for what, mine, theirs in zip(("result", "argument", "gradient"), got, want, strict=False):
            for at, pair in enumerate(zip(mine, theirs, strict=True)):
                assert_near(*pair, f"{what} {at}")
    assert got[3] == want[3], "the random stream differs"


def attempt(function, operator, arguments):
    try:
        return observe(function, operator, arguments)
    except Exception as error:
        return error


def compare(info, operator, sample, warm_up, options):
    """Trace on other values, then compare calls with eager until compiled code has served one."""
    want = attempt(call, operator, copied(sample))
    compiled = sferic.compile(call, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3 if options.get("cuda_graphs") else 1):  # a trace, then a warm-up and a capture
            attempt(compiled, operator, copied(sample, warm_up))
        for _ in range(3):
            hits = sferic.stats(compiled).hits
            got = attempt(compiled, operator, copied(sample))
            if isinstance(want, Exception) or isinstance(got, Exception):
                assert type(got) is type(want), f"it gave {got!r:.200}, where eager gave {want!r:.100}"
                return "raises", ""
            assert_same(got, want, has_values(info))
            if sferic.stats(compiled).hits > hits:
                break
        else:
            told = [str(each.message) for each in caught if issubclass(each.category, sferic.SfericWarning)]
            return "fallback", told[0] if told else "no call was served by compiled code"
    told = [str(each.message) for each in caught if re.search("(executor.*|capture) failed", str(each.message))]
    return ("fallback", told[0]) if told else ("compiled", "")


def compare_sizes(info, samples, options):
    """Two sizes are traced, and then compiled code should serve a third."""
    compiled = sferic.compile(call, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for sample in samples:
            before = sferic.stats(compiled)
            got = attempt(compiled, info.op, copied(sample))
            assert not isinstance(got, Exception), f"it raised {got!r:.200}"
            assert_same(got, attempt(call, info.op, copied(sample)), has_values(info))
    if told := [str(each.message) for each in caught if issubclass(each.category, sferic.SfericWarning)]:
        return "fallback", told[0]
    is_served = sferic.stats(compiled).hits > before.hits
    return (
        ("compiled", "")
        if is_served
        else ("retraced", str(tree_map_only(torch.Tensor, torch.Tensor.size, vars(sample))))
    )


def has_values(info):
    varies = getattr(info, "has_nondeterministic_output", False)  # older versions of torch lack the mark
    return not varies and "empty" not in info.name


def resized(sample, old, new, numbers_too):
    """The sample with each axis of size `old` cut or repeated to `new`, and perhaps each such int changed as well."""

    def resize(leaf):
        if not is_plain(leaf):
            return new if numbers_too and type(leaf) is int and leaf == old else leaf
        tensor = leaf.detach()
        for axis in (axis for axis, size in enumerate(leaf.shape) if size == old):
            tensor = tensor.index_select(axis, torch.arange(new, device=leaf.device) % old)
        return tensor.requires_grad_(leaf.requires_grad)

    first, args, kwargs = tree_map(resize, (sample.input, sample.args, sample.kwargs))
    return types.SimpleNamespace(input=first, args=args, kwargs=kwargs)


def at_three_sizes(info, sample):
    """The sample at three sizes that eager accepts, if some can be found."""
    leaves = tree_leaves((sample.input, sample.args, sample.kwargs))
    sizes = [size for leaf in leaves if is_plain(leaf) for size in leaf.shape]
    is_factory = not any(isinstance(leaf, torch.Tensor) for leaf in leaves)
    sizes = [leaf for leaf in leaves if type(leaf) is int and leaf < 1000] if is_factory else sizes
    for old in dict.fromkeys(size for size in sizes if size > 1):
        # Growing keeps indices in range, and shrinking keeps a matrix invertible.
        choices = [(old, 2 * old, 3 * old)] + [(old, old - 1, old - 2)] * (old > 3)
        for numbers_too, news in itertools.product((True,) if is_factory else (False, True), choices):
            samples = [resized(sample, old, new, numbers_too) for new in news]
            if not any(isinstance(attempt(call, info.op, copied(each)), Exception) for each in samples):
                return samples
    return None


def resized_forms(info, dtype, count, seed, device):
    torch.manual_seed(seed)
    is_tracked = info.supports_autograd and dtype in info.supported_backward_dtypes(device)
    samples = list(itertools.islice(info.sample_inputs(device, dtype, requires_grad=is_tracked), MOST_SAMPLES_READ))
    random.Random(f"{seed} {info.full_name}").shuffle(samples)
    found = filter(None, (at_three_sizes(info, sample) for sample in samples))
    return (("resized", info.op, each) for each in itertools.islice(found, count))


def shrink(tensor):
    if tensor.is_floating_point():
        tensor.mul_(0.75)


def forms(info, dtype, count, seed, device):
    """What to run for one operator and dtype: (form, function, sample)."""

    def drawn(**options):
        torch.manual_seed(seed)
        samples = list(itertools.islice(info.sample_inputs(device, dtype, **options), MOST_SAMPLES_READ))
        random.Random(f"{seed} {info.full_name} {dtype} {options}").shuffle(samples)
        return samples

    def size(sample):
        return sample.input.numel() if isinstance(sample.input, torch.Tensor) else 2

    samples = sorted(drawn(), key=lambda sample: size(sample) < 2)
    for at, sample in enumerate(samples[:count]):
        is_strided = at % 2 and all(is_plain(x) for x in tree_leaves(sample.input) if isinstance(x, torch.Tensor))
        yield ("strided", info.op, sample.noncontiguous()) if is_strided else ("plain", info.op, sample)
    yield from itertools.islice((("empty", info.op, sample) for sample in samples if not size(sample)), 1)
    if info.inplace_variant:
        writable = (sample for sample in samples if not sample.broadcasts_input)
        yield from (("in-place", info.inplace_variant, sample) for sample in itertools.islice(writable, count // 3 + 1))
    if info.supports_autograd and dtype in info.supported_backward_dtypes(device):
        tracked = sorted(drawn(requires_grad=True), key=lambda sample: size(sample) < 2)
        yield from (("gradient", info.op, sample) for sample in tracked[: count // 2 + 1])
    if info.error_inputs_func and dtype is torch.float32:
        errors = list(info.error_inputs(device))
        for error in random.Random(seed).sample(errors, min(count, len(errors))):
            yield "error", info.op, error.sample_input


def sweep(info, dtype_name, count, seed=0, device="cpu", sizes=False, **options):
    """The verdicts on one operator of the database. With `sizes`, they say whether a third size needs a new trace."""
    dtype, verdicts, choose = getattr(torch, dtype_name), [], resized_forms if sizes else forms
    # The database reseeds around each random op, through private calls; here the whole call is seeded instead.
    with warnings.catch_warnings(), mock.patch.object(database(), "wrapper_set_seed", _directly):
        warnings.simplefilter("ignore")
        for form, operator, sample in (
            choose(info, dtype, count, seed, device) if info.supports_dtype(dtype, device) else ()
        ):
            try:
                # Zeros are valid indices, so an error that depends on data first shows in compiled code.
                warm_up = torch.Tensor.zero_ if form == "error" else shrink
                outcome = (
                    compare_sizes(info, sample, options) if sizes else compare(info, operator, sample, warm_up, options)
                )
            except AssertionError as error:
                outcome = "wrong", str(error) if sizes else f"{error} on {sample.summary()}"
            verdicts.append(Verdict(info.full_name, dtype_name, form, outcome[0], " ".join(outcome[1].split())))
    return verdicts


def _directly(operator, *args, **kwargs):
    return operator(*args, **kwargs)


def sweep_in_child(info, dtype_name, *args, **options):
    """As `sweep`, but a crash is one more verdict."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(sweep(info, dtype_name, *args, **options)))
    child.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        return [Verdict(info.full_name, dtype_name, "plain", "wrong", "the process died")]
    finally:
        child.join()


def sweep_on_cuda(info, dtype_name, *args, **options):
    """CUDA doesn't survive a fork. Samples can't be made where that takes a library which the stand-in lacks."""
    try:
        return sweep(info, dtype_name, *args, device="cuda", **options)
    except RuntimeError as error:
        print(f"skipped  {info.full_name} {dtype_name}: {str(error).splitlines()[0][:200]}", flush=True)
        return []


def summary(verdicts):
    def score(group):
        operators = {verdict.operator for verdict in group if verdict.outcome != "raises"}
        return f"{len(operators - {v.operator for v in group if v.outcome in FAILURES})} of {len(operators)}"

    wrong = {verdict.operator for verdict in verdicts if verdict.outcome == "wrong"}
    return (
        f"{len(wrong)} wrong; {score([v for v in verdicts if v.form != 'in-place'])} operators and "
        f"{score([v for v in verdicts if v.form == 'in-place'])} in-place variants compiled; "
        f"samples: {dict(collections.Counter(verdict.form for verdict in verdicts))}, "
        f"of which {sum(verdict.outcome == 'raises' for verdict in verdicts)} raise as in eager"
    )


def is_fused(info):
    name = info.name.removeprefix("nn.functional.").replace(".", "_")
    return any(op.split(".")[1] in (name, f"{name}_loss") for op in decomposition.rules)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="operators (default: all)")
    parser.add_argument("--dtypes", default=",".join(DTYPES))
    parser.add_argument("--samples", type=int, default=4, help="for each operator and dtype, besides the other forms")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda also captures CUDA graphs")
    parser.add_argument("--executors", help="default: cpu, or torch for CUDA")
    parser.add_argument("--dynamic", action="store_true", help="make sizes and numbers symbolic")
    parser.add_argument("--fused", action="store_true", help="only operators named after an op that decomposes")
    parser.add_argument("--sizes", action="store_true", help="trace two sizes, and see whether a third is served")
    arguments = parser.parse_args()
    on_cuda = arguments.device == "cuda"
    executors = (arguments.executors or ("torch" if on_cuda else "cpu")).split(",")
    options = {"executors": executors, "dynamic": arguments.dynamic or None, "cuda_graphs": on_cuda}
    run = sweep_on_cuda if on_cuda else sweep_in_child
    torch.set_num_threads(1)
    infos = [info for info in database().op_db if not arguments.names or info.full_name in arguments.names]
    infos = list(filter(is_fused, infos)) if arguments.fused else infos
    sweep(database().op_db[0], "float32", 1, **options)  # so that no child has to import the compiler
    is_wrong = False
    for dtype in arguments.dtypes.split(","):
        verdicts = []
        for info in infos:
            found = run(info, dtype, arguments.samples, arguments.seed, sizes=arguments.sizes, **options)
            for each in {(v.outcome, v.form == "in-place"): v for v in found if v.outcome in FAILURES}.values():
                print(f"{each.outcome:8} {each.operator} {dtype} {each.form}: {each.detail[:500]}", flush=True)
            verdicts += found
        print(f"{dtype}: {summary(verdicts)}", flush=True)
        is_wrong |= any(verdict.outcome == "wrong" for verdict in verdicts)
    return is_wrong


if __name__ == "__main__":
    sys.exit(main())
