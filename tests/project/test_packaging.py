import os
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LAYERS = ["api", "ir", "frontends", "transforms", "registry", "executors", "runtime"]


@pytest.fixture(scope="module")
def distributions(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for folder in [*LAYERS, "tests", "benchmarks"]:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, capture_output=True)
    return {"wheel": next(source.glob("dist/*.whl")), "sdist": next(source.glob("dist/*.tar.gz"))}


def test_the_wheel_holds_every_source_file_under_one_name(distributions):
    """`build` makes the wheel from the sdist, so this checks both."""
    names = {name for name in zipfile.ZipFile(distributions["wheel"]).namelist() if ".dist-info/" not in name}
    files = [path for layer in LAYERS for path in (ROOT / layer).rglob("*") if path.is_file()]
    paths = [path.relative_to(ROOT).as_posix() for path in files if "__pycache__" not in path.parts]
    assert names == {f"sferic/{path.removeprefix('api/')}" for path in paths}
    assert "sferic/py.typed" in names


def test_importing_and_compiling_load_no_heavy_library():
    script = """
import sys, torch
before = set(sys.modules)
heavy = lambda: {"triton", "cupy", "nvfuser_direct", "sympy", "networkx", "torch._dynamo"} & (set(sys.modules) - before)
import sferic
from sferic.executors import cupy, nvfuser, triton
assert not heavy(), heavy()
fast = sferic.compile(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU()))
for _ in range(2):
    fast(torch.randn(2, 4)).sum().backward()
assert sferic.stats(fast).hits == 1 and (torch.cuda.is_available() or not heavy()), heavy()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_installed_copy_runs_the_demo_outside_the_checkout(kind, distributions, tmp_path):
    requirement = f"git+{ROOT.as_uri()}" if kind == "git" else distributions[kind]
    target = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", target, requirement], check=True
    )
    demo = shutil.copy(ROOT / "examples" / "demo.py", tmp_path)
    # With -S, the editable install's finder is never loaded, but its neighbours (torch) are found.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(target), *site.getsitepackages()])}
    output = subprocess.check_output([sys.executable, "-S", demo], cwd=tmp_path, env=environment, text=True)
    assert "Its kernel makes one pass" in output and "tokens/s" in output


@pytest.mark.slow
def test_the_wheel_serves_a_saved_model_in_a_new_environment_with_no_compiler(distributions, tmp_path):
    example, file = shutil.copy(ROOT / "examples" / "serve.py", tmp_path), tmp_path / "classifier.sferic"
    subprocess.run([sys.executable, example, "build", file], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    python = tmp_path / "venv" / "bin" / "python"
    install = ["--python", python, "install", "-q", "--no-deps", "--no-index", distributions["wheel"]]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    # Python reads no `.pth` file in a folder that it finds this way, so the editable install stays out.
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(path for path in sys.path if path.endswith("-packages")))
    script = """
import sys, shutil, torch, sferic, serve
assert sferic.__file__.startswith(sys.prefix) and not any(map(shutil.which, ["cc", "gcc", "clang"]))
model = serve.Classifier().eval()
fast = sferic.load(sys.argv[1], model)
with torch.inference_mode():
    tokens = torch.arange(77)
    torch.testing.assert_close(fast(tokens), model(tokens))
assert sferic.stats(fast).hits == 1 and sferic.explain(fast).kernels
serve.serve(sys.argv[1])
"""
    environment = {"PATH": str(python.parent), "SFERIC_CACHE_DIR": str(tmp_path / "cache")}
    command = [python, "-W", "error:sferic", "-c", script, file]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert output.count("hits, 0 traces, 0 fallbacks") == 2
