"""The ops of a replay: a graph that builds eager's own autograd nodes for a piece, from what the piece has saved.

It runs each of the piece's ops again under torch's autograd. An argument on which the op's gradient doesn't depend was
not saved, so it holds any numbers, and so does the result, until `restore` gives it those of the forward.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sferic.ir._torch import will_run
from sferic.ir.autograd.tapes import without_gradient
from sferic.ir.definitions import implementation
from sferic.ir.operators import Op

restore = Op("autograd.restore")
"""`restore(result, numbers, is_saved)` puts numbers into a result, and if `is_saved` into what its op has saved."""

saving = Op("autograd.saving")
"""`saving(results, shared, is_overwritten)` says that in eager the op with these results saves tensors.

`shared` are those that users can write to, and `is_overwritten` says that the function itself has written to one.
"""

detour = Op("autograd.detour")
divert = Op("autograd.divert")
"""After `y = op(detour(x, output))` and `divert(y, detoured x)`, a later gradient of y goes to `output`, not to x.

If an op saves its result, a second derivative passes through that result, where users' hooks and `grad` must see it.
"""


@implementation(restore)
def _restore(result: Tensor, numbers: Tensor, is_saved: bool) -> None:
    if is_saved and 0 not in result.stride():
        result.data.copy_(numbers)
    else:
        result.data = numbers


@implementation(saving)
def _saving(results: Sequence[Tensor], shared: Sequence[Tensor], is_overwritten: bool) -> None:
    pass


class _Detour(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, output: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.diverted = None
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        diverted, ctx.diverted = ctx.diverted, None
        return grad, diverted


@implementation(detour)
def _detour(x: Tensor, output: Tensor) -> Any:
    return _Detour.apply(x, output)


@implementation(divert)
def _divert(result: Any, detoured: Any) -> None:
    entry, position = detoured.grad_fn, result.output_nr
    outer = entry.next_functions[1][0]

    def take(grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...] | None:
        if outer is None or not will_run(outer):  # as in the pass for which the replay is made
            return None
        entry.diverted = grads[position]
        return without_gradient(position, grads)

    result.grad_fn.register_prehook(take)
