"""How the recorder treats each of torch's overloads, with and without autocast."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from attrs import frozen

from sferic.frontends._torch import COMPOSITE, Interceptor, backend_key, has_kernel, run_kernel
from sferic.frontends.recording.building import Unrecordable
from sferic.ir import traits
from sferic.ir.inference import flatten_results, writes_of
from sferic.ir.operators import Op
from sferic.ir.values import Argument

Arguments = tuple[Argument, ...]

# The parameters by which an op is told to update running statistics, which its schema doesn't call a write.
_STATISTICS = ("running_mean", "running_var")
_UPDATES_WHEN = ("training", "use_input_stats", "train")


@frozen
class OverloadInfo:
    """The answers that recording needs from an op's schema and traits, worked out once."""

    overload: Any
    op: Op
    is_aten: bool
    returns_nothing: bool
    writes: tuple[int, ...]
    statistics: tuple[int, ...]  # the positions of running statistics
    updates_when: int | None  # the position of the flag that has them updated
    changes_metadata: bool
    reads_only_types: bool
    sized_by_data: Callable[[Arguments], bool] | None
    sized_by_floats: bool
    is_composite: bool
    ignores_autocast: bool

    def written(self, args: Arguments) -> tuple[int, ...]:
        """The positions that a call with these arguments writes to."""
        if self.statistics and (self.updates_when is None or args[self.updates_when]):
            return tuple(sorted({*self.writes, *(at for at in self.statistics if args[at] is not None)}))
        return self.writes


@functools.cache
def overload_info(overload: Any) -> OverloadInfo:
    op = Op.of(overload)
    is_aten = op.namespace == "aten"
    names = [parameter.name for parameter in op.schema.parameters]
    updates = op in traits.updates_statistics
    is_view = any(position is not None for position in op.schema.aliases)
    return OverloadInfo(
        overload,
        op,
        is_aten,
        returns_nothing=not op.schema.returns,
        writes=writes_of(op),
        statistics=tuple(at for at, parameter in enumerate(names) if updates and parameter in _STATISTICS),
        updates_when=next((at for at, parameter in enumerate(names) if parameter in _UPDATES_WHEN), None),
        changes_metadata=op in traits.changes_metadata,
        reads_only_types=op in traits.reads_only_types,
        sized_by_data=functools.partial(traits.sized_by_data.holds, op) if op in traits.sized_by_data else None,
        sized_by_floats=not is_aten or op in traits.sized_by_floats,
        is_composite=has_kernel(overload, COMPOSITE),
        ignores_autocast=is_aten
        and bool(is_view or writes_of(op) or torch.Tag.pointwise in overload.tags or op in traits.ignores_autocast),
    )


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
    info = overload_info(overload)
    if info.ignores_autocast or info.op in traits.communicates:
        return None
    if info.op in traits.autocasts_inside:
        return backend_key(device)
    if not info.is_aten and not info.is_composite:
        raise Unrecordable(f"the custom op {info.op} runs under autocast, and has no autocast rule")
    if not info.is_composite:
        return None
    can_run_twice = info.is_aten and not info.op.schema.random
    return COMPOSITE if not can_run_twice or _reaches_autocast(overload, args, kwargs, device) else None


def _reaches_autocast(overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any], device: torch.device) -> bool:
    """Whether a trial run of a composite op reaches an op that autocast casts."""
    reached = []

    def descend(inner: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if was_cast(inner, device):
            reached.append(inner)
        elif overload_info(inner).is_composite and not overload_info(inner).ignores_autocast:
            with Interceptor(descend):
                return run_kernel(inner, COMPOSITE, args, kwargs)
        return inner(*args, **kwargs)

    with torch.no_grad():  # a trial run must not reach the hooks on saved tensors
        descend(overload, args, kwargs)
    return bool(reached)
