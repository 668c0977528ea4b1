"""The calls that load and launch a kernel, made through the real libraries to a driver that only takes notes."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


@pytest.mark.slow
@pytest.mark.parametrize("library", ["triton", "cupy"])
def test_the_grid_the_stream_and_each_argument_reach_the_driver(library, tmp_path):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"{library} is not installed")
    stand_in = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", ROOT / "tests/support/gpu/driver.c"]
    subprocess.run(["gcc", *stand_in, "-o", tmp_path / "libcuda.so.1"], check=True)
    (tmp_path / "libcuda.so").symlink_to("libcuda.so.1")
    # Triton caches the launchers that it builds, and these are linked to the stand-in.
    settings = {"TRITON_LIBCUDA_PATH": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.support.gpu.driver", library, tmp_path]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
