"""Building the stand-in's two libraries, once for each version of their source and of torch."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
FOLDER = Path(os.environ.get("STANDIN_CACHE_DIR") or ROOT / "build/standin")
DRIVER, OPERATORS = "libcuda.so.1", "liboperators.so"  # the first is also the runtime, cuBLAS and cuDNN
COMPILER = ("g++", "-std=c++20", "-shared", "-fPIC")

# What a function does if no source defines it, by the first pattern that its name matches.
DEFAULTS = {
    r"cu(da)?(Init|CtxSetCurrent|(Func|Kernel)Set|ModuleUnload|StreamDestroy|Profiler)|__cuda": "return 0;",
    r"cu(da)?[A-Z]": "return 801;",  # "not supported"
    r"cu(blas|dnn).*(Create|Destroy|Set|Get|Init|Check|Finalize)": "return 0;",
    r"cublas|cudnn": "return standin_library_call(handle, __func__);",
}


def unavailable():
    """Why the stand-in can't run here, or None."""
    if sys.platform != "linux" or not shutil.which("g++"):
        return "the stand-in needs Linux and g++"
    if not all(folder and folder.exists() for folder in _cuda_headers()):
        return "the stand-in needs torch's build for CUDA 13, with the packages that it brings"
    return None


def build():
    """The paths of the two libraries."""
    if reason := unavailable():
        raise RuntimeError(reason)
    torch, stubs = _package("torch"), HERE / "building.py"
    runtime = [HERE / f"{name}.cpp" for name in ("streams", "runtime", "driver", "libraries")]
    driver = _made(DRIVER, [*runtime, stubs], lambda: _build_driver(runtime))
    flags = [f"-I{torch}/include", f"-L{torch}/lib", "-lc10", "-ltorch_cpu", "-ltorch_cuda"]
    operators = _made(OPERATORS, [HERE / "operators.cpp"], lambda: ([HERE / "operators.cpp", *flags], ""))
    return driver, operators


def _made(name, sources, recipe):
    digest = hashlib.sha256(importlib.metadata.version("torch").encode())
    for source in (HERE / "device.h", *sources):
        digest.update(source.read_bytes())
    path = FOLDER / digest.hexdigest()[:16] / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            arguments, text = recipe()
            partial = path.with_suffix(".partial")
            subprocess.run([*COMPILER, *arguments, "-o", partial], input=text, text=True, check=True)
            partial.rename(path)
    return path


def _build_driver(sources):
    headers = _cuda_headers()
    flags = ["-O1", *(f"-I{folder}" for folder in headers), f"-Wl,-soname,{DRIVER}", "-Wl,-Bsymbolic-functions"]
    return [*flags, *sources, "-xc++", "-"], _defaults(headers[0])


def _defaults(headers):
    """Weak definitions of all that torch imports from NVIDIA's libraries, and of the whole driver."""
    libraries = (_package("torch") / "lib").glob("lib*.so")
    imported = subprocess.run(["nm", "-Du", *libraries], capture_output=True, text=True, check=True).stdout
    names = {*re.findall(r" U (\w+)", imported), *re.findall(r"\bcu[A-Z]\w+", (headers / "cuda.h").read_text())}
    lines = ['extern "C" int standin_library_call(void *, const char *);']
    for name in sorted(names):
        if body := next((body for pattern, body in DEFAULTS.items() if re.match(pattern, name)), None):
            lines.append(f'extern "C" __attribute__((weak)) int {name}(void *handle) {{ {body} }}')
    return "\n".join(lines)


def _cuda_headers():
    # NVIDIA's packages lack the folder `crt`, which their headers include. Triton's has it.
    places = ("nvidia", "cu13/include"), ("nvidia", "cudnn/include"), ("triton", "backends/nvidia/include")
    return [_package(name) and _package(name) / folder for name, folder in places]


def _package(name):
    spec = importlib.util.find_spec(name)
    return spec and Path(next(iter(spec.submodule_search_locations)))
