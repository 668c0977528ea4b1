"""The bridge between compiled forward and backward graphs and torch's autograd."""

from sferic.runtime.autograd.bridge import Bridge
from sferic.runtime.autograd.checkpoints import checkpoint_log

__all__ = ["Bridge", "checkpoint_log"]
