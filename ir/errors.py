"""The exceptions that every layer shares."""

import inspect
import signal
import sys
import traceback
import warnings
from types import FrameType

__all__ = ["CheckFailed", "IRError", "SfericError", "SfericWarning", "Undecided"]

ALREADY_FREED = (
    "Trying to backward through the graph a second time, but what it saved was freed by the first. "
    "Specify retain_graph=True in the first call of backward() or autograd.grad()."
)


class SfericError(Exception):
    """Sferic can't do what was asked."""


class SfericWarning(UserWarning):
    """Sferic took a slower path. The result is still eager's."""


class IRError(SfericError):
    """A graph, or an op added to one, is ill-formed."""


class Undecided(IRError):
    """A question about symbolic sizes has no answer that holds for all their values."""


class CheckFailed(SfericError):
    """The data took another branch than the one that was recorded."""


class Miss(SfericError):
    """The program stopped, and left nothing changed. `error` is what an op raised, or None if a check failed."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(str(cause))
        self.error = None if isinstance(cause, CheckFailed) else cause


def warn_or_raise(problem: str, remedy: str, strict: bool = False) -> None:
    """Warn of a slower path, or refuse it under `strict=True`."""
    if strict:
        raise SfericError(problem)
    warnings.warn(f"sferic: {problem.rstrip('.')}. {remedy}.", SfericWarning, stacklevel=_users_level())


def _users_level() -> int:
    """The `stacklevel` at which the caller's warning names a line outside Sferic, torch and other packages."""
    for level, (frame, _) in enumerate(traceback.walk_stack(sys._getframe(1)), 1):
        package = str(frame.f_globals.get("__name__", "sferic")).partition(".")[0]
        if package not in ("sferic", "torch") and "-packages" not in frame.f_code.co_filename:
            return level
    return 3


def is_interruption(error: BaseException) -> bool:
    """Whether a signal handler raised this, as a timeout does. It is nobody's fault, and must reach the caller."""
    running: list[FrameType] = []  # reading the locals of a frame that still runs would keep them alive
    caller: FrameType | None = sys._getframe(1)
    while caller is not None and len(running) < 4:
        running.append(caller)
        caller = caller.f_back
    entry = error.__traceback__
    while entry is not None:
        if entry.tb_frame not in running and _is_signal_handler(entry.tb_frame):
            return True
        entry = entry.tb_next
    return False


def _is_signal_handler(frame: FrameType) -> bool:
    """A handler is known by its argument: the very frame that it interrupted. If it has deleted that, by its code."""
    parameters = inspect.getargvalues(frame)
    values = [parameters.locals.get(name) for name in parameters.args]
    rest = parameters.locals.get(parameters.varargs or "")
    if frame.f_back and any(value is frame.f_back for value in (*values, *(rest if type(rest) is tuple else ()))):
        return True
    if all(name in parameters.locals for name in (*parameters.args, parameters.varargs) if name):
        return False
    handlers = (getattr(handler, "func", handler) for handler in map(signal.getsignal, signal.valid_signals()))
    return any(getattr(handler, "__code__", None) is frame.f_code for handler in handlers)


def reraise_interruption(error: BaseException) -> None:
    """Call this first in an `except` clause that could catch a signal handler's exception, and would keep it."""
    if is_interruption(error):
        raise error


class ignoring:
    """As `contextlib.suppress`, but for what a signal handler raises. Note that a `TimeoutError` is an `OSError`.

    As a generator, it would leave a cycle on Python 3.12 that holds every caller's frame.
    """

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return isinstance(error, self._kinds) and not is_interruption(error)


def require(condition: bool, message: str) -> None:
    if not condition:
        raise IRError(message)


def summary(error: BaseException) -> str:
    return traceback.format_exception_only(error)[0].strip()  # which survives a `__str__` that raises
