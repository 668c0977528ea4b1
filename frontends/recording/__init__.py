"""Recording the ATen ops of a real run as a graph."""

from sferic.frontends.recording.building import Unrecordable
from sferic.frontends.recording.numbers import concrete, is_symbolic, python_type
from sferic.frontends.recording.recorder import Recorder
from sferic.frontends.recording.tracing import Recording, record, trace

__all__ = ["Recorder", "Recording", "Unrecordable", "concrete", "is_symbolic", "python_type", "record", "trace"]
