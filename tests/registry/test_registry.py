"""Finding and choosing executors, and plugins that fail to load."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import sferic
from sferic import registry
from tests.support.saving import python

ROOT = Path(__file__).parents[2]
USE_THE_PLUGIN = """
import torch, sferic, sferic.testing
from torch.testing import assert_close

norm = torch.nn.RMSNorm(16, eps=1e-5)
torch.nn.init.normal_(norm.weight)
fast = sferic.compile(norm)
for _ in range(2):
    x, upstream = torch.randn(2, 3, 16, requires_grad=True), torch.randn(2, 3, 16)
    got, want = fast(x), norm(x)
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(y, [x, norm.weight], upstream) for y in (got, want)))
assert sferic.stats(fast).hits == 1
print(sferic.explain(fast))
"""


def test_the_example_plugin_installs_and_claims_rms_norm(tmp_path):
    source = shutil.copytree(ROOT / "examples" / "plugin", tmp_path / "source")
    install = [
        "install",
        "-q",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--target",
        tmp_path / "site",
        source,
    ]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    output = subprocess.check_output([sys.executable, "-c", USE_THE_PLUGIN], env=environment, text=True)
    assert "rms_norm: 1 calls, for aten.rms_norm" in output


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(package, name, code):
        (tmp_path / f"{package}.py").write_text(code)
        record = tmp_path / f"{package}-1.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\n")
        (record / "entry_points.txt").write_text(f"[sferic.executors]\n{name} = {package}:executor\n")
        monkeypatch.syspath_prepend(tmp_path)
        registry._entry_points.cache_clear()

    yield install
    registry._entry_points.cache_clear()


@pytest.mark.parametrize(
    ("package", "name", "code", "message"),
    [
        ("raises", "raises", "import no_such_library", "raises:executor failed to import: ModuleNotFoundError"),
        ("number", "number", "executor = 3", "number:executor is a int, not a sferic.Executor"),
        ("usurper", "cpu", "import sferic; executor = sferic.Executor('cpu')", "usurper:executor clashes with"),
        ("misnamed", "one", "import sferic; executor = sferic.Executor('two')", "misnamed:executor is called 'two'"),
    ],
)
def test_a_bad_plugin_is_named_and_stops_nobody(install, capsys, package, name, code, message):
    from sferic.__main__ import main

    install(package, name, code)
    fast = sferic.compile(lambda x: x.sin() * 2, strict=True)
    with pytest.warns(sferic.SfericWarning, match=message):
        fast(torch.randn(4))
    x = torch.randn(4)
    torch.testing.assert_close(fast(x), x.sin() * 2)
    assert sferic.stats(fast).hits == 1 and "cpu: 1 calls" in sferic.explain(fast)
    main(["executors"])
    assert message in capsys.readouterr().out


def test_with_no_gpu_a_first_call_imports_none_of_its_executors():
    code = """
        fast = sferic.compile(torch.neg)
        fast(torch.ones(2)), fast(torch.ones(2))
        print(sferic.stats(fast).hits, "sferic.executors.gpu" in sys.modules)
    """
    assert python(code, CUDA_VISIBLE_DEVICES="").split() == ["1", "False"]
