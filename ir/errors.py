"""The exceptions that every layer shares."""

import inspect
import sys
import traceback
import warnings

__all__ = ["CheckFailed", "IRError", "SfericError", "SfericWarning", "Undecided"]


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
    warnings.warn(f"sferic: {problem.rstrip('.')}. {remedy}.", SfericWarning, stacklevel=3)


def is_interruption(error: BaseException) -> bool:
    """Whether a signal handler raised this, as a timeout does. It is nobody's fault, and must reach the caller.

    A handler is known by its argument: the very frame that it interrupted.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame is sys._getframe(1):  # reading the locals of a frame that still runs would keep them alive
            continue
        parameters = inspect.getargvalues(frame)
        values = [parameters.locals.get(name) for name in parameters.args]
        rest = parameters.locals.get(parameters.varargs or "")
        if frame.f_back and any(value is frame.f_back for value in (*values, *(rest if type(rest) is tuple else ()))):
            return True
    return False


def require(condition: bool, message: str) -> None:
    if not condition:
        raise IRError(message)
