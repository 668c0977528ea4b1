"""Recurrent layers. Torch's ops stay whole, unless an executor has kernels for `scan`, their loop over time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sferic.ir import traits
from sferic.ir.definitions import gradient, implementation, type_rule
from sferic.ir.operators import Op, aten
from sferic.ir.ops.defining import named
from sferic.ir.ops.layouts import fresh
from sferic.ir.ops.randomness import draws_only_if_positive
from sferic.ir.ops.terms import contiguous, narrow, needs_gradient, reshape, transposed
from sferic.ir.types import TensorType
from sferic.ir.values import Argument, Value

_PADDED = named("lstm.input gru.input rnn_tanh.input rnn_relu.input")
_PACKED = named("lstm.data gru.data rnn_tanh.data rnn_relu.data")

traits.follows_precision["rnn"]("*rnn*", "*lstm*", "*gru*")
traits.sized_by_data(aten._pack_padded_sequence, aten._pad_packed_sequence)
traits.waits_for_device("aten._pack_padded*")

for _op in _PADDED + _PACKED:
    draws_only_if_positive(_op, "dropout", "train")


def _states(state: Value | tuple[Value, ...]) -> tuple[TensorType, ...]:
    return tuple(fresh(each, each.shape) for each in (state if isinstance(state, tuple) else (state,)))


@type_rule(*_PADDED)
def _(x: Value, state: Any, *settings: Argument) -> tuple[TensorType, ...]:
    both_ways, batch_first = settings[-2:]
    states = _states(state)
    shape = (*x.shape[:2], states[0].shape[-1] * (2 if both_ways else 1))
    return TensorType.dense(x.dtype, shape, x.device, (1, 0, 2) if batch_first else None), *states


type_rule(*named("gru_cell rnn_tanh_cell rnn_relu_cell"))(lambda x, state, *_: _states(state)[0])
type_rule(*named("lstm_cell"))(lambda x, state, *_: _states(state))

# Cells. `given` is a step's projected input, and `recalled` its projected hidden state. A cell has one state or two.

Tensors = Sequence[Tensor]


class Cell(NamedTuple):
    sums: int  # for each unit, in `given` and in `recalled`
    gates: int  # for each unit, the numbers that `backward` needs besides the states
    # From (given, recalled, *old states), the new states and the gates.
    forward: Callable[..., tuple[Tensors, Tensors]]
    # From the old states, the new ones, the gates, and the gradients of the last two: the gradients of `given` and
    # `recalled` (one, if they are equal), and what reaches the old states by another way than `recalled`.
    backward: Callable[..., tuple[Tensors, Sequence[Any]]]


def _gru(given: Tensor, recalled: Tensor, hidden: Tensor) -> Any:
    *_, offer = given.chunk(3, -1)
    *_, memory = recalled.chunk(3, -1)
    reset, update, _ = (given + recalled).sigmoid().chunk(3, -1)
    candidate = (offer + reset * memory).tanh()
    return [candidate + update * (hidden - candidate)], [reset, update, candidate, memory]


def _gru_backward(old: Tensors, new: Tensors, gates: Tensors, by_new: Tensors, by_gates: Tensors) -> Any:
    (reset, update, candidate, memory), (grad,) = gates, by_new
    by_offer = (grad * (1 - update) + by_gates[2]) * (1 - candidate * candidate)
    by_reset = (by_offer * memory + by_gates[0]) * reset * (1 - reset)
    by_update = (grad * (old[0] - candidate) + by_gates[1]) * update * (1 - update)
    lasts = by_offer, by_offer * reset + by_gates[3]
    return [torch.cat([by_reset, by_update, last], -1) for last in lasts], [grad * update]


def _lstm(given: Tensor, recalled: Tensor, hidden: Tensor, memory: Tensor) -> Any:
    sums = (given + recalled).chunk(4, -1)
    admit, keep, candidate, show = gates = sums[0].sigmoid(), sums[1].sigmoid(), sums[2].tanh(), sums[3].sigmoid()
    memory = keep * memory + admit * candidate
    return [show * memory.tanh(), memory], gates


def _lstm_backward(old: Tensors, new: Tensors, gates: Tensors, by_new: Tensors, by_gates: Tensors) -> Any:
    (admit, keep, candidate, show), shown = gates, new[1].tanh()
    by_memory = by_new[1] + by_new[0] * show * (1 - shown * shown)
    parts = by_memory * candidate, by_memory * old[1], by_memory * admit, by_new[0] * shown
    slopes = admit * (1 - admit), keep * (1 - keep), 1 - candidate * candidate, show * (1 - show)
    by_sums = [(part + more) * slope for part, more, slope in zip(parts, by_gates, slopes, strict=True)]
    return [torch.cat(by_sums, -1)], [0, by_memory * keep]


def _plain(activation: Callable[[Tensor], Tensor], back: Callable[[Tensor, Tensor], Tensor]) -> Cell:
    return Cell(
        1,
        0,
        lambda given, recalled, hidden: ([activation(given + recalled)], []),
        lambda old, new, gates, by_new, by_gates: ([back(by_new[0], new[0])], [0]),
    )


CELLS = {
    "rnn_tanh": _plain(torch.tanh, lambda grad, out: grad * (1 - out * out)),
    "rnn_relu": _plain(torch.relu, lambda grad, out: grad.masked_fill(out <= 0, 0)),
    "gru": Cell(3, 4, _gru, _gru_backward),
    "lstm": Cell(4, 4, _lstm, _lstm_backward),
}

# The loop over time.

scan = Op("recurrent.scan")
"""`scan(cell, reverse, given, weight, bias, firsts, with_gates)` runs one direction of one layer.

`given` is [step, batch, sums]. It gives each state at every time, as [step + 1, batch, unit], with `firsts` at the
front, or in `reverse` at the back. With `with_gates`, the gates of each step follow, if the cell has any.
"""

scan_backward = Op("recurrent.scan_backward")
"""`scan_backward(cell, reverse, weight, results, grads)` takes the results of `scan`, and their gradients or None.

It gives the gradient of `given`, that of `recalled` if it is another, and those of `firsts`.
"""


def _split(cell: str, results: Sequence[Any]) -> tuple[Sequence[Any], Any]:
    """The states, and the gates or None."""
    return (results[:-1], results[-1]) if CELLS[cell].gates else (results, None)


@type_rule(scan)
def _(cell: str, reverse: bool, given: Value, weight: Value, bias: Any, firsts: Any, with_gates: bool) -> Any:
    steps, (batch, units), gates = given.shape[0], firsts[0].shape, CELLS[cell].gates * with_gates
    kinds = [fresh(given, (steps + 1, batch, units))] * len(firsts)
    return (*kinds, fresh(given, (steps, batch, gates * units))) if gates else tuple(kinds)


@type_rule(scan_backward)
def _(cell: str, reverse: bool, weight: Value, results: tuple[Value, ...], grads: Any) -> Any:
    times, batch, units = results[0].shape
    by_sums = [fresh(weight, (times - 1, batch, weight.shape[0]))] * (2 if cell == "gru" else 1)
    return *by_sums, *[fresh(weight, (batch, units))] * len(_split(cell, results)[0])


@gradient(scan)
def _(grads: Any, outs: Any, cell: str, reverse: bool, given: Value, weight: Value, bias: Any, *rest: Any) -> Any:
    grads, outs = (grads, outs) if type(outs) is tuple else ((grads,), (outs,))
    (firsts, with_gates), (steps, batch, sums) = rest, given.shape
    if CELLS[cell].gates and not with_gates:
        return NotImplemented
    found = scan_backward(cell, reverse, weight, outs, [grad and contiguous(grad) for grad in grads])
    by_recalled, by_weight = found[-len(firsts) - 1], None
    if needs_gradient(weight):
        old = reshape(narrow(outs[0], 0, int(reverse), steps), (steps * batch, weight.shape[1]))
        by_weight = aten.mm.default(transposed(reshape(by_recalled, (steps * batch, sums))), old)
    return None, None, found[0], by_weight, by_recalled, found[-len(firsts) :], None


class _Scan(torch.autograd.Function):
    """Its backward reads only the weight and the results, which is all that a replay has. It can be differentiated."""

    @staticmethod
    def forward(ctx: Any, cell: str, reverse: bool, given: Tensor, weight: Tensor, bias: Any, *firsts: Tensor) -> Any:
        order = slice(None, None, -1 if reverse else 1)
        states: list[Tensors] = [firsts]
        gates = []
        for step in given.unbind()[order]:
            recalled = torch.nn.functional.linear(states[-1][0], weight, bias)
            new, kept = CELLS[cell].forward(step, recalled, *states[-1])
            states.append(new)
            gates += [torch.cat(tuple(kept), -1)] if kept else []
        results = [torch.stack(tuple(each[order])) for each in (*zip(*states, strict=True), gates) if each]
        ctx.cell, ctx.reverse, ctx.has_bias = cell, reverse, bias is not None
        ctx.save_for_backward(weight, *results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        weight, *results = ctx.saved_tensors
        found, count = _scan_backward(ctx.cell, ctx.reverse, weight, results, grads), len(_split(ctx.cell, results)[0])
        by_recalled, old = found[-count - 1], results[0][1:] if ctx.reverse else results[0][:-1]
        by_weight = (by_recalled.transpose(1, 2) @ old).sum(0)
        return None, None, found[0], by_weight, by_recalled.sum((0, 1)) if ctx.has_bias else None, *found[-count:]


@implementation(scan)
def _scan(cell: str, reverse: bool, given: Tensor, weight: Tensor, bias: Any, firsts: Tensors, with_gates: bool) -> Any:
    results = _Scan.apply(cell, reverse, given, weight, bias, *firsts)
    return results if with_gates else results[: len(firsts)]


@implementation(scan_backward)
def _scan_backward(cell: str, reverse: bool, weight: Tensor, results: Tensors, grads: Sequence[Any]) -> Any:
    grads = [torch.zeros_like(result) if grad is None else grad for result, grad in zip(results, grads, strict=True)]
    (states, gates), (by_states, by_gates) = _split(cell, results), _split(cell, grads)
    steps, count = len(states[0]) - 1, CELLS[cell].gates
    by_new, by_sums = [each[0 if reverse else steps] for each in by_states], {}
    for step in range(steps) if reverse else reversed(range(steps)):
        old, new = ([each[step + later] for each in states] for later in (reverse, not reverse))
        kept, by_kept = (each[step].chunk(count, -1) if count else () for each in (gates, by_gates))
        by_sums[step], by_old = CELLS[cell].backward(old, new, kept, by_new, by_kept)
        by_new = [each[step + reverse] + more for each, more in zip(by_states, by_old, strict=True)]
        by_new[0] = by_new[0] + by_sums[step][-1] @ weight
    return *map(torch.stack, zip(*map(by_sums.get, range(steps)), strict=True)), *by_new
