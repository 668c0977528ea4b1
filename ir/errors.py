"""The exceptions that every layer shares."""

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
