"""One workload's figures, taken in this process: `python -m benchmarks.measure {race,warm} NAME [CONTENDER ...]`."""

import ctypes
import gc
import json
import re
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import sferic
from benchmarks.workloads import WORKLOADS, Workload

COMPILERS = {"sferic": sferic.compile, "torch.compile": torch.compile}
ROUNDS = 15


def seconds(step: Callable[[], object], repeat: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeat):
        step()
    return (time.perf_counter() - start) / repeat


def check(got: Sequence[torch.Tensor], want: Sequence[torch.Tensor], tolerance: float, contender: str) -> None:
    for ours, eagers in zip(got, want, strict=True):
        error = (ours.double() - eagers.double()).norm() / (eagers.double().norm() + 1e-4)
        assert error <= tolerance, f"{contender} differs from eager by {error:.1e}"


def make_ready(workload: Workload, contender: str) -> tuple[Any, float]:
    """The compiled target, and what compiling it and running three steps took beyond three eager steps."""
    eager = min(seconds(lambda: workload.step(workload.target)) for _ in range(3))
    start = time.perf_counter()
    compiled = COMPILERS[contender](workload.target)
    seconds(lambda: workload.step(compiled), 3)
    ready = time.perf_counter() - start - 3 * eager
    check(workload.outcome(compiled), workload.outcome(workload.target), workload.tolerance, contender)
    assert contender != "sferic" or not sferic.stats(compiled).fallbacks, str(sferic.explain(compiled))
    return compiled, ready


def race(workload: Workload, contenders: list[str]) -> dict[str, Any]:
    runners, ready = {"eager": workload.target}, {}
    for contender in contenders:
        try:
            runners[contender], ready[contender] = make_ready(workload, contender)
        except RuntimeError:  # torch.compile refuses second derivatives
            if contender == "sferic":
                raise
    return {"step": step_seconds(workload, runners), "ready": ready, "floor": floor(workload)}


def step_seconds(workload: Workload, runners: dict[str, Any], rounds: int = ROUNDS) -> dict[str, float]:
    repeat = max(1, int(0.05 / min(seconds(lambda: workload.step(workload.target)) for _ in range(3))))
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):  # in turns, so that the machine's drift hits all alike
        for name, runner in runners.items():
            times[name].append(seconds(lambda runner=runner: workload.step(runner), repeat))
    return {name: statistics.median(t) for name, t in times.items()}


class FlopCounter(TorchDispatchMode):
    """torch's own hangs hooks on modules, which fail under `autograd.grad` of a leaf."""

    total = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.overloadpacket not in flop_registry:
            with self:
                if (result := op.decompose(*args, **(kwargs or {}))) is not NotImplemented:
                    return result
        result = op(*args, **(kwargs or {}))
        if formula := flop_registry.get(op.overloadpacket):
            self.total += formula(*args, **(kwargs or {}), out_val=result)
        return result


def floor(workload: Workload) -> dict[str, float]:
    """The seconds that a step's matmul FLOPs and its unavoidable memory traffic take at this machine's best rates."""
    with FlopCounter() as counter, torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        results = workload.step(workload.target)
    # Backward reads the inputs again, and an incoming gradient as large as the output.
    read = workload.inputs * (1 + workload.training) + list(results[:1]) * workload.training
    traffic = sum(x.nbytes for x in (*read, *results)) + workload.weight_reads * sum(w.nbytes for w in workload.weights)
    square, large = torch.randn(1536, 1536), torch.randn(2**24)
    product, copy = torch.empty_like(square), torch.empty_like(large)
    flop_rate = 2 * 1536**3 / min(seconds(lambda: torch.mm(square, square, out=product)) for _ in range(8))
    byte_rate = max(
        2 * large.nbytes / min(seconds(lambda: torch.neg(large, out=copy)) for _ in range(8)),
        large.nbytes / min(seconds(large.sum) for _ in range(8)),
    )
    return {"FLOPs": counter.total / flop_rate, "bandwidth": traffic / byte_rate}


def warm(workload: Workload) -> dict[str, Any]:
    """With a filled cache: the time to ready, and each side's peak memory over the same starting point."""
    workload.step(workload.target)
    outcome = workload.outcome(workload.target)
    check(outcome, outcome, 0, "eager")  # the code that a check pages in belongs to neither side
    del outcome
    start = resident_bytes("VmRSS")
    peaks = {"eager": peak_bytes(lambda: workload.step(workload.target)) - start}
    compiled, ready = make_ready(workload, "sferic")
    peaks["sferic"] = peak_bytes(lambda: workload.step(compiled)) - start
    return {"ready": ready, "peak": peaks}


def resident_bytes(field: str) -> int:
    if field == "VmRSS":
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_bytes(step: Callable[[], object]) -> int:
    resident_bytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    seconds(step, 3)
    return resident_bytes("VmHWM")


if __name__ == "__main__":
    mode, name, *contenders = sys.argv[1:]
    torch.manual_seed(0)
    print(json.dumps(race(WORKLOADS[name](), contenders) if mode == "race" else warm(WORKLOADS[name]())))
