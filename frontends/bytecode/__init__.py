"""The bytecode frontend: an interpreter that runs a call for real, and records what it needs to repeat it."""

from sferic.frontends.bytecode import control, gradients, instructions, library
from sferic.frontends.bytecode.capture import Capture, Repeatable, capture
from sferic.frontends.bytecode.decoder import KNOWN_VERSIONS, VERSION
from sferic.frontends.bytecode.delegation import run_delegating
from sferic.frontends.bytecode.faults import has_stack_room, summary
from sferic.frontends.bytecode.interpreter import Refusal

__all__ = [
    "KNOWN_VERSIONS", "VERSION", "Capture", "Refusal", "Repeatable", "capture", "control", "gradients",
    "has_stack_room", "instructions", "library", "run_delegating", "summary",
]  # fmt: skip
