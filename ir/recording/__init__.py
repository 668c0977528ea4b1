"""Recording the ATen ops of a real run as a graph."""

from sferic.ir.recording.draft import Unrecordable
from sferic.ir.recording.numbers import concrete, is_symbolic, python_type
from sferic.ir.recording.recorder import Recorder
from sferic.ir.recording.tracing import Recording, record, trace

__all__ = ["Recorder", "Recording", "Unrecordable", "concrete", "is_symbolic", "python_type", "record", "trace"]
