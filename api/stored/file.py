"""The saved file. Its first three lines are the same in every release:

    sferic saved program
    <the SHA-256 of all that follows, in hex>
    <the header, in JSON>

The header has the `format`, the `options`, and the `environment` that the file was made in. The body follows. It has no
format, since only the very same Sferic reads it.
"""

from __future__ import annotations

import base64
import hashlib
import importlib.util
import json
import os
import pickle
import platform
import secrets
import sys
from pathlib import Path
from typing import Any

import torch
from attrs import frozen

from sferic.executors.cpu.native.compiler import find_compiler, instruction_sets, target_options
from sferic.ir.errors import SfericError, reraise_interruption
from sferic.options import Options
from sferic.stored.fingerprints import OUR_SOURCE

FORMAT = 1
_FIRST_LINE = b"sferic saved program\n"
_MOST_LISTED = 6


@frozen
class SavedFile:
    options: dict[str, Any]  # keywords for `compile`
    change: str | None  # why this process can't use the body
    body: bytes


def environment() -> dict[str, str]:
    """What every variant depends on, and no guard checks."""
    bytecode = int.from_bytes(importlib.util.MAGIC_NUMBER[:2], "little")
    return {
        "Sferic": f"{sys.modules['sferic'].__version__} (source {OUR_SOURCE[:16]})",
        "torch": f"{torch.__version__} (commit {torch.version.git_version[:12]}, CUDA {torch.version.cuda})",
        "Python": "{}.{}{} (bytecode {})".format(*sys.version_info[:2], getattr(sys, "abiflags", ""), bytecode),
        "the platform": f"{sys.platform} {platform.machine()}",
    }


def _kernel_settings() -> dict[str, str]:
    """What decides how the cpu executor's kernels and torch's pack a weight. Kernels that differ in it can't mix."""
    widest = next((name for name in ("avx512f", "avx") if name in instruction_sets()), "128 bits")
    settings = {"vectors of": widest, "torch's kernels for": torch.backends.cpu.get_cpu_capability()}
    return settings | ({"the options in CC": str(target_options())} if find_compiler() else {})


def write(path: str | os.PathLike[str], options: Options, body: bytes, has_cpu_kernels: bool) -> None:
    """The file appears whole, or whatever was at the path stays."""
    header = {"format": FORMAT, **_stored_options(options), "environment": environment()}
    header |= {"processor": sorted(instruction_sets()), "kernels": _kernel_settings() if has_cpu_kernels else {}}
    rest = json.dumps(header).encode() + b"\n" + body
    final = Path(os.path.realpath(path))
    partial = final.with_name(f".{final.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            file.writelines((_FIRST_LINE, hashlib.sha256(rest).hexdigest().encode(), b"\n", rest))
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, final)
    except OSError as error:
        reraise_interruption(error)
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if os.path.exists(partial):
            partial.unlink()


def read(path: str | os.PathLike[str]) -> SavedFile:
    with open(os.fspath(path), "rb") as file:
        first = file.read(len(_FIRST_LINE))
        if not _FIRST_LINE.startswith(first):
            raise SfericError(f"{path} was not written by sferic.save, or is damaged")
        checksum, rest = file.readline(), file.read()
    if checksum != hashlib.sha256(rest).hexdigest().encode() + b"\n":
        raise SfericError(f"{path} is damaged or truncated: its checksum doesn't match. Save it again")
    line, _, body = rest.partition(b"\n")
    header = json.loads(line)
    if header["format"] > FORMAT:
        raise SfericError(
            f"{path} was saved in format {header['format']}, by a later Sferic. Upgrade Sferic to load it"
        )
    return SavedFile(header["options"] | _unpickled_options(header, path), _change(header), body)


def _change(header: dict[str, Any]) -> str | None:
    for name, actual in environment().items():
        if (saved := header["environment"].get(name)) != actual:
            return f"it was saved with {name} {saved}, and this process has {actual}"
    if lacking := sorted(set(header["processor"]) - instruction_sets()):
        listed = ", ".join(lacking[:_MOST_LISTED]) + ", ..." * (len(lacking) > _MOST_LISTED)
        return f"it was saved for a processor with {listed}, which this one lacks"
    for name, actual in _kernel_settings().items() if header["kernels"] else ():
        if (saved := header["kernels"].get(name, actual)) != actual:
            return f"it was saved with {name} {saved}, and this process has {actual}"
    return None


def _stored_options(options: Options) -> dict[str, Any]:
    """Those that aren't at their defaults. The user's own passes and executors are pickled."""
    defaults = Options().to_keywords()
    chosen = {name: value for name, value in options.to_keywords().items() if value != defaults[name]}
    plain = {name: value for name, value in chosen.items() if _is_json(value)}
    try:
        objects = pickle.dumps({name: value for name, value in chosen.items() if name not in plain}, protocol=4)
    except Exception as error:
        reraise_interruption(error)
        raise SfericError(f"the passes and executors in the options must be picklable to be saved: {error}") from error
    return {"options": plain, "pickled options": base64.b64encode(objects).decode() if plain != chosen else None}


def _is_json(value: object) -> bool:
    return all(map(_is_json, value)) if type(value) is list else value is None or type(value) in (bool, int, str)


def _unpickled_options(header: dict[str, Any], path: object) -> dict[str, Any]:
    try:
        return dict(pickle.loads(base64.b64decode(text))) if (text := header["pickled options"]) else {}
    except Exception as error:
        reraise_interruption(error)
        raise SfericError(f"{path} needs a pass or an executor that can't be found: {error}") from error
