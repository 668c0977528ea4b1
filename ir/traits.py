"""Yes-or-no facts about ops. Each op declares its own in `ir/ops/`, beside its rules, and passes ask for them here.

traits.commutes(aten.add, prims.add)                                      # in ir/ops/
traits.sized_by_data(aten.one_hot, when=lambda x, classes, *_: classes == -1)

if node.op in traits.commutes: ...                                        # in a pass
if traits.sized_by_data.holds(node.op, node.args): ...
"""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch

from sferic.ir.definitions import Rule, load_built_ins, name_of
from sferic.ir.operators import Op


class Trait:
    """The ops that have one property. An op with one of torch's `tags` has it without being declared."""

    def __init__(self, *tags: torch.Tag) -> None:
        self._tags = tags
        self._declared: dict[str, Rule | bool] = {}
        self._found: dict[str, Rule | bool] = {}

    def __call__(self, *ops: Any, when: Rule | bool = True) -> None:
        """Declare ops, Packets, or patterns of names such as "aten.linalg_*".

        `when` is a test of a call's arguments, or False for an exception to a pattern. An op's own entry counts before
        its Packet's, and that before the last pattern that matches.
        """
        self._declared.update(dict.fromkeys((name_of(op) or op for op in ops), when))
        self._found.clear()

    def __contains__(self, op: object) -> bool:
        """Whether the op has the trait, at least with some arguments. A region has none."""
        return self._find(op) is not False

    def holds(self, op: object, args: Sequence[Any]) -> bool:
        """Whether the op has the trait with these arguments."""
        when = self._find(op)
        return when if isinstance(when, bool) else bool(when(*args))

    def _find(self, op: object) -> Rule | bool:
        if not isinstance(op, Op):
            return False
        if (when := self._found.get(op.name)) is None:
            when = self._found[op.name] = self._look_up(op)
        return when

    def _look_up(self, op: Op) -> Rule | bool:
        load_built_ins()
        patterns = [name for name in reversed(self._declared) if "*" in name and fnmatchcase(op.name, name)]
        for name in (op.name, op.packet, *patterns):
            if name in self._declared:
                return self._declared[name]
        return not op.is_own and any(tag in op.overload.tags for tag in self._tags)


# What an op does with the elements of its first argument. Simplification drops or joins such ops.

reshapes = Trait()
broadcasts = Trait()
permutes = Trait()
slices = Trait()
casts = Trait()
keeps_elements = Trait()  # it gives the same numbers in the same shape, perhaps as a copy
detaches = Trait()  # it gives the same tensor, cut off from autograd

# What it computes.

commutes = Trait()  # its first two arguments may be swapped
mergeable = Trait()  # its results follow from its arguments alone, which nobody promises of a custom op
generates = Trait()  # it makes a tensor from numbers, which costs a fused kernel less than a read does
cheap = Trait()  # a fused kernel can compute it again. ATen ops with torch's `pointwise` tag need no entry
transcendental = Trait()  # an element costs several times what an addition does
reduces = Trait()  # a primitive that combines the elements along axes
leads_softmax = Trait()  # it may be the first step of a softmax, so its first argument may be logits
steps_optimizer = Trait()  # it is one of torch's fused optimizers
blind_to_sizes = Trait()  # torch's kernel calls the same ops, with the same settings, at any size. So do pointwise ops
multiplies_matrices = Trait()  # and so does its gradient, which autocast narrows
attends = Trait()  # it chooses a kernel by torch's switches for attention
maps_over_lists = Trait()  # a `_foreach_` op that equals the ordinary op of that name on each tensor
stops_gradient = Trait()  # its result never requires grad
returns_statistics = Trait()  # its gradient rule reads them from its later results, which have no history
has_sparse_gradient = Trait()
differs_from_parts = Trait()  # its gradient is not that of its decomposition
has_backward_op = Trait()  # torch computes its gradient in one op, whose own gradient reads all its operands again
inexact_at_third_order = Trait()  # torch's third derivative is not the true one, so only torch's formulas give it
formula_follows_data = Trait()  # torch picks its gradient's formula by the data, and so what that depends on
follows_precision = {kind: Trait() for kind in ("matmul", "conv", "rnn")}  # torch's switch for TF32 or bfloat16

# How it depends on memory.

needs_viewable = Trait()  # it raises on a layout in which `reshape` would copy
may_return_argument = Trait()  # although its schema doesn't say so
reads_layout = Trait()  # its result depends on the strides of an argument
reads_address = Trait()  # its result depends on where an argument lies in memory
pins_memory = Trait()
only_allocates = Trait()  # it launches no kernel

# What it writes.

scatters = Trait()  # it changes few elements of a copy of its first argument, so its in-place form saves that copy
changes_metadata = Trait(torch.Tag.inplace_view)  # it changes a tensor's shape, strides or storage in place
updates_statistics = Trait()  # it may write `running_mean` and `running_var`, whatever its schema says
skips_version = Trait()  # its writes don't advance a tensor's version
splits_versions = Trait()  # its results are disjoint views, each with a version counter of its own
communicates = Trait()  # it is a collective, or a point-to-point transfer
receives = Trait()  # its write is complete only once another process has sent

# What it needs at run time.

sized_by_data = Trait(torch.Tag.dynamic_output_shape)  # the size of a result depends on the numbers in a tensor
sized_by_floats = Trait()  # the size of a result depends on a float argument
# The host waits for the GPU, to read a count, a status or the result of a range check. No CUDA graph can hold it.
waits_for_device = Trait(torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe)
reads_only_types = Trait()  # it gives something that isn't a tensor, from its arguments' types alone
ignores_autocast = Trait()  # views, writes and pointwise ops need no entry
autocasts_inside = Trait()  # it isn't composite, yet its kernel calls other ops, which autocast reaches
