"""Random tensor programs through `sferic.compile`, against eager: `python -m tests.transforms.fuzz --help`."""

import argparse
import collections
import random
import warnings

import torch

import sferic
from tests.support.differential import assert_same, observe
from tests.support.tensor_programs import draw_program

# The only reasons for which a random program may run eagerly.
REFUSALS = ("can't compile a write", "resized by `out=`", "an `out=` that resizes")


def check(program, **options):
    """Raise if any call differs from eager. Says if the program was "compiled", "refused", or "raises" in eager too."""
    function = program.function()
    compiled = sferic.compile(function, **options)
    calls = [(sizes, True) for sizes in program.sizes for _ in range(2)]
    if program.share:
        calls = [(program.sizes[0], False)] * 2 + calls

    def compare(seed):
        sizes, shared = calls[seed]
        want = observe(function, program, sizes, seed, shared)
        assert_same(observe(compiled, program, sizes, seed, shared), want)
        return want.error

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        errors = [compare(seed) for seed in range(len(calls))]
        if not sferic.stats(compiled).hits:
            compare(0)  # each call took another branch, so take the first one again
    complaints = [str(warning.message) for warning in caught if warning.category is sferic.SfericWarning]
    assert all(any(reason in text for reason in REFUSALS) for text in complaints), complaints
    if sferic.stats(compiled).hits:
        return "compiled"
    assert complaints or errors[0], f"compiled code served no call: {sferic.stats(compiled)}"
    return "refused" if complaints else "raises"


def runnable(name):
    """The executor, for tensors on the CPU: Triton is interpreted, and CuPy's CUDA C is built for the host."""
    if name == "triton":
        from tests.support.gpu.interpreter import Interpreted

        return Interpreted()
    if name == "cupy":
        from tests.support.gpu.shim import Shimmed

        return Shimmed()
    return name


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=20_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--executor", default="torch", choices=["torch", "cpu", "triton", "cupy"])
    args = parser.parse_args()
    torch.set_num_threads(1)
    counts = collections.Counter()
    for seed in range(args.first, args.first + args.programs):
        program = draw_program(random.Random(seed))
        try:
            counts[check(program, executors=[runnable(args.executor)])] += 1
        except Exception as error:
            counts["FAILED"] += 1
            print(f"seed {seed}: {type(error).__name__}: {error}{program}", flush=True)
        if counts.total() % 250 == 0 or counts.total() == args.programs:
            print(f"{counts.total()} programs through {args.executor}: {dict(counts)}", flush=True)
    raise SystemExit(bool(counts["FAILED"]))


if __name__ == "__main__":
    main()
