"""Training in two real processes, over gloo on the loopback interface, against eager."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(not torch.distributed.is_available(), reason="this build of torch has no torch.distributed")
@pytest.mark.parametrize("scenarios", ["ranks", pytest.param("dtensor_ranks", marks=pytest.mark.slow)])
def test_two_processes(tmp_path, scenarios):
    """One test for each file of scenarios in tests/support/, so that the processes start once."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    commands = [[sys.executable, "-m", f"tests.support.{scenarios}", str(rank), str(tmp_path)] for rank in range(2)]
    ranks = [subprocess.Popen(command, env=environment, cwd=Path(__file__).parents[2]) for command in commands]
    try:
        statuses = [rank.wait(600) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    outcomes = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    failures = [f"{name}:\n{text}" for outcome in outcomes for name, text in outcome.items() if text != "passed"]
    assert not failures, "\n".join(failures)
    assert statuses == [0, 0]
