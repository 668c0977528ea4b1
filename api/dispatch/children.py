"""Running a function in Python's own frames, with the modules that it calls compiled: a fallback, or a module's method.

A module passes its calls to the function in its `CALL_OVERRIDE` attribute, if it has one. Each known child has ours
there while the function runs. Children become known in a *survey*: a call that is watched by a profile function.
A tiny module costs more to enter compiled than it saves, so the later surveys are followed by a *race* against eager.
"""

from __future__ import annotations

import sys
import threading
import time
import weakref
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import torch
from torch.nn import Module

from sferic.frontends._torch.callables import CALL_OVERRIDE, MODULE_CALL, call_module
from sferic.frontends._torch.compiler import DYNAMO_FRAMES, dynamo_frame_callback
from sferic.frontends.bytecode.global_state import unsupported_state
from sferic.ir._torch import saved_tensor_hooks, skip_dynamo, skip_dynamo_recursively
from sferic.runtime._torch import active_checkpoint

if TYPE_CHECKING:
    from sferic.dispatch import Dispatcher

SURVEY_SPACING = 4  # calls 1, 4, 16 and so on are surveys, since a branch may reach new modules
MAX_IDLE_EVENTS = 100_000  # after so many calls and returns with no module among them, a survey ends
MAX_FALLBACKS = 4  # a child that falls back so often in a row is left eager until the next survey
FIRST_RACE = 64  # the call after which surveys are followed by a race
RACE_CALLS = 8  # half of them with the children compiled, and half without
MAX_SLOWDOWN = 1.05  # children that make the call slower than this stay eager until the next survey


Adopter: TypeAlias = Callable[[Module], "Dispatcher | None"]  # None: the module stays eager


class Child(NamedTuple):
    module: weakref.ref[Module]
    dispatcher: Dispatcher | None  # its own, since layers that look alike differ in what they read


class _Serving(threading.local):
    children: dict[int, Child] = {}  # noqa: RUF012 (of the innermost function in this thread, and never written to)


_active = _Serving()


def is_serving() -> bool:
    """Whether a function that has children is running in this thread."""
    return _active.children is not _Serving.children


class Children:
    """The modules that one function calls. Several functions may share what is `known`."""

    def __init__(self, known: dict[int, Child], *, races: bool, spacing: int = SURVEY_SPACING) -> None:
        self.known = known  # by the id of their module
        self.races, self.spacing = races, spacing
        self.served: dict[int, Child] = {}  # those whose calls come to us
        self.calls = 0
        self.next_survey = 1
        self.race: list[float] | None = None  # while one is on, the seconds of its calls
        self.running: list[None] = []  # an item for each call that is under way, in any thread

    def run(self, function: Callable[..., Any], adopter: Adopter, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.calls += 1
        if self.calls >= self.next_survey and (sys.getprofile() is None or type(sys.getprofile()) is _Survey):
            return self._run_surveyed(function, adopter, args, kwargs)
        if not self.served:
            return function(*args, **kwargs)
        if (race := self.race) is not None:
            return self._run_raced(race, function, args, kwargs)
        return self._run_served(function, args, kwargs)

    def _run_surveyed(
        self, function: Callable[..., Any], adopter: Adopter, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        self.next_survey = self.calls * self.spacing
        # The host's clock doesn't show what a GPU saves.
        self.race = [] if self.races and self.calls >= FIRST_RACE and not torch.cuda.is_initialized() else None
        profile = sys.getprofile()
        survey = _Survey(self, adopter)
        try:
            sys.setprofile(survey)
            return self._run_served(function, args, kwargs)
        finally:
            if sys.getprofile() in (survey, None):  # or the function has started a profiler
                sys.setprofile(profile)

    def _run_raced(
        self, race: list[float], function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        start = time.perf_counter()
        result = function(*args, **kwargs) if len(race) % 2 else self._run_served(function, args, kwargs)
        race.append(time.perf_counter() - start)
        if len(race) >= RACE_CALLS:
            self.race = None
            if min(race[::2]) > MAX_SLOWDOWN * min(race[1::2]):
                self.served = {}
        return result

    def _run_served(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer = _active.children
        self.running.append(None)
        try:
            _active.children = self.served
            for key, child in self.served.copy().items():
                if (module := child.module()) is None:
                    self.served.pop(key, None)
                    self.known.pop(key, None)
                else:
                    module.__dict__.setdefault(CALL_OVERRIDE, _serve_child)
            return function(*args, **kwargs)
        finally:
            _active.children = outer
            self.running.pop()
            if not self.running:
                self._release()

    def _release(self) -> None:
        """Leave the modules as they were. A child that keeps falling back gives its place to its own children."""
        for key, (reference, dispatcher) in self.served.copy().items():
            if (module := reference()) is not None and module.__dict__.get(CALL_OVERRIDE) is _serve_child:
                module.__dict__.pop(CALL_OVERRIDE, None)
            if dispatcher is None:
                self.served.pop(key, None)
            elif dispatcher.report.fallbacks and dispatcher.report.fallbacks_in_a_row >= MAX_FALLBACKS:
                self.served.pop(key, None)
                self.served.update(dispatcher.children.served)

    def adopt(self, module: Module, adopter: Adopter) -> None:
        child = self.served.get(id(module)) or self.known.get(id(module))
        if hasattr(type(module), "__sferic__"):  # it is compiled already, and needs only to be kept from the survey
            child = Child(weakref.ref(module), None)
        elif child is None or child.module() is not module:
            if (dispatcher := adopter(module)) is None:
                return
            child = self.known[id(module)] = Child(weakref.ref(module), dispatcher)
        self.served[id(module)] = child
        module.__dict__.setdefault(CALL_OVERRIDE, _serve_child)


class _Survey:
    """A profile function, which adopts each module just before that looks for its override."""

    def __init__(self, children: Children, adopter: Adopter) -> None:
        self.children = children
        self.adopter = adopter
        self.idle_events = 0

    @skip_dynamo_recursively
    def __call__(self, frame: FrameType, event: str, _: object) -> None:
        self.idle_events += 1
        if event == "call" and frame.f_code is MODULE_CALL.__code__:
            self.idle_events = 0
            if not (unsupported_state() or _is_in_checkpoint() or _is_under_dynamo(frame)):
                self.children.adopt(frame.f_locals["self"], self.adopter)
        elif self.idle_events > MAX_IDLE_EVENTS:
            sys.setprofile(None)


def _is_in_checkpoint() -> bool:
    """Its recomputation comes after the function, and so is eager. The forward must save the same tensors."""
    return active_checkpoint() is not None


def _is_under_dynamo(frame: FrameType | None) -> bool:
    """Whether the function has called `torch.compile`d code, or code that is kept from compilers."""
    while frame is not None and frame.f_globals is not globals():
        if frame.f_globals.get("__name__") == DYNAMO_FRAMES:
            return True
        frame = frame.f_back
    return False


@skip_dynamo
def _serve_child(*args: Any, **kwargs: Any) -> Any:
    """It finds the module in its caller's frame. Were it bound to one, a module's copy would call the original."""
    module = sys._getframe(1).f_locals["self"]
    child = _active.children.get(id(module))
    if child is None or dynamo_frame_callback() or (saved_tensor_hooks(True) and _is_in_checkpoint()):
        return call_module(module, *args, **kwargs)
    dispatcher, survey = child.dispatcher, sys.getprofile()
    if type(survey) is not _Survey:
        if dispatcher is None:
            return call_module(module, *args, **kwargs)
        return dispatcher.serve((module, *args), kwargs, dispatcher.table.entries, [])[0]
    sys.setprofile(None)
    try:
        return (dispatcher or call_module)(module, *args, **kwargs)
    finally:
        sys.setprofile(survey)
