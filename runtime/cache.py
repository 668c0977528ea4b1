"""The disk cache of built kernels and programs, and the kernels that a saved file provides in its place.

Entries are native code, so a folder that anyone else can write to is refused. Each entry appears by an atomic
rename and ends with a checksum, so processes share the cache without locks, and a damaged entry is just a miss.
"""

import hashlib
import os
import stat
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from attrs import frozen

from sferic.ir.errors import SfericWarning, ignoring, reraise_interruption

KEY_LENGTH = 40
_FORMAT = "kernels-v1"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_DEFAULT_MEGABYTES = 1024

_provided: ContextVar[Mapping[str, bytes] | None] = ContextVar("sferic_provided", default=None)
_warned: set[Path] = set()
_headroom: dict[Path, int] = {}  # bytes that this process may still store before it measures the folder again


@frozen
class CachedFile:
    """One cached file. `used` is when it was last stored or loaded, in seconds since the epoch."""

    path: Path
    kind: str
    size: int
    used: float


def directory() -> Path:
    """The cache's folder, which may not exist yet."""
    if chosen := os.environ.get("SFERIC_CACHE_DIR"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    return Path(os.path.abspath(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))) / "sferic"


def size_limit() -> int:
    """The most bytes that the cache keeps."""
    text = os.environ.get("SFERIC_CACHE_MEGABYTES") or str(_DEFAULT_MEGABYTES)
    if not text.isdecimal():
        _warn_once(f"keeps its default size, because SFERIC_CACHE_MEGABYTES ({text!r}) is not a whole number")
        return _DEFAULT_MEGABYTES << 20
    return int(text) << 20


def key(*parts: str | bytes) -> str:
    """A digest of everything that an entry depends on."""
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little") + data)
    return digest.hexdigest()[:KEY_LENGTH]


def refusal() -> str | None:
    """Why the cache's folder can't be trusted, if it can't."""
    root = Path(os.path.realpath(directory()))
    for folder in (root / _FORMAT, root):
        with ignoring(OSError):
            if not _is_private(folder.stat()):
                return f"other users can write to {folder}. Run `chmod 700` on it, or set SFERIC_CACHE_DIR"
    for folder in root.parents:
        with ignoring(OSError):
            if folder.stat().st_mode & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH:
                return f"other users can replace what is in {folder}. Set SFERIC_CACHE_DIR to a private folder"
    return None


def read(kind: str, key: str, suffix: str) -> bytes | None:
    """The data of an entry, or None if it is absent or damaged."""
    if not _is_trusted():
        return None
    path = _path(kind, key, suffix)
    try:
        with path.open("rb") as file:
            content = file.read() if _is_private(os.fstat(file.fileno())) else b""
    except OSError as error:
        reraise_interruption(error)
        return None
    data = content[:-_CHECKSUM_BYTES]
    if content[-_CHECKSUM_BYTES:] != _checksum(path, data):
        return None
    with ignoring(OSError):  # a read-only cache still serves
        os.utime(path)
    return data


def store(kind: str, key: str, suffix: str, data: bytes) -> Path | None:
    """Add an entry and return its file. If the cache can't take it, warn once and return None."""
    path = _path(kind, key, suffix)
    if len(data) + _CHECKSUM_BYTES > size_limit():
        return None
    try:
        if private_folder() is None:
            return None
        _make_room(len(data) + _CHECKSUM_BYTES)
        _write_atomically(path, data + _checksum(path, data))
    except OSError as error:
        reraise_interruption(error)
        _warn_once(f"{directory()} can't be written to ({error.strerror}), so each process builds its kernels anew")
        return None
    return path


def private_folder() -> Path | None:
    """The folder of the entries, which is made if need be. None if it is refused."""
    if not _is_trusted():
        return None
    for folder in (directory(), directory() / _FORMAT):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder if _is_trusted() else None  # someone else may have just made it


def entries() -> list[CachedFile]:
    """All entries, the least recently used first."""
    found = [
        CachedFile(Path(file.path), file.name.partition("-")[0], status.st_size, status.st_mtime)
        for file, status in _files()
    ]
    return sorted(found, key=lambda entry: entry.used)


def _files() -> Iterator[tuple[os.DirEntry[str], os.stat_result]]:
    with ignoring(OSError), os.scandir(directory() / _FORMAT) as files:
        for file in files:
            with ignoring(OSError):  # another process removed it
                yield file, file.stat(follow_symlinks=False)


def holds(kind: str) -> bool:
    """Whether there is any entry of this kind."""
    with ignoring(OSError), os.scandir(directory() / _FORMAT) as files:
        return any(file.name.startswith(f"{kind}-") for file in files)
    return False


@contextmanager
def providing(binaries: Mapping[str, bytes]) -> Iterator[None]:
    """In this block, executors find these `Kernel.binaries` of a saved file, and needn't build them."""
    token = _provided.set(binaries)
    try:
        yield
    finally:
        _provided.reset(token)


def provided() -> Mapping[str, bytes]:
    return _provided.get() or {}


def clear() -> int:
    """Remove every entry, and nothing else in the folder. Returns the bytes freed."""
    return sum(_remove(entry) for entry in entries())


def _path(kind: str, key: str, suffix: str) -> Path:
    return directory() / _FORMAT / f"{kind}-{key}{suffix}"


def _checksum(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _is_trusted() -> bool:
    if os.name != "posix":  # nothing tells who may write to it
        return False
    if reason := refusal():
        _warn_once(f"is not used, because {reason}")
    return reason is None


def _warn_once(problem: str) -> None:
    if directory() not in _warned:
        _warned.add(directory())
        warnings.warn(f"sferic: the kernel cache {problem}.", SfericWarning, stacklevel=2)


def _write_atomically(path: Path, content: bytes) -> None:
    descriptor, partial = tempfile.mkstemp(prefix="partial-", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


def _make_room(size: int) -> None:
    """Evict the least recently used entries. The folder is measured only once per sixteenth of the limit stored."""
    folder, limit = directory(), size_limit()
    if _headroom.get(folder, 0) < size:
        _headroom[folder] = max(size, limit // 16)
        excess = sum(status.st_size for _, status in _files()) + _headroom[folder] - limit
        for entry in entries() if excess > 0 else ():  # listing a full cache takes a second, and tens of megabytes
            if excess <= 0:
                break
            excess -= _remove(entry)
    _headroom[folder] -= size


def _remove(entry: CachedFile) -> int:
    try:
        entry.path.unlink()
    except OSError as error:
        reraise_interruption(error)
        return 0
    return entry.size
