"""Where there is no GPU, the tests on CUDA tensors run on the stand-in, in one process of their own."""

import subprocess

import pytest
import torch

from tests.support import standin


def test_all_that_are_not_slow():
    if reason := "they run on this CUDA device" if torch.cuda.is_available() else standin.building.unavailable():
        pytest.skip(reason)
    command = [*standin.COMMAND, "--tests", "-q", "--tb=short", "-p", "no:cacheprovider"]
    done = subprocess.run(command, cwd=standin.building.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-20000:] + done.stderr[-5000:]
