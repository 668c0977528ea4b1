"""Runs compilers side by side, within a time limit."""

import os
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from sferic.executors.cpu.native.compiler import Compiler
from sferic.executors.cpu.native.units import Unit
from sferic.ir.errors import SfericError


class BuildError(SfericError):
    """The C compiler is missing, failed or hung."""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def compile_all(
    folder: Path, compiler: Compiler, dialect: tuple[str, ...], units: list[Unit]
) -> dict[Unit, Path | BuildError]:
    """Run a compiler on each core. However this ends, none of them is left running."""
    limit = _time_limit()
    waiting = sorted(units, key=lambda unit: len(unit.source))  # the longest starts first
    running: dict[Unit, tuple[subprocess.Popen[bytes], Path, float]] = {}
    results: dict[Unit, Path | BuildError] = {}
    try:
        while (waiting or running) and not compiler.fault:
            while waiting and len(running) < cores():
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
