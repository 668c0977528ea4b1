"""How many threads a kernel may use, in a process that forks or was forked.

GNU OpenMP keeps its threads between parallel regions. A forked child lacks them, and its next region, ours or torch's,
would wait for them for ever. So they are ended before each fork, and parent and child each start their own again.
"""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path

import torch

from sferic.ir.errors import reraise_interruption, warn_or_raise

_PAUSE_SOFT = 1  # OpenMP's omp_pause_soft, which keeps the settings
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC

count: Callable[[], int] = torch.get_num_threads
_may_have_lost_threads = False


def warn_if_lost() -> None:
    """Say so if kernels can't use the threads that torch is set to."""
    if count() < torch.get_num_threads():
        problem = "this process was forked from one whose OpenMP threads may have been running"
        warn_or_raise(f"{problem}, so kernels use one thread", "Import sferic before the fork")


def _end_threads() -> None:
    """Ending threads that an earlier fork has lost would hang too."""
    if _pause is not None and not _may_have_lost_threads:
        _pause(_PAUSE_SOFT)


def _use_one_thread() -> None:
    global count, _may_have_lost_threads
    count, _may_have_lost_threads = lambda: 1, True


def _was_forked() -> bool:
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    except OSError as error:
        reraise_interruption(error)
        return False
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


def _has_gnu_openmp(process: int | str) -> bool:
    try:
        return b"/libgomp" in Path(f"/proc/{process}/maps").read_bytes()
    except OSError as error:
        reraise_interruption(error)
        return isinstance(error, PermissionError)


if hasattr(os, "register_at_fork"):
    _pause = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)  # torch has loaded its runtime globally
    os.register_at_fork(before=_end_threads)
    if _pause is None and _has_gnu_openmp("self"):  # LLVM's and Intel's runtimes survive a fork
        os.register_at_fork(after_in_child=_use_one_thread)
    if _was_forked() and _has_gnu_openmp(os.getppid()):
        _use_one_thread()
