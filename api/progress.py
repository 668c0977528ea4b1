"""Timing the stages of a compilation, and showing a long one on a terminal."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

QUIET_SECONDS = 1.5
_REFRESH_SECONDS = 0.2


class Progress:
    def __init__(self, name: str) -> None:
        self.name = name
        self.seconds: dict[str, float] = {}
        self._stage = ""
        self._done = threading.Event()
        self._thread: threading.Thread | None = None

    def __enter__(self) -> Self:
        if getattr(sys.stderr, "isatty", bool)():
            self._thread = threading.Thread(target=self._show, name="sferic-progress", daemon=True)
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        if self._thread is not None:
            self._thread.join()

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self._stage, start = name, time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - start

    def _show(self) -> None:
        start = time.perf_counter()
        if self._done.wait(QUIET_SECONDS):
            return
        while not self._done.is_set():
            _overwrite_line(f"sferic: compiling {self.name}: {self._stage}, {time.perf_counter() - start:.0f} s")
            self._done.wait(_REFRESH_SECONDS)
        _overwrite_line("")


def _overwrite_line(text: str) -> None:
    print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
