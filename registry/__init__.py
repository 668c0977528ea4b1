"""The registry of executors, which finds the installed ones and chooses those that a compilation uses."""

import functools
import importlib.metadata
import sys
from collections.abc import Container, Iterable
from types import ModuleType

import torch
from attrs import frozen

from sferic.ir.errors import SfericError, reraise_interruption
from sferic.registry.executor import Executor, Kernel

__all__ = ["Executor", "Kernel"]

GROUP = "sferic.executors"
_FOR_GPUS = ("nvfuser", "triton", "cupy")
BUILT_IN = (*_FOR_GPUS, "cpu", "torch")
_LIBRARY_MODULES = {"nvfuser_direct": "nvfuser"}


class UnknownExecutor(SfericError, ValueError):
    """The user named an executor that isn't installed."""


@frozen
class Candidate:
    """An executor that could be used, or the reason why it failed to load."""

    name: str
    origin: str  # its entry point or module
    executor: Executor | None
    load_error: str | None = None

    def unavailable(self) -> str | None:
        """Why it can't run here, or None if it can."""
        try:
            return self.load_error if self.executor is None else self.executor.unavailable()
        except Exception as error:
            reraise_interruption(error)
            return f"its availability check raised {type(error).__name__}: {error}"


@functools.cache
def _entry_points() -> tuple[importlib.metadata.EntryPoint, ...]:
    """The built-in ones come first, so no plugin can take their names. They are found without installing Sferic."""
    ours = [importlib.metadata.EntryPoint(name, f"{GROUP}.{name}:executor", GROUP) for name in BUILT_IN]
    found = sorted(importlib.metadata.entry_points(group=GROUP), key=lambda point: (point.name, point.value))
    return tuple({(point.name, point.value): point for point in (*ours, *found)}.values())


def names() -> list[str]:
    return list(dict.fromkeys(point.name for point in _entry_points()))


@functools.cache
def _load(name: str, origin: str) -> Candidate:
    first = next(point for point in _entry_points() if point.name == name)
    if first.value != origin:
        return Candidate(name, origin, None, f"the plugin {origin} clashes with {first.value}, which has the same name")
    try:
        executor = first.load()
        if isinstance(executor, type) and issubclass(executor, Executor):
            executor = executor()
    except Exception as error:
        reraise_interruption(error)
        return Candidate(name, origin, None, f"the plugin {origin} failed to import: {type(error).__name__}: {error}")
    if not isinstance(executor, Executor):
        problem = f"is a {type(executor).__name__}, not a sferic.Executor"
    elif (called := getattr(executor, "name", None)) != name:
        problem = f"is called {called!r}, but its entry point is {name!r}"
    else:
        return Candidate(name, origin, executor)
    return Candidate(name, origin, None, f"the plugin {origin} {problem}")


def installed(but: Container[str] = ()) -> list[Candidate]:
    """Every executor that an entry point names, highest priority first. The entry points in `but` are left out."""
    candidates = [_load(point.name, point.value) for point in _entry_points() if point.value not in but]
    return sorted(candidates, key=lambda candidate: -candidate.executor.priority if candidate.executor else 1)


def _not_worth_importing() -> list[str]:
    """With no GPU, importing its executors would cost a first call 50 ms and 2 MB, only for each to say so."""
    unread = [f"{GROUP}.{name}:executor" for name in _FOR_GPUS if f"{GROUP}.{name}" not in sys.modules]
    return [] if not unread or torch.cuda.is_available() else unread


def find(wanted: object) -> Candidate:
    """Look up a name, an executor, a built-in executor's module, or the module of the library that it uses."""
    if isinstance(wanted, ModuleType) and isinstance(vars(wanted).get("executor"), Executor):
        wanted = wanted.executor
    if isinstance(wanted, Executor):
        if not isinstance(getattr(wanted, "name", None), str):
            raise SfericError(f"the executor of class {type(wanted).__name__} has no name")
        return Candidate(wanted.name, type(wanted).__module__, wanted)
    name = _LIBRARY_MODULES.get(wanted.__name__, wanted.__name__) if isinstance(wanted, ModuleType) else wanted
    for point in _entry_points():
        if point.name == name:
            return _load(point.name, point.value)
    raise UnknownExecutor(f"there is no executor {name!r}. The executors are: {', '.join(names())}")


def choose(wanted: Iterable[Candidate] | None) -> tuple[list[Executor], list[tuple[Candidate, str]]]:
    """The executors to use, ending with `torch`, and the unavailable ones to warn about, each with its reason."""
    chosen: dict[str, Executor] = {}
    missing = []
    for candidate in installed(but=_not_worth_importing()) if wanted is None else wanted:
        reason = candidate.unavailable()
        if candidate.executor is not None and (reason is None or candidate.executor.has_built_kernels()):
            chosen.setdefault(candidate.name, candidate.executor)
        elif wanted is not None or candidate.load_error or candidate.name == "cpu":  # GPU libraries are optional
            missing.append((candidate, str(reason)))
    last = chosen.pop("torch", None) or find("torch").executor
    assert last is not None
    return [*chosen.values(), last], missing
