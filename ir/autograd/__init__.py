"""The ops and the structure that frontends, the autograd pass and the runtime share when a graph needs gradients."""

from sferic.ir.autograd.functions import custom
from sferic.ir.autograd.markers import begin_checkpoint, end_checkpoint, leaf, observe, placeholder, watch
from sferic.ir.autograd.tapes import pull, tape

__all__ = ["begin_checkpoint", "custom", "end_checkpoint", "leaf", "observe", "placeholder", "pull", "tape", "watch"]
