"""The generated Python that stands in for a call: guards, then the program, then effects and the result."""

from sferic.runtime.entry.failures import MISSED, Failure
from sferic.runtime.entry.writer import Entry, EntryCall, make_entry

__all__ = ["MISSED", "Entry", "EntryCall", "Failure", "make_entry"]
