"""Run the GPU tests, then race the workloads, and print a table: `make gpu-check`.

Each group of tests, and each team on each workload, has a process of its own, so that one fault, even one that ruins
the CUDA context, hides nothing else. The tests run side by side. Then each race has the GPU to itself, from its build
to its profile, and all of Sferic's come first. Logs go to the folder `--logs`. If the variable OUT names a folder, the
table and an archive of the logs go there too.
"""

import argparse
import os
import shutil
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from benchmarks.gpu.jobs import Job, profile_rows, race_rows, table, test_rows
from benchmarks.gpu.race import TEAMS
from benchmarks.gpu.workloads import WORKLOADS
from tests.support import standin

SUITE = "tests/executors/gpu/test_suite.py"
MODELS = "tests/executors/gpu/test_models.py"
# The suite is cut by the names of its cases, into parts of about equal length.
_PARTS = ("symbolic or split or looped", "arithmetic or functions or backward or cross", "norm or reduction or vectors")
_DISJOINT = [" and not ".join(f"({part})" for part in reversed(_PARTS[: at + 1])) for at in range(len(_PARTS))]
_DISJOINT.append(f"not ({' or '.join(_PARTS)})")
# These use no CUDA tensor, but depend on the machine's compilers and its version of torch.
_ON_THE_HOST = (
    "tests/api/dispatch/test_under_dynamo.py",
    "tests/frontends/bytecode/test_faults.py",
    "tests/executors/cpu/native/test_compiler_and_loader.py",
)
TESTS = {
    **{
        f"{library} suite {number}": [SUITE, "-k", f"{library} and {part}"]
        for library in ("triton", "cupy")
        for number, part in enumerate(_DISJOINT, 1)
    },
    "rest of the suite": [SUITE, "-k", "not triton and not cupy"],
    "gpt2": [MODELS, "-k", "gpt2"],
    "llama": [MODELS, "-k", "llama and not gpt2"],
    "other models": [MODELS, "-k", "not llama and not gpt2"],
    **{
        Path(file).stem.removeprefix("test_").replace("_", " "): [file]
        for file in (*standin.cuda_tests(), *_ON_THE_HOST)
        if not file.endswith((SUITE, MODELS))
    },
}
REHEARSED_TESTS = {"triton suite": [SUITE, "-k", "triton and single_element"]}
# Verbose, pytest names each test as it starts. One that takes long has its stack printed.
PYTEST = ["-m", "pytest", "-v", "--tb=short", "-m", "slow or not slow", "-p", "no:cacheprovider"]
PYTEST += ["-o", "faulthandler_timeout=90"]

# Seconds from the start by which the tests, and everything, must be over; and the most that one race may take.
TESTS_END, END, LONGEST_RACE = 180, 530, 130


class Check:
    def __init__(self, title: str, logs: Path, out: Path | None) -> None:
        self.title, self.logs, self.out = title, logs, out
        self.tests: list[Job] = []
        self.races: list[Job] = []
        self.start = time.monotonic()

    def run(self, tests: dict[str, list[str]], names: Sequence[str], flags: Sequence[str]) -> str:
        """Run it all, and give the tables. They are saved as it goes, so that being killed loses only the last job."""
        try:
            self.tests += (Job(name, [*PYTEST, *arguments], self.logs) for name, arguments in tests.items())
            for team in TEAMS:
                command = ["-m", "benchmarks.gpu.race", *flags]
                self.races += (Job(f"{name} {team}", [*command, name, team], self.logs) for name in names)
            for job, deadline in self._turns():
                job.finish(deadline)
                print(f"{job.name}: {job.fault or 'done'}", flush=True)
                self._save()
        finally:
            for job in (*self.tests, *self.races):
                job.stop()
            text = self._save()
        return text

    def _turns(self) -> Iterator[tuple[Job, float]]:
        yield from ((job, self.start + TESTS_END) for job in self.tests)
        for job in self.races:  # an import would take the host's time from the race that is being timed
            job.wait_until(lambda job=job: bool(job.findings()), self.start + TESTS_END)
        yield from ((job, min(time.monotonic() + LONGEST_RACE, self.start + END)) for job in self.races)

    def _save(self) -> str:
        footer = f"{time.monotonic() - self.start:.0f} s in all. The logs are in {self.logs}.\n"
        text = "\n\n".join([self.title, table(test_rows(self.tests)), table(race_rows(self.races)), footer])
        (self.logs / "table.txt").write_text(text)
        (self.logs / "kernels.txt").write_text(table(profile_rows(self.races)) + "\n")
        if self.out:
            (self.out / "gpu-check.txt").write_text(text)
            shutil.make_archive(str(self.out / "gpu-check"), "gztar", self.logs)
        return text


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS), help=f"workloads: {', '.join(WORKLOADS)}")
    parser.add_argument("--rehearse", action="store_true", help="at toy size, on the CPU; the figures mean nothing")
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--logs", type=Path, default=Path("build/gpu-check"))
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if name not in WORKLOADS]:
        parser.error(f"there is no workload called {unknown[0]}. The workloads are: {', '.join(WORKLOADS)}")
    if not options.rehearse and not torch.cuda.is_available():
        parser.exit(2, "torch finds no GPU. To try the script itself on the CPU, run: make gpu-rehearse\n")
    out = Path(os.environ["OUT"]) if os.environ.get("OUT") else None
    if out and out.resolve().is_relative_to(options.logs.resolve()):
        parser.error(f"OUT gets an archive of {options.logs}, so it must lie outside that folder")
    for folder in filter(None, (options.logs, out)):
        folder.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the jobs are stopped, and the tables saved
    tests = {} if options.no_tests else REHEARSED_TESTS if options.rehearse else TESTS
    machine = "A rehearsal on the CPU, whose figures mean nothing" if options.rehearse else torch.cuda.get_device_name()
    check = Check(f"{machine}; torch {torch.__version__}", options.logs, out)
    text = check.run(tests, options.names, ["--rehearse"] * options.rehearse)
    print(f"\n{text}", end="")
    return int("FAILED" in text)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
