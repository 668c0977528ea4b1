"""A rehearsal of `make gpu-check`, so that the script works on the day that it meets a GPU."""

import io
import os
import re
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest

from benchmarks.gpu import check, jobs, race
from benchmarks.gpu.workloads import WORKLOADS
from tests.support import standin
from tests.support.gpu.cases import ALL_CASES

pytest.importorskip("triton")
ROOT = Path(__file__).parents[3]


def test_make_runs_the_tests_then_a_workload_and_leaves_a_table_and_an_archive(tmp_path):
    logs, out = tmp_path / "logs", tmp_path / "out"
    command = ["make", "-s", "gpu-rehearse", f"GPU_PYTHON={sys.executable}", f"ARGS=--logs {logs} rotary_infer"]
    environment = os.environ | {"OUT": str(out), "PYTEST_ADDOPTS": "-vv"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert sorted(path.name for path in out.iterdir()) == ["gpu-check.tar.gz", "gpu-check.txt"]
    table = (out / "gpu-check.txt").read_text()
    assert done.stdout.endswith(table)
    assert "1 passed" in table
    assert [line.count("%") for line in table.splitlines() if line.startswith("rotary_infer")] == [1, 1, 1, 1]
    with tarfile.open(out / "gpu-check.tar.gz") as archive:
        assert {Path(name).name for name in archive.getnames()} >= {path.name for path in logs.iterdir()}
        assert re.search(rb"rotary_infer +eager .* aten::mul", archive.extractfile("./kernels.txt").read())


def test_a_group_of_tests_that_crashes_is_named_and_hides_no_other(tmp_path):
    for name, body in (("crash", "__import__('os')._exit(9)"), ("fine", "assert 1")):
        (tmp_path / f"test_{name}.py").write_text(f"def test_{name}(): {body}")
    tests = {name: [str(tmp_path / f"test_{name}.py")] for name in ("crash", "fine")}
    tables = check.Check("", tmp_path, None).run(tests, [], [])
    assert re.search("crash  FAILED: exit status 9.*, in test_crash", tables)
    assert "fine   1 passed" in tables


def test_a_test_that_hangs_is_stopped_and_named(tmp_path):
    (tmp_path / "test_slow.py").write_text("def test_stuck(): __import__('threading').Event().wait()")
    job = jobs.Job("slow", [*check.PYTEST, str(tmp_path / "test_slow.py")], tmp_path)
    job.wait_until(lambda: "test_stuck" in job.log.read_text(), deadline=time.monotonic() + 120)
    job.finish(deadline=0)
    assert jobs.test_rows([job])[1] == ["slow", "FAILED: ran out of time, in test_stuck"]


RACE = """
import json, sys, threading
name, team, turns = sys.argv[1:]
def note(text): print(text, file=open(turns, "a"), flush=True)
def report(**finding): print("finding:", json.dumps(finding), flush=True)
report(contender="", waiting=True)
sys.stdin.readline()
note(f"{name} {team}")
report(contender=team)
if (name, team) == ("a", "peers"):
    threading.Event().wait()
report(contender=team, seconds=1)
note("done")
"""


def test_races_take_turns_with_ours_first_and_a_late_peer_costs_only_its_own_row(tmp_path, monkeypatch):
    class Scripted(jobs.Job):
        def __init__(self, name, arguments, logs):
            super().__init__(name, ["-c", RACE, *arguments[-2:], tmp_path / "turns"], logs)

        def finish(self, deadline):
            if self.name == "a peers":
                self.process.stdin.close()
                self.wait_until(lambda: len(self.findings()) > 1, deadline)
            super().finish(0 if self.name == "a peers" else deadline)

    monkeypatch.setattr(check, "Job", Scripted)
    tables = check.Check("", tmp_path, None).run({}, ["a", "b"], [])
    turns = ["a ours", "done", "b ours", "done", "a peers", "b peers", "done"]
    assert (tmp_path / "turns").read_text().splitlines() == turns
    assert tables.count("1000.000") == 3 and re.search("a +peers .*FAILED: ran out of time", tables)


def test_a_contender_that_fails_or_is_wrong_hides_no_other(capsys, monkeypatch):
    contenders = {"broken": lambda f: 1 / 0, "wrong": lambda f: lambda *args: -f(*args), "eager": lambda f: f}
    monkeypatch.setitem(race.TEAMS, "ours", lambda *_: contenders)
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    race.main(["rotary_infer", "ours", "--rehearse"])
    output = capsys.readouterr().out
    assert '"broken", "failure": "ZeroDivisionError' in output
    assert '"wrong", "failure": "AssertionError: it differs from eager' in output
    assert '"eager", "seconds"' in output


@pytest.mark.parametrize(
    "name",  # `make test` takes one kernel with a backward, and one model
    [pytest.param(n, marks=[pytest.mark.slow] * (n not in ("cross_entropy_train", "llama_decode"))) for n in WORKLOADS],
)
def test_each_workload_is_checked_timed_and_profiled_under_every_contender(name, capsys, monkeypatch):
    if WORKLOADS[name][1] is None:
        pytest.importorskip("transformers")
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    for team in race.TEAMS:
        race.main([name, team, "--rehearse"])
    output = capsys.readouterr().out
    assert '"failure"' not in output
    assert output.count('"seconds"') == output.count('"kernels": [[') == (4 if WORKLOADS[name][1] else 5)


def test_the_parts_of_the_suite_cover_each_case_once():
    selections = [arguments[-1] for name, arguments in check.TESTS.items() if name.startswith("cupy suite")]
    for name in ALL_CASES:
        test = f"test_suite.py test_against_eager[cupy-{name}]"
        words = {word: word in test for word in " ".join(selections).replace("(", " ").replace(")", " ").split()}
        assert sum(eval(selection, words) for selection in selections) == 1, name
    assert all((ROOT / arguments[0]).exists() for arguments in check.TESTS.values())


def test_every_file_of_cuda_tests_is_run():
    assert {ROOT / arguments[0] for arguments in check.TESTS.values()} >= set(map(Path, standin.cuda_tests()))
