"""Turns C sources into loaded functions: from memory, a saved file or the disk cache, or by building them."""

import ctypes
import logging
import math
import os
import re
import struct
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from sferic.executors.cpu.native.compiler import (
    DIALECTS,
    BuildError,
    CCompiler,
    Dialect,
    TranslationUnit,
    build_settings,
    compile_all,
    cores,
    find_compiler,
    unavailable,
)
from sferic.ir.errors import SfericWarning, ignoring, reraise_interruption
from sferic.runtime import cache

CFunction = Callable[[bytes], int]

_log = logging.getLogger("sferic")
_libraries: dict[str, ctypes.CDLL] = {}  # by the digest of their image
_loaded: dict[tuple[str, str], CFunction] = {}  # by key, and the identity of the compiler that was asked
_latest: dict[TranslationUnit, Any] = {}  # the function that each unit was last given
_lock = threading.RLock()  # threads that need the same kernel wait for one build

_BUNDLE_SIZE = 8

# A unit that can share a file: one include, then only functions.
_SMALL = re.compile(r'(#include "\w+\.h"\n)((?:\n|[ }].*\n|//.*\n|(?:static|int) .*\(.*\{.*\n)*+)')
_FUNCTION_NAME = re.compile(r"^(?:static|int) [^(]*?(\w+)\(", re.MULTILINE)

_PROBE = TranslationUnit("""#include "abi.h"
int kernel(const word *a) {
  #pragma omp parallel num_threads(a[0].i)
  ((int *)a[1].p)[omp_get_thread_num()] = 1;
  return 0;
}
""")

# The parts of a 64-bit, little-endian ELF file that say where the rest is.
_ELF_MAGIC = b"\x7fELF\x02\x01"
_ELF_HEADER = struct.Struct("<32x2Q8xH2xH2x")  # where the tables of segments and sections are, and their lengths
_SEGMENT = struct.Struct("<2IQ16xQ16x")  # type, flags, offset, size
_SECTION = struct.Struct("<4xIQ8x2Q24x")  # type, flags, offset, size
_PT_LOAD, _PF_W, _SHT_NULL, _SHT_NOBITS, _SHF_EXECINSTR = 1, 2, 0, 8, 4
_TABLES = (5, 6, 11, 0x6FFFFFF6)  # SHT_HASH, SHT_DYNAMIC, SHT_DYNSYM and SHT_GNU_HASH


def load(units: Iterable[TranslationUnit]) -> dict[TranslationUnit, CFunction | BuildError]:
    """The function of each unit, or the reason why it could not be built. A build that fails is tried once more."""
    compiler = find_compiler()
    with _lock:
        if compiler is None:
            return {unit: _find_built(None, unit) or BuildError(unavailable()) for unit in dict.fromkeys(units)}
        results = _load_or_build(compiler, units)
        errors = {unit: result for unit, result in results.items() if isinstance(result, BuildError)}
        if errors and not compiler.has_worked and not compiler.fault:
            _choose_dialect(compiler, next(iter(errors.values())))
        if errors and not compiler.fault:
            results |= _load_or_build(compiler, errors)
    return results


def load_built(units: Iterable[TranslationUnit]) -> dict[TranslationUnit, CFunction]:
    """As `load`, but it raises rather than start a compiler."""
    compiler, functions = find_compiler(), {}
    with _lock:
        for unit in units:
            if (function := _find_built(compiler, unit)) is None:
                raise BuildError("a kernel is not in the cache")
            functions[unit] = function
    return functions


def has_built_kernels() -> bool:
    """Whether a saved file or the cache holds any."""
    return any(name.startswith("cpu-") for name in cache.provided()) or cache.holds("cpu")


def binaries(units: Iterable[TranslationUnit]) -> dict[str, bytes]:
    """What a saved file must provide for these units, which have been loaded."""
    found = {}
    for unit in units:
        function = _latest[unit]
        found[_name_in_files(unit)] = f"{function.library.digest} {function.__name__}".encode()
        found[f"cpu-{function.library.digest}.so"] = function.library.image
    return found


def address(function: CFunction) -> int:
    """Where a loaded function is, for C to call it."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def _load_or_build(
    compiler: CCompiler, units: Iterable[TranslationUnit]
) -> dict[TranslationUnit, CFunction | BuildError]:
    found = {unit: _find_built(compiler, unit) for unit in dict.fromkeys(units)}
    missing = {unit: _key(compiler.dialect, unit) for unit, function in found.items() if function is None}
    errors = _build(compiler, missing) if missing else {}
    _latest.update({unit: _loaded[key, compiler.identity] for unit, key in missing.items() if unit not in errors})
    return {unit: errors.get(unit) or _latest[unit] for unit in found}


def _key(dialect: Dialect, unit: TranslationUnit) -> str:
    """It covers the dialect, so a process reaches a build without OpenMP only by finding that it has none either."""
    return cache.key(build_settings(), repr(dialect), unit.source, *unit.flags)


def _name_in_files(unit: TranslationUnit) -> str:
    return f"cpu-{cache.key(unit.source, *unit.flags)}"


def _find_built(compiler: CCompiler | None, unit: TranslationUnit) -> CFunction | None:
    """With no compiler, what any compiler has built will do."""
    dialects, identity = ([compiler.dialect], compiler.identity) if compiler else (DIALECTS, "")
    function = _from_saved_file(unit)
    for key in () if function else (_key(dialect, unit) for dialect in dialects):
        if function := _loaded.get((key, identity)) or _from_cache(key, identity):
            _loaded[key, identity] = function
            break
    if function:
        _latest[unit] = function
    return function if compiler else _latest.get(unit)


def _from_saved_file(unit: TranslationUnit) -> CFunction | None:
    if (provided := cache.provided()) and (place := provided.get(_name_in_files(unit))):
        digest, name = place.decode().split()
        with ignoring(OSError, AttributeError):
            return _function(_libraries.get(digest) or _open(digest, provided[f"cpu-{digest}.so"]), name)
    return None


def _from_cache(key: str, identity: str) -> CFunction | None:
    """A unit has a file of its own, or else an entry that names its bundle's. A file ends with who has built it."""
    bundle = cache.read("cpu", key, ".member")
    places = [(bundle.decode(), _symbol(key))] if bundle else []
    for file, name in (*places, (key, "kernel")):
        if (data := cache.read("cpu", file, ".so")) and data.endswith(identity.encode()):
            digest = cache.key(image := data[: -cache.KEY_LENGTH])
            with ignoring(OSError, AttributeError):
                return _function(_libraries.get(digest) or _open(digest, image), name)
    return None


def _function(library: Any, name: str) -> CFunction:
    _libraries[library.digest] = library
    function = library[name]
    function.library = library
    return function  # type: ignore[no-any-return]


def _build(compiler: CCompiler, keys: Mapping[TranslationUnit, str]) -> dict[TranslationUnit, BuildError]:
    start = time.perf_counter()
    bundles = _bundled(keys)
    members = {unit for bundle in bundles.values() for unit in bundle}
    built = compile_all(compiler, compiler.dialect, [*bundles, *(unit for unit in keys if unit not in members)])
    for bundle, parts in bundles.items():
        if _install(compiler, bundle, built.pop(bundle), [keys[unit] for unit in parts]):
            built |= compile_all(compiler, compiler.dialect, parts)  # to find which of them is at fault
    errors = {unit: error for unit, image in built.items() if (error := _install(compiler, unit, image, []))}
    _log.info("built %d C kernels in %.2f s", len(keys) - len(errors), time.perf_counter() - start)
    return errors


def _install(
    compiler: CCompiler, unit: TranslationUnit, image: bytes | BuildError, members: list[str]
) -> BuildError | None:
    """Load and cache what was built, or say why not. `members` are the keys of the units in a bundle."""
    if isinstance(image, BuildError):
        return image
    key = _key(compiler.dialect, unit)
    symbols = {member: _symbol(member) for member in members} or {key: "kernel"}
    try:
        library = _open(cache.key(image), image)
        _loaded.update({(each, compiler.identity): _function(library, name) for each, name in symbols.items()})
    except (OSError, AttributeError) as error:
        reraise_interruption(error)
        return BuildError(f"the C compiler {compiler.words[0]} gave a library that can't be loaded: {error}")
    cache.store("cpu", key, ".so", image + compiler.identity.encode())
    for member in members:
        cache.store("cpu", member, ".member", key.encode())
    return None


def _open(key: str, image: bytes) -> ctypes.CDLL:
    """Map a private copy, since a write to a file that is mapped would reach the running code."""
    if image.startswith(_ELF_MAGIC) and not _is_whole(image):
        raise OSError("it is truncated or damaged")
    try:
        return _open_in(None, key, image)
    except OSError as error:  # the temporary folder may be full, or run no code
        reraise_interruption(error)
        if (folder := cache.private_folder()) is None:
            raise
        return _open_in(str(folder), key, image)


def _open_in(folder: str | None, key: str, image: bytes) -> ctypes.CDLL:
    with tempfile.NamedTemporaryFile(prefix=f"sferic-{key}-", suffix=".so", dir=folder) as file:
        file.write(image)
        file.flush()
        library = ctypes.CDLL(file.name)
    vars(library).update(digest=key, image=image)  # for `binaries`
    return library


def _is_whole(image: bytes) -> bool:
    """Whether an ELF file is neither cut short nor blank in part. The dynamic loader would crash on either."""
    try:
        segments_at, sections_at, segment_count, section_count = _ELF_HEADER.unpack_from(image)
        segments = [_SEGMENT.unpack_from(image, segments_at + n * _SEGMENT.size) for n in range(segment_count)]
        sections = [_SECTION.unpack_from(image, sections_at + n * _SECTION.size) for n in range(1, section_count)]
    except (struct.error, OverflowError):
        return False
    for kind, flags, start, size in segments:
        is_code_or_constants = kind == _PT_LOAD and not flags & _PF_W and size > 8
        if start + size > len(image) or (is_code_or_constants and not any(image[start : start + size])):
            return False
    for kind, flags, start, size in sections:
        if kind == _SHT_NULL or (kind != _SHT_NOBITS and start + size > len(image)):
            return False
        if (flags & _SHF_EXECINSTR or kind in _TABLES) and _has_hole(image[start : start + size]):
            return False
    return True


def _has_hole(contents: bytes) -> bool:
    """Code and tables never begin with many zeros, nor hold a long run of them."""
    return (bool(contents) and not any(contents[:64])) or bytes(256) in contents


def _choose_dialect(compiler: CCompiler, first_error: BuildError) -> None:
    """Find out whether a failure lies with a kernel, with our options, or with the compiler."""
    for dialect in DIALECTS:
        image = compile_all(compiler, dialect, [_PROBE])[_PROBE]
        if isinstance(image, bytes):
            with ignoring(OSError, AttributeError):
                _open(cache.key(image), image)["kernel"]
                compiler.dialect, compiler.has_worked = dialect, True
                if not dialect.has_openmp:
                    problem = f"{compiler.words[0]} has no OpenMP, so kernels use one thread"
                    warnings.warn(f"sferic: {problem}. Name another compiler in CC.", SfericWarning, stacklevel=2)
                return
    compiler.fault = compiler.fault or str(first_error)


def _symbol(key: str) -> str:
    """What a unit's `kernel` is called in a bundle."""
    return f"kernel_{key}"


def _bundled(keys: Mapping[TranslationUnit, str]) -> dict[TranslationUnit, list[TranslationUnit]]:
    """Units that each stand for several. Starting the compiler and reading the headers is half of a small build."""
    families: dict[tuple[str, tuple[str, ...]], list[TranslationUnit]] = {}
    for unit in keys:
        if match := _SMALL.fullmatch(unit.source + "\n"):
            families.setdefault((match[1], unit.flags), []).append(unit)
    bundles = {}
    for (include, flags), units in families.items():
        count = math.ceil(len(units) / _BUNDLE_SIZE / cores()) * cores()
        for members in (units[start::count] for start in range(count)):
            if len(members) > 1:
                parts = [_renamed(unit.source.removeprefix(include), keys[unit]) for unit in members]
                bundles[TranslationUnit(include + "".join(parts), flags)] = members
    return bundles


def _renamed(functions: str, key: str) -> str:
    names = dict.fromkeys(_FUNCTION_NAME.findall(functions))
    before = "".join(f"#define {name} {name}_{key}\n" for name in names)
    return f"{before}{functions}\n" + "".join(f"#undef {name}\n" for name in names)


def _renew_lock() -> None:
    """The thread that held the lock at a fork does not exist in the child."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
