"""Training in two real processes, over gloo on the loopback interface, against eager."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(not torch.distributed.is_available(), reason="this build of torch has no torch.distributed")
def test_ddp_fsdp_and_collectives(tmp_path):
    """One test, so that the processes start once. The scenarios are in tests/support/ranks.py."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    commands = [[sys.executable, "-m", "tests.support.ranks", str(rank), str(tmp_path)] for rank in range(2)]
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
