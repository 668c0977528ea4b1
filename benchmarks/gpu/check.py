"""Run the GPU tests, then race the workloads, and print a table: `make gpu-check`.

Each group of tests and each workload has a process of its own, so that one fault, even one that ruins the CUDA
context, hides nothing else. They build side by side, and are timed one at a time. Logs go to the folder `--logs`.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.race import MARK
from benchmarks.gpu.workloads import WORKLOADS

SUITE = "tests/executors/gpu/test_gpu_suite.py"
# The suite is cut by the names of its cases, into parts of about equal length.
_PARTS = ("symbolic or split or looped", "arithmetic or functions or backward or cross", "norm or reduction or vectors")
_DISJOINT = [" and not ".join(f"({part})" for part in reversed(_PARTS[: at + 1])) for at in range(len(_PARTS))]
_DISJOINT.append(f"not ({' or '.join(_PARTS)})")
TESTS = {
    **{
        f"{library} suite {number}": [SUITE, "-k", f"{library} and {part}"]
        for library in ("triton", "cupy")
        for number, part in enumerate(_DISJOINT, 1)
    },
    "nvfuser suite": [SUITE, "-k", "nvfuser"],
    "mixing": ["tests/executors/gpu/test_gpu_mixing.py"],
    "launches": ["tests/executors/gpu/test_gpu_launches.py"],
    "cuda graphs": ["tests/runtime/test_cuda_graph_replay.py"],
}
REHEARSED_TESTS = {"triton suite": [SUITE, "-k", "triton and single_element"]}

# Seconds from the start by which the tests, the builds and the timings must be over.
TESTS_END, BUILDS_END, TIMINGS_END = 150, 390, 460


class Job:
    """A Python process, with its output in a file."""

    def __init__(self, name: str, arguments: Sequence[str], logs: Path) -> None:
        self.name = name
        self.log = logs / f"{name.replace(' ', '_')}.log"
        settings = {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "4"}
        environment = settings | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "HF_HUB_OFFLINE": "1"} | dict(os.environ)
        with self.log.open("w") as log:
            streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": log, "stderr": subprocess.STDOUT}
            self.process = subprocess.Popen([sys.executable, *arguments], env=environment, process_group=0, **streams)
        self.is_late = False

    def lines(self) -> list[str]:
        return self.log.read_text(errors="replace").splitlines()

    def findings(self) -> list[dict[str, Any]]:
        return [
            json.loads(line.removeprefix(MARK)) for line in self.lines() if line.startswith(MARK) and line[-1] == "}"
        ]

    def wait(self, deadline: float, until: Callable[[], bool] = lambda: False) -> None:
        while self.process.poll() is None and not until():
            if time.monotonic() > deadline:
                self.is_late = True
                self.stop()
            time.sleep(0.1)

    def proceed(self) -> None:
        if self.process.poll() is None and self.process.stdin:
            self.process.stdin.close()

    def stop(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    @property
    def fault(self) -> str | None:
        if self.is_late:
            return "ran out of time"
        last = next((line for line in reversed(self.lines()) if line.strip()), "")
        return f"exit status {self.process.returncode}: {last}" if self.process.returncode else None


def test_rows(jobs: Sequence[Job]) -> list[list[str]]:
    rows = [["tests", "result"]]
    for job in jobs:
        summary = next((line for line in reversed(job.lines()) if re.search(r" in \d+\.\d+s", line)), None)
        rows.append([job.name, f"{'FAILED: ' * bool(job.fault)}{summary or job.fault}"])
    return rows


def race_rows(jobs: Sequence[Job]) -> list[list[str]]:
    rows = [["workload", "contender", "ms", "x eager", "x compile", "of copy", "ready s", "error", ""]]
    for job in jobs:
        results: dict[str, dict[str, Any]] = {}
        for finding in job.findings():
            results.setdefault(finding["contender"], {}).update(finding)
        results.pop("", None)
        baselines = [results.get(name, {}).get("seconds") for name in ("eager", "torch.compile")]
        for contender, result in results.items():
            seconds = result.get("seconds")
            figures = [seconds and seconds * 1e3, *(seconds and other and other / seconds for other in baselines)]
            figures += [result.get(key) for key in ("share", "ready", "error")]
            formats = (".3f", ".2f", ".2f", ".0%", ".1f", ".0e")
            cells = ["-" if x is None else format(x, spec) for x, spec in zip(figures, formats, strict=True)]
            rows.append(
                [job.name, contender, *cells, f"FAILED: {result['failure']}"[:100] if "failure" in result else ""]
            )
        if job.fault:
            rows.append([job.name, *["-"] * 7, f"FAILED: {job.fault}"[:100]])
    return rows


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def check(tests: dict[str, list[str]], names: Sequence[str], flags: Sequence[str], logs: Path) -> str:
    """Run it all, and give the tables."""
    start = time.monotonic()
    jobs: list[Job] = []
    try:
        pytest = ["-m", "pytest", "-q", "--tb=short", "-m", "slow or not slow", "-p", "no:cacheprovider"]
        jobs += (test_jobs := [Job(name, [*pytest, *arguments], logs) for name, arguments in tests.items()])
        for job in test_jobs:
            job.wait(start + TESTS_END)
            print(f"{job.name}: {job.fault or 'passed'}", flush=True)
            print(*[line[:160] for line in job.lines() if line.startswith(("FAILED", "ERROR"))][:5], sep="\n", end="")
        jobs += (races := [Job(name, ["-m", "benchmarks.gpu.race", name, *flags], logs) for name in names])
        for job in races:
            job.wait(start + BUILDS_END, until=lambda job=job: any("waiting" in found for found in job.findings()))
        for job in races:
            job.proceed()
            job.wait(start + TIMINGS_END)
    finally:
        for job in jobs:
            job.stop()
    footer = f"{time.monotonic() - start:.0f} s in all. The logs are in {logs}."
    return "\n\n".join([table(test_rows(test_jobs)), table(race_rows(races)), footer])


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS), help=f"workloads: {', '.join(WORKLOADS)}")
    parser.add_argument("--rehearse", action="store_true", help="at toy size, on the CPU; the figures mean nothing")
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--logs", type=Path, default=Path("build/gpu-check"))
    options = parser.parse_args(arguments)
    if not options.rehearse and not torch.cuda.is_available():
        parser.exit(2, "torch finds no GPU. To try the script itself on the CPU, run: make gpu-rehearse\n")
    options.logs.mkdir(parents=True, exist_ok=True)
    tests = {} if options.no_tests else REHEARSED_TESTS if options.rehearse else TESTS
    tables = check(tests, options.names, ["--rehearse"] * options.rehearse, options.logs)
    machine = "A rehearsal on the CPU, whose figures mean nothing" if options.rehearse else torch.cuda.get_device_name()
    text = f"{machine}; torch {torch.__version__}\n\n{tables}\n"
    (options.logs / "table.txt").write_text(text)
    print(f"\n{text}", end="")
    return int("FAILED" in tables)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
