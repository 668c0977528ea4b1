"""One workload under every contender: `python -m benchmarks.gpu.race NAME`.

It compiles and checks all contenders, waits for a line on its input, and then times them. Each finding is printed
as a line of JSON, so that a crash loses only what comes after it.
"""

import argparse
import contextlib
import functools
import json
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

import sferic
from benchmarks.gpu.workloads import WORKLOADS, Setting
from sferic.registry import discovery

MARK = "finding: "
TOLERANCE = 0.06  # of a norm: eager rounds to bfloat16 after every op, and compilers need not
WARM_UPS = 5  # steps: a trace, then a warm-up and a capture of forward, and the same of backward
Compiler = Callable[[Any], Any]


def contenders(is_kernel: bool, rehearsal: bool) -> dict[str, Compiler]:
    """Ours come first: should time run out, theirs are the slow ones to build."""
    if rehearsal:
        from tests.support.gpu.targets import on_host

        executors = {"triton": on_host("triton")}
    else:
        executors = {name: name for name in ("triton", "cupy", "nvfuser") if not discovery.find(name).unavailable()}
    ours = {f"sferic {name}": {"executors": [executor]} for name, executor in executors.items()}
    if not is_kernel:
        ours = dict(list(ours.items())[:1])
        ours |= {f"{name} + graphs": options | {"cuda_graphs": True} for name, options in ours.items()}
    found: dict[str, Compiler] = {"eager": lambda target: target}
    found |= {name: functools.partial(sferic.compile, strict=True, **options) for name, options in ours.items()}
    switch = {"disable": True} if rehearsal else {}
    found["torch.compile"] = functools.partial(torch.compile, **switch)
    found["reduce-overhead"] = lambda target: stepwise(torch.compile(target, mode="reduce-overhead", **switch))
    return found


def stepwise(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """With `reduce-overhead`, outputs last only until the next step, and torch must be told where that starts."""

    def call(*args: Any, **kwargs: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(*args, **kwargs)

    return call


def report(contender: str, **finding: Any) -> None:
    print(f"\n{MARK}{json.dumps({'contender': contender, **finding})}", flush=True)


@contextlib.contextmanager
def reporting_errors(contender: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        report(contender, failure=f"{type(error).__name__}: {error}".splitlines()[0])


def distance(got: Sequence[torch.Tensor], want: Sequence[torch.Tensor]) -> float:
    """The largest relative error of a result. Gradients that are all but zero are measured against the others."""
    floor = 0.01 * max(x.float().norm() for x in want[1:]) if want[1:] else 0
    errors = [
        (g.float() - w.float()).norm() / (w.float().norm() + floor * bool(at))
        for at, (g, w) in enumerate(zip(got, want, strict=True))
    ]
    return torch.stack(errors).max().item()


def seconds(step: Callable[[], Any], repeats: int, device: str) -> float:
    """The wall time of a step in a row of them, so that the host's share counts where it holds the GPU up."""
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    wait()
    return (time.perf_counter() - start) / repeats


def race(name: str, setting: Setting) -> None:
    torch.manual_seed(0)
    build, passes = WORKLOADS[name]
    workload = build(setting)
    want = [x.clone() for x in workload.step(workload.target)]
    steps, compiled = {}, {}
    for contender, compiler in contenders(passes is not None, setting.toy).items():
        with reporting_errors(contender):
            compiled[contender] = compiler(workload.target)
            step = functools.partial(workload.step, compiled[contender])
            ready = seconds(step, WARM_UPS, setting.device) * WARM_UPS
            error = distance(step(), want)
            report(contender, ready=ready, error=error)
            steps[contender] = step
            assert error < TOLERANCE, f"it differs from eager by {error:.1e}"
            if contender.startswith("sferic"):
                print(sferic.explain(compiled[contender]))
                stats = sferic.stats(compiled[contender])
                assert stats.hits and not stats.fallbacks, f"compiled code didn't serve it: {stats}"
    report("", waiting=True)
    sys.stdin.readline()
    if passes is not None:
        source = workload.inputs[0].detach()
        steps["copy"] = functools.partial(torch.empty_like(source).copy_, source)
    rounds, repeats = setting.pick((5, 20 if passes else 3), (1, 1))
    times: dict[str, list[float]] = {contender: [] for contender in steps}
    for _ in range(rounds):
        for contender, step in steps.items():
            with reporting_errors(contender):
                step()
                times[contender].append(seconds(step, repeats, setting.device))
    medians = {contender: statistics.median(found) for contender, found in times.items() if found}
    copy = medians.pop("copy", None)
    for contender, median in medians.items():
        report(contender, seconds=median, share=passes and copy and copy / 2 * passes / median)


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=WORKLOADS)
    parser.add_argument("--rehearse", action="store_true", help="at toy size, on the CPU")
    options = parser.parse_args(arguments)
    race(options.name, Setting("cpu", toy=True) if options.rehearse else Setting("cuda"))


if __name__ == "__main__":
    main(sys.argv[1:])
