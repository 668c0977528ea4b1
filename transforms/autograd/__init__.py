"""The autograd pass: a graph becomes a forward graph and a backward that behaves as eager's does.

Two facts about eager shape the design.

**Users see torch's autograd graph.** They hang hooks on outputs, leave outputs unused, and ask for a few gradients at a
time. So backward is not one node of that graph, but several *pieces*. Gradients enter a piece at its *results* and
leave it at its *edges*. Most pieces are compiled. An op with neither a gradient rule nor a decomposition is a piece by
itself: it runs on a *tape*, that is, under torch's own autograd. So is a user's `autograd.Function`. For what only
eager's formulas can do, such as `create_graph=True`, each compiled piece also has a *replay* graph, which builds
eager's own autograd nodes.

**Users can write to inputs and outputs before backward.** We call such a tensor *exposed*. Eager's backward sees the
write only in the tensors that it has saved, and the recorder notes those in `Node.saves`. So a gradient reads an
exposed tensor exactly where eager's would. All else that backward needs is saved in *private* memory, or recomputed.

Before functionalization, while each value is still one of eager's tensors:

    routing.py      sends gradients through the tensors that users hold
    exposure.py     finds which saved tensors are exposed

Then `differentiate`, in `region.py`, runs the rest in this order and packs the result into an `AutogradRegion`:

    lowering.py     gives each op a gradient rule, decomposes it, or puts it on a tape
    pieces.py       divides the nodes into pieces
    joint.py        builds one graph of the forward and of every piece's backward
    large_losses.py keeps a large loss from holding all its logits
    partition.py    chooses what to save and what to recompute, by a minimum cut
    extraction.py   takes the forward graph and the backward graphs out of the joint one
    replay.py       builds the replay graphs

A backward that the function itself runs needs none of that: `backward.py` turns it into nodes of the same graph.

The ops are in `ir/ops/autograd.py`, and the region in `ir/regions.py`. `runtime/autograd/` runs it.
"""

from sferic.transforms.autograd.backward import expand_backwards, mark_edges
from sferic.transforms.autograd.exposure import locate_saves, without_stale_saves
from sferic.transforms.autograd.region import differentiate, generic_ops
from sferic.transforms.autograd.routing import route_gradients

__all__ = [
    "differentiate", "expand_backwards", "generic_ops", "locate_saves", "mark_edges", "route_gradients",
    "without_stale_saves",
]  # fmt: skip
