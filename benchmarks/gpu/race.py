"""One workload under one team of contenders: `python -m benchmarks.gpu.race NAME TEAM`.

It imports what it needs, and leaves the GPU alone until its input ends. Then it builds, checks and times each
contender, and profiles them last. Each finding is a line of JSON, so that a crash loses only what comes after it.
"""

import argparse
import contextlib
import functools
import importlib
import json
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd import DeviceType

import sferic
from benchmarks.gpu.workloads import WORKLOADS, Setting
from sferic import registry

MARK = "finding: "
TOLERANCE = 0.06  # of a norm: eager rounds to bfloat16 after every op, and compilers need not
WARM_UPS = 5  # steps: a trace, then a warm-up and a capture of forward, and the same of backward
Compiler = Callable[[Any], Any]
Step = Callable[[], Any]


def ours(is_kernel: bool, rehearsal: bool) -> dict[str, Compiler]:
    if rehearsal:
        from tests.support.gpu.targets import on_host

        executors = {"triton": on_host("triton")}
    else:
        executors = {name: name for name in ("triton", "cupy", "nvfuser") if not registry.find(name).unavailable()}
    found = {f"sferic {name}": {"executors": [executor]} for name, executor in executors.items()}
    if not is_kernel:
        found = dict(list(found.items())[:1])
        found |= {f"{name} + graphs": options | {"cuda_graphs": True} for name, options in found.items()}
    compilers = {name: functools.partial(sferic.compile, strict=True, **options) for name, options in found.items()}
    return {"eager": lambda target: target, **compilers}


def peers(is_kernel: bool, rehearsal: bool) -> dict[str, Compiler]:
    switch = {"disable": True} if rehearsal else {}
    return {
        "torch.compile": functools.partial(torch.compile, **switch),
        "reduce-overhead": lambda target: stepwise(torch.compile(target, mode="reduce-overhead", **switch)),
    }


TEAMS = {"ours": ours, "peers": peers}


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


def seconds(step: Step, repeats: int, device: str) -> float:
    """The wall time of a step in a row of them, so that the host's share counts where it holds the GPU up."""
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    wait()
    return (time.perf_counter() - start) / repeats


def profile(step: Step, setting: Setting) -> list[tuple[float, int, str]]:
    """The microseconds, launches and name of each kernel of one step, slowest first. In a rehearsal, of each op."""
    for repeats in setting.pick((WARM_UPS, 1), (1,)):  # under the profiler, Sferic runs a program of its own
        with torch.profiler.profile() as profiler:
            seconds(step, repeats, setting.device)
    events = [event for event in profiler.key_averages() if not event.is_user_annotation]
    if setting.device == "cpu":
        rows = [(event.self_cpu_time_total, event.count, event.key) for event in events]
    else:
        rows = [(e.self_device_time_total, e.count, e.key) for e in events if e.device_type == DeviceType.CUDA]
    return sorted(rows, reverse=True)


def race(name: str, team: str, setting: Setting) -> None:
    torch.manual_seed(0)
    build, passes = WORKLOADS[name]
    workload = build(setting)
    want = [x.clone() for x in workload.step(workload.target)]
    rounds, repeats = setting.pick((5, 20 if passes else 3), (1, 1))

    def median(step: Step) -> float:
        return statistics.median(seconds(step, repeats, setting.device) for _ in range(rounds))

    least = None  # the time in which a device copy moves as many bytes as the workload must
    if passes is not None:
        source = workload.inputs[0].detach()
        least = median(functools.partial(torch.empty_like(source).copy_, source)) / 2 * passes
    steps = {}
    for contender, compiler in TEAMS[team](passes is not None, setting.toy).items():
        report(contender)
        with reporting_errors(contender):
            compiled = compiler(workload.target)
            step = functools.partial(workload.step, compiled)
            ready = seconds(step, WARM_UPS, setting.device) * WARM_UPS
            error = distance(step(), want)
            report(contender, ready=ready, error=error)
            steps[contender], taken = step, median(step)
            report(contender, seconds=taken, share=least and least / taken)
            assert error < TOLERANCE, f"it differs from eager by {error:.1e}"
            if contender.startswith("sferic"):
                print(sferic.explain(compiled))
                stats = sferic.stats(compiled)
                assert stats.hits and not stats.fallbacks, f"compiled code didn't serve it: {stats}"
    # The profiler slows every later launch of its process, so nothing is timed after it.
    for contender, step in steps.items():
        with reporting_errors(contender):
            report(contender, kernels=profile(step, setting))


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=WORKLOADS)
    parser.add_argument("team", choices=TEAMS)
    parser.add_argument("--rehearse", action="store_true", help="at toy size, on the CPU")
    options = parser.parse_args(arguments)
    if WORKLOADS[options.name][1] is None:
        importlib.import_module("transformers.modeling_utils")
    if options.team == "peers" and not options.rehearse:
        importlib.import_module("torch._inductor.compile_fx")
    report("", waiting=True)
    sys.stdin.readline()
    race(options.name, options.team, Setting("cpu", toy=True) if options.rehearse else Setting("cuda"))


if __name__ == "__main__":
    main(sys.argv[1:])
