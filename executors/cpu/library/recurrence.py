"""Recurrent layers: how torch's ops become matrix products and scans, and the kernels for a scan."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from sferic.executors.cpu.library.fused import Fused
from sferic.executors.cpu.library.sources import PANEL, Packing, c_call, has_wide_vectors, unit
from sferic.executors.cpu.native import CCall, Scratch, constant
from sferic.ir.facts import known_at_least, known_equal
from sferic.ir.graph import Node
from sferic.ir.operators import aten, prims
from sferic.ir.ops.promotion import HALVES
from sferic.ir.ops.recurrent import CELLS, scan, scan_backward
from sferic.ir.ops.terms import cast, contiguous, narrow, reshape, transposed, unsqueezed
from sferic.ir.values import Value, values_in


def _layers(cell: str, x: Value, state: Any, parameters: Sequence[Value], *settings: Any) -> Any:
    """Emits `aten.gru.input` or one of its kin. Each layer projects its inputs for all steps at once."""
    has_biases, layers, dropout, train, both_ways, batch_first = settings
    states, ways, each = state if cell == "lstm" else (state,), 1 + both_ways, 4 if has_biases else 2
    if x.ndim != 3 or type(layers) is not int or len(parameters) != layers * ways * each or type(dropout) is Value:
        return NotImplemented  # with more parameters, an LSTM projects its hidden state
    x, dtype = transposed(x, 0, 1) if batch_first else x, x.dtype
    lasts = []
    for layer in range(layers):
        x, outputs = contiguous(aten.dropout(x, dropout, True) if layer and train and dropout else x), []
        for at in range(layer * ways, (layer + 1) * ways):
            if any(first.ndim != 3 or first.shape[0] != layers * ways for first in states):
                return NotImplemented
            firsts = [reshape(narrow(first, 0, at, 1), first.shape[1:]) for first in states]
            operands: list[Any] = [x, firsts, *parameters[at * each : (at + 1) * each], None, None][:6]
            if not _fits(cell, *operands):
                return NotImplemented
            output, *last = _direction(cell, at % ways == 1, *_widened(operands))
            outputs.append(output)
            lasts.append(last)
        x = cast(_joined(outputs, 2), dtype)
    finals = [cast(_joined(last, 0), dtype) for last in zip(*lasts, strict=True)]
    return transposed(x, 0, 1) if batch_first else x, *finals


def _direction(cell: str, reverse: bool, x: Value, firsts: Sequence[Value], *parameters: Any) -> Sequence[Value]:
    """The hidden state after each step, and then the last states, which keep the axis of time."""
    steps = x.shape[0]
    if steps == 1:  # packing the weight would cost more than the step
        states = [unsqueezed(each, 0) for each in _step(cell, reshape(x, x.shape[1:]), firsts, *parameters)]
        return states[0], *states
    input_weight, weight, input_bias, bias = parameters
    given = aten.linear(x, input_weight, input_bias)
    with_gates = any(value.requires_grad for value in values_in((given, weight, bias, tuple(firsts))))
    states = scan(cell, reverse, given, weight, bias and contiguous(bias), [*map(contiguous, firsts)], with_gates)
    lasts = [narrow(each, 0, 0 if reverse else steps, 1) for each in states[: len(firsts)]]
    return narrow(states[0], 0, int(not reverse), steps), *lasts


def _one_step(cell: str, x: Value, state: Any, *parameters: Any) -> Any:
    """Emits `aten.gru_cell` or one of its kin."""
    operands: list[Any] = [x, state if cell == "lstm" else (state,), *parameters]
    if x.ndim != 2 or not _fits(cell, *operands):
        return NotImplemented
    return [cast(each, x.dtype) for each in _step(cell, *_widened(operands))]


def _step(cell: str, x: Value, states: Sequence[Value], *parameters: Any) -> list[Value]:
    """The new states, by two products and elementwise ops that fuse."""
    units = states[0].shape[1]
    projected = aten.linear(x, *parameters[::2]), aten.linear(states[0], *parameters[1::2])
    given, recalled = ([narrow(each, 1, at * units, units) for at in range(CELLS[cell].sums)] for each in projected)
    if cell == "gru":
        reset, update = (aten.sigmoid(given[at] + recalled[at]) for at in (0, 1))
        candidate = aten.tanh(given[2] + reset * recalled[2])
        return [candidate + update * (states[0] - candidate)]
    sums = [first + second for first, second in zip(given, recalled, strict=True)]
    if cell == "lstm":
        memory = aten.sigmoid(sums[1]) * states[1] + aten.sigmoid(sums[0]) * aten.tanh(sums[2])
        return [aten.sigmoid(sums[3]) * aten.tanh(memory), memory]
    return [(aten.tanh if cell == "rnn_tanh" else aten.relu)(sums[0])]


def _fits(cell: str, x: Value, states: Sequence[Value], *parameters: Any) -> bool:
    """Whether the operands of one direction are known to be sound, and suit the kernels."""
    (batch, features), units = x.shape[-2:], states[0].shape[-1]
    sums = CELLS[cell].sums * units
    shapes = [(sums, features), (sums, units), (sums,), (sums,), *[(batch, units)] * len(states)]
    return (
        has_wide_vectors()
        and x.dtype in (torch.float32, *HALVES)
        and all(known_at_least(size, 1) for size in (*x.shape, units))
        and all(
            each.device.type == "cpu" and each.dtype is x.dtype and each.ndim == len(shape)
            and all(map(known_equal, each.shape, shape))
            for each, shape in zip((*parameters, *states), shapes, strict=True)
            if each is not None
        )
    )  # fmt: skip


def _widened(operands: Sequence[Any]) -> list[Any]:
    return [x and (cast(x, torch.float32) if type(x) is Value else _widened(x)) for x in operands]


def _joined(parts: Sequence[Value], axis: int) -> Value:
    """Two at a time, since a fused kernel joins only a few."""
    return functools.reduce(lambda first, second: prims.cat([first, second], axis), parts)


def _lower(node: Node, fused: Fused) -> CCall | str:
    if node.op == scan:
        cell, reverse, given, weight, bias, firsts, _ = node.args
        results, more = node.outputs, [given, bias, *_pair(firsts)]
    else:
        cell, reverse, weight, results, grads = node.args
        firsts = node.outputs[-2 if cell == "lstm" else -1 :]
        if any(grads[len(firsts) :]):
            return "its gates have a gradient"
        more = [*_pair(grads[: len(firsts)]), node.outputs[0], node.outputs[-len(firsts) - 1], *_pair(firsts)]
    if not all(x is None or x.tensor.is_contiguous for x in (*results, *more)):
        return "an operand is not contiguous"
    (times, batch, units), sums = results[0].shape, CELLS[cell].sums
    words = [unit("panels"), Scratch(0 if fused.packed else 4 * _packed_floats(weight)), fused.packed]
    words += [constant("recurrence.h", cell.upper()), reverse, times - 1, batch, units, sums]
    words += [weight, *weight.strides, *_pair(results[: len(firsts)]), _pair(results[len(firsts) :])[0], *more]
    return c_call("recurrence" if node.op == scan else "recurrence_backward", *words)


def _packed_floats(weight: Value) -> Any:
    return weight.shape[0] * (weight.shape[1] + PANEL)


def _pair(values: Sequence[Value | None]) -> list[Value | None]:
    return [*values, None, None][:2]


FORMS = {
    **{f"aten.{cell}.input": functools.partial(_layers, cell) for cell in CELLS},
    **{f"aten.{cell}_cell.default": functools.partial(_one_step, cell) for cell in CELLS},
}
RULES = dict.fromkeys((scan.name, scan_backward.name), _lower)
PACKINGS = {scan.name: lambda node: Packing(node.args[3], f"scan {node.args[0]}", _packed_floats(node.args[3]))}
