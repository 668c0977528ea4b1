"""Finding executors: by entry point, by name, or by the module that a user passes."""

from __future__ import annotations

import functools
import importlib.metadata
from collections.abc import Iterable
from types import ModuleType

from attrs import frozen

from sferic.ir.errors import SfericError
from sferic.registry.executor import Executor

GROUP = "sferic.executors"
BUILT_IN = ("nvfuser", "triton", "cupy", "cpu", "torch")
_LIBRARY_MODULES = {"nvfuser_direct": "nvfuser"}


@frozen
class Entry:
    """An installed executor, or else the reason why it could not be loaded."""

    name: str
    origin: str
    executor: Executor | None
    fault: str | None = None

    def unavailable(self) -> str | None:
        return self.fault if self.executor is None else why_unavailable(self.executor)


@functools.cache
def _entry_points() -> tuple[importlib.metadata.EntryPoint, ...]:
    """Ours come first, so a plugin can't take their names. Listing them serves a tree that isn't installed."""
    ours = [importlib.metadata.EntryPoint(name, f"{GROUP}.{name}:executor", GROUP) for name in BUILT_IN]
    found = sorted(importlib.metadata.entry_points(group=GROUP), key=lambda point: (point.name, point.value))
    return tuple({(point.name, point.value): point for point in (*ours, *found)}.values())


def names() -> list[str]:
    return list(dict.fromkeys(point.name for point in _entry_points()))


@functools.cache
def _load(name: str, origin: str) -> Entry:
    first = next(point for point in _entry_points() if point.name == name)
    if first.value != origin:
        return Entry(name, origin, None, f"the plugin {origin} clashes with {first.value}, which has the same name")
    try:
        executor = first.load()
        if isinstance(executor, type) and issubclass(executor, Executor):
            executor = executor()
    except Exception as error:
        return Entry(name, origin, None, f"the plugin {origin} failed to import: {type(error).__name__}: {error}")
    if not isinstance(executor, Executor):
        return Entry(name, origin, None, f"the plugin {origin} is a {type(executor).__name__}, not a sferic.Executor")
    if getattr(executor, "name", None) != name:
        called = getattr(executor, "name", None)
        return Entry(name, origin, None, f"the plugin {origin} is called {called!r}, but its entry point is {name!r}")
    return Entry(name, origin, executor)


def installed() -> list[Entry]:
    """Every executor that an entry point names, highest priority first."""
    entries = [_load(point.name, point.value) for point in _entry_points()]
    return sorted(entries, key=lambda entry: -entry.executor.priority if entry.executor else 1)


def find(wanted: object) -> Entry:
    """The entry for a name, an executor, one of our executor modules, or the module of an executor's library."""
    if isinstance(wanted, ModuleType) and isinstance(vars(wanted).get("executor"), Executor):
        wanted = wanted.executor
    if isinstance(wanted, Executor):
        if not isinstance(getattr(wanted, "name", None), str):
            raise SfericError(f"the executor of class {type(wanted).__name__} has no name")
        return Entry(wanted.name, type(wanted).__module__, wanted)
    name = _LIBRARY_MODULES.get(wanted.__name__, wanted.__name__) if isinstance(wanted, ModuleType) else wanted
    for point in _entry_points():
        if point.name == name:
            return _load(point.name, point.value)
    raise UnknownExecutor(f"there is no executor {name!r}. The executors are: {', '.join(names())}")


class UnknownExecutor(SfericError, ValueError):
    """The user named an executor that isn't installed."""


def why_unavailable(executor: Executor) -> str | None:
    try:
        return executor.unavailable()
    except Exception as error:
        return f"its availability check raised {type(error).__name__}: {error}"


def choose(wanted: Iterable[Entry] | None) -> tuple[list[Executor], list[tuple[Entry, str]]]:
    """The executors to use, in order and ending with `torch`, and those that the user will miss, with why."""
    chosen: dict[str, Executor] = {}
    complaints = []
    for entry in installed() if wanted is None else wanted:
        reason = entry.unavailable()
        if reason is None and entry.executor is not None:
            chosen.setdefault(entry.name, entry.executor)
        elif wanted is not None or entry.fault or entry.name == "cpu":  # nobody misses a GPU library they lack
            complaints.append((entry, str(reason)))
    last = chosen.pop("torch", None) or find("torch").executor
    assert last is not None
    return [*chosen.values(), last], complaints
