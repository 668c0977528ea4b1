"""A rehearsal of `make gpu-check`, so that the script works on the day that it meets a GPU."""

import io
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu import check, race
from benchmarks.gpu.workloads import WORKLOADS
from tests.support.gpu.cases import ALL_CASES

pytest.importorskip("triton")
ROOT = Path(__file__).parents[3]


def test_make_runs_the_tests_then_a_workload_and_ends_with_the_table(tmp_path):
    command = ["make", "-s", "gpu-rehearse", f"GPU_PYTHON={sys.executable}", f"ARGS=--logs {tmp_path} rotary_infer"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    table = (tmp_path / "table.txt").read_text()
    assert done.stdout.endswith(table)
    assert "1 passed" in table
    assert [line.count("%") for line in table.splitlines() if line.startswith("rotary_infer")] == [1, 1, 1, 1]


def test_a_group_of_tests_that_crashes_hides_no_other(tmp_path):
    for name, body in (("crash", "__import__('os')._exit(9)"), ("fine", "assert 1")):
        (tmp_path / f"test_{name}.py").write_text(f"def test(): {body}")
    tables = check.check({name: [str(tmp_path / f"test_{name}.py")] for name in ("crash", "fine")}, [], [], tmp_path)
    assert "crash  FAILED: exit status 9" in tables
    assert "fine   1 passed" in tables


def test_a_contender_that_fails_or_is_wrong_hides_no_other(capsys, monkeypatch):
    contenders = {"broken": lambda f: 1 / 0, "wrong": lambda f: lambda *args: -f(*args), "eager": lambda f: f}
    monkeypatch.setattr(race, "contenders", lambda *_: contenders)
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    race.main(["rotary_infer", "--rehearse"])
    output = capsys.readouterr().out
    assert '"broken", "failure": "ZeroDivisionError' in output
    assert '"wrong", "failure": "AssertionError: it differs from eager' in output
    assert '"eager", "seconds"' in output


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_workload_is_checked_and_timed_under_every_contender(name, capsys, monkeypatch):
    if WORKLOADS[name][1] is None:
        pytest.importorskip("transformers")
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    race.main([name, "--rehearse"])
    output = capsys.readouterr().out
    assert '"failure"' not in output
    assert output.count('"seconds"') == (4 if WORKLOADS[name][1] else 5)


def test_a_job_that_hangs_is_stopped_and_reported(tmp_path):
    job = check.Job("stuck", ["-c", "import threading; threading.Event().wait()"], tmp_path)
    job.wait(deadline=0)
    assert check.race_rows([job])[1][-1] == "FAILED: ran out of time"


def test_the_parts_of_the_suite_cover_each_case_once():
    selections = [arguments[-1] for name, arguments in check.TESTS.items() if name.startswith("cupy")]
    for name in ALL_CASES:
        test = f"test_gpu_suite.py test_against_eager[cupy-{name}]"
        words = {word: word in test for word in " ".join(selections).replace("(", " ").replace(")", " ").split()}
        assert sum(eval(selection, words) for selection in selections) == 1, name
    assert all((ROOT / arguments[0]).exists() for arguments in check.TESTS.values())
