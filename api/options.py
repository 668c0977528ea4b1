"""The options of `compile`, checked as soon as they are given."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

from attrs import field, fields, frozen

from sferic import registry
from sferic.ir.errors import SfericError, warn_or_raise
from sferic.registry import Executor
from sferic.transforms.order import check_transforms


class OptionError(SfericError, ValueError, TypeError):
    """An option of `compile` is unknown, or has a value that it can't take."""


@frozen
class Options:
    """See `compile` for what each means."""

    executors: tuple[registry.Candidate, ...] | None = None
    frontend: str = "bytecode"
    transforms: tuple[Any, ...] = ()
    cuda_graphs: bool = False
    dynamic: bool | None = None
    max_traces: int = 32
    strict: bool = False
    check: bool = False
    freeze: bool = False
    _warned: set[tuple[str, str]] = field(factory=set, init=False, eq=False, repr=False)

    @staticmethod
    def parse(given: Mapping[str, Any]) -> Options:
        for name, value in given.items():
            if name not in _NAMES:
                raise OptionError(f"there is no option {name!r}. The options are: {', '.join(_NAMES)}")
            choices = _CHOICES.get(name)
            if choices and not any(type(value) is type(choice) and value == choice for choice in choices):
                raise OptionError(f"{name} can't be {value!r}. It can be: {', '.join(map(repr, choices))}")
        if type(limit := given.get("max_traces", 1)) is not int or limit < 1:
            raise OptionError(f"max_traces can't be {limit!r}. It can be any int from 1 up")
        settings = dict(given)
        if given.get("executors") is not None:
            settings["executors"] = tuple(map(registry.find, _listed("executors", given["executors"])))
        settings["transforms"] = _listed("transforms", given.get("transforms", ()))
        check_transforms(settings["transforms"])
        options = Options(**settings)
        if options.executors is not None:
            options.choose_executors()
        return options

    def choose_executors(self) -> list[Executor]:
        """The available executors, in order. Each one that was wanted and is unavailable gets one warning."""
        executors, unavailable = registry.choose(self.executors)
        for candidate, reason in unavailable:
            # A broken plugin that nobody asked for stops nobody, not even under `strict=True`.
            strict = self.strict and (self.executors is not None or candidate.load_error is None)
            warned = _warned_by_default if self.executors is None else self._warned
            if strict or (candidate.origin, reason) not in warned:
                warned.add((candidate.origin, reason))
                warn_or_raise(f"executor {candidate.name!r} is unavailable: {reason}", "It is skipped", strict)
        return executors

    def to_keywords(self) -> dict[str, Any]:
        """What `compile` needs to make these options again. Installed executors go by name, so that they pickle."""
        keywords = {name: getattr(self, name) for name in _NAMES}
        if self.executors is not None:
            keywords["executors"] = [_name_or_object(candidate) for candidate in self.executors]
        return keywords


_NAMES = [option.name for option in fields(Options) if option.init]
_warned_by_default: set[tuple[str, str]] = set()
_CHOICES: dict[str, tuple[object, ...]] = {"frontend": ("bytecode", "fx"), "dynamic": (None, True, False)}
_CHOICES |= dict.fromkeys(("cuda_graphs", "strict", "check", "freeze"), (True, False))


def is_disabled() -> bool:
    """The off switch. It is read when something is compiled, so that it costs a call nothing."""
    return os.environ.get("SFERIC_DISABLE") == "1"


def _listed(name: str, value: object) -> tuple[Any, ...]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise OptionError(f"{name} takes a list: write {name}=[{value!r}]")
    return tuple(value)


def _name_or_object(candidate: registry.Candidate) -> object:
    is_installed = candidate.name in registry.names() and registry.find(candidate.name).executor is candidate.executor
    return candidate.name if is_installed else candidate.executor
