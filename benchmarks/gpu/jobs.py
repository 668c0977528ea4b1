"""The processes of `make gpu-check`, and the tables that are read from their logs."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.gpu.race import MARK

SETTINGS = {
    "PYTHONUNBUFFERED": "1",
    "OMP_NUM_THREADS": "2",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "HF_HUB_OFFLINE": "1",
}


class Job:
    """A Python process, with its output in a file."""

    def __init__(self, name: str, arguments: Sequence[str], logs: Path) -> None:
        self.name = name
        self.log = logs / f"{name.replace(' ', '_')}.log"
        with self.log.open("w") as log:
            streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": log, "stderr": subprocess.STDOUT}
            environment = SETTINGS | dict(os.environ)
            self.process = subprocess.Popen([sys.executable, *arguments], env=environment, process_group=0, **streams)
        self.is_late = self.is_stopped = False

    def lines(self) -> list[str]:
        return self.log.read_text(errors="replace").splitlines()

    def findings(self) -> list[dict[str, Any]]:
        return [
            json.loads(line.removeprefix(MARK)) for line in self.lines() if line.startswith(MARK) and line[-1] == "}"
        ]

    def wait_until(self, condition: Callable[[], bool], deadline: float) -> None:
        while self.process.poll() is None and not condition() and time.monotonic() < deadline:
            time.sleep(0.1)

    def finish(self, deadline: float) -> None:
        """Let it go on, and stop it at the deadline."""
        if self.process.stdin and time.monotonic() < deadline:
            self.process.stdin.close()
        self.wait_until(bool, deadline)
        self.stop()

    def stop(self) -> None:
        """End it, with the processes that it has started."""
        if not self.is_stopped:
            self.is_stopped, self.is_late = True, self.process.poll() is None
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    @property
    def fault(self) -> str | None:
        if self.is_late or self.process.poll() is None:
            return "ran out of time"
        last = next((line for line in reversed(self.lines()) if line.strip()), "")
        return f"exit status {self.process.returncode}: {last}" if self.process.returncode else None


def test_rows(jobs: Sequence[Job]) -> list[list[str]]:
    rows = [["tests", "result"]]
    for job in jobs:
        lines = job.lines()
        summary = next((line.strip("= ") for line in reversed(lines) if re.search(r" in \d+\.\d+s", line)), None)
        started = [found[1] for line in lines if (found := re.match(r"\S*\.py::(\S+)", line))]
        unfinished = f"{job.fault}, in {started[-1]}" if started else job.fault
        rows.append([job.name, f"{'FAILED: ' * bool(job.fault)}{summary or unfinished}"])
        rows += [["", line[:160]] for line in lines if re.match(r"(FAILED|ERROR) \S*\.py", line)][:5]
    return rows


def results_of(jobs: Sequence[Job]) -> dict[str, dict[str, dict[str, Any]]]:
    """All that is known of each contender, by workload. A job's fault goes to the contender that it had reached."""
    results: dict[str, dict[str, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
    for job in jobs:
        workload, latest = job.name.split()
        for finding in job.findings():
            if finding["contender"]:
                latest = finding["contender"]
                results[workload][latest].update(finding)
        if job.fault:
            results[workload][latest].setdefault("failure", job.fault)
    return results


def race_rows(jobs: Sequence[Job]) -> list[list[str]]:
    rows = [["workload", "contender", "ms", "x eager", "x compile", "of copy", "kernels", "ready s", "error", ""]]
    for workload, results in results_of(jobs).items():
        baselines = [results.get(name, {}).get("seconds") for name in ("eager", "torch.compile")]
        for contender, result in results.items():
            seconds, kernels = result.get("seconds"), result.get("kernels")
            figures = [seconds and seconds * 1e3, *(seconds and other and other / seconds for other in baselines)]
            figures += [result.get("share"), sum(count for _, count, _ in kernels) if kernels else None]
            figures += [result.get("ready"), result.get("error")]
            formats = (".3f", ".2f", ".2f", ".0%", "d", ".1f", ".0e")
            cells = ["-" if x is None else format(x, spec) for x, spec in zip(figures, formats, strict=True)]
            failure = f"FAILED: {result['failure']}"[:100] if "failure" in result else ""
            rows.append([workload, contender, *cells, failure])
    return rows


def profile_rows(jobs: Sequence[Job]) -> list[list[str]]:
    rows = [["workload", "contender", "us", "launches", "kernel"]]
    for workload, results in results_of(jobs).items():
        for contender, result in results.items():
            kernels = result.get("kernels", ())
            rows += [[workload, contender, f"{micros:.1f}", str(count), name] for micros, count, name in kernels]
    return rows


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
