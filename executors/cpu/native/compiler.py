"""The C compiler that this process uses, identified without running it."""

import os
import platform
import shlex
import shutil
import sys
from functools import cache
from pathlib import Path

from attrs import define

from sferic.runtime.cache import key

_HERE = Path(__file__).parent
_HEADER_FOLDERS = (_HERE, _HERE.parent, _HERE.parent / "library")
_FLAGS = (
    *("-O2", "-shared", "-fPIC", "-pipe", "-w", "-Wno-psabi"),
    *("-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing", "-fwrapv", "-ffp-contract=off"),
)
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_NATIVE = ("-march=native", "-mprefer-vector-width=512") if _IS_X86 else ("-mcpu=native",)
_CPU_FIELDS = {"vendor_id", "cpu family", "model", "flags", "CPU implementer", "CPU part", "Features", "isa", "cpu"}

# Tried in order, if a compiler rejects the first. That one links no library, which is quick, and binds the
# kernel to the OpenMP runtime that torch has loaded, so that both use one pool of threads.
DIALECTS = (
    (*_NATIVE, "-fopenmp", "-nostdlib", "-fno-use-linker-plugin", "-lgcc"),
    (*_NATIVE, "-fopenmp", "-lm"),
    (*_NATIVE, "-Xpreprocessor", "-fopenmp", "-undefined", "dynamic_lookup"),
    ("-fopenmp", "-lm"),
    (*_NATIVE, "-lm"),
    ("-lm",),
)


@define
class Compiler:
    """A compiler command, with what this process has learnt by running it."""

    words: tuple[str, ...]
    identity: str
    dialect: tuple[str, ...] = DIALECTS[0]
    has_worked: bool = False  # the dialect was tried on a kernel with threads
    fault: str | None = None

    def command(self, source: Path, output: Path, dialect: tuple[str, ...], flags: tuple[str, ...]) -> list[str]:
        """The options in `CC` come late, so that they override ours."""
        first_option = next((i for i, word in enumerate(self.words) if word.startswith("-")), len(self.words))
        program, options = self.words[:first_option], self.words[first_option:]
        includes = [f"-I{folder}" for folder in _HEADER_FOLDERS]
        return [*program, *_FLAGS, *includes, str(source), "-o", str(output), *dialect, *flags, *options]


def find_compiler() -> Compiler | None:
    """`CC` if it is set, else the first of cc, gcc and clang on the path."""
    return _find(os.environ.get("CC", "").strip(), os.environ.get("PATH"))


def unavailable() -> str | None:
    """Why no C can be built, if none can."""
    if os.name != "posix":
        return "C kernels are built only on Linux and macOS"
    if compiler := find_compiler():
        return compiler.fault
    if chosen := os.environ.get("CC", "").strip():
        return f"the C compiler in CC ({chosen!r}) was not found; install it, or unset CC"
    return "no C compiler was found; install gcc or clang (`apt install gcc`), or name one in CC"


@cache
def cpu_description() -> str:
    """What `-march=native` depends on. Where the features are unknown, the host's name stands for them."""
    lines = []
    try:
        with open("/proc/cpuinfo") as file:
            for line in iter(file.readline, ""):
                if not line.strip():
                    break
                if line.partition(":")[0].strip() in _CPU_FIELDS:
                    lines.append(line)
    except OSError:
        lines = []
    return f"{sys.platform} {platform.machine()} {''.join(lines) or platform.node()}"


@cache
def _find(chosen: str, path: str | None) -> Compiler | None:
    try:
        candidates = [shlex.split(chosen)] if chosen else [["cc"], ["gcc"], ["clang"]]
    except ValueError:
        return None
    for program, *rest in candidates:
        if found := shutil.which(program, path=path):
            words = (found, *rest)
            # Every word that names a program counts, as in `ccache gcc`.
            stamps = [_stamp(file) for word in words if (file := shutil.which(word, path=path))]
            headers = [file.read_bytes() for folder in _HEADER_FOLDERS for file in sorted(folder.glob("*.h"))]
            return Compiler(words, key(*words, *stamps, repr((_FLAGS, DIALECTS)), cpu_description(), *headers))
    return None


def _stamp(program: str) -> str:
    status = os.stat(program)
    return f"{os.path.realpath(program)} {status.st_size} {status.st_mtime_ns}"
