"""The `cupy` executor on CPU tensors: its real CUDA C, built by the host's C++ compiler over shim.h."""

import ctypes
import functools
import hashlib
import subprocess
import tempfile
import threading
from pathlib import Path

import sferic.executors.cupy
from sferic.executors.cupy import CupyExecutor, pack
from sferic.executors.cupy.writer import TYPES
from sferic.executors.gpu.tiling import WARP
from tests.support.gpu import OnHost

HERE = Path(__file__).parent
# A vector access that isn't aligned faults on a GPU, so it must fault here.
FLAGS = ("-std=c++17", "-w", "-ffp-contract=off", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error")
_folder = tempfile.TemporaryDirectory(prefix="sferic-shim-")
_one_grid_at_a_time = threading.Lock()


class Shimmed(OnHost, CupyExecutor):
    def compile(self, source, capability):
        passed = [f"*({TYPES[p.dtype]}{'*' * p.is_tensor}*)a[{at}]" for at, p in enumerate(source.parameters)]
        entry = f'extern "C" void entry(void** a) {{ {source.name}({", ".join(passed)}); }}'
        return _build(source.text.replace("tiles.cuh", "shim.h") + entry)

    def load(self, source, binary, device):
        scheduler, entry = _scheduler(), ctypes.CDLL(binary).entry

        def launch(grid, values):
            self.launched.append(source)
            with _one_grid_at_a_time:
                if scheduler.launch(entry, *grid, source.tile.warps * WARP, pack(source, values)):
                    raise IndexError("index out of range")

        return launch


@functools.cache
def _build(text):
    path = f"{_folder.name}/{hashlib.sha256(text.encode()).hexdigest()}-{threading.get_ident()}.so"
    includes = [f"-I{HERE}", f"-I{Path(sferic.executors.cupy.__file__).parent}"]
    command = ["gcc", *FLAGS, *includes, "-shared", "-fPIC", "-xc++", "-", "-lm", "-o", path]
    done = subprocess.run(command, input=text, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    return path


@functools.cache
def _scheduler():
    path = f"{_folder.name}/fibres.so"
    subprocess.run(["gcc", "-O1", "-shared", "-fPIC", HERE / "fibres.c", "-o", path], check=True)
    return ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
