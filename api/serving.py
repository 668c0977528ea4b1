"""What a server needs: saving and loading compiled code, an end to tracing, and memory back."""

from __future__ import annotations

import os
import pickle
import sys
from collections import Counter
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar, overload

import torch

from sferic.dispatch.splitting import dispatcher_of
from sferic.executors.cpu.native.memory import pool
from sferic.function import CompiledFunction
from sferic.graph_function import GraphFunction
from sferic.ir.errors import warn_or_raise
from sferic.ir.graph import Graph
from sferic.options import Options
from sferic.report import report_of
from sferic.runtime import cache
from sferic.stored import file
from sferic.stored.dispatchers import LoadedFile, SavedReport, Saver
from sferic.stored.packing import collector_paused
from sferic.targets import compile_target

T = TypeVar("T", bound=Callable[..., Any])


def save(compiled: object, path: str | os.PathLike[str]) -> list[str]:
    """Write the options and every variant of a compiled function or module to one file, which holds no weights.

    Gives what had to be left out, each with its reason, and warns of that. The file is replaced atomically.
    """
    report, saver = report_of(compiled), Saver()
    stored = saver.report(report)
    left_out = [text if count == 1 else f"{text} ({count} times)" for text, count in Counter(saver.left_out).items()]
    if not report.dispatchers and not isinstance(compiled, GraphFunction):
        left_out.append(f"the variants of {report.name}, which Dynamo keeps")
    elif not (saver.variants or report.last or left_out):
        left_out.append(f"all of {report.name}, since no call of it has been compiled yet")
    has_cpu_kernels = any(name.startswith("cpu-") for name in saver.binaries)
    file.write(path, report.options, pickle.dumps((stored, saver.binaries), pickle.HIGHEST_PROTOCOL), has_cpu_kernels)
    if left_out:
        warn_or_raise(f"{path} leaves out {'; '.join(left_out)}", "Such calls are traced again after `load`")
    return left_out


@overload
def load(path: str | os.PathLike[str], target: T) -> T: ...
@overload
def load(path: str | os.PathLike[str], target: Graph | torch.export.ExportedProgram) -> Callable[..., Any]: ...
def load(path: str | os.PathLike[str], target: Any) -> Any:
    """Compile the target with the options and the variants that `save` has written. It needs no trace or compiler.

    The file holds native code, so trust it as you would a program. If it is out of date, one warning says why, and
    calls are traced as usual.
    """
    saved = file.read(path)
    with collector_paused():
        stored, binaries = (None, {}) if saved.change else pickle.loads(saved.body)
    loaded = LoadedFile(os.fspath(path), binaries)
    with cache.providing(binaries):
        compiled = compile_target(_uncompiled(target), Options.parse(saved.options))
    if stored:
        SavedReport(stored, loaded).join(report_of(compiled))
    else:
        loaded.warn_once(str(saved.change))
    return compiled


def _uncompiled(target: Any) -> Any:
    """A function with `compile` as its decorator has no other name."""
    if isinstance(target, CompiledFunction):
        return target._target
    if isinstance(target, MethodType) and "__sferic__" in getattr(target.__func__, "__dict__", ()):
        return MethodType(vars(target.__func__)["__wrapped__"], target.__self__)
    return target


def seal(compiled: T) -> T:
    """End tracing: from here on, a call that no variant fits runs eagerly, and counts as a fallback. Returns it."""
    for report in report_of(compiled).family():
        report.is_sealed = True
        for alive in report.dispatchers:
            if dispatcher := alive():
                dispatcher.build_recorded()
                for _, serve in list(dispatcher.plan.segments.values()):
                    dispatcher_of(serve).build_recorded()
    return compiled


def release_memory() -> None:
    """Give back all the memory that Sferic keeps between calls. Later calls take what they need again."""
    pool.release()
    if cuda_graphs := sys.modules.get("sferic.runtime.cuda_graphs"):
        cuda_graphs.release()
