"""Taking the files of Triton's own cache to another machine, which then needs to build neither kernels nor launchers.

Triton looks a file up by a digest of all that it depends on, so one that doesn't fit there is never found.
"""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from sferic.ir.errors import ignoring

PREFIX = "triton/"


def collect(kernels: Iterable[Any]) -> dict[str, bytes]:
    found = {}
    for path in {path for kernel in kernels for path in _files_of(kernel)}:
        with ignoring(OSError):  # the cache has been cleared since
            found[f"{PREFIX}{path.parent.name}/{path.name}"] = path.read_bytes()
    return found


def _files_of(kernel: Any) -> Iterator[Path]:
    """Its binary and its description, and the C modules that load and launch it."""
    from triton.runtime import driver

    yield from (Path(path) for name, path in kernel.metadata_group.items() if name.endswith((".json", ".cubin")))
    if kernel.module is not None:
        for function in driver.active.utils.load_binary, kernel.run.launch:
            if file := getattr(getattr(function, "__self__", None), "__file__", None):
                yield Path(file)


def install(binaries: Mapping[str, bytes]) -> None:
    """Add what the cache lacks."""
    folders: dict[str, dict[str, bytes]] = {}
    for name, data in binaries.items():
        if name.startswith(PREFIX):
            folder, file = name.removeprefix(PREFIX).split("/")
            folders.setdefault(folder, {})[file] = data
    for folder, files in folders.items():
        from triton.runtime.cache import FileCacheManager

        manager = FileCacheManager(folder)
        if not all(map(manager.has_file, files)):
            paths = {file: manager.put(data, file) for file, data in files.items()}
            for description in (file for file in files if file.endswith(".json")):
                manager.put_group(description, paths)
