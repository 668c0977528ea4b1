"""The C compiler: finding it, identifying it without running it, and running it on every core."""

import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from concurrent import futures
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

from attrs import define, field, frozen

from sferic.ir.errors import SfericError, reraise_interruption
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
# Those that a compiler emits by itself. The other flags are the system's, and differ between hosts with one processor.
_X86_EXTENSIONS = (
    "sse", "ssse", "pni", "avx", "amx", "apx", "fma", "f16c", "xop", "gfni", "pclmul", "vpclmul",
    "bmi", "abm", "tbm", "adx", "popcnt", "movbe", "lahf", "cx16", "3dnowprefetch",
)  # fmt: skip


class BuildError(SfericError):
    """The C compiler is missing, failed or hung."""


@frozen(cache_hash=True)
class TranslationUnit:
    """A translation unit that defines `int kernel(const word *)`."""

    source: str
    flags: tuple[str, ...] = ()


@frozen
class Dialect:
    """One way to ask a compiler for a library. What is built in dialects that compare equal runs equally fast."""

    is_native: bool
    has_openmp: bool
    spelling: tuple[str, ...] = field(eq=False, repr=False)

    @property
    def flags(self) -> tuple[str, ...]:
        return (*_NATIVE * self.is_native, *("-DNEEDS_OPENMP",) * self.has_openmp, *self.spelling)


# Tried in order, if a compiler rejects the first. That one links no library, which is quick, and binds the
# kernel to the OpenMP runtime that torch has loaded, so that both use one pool of threads.
DIALECTS = (
    Dialect(True, True, ("-fopenmp", "-nostdlib", "-fno-use-linker-plugin", "-lgcc")),
    Dialect(True, True, ("-fopenmp", "-lm")),
    Dialect(True, True, ("-Xpreprocessor", "-fopenmp", "-undefined", "dynamic_lookup")),
    Dialect(False, True, ("-fopenmp", "-lm")),
    Dialect(True, False, ("-lm",)),
    Dialect(False, False, ("-lm",)),
)


@define
class CCompiler:
    """A compiler command, with what this process has learnt by running it."""

    words: tuple[str, ...]
    identity: str  # of its program
    dialect: Dialect = DIALECTS[0]
    has_worked: bool = False  # the dialect was tried on a kernel with threads
    fault: str | None = None

    def command(self, source: Path, output: Path, dialect: Dialect, flags: tuple[str, ...]) -> list[str]:
        """The options in `CC` come late, so that they override ours."""
        program, options = _split_off_options(self.words)
        includes = [f"-I{folder}" for folder in _HEADER_FOLDERS]
        return [*program, *_FLAGS, *includes, str(source), "-o", str(output), *dialect.flags, *flags, *options]


def _split_off_options(words: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    first = next((at for at, word in enumerate(words) if word.startswith("-")), len(words))
    return words[:first], words[first:]


def build_settings() -> str:
    """A digest of all that a kernel depends on besides its source and the compiler's program, which may be absent."""
    return _build_settings(os.environ.get("CC", ""), cpu_description())


@cache
def _build_settings(chosen: str, processor: str) -> str:
    headers = [file.read_bytes() for folder in _HEADER_FOLDERS for file in sorted(folder.glob("*.h"))]
    flags = [*_FLAGS, *(flag for dialect in DIALECTS for flag in dialect.flags)]
    return key(*_split_off_options(tuple(chosen.split()))[1], *flags, processor, *headers)


def target_options() -> list[str]:
    """Those in `CC` that choose instructions, and so the number of lanes."""
    return [word for word in os.environ.get("CC", "").split() if word.startswith("-m")]


def find_compiler() -> CCompiler | None:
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
def constant(file: str, name: str) -> int:
    """The integer that one of the executor's C files gives a name, in a `#define` or an `enum`."""
    (path,) = (folder / file for folder in _HEADER_FOLDERS if (folder / file).exists())
    (number,) = re.findall(rf"(?:#define {name}|[{{,] {name} =) (\d+)(?=,| }}| +//|$)", path.read_text(), re.MULTILINE)
    return int(number)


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
    except OSError as error:
        reraise_interruption(error)
        lines = []
    return f"{sys.platform} {platform.machine()} {''.join(lines) or platform.node()}"


def instruction_sets() -> set[str]:
    """The extensions that a native build may use. Where they are unknown, the whole description stands for them."""
    listed = re.search(r"^(?:flags|Features)\s*:(.*)", cpu_description(), re.MULTILINE)
    if listed is None:
        return {cpu_description()}
    return {name for name in listed[1].split() if not _IS_X86 or name.startswith(_X86_EXTENSIONS)}


@cache
def _find(chosen: str, path: str | None) -> CCompiler | None:
    try:
        candidates = [shlex.split(chosen)] if chosen else [["cc"], ["gcc"], ["clang"]]
    except ValueError:
        return None
    for program, *rest in candidates:
        if found := shutil.which(program, path=path):
            words = (found, *rest)
            # Every word that names a program counts, as in `ccache gcc`.
            stamps = [_stamp(file) for word in words if (file := shutil.which(word, path=path))]
            return CCompiler(words, key(*words, *stamps))
    return None


def _stamp(program: str) -> str:
    status = os.stat(program)
    return f"{os.path.realpath(program)} {status.st_size} {status.st_mtime_ns}"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def compile_all(
    compiler: CCompiler, dialect: Dialect, units: Iterable[TranslationUnit]
) -> dict[TranslationUnit, bytes | BuildError]:
    """Each unit's library. One compiler runs on each core, and however this ends, none of them is left running."""
    longest_first = sorted(units, key=lambda unit: -len(unit.source))
    batch = _CompileBatch(compiler, dialect)
    with ExitStack() as stack:
        try:
            workers = stack.enter_context(futures.ThreadPoolExecutor(cores()))
            stack.callback(batch.stop)
            libraries = workers.map(batch.compile, longest_first)
        except RuntimeError as error:  # Python starts no workers once the main thread has ended
            reraise_interruption(error)
            libraries = map(batch.compile, longest_first)
        return dict(zip(longest_first, libraries, strict=True))


class _CompileBatch:
    """Runs of a compiler that end together."""

    def __init__(self, compiler: CCompiler, dialect: Dialect) -> None:
        self._compiler, self._dialect = compiler, dialect
        self._started: list[subprocess.Popen[bytes]] = []
        self._is_stopped = False

    def compile(self, unit: TranslationUnit) -> bytes | BuildError:
        if self._is_stopped or self._compiler.fault:
            return BuildError(self._compiler.fault)
        try:
            with tempfile.TemporaryDirectory(prefix="sferic-", ignore_cleanup_errors=True) as folder:
                return self._compile_in(Path(folder), unit)
        except OSError as error:
            reraise_interruption(error)
            return BuildError(f"the C compiler could not be run: {error}")

    def stop(self) -> None:
        self._is_stopped = True
        for process in self._started:
            _kill(process)

    def _compile_in(self, folder: Path, unit: TranslationUnit) -> bytes | BuildError:
        compiler, limit = self._compiler, _time_limit()
        name, source, library = f"the C compiler {compiler.words[0]}", folder / "kernel.c", folder / "kernel.so"
        source.write_text(unit.source, encoding="utf-8")
        with subprocess.Popen(
            compiler.command(source, library, self._dialect, unit.flags),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"TMPDIR": str(folder)},
            process_group=0,  # so that one signal also ends the programs that the driver starts
        ) as process:
            try:
                self._started.append(process)
                output = b"" if self._is_stopped else process.communicate(timeout=limit)[0]
            except subprocess.TimeoutExpired:
                advice = "raise SFERIC_BUILD_SECONDS, or name another in CC"
                compiler.fault = f"{name} did not finish in {limit:g} s; {advice}"
                return BuildError(compiler.fault)
            finally:
                _kill(process)
        if process.returncode == 0 and library.exists():
            return library.read_bytes()
        messages = output.decode(errors="replace").replace(f"{folder}/", "").strip()
        return BuildError(f"{name} failed (status {process.returncode}): {messages[:1000] or 'no output'}")


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)


def _time_limit() -> float:
    text = os.environ.get("SFERIC_BUILD_SECONDS") or "120"
    try:
        return min(float(text), 1e6)  # the most that `poll` takes is some 24 days
    except ValueError:
        raise OSError(f"SFERIC_BUILD_SECONDS is {text!r}, not a number") from None
