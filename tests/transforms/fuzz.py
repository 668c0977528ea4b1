"""Random tensor programs through `sferic.compile`, against eager: `python -m tests.transforms.fuzz --help`."""

import argparse
import collections
import multiprocessing
import random
import warnings

import torch

import sferic
from tests.support.differential import assert_same, observe
from tests.support.tensor_programs import FAMILIES, draw_program

# The only reasons for which a random program may run eagerly.
REFUSALS = (
    "can't compile a write",
    "taken with grad mode off",
    "resized by `out=`",
    "an `out=` that resizes",
    "is kept",
    "history can't be foreseen",
)
# Those for which a backward inside it may be an opaque call.
SPLITS = (
    "from before the call",
    "would see a write",
    "freed only in part",
    "` raises",
    "keeps its gradient",
    "is a view of the one",
    "a lazy conjugate",
)
AFTER_ERRORS = ("on this call's data", "the interpreter raised")  # where eager raises too


def check(program, **options):
    """Raise if any call differs from eager. Says if the program was "compiled", "split", "refused", or "raises"."""
    function = program.function()
    compiled = sferic.compile(function, **options)
    calls = [(setting, True) for setting in program.settings for _ in range(2)]
    if program.share:
        calls = [(program.settings[0], False)] * 2 + calls
    calls += calls[-1:] * 2  # new data alone can change a size
    nudges = (-7, -4, -2, -1, 1, 3, 5, 8) if program.is_extreme else ()

    def compare(seed):
        setting, shared = calls[seed]
        want = observe(function, program, setting, seed, shared)
        neighbours = [observe(function, program, setting, seed, shared, nudge) for nudge in nudges]
        precise = observe(function, program.in_float64(), setting, seed, shared) if nudges else None
        try:
            got = observe(compiled, program, setting, seed, shared)
            assert_same(got, want, not program.rounds, neighbours, precise)
        except AssertionError as error:
            raise AssertionError(f"call {seed}, with {setting}: {error}") from None
        return want.error

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        errors = [compare(seed) for seed in range(len(calls))]
        for _ in range(4):  # each call took another branch, or found another segment, so make the first one again
            if not sferic.stats(compiled).hits:
                compare(0)
    complaints = [str(warning.message) for warning in caught if warning.category is sferic.SfericWarning]
    excuses = AFTER_ERRORS * any(errors)
    assert all(any(reason in text for reason in REFUSALS + excuses) for text in complaints), complaints
    reasons = [call.reason for call in compiled.__sferic__.opaque_calls]
    assert all(any(known in reason for known in SPLITS + REFUSALS + excuses) for reason in reasons), reasons
    if sferic.stats(compiled).hits:
        return "split" if reasons else "compiled"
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


def drawn(seed, families):
    family = families[seed % len(families)]
    return family, draw_program(random.Random(seed), family)


def work(seeds, families, executor, sender):
    for seed in seeds:
        try:
            sender.send((check(drawn(seed, families)[1], executors=[runnable(executor)]), ""))
        except Exception as error:
            sender.send(("FAILED", f"{type(error).__name__}: {error}"))


def verdicts(seeds, families, executor):
    """(seed, verdict, detail) for each program. They run in a child process, so that a crash is one more failure."""
    context = multiprocessing.get_context("fork")
    seeds = collections.deque(seeds)
    while seeds:
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=work, args=(seeds, families, executor, sender), daemon=True)
        child.start()
        sender.close()
        try:
            while seeds:
                seed = seeds.popleft()
                yield seed, *receiver.recv()
        except EOFError:
            yield seed, "FAILED", "the process died"
        child.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=20_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--executor", default="torch", choices=["torch", "cpu", "triton", "cupy"])
    parser.add_argument(
        "--families", nargs="+", default=list(FAMILIES), choices=FAMILIES, help="seeds take them in turn"
    )
    args = parser.parse_args()
    torch.set_num_threads(1)
    counts = collections.Counter()
    for seed, verdict, detail in verdicts(range(args.first, args.first + args.programs), args.families, args.executor):
        counts[verdict] += 1
        if detail:
            family, program = drawn(seed, args.families)
            print(f"seed {seed} ({family}): {detail}{program}", flush=True)
        if counts.total() % 250 == 0 or counts.total() == args.programs:
            print(f"{counts.total()} programs through {args.executor}: {dict(counts)}", flush=True)
    raise SystemExit(bool(counts["FAILED"]))


if __name__ == "__main__":
    main()
