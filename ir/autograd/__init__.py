"""The ops and the structure that frontends, the autograd pass and the runtime share when a graph needs gradients."""

from sferic.ir.definitions import defining_built_ins

with defining_built_ins():
    from sferic.ir.autograd import replays
    from sferic.ir.autograd.casts import cached_cast
    from sferic.ir.autograd.functions import custom
    from sferic.ir.autograd.markers import begin_checkpoint, end_checkpoint, leaf, observe, placeholder, recall, watch
    from sferic.ir.autograd.tapes import pull, tape

__all__ = [
    "begin_checkpoint",
    "cached_cast",
    "custom",
    "end_checkpoint",
    "leaf",
    "observe",
    "placeholder",
    "pull",
    "recall",
    "replays",
    "tape",
    "watch",
]
