"""The bytecode frontend: an interpreter that runs a call for real, and records what it needs to repeat it."""

from sferic.frontends.bytecode import control, instructions, rules
from sferic.frontends.bytecode.capture import Capture, Repeatable, capture, run_delegating
from sferic.frontends.bytecode.decoder import KNOWN_VERSIONS, VERSION
from sferic.frontends.bytecode.interpreter import Refusal, has_stack_room, summary

__all__ = [
    "KNOWN_VERSIONS", "VERSION", "Capture", "Refusal", "Repeatable", "capture", "control",
    "has_stack_room", "instructions", "rules", "run_delegating", "summary",
]  # fmt: skip
