"""A stand-in for CUDA, on which torch has "cuda" tensors with no GPU: `python -m tests.support.standin -m pytest ...`.

torch's, Triton's and CuPy's real host code runs, and the numbers come from the CPU. Its results are not a GPU's: it
shows no device arithmetic, no race inside a kernel, and no speed.
"""

import contextlib
import ctypes
import os
import re
import sys
from typing import NamedTuple

from tests.support.standin import building

COMMAND = (sys.executable, "-m", __name__)  # in place of `python`
_libraries = {}


class Activity(NamedTuple):
    kind: str  # "kernel", "copy", "fill", "graph" (a replay, whose steps follow) or "wait" (by the host)
    name: str  # a kernel's symbol or a library's function; a copy's direction; what was waited for
    bytes: int  # of a copy or a fill by the runtime; a kernel that copies has none
    is_replayed: bool


def is_active():
    return bool(_libraries)


def cuda_tests():
    """The test files that use CUDA tensors where there are any."""
    mention = re.compile(r"^from tests\.support\.gpu\.targets import .*(DEVICE|needs_cuda)", re.MULTILINE)
    return [str(path) for path in sorted(building.ROOT.glob("tests/**/test_*.py")) if mention.search(path.read_text())]


def start():
    """Put the stand-in under this process. torch binds to whichever CUDA it finds as it is imported."""
    if "torch" in sys.modules:
        raise RuntimeError("the stand-in must start before torch is imported")
    driver, operators = building.build()
    # What is built against the stand-in stays out of the caches that a real GPU would use.
    os.environ["TRITON_LIBCUDA_PATH"] = str(driver.parent)
    os.environ["TRITON_CACHE_DIR"] = str(building.FOLDER / "triton")
    os.environ["PYTORCH_KERNEL_CACHE_PATH"] = str(building.FOLDER)
    _libraries["driver"] = ctypes.CDLL(driver, ctypes.RTLD_GLOBAL)

    from tests.support.standin import kernels, references

    kernels.serve(_libraries["driver"])
    references.register()
    _libraries["operators"] = ctypes.CDLL(operators)
    _libraries["operators"].standin_give_numbers(True)


@contextlib.contextmanager
def activities():
    """Gives a list, which collects all that reaches the device from any thread."""
    found = []

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_bool)
    def note(kind, name, size, is_replayed):
        found.append(Activity(kind.decode(), name.decode(), size, is_replayed))

    _libraries["driver"].standin_listen(note)
    try:
        yield found
    finally:
        _libraries["driver"].standin_listen(None)


@contextlib.contextmanager
def without_numbers():
    """Run the host code alone, to count or time it at any size. Its numbers are meaningless, and its bools true."""
    _libraries["operators"].standin_give_numbers(False)
    try:
        yield
    finally:
        _libraries["operators"].standin_give_numbers(True)
