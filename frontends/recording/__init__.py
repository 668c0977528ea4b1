"""Recording the ATen ops of a real run as a graph."""

from sferic.frontends.recording.building import Unrecordable
from sferic.frontends.recording.numbers import concrete, is_symbolic, python_type
from sferic.frontends.recording.recorder import Recorder

__all__ = ["Recorder", "Unrecordable", "concrete", "is_symbolic", "python_type"]
