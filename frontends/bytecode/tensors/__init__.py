"""All that the interpreter must know of torch."""

from sferic.frontends.bytecode.tensors.attributes import OUTSIDE
from sferic.frontends.bytecode.tensors.session import TorchRecorder
from sferic.frontends.bytecode.tensors.state import unsupported_state
from sferic.frontends.recording import concrete, is_symbolic, python_type

__all__ = ["OUTSIDE", "TorchRecorder", "concrete", "is_symbolic", "python_type", "unsupported_state"]
