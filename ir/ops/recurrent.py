"""Recurrent layers."""

from typing import Any

from sferic.ir import traits
from sferic.ir.definitions import type_rule
from sferic.ir.operators import aten
from sferic.ir.ops.defining import named
from sferic.ir.ops.layouts import fresh
from sferic.ir.ops.randomness import draws_only_if_positive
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
