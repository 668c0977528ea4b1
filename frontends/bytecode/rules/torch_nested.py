"""The nested tensors into which `nn.TransformerEncoder` packs a padded batch.

Their sizes depend on the mask's data. So the graph goes on with the padded batch and the mask, and the nested tensor
gets a handle, as a wrapper subclass does: any other op on it ends the recording.
"""

from typing import Any

import torch
from torch import Tensor

from sferic.frontends.bytecode.interpreter import Interpreter
from sferic.frontends.bytecode.rules.torch_dispatch import OPS, Args, Kwargs
from sferic.frontends.recording import concrete
from sferic.frontends.recording.bindings import unwrap_numbers
from sferic.frontends.recording.calls import OverloadInfo
from sferic.ir.builder import bind
from sferic.ir.inference import call_overload

_KEY_PADDING = 1  # the `mask_type` of a mask for each sample's keys


def _remember(vm: Interpreter, nested: Tensor, padded: Tensor, padding: Tensor) -> Tensor:
    if (value := vm.recorder.value(padded)) is not None:
        vm.recorder.add_handle(nested, value.shape)
        vm.rule_state.setdefault(_remember, {})[id(nested)] = nested, padded, padding
    return nested


def _padded(vm: Interpreter, nested: Tensor) -> tuple[Tensor, ...]:
    """The batch and its padding mask, or nothing."""
    return tuple(vm.rule_state.get(_remember, {}).get(id(nested), ())[1:])


def _from_mask(vm: Interpreter, info: OverloadInfo, args: Args, kwargs: Kwargs) -> Any:
    batch, mask, checks = bind(info.op, args, kwargs)
    if checks or (batch.requires_grad and torch.is_grad_enabled()):
        return NotImplemented
    nested = info.overload(*args, **kwargs)
    with vm.recorder.resumed():
        places = torch.arange(vm.recorder.shape(batch)[1], device=mask.device)
        padding = places >= mask.sum(1, keepdim=True)  # torch takes the first so many places, wherever the mask is set
        return _remember(vm, nested, batch.masked_fill(padding.unsqueeze(2), 0), padding)


def _layer(vm: Interpreter, info: OverloadInfo, args: Args, kwargs: Kwargs) -> Any:
    nested, *weights, mask, _ = bind(info.op, args, kwargs)
    if mask is not None or not (found := _padded(vm, nested)):
        return NotImplemented
    result = info.overload(*concrete(args), **concrete(kwargs))
    with vm.recorder.resumed():
        return _remember(vm, result, call_overload(info.op, [found[0], *weights, found[1], _KEY_PADDING]), found[1])


def _to_padded(vm: Interpreter, info: OverloadInfo, args: Args, kwargs: Kwargs) -> Any:
    nested, filling, size = unwrap_numbers(bind(info.op, args, kwargs))
    if size is None or not (found := _padded(vm, nested)) or vm.recorder.shape(found[0]) != tuple(size):
        return NotImplemented
    with vm.recorder.resumed():
        return found[0].masked_fill(found[1].unsqueeze(2), filling).contiguous()


OPS["aten._nested_tensor_from_mask"] = _from_mask
OPS["aten._transformer_encoder_layer_fwd"] = _layer
OPS["aten.to_padded_tensor"] = _to_padded
