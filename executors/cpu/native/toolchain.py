"""Turns C sources into loaded functions: from memory, from the disk cache, or by building them in parallel."""

import ctypes
import logging
import os
import signal
import subprocess
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from attrs import frozen

from sferic.executors.cpu.native.compiler import DIALECTS, Compiler, find_compiler, unavailable
from sferic.ir.errors import SfericError, SfericWarning
from sferic.runtime import cache

Function = Callable[[bytes], int]

_log = logging.getLogger("sferic")
_loaded: dict[str, Function] = {}
_lock = threading.RLock()  # threads that need the same kernel wait for one build


class BuildError(SfericError):
    """The C compiler is missing, failed or hung."""


@frozen(cache_hash=True)
class Unit:
    """A translation unit that defines `int kernel(const word *)`."""

    source: str
    flags: tuple[str, ...] = ()


_PROBE = Unit("""#include "abi.h"
int kernel(const word *a) {
  #pragma omp parallel num_threads(a[0].i)
  ((int *)a[1].p)[omp_get_thread_num()] = 1;
  return 0;
}
""")


def load(units: Sequence[Unit]) -> dict[Unit, Function | BuildError]:
    """The function of each unit, or the reason why it could not be built."""
    compiler = find_compiler()
    if compiler is None:
        return dict.fromkeys(units, BuildError(unavailable()))
    keys = {unit: cache.key(compiler.identity, unit.source, *unit.flags) for unit in dict.fromkeys(units)}
    with _lock:
        missing = {unit: key for unit, key in keys.items() if key not in _loaded and not _load_cached(key)}
        errors = _build(compiler, missing) if missing else {}
    return {unit: errors.get(unit) or _loaded[key] for unit, key in keys.items()}


def address(function: Function) -> int:
    """Where a loaded function is, for C to call it."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def _open(path: Path) -> Function:
    function: Function = ctypes.CDLL(str(path)).kernel
    return function


def _load_cached(key: str) -> bool:
    if path := cache.load("cpu", key, ".so"):
        with suppress(OSError):  # evicted since, or on a file system that runs no code
            _loaded[key] = _open(path)
    return key in _loaded


def _build(compiler: Compiler, keys: dict[Unit, str]) -> dict[Unit, BuildError]:
    start = time.perf_counter()
    try:
        with tempfile.TemporaryDirectory(prefix="sferic-") as name:
            errors = _build_in(Path(name), compiler, keys)
            if errors and not compiler.has_worked and not compiler.fault:
                rejected = compiler.dialect
                _choose_dialect(Path(name), compiler, next(iter(errors.values())))
                if compiler.dialect != rejected:
                    errors = _build_in(Path(name), compiler, keys)
    except OSError as error:
        errors = dict.fromkeys(keys, BuildError(f"the C compiler could not be run: {error}"))
    _log.info("built %d C kernels in %.2f s", len(keys) - len(errors), time.perf_counter() - start)
    return errors


def _build_in(folder: Path, compiler: Compiler, keys: dict[Unit, str]) -> dict[Unit, BuildError]:
    errors = {}
    for unit, built in _compile(folder, compiler, compiler.dialect, list(keys)).items():
        if isinstance(built, BuildError):
            errors[unit] = built
            continue
        stored = cache.store("cpu", keys[unit], ".so", built.read_bytes())
        try:
            _loaded[keys[unit]] = _open_either(stored, built)
        except (OSError, AttributeError) as error:
            errors[unit] = BuildError(f"a C kernel was built but could not be loaded: {error}")
            if stored:
                stored.unlink(missing_ok=True)
    compiler.has_worked |= not errors
    return errors


def _open_either(stored: Path | None, built: Path) -> Function:
    """The cached copy is preferred, since profilers can still read it later."""
    if stored:
        with suppress(OSError):
            return _open(stored)
    return _open(built)


def _choose_dialect(folder: Path, compiler: Compiler, first_error: BuildError) -> None:
    """Find out whether a failure lies with a kernel, with our options, or with the compiler."""
    for dialect in DIALECTS:
        built = _compile(folder, compiler, dialect, [_PROBE])[_PROBE]
        if isinstance(built, Path):
            with suppress(OSError, AttributeError):
                _open(built)
                compiler.dialect, compiler.has_worked = dialect, True
                if "-fopenmp" not in dialect:
                    problem = f"{compiler.words[0]} has no OpenMP, so kernels use one thread"
                    warnings.warn(f"sferic: {problem}. Name another compiler in CC.", SfericWarning, stacklevel=2)
                return
    compiler.fault = compiler.fault or str(first_error)


def _compile(
    folder: Path, compiler: Compiler, dialect: tuple[str, ...], units: list[Unit]
) -> dict[Unit, Path | BuildError]:
    """Run a compiler on each core. However this ends, none of them is left running."""
    limit = _time_limit()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    waiting = sorted(units, key=lambda unit: len(unit.source))  # the longest starts first
    running: dict[Unit, tuple[subprocess.Popen[bytes], Path, float]] = {}
    results: dict[Unit, Path | BuildError] = {}
    try:
        while (waiting or running) and not compiler.fault:
            while waiting and len(running) < cores:
                unit, place = waiting.pop(), Path(tempfile.mkdtemp(dir=folder))
                running[unit] = _start(compiler, dialect, unit, place), place, time.monotonic() + limit
            time.sleep(0.002)
            for unit, (process, place, deadline) in list(running.items()):
                if process.poll() is not None:
                    del running[unit]
                    results[unit] = _outcome(compiler, process.returncode, place)
                elif time.monotonic() > deadline:
                    compiler.fault = (
                        f"the C compiler {compiler.words[0]} did not finish in {limit:g} s; "
                        "raise SFERIC_BUILD_SECONDS, or name another in CC"
                    )
    finally:
        for process, _, _ in running.values():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return {unit: results.get(unit) or BuildError(compiler.fault) for unit in units}


def _start(compiler: Compiler, dialect: tuple[str, ...], unit: Unit, place: Path) -> subprocess.Popen[bytes]:
    (place / "kernel.c").write_text(unit.source, encoding="utf-8")
    command = compiler.command(place / "kernel.c", place / "kernel.so", dialect, unit.flags)
    with open(place / "messages", "wb") as messages:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=messages,
            stderr=messages,
            env=os.environ | {"TMPDIR": str(place)},
            process_group=0,  # so that one signal also ends the programs that the driver starts
        )


def _outcome(compiler: Compiler, status: int, place: Path) -> Path | BuildError:
    if status == 0 and (place / "kernel.so").exists():
        return place / "kernel.so"
    messages = (place / "messages").read_text(errors="replace").replace(f"{place}/", "").strip()
    return BuildError(f"the C compiler {compiler.words[0]} failed (status {status}): {messages[:1000] or 'no output'}")


def _time_limit() -> float:
    text = os.environ.get("SFERIC_BUILD_SECONDS") or "120"
    try:
        return float(text)
    except ValueError:
        raise OSError(f"SFERIC_BUILD_SECONDS is {text!r}, not a number") from None


def _renew_lock() -> None:
    """The thread that held the lock at a fork does not exist in the child."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
