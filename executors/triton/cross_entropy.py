"""The gradient that goes with Triton's claim on cross-entropy.

The loss and its gradient are primitives, not kernels written by hand, so that they fuse with the cast or the capping
that comes before the loss in most language models. Forward reads the logits once, and keeps two numbers for each row.
Backward reads them once more, and writes their gradient. No probability is ever stored.
"""

from __future__ import annotations

from typing import Any

import torch

from sferic.ir.facts import known_at_least
from sferic.ir.graph import Node
from sferic.ir.ops.losses import MEAN, NONE
from sferic.ir.ops.normalization import below_peak
from sferic.ir.ops.terms import Term, positions, term, unsqueezed, where
from sferic.ir.sizes import Dim
from sferic.ir.values import Value


def covers(node: Node) -> bool:
    """Whether the node is the loss of a matrix of logits against class numbers, with no weights or smoothing."""
    if node.op.packet != "aten.cross_entropy_loss":
        return False
    logits, labels, weight, _, _, smoothing = node.args
    is_matrix = logits.ndim == 2 and known_at_least(logits.shape[1], 1)
    return bool(is_matrix and labels.dtype == torch.int64 and weight is None and smoothing == 0)


def gradient(
    grad: Value, out: Value, logits: Value, labels: Value, _: None, reduction: int, ignored: Dim, *__: Any
) -> Value:
    x, label = term(logits), Term(unsqueezed(labels, 1))
    counts = label.ne(ignored)
    upstream = term(unsqueezed(grad, 1) if reduction == NONE else grad)
    if reduction == MEAN:
        upstream = upstream / counts.to(x.dtype).sum((0, 1))
    shifted, _peak = below_peak(x, (1,))  # added to a huge peak, the logarithm would be rounded away
    probabilities = (shifted - shifted.exp().sum((1,)).log()).exp()
    is_label = positions(logits, 1).to(torch.int32).eq(label.to(torch.int32))
    return (where(is_label, probabilities - 1.0, probabilities) * where(counts, upstream, 0.0)).value
