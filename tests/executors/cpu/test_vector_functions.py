"""The vector functions stay within the error bounds that docs/cpu.md states."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.standalone import build_program

# In units of the last place.
BOUNDS = {
    "exp_f32": 1, "expm1_f32": 2, "log_f32": 1, "log1p_f32": 2, "tanh_f32": 3, "erf_f32": 7, "sin_f32": 2.5,
    "cos_f32": 2.5, "sqrt_f32": 0.5, "rsqrt_f32": 1.5, "floor_f32": 0, "ceil_f32": 0, "trunc_f32": 0, "round_f32": 0,
    "exp_f64": 1.5, "tanh_f64": 3,
}  # fmt: skip
STEP = os.environ.get("ACCURACY_STEP", "40009")


@pytest.mark.parametrize(
    "target", ["avx2", "avx512", *(pytest.param(name, marks=pytest.mark.slow) for name in ("clang", "arm"))]
)
@pytest.mark.parametrize("flags", [(), ("-DWIDE",)])
def test_error_bounds(target, flags, tmp_path):
    command = build_program(target, [Path(__file__).with_name("accuracy.c")], tmp_path / "accuracy", flags)
    printed = subprocess.run([*command, STEP], capture_output=True, text=True, check=True).stdout
    print(printed)
    errors = {name: float(error) for name, error in map(str.split, printed.splitlines())}
    assert errors.pop("fit_f16_f32", 0) == 0
    assert errors.keys() == BOUNDS.keys()
    assert {name: error for name, error in errors.items() if error > BOUNDS[name]} == {}
