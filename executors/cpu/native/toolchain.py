"""Turns C sources into loaded functions: from memory, from the disk cache, or by building them."""

import ctypes
import logging
import os
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from sferic.executors.cpu.native.compiler import DIALECTS, Compiler, find_compiler, unavailable
from sferic.executors.cpu.native.jobs import BuildError, compile_all, cores
from sferic.executors.cpu.native.units import Unit, bundled, symbol
from sferic.ir.errors import SfericWarning
from sferic.runtime import cache

Function = Callable[[bytes], int]

_log = logging.getLogger("sferic")
_loaded: dict[str, Function] = {}
_lock = threading.RLock()  # threads that need the same kernel wait for one build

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
    keys = {unit: _key(compiler, unit) for unit in dict.fromkeys(units)}
    with _lock:
        missing = {unit: key for unit, key in keys.items() if key not in _loaded and not _load_cached(key)}
        errors = _build(compiler, missing) if missing else {}
    return {unit: errors.get(unit) or _loaded[key] for unit, key in keys.items()}


def address(function: Function) -> int:
    """Where a loaded function is, for C to call it."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def _load_cached(key: str) -> bool:
    """A unit has a file of its own, or else an entry that names its bundle's."""
    bundle = cache.read("cpu", key, ".member")
    places = [(bundle.decode(), symbol(key))] if bundle else []
    for file, name in (*places, (key, "kernel")):
        if path := cache.load("cpu", file, ".so"):
            with suppress(OSError):  # evicted since, or on a file system that runs no code
                _loaded[key] = ctypes.CDLL(str(path))[name]
                return True
    return False


def _build(compiler: Compiler, keys: dict[Unit, str]) -> dict[Unit, BuildError]:
    start = time.perf_counter()
    try:
        with tempfile.TemporaryDirectory(prefix="sferic-") as name:
            errors = _build_in(Path(name), compiler, keys)
            if errors and not compiler.has_worked and not compiler.fault:
                rejected = compiler.dialect
                _choose_dialect(Path(name), compiler, next(iter(errors.values())))
                if compiler.dialect != rejected:
                    errors = _build_in(Path(name), compiler, {unit: keys[unit] for unit in errors})
    except OSError as error:
        errors = dict.fromkeys(keys, BuildError(f"the C compiler could not be run: {error}"))
    _log.info("built %d C kernels in %.2f s", len(keys) - len(errors), time.perf_counter() - start)
    return errors


def _build_in(folder: Path, compiler: Compiler, keys: Mapping[Unit, str]) -> dict[Unit, BuildError]:
    bundles = bundled(keys, cores())
    members = {unit for bundle in bundles.values() for unit in bundle}
    units = [*bundles, *(unit for unit in keys if unit not in members)]
    built = compile_all(folder, compiler, compiler.dialect, units)
    for bundle, parts in bundles.items():
        if _install(compiler, bundle, built.pop(bundle), [keys[unit] for unit in parts]):
            built |= compile_all(folder, compiler, compiler.dialect, parts)  # to find which of them is at fault
    return {unit: error for unit, file in built.items() if (error := _install(compiler, unit, file, []))}


def _install(compiler: Compiler, unit: Unit, built: Path | BuildError, members: list[str]) -> BuildError | None:
    """Load and cache what was built, or say why not. `members` are the keys of the units in a bundle."""
    if isinstance(built, BuildError):
        return built
    key = _key(compiler, unit)
    stored = cache.store("cpu", key, ".so", built.read_bytes())
    try:
        library = _open_either(stored, built)
        _loaded.update({member: library[symbol(member)] for member in members} or {key: library["kernel"]})
    except (OSError, AttributeError) as error:
        if stored:
            stored.unlink(missing_ok=True)
        return BuildError(f"a C kernel was built but could not be loaded: {error}")
    for member in members:
        cache.store("cpu", member, ".member", key.encode())
    return None


def _key(compiler: Compiler, unit: Unit) -> str:
    return cache.key(compiler.identity, unit.source, *unit.flags)


def _open_either(stored: Path | None, built: Path) -> ctypes.CDLL:
    """The cached copy is preferred, since profilers can still read it later."""
    if stored:
        with suppress(OSError):
            return ctypes.CDLL(str(stored))
    return ctypes.CDLL(str(built))


def _choose_dialect(folder: Path, compiler: Compiler, first_error: BuildError) -> None:
    """Find out whether a failure lies with a kernel, with our options, or with the compiler."""
    for dialect in DIALECTS:
        built = compile_all(folder, compiler, dialect, [_PROBE])[_PROBE]
        if isinstance(built, Path):
            with suppress(OSError, AttributeError):
                ctypes.CDLL(str(built))["kernel"]
                compiler.dialect, compiler.has_worked = dialect, True
                if "-fopenmp" not in dialect:
                    problem = f"{compiler.words[0]} has no OpenMP, so kernels use one thread"
                    warnings.warn(f"sferic: {problem}. Name another compiler in CC.", SfericWarning, stacklevel=2)
                return
    compiler.fault = compiler.fault or str(first_error)


def _renew_lock() -> None:
    """The thread that held the lock at a fork does not exist in the child."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
