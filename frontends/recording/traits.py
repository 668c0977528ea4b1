"""What the recorder must know about an op beyond its schema."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from attrs import frozen

from sferic.frontends.recording.building import Unrecordable
from sferic.ir._torch import COMPOSITE, Interceptor, backend_key, has_kernel, run_kernel
from sferic.ir.inference import flatten_results, writes_of
from sferic.ir.operators import Op
from sferic.ir.values import Argument, Value

Arguments = tuple[Argument, ...]

# These update running statistics, and say so neither in their schemas nor in the tensors' versions.
_STATISTICS = ("running_mean", "running_var")
_UPDATES_WHEN = ("training", "use_input_stats", "train")

# The result's size follows the data, though the op, being composite, has no tag that says so.
_SIZED_BY_DATA = frozenset([
    "aten.where.default", "aten.nonzero_numpy", "aten.argwhere", "aten.narrow.Tensor", "aten._pack_padded_sequence",
    "aten._pad_packed_sequence", "aten.tensor_split.tensor_indices_or_sections", "aten.repeat_interleave.self_Tensor",
    "aten._unique", "aten._unique2", "aten.unique_dim", "aten.unique_consecutive", "aten.unique_dim_consecutive",
    "aten.one_hot", "aten.masked_select", "aten.nonzero", "aten.bincount", "aten.linalg_lstsq",
])  # fmt: skip
_SIZED_BY_DATA_IF: dict[str, Callable[[Arguments], bool]] = {
    "aten.index": lambda args: any(isinstance(i, Value) and i.dtype in (torch.bool, torch.uint8) for i in args[1]),
    "aten.one_hot": lambda args: bool(args[1] == -1),
    "aten.repeat_interleave": lambda args: args[-1] is None,
}

# These answer from their arguments' types alone, with something that isn't a tensor.
_ABOUT_TYPES = frozenset([
    "is_same_size", "result_type", "can_cast", "promote_types", "size", "stride", "numel", "dim", "sym_size",
    "sym_stride", "sym_numel", "is_contiguous", "sym_is_contiguous", "is_floating_point", "is_complex", "is_signed",
    "is_conj", "is_neg", "dense_dim", "sparse_dim", "_has_compatible_shallow_copy_type",
    "_use_cudnn_rnn_flatten_weight", "_use_cudnn_ctc_loss", "cudnn_is_acceptable",
])  # fmt: skip


@frozen
class Traits:
    overload: Any
    op: Op
    is_aten: bool
    returns_nothing: bool
    writes: tuple[int, ...]
    statistics: tuple[int, ...]  # the positions of running statistics
    updates_when: int | None  # the position of the flag that has them updated
    changes_metadata: bool
    about_types: bool
    sized_by_data: Callable[[Arguments], bool] | None
    sized_by_floats: bool
    is_composite: bool
    ignores_autocast: bool

    def written(self, args: Arguments) -> tuple[int, ...]:
        if self.statistics and (self.updates_when is None or args[self.updates_when]):
            return tuple(sorted({*self.writes, *(at for at in self.statistics if args[at] is not None)}))
        return self.writes


@functools.cache
def traits_of(overload: Any) -> Traits:
    op = Op.of(overload)
    name, is_aten, tags = op.name.split(".")[1], op.namespace == "aten", overload.tags
    names = [parameter.name for parameter in op.schema.parameters]
    updates = is_aten and "_norm" in name and not any(part in name for part in ("backward", "no_", "functional"))
    sized = torch.Tag.dynamic_output_shape in tags or not _SIZED_BY_DATA.isdisjoint([op.name, op.packet])
    is_view = any(position is not None for position in op.schema.aliases)
    return Traits(
        overload,
        op,
        is_aten,
        returns_nothing=not op.schema.returns,
        writes=writes_of(op),
        statistics=tuple(at for at, parameter in enumerate(names) if updates and parameter in _STATISTICS),
        updates_when=next((at for at, parameter in enumerate(names) if parameter in _UPDATES_WHEN), None),
        changes_metadata=torch.Tag.inplace_view in tags or op.packet in ("aten.set_", "aten.set_data"),
        about_types=is_aten and name in _ABOUT_TYPES,
        sized_by_data=_SIZED_BY_DATA_IF.get(op.packet, lambda _: True) if sized else None,
        sized_by_floats=not is_aten or name in ("arange", "range"),
        is_composite=has_kernel(overload, COMPOSITE),
        ignores_autocast=is_aten
        and bool(is_view or writes_of(op) or torch.Tag.pointwise in tags or "dropout" in name or "_norm" in name),
    )


# Kernels that aren't composite, yet consist of calls to other ops.
_FUSED = frozenset(["aten._transformer_encoder_layer_fwd"])


def autocast_device(args: Sequence[Any]) -> torch.device | None:
    """The device of the first argument on which autocast is on."""
    for argument in flatten_results(args):
        if isinstance(argument, torch.Tensor):
            kind = argument.device.type
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                return argument.device
    return None


@functools.cache
def was_cast(overload: Any, device: torch.device) -> bool:
    """Whether autocast has dealt with the op before the recorder sees it. It is then off inside the op."""
    return has_kernel(overload, "Autocast" + backend_key(device))


def kernel_that_casts(
    overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any], device: torch.device
) -> str | None:
    """The dispatch key of the kernel to record in the op's place, if autocast acts inside it."""
    traits = traits_of(overload)
    if traits.ignores_autocast or "c10d" in traits.op.namespace:
        return None
    if traits.op.packet in _FUSED:
        return backend_key(device)
    if not traits.is_aten and not traits.is_composite:
        raise Unrecordable(f"the custom op {traits.op} runs under autocast, and has no autocast rule")
    if not traits.is_composite:
        return None
    can_rehearse = traits.is_aten and not traits.op.schema.random
    return COMPOSITE if not can_rehearse or _reaches_autocast(overload, args, kwargs, device) else None


def _reaches_autocast(overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any], device: torch.device) -> bool:
    reached = []

    def descend(inner: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if was_cast(inner, device):
            reached.append(inner)
        elif traits_of(inner).is_composite and not traits_of(inner).ignores_autocast:
            with Interceptor(descend):
                return run_kernel(inner, COMPOSITE, args, kwargs)
        return inner(*args, **kwargs)

    with torch.no_grad():  # a rehearsal must not reach the hooks on saved tensors
        descend(overload, args, kwargs)
    return bool(reached)
